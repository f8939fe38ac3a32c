"""The values of the objective that a tolerance is measured from, all in float64."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import isfinite
from typing import NamedTuple

from cupyops.compiler.graph.sums import sums
from cupyops.compiler.program import Program
from cupyops.proximal.functions import builtin
from cupyops.proximal.solvers import objective
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model, Term
from cupyops.proximal.solvers.pack import Key, Pack
from cupyops.proximal.solvers.scales import Scales
from cupyops.runtime.aliases import Array

# Shares of a function's usual curvature, at which a proximal step all but minimises it.
_WEAK, _WEAKER = 1e-6, 1e-9


class Floor(NamedTuple):
    """The terms' own minima. A term that has none counts only its `d`."""

    minima: Mapping[Term, float]
    is_bound: bool  # whether all have one, so that the optimum cannot lie lower

    @property
    def value(self) -> float:
        return sum(self.minima.values())


class Levels:
    """Finds the objective at a point, and the floor under it.

    Most solves need none of the graphs here, so each is compiled when it is first asked for.
    """

    def __init__(self, model: Model, solving: Machine) -> None:
        self._model, self._solving = model, solving
        self._machine = Machine(solving.device, "float64")
        self._unknowns = Pack("x", model.shapes, dtype=solving.dtype)
        self._floor: Floor | None = None

    def at(self, x: Array) -> float:
        """Return the objective of flat unknowns in the solve's type."""
        totals = self._machine.read(self._machine.run(self._values, x)[0]) if self._values else []
        return sum(totals) + self._model.constant

    def at_start(self, first: Mapping[Key, Array]) -> float | None:
        """Return the objective at a solve's first values, if it has one there."""
        x = self._packed(first)
        with suppress(ValueError):  # from a diff_fn outside its domain
            return value if isfinite(value := self.at(x)) else None
        return None

    def floor(self, x: Array, scales: Scales) -> Floor:
        """Return the terms' own minima, given any point `x` at which the functions are finite."""
        if self._floor is None:
            minima = {term: self._minimum(term, x, scales) for term in self._model.terms}
            counted = {t: t.fn.d if least is None else least for t, least in minima.items()}
            self._floor = Floor(counted, is_bound=None not in minima.values())
        return self._floor

    def _packed(self, first: Mapping[Key, Array]) -> Array:
        return self._solving.packed(self._unknowns, first)

    def _minimum(self, term: Term, x: Array, scales: Scales) -> float | None:
        fn = term.fn
        if term.is_builtin and not term.form.has_outer_terms:
            is_linear = fn.alpha and isinstance(fn, builtin.sum_entries)
            return None if is_linear else term.constant
        rho = scales.slopes.get(term, 1) / scales.arguments.get(term, 1)
        totals = self._descent(term, x, [_WEAK * rho, _WEAKER * rho])
        here, near, far = (total + term.constant for total in totals)
        # Along a ray, a thousand times the step would go a thousand times as far down.
        has_settled = near - far <= abs(here - near) + 1e-9 * abs(near)
        return far if isfinite(far) and has_settled else None

    def _descent(self, term: Term, x: Array, rhos: Sequence[float]) -> list[float]:
        """Return the sum of each array in `objective.descent`."""
        machine, unknowns = self._machine, self._unknowns
        totals = sums(objective.descent(term, unknowns.nodes, rhos))
        return machine.read(machine.run(machine.program("descent", [totals], unknowns.leaf), x)[0])

    @cached_property
    def _values(self) -> Program | None:
        if not (nodes := [*objective.values(self._model, self._unknowns.nodes).values()]):
            return None
        return self._machine.program("objective", [sums(nodes)], self._unknowns.leaf)
