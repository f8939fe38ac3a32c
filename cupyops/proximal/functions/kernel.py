"""A function's proximal step as a node, which the generator makes one kernel of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cupyops.proximal.codegen.builder import Builder, Point, broadcast, replaced
from cupyops.proximal.codegen.ir import Argument, Named, Operation, Value
from cupyops.proximal.data import Data
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.shapes import Shape


class Terms(NamedTuple):
    """The parameters of `alpha f(beta x − b) + ⟨c, x⟩ + gamma |x|² + d`."""

    alpha: float
    beta: float
    b: Data
    c: Data
    gamma: float
    d: float

    def check_range(self, dtype: str) -> None:
        """Refuse numbers whose products in a proximal step the type cannot hold."""
        most, square = float(np.finfo(dtype).max), self.beta**2
        if max(square, 1 / square, abs(self.alpha) * max(square, 1), 2 * self.gamma) > most:
            raise ValueError(
                f"alpha={self.alpha:g}, beta={self.beta:g} and gamma={self.gamma:g} overflow "
                f"{dtype} in a proximal step. Change the problem's units, or work in a wider type."
            )


class Formula(NamedTuple):
    """The proximal step of f, as a device function of kernels_cu/compiler/prox.cuh.

    It takes an element, the step if `takes_step`, the elements of `arrays`, and the sum of squares
    over the axes in `group` if that is not None. `value` gives f from the same, less the step, and
    is None where f is 0.
    """

    function: str
    takes_step: bool = True
    arrays: tuple[Data, ...] = ()
    group: Shape | None = None
    value: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class ProximalStep(Node):
    """Its inputs are v, and rho unless that is a number.

    The host's numbers are rho (or anything), alpha beta², beta and 2 gamma.
    """

    formula: Formula | None  # None if alpha is 0
    b: Data
    c: Data
    weight: Data | None

    name = "prox"

    @property
    def data(self) -> list[Data]:
        return [*super().data, *(self.formula.arrays if self.formula else ())]

    @property
    def together(self) -> Shape:
        return tuple(sorted(self.formula.group or ())) if self.formula else ()

    def element(self, at: Builder, index: Point) -> Value:
        number, steepness, beta, twice_gamma = map(Argument, range(4))
        v, *rhos = self.inputs
        # A group has one rho and one weight, so they are read once, at its first element.
        first = replaced(index, self.together, [index[axis] * 0 for axis in self.together])
        rho = at.read(rhos[0], broadcast(first, rhos[0].shape)) if rhos else number
        weight = self.weight and at.coefficient(self.weight, first)
        curvature = Named("curvature", rho + twice_gamma)
        pull = Named("pull", rho / curvature)

        def centre(point: Point) -> Value:
            """The minimum without f."""
            return Named(
                "centre", pull * at.read(v, point) - at.coefficient(self.c, point) / curvature
            )

        def argument(point: Point, x: Value) -> Value:
            z = beta * x - at.coefficient(self.b, point)
            return Named("z", weight * z if weight else z)

        unmoved = centre(index)
        if not self.formula:
            return unmoved
        step = steepness / curvature
        step = Named("step", step * Operation("square", (weight,)) if weight else step)
        operands = [argument(index, unmoved), *[step] * self.formula.takes_step]
        operands += [at.coefficient(array, index) for array in self.formula.arrays]
        if self.formula.group is not None:
            operands.append(group_squares(self, at, index, lambda p: argument(p, centre(p))))
        moved: Value = Named("moved", Operation(self.formula.function, tuple(operands)))
        moved = ((moved / weight if weight else moved) + at.coefficient(self.b, index)) / beta
        return Operation("unless_dropped", (weight, moved, unmoved)) if weight else moved


def group_squares(
    node: Node, at: Builder, index: Point, element: Callable[[Point], Value]
) -> Value:
    """The sum of the squares of `element` over the node's group that holds `index`."""

    def term(member: Point) -> Value:
        return Operation("square", (element(replaced(index, node.together, member)),))

    return at.group_total("squares", [node.shape[axis] for axis in node.together], term)


def host_numbers(rho: float, terms: Terms) -> Sequence[float]:
    return rho, terms.alpha * terms.beta**2, terms.beta, 2 * terms.gamma
