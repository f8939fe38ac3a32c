"""A node of a graph, the nodes that have no inputs, and arithmetic on nodes."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from cupyops.compiler.emit import ir
from cupyops.compiler.emit.builder import Builder, Point, broadcast
from cupyops.compiler.emit.ir import Value
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.operations import OPERATIONS
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu

# A node or a Python number. A formula on operands can also be given NumPy or CuPy arrays.
Operand = Any


@dataclass(eq=False, repr=False)
class Node:
    """An array that is a function of other nodes. It never changes, and may have many consumers.

    Its fields are plain data, so that a graph's structure can be a key. Arithmetic on nodes builds
    nodes, and leaves out the integers 0 and 1 where they have no effect.
    """

    inputs: tuple["Node", ...]
    shape: Shape

    name = "value"  # what generated code calls its values
    dtype = ""  # that of the arithmetic
    on_host = False
    is_shared = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def fields(self) -> tuple[Any, ...]:
        """The values of the node's fields after `shape`."""
        return tuple(vars(self).values())[2:]

    def with_inputs(self, inputs: tuple["Node", ...]) -> "Node":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), inputs=inputs)
        return twin

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        """Return the definition's result. That may be a view of an input, but none is written."""
        raise NotImplementedError

    def element(self, at: Builder, index: Point) -> Value:
        """Return one element's value, as a gather."""
        raise NotImplementedError

    def pulled(self, u: "Node", position: int) -> Operand:
        """Return the gradient of one input, given this node's."""
        raise NotImplementedError

    def gain(self, device: Gpu | None) -> float:
        """Return a bound on the norm of a linear node, which may be worked out on that device."""
        return 1.0

    # What the schedule asks. A stencil or a matrix answers for its first input alone.

    is_elementwise = False  # whether an element reads its inputs only at its own pixel

    @property
    def calls(self) -> int:
        """How often `element` reads each input, once its loops are unrolled."""
        return 1

    @property
    def work(self) -> float:
        """The arithmetic instructions for an element, without its inputs'."""
        return self.calls

    def reads(self, source: "Node") -> float:
        """Return the mean number of an input's elements for one of these, if neighbours share."""
        return self.calls

    __array_ufunc__ = None  # so that NumPy's scalars leave their arithmetic to ours

    def __add__(self, other: Operand) -> "Node":
        return self if is_exactly(other, 0) else apply("sum", self, other)

    def __sub__(self, other: Operand) -> "Node":
        return self if is_exactly(other, 0) else apply("difference", self, other)

    def __rsub__(self, other: Operand) -> "Node":
        return -self if is_exactly(other, 0) else apply("difference", other, self)

    def __mul__(self, other: Operand) -> "Node":
        return self if is_exactly(other, 1) else apply("product", self, other)

    def __rmul__(self, other: Operand) -> "Node":
        return self if is_exactly(other, 1) else apply("product", other, self)

    def __truediv__(self, other: Operand) -> "Node":
        return self if is_exactly(other, 1) else apply("quotient", self, other)

    def __rtruediv__(self, other: Operand) -> "Node":
        return apply("quotient", other, self)  # type: ignore[no-any-return]

    def __neg__(self) -> "Node":
        return Map((self,), self.shape, "negation")

    def __abs__(self) -> "Node":
        return Map((self,), self.shape, "magnitude")

    def __lt__(self, other: Operand) -> "Node":
        return apply("is_less", self, other)  # type: ignore[no-any-return]

    def __le__(self, other: Operand) -> "Node":
        return apply("is_at_most", self, other)  # type: ignore[no-any-return]

    def __gt__(self, other: Operand) -> "Node":
        return apply("is_less", other, self)  # type: ignore[no-any-return]

    __radd__ = __add__

    def choose(self, then: Operand, otherwise: Operand) -> "Node":
        return apply("choice", self, then, otherwise)  # type: ignore[no-any-return]


@dataclass(eq=False, repr=False)
class Leaf(Node):
    """An array from outside the graph. Its name is never a user's."""

    name: str = "x"
    dtype: str = ""


@dataclass(eq=False, repr=False)
class Number(Leaf):
    """A number from the host, which reaches a kernel in its struct."""

    value: float = 0.0

    on_host = True
    is_shared = True

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return np.array(self.value, dtype)

    @property
    def extremes(self) -> tuple[float, float]:
        return self.value, self.value


@dataclass(eq=False, repr=False)
class Argument(Node):
    """One of the numbers that each call brings."""

    position: int

    def element(self, at: Builder, index: Point) -> Value:
        return ir.Argument(self.position)


@dataclass(eq=False, repr=False)
class Literal(Node):
    """A whole number of a formula in every element. It is part of the code."""

    number: int = 0

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return np.full(self.shape, self.number, dtype)

    def element(self, at: Builder, index: Point) -> Value:
        return ir.Literal(self.number) if self.number else ir.ZERO


@dataclass(eq=False, repr=False)
class Map(Node):
    """One of `OPERATIONS`, on inputs that broadcast."""

    name: str = ""

    is_elementwise = True

    # Most nodes are of this kind, and these two are far faster than their general forms.

    @property
    def fields(self) -> tuple[Any, ...]:
        return (self.name,)

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        return Map(inputs, self.shape, self.name)

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return OPERATIONS[self.name].numpy(*inputs)

    def element(self, at: Builder, index: Point) -> Value:
        operation = OPERATIONS[self.name]
        operands = [at.read(source, broadcast(index, source.shape)) for source in self.inputs]
        if operation.cuda is None:
            return operation.numpy(*operands)  # type: ignore[no-any-return]
        return ir.Operation(self.name, (*operands,), operation.cuda)

    def pulled(self, u: Node, position: int) -> Operand:
        return OPERATIONS[self.name].derivative(u, self, *self.inputs)[position]


_LITERALS = {number: Literal((), (), number) for number in (0, 1, 2)}


def apply(name: str, *operands: Operand) -> Operand:
    """Return an operation's node, or its result at once if no operand is a node."""
    shape: Shape | None = None
    for each in operands:
        if not isinstance(each, Node):
            continue
        if not shape:
            shape = each.shape
        elif each.shape and each.shape != shape:
            shape = np.broadcast_shapes(shape, each.shape)
    if shape is not None:
        return Map(tuple(map(as_node, operands)), shape, name)
    result = OPERATIONS[name].numpy(*operands)
    return result if any(hasattr(each, "shape") for each in operands) else float(result)


def as_node(operand: Operand) -> Node:
    if isinstance(operand, Node):
        return operand
    if type(operand) is int and operand in _LITERALS:
        return _LITERALS[operand]
    return Number((), (), "number", "", float(operand))


def is_exactly(operand: Operand, number: int) -> bool:
    """Return whether it is that integer, which stands for a part of a formula that is absent."""
    return type(operand) is int and operand == number
