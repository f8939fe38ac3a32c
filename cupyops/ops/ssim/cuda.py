"""SSIM's launch plans."""

from collections.abc import Sequence

import numpy as np

from cupyops.ops import reduction
from cupyops.ops.ssim.problem import Problem
from cupyops.ops.ssim.tiling import choose_block, cover, groups, most_blocks
from cupyops.runtime.kernel import Kernel, Launch, Limits, struct
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense

_SLOPE_UNIT = 4  # of a saved gradient; see ssim_formula.cuh

# An array of a pass: its index there, and its spec.
_Array = tuple[int, Spec]


def scratch(problem: Problem) -> tuple[Spec, ...]:
    """The forward pass's partial sums."""
    return () if problem.reduction == "none" else (dense((most_blocks(problem),), "float64"),)


def forward(problem: Problem, wrt: Wrt, outputs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on (x, y, result, *saved, *scratch)."""
    if problem.result.size == 0:
        return []
    result, *saved = enumerate(outputs, 2)
    if problem.reduction == "none":
        return [_launch(problem, limits, {}, map=result)]
    partials = 2 + len(outputs)
    launch = _launch(problem, limits, dict(zip(wrt, saved, strict=True)), partials=partials)
    count = launch.blocks // problem.result.size
    # The kernel sums (1 - S) / 2.
    factor = -2 / problem.count
    return [
        launch,
        reduction.finish_sum(problem.result, count, factor, 1, partials=partials, out=2),
    ]


def backward(problem: Problem, wrt: Wrt, arrays: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on `arrays`, which are (x, y, upstream, *saved, *gradients)."""
    if problem.result.size == 0:
        return []
    gradients = dict(zip(wrt, list(enumerate(arrays))[-len(wrt) :], strict=True))
    upstream = arrays[2]
    if problem.reduction == "none":
        return [_launch(problem, limits, gradients, map=(2, upstream))]
    factor = _SLOPE_UNIT / problem.count
    return [
        reduction.scale(arrays[saved], upstream, factor * problem.scales[i], (2, saved, out))
        for saved, (i, (out, _)) in enumerate(gradients.items(), 3)
    ]


def _launch(
    problem: Problem,
    limits: Limits,
    gradients: dict[int, _Array],
    map: _Array | None = None,
    partials: int | None = None,
) -> Launch:
    block = choose_block(problem, len(gradients), limits)
    tiling = cover(problem, block, limits)
    # SSIM is symmetric, so the kernel for x's gradient alone serves for y's too.
    x, y = (1, 0) if list(gradients) == [1] else (0, 1)
    arrays = {
        "x": (x, problem.images[x]),
        "y": (y, problem.images[y]),
        "map": map,
        "grad_x": gradients.get(x),
        "grad_y": gradients.get(y),
    }
    strides = {
        name: np.array(
            problem.layout.pick(array[1].strides, "NCHW", 0) if array else (0,) * 4, "i8"
        )
        for name, array in arrays.items()
    }
    real = np.dtype(problem.real).type
    parameters = struct(
        **strides,
        tiling=struct(counts=np.array(tiling[:6], "i8"), sizes=np.array(tiling[6:], "i4")),
        margin=np.int32(problem.margin),
        scale_x=real(problem.scales[x]),
        scale_y=real(problem.scales[y]),
        two_c1=real(2 * problem.c1),
        two_c2=real(2 * problem.c2),
        taps=problem.taps[: problem.radius + 1],
    )
    kernel = Kernel.of(
        "ssim",
        X=problem.images[x].dtype,
        Y=problem.images[y].dtype,
        MapPixel=map[1].dtype if map else problem.real,
        Real=problem.real,
        RowStride="int32" if all(abs(s[2]) < 2**28 for s in strides.values()) else "int64",
        RADIUS=problem.radius,
        REFLECT=problem.padding == "reflect",
        GRADIENTS=block.gradients,
        MAP=map is not None,
        REACH=block.reach,
        LANES=block.lanes,
        COLUMNS=block.columns,
        ROWS=block.rows,
        THREADS=block.threads,
        BLOCKS=block.resident,
        HISTORY=block.history,
        TILE_PITCH=block.tile_pitch,
        SHARED_BYTES=block.shared_bytes,
    )
    pointers = (*(array[0] if array else None for array in arrays.values()), partials)
    blocks = groups(problem) * tiling.blocks_per_group
    return Launch(kernel, blocks, block.threads, block.shared_bytes, parameters, pointers)
