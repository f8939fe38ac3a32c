"""What the solvers share: a state, an iteration as a graph on it, and a check of that iteration."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from math import isfinite, sqrt
from typing import Any, ClassVar, NamedTuple

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.formulas import larger, root, spread, square, times
from cupyops.compiler.graph.indexing import sliced
from cupyops.compiler.graph.known import versions_of
from cupyops.compiler.graph.node import Argument, Leaf, Node, Operand
from cupyops.compiler.graph.rewriting import substituted
from cupyops.compiler.graph.sums import sums
from cupyops.compiler.program import Program
from cupyops.compiler.schedule.launches import Tiles
from cupyops.proximal.expression import Variable
from cupyops.proximal.functions.algebra import Quadratic
from cupyops.proximal.solvers import balance, norms, objective, residuals, scales, tangents
from cupyops.proximal.solvers.balance import Distances, Hints, is_due
from cupyops.proximal.solvers.engine import Checked, Engine
from cupyops.proximal.solvers.levels import Levels
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model, Term, Unknowns
from cupyops.proximal.solvers.numbers import Numbers
from cupyops.proximal.solvers.pack import Pack
from cupyops.proximal.solvers.residuals import Iterate, Residual
from cupyops.proximal.solvers.restarts import Restarts
from cupyops.proximal.solvers.scales import Data, Scales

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

    Its steps are chosen and adapted by graphs, on the device. Each variable and each split term has
    a "step", and each such term has its inverse, "rho". Only `judged` waits for the device.
    """

    title: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()  # the steps that can be given by hand
    conv_check: ClassVar[int]
    eps_rel: ClassVar[float] = 1e-4
    _term_numbers: ClassVar[tuple[str, ...]] = ("rho",)

    def __init__(self, model: Model, machine: Machine) -> None:
        self.model, self.machine = model, machine
        bounds = {term: self._bounds_of(term) for term in model.terms}
        self.bounds = {term: each for term, each in bounds.items() if each}
        self.absorbed = self._absorbed_terms()
        self.split = [term for term in self.bounds if term not in self.absorbed]
        self.unknowns = Pack("x", model.shapes)
        self._evenness: dict[tuple[Term, Variable], float] = {}
        self._steps_by_hand: Mapping[str, float] | None = None
        self._read: tuple[list[int], Scales] | None = None  # for these versions of the data

        estimated = scales.estimate(model, self.bounds, {t: self._typical(t) for t in model.terms})
        self._scales_leaf = leaf = machine.numbers(estimated.nodes)
        self._scales = estimated.with_values(sliced(leaf, (), i) for i in range(leaf.size))
        keys = [("step", each) for each in (*model.variables, *self.split)]
        keys += [(name, term) for name in self._term_numbers for term in self.split]
        keys += [(name, key) for name in ("distance", "first") for key in self._distances()]
        self.numbers = Numbers(machine, ["theta", "relaxation", *keys])

    @classmethod
    def obstacle(cls, model: Model, machine: Machine) -> str | None:
        """Return what keeps it from solving a problem, as the end of a sentence on the solver."""
        return None

    # What it reads from the problem's arrays, besides its graphs. A solve in chunks cannot.

    def _bounds_of(self, term: Term) -> dict[Variable, Operand]:
        return norms.bounds_of(term, self.machine)

    def _typical(self, term: Term) -> Data:
        return scales.typical(term)

    def _evenness_of(self, term: Term, v: Variable) -> float:
        return norms.evenness(term.operator_on(v), v, partial(norms.gains_of, self.machine))

    # What each method defines.

    def _absorbed_terms(self) -> list[Term]:
        """Those that the variables' own step takes."""
        raise NotImplementedError

    @property
    def _satisfied(self) -> list[Term]:
        """The constraints that each iterate meets."""
        return self.absorbed

    def _state_shapes(self) -> dict[Any, Shape]:
        return self.model.shapes | {t: t.shape for t in self.split}

    def _iterate(self, state: Mapping[Any, Node]) -> Iterate:
        raise NotImplementedError

    def _distances(self) -> Distances:
        """Return the first estimate of how far each block has to go, if the steps are to adapt."""
        return {}

    def _steps_from(self, distances: Distances) -> dict[Hashable, Operand]:
        raise NotImplementedError

    def _first_numbers(self, steps: Mapping[str, float]) -> dict[Hashable, Operand]:
        raise NotImplementedError

    def _moves(self, moves: Mapping[Any, Node]) -> Mapping[Any, Node]:
        """The variables' moves and those that the distances need, from the change of the state."""
        return moves

    def _quadratic(self, v: Variable) -> Quadratic:
        """The sum of the quadratic terms that are directly on a variable."""
        parts = [
            (term.quadratic or term.form.outer).after(term.direct)
            for term in self.absorbed
            if term.variables == [v] and term.direct
        ]
        return reduce(Quadratic.added, parts, Quadratic())

    def describe(self) -> Iterator[tuple[str, Sequence[Term]]]:
        """Each part of the iteration, with its present steps, and the terms that it takes."""
        raise NotImplementedError

    def describe_place(self) -> str:
        return f"on {self.machine.device or 'the CPU'} in {self.machine.dtype}"

    def describe_kernels(self) -> Iterator[str]:
        return self.engine.describe()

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

    def prepare(self, steps: Mapping[str, float]) -> None:
        """Choose the first steps, of those that are not given by hand."""
        # What a denoiser converges to depends on its step, and it need not bear any acceleration.
        self.is_plain = bool(steps) or self.model.has_denoiser
        self.adapts = not self.is_plain and bool(self._distances_nodes)
        if steps != self._steps_by_hand:
            distances = self._distances() if self.adapts else {}
            kept = {
                (name, key): d for name in ("distance", "first") for key, d in distances.items()
            }
            self.first_numbers = self.numbers.first(self._first_numbers(steps) | kept)
            self._steps_by_hand = steps

    def start(self, first: Mapping[Any, Any]) -> None:
        """`first` has arrays for parts of the state. The rest are 0."""
        self.engine.start(first, self.first_numbers, [self._adaptation] if self.adapts else [])
        self.iterations = self._anchored = 0
        self._restarts = Restarts(self.machine, self.numbers)

    @property
    def scales(self) -> Scales:
        """The scales as floats."""
        versions = versions_of(self.model.sources)
        if not self._read or self._read[0] != versions:
            array = self._scales_leaf.on(self.machine.device, "float64")
            values = self.machine.read(array) if array.size else []
            self._read = versions, self._scales.with_values(values)
        return self._read[1]

    def parts(self) -> dict[Any, Any]:
        """Return views of the state."""
        layout = self.engine.layout
        return {key: layout.view(self.engine.state, key) for key in layout.shapes}

    def advance(self, count: int) -> None:
        for done in self.engine.advance(count):
            self.iterations += done

    def check(self, may_restart: bool = False) -> Checked:
        """Do one more iteration, with its sums. Restarts wait for the device, and take memory."""
        self._lead_in()
        checked = self.engine.check()
        self.engine.state = checked.state
        if may_restart and self.adapts and self.iterations >= _PATIENCE * self.conv_check:
            checked = self._restarts.better_of(checked, self.engine.check, self.iterations)
        self.engine.state, self.iterations = checked.state, self.iterations + 1
        return checked

    def judged(self, checked: Checked) -> Check:
        totals, found = checked.totals, self.scales
        value = sum(totals.get(("value", term), 0) for term in self.model.terms)
        return Check(
            checked.result,
            value + self.model.constant,
            residuals.primal(totals, found, self.split),
            residuals.dual(totals, found, self.bounds),
            max(sqrt(totals["x", v]) / usual for v, usual in found.unknowns.items()),
            totals,
            self.iterations,
            self.iterations - self._anchored,
        )

    def review(self, checked: Checked, hints: Hints) -> None:
        """Correct the steps by all that the host has found out from a check."""
        if self.adapts and hints.is_at_rounding and self.numbers["relaxation"] != 1:
            # Going past the new point would turn a move of one rounding into two, for ever.
            self.numbers["relaxation"] = 1
        if not self.adapts or all(map(isfinite, checked.totals.values())):
            self.adapt(checked, hints.wants_longer_steps)

    def adapt(self, checked: Checked, wants_longer_steps: bool = False) -> None:
        """Correct the steps by a check's sums, if that is due."""
        if self.adapts and not is_due(self.iterations, self.iterations - self._anchored):
            return
        self.engine.anchor, self._anchored = self.engine.state, self.iterations
        if self.adapts:
            self.numbers.update(self._adaptation, checked.sums, numbers=[wants_longer_steps])

    def excess(self, checked: Checked, eps_abs: float, eps_rel: float) -> Any:
        """Return the most by which a residual exceeds those tolerances, for each problem."""
        machine = self.machine
        return self._excess(
            machine.device, "float64", [checked.sums], (eps_abs, eps_rel), (), machine.batch
        )[0]

    def evenness(self, term: Term, v: Variable) -> float:
        if (term, v) not in self._evenness:
            self._evenness[term, v] = self._evenness_of(term, v)
        return self._evenness[term, v]

    def assess(self) -> tuple[Any, float]:
        """Return the result and its objective between two checks."""
        x, totals = self.machine.run(self._assessment, self.engine.state)
        return x, sum(self.machine.read(totals)) + self.model.constant

    def violations(self, x: Any) -> dict[Term, float]:
        return self._infeasibility(x, self.engine.spare)

    @cached_property
    def levels(self) -> Levels:
        return Levels(self.model, self.machine)

    @cached_property
    def engine(self) -> Engine:
        return self._engine_for(Pack("state", self._state_shapes(), has_gaps=True))

    def _lead_in(self) -> None:
        """Do what an iteration does before its last step."""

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

    def _unpacked(self, state: Mapping[Any, Node]) -> tuple[Unknowns, Mapping[Term, Node]]:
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

    def _beyond(self, old: Mapping[Any, Node], new: Mapping[Any, Node]) -> dict[Any, Node]:
        theta = self.numbers.nodes["theta"]
        return {key: node + theta * (node - old[key]) for key, node in new.items()}

    def _relaxed(
        self, old: Mapping[Any, Node], beyond: Mapping[Any, Node], new: Mapping[Any, Node]
    ) -> dict[Any, Node]:
        """Return the next state. Going past the new point saves about a fifth of the iterations.

        A part that has been extrapolated is found from that, so its new point need not be stored.
        """
        factor, theta = self.numbers.nodes["relaxation"], self.numbers.nodes["theta"]
        return {
            key: old[key] + share * (node - old[key])
            for part, share in ((beyond, factor / (1 + theta)), (new, factor))
            for key, node in part.items()
        }

    def _engine_for(self, layout: Pack, tiles: Tiles | None = None) -> Engine:
        """Raises `CannotTile`."""
        machine, leaves = self.machine, (layout.leaf, self.numbers.leaf)
        iterate = self._iterate(layout.nodes)
        following = fused = layout.joined(iterate.state)
        if machine.device and iterate.halfway[1:] and not tiles:  # as one array, for one kernel
            halfway = Pack("halfway", {node: node.shape for node in iterate.halfway}, has_gaps=True)
            (fused,) = substituted(
                [fused], halfway.parts(halfway.joined({node: node for node in iterate.halfway}))
            )
        stepping = machine.program("iterate", [fused], *leaves, tiles=tiles)
        if machine.device:
            stepping.on(machine.device, machine.dtype, machine.batch)
        anchor = Leaf((), (layout.size,), "anchor")
        result, summands = self._checked(iterate, layout.parts(anchor))
        roots = self.unknowns.joined(result), sums([*summands.values()]), following
        once = tiles and tiles._replace(run=0)
        check = machine.program("check", roots, *leaves, anchor, tiles=once)
        if machine.device:
            check.on(machine.device, machine.dtype, machine.batch)
        return Engine(machine, layout, self.numbers, stepping, check, [*summands])

    def _checked(
        self, iterate: Iterate, before: Mapping[Any, Node]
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

    @cached_property
    def _sums(self) -> Pack:
        return Pack("sums", dict.fromkeys(self.engine.keys, ()), dtype=self.machine.dtype)

    @cached_property
    def _excess(self) -> Program:
        totals, (eps_abs, eps_rel) = self._sums.nodes, (Argument((), (), i) for i in range(2))
        blocks = residuals.primal(totals, self._scales, self.split)
        blocks += residuals.dual(totals, self._scales, self.bounds)
        each = [r.norm - (eps_abs * sqrt(r.elements) + eps_rel * r.scale) for r in blocks]
        return Program("excess", [reduce(larger, each)], [self._sums.leaf])

    @cached_property
    def _adaptation(self) -> Program:
        """A block that rounding holds still has not arrived, so it counts as moving a little."""
        totals, distances = self._sums.nodes, self._distances_nodes
        primal = residuals.primal(totals, self._scales, self.split)
        factor = balance.lean(
            primal, residuals.dual(totals, self._scales, self.bounds), Argument((), (), 0)
        )
        moves = {}
        for key in distances:
            size = totals.get(("x", key)) or totals.get(("slope", key)) or 0.0
            move = larger(root(totals["move", key]), self.machine.epsilon * root(size))
            moves[key] = factor * move if key in self.split else move
        first = {key: self.numbers.nodes["first", key] for key in distances}
        new = balance.updated(distances, first, moves)
        changes = self._steps_from(new) | {("distance", key): each for key, each in new.items()}
        return self.numbers.change(changes, self._sums.leaf)

    @cached_property
    def _assessment(self) -> Program:
        layout = self.engine.layout
        result = objective.projected(self.model, {v: layout.nodes[v] for v in self.model.variables})
        values = [*objective.values(self.model, result).values()] or [spread(0, ())]
        return self.machine.program(
            "assess", [self.unknowns.joined(result), sums(values)], layout.leaf
        )

    @cached_property
    def _infeasibility(self) -> objective.Infeasibility:
        return objective.Infeasibility(self.model, self.machine, self.unknowns)
