"""The solvers with a least-squares step: ADMM, and half-quadratic splitting."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.formulas import smaller
from cupyops.compiler.graph.node import Argument, Node, Operand, is_exactly
from cupyops.compiler.program import Program
from cupyops.proximal.expression import node_of
from cupyops.proximal.solvers import least_squares, norms
from cupyops.proximal.solvers.balance import Distances, Hints
from cupyops.proximal.solvers.engine import Checked
from cupyops.proximal.solvers.least_squares import Hessian
from cupyops.proximal.solvers.method import Method
from cupyops.proximal.solvers.model import Term, Unknowns, adjoint
from cupyops.proximal.solvers.pack import Key
from cupyops.proximal.solvers.residuals import Iterate
from cupyops.proximal.solvers.scales import MISFIT
from cupyops.runtime.aliases import Array

_RELAXATION = 1.5

_MOMENTUM = 0.95
_RHO_SCALE = 2**1.5
_RHO_RANGE = 1e6
_INNER_ITERATIONS = 100


class _WithLeastSquares(Method):
    """The variables' step minimises the quadratic terms plus rho/2 |K x + k − z|² for the rest.

    It is found as a correction to the present x, so rounding in that solve cannot bias the result.
    """

    def _absorbed_terms(self) -> list[Term]:
        return [term for term in self.bounds if term.quadratic]

    def _slopes(self, x: Unknowns) -> dict[Term, Node]:
        return {t: t.quadratic.gradient(t.at(x)) for t in self.absorbed if t.quadratic}

    def _fit(self, x: Unknowns, y: Mapping[Term, Node]) -> tuple[Unknowns, dict[Hashable, Node]]:
        """Return the new variables, and what a check should know of that solve."""
        correction, report = self._solver.solve(adjoint({**self._slopes(x), **y}.items(), x))
        return {v: x[v] - correction[v] for v in x}, report

    @cached_property
    def _solver(self) -> least_squares.Direct | least_squares.ConjugateGradients:
        """The solver of the least-squares step.

        In the test for a diagonal, each term has a norm of about 1, so that it misses none.
        """
        curved = {t: q for t in self.absorbed if t.quadratic and (q := t.quadratic.curvature)}
        weights = {t: q / self.scales.curvature(t) for t, q in curved.items()}
        weights |= dict.fromkeys(self.split, 1)
        gains = {t: c for t in weights if (c := norms.orthogonal_gain(t, self.machine))}
        weights = {t: w / max(self.bounds[t].values()) ** 2 for t, w in weights.items()}
        return least_squares.solver_for(
            self.machine,
            self.unknowns,
            Hessian(curved, gains),
            Hessian(weights, gains),
            self.numbers,
        )

    def _with_rhos(self, rhos: Mapping[Term, Operand]) -> dict[Hashable, Operand]:
        curvatures = {term: self._scales.curvature(term) for term in self.absorbed} | dict(rhos)
        return super()._with_rhos(rhos) | self._stable_steps(curvatures)

    def review(self, checked: Checked, hints: Hints) -> None:
        self.engine.inner_count = least_squares.reviewed(self.engine.inner_count, checked.totals)
        super().review(checked, hints)

    def describe(self) -> Iterator[tuple[str, Sequence[Term]]]:
        way = self._solver.describe(self.model.names, self.engine.inner_count)
        yield f"Least squares, {way}", self.absorbed
        for term in self.split:
            yield f"Split off, with rho = {self.numbers['rho', term]:.3g}", [term]


class Admm(_WithLeastSquares):
    """z ← prox(K x + y/rho) and y ← y + rho (K x − z), then least squares for K x = z − y/rho."""

    title = "ADMM"
    options = ("rho",)
    conv_check = 10

    def iteration(self, state: Mapping[Key, Node]) -> Iterate:
        x, y = self._unpacked(state)
        z, new_y = self._ascend(x, y)
        beyond = self._beyond(y, new_y)
        new_x, report = self._fit(x, beyond)
        slopes, drops = self._rebalanced(new_y | self._slopes(new_x))
        return Iterate(
            self._relaxed(state, beyond, new_x), new_x, z, slopes, {}, (), drops | report
        )

    def _rebalanced(
        self, slopes: dict[Term, Node]
    ) -> tuple[dict[Term, Node], dict[Hashable, Node]]:
        """Take the quadratic terms' slopes one gradient step further on, for a check.

        A stiff term's slope is mostly the rounding of x, which would hide that the others balance.
        The step undoes that even where it is too small to change x.
        """
        pulls = adjoint(slopes.items(), self.model.variables)
        step = {v: self.numbers.nodes["step", v] * pulls[v] for v in pulls}
        drops: dict[Hashable, Node] = {}  # by which the new tangents lie under their functions
        for t in self.absorbed:
            if (
                t.quadratic
                and t.quadratic.curvature
                and not t.direct
                and is_exactly(t.form.weight, 1)
            ):
                change = t.quadratic.curvature * (move := t.linear(step))
                slopes[t] -= change
                drops["drop", t] = 0.5 * (change * move)
        return slopes, drops

    def _moves(self, moves: Mapping[Key, Node]) -> Mapping[Key, Node]:
        x = {v: moves[v] for v in self.model.variables}
        return {**moves} | {("K x", t): t.linear(x) for t in self.split}

    def _distances(self) -> Distances:
        distances: dict[Hashable, Operand] = {t: self._scales.slopes[t] for t in self.split}
        return distances | {("K x", t): MISFIT * self._scales.arguments[t] for t in self.split}

    def _first_numbers(self, steps: Mapping[str, float]) -> dict[Hashable, Operand]:
        rhos = {t: steps.get("rho") or self._scales.curvature(t) for t in self.split}
        return self._with_rhos(rhos) | {"relaxation": 1.0 if self.is_plain else _RELAXATION}

    def _steps_from(self, distances: Distances) -> dict[Hashable, Operand]:
        return self._with_rhos({t: distances[t] / distances["K x", t] for t in self.split})


class HalfQuadraticSplitting(_WithLeastSquares):
    """z ← prox(K x), then least squares for K x = z. One iteration does that `max_inner_iters`
    times, and each has a larger rho than the last.

    A round is a proximal gradient step in z, so Nesterov's momentum speeds it up.
    """

    title = "half-quadratic splitting"
    options = ("rho_0", "rho_scale", "rho_max", "max_inner_iters")
    conv_check = 1
    eps_rel = 1e-3
    _term_numbers = ("rho", "cap")

    def _state_shapes(self) -> dict[Key, Shape]:
        return {key: node_of(v).shape for v in self.model.variables for key in (v, ("before", v))}

    def prepare(self, steps: Mapping[str, float]) -> None:
        self._rounds = int(steps.get("max_inner_iters", _INNER_ITERATIONS))
        self._factor = steps.get("rho_scale", _RHO_SCALE)
        super().prepare(steps)

    def start(self, first: Mapping[Key, Array]) -> None:
        present = {v: first[v] for v in self.model.variables if v in first}
        super().start(present | {("before", v): array for v, array in present.items()})

    def iteration(self, state: Mapping[Key, Node]) -> Iterate:
        old = {v: state[v] for v in self.model.variables}
        x = self._beyond({v: state["before", v] for v in old}, old)
        z, y = self._ascend(x, {})
        new_x, report = self._fit(x, y)
        before: dict[Key, Node] = {("before", v): node for v, node in old.items()}
        return Iterate({**new_x, **before}, new_x, z, y | self._slopes(new_x), {}, (), report)

    def _moves(self, moves: Mapping[Key, Node]) -> Mapping[Key, Node]:
        return {v: moves[v] for v in self.model.variables}

    def _first_numbers(self, steps: Mapping[str, float]) -> dict[Hashable, Operand]:
        rhos = {term: steps.get("rho_0") or self._scales.curvature(term) for term in self.split}
        caps = {term: steps.get("rho_max") or _RHO_RANGE * rho for term, rho in rhos.items()}
        numbers = self._with_rhos({term: smaller(rho, caps[term]) for term, rho in rhos.items()})
        numbers |= {("cap", term): cap for term, cap in caps.items()}
        return numbers | {"theta": 0.0 if self.is_plain else _MOMENTUM}

    @property
    def only_shortens_steps(self) -> bool:
        return not self.is_plain

    @property
    def is_exhausted(self) -> bool:
        return all(self.numbers["rho", term] == self.numbers["cap", term] for term in self.split)

    def advance(self, count: int) -> None:
        for _ in range(count):
            self._do_rounds(self._rounds)
            self.iterations += 1

    def _lead_in(self) -> None:
        self._do_rounds(self._rounds - 1)

    def _do_rounds(self, count: int) -> None:
        if self.iterations:
            self.numbers.update(self._growth, numbers=[self._factor])
        for _ in self.engine.advance(count):
            pass

    @cached_property
    def _growth(self) -> Program:
        nodes, factor = self.numbers.nodes, Argument((), (), 0)
        rhos = {t: smaller(factor * nodes["rho", t], nodes["cap", t]) for t in self.split}
        return self.numbers.change(self._with_rhos(rhos))
