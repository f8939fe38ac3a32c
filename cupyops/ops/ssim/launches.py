"""The launches that score one pair of images: kernels_cu/ssim/ssim.cu, and those along a depth."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from cupyops.ops.ssim import tiling
from cupyops.ops.ssim.numbers import numbers_settings, numbers_struct
from cupyops.ops.ssim.problem import Problem, window_taps
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, stride_type
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.structs import Struct, of_type, struct
from cupyops.runtime.symbols import deferred, least

SLOPE_UNIT = 4  # of a saved gradient; see ssim_formula.cuh

# The pointers that each kernel takes.
_POINTERS = {
    "ssim": "x y mask map norms grad_x grad_y pooled moments slopes offsets partials numbers",
    "ssim_moments": "x y mask norms pooled moments offsets partials numbers",
    "ssim_gradients": "x y mask map norms slopes offsets grad_x grad_y numbers",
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


def strides(problem: Problem, array: Array | None) -> tuple[int, ...]:
    """The kernels' struct Strides."""
    return (array.start, *problem.layout.strides(array.spec, "NCDHW")) if array else (0,) * 6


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

    def launch(name: str, blocks: int, threads: int, shared: int, /, **members: Struct) -> Launch:
        own = _plane_settings(block) if name == "ssim" else {"HISTORY": 0, "ROWS": block.depth_rows}
        kernel = Kernel.of(name, **settings, **own, THREADS=threads)
        slots = [arrays[each].slot if each in arrays else None for each in _POINTERS[name].split()]
        return Launch(kernel, blocks, threads, shared, struct(**members), tuple(slots))

    in_planes = dict(arrays)
    if problem.axes == 3 and (mask := arrays.get("mask")):
        (step,) = problem.layout.strides(mask.spec, "D")
        in_planes["mask"] = mask._replace(start=problem.margin * step)
    covering = list(cover._asdict().items())
    planes = launch(
        "ssim",
        tiling.groups(problem, block.lanes) * cover.blocks_per_group,
        block.threads,
        block.shared_bytes,
        terms=_terms(problem, in_planes, 0, count),
        tiling=struct(
            **of_type("int64", **dict(covering[:6])), **of_type("int32", **dict(covering[6:]))
        ),
        **of_type(problem.real, row_taps=(*[0] * problem.radius, 1)),
    )
    if problem.axes < 3:
        return Scored([planes], count)

    lines = tiling.cover_depth(problem)
    _, channels, _, height, width = problem.sizes
    members = {
        "terms": _terms(problem, arrays, cover.blocks_per_group, count),
        **of_type("int64", channels=channels),
        **of_type("int32", **dict([*lines._asdict().items()][1:]), height=height, width=width),
    }
    threads = tiling.DEPTH_THREADS
    moments = launch("ssim_moments", lines.blocks, threads, 8 * (WARP + threads), **members)
    last = [launch("ssim_gradients", lines.blocks, threads, 0, **members)] if gradients else []
    return Scored([moments, planes, *last], count)


def _moments(problem: Problem) -> Spec:
    images, channels, _, height, width = problem.sizes
    return dense((images, channels, problem.slices, height, width), problem.real)


def _terms(problem: Problem, arrays: Mapping[str, Array], first: int, count: int) -> Struct:
    """The kernels' struct Terms. Its partial sums start at `first` of a result's `count`."""
    names = "x", "y", "mask", "map", "grad_x", "grad_y", "pooled"
    pooled = [arrays[name].start if name in arrays else 0 for name in ("pooled_x", "pooled_y")]
    first += arrays["partials"].start if "partials" in arrays else 0
    counts = (1, 1) if problem.reduction == "none" else (problem.count, problem.pixels)
    taps = deferred(window_taps)(problem.radius, problem.sigma, problem.real)
    return struct(
        given=numbers_struct(problem),
        **of_type(
            "int64",
            **{name: strides(problem, arrays.get(name)) for name in names},
            moments=(0, *_moments(problem).strides),
            pooled_y=pooled[1] - pooled[0],
            slope_gap=_moments(problem).size,
            first_partial=first,
            partials_per_result=count,
        ),
        **of_type("float64", per_score=1 / counts[0], per_pixel=1 / counts[1]),
        **of_type("int32", depth=problem.sizes[2], margin=problem.margin),
        **of_type(
            problem.real,
            scale_x=problem.scales[0],
            scale_y=problem.scales[1],
            two_c1=least(2 * problem.c1, _HUGE[problem.real]),
            two_c2=2 * problem.c2,
            by_score=problem.by_score,
            l1_weight=problem.l1_weight,
            tie=problem.tie,
            taps=tuple(taps[i] for i in range(problem.radius + 1)),
        ),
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
    steps = [step for spec in images for step in problem.layout.strides(spec, "DH")]
    if problem.axes == 3:
        steps.append(4 * prod(problem.sizes[3:]))  # a cell has four moments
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
        "READS_WEIGHT": problem.has_l1 and problem.numbers is not None,
        **numbers_settings(problem),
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
