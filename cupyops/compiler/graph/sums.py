"""Sums along axes and over whole arrays, which are in a fixed order."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod, sqrt

import numpy as np

from cupyops.compiler.emit.builder import Builder, Point, replaced
from cupyops.compiler.emit.ir import Value
from cupyops.compiler.emit.region_printer import SUMMING_THREADS
from cupyops.compiler.emit.sizes import LONGEST_FIXED, Shape
from cupyops.compiler.graph.formulas import spread
from cupyops.compiler.graph.indexing import sliced
from cupyops.compiler.graph.node import Node, Operand
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.kernel import ceil_div

MOST_PARTS = 1024  # of one sum: blocks enough to fill a GPU, yet few for the block that adds them

_SHORT_AXIS = 4  # A thread owns the whole of a last axis this short, such as the colours.
_MOST_FOR_ONE_BLOCK = 1024


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """The sum along `axes`, which keep a length of 1."""

    axes: Shape

    name = "total"

    @property
    def is_elementwise(self) -> bool:  # type: ignore[override]
        return set(self.axes) <= set(short_axes(self.inputs[0].shape))

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return inputs[0].sum(self.axes, keepdims=True)

    def element(self, at: Builder, index: Point) -> Value:
        (source,) = self.inputs

        def term(member: Point) -> Value:
            return at.read(source, replaced(index, self.axes, member))

        return at.group_total(self.name, [source.shape[axis] for axis in self.axes], term)

    def pulled(self, u: Node, position: int) -> Operand:
        return spread(u, self.inputs[0].shape)

    def gain(self, device: Gpu | None) -> float:
        return 1.0 if isinstance(self.inputs[0], Parts) else sqrt(self.calls)

    @property
    def calls(self) -> int:
        return prod(self.inputs[0].shape[axis] for axis in self.axes)


@dataclass(eq=False, repr=False)
class Parts(Node):
    """Partial sums: a row for each input, which adds up to that input's sum.

    One kernel computes them together.
    """

    name = "parts"
    is_elementwise = True

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        result = np.zeros(self.shape, dtype)
        result[:, 0] = [array.sum(dtype="float64") for array in inputs]
        return result

    def pulled(self, u: Node, position: int) -> Operand:
        return spread(sliced(u, (), position * self.shape[1]), self.inputs[position].shape)

    def gain(self, device: Gpu | None) -> float:
        return sqrt(self.inputs[0].size)  # which covers the sum of the row too


def summed(x: Operand, axes: Shape) -> Operand:
    """Return the sum of a node or an array along some axes, which keep a length of 1."""
    if not isinstance(x, Node):
        return x.sum(axes, keepdims=True)
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    if prod(shape) == 1 and x.size > MOST_PARTS:
        return sliced(sums([x]), shape)
    return x if shape == x.shape else Reduce((x,), shape, tuple(sorted(axes)))


def sums(nodes: Sequence[Node]) -> Node:
    """Return a vector with the sum of each node."""
    size, blocks = max(node.size for node in nodes), 1
    if size > _MOST_FOR_ONE_BLOCK:  # A count over the longest fixed one is an argument.
        blocks = min(max(ceil_div(size, SUMMING_THREADS), LONGEST_FIXED + 1), MOST_PARTS)
    return sliced(summed(Parts((*nodes,), (len(nodes), blocks)), (1,)), (len(nodes),))


def each_sum(nodes: Sequence[Node]) -> list[Node]:
    """Return the sum of each node, as separate numbers."""
    vector = sums(nodes) if nodes else None
    return [sliced(vector, (), i) for i in range(len(nodes)) if vector]


def sum_of(node: Node) -> Node:
    return sliced(sums([node]), ()) if node.shape else node


def short_axes(shape: Shape) -> Shape:
    """Return the last axes, if they are short enough for one thread to own."""
    first = len(shape)
    while (
        first > 1 and shape[first - 1] <= _SHORT_AXIS and prod(shape[first - 1 :]) <= LONGEST_FIXED
    ):
        first -= 1
    return tuple(range(first, len(shape)))
