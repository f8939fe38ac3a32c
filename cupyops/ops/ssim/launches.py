"""The launches that score one pair of images: kernels_cu/ssim.cu, and the passes along a depth."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cupyops.ops.ssim import tiling
from cupyops.ops.ssim.problem import Problem
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, stride_type, struct
from cupyops.runtime.spec import Spec, dense

SLOPE_UNIT = 4  # of a saved gradient; see ssim_formula.cuh

# The pointers that each kernel takes.
_POINTERS = {
    "ssim": "x y mask map norms grad_x grad_y pooled moments slopes offsets partials",
    "ssim_moments": "x y mask norms pooled moments offsets partials",
    "ssim_gradients": "x y mask map norms slopes offsets grad_x grad_y",
}
# For a C1 so large that the first fraction of S is 1, while its products stay finite.
_HUGE = {"float32": 1e18, "float64": 1e100}


class Array(NamedTuple):
    """An array that starts `start` elements into the pass's array number `slot`."""

    slot: int
    spec: Spec
    start: int = 0


class Scored(NamedTuple):
    launches: list[Launch]
    partials: int  # the number of partial sums for each result


def volume_scratch(problem: Problem, gradients: int) -> dict[str, Spec]:
    """What the passes over a volume hand on to each other."""
    if problem.axes < 3:
        return {}
    voxels = prod(_moments(problem).shape)
    return {
        "moments": dense((voxels, 4), problem.real),
        "offsets": dense((*problem.sizes[:2], 2), "float32"),
    } | ({"slopes": dense((2 + gradients, voxels), problem.real)} if gradients else {})


def strides(problem: Problem, array: Array | None) -> np.ndarray:
    """The kernels' struct Strides."""
    steps = problem.layout.pick(array.spec.strides, "NCDHW", 0) if array else (0,) * 5
    return np.array((array.start if array else 0, *steps), "i8")


def score(problem: Problem, arrays: Mapping[str, Array], limits: Limits) -> Scored:
    """`arrays` are named as in `_POINTERS`, but with "pooled_x" and "pooled_y". Those that are
    there decide what is computed."""
    if "grad_y" in arrays and "grad_x" not in arrays:
        # SSIM is symmetric, so the kernel for x's gradient alone serves for y's too.
        swap = str.maketrans("xy", "yx")
        arrays = {name.translate(swap): array for name, array in arrays.items()}
        problem = problem.swapped()
    if "pooled_x" in arrays:
        arrays = {**arrays, "pooled": arrays["pooled_x"]}
    gradients = ("grad_x" in arrays) + ("grad_y" in arrays)
    block = tiling.choose_block(problem, gradients, limits)
    cover = tiling.cover(problem, block, limits)
    count = cover.blocks_per_group + tiling.depth_partials(problem)
    settings = _settings(problem, arrays, block)

    def launch(name: str, blocks: int, threads: int, shared: int, **members: Any) -> Launch:
        own = _plane_settings(block) if name == "ssim" else {"HISTORY": 0, "ROWS": block.depth_rows}
        kernel = Kernel.of(name, **settings, **own, THREADS=threads)
        slots = [arrays[each].slot if each in arrays else None for each in _POINTERS[name].split()]
        return Launch(kernel, blocks, threads, shared, struct(**members), tuple(slots))

    in_planes = dict(arrays)
    if problem.axes == 3 and (mask := arrays.get("mask")):
        (step,) = problem.layout.pick(mask.spec.strides, "D", 0)
        in_planes["mask"] = mask._replace(start=problem.margin * step)
    planes = launch(
        "ssim",
        tiling.groups(problem, block.lanes) * cover.blocks_per_group,
        block.threads,
        block.shared_bytes,
        terms=_terms(problem, in_planes, 0, count),
        tiling=struct(counts=np.array(cover[:6], "i8"), sizes=np.array(cover[6:], "i4")),
        row_taps=np.eye(problem.radius + 1, dtype=problem.real)[-1],
    )
    if problem.axes < 3:
        return Scored([planes], count)

    lines = tiling.cover_depth(problem)
    members: dict[str, Any] = {
        "terms": _terms(problem, arrays, cover.blocks_per_group, count),
        "channels": np.int64(problem.sizes[1]),
        "sizes": np.array((*lines[1:], *problem.sizes[3:]), "i4"),
    }
    sizes = lines.blocks, tiling.DEPTH_THREADS
    moments = launch("ssim_moments", *sizes, 8 * (WARP + tiling.DEPTH_THREADS), **members)
    last = [launch("ssim_gradients", *sizes, 0, **members)] if gradients else []
    return Scored([moments, planes, *last], count)


def _moments(problem: Problem) -> Spec:
    images, channels, _, height, width = problem.sizes
    return dense((images, channels, problem.slices, height, width), problem.real)


def _terms(problem: Problem, arrays: Mapping[str, Array], first: int, count: int) -> np.ndarray:
    """The kernels' struct Terms. Its partial sums start at `first` of a result's `count`."""
    names = "x", "y", "mask", "map", "grad_x", "grad_y", "pooled"
    pooled = [arrays[name].start if name in arrays else 0 for name in ("pooled_x", "pooled_y")]
    first += arrays["partials"].start if "partials" in arrays else 0
    counts = (1, 1) if problem.reduction == "none" else (problem.count, problem.pixels)
    numbers = (
        *problem.scales,
        min(2 * problem.c1, _HUGE[problem.real]),
        2 * problem.c2,
        problem.by_score,
        problem.l1_weight,
        problem.tie,
    )
    return struct(
        **{name: strides(problem, arrays.get(name)) for name in names},
        moments=np.array((0, *_moments(problem).strides), "i8"),
        offsets=np.array((pooled[1] - pooled[0], _moments(problem).size, first, count), "i8"),
        norms=1 / np.array(counts, "f8"),
        sizes=np.array((problem.sizes[2], problem.margin), "i4"),
        numbers_and_taps=np.array((*numbers, *problem.taps[: problem.radius + 1]), problem.real),
    )


def _settings(problem: Problem, arrays: Mapping[str, Array], block: tiling.Block) -> dict[str, Any]:
    """Those that all three kernels need."""

    def dtype(name: str) -> str:
        return arrays[name].spec.dtype if name in arrays else problem.real

    images = [
        arrays[name].spec
        for name in ("x", "y", "mask", "map", "grad_x", "grad_y")
        if name in arrays
    ]
    steps = [step for spec in images for step in problem.layout.pick(spec.strides, "DH", 0)]
    steps += [4 * prod(problem.sizes[3:])] * (problem.axes == 3)  # a cell has four moments
    return {
        "X": dtype("x"),
        "Y": dtype("y"),
        "Mask": dtype("mask"),
        "MapPixel": dtype("map"),
        "Real": problem.real,
        "RowStride": stride_type(steps),
        "AXES": problem.axes,
        "RADIUS": problem.radius,
        "REFLECT": problem.padding == "reflect",
        "GRADIENTS": block.gradients,
        "REACH": block.reach,
        "MAP": "map" in arrays,
        "MASK": "mask" in arrays,
        "L1": problem.has_l1,
        "PYRAMID": problem.reduction == "plane",
    }


def _plane_settings(block: tiling.Block) -> dict[str, Any]:
    return {
        "LANES": block.lanes,
        "COLUMNS": block.columns,
        "ROWS": block.rows,
        "BLOCKS": block.resident,
        "HISTORY": block.history,
        "TILE_PITCH": block.tile_pitch,
        "SHARED_BYTES": block.shared_bytes,
    }
