"""The launch plans of MS-SSIM: SSIM's kernels for each level, and two small ones of its own."""

from collections.abc import Sequence
from itertools import accumulate

from cupyops.ops import reduction
from cupyops.ops.ms_ssim.problem import Problem
from cupyops.ops.ssim import tiling
from cupyops.ops.ssim.launches import SLOPE_UNIT, Array, score, strides, volume_scratch
from cupyops.ops.ssim.numbers import numbers_settings, numbers_struct
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div, stride_type
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.structs import of_type, struct

_BACKWARD_THREADS = 128
_BACKWARD_ROWS = 8


def scratch(problem: Problem, wrt: Wrt) -> dict[str, Spec]:
    return {
        "partials": dense((sum(map(tiling.most_partials, problem.levels)),), "float64"),
        "products": dense(problem.levels[0].sizes[:2], "float64"),
        "pyramid": dense((2, problem.coarser.size), problem.result.dtype),
    } | volume_scratch(problem.levels[0], len(wrt))


def forward(problem: Problem, wrt: Wrt, outputs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on (*inputs, result, *saved, *scratch)."""
    if problem.result.size == 0:
        return []
    result = problem.inputs  # its index, after which come the slopes and the gradients
    named = enumerate(scratch(problem, wrt).items(), result + len(outputs))
    shared = {name: Array(slot, spec) for slot, (name, spec) in named}
    if numbers := problem.levels[0].numbers:
        shared["numbers"] = Array(2, numbers)
    pyramid, planes = shared["pyramid"].slot, shared["products"].spec.size
    images = {
        name: _levels(
            problem, Array(i, problem.levels[0].images[i]), pyramid, i * problem.coarser.size
        )
        for i, name in enumerate("xy")
    }
    gradients = {
        f"grad_{'xy'[i]}": _levels(
            problem, Array(result + 2 + 2 * k, outputs[2 + 2 * k]), result + 3 + 2 * k
        )
        for k, i in enumerate(wrt)
    }
    launches, starts, counts = [], [0], []
    for k, level in enumerate(problem.levels):
        arrays = shared | {name: each[k] for name, each in (images | gradients).items()}
        arrays |= {f"pooled_{name}": each[k + 1] for name, each in images.items() if each[k + 1 :]}
        arrays["partials"] = shared["partials"]._replace(start=starts[-1])
        scored = score(level, arrays, limits)
        launches += scored.launches
        counts.append(scored.partials)
        starts.append(starts[-1] + planes * scored.partials)

    parameters = struct(
        **of_type("int64", starts=tuple(starts[:-1]), counts=tuple(counts)),
        **of_type("float64", weights=problem.weights),
    )
    kernel = Kernel.of("ms_ssim", Real=problem.result.dtype, LEVELS=len(counts))
    products, each = shared["products"].slot, problem.planes_per_result
    slots = shared["partials"].slot, products, result + 1 if wrt else None
    return [
        *launches,
        Launch(kernel, planes, WARP, 0, parameters, slots),
        reduction.finish_sum(problem.result, each, 1 / each, partials=products, out=result),
    ]


def backward(problem: Problem, wrt: Wrt, specs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on the inputs and `specs`, which are (upstream, *saved, *gradients)."""
    if problem.result.size == 0:
        return []
    for spec in (specs[1], *specs[3 : -len(wrt) : 2]):
        reduction.check_saved(spec, dense(spec.shape, spec.dtype))
    arrays = [Array(*each) for each in enumerate(specs, problem.inputs)]
    finest, gradients = arrays[2 : -len(wrt) : 2], arrays[-len(wrt) :]
    return [
        _gather(problem, i, arrays[0], _levels(problem, saved, saved.slot + 1), out)
        for i, saved, out in zip(wrt, finest, gradients, strict=True)
    ]


def _levels(problem: Problem, first: Array, slot: int, start: int = 0) -> list[Array]:
    """An array for each level. Those after the first lie one after another in `slot`."""
    arrays, batch_strides = [first], problem.coarser.strides[:-1]
    starts = accumulate(problem.coarser_sizes, initial=start)
    for level, at in zip(problem.levels[1:], starts, strict=False):
        spec = level.images[0]
        steps = batch_strides + spec.strides[len(batch_strides) :]
        arrays.append(Array(slot, spec._replace(strides=steps), at))
    return arrays


def _gather(
    problem: Problem, image: int, upstream: Array, saved: list[Array], out: Array
) -> Launch:
    first, real = problem.levels[0], problem.result.dtype
    levels, pads = {}, {"slice": 0, "row": 0, "column": 0}
    for k, (level, array) in enumerate(zip(problem.levels, saved, strict=True)):
        scores = level.count * problem.planes_per_result * 2 ** (k * first.axes)
        levels[f"levels[{k}]"] = struct(
            **of_type("int64", strides=strides(first, array)),
            **of_type("int32", **pads),
            **of_type(real, factor=SLOPE_UNIT * first.scales[image] / scores),
        )
        for name, letter, side in zip(pads, "DHW", level.sizes[2:], strict=True):
            if letter in first.layout.letters:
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
            images_per_result=images // problem.result.size,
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
        **numbers_settings(first),
    )
    blocks = images * channels // lanes * depth * ceil_div(height, _BACKWARD_ROWS) * pieces
    numbers = 2 if first.numbers else None
    slots = upstream.slot, upstream.slot + 1, saved[0].slot, saved[0].slot + 1, out.slot, numbers
    return Launch(kernel, blocks, _BACKWARD_THREADS, 0, parameters, slots)
