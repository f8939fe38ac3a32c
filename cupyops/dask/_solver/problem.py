"""`solve`, which runs `Problem.solve` on a twin of the problem whose method works on chunks."""

import os
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import get_scheduler
from numpy.typing import DTypeLike

from cupyops.dask._arrays import lazy
from cupyops.dask._solver import depth, tasks
from cupyops.dask._solver.chunks import Folder, Graphs
from cupyops.dask._solver.engine import Checkpoints
from cupyops.dask._solver.locality import Locality
from cupyops.dask._solver.methods import ChunkedMlem, ChunkedPockChambolle, OnChunks
from cupyops.dask._solver.recipe import written
from cupyops.dask._solver.window import Plan
from cupyops.proximal.arrays import lazy_array, number_array, solving_type, wants_gpu
from cupyops.proximal.expression import Variable, holds_complex
from cupyops.proximal.problem import Problem, driven_by, driver_of
from cupyops.proximal.solvers import options, starts
from cupyops.proximal.solvers.driver import Driver, Place
from cupyops.proximal.solvers.method import Method
from cupyops.proximal.solvers.mlem import Mlem
from cupyops.proximal.solvers.model import Term
from cupyops.proximal.solvers.primal_dual import PockChambolle
from cupyops.proximal.solvers.starts import Values
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array, ArrayLike

_METHODS: dict[type[Method], type[OnChunks]] = {
    PockChambolle: ChunkedPockChambolle,
    Mlem: ChunkedMlem,
}


def solve(
    problem: Problem,
    solver: str | None = None,
    *,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 50,
    **solve_options: Any,
) -> float:
    """`Problem.solve` in the chunks of the problem's Dask arrays, by "pc" or "mlem".

    It returns the objective, and leaves a Dask array in each variable's `value`. The operators
    must be local along every axis that is cut. A round runs several iterations on each chunk and
    its halo, and the steps and the stopping come from sums over all of them.

    Parameters
    ----------
    checkpoint_dir
        On a cluster, a folder that this process and all workers share. By default it is Dask's
        temporary one. A chunk that is lost is rebuilt from the last checkpoint.
    checkpoint_every
        The rounds from one checkpoint to the next.
    **solve_options
        Those of `Problem.solve`. `x0` may hold Dask arrays, and a callback gets them.

    Examples
    --------
    >>> import dask.array as da
    >>> from cupyops.proximal import Problem, Variable, sum_squares, tv
    >>> x, b = Variable(8), da.from_array([0, 0, 0, 0, 4, 4, 4, 4], chunks=3)
    >>> round(solve(Problem(sum_squares(x - b) + 4 * tv(x))), 1)
    14.0
    >>> x.value.compute().round(1)
    array([0.5, 0.5, 0.5, 0.5, 3.5, 3.5, 3.5, 3.5])
    """
    original = driver_of(problem)
    solver = original.default_solver if solver is None else solver
    if options.method_named(solver) not in _METHODS:
        raise ValueError(f'The solver {solver!r} does not run in chunks. Use "pc" or "mlem".')
    every = options.count("checkpoint_every", checkpoint_every, 1)
    client = getattr(get_scheduler(), "__self__", None)  # On a cluster, it is a client's method.
    parent = Path(checkpoint_dir or dask.config.get("temporary-directory") or gettempdir())
    if (client or checkpoint_dir) and not parent.is_dir():
        raise NotADirectoryError(f"{str(parent)!r} is not a folder. Pass one as checkpoint_dir.")
    checkpoints = Checkpoints(every, parent if client else None)
    # Only built-in operators run in chunks, and the test would need whole arrays.
    checks.flag("test_adjoints", solve_options.pop("test_adjoints", False))

    with original.lock:
        twin = _Twin(original, client, checkpoints, solve_options)
        try:
            return driven_by(twin).solve(solver, **solve_options)
        finally:
            twin.hand_back(original)


class _Twin(Driver):
    """A copy of a problem, whose methods work on chunks.

    It is built from the recipe as each window's problem is, so both have the same structure.
    """

    def __init__(
        self, original: Driver, client: Any, checkpoints: Checkpoints, given: Mapping[str, Any]
    ) -> None:
        model = original.current_model()
        locality = Locality(model)
        self._recipe, self._data, self._whole = written(model, locality)
        self._grid, self._checkpoints, self._given = locality.grid, checkpoints, given
        self._workers = max(len(client.nthreads()), 1) if client else 1
        functions, _ = self._recipe.built(attrgetter("shape"), self._data)
        super().__init__(functions, original.default_solver)
        for own, v in zip(self.model.variables, model.variables, strict=True):
            own.initval, own.value = v.initval, v.value
            if v.initval is not None and not (start := lazy_array("initval", v.initval)).ndim:
                own.initval = da.full(v.shape, number_array("initval", start).item())
        self.last, self.result, original.last = original.last, original.result, None

    def hand_back(self, original: Driver) -> None:
        """Leave the last solve and its values with the original."""
        if isinstance(self.last, OnChunks):
            self.last.engine.finish()
            original.solved = None  # which a pullback would need
        original.last = self.last
        if self.result is not original.result:
            original.result = self.result
            for own, v in zip(self.model.variables, original.model.variables, strict=True):
                v.value = own.value

    def _first_values(self, x0: ArrayLike, is_warm: bool) -> Values:
        return starts.first_values(self.model, x0, is_warm, _as_dask_array)

    def _multipliers(self, method: Method) -> dict[Term, Array]:
        return {k: lazy("multiplier", a) for k, a in super()._multipliers(method).items()}

    def _place(self, device: str | None, dtype: DTypeLike | None, first: Values) -> Place:
        metas = [*map(meta_from_array, [*self._data, *self._whole, *first.values()])]
        on_gpu = [meta for meta in metas if not isinstance(meta, np.ndarray)]
        self._works_on_gpu = wants_gpu(device) or bool(on_gpu)
        if on_gpu and device == "cpu":
            raise interchange.mixed_devices(("An array", "the solve"), ("a GPU", "cpu"))
        dtype = solving_type(dtype, self._works_on_gpu)
        self._meta = np.empty_like([*on_gpu, np.empty(0)][0], dtype, shape=(0,))
        return Place(None, dtype, gives_numpy=not on_gpu)

    def _prepared(self, solver: str, place: Place, steps: Mapping[str, float]) -> Method:
        kind = _METHODS[options.SOLVERS[solver]]
        chosen = self._depth(kind, place)
        grid, stays_on_gpu = self._grid.with_halos(chosen.turns), not place.gives_numpy
        plan = Plan(self._recipe, grid, solver, place.dtype, self._works_on_gpu, stays_on_gpu)
        graphs = Graphs(plan, self._data)
        if parent := self._checkpoints.parent:
            folder = Folder(parent)
            graphs.each(tasks.reach, folder.path).computed()
        with np.errstate(all="ignore"):
            method = kind(self.model, graphs, chosen, self._checkpoints, self._meta)
            method.prepare(steps)
        return method

    def _depth(self, kind: type[OnChunks], place: Place) -> depth.Depth:
        stopping = options.stopping_among(kind, self._given)
        run = max(min(stopping.conv_check, stopping.max_iters), 1)
        costs = depth.THROUGH_HOST if place.gives_numpy else depth.ON_GPU
        costs = costs if self._works_on_gpu else depth.ON_CPU
        variable = self._recipe.blocks[0]
        return depth.chosen(self._grid, variable, run, kind.spare, costs, self._workers)

    def _needs(self, method: Method | None, place: Place) -> str:
        return "smaller chunks"

    def _other_solver(self, method: Method) -> str | None:
        return "pc" if isinstance(method, Mlem) else None

    def _values(self, method: Method, x: Array, place: Place, must_copy: bool = False) -> Values:
        assert isinstance(method, OnChunks)
        arrays = method.arrays(x, self.model.variables)
        return {v: a[..., 0] + 1j * a[..., 1] if holds_complex(v) else a for v, a in arrays.items()}


def _as_dask_array(variable: Variable, name: str, value: ArrayLike) -> Array:
    """Check a variable's start, and return it as its node holds it."""
    array = lazy(name, lazy_array(name, value, holds_complex(variable)))
    starts.check(variable, name, array)
    return da.stack([array.real, array.imag], -1) if holds_complex(variable) else array
