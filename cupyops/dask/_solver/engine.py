"""Runs a solve's iterations as rounds of tasks, and keeps the graph short by checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np

from cupyops.compiler.graph.known import Known
from cupyops.compiler.program import Program
from cupyops.dask._solver import tasks
from cupyops.dask._solver.chunks import Chunks, Folder, Graphs, Windows, WithHalos, persist
from cupyops.dask._solver.depth import Depth
from cupyops.dask._solver.stepper import Round
from cupyops.proximal.solvers.engine import Checked, Engine
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.numbers import Numbers
from cupyops.proximal.solvers.pack import Key
from cupyops.proximal.solvers.restarts import Restarts
from cupyops.runtime.aliases import Array


class Checkpoints(NamedTuple):
    """Only a cluster needs files. Threads lose no chunk, and their results keep no graph."""

    every: int  # rounds
    parent: Path | None  # of their folders, if they are files


class ChunkedEngine(Engine):
    """An engine whose states are `Chunks`.

    It only counts iterations until a check needs them, so that all the rounds up to there are one
    graph.
    """

    def __init__(
        self,
        whole: Engine,
        numbers: Numbers,
        graphs: Graphs,
        blocks: Sequence[Key],
        order: Round,
        depth: Depth,
        checkpoints: Checkpoints,
    ) -> None:
        self.layout, self.keys, self._numbers = whole.layout, whole.keys, numbers
        self.graphs, self._blocks, self._order = graphs, blocks, order
        self._depth, self._checkpoints = depth, checkpoints
        self.release()

    def release(self) -> None:
        self.state: Array = None
        self.anchor: Array = None
        self.total: Chunks | None = None  # of the states that a restart would take the mean of
        self._results: list[Chunks] = []  # of the latest check and its trial
        self.pending = 0

    def start(self, first: Mapping[Key, Array], numbers: Known, others: Sequence[Program]) -> None:
        self.reset(numbers)
        self.state = self.anchor = self.scattered(first)
        if first and self._checkpoints.parent:  # It may be the end of another solve's graph.
            self._save(self.state)

    def finish(self) -> None:
        """Let go of all but the state, which a warm start needs."""
        self.anchor, self.total, self._results = None, None, []
        self.graphs.release()

    def fill(self, number: float) -> None:
        first = {key: da.full(shape, number) for key, shape in self.layout.shapes.items()}
        self.state = self.anchor = self.scattered(first)

    def scattered(self, arrays: Mapping[Key, Array]) -> Chunks:
        """Return the pieces of some blocks' Dask arrays. A block that has none counts as 0."""
        numbers = [self._blocks.index(key) for key in arrays if key in self.layout.shapes]
        extents = self.graphs.plan.recipe.blocks
        windows = [Windows(arrays[self._blocks[i]], extents[i]) for i in numbers]
        return self.graphs.each(tasks.first_state, numbers, *windows)

    def advance(self, count: int) -> Iterator[int]:
        self.pending += count
        yield count

    def check(self, trial: Array = None) -> Checked:
        graphs, state = self.graphs, trial or self.state
        while self._results and not trial:  # Their memory goes now, and not after this check.
            self._results.pop().array = None
        *counts, last = self._depth.rounds(self.pending + 1)
        for count in counts:
            state = graphs.each(
                tasks.advance, *self._inputs(state, count), WithHalos(state), is_round=True
            )
        outputs = graphs.each(
            tasks.check, *self._inputs(state, last), self.anchor, WithHalos(state), is_round=True
        )
        state, result, shares = (graphs.each(tasks.part, i, outputs) for i in range(3))
        persist(state, result, shares)
        sums = np.array([*shares.merged().values()], graphs.plan.dtype)
        self._results.append(result)
        self.pending = 0
        return Checked([result, sums, state], self.keys, sums.tolist)

    def _inputs(self, state: Chunks, count: int) -> tuple[Chunks, Round]:
        """Return what a round takes besides the state, after any checkpoint that is due."""
        if state.rounds >= self._checkpoints.every:
            for each in {state, self.anchor, self.total}:
                if each and each.rounds:
                    self._save(each)
        steps = self._numbers.array.copy()
        return self.graphs.data, self._order._replace(iterations=count, numbers=steps)

    def _save(self, chunks: Chunks) -> None:
        """Cut some chunks loose from the rounds that led to them, so that Dask forgets those."""
        if self._checkpoints.parent:
            folder = Folder(self._checkpoints.parent)
            self.graphs.each(tasks.save, folder.path, chunks).computed()
            chunks.array = self.graphs.each(tasks.load, folder.path, self.graphs.data).array
            chunks.folders = {folder}
        else:
            persist(chunks)
        chunks.rounds = 0


class ChunkedRestarts(Restarts):
    """The engine holds the total, so that it is in the checkpoints."""

    def __init__(self, engine: ChunkedEngine, machine: Machine, numbers: Numbers) -> None:
        self._engine = engine
        super().__init__(machine, numbers)

    @property
    def _total(self) -> Array:
        return self._engine.total

    @_total.setter
    def _total(self, total: Array) -> None:
        self._engine.total = total

    def _add(self, state: Array) -> None:
        self._total = self._engine.graphs.each(tasks.added, state, self._total)
        persist(self._total)

    def _mean(self) -> Array:
        return self._engine.graphs.each(tasks.divided, self._total, self._count)
