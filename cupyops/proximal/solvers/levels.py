"""The values of the objective that a tolerance is measured from, all in float64."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from math import isfinite
from typing import Any, NamedTuple

from cupyops.proximal.functions import builtin, graphs
from cupyops.proximal.nodes.sums import sums
from cupyops.proximal.solvers import objective
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model, Term
from cupyops.proximal.solvers.pack import Pack
from cupyops.proximal.solvers.scales import Scales
from cupyops.runtime.gpu import Gpu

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
    """Most solves need none of the graphs here, so each is compiled when it is first asked for."""

    def __init__(self, model: Model, device: Gpu | None, unknowns: Pack) -> None:
        self._model, self._unknowns = model, unknowns
        self._machine = Machine(model.constants, device, "float64")
        self._floor: Floor | None = None

    def at(self, x: Any) -> float:
        """The objective of flat unknowns."""
        self._machine.refresh()
        totals = self._machine.read(self._values(self._machine.put(x))) if self._values else []
        return sum(totals) + self._model.constant

    def at_start(self, first: Mapping[Any, Any]) -> float | None:
        """The objective at a solve's first values, if it has one there."""
        x = self._machine.zeros(self._unknowns.size)
        for v in first.keys() & self._unknowns.shapes.keys():
            self._unknowns.view(x, v)[...] = self._machine.put(first[v])
        with suppress(ValueError):  # from a diff_fn outside its domain
            return value if isfinite(value := self.at(x)) else None
        return None

    def floor(self, x: Any, scales: Scales) -> Floor:
        """`x` is any point at which the functions are finite."""
        if self._floor is None:
            minima = {term: self._minimum(term, x, scales) for term in self._model.terms}
            counted = {t: t.fn.d if least is None else least for t, least in minima.items()}
            self._floor = Floor(counted, is_bound=None not in minima.values())
        return self._floor

    def _minimum(self, term: Term, x: Any, scales: Scales) -> float | None:
        fn = term.fn
        if graphs.is_builtin(fn) and not fn._has_outer_terms:
            is_linear = fn.alpha and isinstance(fn, builtin.sum_entries)
            return None if is_linear else graphs.constant(fn)
        self._machine.refresh()
        argument = self._machine.compile(
            "argument", term.at(self._unknowns.nodes), self._unknowns.leaf
        )
        u = self._machine.put(argument(self._machine.put(x)))
        rho = scales.slopes.get(term, 1) / scales.arguments.get(term, 1)
        near, far = (fn.eval(fn.prox(share * rho, u)) for share in (_WEAK, _WEAKER))
        # Along a ray, a thousand times the step would go a thousand times as far down.
        has_settled = near - far <= abs(fn.eval(u) - near) + 1e-9 * abs(near)
        return far if isfinite(far) and has_settled else None

    @cached_property
    def _values(self) -> Callable[[Any], Any] | None:
        if not (nodes := [*objective.values(self._model, self._unknowns.nodes).values()]):
            return None
        return self._machine.compile("objective", sums(nodes), self._unknowns.leaf)
