"""What Dask's tasks do on the workers. Each takes a `Site` and a chunk's position first."""

import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from cupyops.dask._solver.grid import Position
from cupyops.dask._solver.stepper import Round, Stepper
from cupyops.dask._solver.window import Pieces, Plan, Shares, Window, copy_of, owned
from cupyops.runtime import arrays as interchange
from cupyops.runtime import gpu
from cupyops.runtime.gpu import Gpu, working_on

_MOST_IDLE = 7  # A volume has 8 shapes of window: on each axis, at the border or inside.


class Site:
    """A solve's plan, with the steppers that one process has made for it. It is a task's result,
    so Dask sends it to each worker once, and frees it there."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._idle: list[tuple[object, Stepper]] = []
        self._lock, self._gpu_lock = threading.Lock(), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.plan,)

    @contextmanager
    def working(self, data: Sequence[Any]) -> Iterator[Gpu | None]:
        """Give a chunk's device. A GPU takes one chunk at a time, and so holds only one window."""
        device = next(filter(None, map(interchange.device_of, data)), None)
        device = (device or gpu.current_gpu()) if self.plan.works_on_gpu else None
        lock = self._gpu_lock if device else nullcontext()
        with lock, working_on(device), np.errstate(all="ignore"):
            yield device

    @contextmanager
    def stepper(self, position: Position, data: Sequence[Any], order: Round) -> Iterator[Stepper]:
        """Lend one that fits the chunk's window."""
        grid, blocks = self.plan.grid, self.plan.recipe.blocks
        with self.working(data) as device:
            kind = device, grid.shape(position, blocks[0])
            stepper = self._taken(kind) or Stepper(self.plan, position, data, device, order)
            stepper.move_to(position, data)
            yield stepper
            with self._lock:
                self._idle.append((kind, stepper))

    def _taken(self, kind: object) -> Stepper | None:
        """Return an idle one of that kind, and make room for its states."""
        with self._lock:
            kinds = [each for each, _ in self._idle]
            taken = self._idle.pop(kinds.index(kind))[1] if kind in kinds else None
            del self._idle[:-_MOST_IDLE]
            for _, other in self._idle:
                other.release()
            return taken


def first_state(site: Site, position: Position, blocks: Sequence[int], *windows: Any) -> Pieces:
    arrays = dict(zip(blocks, windows, strict=True))
    return owned(site.plan, position, arrays, lambda part: part.astype(site.plan.dtype))


def halo(site: Site, position: Position, c: int, *held: Pieces) -> Pieces:
    """Return copies of the parts of a neighbour's pieces that reach into a window along one cut."""
    cut, found = site.plan.grid.cuts[c], {}
    for (number, *corner), piece in _joined(held).items():
        line = site.plan.recipe.blocks[number].lines[c]
        assert line
        first = corner[c]
        for run in cut.window(position[c], line):
            start, stop = max(run.start, first), min(run.stop, first + piece.shape[line.axis])
            if start < stop:
                part = piece[(*[slice(None)] * line.axis, slice(start - first, stop - first))]
                found[(number, *corner[:c], start, *corner[c + 1 :])] = copy_of(part)
    return found


def advance(site: Site, position: Position, data: Any, order: Round, *held: Pieces) -> Pieces:
    with site.stepper(position, data, order) as stepper:
        return stepper.advance(order, _joined(held))


def check(
    site: Site, position: Position, data: Any, order: Round, anchor: Pieces, *held: Pieces
) -> tuple[Pieces, Pieces, Shares]:
    with site.stepper(position, data, order) as stepper:
        return stepper.check(order, anchor, _joined(held))


def on_window(
    site: Site,
    position: Position,
    data: Any,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    *held: Pieces,
) -> Any:
    """Call a method of a new window. Any pieces are its last argument."""
    with site.working(data) as device:
        try:
            window = Window(site.plan, position, data, device)
            return function(window, *arguments, *([_joined(held)] if held else []))
        except (ValueError, ZeroDivisionError) as error:
            error.args = (f"{error} These are the shapes of chunk {position} with its halo.",)
            raise


def part(site: Site, position: Position, i: int, results: Sequence[Any]) -> Any:
    return results[i]


def added(site: Site, position: Position, state: Pieces, total: Pieces | None = None) -> Pieces:
    return {key: a.astype("float64") + (total[key] if total else 0) for key, a in state.items()}


def divided(site: Site, position: Position, total: Pieces, count: int) -> Pieces:
    return {key: (array / count).astype(site.plan.dtype) for key, array in total.items()}


def reach(site: Site, position: Position, folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(
            f"A worker does not see {folder.parent}, where the checkpoints go. Pass a folder that "
            "all workers and this process share, as checkpoint_dir."
        )


def save(site: Site, position: Position, folder: Path, pieces: Pieces) -> None:
    """A worker that Dask has given up on may still write, so a file appears only once whole."""
    with (unfinished := folder / uuid4().hex).open("wb") as file:
        pickle.dump(pieces, file, pickle.HIGHEST_PROTOCOL)
    unfinished.replace(_file(folder, position))


def load(site: Site, position: Position, folder: Path, data: Any) -> Pieces:
    """It takes the chunk's data only so that Dask runs it on the worker that has those."""
    with _file(folder, position).open("rb") as file:
        return pickle.load(file)  # type: ignore[no-any-return]


def _file(folder: Path, position: Position) -> Path:
    return folder / "-".join(["chunk", *map(str, position)])


def _joined(held: Sequence[Pieces]) -> Pieces:
    return {key: piece for pieces in held for key, piece in pieces.items()}
