"""What the solvers share: a state, an iteration as a graph on it, and a check of that iteration."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from math import isfinite, sqrt
from typing import Any, ClassVar, NamedTuple

from cupyops.proximal.expression import Variable
from cupyops.proximal.functions import graphs
from cupyops.proximal.functions.graphs import Quadratic
from cupyops.proximal.nodes.arithmetic import difference, mapped
from cupyops.proximal.nodes.indexing import stacked
from cupyops.proximal.nodes.node import Leaf, Node
from cupyops.proximal.nodes.sums import squared, sums
from cupyops.proximal.nodes.whole import Call
from cupyops.proximal.shapes import Shape
from cupyops.proximal.solvers import norms, objective, residuals, scales, tangents
from cupyops.proximal.solvers.balance import Balance, Hints, is_due, lean
from cupyops.proximal.solvers.engines import Engine, Graphs, Untiled
from cupyops.proximal.solvers.levels import Levels
from cupyops.proximal.solvers.machine import Machine, Numbers
from cupyops.proximal.solvers.model import Model, Term, Unknowns
from cupyops.proximal.solvers.pack import Pack
from cupyops.proximal.solvers.residuals import Iterate, Residual
from cupyops.proximal.solvers.restarts import Restarts

_PATIENCE = 8  # usual checks, after which a solve is slow enough to try restarts


class Check(NamedTuple):
    x: Any  # the result so far, flat
    objective: float
    primal: list[Residual]
    dual: list[Residual]
    growth: float  # the size of the unknowns over that which was expected
    totals: Mapping[Hashable, float]  # all its sums. Those of norms are squares.
    iterations: int
    span: int  # the iterations over which the moves were made


class Method:
    """The state is one flat array, with the variables and a multiplier for each term in `split`.

    Steps are numbers on the device, so a change of them compiles nothing. Each variable and each
    split term has a "step", and each such term has its inverse, "rho".
    """

    title: ClassVar[str]
    options: ClassVar[tuple[str, ...]]  # the steps that can be given by hand
    conv_check: ClassVar[int]
    eps_rel: ClassVar[float] = 1e-4

    def __init__(self, model: Model, machine: Machine) -> None:
        self.model, self.machine = model, machine
        bounds = {term: norms.bounds_of(term, machine) for term in model.terms}
        self.bounds = {term: each for term, each in bounds.items() if each}
        self.absorbed = self._absorbed_terms()
        self.split = [term for term in self.bounds if term not in self.absorbed]
        self.layout = Pack("state", self._state_shapes())
        self.unknowns = Pack("x", {v: v.shape for v in model.variables})
        keys = [("step", each) for each in (*model.variables, *self.split)]
        keys += [("rho", term) for term in self._weighted_terms()]
        self.numbers = Numbers(machine, ["theta", "relaxation", *keys])
        self._scales: tuple[object, scales.Scales] | None = None
        self._evenness: dict[tuple[Term, Variable], float] = {}

    def _absorbed_terms(self) -> list[Term]:
        """Those that the variables' own step takes."""
        raise NotImplementedError

    def _weighted_terms(self) -> list[Term]:
        """Those that have a "rho"."""
        return self.split

    def _state_shapes(self) -> dict[Any, Shape]:
        return {v: v.shape for v in self.model.variables} | {t: t.shape for t in self.split}

    def _iterate(self, state: Mapping[Any, Node]) -> Iterate:
        raise NotImplementedError

    def _begin(self, steps: Mapping[str, float]) -> None:
        """Set the numbers, and `balance` if they are to adapt."""
        raise NotImplementedError

    def _take_steps_from(self, distances: Mapping[Hashable, float]) -> None:
        raise NotImplementedError

    def _moves(self, moves: Mapping[Any, Node]) -> Mapping[Any, Node]:
        """The variables' moves and those that `balance` needs, from the change of the state."""
        return moves

    def _quadratic(self, v: Variable) -> Quadratic:
        """The sum of the quadratic terms that are directly on a variable."""
        parts = [
            (term.quadratic or graphs.outer_quadratic(term.fn)).after(term.direct)
            for term in self.absorbed
            if term.variables == [v] and term.direct
        ]
        return reduce(Quadratic.added, parts, Quadratic())

    def describe(self) -> Iterator[tuple[str, Sequence[Term]]]:
        """Each part of the iteration, with its present steps, and the terms that it takes."""
        raise NotImplementedError

    def describe_kernels(self) -> Iterator[str]:
        return self._engine.describe()

    def faults_of(self, steps: Mapping[str, float]) -> Iterator[str]:
        """The ways in which steps by hand void the proof that the method converges."""
        return iter(())

    @property
    def is_exhausted(self) -> bool:
        """Whether the method has a schedule, and has reached its end."""
        return False

    @property
    def only_shortens_steps(self) -> bool:
        """Whether its own schedule is of no more use once the primal residuals are small."""
        return False

    def start(self, first: Mapping[Any, Any], steps: Mapping[str, float]) -> None:
        """`first` has arrays for parts of the state. The rest are 0."""
        constants = self.machine.refresh()
        if not self._scales or self._scales[0] != constants:
            self._scales = constants, scales.estimate(self.model, self.machine, self.bounds)
        self.scales = self._scales[1]
        state = self.machine.zeros(self.layout.size)
        for key in first.keys() & self.layout.shapes.keys():
            self.layout.view(state, key)[...] = self.machine.put(first[key])
        # One attribute, so that an interrupt cannot come between the two.
        self._progress = state, 0
        self._anchor = self._progress  # from which the moves are measured
        self._restarts = Restarts(self.machine, self.numbers)
        # What a denoiser converges to depends on its step, and it need not bear any acceleration.
        self.is_plain = bool(steps) or self.model.has_denoiser
        self.balance: Balance | None = None
        self._begin(steps)

    @property
    def iterations(self) -> int:
        return self._progress[1]

    def parts(self) -> dict[Any, Any]:
        """Views of the state."""
        return {key: self.layout.view(self._progress[0], key) for key in self.layout.shapes}

    def advance(self, count: int) -> None:
        for state, done in self._engine.advance(self._progress[0], count):
            self._progress = state, self.iterations + done

    def advance_and_check(self, may_restart: bool) -> Check:
        """One more iteration. This waits for the device. Restarts take memory."""
        check_from = partial(self._engine.check, anchor=self._anchor[0])
        checked = check_from(self._lead_in(self._progress[0]))
        if may_restart and self.balance and self.iterations >= _PATIENCE * self.conv_check:
            checked = self._restarts.better_of(checked, check_from, self.iterations)
        self._progress = checked.state, self.iterations + 1
        totals = checked.totals
        value = sum(totals.get(("value", term), 0) for term in self.model.terms)
        return Check(
            checked.result,
            value + self.model.constant,
            residuals.primal(totals, self.scales, self.split),
            residuals.dual(totals, self.scales, self.bounds),
            max(sqrt(totals["x", v]) / usual for v, usual in self.scales.unknowns.items()),
            totals,
            self.iterations,
            self.iterations - self._anchor[1],
        )

    def adapt(self, check: Check, hints: Hints) -> None:
        """Correct the steps by what a check has shown."""
        if self.balance and hints.is_at_rounding:
            # Going past the new point would turn a move of one rounding into two, for ever.
            self.numbers["relaxation"] = 1.0
        if not self.balance:
            self._anchor = self._progress
        elif is_due(check.iterations, check.span) and all(map(isfinite, check.totals.values())):
            self._anchor = self._progress
            self.balance.update(self._measured_moves(check, hints))
            self._take_steps_from(self.balance.distances)

    def evenness(self, term: Term, v: Variable) -> float:
        if (term, v) not in self._evenness:
            self._evenness[term, v] = norms.evenness(term, v, self.machine)
        return self._evenness[term, v]

    def assess(self) -> tuple[Any, float]:
        """The result and its objective between two checks."""
        out = self._assessment(self._progress[0])
        totals = self.machine.read(out[self.unknowns.size :])
        return out[: self.unknowns.size], sum(totals) + self.model.constant

    @cached_property
    def infeasibility(self) -> objective.Infeasibility:
        return objective.Infeasibility(self.model, self.machine, self.unknowns)

    @cached_property
    def levels(self) -> Levels:
        return Levels(self.model, self.machine.device, self.unknowns)

    def _lead_in(self, state: Any) -> Any:
        """What an iteration does before its last step."""
        return state

    def _measured_moves(self, check: Check, hints: Hints) -> dict[Hashable, float]:
        """A block that rounding holds still has not arrived, so it counts as moving a little."""
        assert self.balance
        totals, epsilon = check.totals, self.machine.epsilon
        moves = {key: sqrt(totals["move", key]) for key in self.balance.distances}
        for key, move in moves.items():
            size = totals.get(("x", key)) or totals.get(("slope", key), 0)
            moves[key] = max(move, epsilon * sqrt(size))
        factor = lean(check.primal, check.dual, hints.wants_longer_steps)
        return moves | {term: factor * moves[term] for term in self.split}

    def _set_rho(self, term: Term, rho: float) -> None:
        self.numbers["rho", term], self.numbers["step", term] = rho, 1 / rho

    # The pieces of an iteration's graph.

    def _unpacked(self, state: Mapping[Any, Node]) -> tuple[Unknowns, Mapping[Term, Node]]:
        """The variables and the multipliers."""
        return {v: state[v] for v in self.model.variables}, {t: state[t] for t in self.split}

    def _ascend(
        self, x: Unknowns, y: Mapping[Term, Node]
    ) -> tuple[dict[Term, Node], dict[Term, Node]]:
        """z = prox(K x + k + y/rho), and the new multiplier y + rho (K x + k − z), for each split
        term. A multiplier that `y` lacks is 0."""
        points, multipliers = {}, {}
        for term in self.split:
            step, rho = (self.numbers.node((name, term)) for name in ("step", "rho"))
            w = graphs.plus(term.at(x), y.get(term) and graphs.times(step, y[term]))
            points[term] = self._prox(term, step, w)
            multipliers[term] = graphs.times(rho, difference(w, points[term]))
        return points, multipliers

    def _prox(self, term: Term, step: Node, v: Node) -> Node:
        if graphs.is_builtin(term.fn):
            return graphs.prox(term.fn, step, v)
        numbers = self.numbers
        return Call((v,), v.shape, lambda array: term.fn.prox(numbers["rho", term], array))

    def _beyond(self, old: Mapping[Any, Node], new: Mapping[Any, Node]) -> dict[Any, Node]:
        theta = self.numbers.node("theta")
        return {
            key: mapped("beyond", lambda a, b, theta: b + theta * (b - a), old[key], node, theta)
            for key, node in new.items()
        }

    def _relaxed(
        self, old: Mapping[Any, Node], beyond: Mapping[Any, Node], new: Mapping[Any, Node]
    ) -> dict[Any, Node]:
        """The next state. Going past the new point saves about a fifth of the iterations.

        A part that has been extrapolated is found from that, so its new point need not be stored.
        """
        factor, theta = self.numbers.node("relaxation"), self.numbers.node("theta")
        lesser = mapped(
            "factor", lambda f, one, theta: f / (one + theta), factor, graphs.ONE, theta
        )
        return {
            key: mapped("relaxed", lambda a, b, f: a + f * (b - a), old[key], node, share)
            for part, share in ((beyond, lesser), (new, factor))
            for key, node in part.items()
        }

    def _graphs(self, layout: Pack) -> Graphs:
        iterate, anchor = self._iterate(layout.nodes), Leaf((), (layout.size,), "anchor")
        before = layout.parts(anchor)
        moves = self._moves({k: difference(iterate.state[k], node) for k, node in before.items()})
        arrays = residuals.arrays_of(iterate)
        arrays |= {("x", v): node for v, node in iterate.x.items()}
        arrays |= {("move", key): node for key, node in moves.items()}
        summands = {key: squared(node) for key, node in arrays.items()}
        result = objective.projected(self.model, iterate.x, self.absorbed)
        summands |= {("value", t): n for t, n in objective.values(self.model, result).items()}
        imbalances = {v: arrays["imbalance", v] for v in iterate.x}
        curvatures = {v: q for v in iterate.x if (q := self._quadratic(v).curvature)}
        summands |= tangents.summands(self.model, iterate, result, imbalances, curvatures)
        results = [result[v] for v in self.model.variables]
        return Graphs(layout, anchor, iterate.state, iterate.halfway, results, summands)

    @cached_property
    def _engine(self) -> Engine:
        return Untiled(self._graphs(self.layout), self.machine, self.numbers)

    @cached_property
    def _assessment(self) -> Callable[..., Any]:
        result = objective.projected(
            self.model, {v: self.layout.nodes[v] for v in self.model.variables}
        )
        values = [*objective.values(self.model, result).values()]
        root = stacked([self.unknowns.joined(result), *([sums(values)] if values else [])])
        return self.machine.compile("assess", root, self.layout.leaf)
