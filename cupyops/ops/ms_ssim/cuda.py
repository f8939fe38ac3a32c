"""The launch plans of MS-SSIM: SSIM's kernels for each level, and two small ones of its own."""

from collections.abc import Sequence
from itertools import accumulate

from cupyops.ops import reduction
from cupyops.ops.ms_ssim.call import MsSsimCall
from cupyops.ops.ssim import tiling
from cupyops.ops.ssim.launches import SLOPE_UNIT, Array, score, strides, volume_scratch
from cupyops.ops.ssim.numbers import numbers_settings, numbers_struct
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div, stride_type
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.structs import of_type, struct

_BACKWARD_THREADS = 128
_BACKWARD_ROWS = 8


def scratch(call: MsSsimCall, wrt: Wrt) -> dict[str, Spec]:
    partials = sum(tiling.most_partials(level, len(wrt)) for level in call.levels)
    return {
        "partials": dense((partials,), "float64"),
        "products": dense(call.levels[0].sizes[:2], "float64"),
        "pyramid": dense((2, call.coarser.size), call.result.dtype),
    } | volume_scratch(call.levels[0], len(wrt))


def forward(call: MsSsimCall, wrt: Wrt, outputs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """Return the launches on (*inputs, result, *saved, *scratch)."""
    if call.result.size == 0:
        return []
    result = call.inputs  # its index, after which come the slopes and the gradients
    named = enumerate(scratch(call, wrt).items(), result + len(outputs))
    shared = {name: Array(slot, spec) for slot, (name, spec) in named}
    if numbers := call.levels[0].numbers:
        shared["numbers"] = Array(2, numbers)
    pyramid, planes = shared["pyramid"].slot, shared["products"].spec.size
    images = {
        name: _levels(call, Array(i, call.levels[0].images[i]), pyramid, i * call.coarser.size)
        for i, name in enumerate("xy")
    }
    gradients = {
        f"grad_{'xy'[i]}": _levels(
            call, Array(result + 2 + 2 * k, outputs[2 + 2 * k]), result + 3 + 2 * k
        )
        for k, i in enumerate(wrt)
    }
    launches, starts, counts = [], [0], []
    for k, level in enumerate(call.levels):
        arrays = shared | {name: each[k] for name, each in (images | gradients).items()}
        arrays |= {f"pooled_{name}": each[k + 1] for name, each in images.items() if each[k + 1 :]}
        arrays["partials"] = shared["partials"]._replace(start=starts[-1])
        scored = score(level, arrays, limits)
        launches += scored.launches
        counts.append(scored.partials)
        starts.append(starts[-1] + planes * scored.partials)

    parameters = struct(
        **of_type("int64", starts=tuple(starts[:-1]), counts=tuple(counts)),
        **of_type("float64", weights=call.weights),
    )
    kernel = Kernel.of("ms_ssim", Real=call.result.dtype, LEVELS=len(counts))
    products, each = shared["products"].slot, call.planes_per_result
    slots = shared["partials"].slot, products, result + 1 if wrt else None
    return [
        *launches,
        Launch(kernel, planes, WARP, 0, parameters, slots),
        reduction.finish_sum(call.result, each, 1 / each, products, result),
    ]


def backward(call: MsSsimCall, wrt: Wrt, specs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """Return the launches on the inputs and `specs`, which are (upstream, *saved, *gradients)."""
    if call.result.size == 0:
        return []
    for spec in (specs[1], *specs[3 : -len(wrt) : 2]):
        reduction.check_saved(spec, dense(spec.shape, spec.dtype))
    arrays = [Array(*each) for each in enumerate(specs, call.inputs)]
    finest, gradients = arrays[2 : -len(wrt) : 2], arrays[-len(wrt) :]
    return [
        _gather(call, i, arrays[0], _levels(call, saved, saved.slot + 1), out)
        for i, saved, out in zip(wrt, finest, gradients, strict=True)
    ]


def _levels(call: MsSsimCall, first: Array, slot: int, start: int = 0) -> list[Array]:
    """Return an array for each level. Those after the first lie one after another in `slot`."""
    arrays, batch_strides = [first], call.coarser.strides[:-1]
    starts = accumulate(call.coarser_sizes, initial=start)
    for level, at in zip(call.levels[1:], starts, strict=False):
        spec = level.images[0]
        steps = batch_strides + spec.strides[len(batch_strides) :]
        arrays.append(Array(slot, spec._replace(strides=steps), at))
    return arrays


def _gather(
    call: MsSsimCall, image: int, upstream: Array, saved: list[Array], out: Array
) -> Launch:
    first, real = call.levels[0], call.result.dtype
    levels, pads = {}, {"slice": 0, "row": 0, "column": 0}
    halved = [radius > 0 for radius in first.radii]
    for k, (level, array) in enumerate(zip(call.levels, saved, strict=True)):
        scores = level.count * call.planes_per_result * 2 ** (k * sum(halved))
        levels[f"levels[{k}]"] = struct(
            **of_type("int64", strides=strides(first, array)),
            **of_type("int32", **pads),
            **of_type(real, factor=SLOPE_UNIT * first.scales[image] / scores),
        )
        for name, is_halved, side in zip(pads, halved, level.sizes[2:], strict=True):
            if is_halved:
                pads[name] += side % 2 << k
    images, channels, depth, height, width = first.sizes
    channel_step, row_step, column_step = first.layout.strides(out.spec, "CHW")
    lanes = channels if 0 < channel_step < column_step else 1
    pieces = ceil_div(width * lanes, _BACKWARD_THREADS)
    parameters = struct(
        given=numbers_struct(first),
        **levels,
        **of_type(
            "int64",
            out=strides(first, out),
            upstream_stride=upstream.spec.merged_stride(len(upstream.spec.shape)),
            channels=channels,
            lanes=lanes,
        ),
        **of_type(
            "int32",
            images_per_result=images // call.result.size,
            depth=depth,
            height=height,
            width=width,
            pieces=pieces,
        ),
    )
    steps = [row_step, *first.layout.strides(saved[0].spec, "H")]
    kernel = Kernel.of(
        "ms_ssim_backward",
        Pixel=out.spec.dtype,
        Real=real,
        RowStride=stride_type(steps),
        LEVELS=len(levels),
        ROWS=_BACKWARD_ROWS,
        LUMA=first.luma,
        **{f"HALVES_{axis}": flag for axis, flag in zip("ZYX", halved, strict=True)},
        **numbers_settings(first),
    )
    blocks = images * channels // lanes * depth * ceil_div(height, _BACKWARD_ROWS) * pieces
    numbers = 2 if first.numbers else None
    slots = upstream.slot, upstream.slot + 1, saved[0].slot, saved[0].slot + 1, out.slot, numbers
    return Launch(kernel, blocks, _BACKWARD_THREADS, 0, parameters, slots)
