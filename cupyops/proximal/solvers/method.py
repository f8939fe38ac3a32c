"""Runs a solver's scheme: compiles its iteration and its check, and adapts its steps."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from math import isfinite, sqrt
from typing import ClassVar, NamedTuple

from cupyops.compiler.graph.formulas import larger, root, spread
from cupyops.compiler.graph.known import versions_of
from cupyops.compiler.graph.node import Argument, Leaf
from cupyops.compiler.graph.rewriting import substituted
from cupyops.compiler.graph.sums import sums
from cupyops.compiler.program import Program
from cupyops.compiler.schedule.launches import Tiles
from cupyops.proximal.solvers import balance, objective, residuals
from cupyops.proximal.solvers.balance import Hints, is_due
from cupyops.proximal.solvers.engine import Checked, Engine
from cupyops.proximal.solvers.levels import Levels
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model, Term
from cupyops.proximal.solvers.pack import Key, Pack
from cupyops.proximal.solvers.residuals import Residual
from cupyops.proximal.solvers.restarts import Restarts
from cupyops.proximal.solvers.scales import Scales
from cupyops.proximal.solvers.scheme import Scheme
from cupyops.runtime.aliases import Array

_PATIENCE = 8  # usual checks, after which a solve is slow enough to try restarts


class Check(NamedTuple):
    x: Array  # the result so far, flat
    objective: float
    primal: list[Residual]
    dual: list[Residual]
    growth: float  # the size of the unknowns over that which was expected
    totals: Mapping[Hashable, float]  # all its sums. Those of norms are squares.
    iterations: int
    span: int  # the iterations over which the moves were made


class Method(Scheme):
    """A solver on one problem and one machine, with its state in one flat array.

    Its steps are chosen and adapted by graphs, on the device. Only `judged` waits for the device.
    """

    title: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()  # the steps that can be given by hand
    conv_check: ClassVar[int]
    eps_rel: ClassVar[float] = 1e-4

    def __init__(self, model: Model, machine: Machine) -> None:
        super().__init__(model, machine)
        self._steps_by_hand: Mapping[str, float] | None = None
        self._read: tuple[list[int], Scales] | None = None  # for these versions of the data

    @classmethod
    def obstacle(cls, model: Model, machine: Machine) -> str | None:
        """Return what keeps it from solving a problem, as the end of a sentence on the solver."""
        return None

    def describe(self) -> Iterator[tuple[str, Sequence[Term]]]:
        """Yield each part of the iteration, with its present steps, and the terms that it takes."""
        raise NotImplementedError

    def describe_place(self) -> str:
        return f"on {self.machine.device or 'the CPU'} in {self.machine.dtype}"

    def describe_kernels(self) -> Iterator[str]:
        return self.engine.describe()

    def faults_of(self, steps: Mapping[str, float]) -> Iterator[str]:
        """Yield the ways in which steps by hand void the proof that the method converges."""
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

    def start(self, first: Mapping[Key, Array]) -> None:
        """Begin a solve from the arrays that `first` has for parts of the state. The rest are 0."""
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

    def parts(self) -> dict[Key, Array]:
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

    def excess(self, checked: Checked, eps_abs: float, eps_rel: float) -> Array:
        """Return the most by which a residual exceeds those tolerances, for each problem."""
        machine = self.machine
        return self._excess(
            machine.device, "float64", [checked.sums], (eps_abs, eps_rel), (), machine.batch
        )[0]

    def assess(self) -> tuple[Array, float]:
        """Return the result and its objective between two checks."""
        x, totals = self.machine.run(self._assessment, self.engine.state)
        return x, sum(self.machine.read(totals)) + self.model.constant

    def violations(self, x: Array) -> dict[Term, float]:
        return self._infeasibility(x, self.engine.spare)

    @cached_property
    def levels(self) -> Levels:
        return Levels(self.model, self.machine)

    @cached_property
    def engine(self) -> Engine:
        return self._engine_for(Pack("state", self._state_shapes(), has_gaps=True))

    def _lead_in(self) -> None:
        """Do what an iteration does before its last step."""

    def _engine_for(self, layout: Pack, tiles: Tiles | None = None) -> Engine:
        """Return an engine for a state in this layout. Raises `CannotTile`."""
        machine, leaves = self.machine, (layout.leaf, self.numbers.leaf)
        iterate = self.iteration(layout.nodes)
        following = fused = layout.joined(iterate.state)
        if machine.device and len(iterate.halfway) > 1 and not tiles:
            # As parts of one array, they take one kernel.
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
        once = tiles._replace(run=0) if tiles else None
        check = machine.program("check", roots, *leaves, anchor, tiles=once)
        if machine.device:
            check.on(machine.device, machine.dtype, machine.batch)
        return Engine(machine, layout, self.numbers, stepping, check, [*summands])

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
        """The program that corrects the steps by a check's sums.

        A block that rounding holds still has not arrived, so it counts as moving a little.
        """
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
