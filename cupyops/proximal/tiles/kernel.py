"""From a graph of local stencils to the launch of its tiled kernel."""

from functools import cached_property

from cupyops.proximal.codegen import kernels
from cupyops.proximal.nodes.indexing import Stack
from cupyops.proximal.nodes.node import in_order
from cupyops.proximal.tiles import planner, tiling
from cupyops.proximal.tiles.pixels import Job, formulas_of
from cupyops.proximal.tiles.printer import print_tiled
from cupyops.proximal.tiles.stages import Stages
from cupyops.runtime.kernel import Limits
from cupyops.runtime.spec import item_size


class TiledKernel:
    """With `run`, it repeats the job on its own result, and is planned for runs of that length.

    Raises `CannotTile`.
    """

    def __init__(self, name: str, job: Job, dtype: str, limits: Limits, run: int = 0) -> None:
        self._name, self._job, self._dtype = name, job, dtype
        self._anywhere = Stages(formulas_of(job), repeat=bool(run))
        safe = self._anywhere.formulas.safe
        inside = Stages(formulas_of(job, safe), bool(run)) if min(map(len, safe)) > 1 else None
        usual = inside or self._anywhere
        self.tiling = planner.choose(usual, self._anywhere, item_size(dtype), limits, run or 1)
        is_used = all(map(tiling.Axis.has_tile_in, self.tiling.axes, safe))
        self._inside = inside if is_used else None
        self.size = job.sums_start + len(job.summed) * self.tiling.blocks  # of the output

    @cached_property
    def fused(self) -> kernels.Fused:
        job, parts = self._job, (self._anywhere, self._inside, item_size(self._dtype))
        printed = print_tiled(self._name, job, self.tiling, *parts)
        everything = Stack((*job.planar, *job.dense, *job.summed), (self.size,))
        index_type = kernels.index_type_for(in_order(everything))
        return kernels.bound(self._name, [printed], self._dtype, index_type)
