"""Measures a check against what "converged" promises. Each answer is a share of that promise."""

from collections.abc import Mapping
from functools import cached_property
from math import sqrt

from cupyops.proximal.solvers.gap import Estimate, Gap
from cupyops.proximal.solvers.method import Check, Method
from cupyops.proximal.solvers.model import Term
from cupyops.proximal.solvers.objective import largest
from cupyops.proximal.solvers.pack import Key
from cupyops.proximal.solvers.residuals import ratio
from cupyops.runtime.aliases import Array

# At a method's own eps_rel, the objective is within these shares of the optimum's height and of the
# start's, and a constraint within the first of its scale. A height is measured from the `Floor`.
_OF_HEIGHT, _OF_START = 1e-3, 1e-10

_NEGLIGIBLE = 0.1  # of the promise
_FAR_BELOW = 1e-5  # of the usual height. Above this, the start's does not matter.

# A constraint such as K x ≥ 0 may have no scale of its own. It then has these shares of its
# operands, and of their expected size.
_OF_OPERANDS, _OF_USUAL = 1e-3, 1e-4
_PROJECTION_ROUNDINGS = 1000  # of the mean element, which the largest one's rounding stays within


class Tolerance:
    def __init__(self, method: Method, first: Mapping[Key, Array], eps_rel: float) -> None:
        """Measure the checks of a method, which has started from the values in `first`."""
        self._method, self._first = method, first
        self._looseness = eps_rel / method.eps_rel
        self._violations: tuple[Array, dict[Term, float]] = None, {}

    def error(self, check: Check, gap: Gap) -> Estimate:
        """Estimate the objective's error from the check's sums alone."""
        floor = self._method.levels.floor(check.x, self._method.scales)
        height = abs(check.objective - floor.value)
        estimate, allowed = gap.estimate(floor), self._allowed(check)
        total = min(estimate.total, height) if floor.is_bound else estimate.total
        return Estimate(ratio(total, allowed), ratio(estimate.primal, allowed))

    def confirmed(self, error: float, check: Check, gap: Gap) -> float:
        """Add what takes further work to find: the objective's rounding, and the constraints."""
        allowed = self._allowed(check)
        if self._method.machine.dtype != "float64" and gap.blur > _NEGLIGIBLE * allowed:
            error += ratio(abs(self._method.levels.at(check.x) - check.objective), allowed)
        violations = self.violations(check.x).items()
        return largest([error, *[ratio(size, self._slack(t, gap)) for t, size in violations]])

    def violations(self, x: Array) -> dict[Term, float]:
        """Return the most by which an element lies outside each function's domain."""
        if x is not self._violations[0]:
            self._violations = x, self._method.violations(x)
        return self._violations[1]

    def _allowed(self, check: Check) -> float:
        levels, scales = self._method.levels, self._method.scales
        floor = levels.floor(check.x, scales).value
        height = abs(check.objective - floor)
        usual = sum(slope * scales.arguments[term] for term, slope in scales.slopes.items())
        start = self._start if height <= _FAR_BELOW * usual else None
        start_height = 0 if start is None else abs(start - floor)
        return self._looseness * (_OF_HEIGHT * height + _OF_START * start_height)

    @cached_property
    def _start(self) -> float | None:
        return self._method.levels.at_start(self._first)

    def _slack(self, term: Term, gap: Gap) -> float:
        """Return by how much one element may lie outside a function's domain."""
        method, operands = self._method, gap.operands(term)
        if term.is_constraint and term in method.model.projected:
            # The result is projected onto it, so more than rounding shows an empty intersection.
            slack = _PROJECTION_ROUNDINGS * method.machine.epsilon * operands
        else:
            gains = method.bounds.get(term, {})
            usual = sum(gain * method.scales.unknowns[v] for v, gain in gains.items())
            own = max(gap.norm("z", term), method.scales.offsets.get(term, 0))
            scale = max(own, _OF_OPERANDS * operands, _OF_USUAL * usual)
            slack = self._looseness * _OF_HEIGHT * scale
        steepness = method.scales.steepness[term] if term.is_builtin else 1
        return steepness * slack / sqrt(term.size)
