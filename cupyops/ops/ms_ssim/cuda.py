"""The launch plans of MS-SSIM: SSIM's kernels for each level, and two small ones of its own."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from cupyops.ops import reduction
from cupyops.ops.ms_ssim.problem import Problem
from cupyops.ops.ssim import tiling
from cupyops.ops.ssim.launches import SLOPE_UNIT, Array, score, strides, volume_scratch
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div, stride_type, struct
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense

_BACKWARD_THREADS = 128
_BACKWARD_ROWS = 8


def scratch(problem: Problem, wrt: Wrt) -> dict[str, Spec]:
    return {
        "partials": dense((sum(map(tiling.most_partials, problem.levels)),), "float64"),
        "products": dense(problem.slopes.shape[1:], "float64"),
        "pyramid": dense((2, problem.coarser_size), problem.result.dtype),
    } | volume_scratch(problem.levels[0], len(wrt))


def forward(problem: Problem, wrt: Wrt, outputs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on (x, y, result, *saved, *scratch)."""
    if problem.result.size == 0:
        return []
    named = enumerate(scratch(problem, wrt).items(), 2 + len(outputs))
    shared = {name: Array(slot, spec) for slot, (name, spec) in named}
    pyramid, planes = shared["pyramid"].slot, shared["products"].spec.size
    images = {
        name: _levels(
            problem, Array(i, problem.levels[0].images[i]), pyramid, i * problem.coarser_size
        )
        for i, name in enumerate("xy")
    }
    gradients = {
        f"grad_{'xy'[i]}": _levels(problem, Array(4 + 2 * k, outputs[2 + 2 * k]), 5 + 2 * k)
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

    sizes = np.array((planes, *starts[:-1], *counts), "i8")
    parameters = struct(sizes=sizes, weights=np.array(problem.weights, "f8"))
    kernel = Kernel.of("ms_ssim", Real=problem.result.dtype, LEVELS=len(counts))
    products, each = shared["products"].slot, problem.planes_per_result
    slots = shared["partials"].slot, products, 3 if wrt else None
    return [
        *launches,
        Launch(kernel, planes, WARP, 0, parameters, slots),
        reduction.finish_sum(problem.result, each, 1 / each, partials=products, out=2),
    ]


def backward(problem: Problem, wrt: Wrt, specs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on `specs`, which are (x, y, upstream, *saved, *gradients)."""
    if problem.result.size == 0:
        return []
    for spec in (specs[3], *specs[5 : -len(wrt) : 2]):
        reduction.check_saved(spec, dense(spec.shape, spec.dtype))
    arrays = [Array(*each) for each in enumerate(specs)]
    return [
        _gather(problem, i, specs[2], _levels(problem, arrays[4 + 2 * k], 5 + 2 * k), out)
        for k, (i, out) in enumerate(zip(wrt, arrays[-len(wrt) :], strict=True))
    ]


def _levels(problem: Problem, first: Array, slot: int, start: int = 0) -> list[Array]:
    """An array for each level. Those after the first lie one after another in `slot`."""
    specs = [level.images[0] for level in problem.levels[1:]]
    starts = accumulate((spec.size for spec in specs), initial=start)
    return [first, *[Array(slot, spec, at) for spec, at in zip(specs, starts, strict=False)]]


def _gather(problem: Problem, image: int, upstream: Spec, saved: list[Array], out: Array) -> Launch:
    first, real = problem.levels[0], problem.result.dtype
    levels, pads = [], np.zeros(3, "i4")
    for k, (level, array) in enumerate(zip(problem.levels, saved, strict=True)):
        scores = level.count * problem.planes_per_result * 2 ** (k * first.axes)
        factor = np.array(SLOPE_UNIT * first.scales[image] / scores, real)
        levels.append(struct(strides=strides(first, array), pads=pads, factor=factor))
        odd = np.array(first.layout.pick(level.images[0].shape, "DHW", 0), "i4") % 2
        pads = pads + (odd << k)
    images, channels, depth, height, width = first.sizes
    channel_step, row_step, column_step = first.layout.pick(out.spec.strides, "CHW", 0)
    lanes = channels if 0 < channel_step < column_step else 1
    pieces = ceil_div(width * lanes, _BACKWARD_THREADS)
    parameters = struct(
        levels=np.array(levels),
        out=strides(first, out),
        counts=np.array((images * channels, (*upstream.strides, 0)[0], channels, lanes), "i8"),
        sizes=np.array((depth, height, width, pieces), "i4"),
    )
    steps = [row_step, *first.layout.pick(saved[0].spec.strides, "H", 0)]
    kernel = Kernel.of(
        "ms_ssim_backward",
        Pixel=out.spec.dtype,
        Real=real,
        RowStride=stride_type(steps),
        LEVELS=len(levels),
        ROWS=_BACKWARD_ROWS,
    )
    blocks = images * channels // lanes * depth * ceil_div(height, _BACKWARD_ROWS) * pieces
    slots = 2, 3, saved[0].slot, saved[0].slot + 1, out.slot
    return Launch(kernel, blocks, _BACKWARD_THREADS, 0, parameters, slots)
