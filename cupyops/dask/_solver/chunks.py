"""Something for each chunk, such as its state, as Dask's tasks and their results."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
from dask.base import compute_as_if_collection
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from cupyops.dask._arrays import gathered
from cupyops.dask._solver import tasks
from cupyops.dask._solver.grid import Extent, Position
from cupyops.dask._solver.window import Pieces, Plan, Shares

_MERGES: dict[Any, Callable[..., Any]] = {"sum": np.sum, "min": np.min, "max": np.max}


class Folder:
    """A temporary one, which lasts as long as this object."""

    def __init__(self, parent: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="cupyops-", dir=parent)).absolute()
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class Chunks:
    """`array` is a Dask array only so that Dask can persist it: its blocks are any objects.

    To rebuild a lost block, Dask would repeat so many `rounds`, from the checkpoints in `folders`.
    """

    def __init__(self, array: Any, rounds: int = 0, folders: Sequence[Folder] = ()) -> None:
        self.array, self.rounds, self.folders = array, rounds, {*folders}

    def computed(self) -> list[Any]:
        return compute_as_if_collection(da.Array, self.array.dask, self.array.__dask_keys__())  # type: ignore[no-any-return]

    def merged(self) -> Shares:
        """Return the whole problem's numbers, from each chunk's share. The order is fixed."""
        shares = self.computed()
        with np.errstate(all="ignore"):
            return {key: float(_MERGES[key[0]]([s[key] for s in shares])) for key in shares[0]}


class WithHalos(NamedTuple):
    """As an argument, it stands for a chunk's own pieces and for those of its halo."""

    chunks: Chunks


class Windows(NamedTuple):
    """As an argument, it stands for a chunk's window of a Dask array."""

    array: Any
    extent: Extent


def persist(*each: Chunks) -> None:
    """Compute them together, and keep them where they are."""
    for chunks, array in zip(each, dask.persist(*[c.array for c in each]), strict=True):
        chunks.array = array


class Graphs:
    """Makes the graphs of one solve. `data` has each chunk's windows of the problem's arrays."""

    def __init__(self, plan: Plan, arrays: Sequence[Any]) -> None:
        self.plan, self._grid = plan, plan.grid
        self._numbers = {position: i for i, position in enumerate(plan.grid.positions)}
        name = _new_name("site")
        self._site = _holder(name, {(name, 0): Task((name, 0), tasks.Site, plan)}, 1, [])
        persist(self._site)
        self.data = self.each(_listed, *map(Windows, arrays, plan.recipe.data))
        persist(self.data)
        self._neighbours = plan.grid.neighbours(plan.recipe.blocks)

    def each(self, function: Callable[..., Any], *arguments: Any, is_round: bool = False) -> Chunks:
        """Return a task for each chunk. An argument that is `Chunks` stands for that chunk's."""
        name, layer = _new_name(function.__name__.strip("_")), dict[Any, Task]()
        sources, columns = [self._site], []
        for argument in arguments:
            if isinstance(argument, WithHalos):
                sources.append(argument.chunks)
                columns.append(self._exchanged(argument.chunks, layer))
            elif isinstance(argument, Windows):
                sources.append(Chunks(array := self._windows(*argument)))
                columns.append([[_block(array, argument.extent, p)] for p in self._numbers])
            elif isinstance(argument, Chunks):
                sources.append(argument)
                columns.append([[TaskRef(key)] for key in argument.array.__dask_keys__()])
            else:
                columns.append([[argument]] * len(self._numbers))
        for position, i in self._numbers.items():
            row = [each for column in columns for each in column[i]]
            layer[name, i] = self._task((name, i), function, position, *row)
        chunks = _holder(name, layer, len(self._numbers), sources)
        chunks.rounds += is_round
        return chunks

    def release(self) -> None:
        """Free the data and the workers' steppers. No graph can be made after that."""
        vars(self).pop("data", None)
        vars(self).pop("_site", None)

    def _task(self, key: Any, function: Callable[..., Any], *arguments: Any) -> Task:
        return Task(key, function, TaskRef((self._site.array.name, 0)), *arguments)

    def _exchanged(self, chunks: Chunks, layer: dict[Any, Task]) -> list[list[Any]]:
        """Add the tasks that cut halos out, so that only those move between workers.

        They go along one cut after another, and pass on what has come along the earlier ones. So
        corners need no tasks of their own.
        """
        name, held = _new_name("halo"), [[TaskRef(key)] for key in chunks.array.__dask_keys__()]
        for c, neighbours in enumerate(self._neighbours):
            following = [[*each] for each in held]
            for position, i in self._numbers.items():
                for j in neighbours[position[c]]:
                    source = self._numbers[(*position[:c], j, *position[c + 1 :])]
                    key = name, i, c, j
                    layer[key] = self._task(key, tasks.halo, position, c, *held[source])
                    following[i].append(TaskRef(key))
            held = following
        return held

    def _windows(self, array: Any, extent: Extent) -> Any:
        """Return an array that has a block for each window."""
        for cut, _, line in self._grid.along(self._grid.positions[0], extent):
            array = gathered(array, line.axis, [cut.window(i, line) for i in range(cut.count)])
        whole = {*range(array.ndim)} - {line.axis for line in extent.lines if line}
        return array.rechunk(dict.fromkeys(whole, -1), method="tasks")


def as_array(plan: Plan, chunks: Chunks, number: int, meta: Any) -> Any:
    """Return one block of all the pieces as a Dask array. Its checkpoints last as long as it."""
    extent, name = plan.recipe.blocks[number], _new_name("solution")
    lengths, owners = [[n] for n in extent.shape], [[0] for _ in extent.shape]
    for cut, _, line in plan.grid.along(plan.grid.positions[0], extent):
        owners[line.axis] = [i for i in range(cut.count) if cut.owned(i, line)]
        lengths[line.axis] = [len(cut.owned(i, line)) for i in owners[line.axis]]
    keys, layer = dict(zip(plan.grid.positions, chunks.array.__dask_keys__(), strict=True)), {}
    for index in product(*[range(len(each)) for each in owners]):
        position = tuple(owners[k.axis][index[k.axis]] for k in extent.lines if k)
        layer[(name, *index)] = Task((name, *index), _piece, number, TaskRef(keys[position]))
    graph = HighLevelGraph.from_collections(name, layer, [chunks.array])
    weakref.finalize(graph.layers[name], set.clear, {*chunks.folders})
    return da.Array(graph, name, (*map(tuple, lengths),), meta=meta)


def _piece(number: int, pieces: Pieces) -> Any:
    return next(piece for key, piece in pieces.items() if key[0] == number)


def _listed(site: tasks.Site, position: Position, *windows: Any) -> list[Any]:
    return [*windows]


def _block(array: Any, extent: Extent, position: Position) -> TaskRef:
    index = {line.axis: i for line, i in zip(extent.lines, position, strict=True) if line}
    return TaskRef((array.name, *[index.get(axis, 0) for axis in range(array.ndim)]))


def _holder(name: str, layer: Mapping[Any, Task], count: int, sources: Sequence[Chunks]) -> Chunks:
    graph = HighLevelGraph.from_collections(name, layer, [each.array for each in sources])
    return Chunks(
        da.Array(graph, name, ((1,) * count,), meta=np.empty(0, object)),
        max((each.rounds for each in sources), default=0),
        [folder for each in sources for folder in each.folders],
    )


def _new_name(title: str) -> str:
    return f"{title}-{uuid4().hex}"
