"""Estimates by how much an iterate's objective exceeds the optimum.

Each term has a slope y at a point z, and so lies above its tangent there. Summed over the terms,

    F* ≥ L + ⟨r, x* − x⟩,    L = Σ f(z) + ⟨y, K x + k − z⟩,    r = Σ Kᵀ y.

L and r are known at a check. Where a quadratic term is directly on a variable, its curvature q
limits the last product to Σ r²/2q, and the bound is a proof. Elsewhere it needs the distance from
x to the optimum, for which the largest of four estimates stands in.
"""

from math import inf, sqrt
from typing import NamedTuple

from cupyops.proximal.expression import Variable, node_of
from cupyops.proximal.solvers.levels import Floor
from cupyops.proximal.solvers.method import Check, Method
from cupyops.proximal.solvers.model import Term

_HORIZON = 10  # times the iterations so far, for which a block is taken to keep its speed
_MISFITS = 4  # times a term's distance from its own minimum
_SPREAD = 0.1  # of a variable's deviation from its mean, which it is always taken to have left
_STEP_ROUNDING = 0.25  # the usual error of a proximal point, in units of the type's epsilon
_ROUNDINGS = 16  # of its operands, within which a residual cannot be expected to fall
_SMALL_SLOPE = 1e-6  # of the expected one. The square of such a slope must not underflow.


class Estimate(NamedTuple):
    total: float
    primal: float  # the part that falls with the primal residuals


class Gap:
    """Reads one check, while the method still has the steps that led to it."""

    def __init__(self, method: Method, check: Check) -> None:
        self._method, self._check, self._totals = method, check, check.totals
        self._epsilon = method.machine.epsilon

    def estimate(self, floor: Floor) -> Estimate:
        method, totals = self._method, self._totals
        slack = sum(
            totals["value", t] - totals["at z", t]
            for t in method.model.terms
            if ("at z", t) in totals
        )
        slack -= sum(totals["tangent", term] for term in method.split)
        # A multiplier that is still growing shows that meeting its constraint will cost more.
        unpaid = sum(self.norm("misfit", t) * self._travel(t) for t in self._constraints)
        primal = abs(slack) + unpaid
        drops = sum(totals.get(("drop", term), 0) for term in method.absorbed)
        dual = sum(self._descent(v, floor) for v in method.model.variables)
        return Estimate(primal + dual + drops, primal)

    @property
    def blur(self) -> float:
        """An upper estimate of the objective's error from rounding the data and the arithmetic."""
        method = self._method
        blur = sum(abs(self._totals.get(("value", term), 0)) for term in method.model.terms)
        for term in method.bounds:
            if not term.is_constraint:
                slope = method.scales.slopes[term]
                slope = self.norm("slope", term) if term.quadratic and not term.direct else slope
                blur += slope * self.operands(term)
        underflow = method.machine.tiny * sum(term.size for term in method.bounds)
        return self._epsilon * blur + underflow

    @property
    def is_at_rounding(self) -> bool:
        """Whether no step would change the iterate by more than a few roundings."""
        method, rounding = self._method, _ROUNDINGS * self._epsilon
        forces = {}  # what each term's slope is the difference of
        for term in method.bounds:
            is_split = term in method.split
            rho = self._rho(term) if is_split else method.scales.curvature(term)
            forces[term] = rho * self.operands(term) + self.norm("slope", term)
            if is_split and rho * self.norm("misfit", term) > rounding * forces[term]:
                return False
        for v in method.model.variables:
            total = self.norm("x", v) / method.numbers["step", v] + self.norm("slope", v)
            total += sum(method.bounds[term].get(v, 0) * force for term, force in forces.items())
            if self.norm("imbalance", v) > rounding * total:
                return False
        return True

    def norm(self, name: str, block: Variable | Term) -> float:
        return sqrt(self._totals.get((name, block), 0))

    def operands(self, term: Term) -> float:
        """Return the size of what a term's argument is computed from, before any cancellation."""
        gains = self._method.bounds.get(term, {})
        moving = sum(gain * self.norm("x", v) for v, gain in gains.items())
        return moving + float(self._method.scales.offsets.get(term, 0))

    def _descent(self, v: Variable, floor: Floor) -> float:
        """Return the most that the objective can still fall along r, on one variable."""
        distance, hidden = self._distance(v, floor), self._slope_rounding(v) + self._underflow(v)

        def along(norm: float) -> float:
            return norm * distance if norm else 0.0

        straight = along(self.norm("imbalance", v) + hidden)
        if ("curved", v) not in self._totals:
            return straight
        return min(straight, self._totals["curved", v] / 2 + along(self.norm("flat", v) + hidden))

    def _distance(self, v: Variable, floor: Floor) -> float:
        """Estimate how far one variable is from the optimum. docs/solvers.md explains each part."""
        method, totals, pull = self._method, self._totals, self._weakest_pull(v)
        distances = [abs(self._check.objective - floor.value) / pull if pull else inf]
        for term, gains in method.bounds.items():
            if v in gains and ("value", term) in totals:
                height = totals["value", term] + term.constant - floor.minima[term]
                slope = self.norm("slope", term) or method.scales.slopes[term]
                distances.append(_MISFITS * abs(height) / (gains[v] * slope))
        spread = sqrt(max(totals["x", v] - totals["sum", v] ** 2 / node_of(v).size, 0))
        return max(*distances, self._travel(v), _SPREAD * spread)

    def _weakest_pull(self, v: Variable) -> float:
        """Return the size of the slopes that r is the sum of, as the weakest elements feel them."""
        method = self._method
        shares = {t: method.evenness(t, v) for t, gains in method.bounds.items() if v in gains}
        own = min((shares[term] for term in method.absorbed if term in shares), default=1)
        pulls = [method.bounds[t][v] * share * self.norm("slope", t) for t, share in shares.items()]
        return sum(pulls) + own * self.norm("slope", v)

    def _slope_rounding(self, v: Variable) -> float:
        """Return the imbalance that rounding may hide.

        A slope is a proximal move over its step, so it is lost if the move rounds away.
        """
        method, lost = self._method, 0.0
        for term, gains in method.bounds.items():
            is_exact = term.is_constraint and not (term.offset or term.form.argument.offset)
            if v not in gains or is_exact:
                continue
            if term in method.split:
                lost += gains[v] * self._rho(term) * self.norm("z", term)
            elif not term.quadratic:
                lost += self.operands(term) / gains[v] / method.numbers["step", v]
        return _STEP_ROUNDING * self._epsilon * lost

    def _underflow(self, v: Variable) -> float:
        """Return the imbalance that a sum of squares may have lost, in a problem of tiny units."""
        method, unseen = self._method, sqrt(self._method.machine.tiny * node_of(v).size)
        slopes = [b[v] * method.scales.slopes[term] for term, b in method.bounds.items() if v in b]
        return unseen if _SMALL_SLOPE * min(slopes, default=inf) < unseen else 0.0

    def _travel(self, block: Variable | Term) -> float:
        check = self._check
        return self.norm("move", block) / check.span * _HORIZON * check.iterations

    @property
    def _constraints(self) -> list[Term]:
        return [term for term in self._method.split if term.is_constraint]

    def _rho(self, term: Term) -> float:
        return self._method.numbers["rho", term]
