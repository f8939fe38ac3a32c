"""The solvers with a least-squares step: ADMM, and half-quadratic splitting."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from cupyops.proximal.functions import graphs
from cupyops.proximal.nodes.arithmetic import difference, number
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.nodes.whole import Call
from cupyops.proximal.shapes import Shape
from cupyops.proximal.solvers import least_squares
from cupyops.proximal.solvers.balance import Balance, Hints
from cupyops.proximal.solvers.method import Check, Method
from cupyops.proximal.solvers.model import Term, Unknowns, adjoint
from cupyops.proximal.solvers.residuals import Iterate
from cupyops.proximal.solvers.scales import MISFIT

_RELAXATION = 1.5

_MOMENTUM = 0.95
_RHO_SCALE = 2**1.5
_RHO_RANGE = 1e6
_INNER_ITERATIONS = 100


class _WithLeastSquares(Method):
    """The variables' step minimises the quadratic terms plus rho/2 |K x + k − z|² for the rest.

    It is found as a correction to the present x, so rounding in that solve cannot bias the result.
    """

    _solver: least_squares.Solver

    def _absorbed_terms(self) -> list[Term]:
        return [term for term in self.bounds if term.quadratic]

    def _weighted_terms(self) -> list[Term]:
        """That of a quadratic term is a factor on its curvature, and is 1 during a solve."""
        return [*self.split, *self.absorbed]

    def _slopes(self, x: Unknowns) -> dict[Term, Node]:
        return {t: t.quadratic.gradient(t.at(x)) for t in self.absorbed if t.quadratic}

    def _fit(self, x: Unknowns, y: Mapping[Term, Node]) -> Unknowns:
        gradient = self.unknowns.joined(adjoint({**self._slopes(x), **y}.items(), x))
        correction = self.unknowns.parts(Call((gradient,), gradient.shape, self._solver.solve))
        return {v: difference(x[v], correction[v]) for v in x}

    def _hessian(self, p: Unknowns) -> Unknowns:
        weights = {t: self.numbers.node(("rho", t)) for t in self.split}
        for t in self.absorbed:
            if t.quadratic and t.quadratic.curvature:
                weights[t] = graphs.times(self.numbers.node(("rho", t)), t.quadratic.curvature)
        return adjoint([(t, graphs.times(w, t.linear(p))) for t, w in weights.items()], p)

    def _take_rhos(self, rhos: Mapping[Term, float]) -> None:
        if not hasattr(self, "_solver"):
            self._solver = self._new_solver()
        self._set_numbers(rhos)
        self._solver.prepare()

    def _new_solver(self) -> least_squares.Solver:
        """Each term gets a Hessian of norm about 1, so that the test for a diagonal misses none."""
        for term, gains in self.bounds.items():
            own = self.scales.curvature(term) if term in self.absorbed else 1
            self.numbers["rho", term] = 1 / (own * max(gains.values()) ** 2)
        solver = least_squares.solver_for(self.machine, self.unknowns, self._hessian, self.numbers)
        for term in self.absorbed:
            self.numbers["rho", term] = 1.0
        return solver

    def _set_numbers(self, rhos: Mapping[Term, float]) -> None:
        for term, rho in rhos.items():
            self._set_rho(term, rho)
        curvatures = {term: self.scales.curvature(term) for term in self.absorbed} | dict(rhos)
        for v in self.model.variables:
            diagonal = sum(self.bounds[t].get(v, 0) ** 2 * c for t, c in curvatures.items())
            self.numbers["step", v] = 1 / (diagonal or 1)

    def start(self, first: Mapping[Any, Any], steps: Mapping[str, float]) -> None:
        super().start(first, steps)
        self._solver.restart()

    def adapt(self, check: Check, hints: Hints) -> None:
        self._solver.review()
        super().adapt(check, hints)

    def describe(self) -> Iterator[tuple[str, Sequence[Term]]]:
        yield f"Least squares, {self._solver.describe(self.model.names)}", self.absorbed
        for term in self.split:
            yield f"Split off, with rho = {self.numbers['rho', term]:.3g}", [term]


class Admm(_WithLeastSquares):
    """z ← prox(K x + y/rho) and y ← y + rho (K x − z), then least squares for K x = z − y/rho."""

    title = "ADMM"
    options = ("rho",)
    conv_check = 10

    def _iterate(self, state: Mapping[Any, Node]) -> Iterate:
        x, y = self._unpacked(state)
        z, new_y = self._ascend(x, y)
        beyond = self._beyond(y, new_y)
        new_x = self._fit(x, beyond)
        slopes, drops = self._rebalanced(new_y | self._slopes(new_x))
        return Iterate(self._relaxed(state, beyond, new_x), new_x, z, slopes, {}, (), drops)

    def _rebalanced(self, slopes: dict[Term, Node]) -> tuple[dict[Term, Node], list[Node]]:
        """Take the quadratic terms' slopes one gradient step further on, for a check.

        A stiff term's slope is mostly the rounding of x, which would hide that the others balance.
        The step undoes that even where it is too small to change x.
        """
        pulls = adjoint(slopes.items(), self.model.variables)
        step = {v: graphs.times(self.numbers.node(("step", v)), pulls[v]) for v in pulls}
        drops = []
        for t in self.absorbed:
            if t.quadratic and t.quadratic.curvature and not (t.direct or t.fn._weight):
                change = graphs.times(t.quadratic.curvature, move := t.linear(step))
                slopes[t] = difference(slopes[t], change)
                drops.append(graphs.times(number("half", 0.5), graphs.times(change, move)))
        return slopes, drops

    def _moves(self, moves: Mapping[Any, Node]) -> Mapping[Any, Node]:
        x = {v: moves[v] for v in self.model.variables}
        return {**moves} | {("K x", t): t.linear(x) for t in self.split}

    def _begin(self, steps: Mapping[str, float]) -> None:
        self.numbers["theta"] = 1.0
        self.numbers["relaxation"] = 1.0 if self.is_plain else _RELAXATION
        distances: dict[Hashable, float] = {t: self.scales.slopes[t] for t in self.split}
        distances |= {("K x", t): MISFIT * self.scales.arguments[t] for t in self.split}
        self.balance = None if self.is_plain else Balance(distances)
        self._take_rhos({t: steps.get("rho") or self.scales.curvature(t) for t in self.split})

    def _take_steps_from(self, distances: Mapping[Hashable, float]) -> None:
        self._take_rhos({t: distances[t] / distances["K x", t] for t in self.split})


class HalfQuadraticSplitting(_WithLeastSquares):
    """z ← prox(K x), then least squares for K x = z. One iteration does that `max_inner_iters`
    times, and each has a larger rho than the last.

    A round is a proximal gradient step in z, so Nesterov's momentum speeds it up.
    """

    title = "half-quadratic splitting"
    options = ("rho_0", "rho_scale", "rho_max", "max_inner_iters")
    conv_check = 1
    eps_rel = 1e-3

    def _state_shapes(self) -> dict[Any, Shape]:
        return {key: v.shape for v in self.model.variables for key in (v, ("before", v))}

    def start(self, first: Mapping[Any, Any], steps: Mapping[str, float]) -> None:
        present = {v: first[v] for v in self.model.variables if v in first}
        super().start(present | {("before", v): array for v, array in present.items()}, steps)

    def _iterate(self, state: Mapping[Any, Node]) -> Iterate:
        old = {v: state[v] for v in self.model.variables}
        x = self._beyond({v: state["before", v] for v in old}, old)
        z, y = self._ascend(x, {})
        new_x = self._fit(x, y)
        before: dict[Any, Node] = {("before", v): node for v, node in old.items()}
        return Iterate({**new_x, **before}, new_x, z, y | self._slopes(new_x), {})

    def _moves(self, moves: Mapping[Any, Node]) -> Mapping[Any, Node]:
        return {v: moves[v] for v in self.model.variables}

    def _begin(self, steps: Mapping[str, float]) -> None:
        self.numbers["theta"] = 0.0 if self.is_plain else _MOMENTUM
        self._rounds = int(steps.get("max_inner_iters", _INNER_ITERATIONS))
        self._factor = steps.get("rho_scale", _RHO_SCALE)
        self._rhos = {
            term: steps.get("rho_0") or self.scales.curvature(term) for term in self.split
        }
        self._caps = {t: steps.get("rho_max") or _RHO_RANGE * r for t, r in self._rhos.items()}
        self._rhos = {term: min(rho, self._caps[term]) for term, rho in self._rhos.items()}
        self._take_rhos(self._rhos)

    @property
    def only_shortens_steps(self) -> bool:
        return not self.is_plain

    @property
    def is_exhausted(self) -> bool:
        return self._rhos == self._caps

    def advance(self, count: int) -> None:
        for _ in range(count):
            ((state, _),) = self._engine.advance(self._lead_in(self._progress[0]), 1)
            self._progress = state, self.iterations + 1

    def _lead_in(self, state: Any) -> Any:
        if self.iterations and not self.is_exhausted:
            self._rhos = {t: min(self._factor * r, self._caps[t]) for t, r in self._rhos.items()}
            self._take_rhos(self._rhos)
        for later, _ in self._engine.advance(state, self._rounds - 1):
            state = later
        return state
