"""The whole problem's method, which chooses the steps and judges the checks but holds no array."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from dask.utils import format_bytes

from cupyops.compiler.graph.node import Node, Operand
from cupyops.compiler.schedule.launches import Tiles
from cupyops.dask._solver import tasks
from cupyops.dask._solver.chunks import Chunks, Graphs, WithHalos, as_array, persist
from cupyops.dask._solver.depth import Depth
from cupyops.dask._solver.engine import Checkpoints, ChunkedEngine, ChunkedRestarts
from cupyops.dask._solver.stepper import Round
from cupyops.dask._solver.survey import Survey
from cupyops.dask._solver.window import Window
from cupyops.proximal.expression import Variable
from cupyops.proximal.solvers.levels import Levels
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.method import Method
from cupyops.proximal.solvers.mlem import Mlem
from cupyops.proximal.solvers.model import Model, Term
from cupyops.proximal.solvers.pack import Key, Pack
from cupyops.proximal.solvers.primal_dual import PockChambolle
from cupyops.proximal.solvers.scales import Data
from cupyops.runtime.aliases import Array


class OnChunks(Method):
    """A method that leaves all its arrays with the workers.

    `meta` is an array of the kind and the type that its results have.
    """

    spare: int  # see `Depth`
    engine: ChunkedEngine

    def __init__(
        self, model: Model, graphs: Graphs, depth: Depth, checkpoints: Checkpoints, meta: Array
    ) -> None:
        self._graphs, self._depth, self._checkpoints, self._meta = graphs, depth, checkpoints, meta
        self._blocks = [*model.variables, *model.terms]
        self._survey = survey = Survey(model, _on_windows(graphs, Window.survey).merged())
        for term in model.terms:
            term.parameters.keep("least", partial(survey.least, term))
        super().__init__(model, Machine(None, graphs.plan.dtype))

    def start(self, first: Mapping[Key, Array]) -> None:
        super().start(first)
        self._restarts = ChunkedRestarts(self.engine, self.machine, self.numbers)

    def arrays(self, chunks: Chunks, blocks: Sequence[Key]) -> dict[Key, Array]:
        """Return some blocks of a state or a result as Dask arrays."""
        plan = self._graphs.plan
        return {b: as_array(plan, chunks, self._blocks.index(b), self._meta) for b in blocks}

    def parts(self) -> dict[Key, Array]:
        engine = self.engine  # whose first state lacks the blocks that are 0
        has_run = self.iterations > engine.pending
        return self.arrays(engine.state, [*engine.layout.shapes] if has_run else [])

    def assess(self) -> tuple[Array, float]:
        """Return the result and its objective at the last check.

        Iterations that an interrupt has cut short do not count.
        """
        self.iterations, self.engine.pending = self.iterations - self.engine.pending, 0
        persist(x := _on_windows(self._graphs, Window.projected, x=self.engine.state))
        return x, self.levels.at(x)

    def violations(self, x: Array) -> dict[Term, float]:
        if not any(term.form.f.excess for term in self.model.terms):
            return {}
        found = _on_windows(self._graphs, Window.violations, x=x).merged()
        terms = enumerate(self.model.terms)
        return {term: found["max", t] for t, term in terms if ("max", t) in found}

    @cached_property
    def levels(self) -> Levels:
        return _Levels(self.model, self.machine, self.engine)

    def describe_place(self) -> str:
        plan, counts = self._graphs.plan, self._depth.rounds(self.conv_check)
        state = [plan.recipe.blocks[self._blocks.index(key)] for key in self.engine.layout.shapes]
        size = sum(map(plan.grid.in_halos, state)) * np.dtype(plan.dtype).itemsize
        halos = "×".join(str(cut.halo) for cut in plan.grid.cuts) or "0"
        return (
            f"in {len(plan.grid.positions)} chunks on {'GPUs' if plan.works_on_gpu else 'CPUs'}, "
            f"in {plan.dtype}.\nA round runs up to {max(counts)} iterations in halos of {halos}, "
            f"and exchanges {format_bytes(size)}"
        )

    def _bounds_of(self, term: Term) -> dict[Variable, Operand]:
        return self._survey.bounds(term)

    def _typical(self, term: Term) -> Data:
        return self._survey.typical(term)

    def _evenness_of(self, term: Term, v: Variable) -> float:
        return self._survey.evenness(term, v)

    def _engine_for(self, layout: Pack, tiles: Tiles | None = None) -> ChunkedEngine:
        """Return an engine that runs in chunks.

        The whole problem's engine is never run. It has the keys of the sums.
        """
        variables = self.model.variables
        bounds = [
            {variables.index(v): bound for v, bound in self.bounds.get(term, {}).items()}
            for term in self.model.terms
        ]
        order = Round(0, np.empty(0), bounds, self._survey.sensitivity)
        whole = super()._engine_for(layout)
        return ChunkedEngine(
            whole, self.numbers, self._graphs, self._blocks, order, self._depth, self._checkpoints
        )


class ChunkedPockChambolle(OnChunks, PockChambolle):
    spare = 1  # since the multipliers' step reads the variables' new halo

    @cached_property
    def _norm(self) -> float:
        split = [*map(self.model.terms.index, self.split)]
        return _on_windows(self._graphs, Window.norm, split).merged()["max",]


class ChunkedMlem(OnChunks, Mlem):
    spare = 0

    def _extremes_of(self, sensitivity: Node) -> tuple[float, float]:
        assert self._survey.sensitivity
        return self._survey.sensitivity


class _Levels(Levels):
    def __init__(self, model: Model, solving: Machine, engine: ChunkedEngine) -> None:
        super().__init__(model, solving)
        self._engine, self._graphs = engine, engine.graphs

    def at(self, x: Array) -> float:
        total = _on_windows(self._graphs, Window.objective, x=x).merged()["sum",]
        return total + self._model.constant

    def _packed(self, first: Mapping[Key, Array]) -> Array:
        return self._engine.scattered(first)

    def _descent(self, term: Term, x: Array, rhos: Sequence[float]) -> list[float]:
        t = self._model.terms.index(term)
        found = _on_windows(self._graphs, Window.descent, t, rhos, x=x).merged()
        return [*found.values()]


def _on_windows(
    graphs: Graphs, function: Callable[..., Any], *arguments: Any, x: Chunks | None = None
) -> Chunks:
    halos = [WithHalos(x)] if x else []
    return graphs.each(tasks.on_window, graphs.data, function, arguments, *halos)
