"""The one algebra of proximal steps and values.

It is written on operands. With nodes it builds the graph that `prox` and the solvers compile, and
with arrays it computes at once, as a function of the user's needs. The integers 0 and 1 stand for
a part that is absent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.formulas import either, spread, times, where
from cupyops.compiler.graph.node import Node, Operand, is_exactly
from cupyops.compiler.graph.sums import summed

# From a step t and a point v to argmin g(x) + |x − v|² / 2t.
Prox = Callable[[Operand, Operand], Operand]


class Affine(NamedTuple):
    """The map `weight x + offset`, element by element."""

    weight: Operand = 1
    offset: Operand = 0

    def __call__(self, x: Operand) -> Operand:
        return self.weight * x + self.offset

    def before(self, prox: Prox) -> Prox:
        """Return the step of g(self(x)), from that of g. A weight of 0 leaves its element alone."""
        # A user's step is spared the zeros.
        weight = self.weight if isinstance(self.weight, Node) else either(self.weight, 1)

        def composed(step: Operand, v: Operand) -> Operand:
            moved = prox(weight * (weight * step), weight * v + self.offset)
            return where(self.weight, (moved - self.offset) / weight, v)

        return composed


class Quadratic(NamedTuple):
    """The function `curvature x²/2 + slope x`, element by element."""

    curvature: Operand = 0
    slope: Operand = 0

    def gradient(self, x: Node) -> Node:
        return spread(times(self.curvature, x) + self.slope, x.shape)

    def after(self, inner: Affine) -> "Quadratic":
        """Return the quadratic of inner(x), less a constant."""
        slope = times(self.curvature, inner.offset) + self.slope
        curvature = times(inner.weight, times(inner.weight, self.curvature))
        return Quadratic(curvature, times(inner.weight, slope))

    def added(self, other: "Quadratic") -> "Quadratic":
        return Quadratic(self.curvature + other.curvature, self.slope + other.slope)

    def minimum(self, step: Operand, v: Operand) -> tuple[Operand, Operand]:
        """Return the step that is left for a further term, and the proximal point."""
        v = v - times(step, self.slope)
        if is_exactly(self.curvature, 0):
            return step, v
        pull = 1 / (1 + step * self.curvature)
        return pull * step, pull * v


class Formulas(NamedTuple):
    """The formulas of a function f. Each takes the function's own parameters last."""

    moved: Callable[..., Operand]  # from a step and z to the proximal point
    shares: Callable[..., Operand] | None = None  # from z to an array whose sum is f less its least
    excess: Callable[..., Operand] | None = None  # from z to how far it lies outside f's domain
    quadratic: Quadratic | None = None  # if f is one
    slope: Callable[..., Operand] | None = None  # its gradient, if it bends by at most 1


@dataclass(eq=False)
class Form:
    """`F(x) = alpha f(weight (beta x − b)) + ⟨c, x⟩ + gamma |x|²`, with operands for parameters."""

    f: Formulas
    groups: Shape
    own: tuple[Operand, ...]
    alpha: Operand
    beta: Operand
    b: Operand
    c: Operand
    gamma: Operand
    weight: Operand = 1

    @cached_property
    def argument(self) -> Affine:
        """The map from x to f's argument."""
        return Affine(self.weight * self.beta, self.kept(times(self.weight, -self.b)))

    @cached_property
    def outer(self) -> Quadratic:
        return Quadratic(times(2, self.gamma), self.c)

    @property
    def has_outer_terms(self) -> bool:
        """Whether it has `c` or `gamma`, which a weight of 0 does not drop."""
        return not (is_exactly(self.c, 0) and is_exactly(self.gamma, 0))

    @cached_property
    def quadratic(self) -> Quadratic | None:
        """F less a constant, if it is quadratic or linear."""
        if is_exactly(self.alpha, 0):
            return self.outer
        if self.f.quadratic is None:
            return None
        inner = Quadratic(*[times(self.alpha, each) for each in self.f.quadratic])
        return inner.after(self.argument).added(self.outer)

    def kept(self, x: Operand) -> Operand:
        """Return `x`, with 0 in place of whatever lies under a weight of 0."""
        return x if is_exactly(x, 0) else where(self.weight, x, 0)

    def inner_prox(self, step: Operand, v: Operand) -> Operand:
        """Return the proximal point of `alpha f` alone. For a constraint that is the projection."""
        prox = self.argument.before(lambda t, z: self.f.moved(self.alpha * t, z, *self.own))
        return prox(step, v)

    def prox(self, step: Operand, v: Operand) -> Operand:
        if self.quadratic:
            return self.quadratic.minimum(step, v)[1]
        return self.inner_prox(*self.outer.minimum(step, v))

    def gradient(self, x: Node) -> Node:
        """Return the gradient of a function that is quadratic, or has a `slope`."""
        if self.quadratic:
            return self.quadratic.gradient(x)
        assert self.f.slope
        inner = self.f.slope(self.argument(x), *self.own) * (self.alpha * self.argument.weight)
        return inner + self.outer.gradient(x) if self.has_outer_terms else inner  # type: ignore[no-any-return]

    def shares(self, z: Operand) -> Operand:
        return self.f.shares(z, *map(self.kept, self.own)) if self.f.shares else 0

    def value(self, x: Node) -> Operand:
        """Return an array whose sum is F(x) less the least of `alpha f`. A constraint counts 0."""
        inner = times(self.alpha, self.shares(self.argument(x)))
        if not self.has_outer_terms:
            return inner
        return inner + summed((times(self.gamma, x) + self.c) * x, self.groups)
