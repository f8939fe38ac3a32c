"""The launches that score one pair of images: kernels_cu/ssim/ssim.cu, and those along a depth."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from cupyops.ops.ssim import tiling
from cupyops.ops.ssim.call import SsimCall, window_taps
from cupyops.ops.ssim.numbers import numbers_settings, numbers_struct
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, stride_type
from cupyops.runtime.layout import Layout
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


def volume_scratch(call: SsimCall, gradients: int) -> dict[str, Spec]:
    """Return what the passes over a volume hand on to each other."""
    call = tiling.for_kernels(call, gradients)
    if not call.is_volume:
        return {}
    voxels = prod(_moments(call).shape)
    return {
        "moments": dense((voxels, 4), call.real),
        "offsets": dense((*call.sizes[:2], 2), "float32"),
    } | ({"slopes": dense((2 + gradients, voxels), call.real)} if gradients else {})


def strides(call: SsimCall, array: Array | None, axes: str = "NCDHW") -> tuple[int, ...]:
    """Return the kernels' struct Strides."""
    return (array.start, *call.layout.strides(array.spec, axes)) if array else (0,) * 6


def score(call: SsimCall, arrays: Mapping[str, Array], limits: Limits) -> Scored:
    """Return the launches on `arrays`, which are named as in `_POINTERS`, but with "pooled_x" and
    "pooled_y". Those that are there decide what is computed."""
    if "grad_y" in arrays and "grad_x" not in arrays:
        # SSIM is symmetric, so the kernel for x's gradient alone serves for y's too.
        swap = str.maketrans("xy", "yx")
        arrays = {name.translate(swap): array for name, array in arrays.items()}
        call = call.swapped()
    if "pooled_x" in arrays:
        arrays = {**arrays, "pooled": arrays["pooled_x"]}
    gradients = ("grad_x" in arrays) + ("grad_y" in arrays)
    call = tiling.for_kernels(call, gradients)
    block = tiling.choose_block(call, gradients, limits)
    cover = tiling.cover(call, block, limits)
    count = cover.blocks_per_group + tiling.depth_partials(call)
    settings = _settings(call, arrays, block)

    def launch(name: str, blocks: int, threads: int, shared: int, /, **members: Struct) -> Launch:
        own = _plane_settings(block) if name == "ssim" else {"HISTORY": 0, "ROWS": block.depth_rows}
        kernel = Kernel.of(name, **settings, **own, THREADS=threads)
        slots = [arrays[each].slot if each in arrays else None for each in _POINTERS[name].split()]
        return Launch(kernel, blocks, threads, shared, struct(**members), tuple(slots))

    in_planes = dict(arrays)
    if call.is_volume and (mask := arrays.get("mask")):
        (step,) = call.layout.strides(mask.spec, "D")
        in_planes["mask"] = mask._replace(start=call.margins[0] * step)
    covering = list(cover._asdict().items())
    planes = launch(
        "ssim",
        tiling.groups(call, block.lanes) * cover.blocks_per_group,
        block.threads,
        block.shared_bytes,
        terms=_terms(call, in_planes, call.plane_axes, 0, count),
        tiling=struct(
            **of_type("int64", **dict(covering[:6])), **of_type("int32", **dict(covering[6:]))
        ),
    )
    if not call.is_volume:
        return Scored([planes], count)

    lines = tiling.cover_depth(call)
    _, channels, _, height, width = call.sizes
    members = {
        "terms": _terms(call, arrays, "NCDHW", cover.blocks_per_group, count),
        **of_type("int64", channels=channels),
        **of_type("int32", **dict([*lines._asdict().items()][1:]), height=height, width=width),
    }
    threads = tiling.DEPTH_THREADS
    moments = launch("ssim_moments", lines.blocks, threads, 8 * (WARP + threads), **members)
    last = [launch("ssim_gradients", lines.blocks, threads, 0, **members)] if gradients else []
    return Scored([moments, planes, *last], count)


def _moments(call: SsimCall) -> Spec:
    return dense(call.layout.sizes(call.plane_shape, "NCDHW"), call.real)


def _terms(
    call: SsimCall, arrays: Mapping[str, Array], axes: str, first: int, count: int
) -> Struct:
    """Return the struct Terms, whose partial sums start at `first` of a result's `count`."""
    names = "x", "y", "mask", "map", "grad_x", "grad_y", "pooled"
    pooled = [arrays[name].start if name in arrays else 0 for name in ("pooled_x", "pooled_y")]
    first += arrays["partials"].start if "partials" in arrays else 0
    counts = (1, 1) if call.reduction == "none" else (call.count, call.pixels)
    taps = {}
    for axis, radius, sigma in zip("zyx", call.radii, call.sigmas, strict=True):
        window = deferred(window_taps)(radius, sigma, call.real)
        taps[f"taps_{axis}"] = tuple(window[i] for i in range(radius + 1))
    margins = dict(zip(("margin_z", "margin_y", "margin_x"), call.margins, strict=True))
    return struct(
        given=numbers_struct(call),
        **of_type(
            "int64",
            **{name: strides(call, arrays.get(name), axes) for name in names},
            moments=(0, *Layout("NCDHW").strides(_moments(call), axes)),
            pooled_y=pooled[1] - pooled[0],
            slope_gap=_moments(call).size,
            first_partial=first,
            partials_per_result=count,
            term_gap=call.result.size * count,
        ),
        **of_type("float64", per_score=1 / counts[0], per_pixel=1 / counts[1]),
        **of_type("int32", depth=call.sizes[2], **margins),
        **of_type(
            call.real,
            scale_x=call.scales[0],
            scale_y=call.scales[1],
            two_c1=least(2 * call.c1, _HUGE[call.real]),
            two_c2=2 * call.c2,
            by_score=call.by_score,
            l1_weight=call.l1_weight,
            tie=call.tie,
            low=call.low,
            **taps,
        ),
    )


def _settings(call: SsimCall, arrays: Mapping[str, Array], block: tiling.Block) -> dict[str, Any]:
    """Return the compile-time settings that all three kernels need."""

    def dtype(name: str) -> str:
        return arrays[name].spec.dtype if name in arrays else call.real

    images = [
        arrays[name].spec
        for name in ("x", "y", "mask", "map", "grad_x", "grad_y")
        if name in arrays
    ]
    steps = [step for spec in images for step in call.layout.strides(spec, "DH")]
    if call.is_volume:
        steps.append(4 * prod(call.sizes[3:]))  # a cell has four moments
    return {
        "X": dtype("x"),
        "Y": dtype("y"),
        "Mask": dtype("mask"),
        "MapPixel": dtype("map"),
        "Real": call.real,
        "RowStride": stride_type(steps),
        "VOLUME": call.is_volume,
        **{f"RADIUS_{axis}": radius for axis, radius in zip("ZYX", call.radii, strict=True)},
        "REFLECT": call.padding == "reflect",
        "GRADIENTS": block.gradients,
        "MAP": "map" in arrays,
        "WEIGHS": call.weighs,
        "ZEROES": call.zeroes,
        "LUMA": call.luma,
        "L1": call.has_l1,
        "TERMS": call.terms,
        "PYRAMID": call.reduction == "plane",
        "READS_WEIGHT": call.has_l1 and call.numbers is not None,
        **numbers_settings(call),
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
