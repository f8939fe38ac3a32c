"""The graphs that the solvers share: the pieces of an iteration, and the sums of its check."""

from collections.abc import Hashable, Mapping
from functools import partial, reduce
from typing import ClassVar

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.formulas import square, times
from cupyops.compiler.graph.indexing import sliced
from cupyops.compiler.graph.node import Node, Operand
from cupyops.proximal.expression import Variable
from cupyops.proximal.functions.algebra import Quadratic
from cupyops.proximal.solvers import norms, objective, residuals, scales, tangents
from cupyops.proximal.solvers.balance import Distances
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model, Term, Unknowns
from cupyops.proximal.solvers.numbers import Numbers
from cupyops.proximal.solvers.pack import Key, Pack
from cupyops.proximal.solvers.residuals import Iterate
from cupyops.proximal.solvers.scales import Data


class Scheme:
    """A method's mathematics on one problem: its splitting, and its steps and iteration as graphs.

    The state has the variables, and a multiplier for each term in `split`. Each variable and each
    split term has a "step" among the `numbers`, and each such term has its inverse, "rho".
    """

    _term_numbers: ClassVar[tuple[str, ...]] = ("rho",)

    def __init__(self, model: Model, machine: Machine) -> None:
        self.model, self.machine = model, machine
        bounds = {term: self._bounds_of(term) for term in model.terms}
        self.bounds = {term: each for term, each in bounds.items() if each}
        self.absorbed = self._absorbed_terms()
        self.split = [term for term in self.bounds if term not in self.absorbed]
        self.unknowns = Pack("x", model.shapes)
        self._evenness: dict[tuple[Term, Variable], float] = {}

        estimated = scales.estimate(model, self.bounds, {t: self._typical(t) for t in model.terms})
        self._scales_leaf = leaf = machine.numbers(estimated.nodes)
        self._scales = estimated.with_values(sliced(leaf, (), i) for i in range(leaf.size))
        keys = [("step", each) for each in (*model.variables, *self.split)]
        keys += [(name, term) for name in self._term_numbers for term in self.split]
        keys += [(name, key) for name in ("distance", "first") for key in self._distances()]
        self.numbers = Numbers(machine, ["theta", "relaxation", *keys])

    def evenness(self, term: Term, v: Variable) -> float:
        if (term, v) not in self._evenness:
            self._evenness[term, v] = self._evenness_of(term, v)
        return self._evenness[term, v]

    # What it reads from the problem's arrays, besides its graphs. A solve in chunks cannot.

    def _bounds_of(self, term: Term) -> dict[Variable, Operand]:
        return norms.bounds_of(term, self.machine)

    def _typical(self, term: Term) -> Data:
        return scales.typical(term)

    def _evenness_of(self, term: Term, v: Variable) -> float:
        return norms.evenness(term.operator_on(v), v, partial(norms.gains_of, self.machine))

    # What each method defines.

    def _absorbed_terms(self) -> list[Term]:
        """Return the terms that the variables' own step takes."""
        raise NotImplementedError

    @property
    def _satisfied(self) -> list[Term]:
        """The constraints that each iterate meets."""
        return self.absorbed

    def _state_shapes(self) -> dict[Key, Shape]:
        return self.model.shapes | {t: t.shape for t in self.split}

    def iteration(self, state: Mapping[Key, Node]) -> Iterate:
        raise NotImplementedError

    def _distances(self) -> Distances:
        """Return the first estimate of how far each block has to go, if the steps are to adapt."""
        return {}

    def _steps_from(self, distances: Distances) -> dict[Hashable, Operand]:
        raise NotImplementedError

    def _first_numbers(self, steps: Mapping[str, float]) -> dict[Hashable, Operand]:
        raise NotImplementedError

    def _moves(self, moves: Mapping[Key, Node]) -> Mapping[Key, Node]:
        """Return the moves of the variables and of each distance, from the state's change."""
        return moves

    def _quadratic(self, v: Variable) -> Quadratic:
        """Return the sum of the quadratic terms that are directly on a variable."""
        parts = [
            (term.quadratic or term.form.outer).after(term.direct)
            for term in self.absorbed
            if term.variables == [v] and term.direct
        ]
        return reduce(Quadratic.added, parts, Quadratic())

    @property
    def _distances_nodes(self) -> Distances:
        return {key[1]: n for key, n in self.numbers.nodes.items() if key[0] == "distance"}

    def _with_rhos(self, rhos: Mapping[Term, Operand]) -> dict[Hashable, Operand]:
        steps: dict[Hashable, Operand] = {("step", t): 1 / rho for t, rho in rhos.items()}
        return steps | {("rho", term): rho for term, rho in rhos.items()}

    def _stable_steps(self, curvatures: Mapping[Term, Operand]) -> dict[Hashable, Operand]:
        """Return each variable's "step", which is the inverse of those terms' curvature on it."""
        steps: dict[Hashable, Operand] = {}
        for v in self.model.variables:
            gains = {t: self.bounds[t][v] for t in curvatures if v in self.bounds[t]}
            parts = [gain**2 * curvatures[t] for t, gain in gains.items()]
            steps["step", v] = 1 / sum(parts) if parts else 1.0
        return steps

    # The pieces of an iteration's graph.

    def _unpacked(self, state: Mapping[Key, Node]) -> tuple[Unknowns, Mapping[Term, Node]]:
        """Return the variables and the multipliers."""
        return {v: state[v] for v in self.model.variables}, {t: state[t] for t in self.split}

    def _ascend(
        self, x: Unknowns, y: Mapping[Term, Node]
    ) -> tuple[dict[Term, Node], dict[Term, Node]]:
        """Return z = prox(K x + k + y/rho), and the new multiplier y + rho (K x + k − z), for each
        split term. A multiplier that `y` lacks is 0."""
        points, multipliers = {}, {}
        for term in self.split:
            step, rho = (self.numbers.nodes[name, term] for name in ("step", "rho"))
            w = term.at(x) + times(step, y.get(term, 0))
            points[term] = self._prox(term, step, w)
            multipliers[term] = rho * (w - points[term])
        return points, multipliers

    def _prox(self, term: Term, step: Node, v: Node) -> Node:
        if term.is_builtin:
            return term.form.prox(step, v)  # type: ignore[no-any-return]
        assert not self.machine.batch  # whose problems each have a rho of their own
        numbers = self.numbers
        return term.on_host(lambda array: term.fn.prox(numbers["rho", term], array), v, v.shape)

    def _beyond(self, old: Mapping[Key, Node], new: Mapping[Key, Node]) -> dict[Key, Node]:
        theta = self.numbers.nodes["theta"]
        return {key: node + theta * (node - old[key]) for key, node in new.items()}

    def _relaxed(
        self, old: Mapping[Key, Node], beyond: Mapping[Key, Node], new: Mapping[Key, Node]
    ) -> dict[Key, Node]:
        """Return the next state. Going past the new point saves about a fifth of the iterations.

        A part that has been extrapolated is found from that, so its new point need not be stored.
        """
        factor, theta = self.numbers.nodes["relaxation"], self.numbers.nodes["theta"]
        return {
            key: old[key] + share * (node - old[key])
            for part, share in ((beyond, factor / (1 + theta)), (new, factor))
            for key, node in part.items()
        }

    def _checked(
        self, iterate: Iterate, before: Mapping[Key, Node]
    ) -> tuple[Unknowns, dict[Hashable, Node]]:
        """Return an iteration's result, and the arrays whose sums a check needs."""
        moves = self._moves({key: iterate.state[key] - node for key, node in before.items()})
        arrays = residuals.arrays_of(iterate)
        arrays |= {("x", v): node for v, node in iterate.x.items()}
        arrays |= {("move", key): node for key, node in moves.items()}
        summands = {key: square(node) for key, node in arrays.items()} | {**iterate.further}
        result = objective.projected(self.model, iterate.x, self._satisfied)
        summands |= {("value", t): n for t, n in objective.values(self.model, result).items()}
        imbalances = {v: arrays["imbalance", v] for v in iterate.x}
        curvatures = {v: q for v in iterate.x if (q := self._quadratic(v).curvature)}
        return result, summands | tangents.summands(
            self.model, iterate, result, imbalances, curvatures
        )
