"""The expressions that users write, and the arrays that define their operators.

Their classes are public, so the rest of the package reads their insides through the functions at
the end of this file.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, overload

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph import pairs
from cupyops.compiler.graph.known import Given, Known, check_reaches, first_gpu, table
from cupyops.compiler.graph.node import Leaf, Node
from cupyops.compiler.program import Program, evaluated
from cupyops.proximal.arrays import (
    arithmetic_type,
    as_pairs,
    for_leaf,
    given,
    inward,
    lazy_array,
    number_array,
    outward,
    shown,
)
from cupyops.proximal.shapes import whole_numbers
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks, formats
from cupyops.runtime.aliases import Array, ArrayLike

# How tightly the text of an expression binds.
SUM, PRODUCT, ATOM = range(3)

# A piece of an expression's text. An operand comes with the tightness that spares it brackets.
Word: TypeAlias = "str | Coefficient | tuple[LinOp, int]"
Words = Sequence[Word]

# What a user may pass for an expression: one, or anything that a `Constant` takes.
ExpressionLike = Any

# The name of a public function, or of an arithmetic sign, and then its arguments.
Call = tuple[Any, ...]


class _Later:
    """A module that needs this one, and so is imported at its first use."""

    def __init__(self, name: str) -> None:
        self._name = f"cupyops.proximal.{name}"

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._name), name)


if TYPE_CHECKING:
    from cupyops.proximal import (
        arithmetic,
        compatibility,
        format1,
        numpy_like,
        operators,
        spelling,
        steps,
    )
else:
    arithmetic, compatibility = _Later("arithmetic"), _Later("compatibility")
    format1, numpy_like = _Later("format1"), _Later("numpy_like")
    operators, spelling, steps = _Later("operators"), _Later("spelling"), _Later("steps")

_OWN = ("_node", "_origin", "_is_complex")


class Origin(NamedTuple):
    """How an expression was made: its call, for a pickle, and its text."""

    call: Call
    words: Words
    tightness: int
    operands: list["LinOp"]


class _Clock:
    """Nanoseconds that always rise, also past those of a machine whose clock is ahead."""

    def __init__(self) -> None:
        self._latest = 0

    def now(self, after: int = 0) -> int:
        self._latest = now = max(time.time_ns(), self._latest + 1, after + 1)
        return now


_CLOCK = _Clock()


class LinOp:
    """An affine function of variables, which the operators and arithmetic build.

    Expressions add and subtract. A number or an array, on either side, is added to them or
    multiplies them element by element, and broadcasts to their shape. Basic indexing, ``A @ x``
    with a dense or sparse matrix, `T`, `reshape`, `ravel` and `sum` mean what they do in NumPy.
    An expression is complex if a variable or an array in it is.

    Examples
    --------
    >>> from cupyops.proximal import Variable, grad
    >>> x = Variable((2, 2))
    >>> y = 2 * grad(x) - 1
    >>> y
    <LinOp of shape (2, 2, 2): 2 * grad(x0, 2) - 1, where x0 = Variable((2, 2))>
    >>> x.value = [[0, 1], [5, 9]]
    >>> y.value[0, 0]
    array([9., 1.])
    """

    __array_ufunc__ = None  # so that NumPy and CuPy leave `array - x` to us

    def __init__(
        self,
        node: Node,
        call: Call,
        words: Words,
        tightness: int = ATOM,
        is_complex: bool | None = None,
    ) -> None:
        """Wrap a node, which holds pairs if it is complex: by default, if any of its words is."""
        operands = [word[0] for word in words if isinstance(word, tuple)]
        self._node, self._origin = node, Origin(call, words, tightness, operands)
        if is_complex is None:
            is_complex = any(each._is_complex for each in operands) or any(
                word.is_complex for word in words if isinstance(word, Coefficient)
            )
        self._is_complex: bool = is_complex

    @property
    def shape(self) -> Shape:
        return self._node.shape[:-1] if self._is_complex else self._node.shape

    @property
    def size(self) -> int:
        return prod(self.shape)

    def variables(self) -> list["Variable"]:
        """Return the variables, in the order of their creation."""
        return in_order_of_creation(each for each in parts_of(self) if isinstance(each, Variable))

    @property
    def value(self) -> Any:
        """The expression at its variables' values, or None if one has none.

        It is a CuPy array if any array in the expression is, and has the variables' type.
        """
        variables = self.variables()
        if any(variable.value is None for variable in variables):
            return None
        program = Program("evaluate", [self._node], [variable._node for variable in variables])
        values = {v: number_array(f"The value of {v!r}", v.value) for v in variables}
        devices = [*map(interchange.device_of, values.values())]
        device = first_gpu([*devices, *[source.home for source in program.sources]])
        for each in devices:
            check_reaches("A variable's value", each, device)
        constants = [each._node.array for each in parts_of(self) if isinstance(each, Constant)]
        dtype = arithmetic_type(*values.values() or constants)
        arrays = [inward(values[v], v._is_complex, device, dtype) for v in variables]
        result = program(device, dtype, arrays)[0]
        return outward(result.reshape(self._node.shape), self._is_complex)

    def __add__(self, other: ExpressionLike) -> "LinOp":
        return arithmetic.added([self, other])

    def __radd__(self, other: ExpressionLike) -> "LinOp":
        return arithmetic.added([other, self])

    def __sub__(self, other: ExpressionLike) -> "LinOp":
        return arithmetic.subtracted(self, as_expression(other))

    def __rsub__(self, other: ExpressionLike) -> "LinOp":
        return arithmetic.subtracted(as_expression(other), self)

    def __neg__(self) -> "LinOp":
        return LinOp(-self._node, ("negate", self), ["-", (self, ATOM)], PRODUCT)

    def __pos__(self) -> "LinOp":
        return self

    def __mul__(self, other: ExpressionLike) -> "LinOp":
        if not isinstance(other, LinOp) and getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented  # A function does its own arithmetic, with this as its weight.
        return arithmetic.product(self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: ExpressionLike) -> "LinOp":
        return arithmetic.quotient(self, other)

    def __matmul__(self, other: ExpressionLike) -> "LinOp":
        return numpy_like.matmul(self, other)

    def __rmatmul__(self, other: ExpressionLike) -> "LinOp":
        return numpy_like.matmul(other, self)

    def __getitem__(self, key: Any) -> "LinOp":
        return numpy_like.indexed(self, key)

    @property
    def T(self) -> "LinOp":
        """The axes in reverse order."""
        return operators.transpose(self, range(len(self.shape))[::-1])

    def reshape(self, *shape: Any) -> "LinOp":
        """The same elements in C order, in a shape that is one tuple or several numbers."""
        return operators.reshape(self, shape[0] if len(shape) == 1 else shape)

    def ravel(self) -> "LinOp":
        """The elements in C order, as a vector."""
        return self.reshape(-1)

    def sum(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> "LinOp":
        """The sum along some axes, or all. The adjoint repeats its argument along them."""
        return numpy_like.sum_along(self, axis, keepdims)

    def get_offset(self) -> Any:
        """The expression's value with all its variables 0."""
        return compatibility.offset_of(self)

    def forward(self, inputs: Sequence[ArrayLike], outputs: Sequence[ArrayLike]) -> None:
        """Fill `outputs[0]` with the linear part, of an array in `inputs` for each variable."""
        compatibility.forward(self, inputs, outputs)

    def adjoint(self, inputs: Sequence[ArrayLike], outputs: Sequence[ArrayLike]) -> None:
        """Fill an array in `outputs` for each variable with the adjoint of `inputs[0]`."""
        compatibility.adjoint(self, inputs, outputs)

    def __repr__(self) -> str:
        return f"<LinOp of shape {self.shape}: {spelling.spelled(self)}>"

    def __getstate__(self) -> dict[str, Any]:
        return formats.state(self, _OWN, steps=steps.recorded(self))

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = format1.expression(state) if formats.version(state) == 1 else state
        vars(self).update(vars(steps.replayed(state["steps"])), **state["attributes"])


class Variable(LinOp):
    """An unknown array of the given shape. Its `value` is None until it is set.

    With ``complex=True`` it holds complex numbers. Otherwise it stays real, even under complex
    coefficients. A solve that is given no `x0` starts from `initval`, if that is set.
    """

    initval: ArrayLike = None

    def __init__(self, shape: int | Sequence[int], *, complex: bool = False) -> None:
        is_complex = checks.flag("complex", complex)
        lengths = whole_numbers("shape", shape, 1)
        leaf = Leaf((), (*lengths, 2) if is_complex else lengths)
        super().__init__(leaf, (), (), is_complex=is_complex)
        self._created: tuple[int, ...] = (_CLOCK.now(),)  # and then when it was copied, each time
        self._value = None

    @property
    def value(self) -> Any:
        return self._value

    @value.setter
    def value(self, value: ArrayLike) -> None:
        array = None if value is None else _fitting(value, self)
        self._value = array
        if array is not None and self._is_complex and array.dtype.kind != "c":
            is_lazy = interchange.is_lazy(array)
            self._value = array + 0j if is_lazy else pairs.unpaired(as_pairs(array))

    def __repr__(self) -> str:
        return f"Variable({self.shape}{', complex=True' if self._is_complex else ''})"

    def __getstate__(self) -> dict[str, Any]:
        fields = {"shape": self.shape, "created": self._created, "hidden": isinstance(self, Hidden)}
        fields |= {"complex": True} if self._is_complex else {}
        return formats.state(self, (*_OWN, "_created", "_value"), value=self._value, **fields)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = format1.variable(state, type(self)) if formats.version(state) == 1 else state
        Variable.__init__(self, state["shape"], complex=state.get("complex", False))
        self._created = (*state["created"], _CLOCK.now(after=state["created"][-1]))
        self._value = state["value"]
        vars(self).update(state["attributes"])
        if state["hidden"]:
            self.__class__ = Hidden

    @property
    def _serial(self) -> tuple[Any, ...]:
        """Sorts variables in the order of their creation, in any process. A copy has its original's
        place, and comes after it."""
        return self._created[0], len(self._created), self._created


class Hidden(Variable):
    """An unknown that a prior brings along, and that is not among a problem's own variables."""

    def __repr__(self) -> str:
        return f"hidden {super().__repr__()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.shape,), self.__getstate__()  # since this class is private


class Constant(LinOp):
    """A copy of an array, as an expression. Its `value` can be replaced by one of its shape.

    It may be data, or any coefficient: a weight, a kernel, a matrix or a function's parameter.
    A Dask array stays lazy, for `cupyops.dask.solve`.
    """

    _node: Given

    def __init__(self, value: ExpressionLike) -> None:
        array = lazy_array("value", value)
        super().__init__(given("value", array), (), (), is_complex=array.dtype.kind == "c")

    @property
    def value(self) -> Any:
        if self._node.lazy:
            original = self._node.lazy.original
            return original + 0j if self._is_complex else original.copy()
        return shown(as_coefficient(self).array, self.shape)

    @value.setter
    def value(self, value: ArrayLike) -> None:
        self._node.replace(for_leaf("value", _fitting(value, self), self._is_complex))

    def __repr__(self) -> str:
        return f"Constant({as_coefficient(self)})"

    def __getstate__(self) -> dict[str, Any]:
        value = self.value if self._node.lazy else as_coefficient(self).array
        return formats.state(self, _OWN, value=value)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = format1.constant(state) if formats.version(state) == 1 else state
        Constant.__init__(self, state["value"])
        vars(self).update(state["attributes"])


@dataclass(frozen=True, eq=False)
class Coefficient:
    """An array that defines an operator or a function, and any `expression` that it follows."""

    name: str
    leaf: Known
    expression: LinOp | None = None
    is_complex: bool = False  # Its leaf then holds pairs.

    @property
    def shape(self) -> Shape:
        return self.leaf.shape[:-1] if self.is_complex else self.leaf.shape

    @property
    def array(self) -> Array:
        return outward(self.leaf.array, self.is_complex)

    @property
    def stored(self) -> ExpressionLike:
        """What a user would pass for it."""
        return self.expression or self.array

    def applied(self, x: LinOp, operator: Callable[[Known, Node], Node]) -> Node:
        """Return `operator(leaf, node)`, which is linear in a real leaf, and takes a real node or
        pairs. A complex coefficient is applied as its two parts."""
        if not self.is_complex:
            return operator(self.leaf, x._node)
        z = pairs_of(x)
        real, imaginary = (operator(_part(self.leaf, i), z) for i in (0, 1))
        return real + pairs.turned(imaginary, 1j)

    def __str__(self) -> str:
        if not self.shape and not self.leaf.device:
            return f"({complex(self.array):g})" if self.is_complex else f"{float(self.array):g}"
        return f"array[{'×'.join(map(str, self.shape))}]"


def as_expression(value: ExpressionLike) -> LinOp:
    return value if isinstance(value, LinOp) else Constant(value)


def coefficients(name: str, value: ExpressionLike, may_be_complex: bool = False) -> Coefficient:
    if interchange.is_lazy(value):  # Nothing that is built on a `Constant` depends on its value.
        value = Constant(lazy_array(name, value, may_be_complex))
    if not isinstance(value, LinOp):
        array = number_array(name, value, may_be_complex)
        return Coefficient(name, given(name, array), None, array.dtype.kind == "c")
    if value.variables():
        raise TypeError(
            f"{name} depends on a variable, and a product of two variables is not linear. "
            "Pass a number, an array or a Constant."
        )
    if value._is_complex and not may_be_complex:
        raise TypeError(f"{name} is complex, but it must hold real numbers.")
    return Coefficient(name, evaluated(value._node, name), value, value._is_complex)


weight_from = partial(coefficients, "weight", may_be_complex=True)


def _part(leaf: Known, position: int) -> Known:
    same = pairs.part(leaf, position)
    return table(leaf.name, same.shape, lambda xp, a: a[..., position], leaf, definition=same)


def _fitting(value: ArrayLike, leaf: LinOp) -> Array:
    array = lazy_array("value", value)
    if array.dtype.kind == "c" and not leaf._is_complex:
        raise TypeError(
            f"value has type {array.dtype}, but {leaf!r} holds real numbers. Make it complex, or "
            "pass value.real."
        )
    if array.shape != leaf.shape:
        raise ValueError(f"value has shape {array.shape}, but {leaf!r} has shape {leaf.shape}.")
    return array


@overload
def node_of(x: Constant) -> Given: ...
@overload
def node_of(x: LinOp) -> Node: ...
def node_of(x: LinOp) -> Node:
    """Return an expression's node. That of a complex one holds pairs."""
    return x._node


def holds_complex(x: LinOp) -> bool:
    return x._is_complex


def pair_axis(x: LinOp) -> Shape:
    """Return the axis that an expression's node has beyond its shape, or none."""
    return (2,) if x._is_complex else ()


def pairs_of(x: LinOp) -> Node:
    """Return an expression's node as pairs, even if it is real."""
    return x._node if x._is_complex else pairs.promoted(x._node)


def origin_of(x: LinOp) -> Origin:
    return x._origin


def parts_of(x: LinOp) -> list[LinOp]:
    """Return an expression and all that it is made of, each after its operands."""
    return in_order([x], attrgetter("_origin.operands"))


def coefficients_of(x: LinOp) -> list[Coefficient]:
    """Return the coefficients of all the operators in an expression."""
    arguments = [argument for part in parts_of(x) for argument in part._origin.call]
    return [each for each in arguments if isinstance(each, Coefficient)]


def as_coefficient(constant: Constant) -> Coefficient:
    return Coefficient("constant", constant._node, constant, constant._is_complex)


def in_order_of_creation(variables: Iterable[Variable]) -> list[Variable]:
    return sorted(variables, key=attrgetter("_serial"))
