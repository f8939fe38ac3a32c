"""Plans a tiled kernel: its formulas, the fastest tiling by the model of cycles, and its text."""

from collections.abc import Sequence

from cupyops.compiler.emit.indices import Index
from cupyops.compiler.emit.ir import Place, Store
from cupyops.compiler.emit.printer import Printed
from cupyops.compiler.emit.signature import Types
from cupyops.compiler.emit.stages import Stages
from cupyops.compiler.emit.stream import Stream
from cupyops.compiler.emit.stream_printer import StreamPrinter
from cupyops.compiler.emit.tile_printer import TilePrinter
from cupyops.compiler.emit.tiling import Tiling
from cupyops.compiler.graph.node import Leaf
from cupyops.compiler.schedule.cycles import BoxModel, Model, StreamModel, in_runs, wide_axes
from cupyops.compiler.schedule.pixels import CannotTile, Job, formulas_of
from cupyops.runtime.kernel import Limits


def plan(
    name: str, job: Job, types: Types, limits: Limits, run: int
) -> tuple[Tiling, Leaf | None, Printed]:
    """Return the tiling, the array of each block's part of each sum, and the kernel.

    The tile is chosen for the nearest powers of two, so that it serves a whole class of sizes.
    """
    anywhere = Stages(formulas_of(job), repeat=bool(run))
    safe, inside = anywhere.formulas.safe, None
    if all(stop - start > 1 for start, stop in safe):
        inside = Stages(formulas_of(job, safe), bool(run))
    models: list[Model] = [BoxModel(inside or anywhere, anywhere, types, limits)]
    if stream := _stream_of(anywhere):
        models.append(StreamModel(stream, types, limits))
    chosen = choose(models, run or 1)
    lengths = [n for n in job.grid if n > 1]
    axes = [axis._replace(length=n) for axis, n in zip(chosen.axes, lengths, strict=True)]
    tiling = chosen._replace(axes=tuple(axes))
    printer: TilePrinter
    if stream and chosen.stream is not None:
        tiling = in_runs(tiling, stream, types.batch or 1, limits)
        printer, inside = StreamPrinter(tiling, types, stream), None
    else:
        ends = zip(chosen.axes, safe, lengths, strict=True)
        if not all(a.has_tile_in(start, a.length - (n - stop)) for a, (start, stop), n in ends):
            inside = None
        printer = TilePrinter(tiling, types)
    parts = Leaf((), (len(job.summed), tiling.blocks), "parts") if job.summed else None
    first = Store(parts, Place(0, parts.shape, (Index(), Index()))) if parts else None
    return tiling, parts, printer.kernel(name, anywhere, inside, first)


def choose(models: Sequence[Model], run: int) -> Tiling:
    """Return the fastest tiling for `run` iterations."""
    costs = {each: model.cycles(each, run) for model in models for each in model.candidates(run)}
    best = min(costs, key=costs.__getitem__, default=None)
    if not best or (models[0].repeats and costs[best] > run * models[0].untiled_cycles):
        raise CannotTile("its stencils are too wide or its channels too many for that to pay")
    return best


def _stream_of(stages: Stages) -> Stream | None:
    """Return the stream along the first of a volume's three axes, if a box has a halo there."""
    axes = sorted(wide_axes(stages))
    before, after = stages.reach
    return Stream(stages, axes[0]) if len(axes) == 3 and before[axes[0]] + after[axes[0]] else None
