"""A built-in function's proximal step and value as graphs, for a solver to fuse with its operators.

Unlike `ProximalStep`, these leave out each parameter that has no effect.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from cupyops.proximal.codegen.builder import Builder, Point, broadcast
from cupyops.proximal.codegen.ir import Operation, Value
from cupyops.proximal.data import Data
from cupyops.proximal.functions import builtin
from cupyops.proximal.functions.base import ProxFn
from cupyops.proximal.functions.kernel import Formula, group_squares
from cupyops.proximal.nodes.arithmetic import difference, known, mapped, number, unless_dropped
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.nodes.pointwise import Negate, Zero, total
from cupyops.proximal.shapes import Shape

# From a step t and a point v to argmin g(x) + |x − v|² / 2t.
Prox = Callable[[Node, Node], Node]

ONE = number("one", 1)

_BUILTIN = {each for each in vars(builtin).values() if isinstance(each, type)} - {ProxFn}


class Affine(NamedTuple):
    """The map `weight x + offset`, element by element. None stands for 1 and for 0."""

    weight: Node | None = None
    offset: Node | None = None

    def __call__(self, x: Node) -> Node:
        return plus(times(self.weight, x), self.offset)

    def before(self, prox: Prox) -> Prox:
        """The step of g(self(x)), from that of g. A weight of 0 leaves its element alone."""
        weight, offset = self

        def composed(step: Node, v: Node) -> Node:
            moved = prox(times(weight, times(weight, step)), self(v))
            if offset:
                moved = difference(moved, offset)
            if not weight:
                return moved
            return mapped("moved", lambda z, w, v: unless_dropped(w, z / w, v), moved, weight, v)

        return composed


class Quadratic(NamedTuple):
    """The function `curvature x²/2 + slope x`, element by element. None stands for 0."""

    curvature: Node | None = None
    slope: Node | None = None

    def gradient(self, x: Node) -> Node:
        curved = times(self.curvature, x) if self.curvature else Zero((), x.shape)
        return plus(curved, self.slope)

    def after(self, inner: Affine) -> "Quadratic":
        """That of inner(x), less a constant."""
        curvature, slope = self
        if curvature and inner.offset:
            slope = plus(times(curvature, inner.offset), slope)
        return Quadratic(
            curvature and times(inner.weight, times(inner.weight, curvature)),
            slope and times(inner.weight, slope),
        )

    def added(self, other: "Quadratic") -> "Quadratic":
        return Quadratic(*[plus(a, b) if a else b for a, b in zip(self, other, strict=True)])

    def minimum(self, step: Node, v: Node) -> tuple[Node, Node]:
        """Its proximal point, and the step that is left there for a further term."""
        if self.slope:
            v = mapped("centre", lambda v, t, slope: v - t * slope, v, step, self.slope)
        if not self.curvature:
            return step, v
        pull = mapped("pull", lambda one, t, q: one / (one + t * q), ONE, step, self.curvature)
        return times(pull, step), times(pull, v)


def times(weight: Node | None, x: Node) -> Node:
    return mapped("product", lambda w, x: w * x, weight, x) if weight else x


def plus(x: Node, offset: Node | None) -> Node:
    return mapped("sum", lambda x, k: x + k, x, offset) if offset else x


def is_builtin(fn: ProxFn) -> bool:
    """Whether these graphs describe it. A subclass may have changed anything."""
    return type(fn) in _BUILTIN or not fn.alpha


def is_constraint(fn: ProxFn) -> bool:
    return bool(fn.alpha) and is_builtin(fn) and isinstance(fn, builtin._Constraint)


def as_quadratic(fn: ProxFn) -> Quadratic | None:
    """The function less a constant, if it is quadratic or linear."""
    if not is_builtin(fn):
        return None
    if not fn.alpha or isinstance(fn, builtin.zero_prox):
        return outer_quadratic(fn)
    if isinstance(fn, builtin.sum_squares):
        inner = Quadratic(curvature=number("curvature", 2 * fn.alpha))
    elif isinstance(fn, builtin.sum_entries):
        inner = Quadratic(slope=number("slope", fn.alpha))
    else:
        return None
    return inner.after(argument(fn)).added(outer_quadratic(fn))


def outer_quadratic(fn: ProxFn) -> Quadratic:
    """`⟨c, x⟩ + gamma |x|²`."""
    return Quadratic(number("curvature", 2 * fn.gamma) if fn.gamma else None, _nonzero(fn._terms.c))


def inner_prox(fn: ProxFn) -> Prox:
    """The step of `alpha f(beta x − b)`. For a constraint that is the projection."""
    formula, alpha = fn._formula, number("alpha", fn.alpha)
    assert formula

    def prox(step: Node, z: Node) -> Node:
        return _Moved((z, *[times(alpha, step)] * formula.takes_step), z.shape, fn, formula)

    return argument(fn).before(prox)


def prox(fn: ProxFn, step: Node, v: Node) -> Node:
    if quadratic := as_quadratic(fn):
        return quadratic.minimum(step, v)[1]
    return inner_prox(fn)(*outer_quadratic(fn).minimum(step, v))


def value(fn: ProxFn, x: Node) -> Node | None:
    """An array whose sum is F(x) − `constant(fn)`, with a constraint as 0, or None for 0."""
    parts, (curvature, slope) = [], outer_quadratic(fn)
    if fn.alpha and fn._formula and fn._formula.value:
        share = fn.alpha / prod(x.shape[axis] for axis in fn._groups)
        shares = _Shares((argument(fn)(x),), x.shape, fn, fn._formula)
        parts.append(times(number("share", share), shares))
    if curvature:
        parts.append(times(number("gamma", fn.gamma), times(x, x)))
    if slope:
        parts.append(times(slope, x))
    return total(parts) if parts else None


def constant(fn: ProxFn) -> float:
    """What `value` leaves out: `d`, and the minimum of `alpha f`, so that sums keep digits."""
    return fn.d + fn.alpha * fn._least if is_builtin(fn) and fn.alpha else fn.d


def argument(fn: ProxFn) -> Affine:
    """f's: `weight (beta x − b)`."""
    weight = known(fn._weight) if fn._weight else None
    b = _nonzero(fn._terms.b)
    return Affine(
        weight if fn.beta == 1 else times(weight, number("beta", fn.beta)),
        b and kept(fn, times(weight, Negate((b,), b.shape))),
    )


def kept(fn: ProxFn, x: Node) -> Node:
    """`x`, with 0 in place of whatever lies under a weight of 0."""
    if not fn._weight:
        return x
    return mapped("kept", lambda w, x: unless_dropped(w, x, w), known(fn._weight), x)


def _nonzero(array: Data) -> Node | None:
    return known(array) if any(array.extremes) else None


@dataclass(frozen=True, eq=False, repr=False)
class _OfFormula(Node):
    """Its first input is f's argument."""

    fn: ProxFn
    formula: Formula

    work = 8
    is_elementwise = True

    @property
    def data(self) -> list[Data]:
        return [*self.formula.arrays, *filter(None, [self.fn._weight])]

    @property
    def together(self) -> Shape:
        return tuple(sorted(self.formula.group or ()))

    def reads(self, source: Node) -> float:
        return 1 if source.shape else 1 / self.size

    def _call(self, function: str, at: Builder, index: Point) -> Value:
        operands = [at.read(source, broadcast(index, source.shape)) for source in self.inputs]
        operands += [at.coefficient(array, index) for array in self.formula.arrays]
        if self.formula.group is not None:
            operands.append(group_squares(self, at, index, partial(at.read, self.inputs[0])))
        return Operation(function, tuple(operands))


@dataclass(frozen=True, eq=False, repr=False)
class _Moved(_OfFormula):
    """The proximal step of f. A second input is the step."""

    name = "moved"

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        z, *steps = inputs
        return self.fn._prox(1 / steps[0] if steps else 1, z)  # type: ignore[no-any-return]

    def element(self, at: Builder, index: Point) -> Value:
        return self._call(self.formula.function, at, index)


@dataclass(frozen=True, eq=False, repr=False)
class _Shares(_OfFormula):
    """An array whose sum is f less its minimum, times the size of a group."""

    name = "share"

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        groups = self.size // prod(self.shape[axis] for axis in self.together)
        return np.full(self.shape, self.fn._above_least(inputs[0]) / groups, dtype)

    def element(self, at: Builder, index: Point) -> Value:
        assert self.formula.value
        share = self._call(self.formula.value, at, index)
        if not self.fn._weight:
            return share
        weight = at.coefficient(self.fn._weight, index)
        return Operation("unless_dropped", (weight, share, weight))
