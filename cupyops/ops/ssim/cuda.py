"""The launch plans of SSIM, and of its loss with an L1 term."""

from collections.abc import Sequence
from math import prod

import numpy as np

from cupyops.ops import reduction
from cupyops.ops.ssim import tiling
from cupyops.ops.ssim.launches import SLOPE_UNIT, Array, score, volume_scratch
from cupyops.ops.ssim.problem import Problem
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div, struct
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense

_MASK_THREADS = 256
_MASK_PIECE = 1024  # of a row, for a warp
_MOST_MASK_BLOCKS = 1024  # unless there are more results than this


def forward_scratch(problem: Problem, wrt: Wrt) -> dict[str, Spec]:
    if problem.reduction == "none":
        return volume_scratch(problem, 0)
    specs = {"partials": dense((tiling.most_partials(problem),), "float64")}
    if problem.mask:
        specs["mask_partials"] = dense(
            (2 * max(problem.result.size, _MOST_MASK_BLOCKS),), "float64"
        )
    return specs | volume_scratch(problem, len(wrt))


def backward_scratch(problem: Problem, wrt: Wrt) -> dict[str, Spec]:
    return volume_scratch(problem, len(wrt)) if problem.reduction == "none" else {}


def forward(problem: Problem, wrt: Wrt, outputs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on (*inputs, result, *saved, *scratch). A mask's norms are saved last."""
    if problem.result.size == 0:
        return []
    scratch = forward_scratch(problem, wrt)
    if problem.reduction == "none":
        return score(problem, _named(problem, ["map"], outputs, scratch), limits).launches
    names = ["result", *_gradients(wrt), *["norms"] * bool(problem.mask)]
    arrays = _named(problem, names, outputs, scratch)
    launches, count = score(problem, arrays, limits)
    partials, out = arrays["partials"].slot, arrays["result"].slot
    finish = reduction.finish_sum(problem.result, count, 1, partials=partials, out=out)
    norms = _norms(problem, arrays) if problem.mask else []
    return [*norms, *launches, finish]


def backward(problem: Problem, wrt: Wrt, specs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on (*inputs, upstream, *saved, *gradients, *scratch). `specs` is the middle."""
    if problem.result.size == 0:
        return []
    if problem.reduction == "none":
        arrays = _named(problem, ["map", *_gradients(wrt)], specs, backward_scratch(problem, wrt))
        return score(problem, arrays, limits).launches
    saved = [f"saved_{i}" for i in wrt]
    names = ["upstream", *saved, *["norms"] * bool(problem.mask), *_gradients(wrt)]
    arrays = _named(problem, names, specs, {})
    upstream, norms = arrays["upstream"], arrays.get("norms")
    factor = SLOPE_UNIT / (1 if norms else problem.pixels)
    return [
        reduction.scale(
            arrays[source].spec,
            upstream.spec,
            norms and norms.spec,
            factor * problem.scales[i],
            (upstream.slot, norms and norms.slot, arrays[source].slot, arrays[target].slot),
        )
        for i, source, target in zip(wrt, saved, _gradients(wrt), strict=True)
    ]


def _gradients(wrt: Wrt) -> list[str]:
    return [f"grad_{'xy'[i]}" for i in wrt]


def _named(
    problem: Problem, names: Sequence[str], specs: Sequence[Spec], scratch: dict[str, Spec]
) -> dict[str, Array]:
    """A pass's arrays: the inputs, then `specs` under `names`, then the scratch."""
    inputs = dict(zip("xy", problem.images, strict=True)) | (
        {"mask": problem.mask} if problem.mask else {}
    )
    named = inputs | dict(zip(names, specs, strict=True)) | scratch
    return {name: Array(slot, spec) for slot, (name, spec) in enumerate(named.items())}


def _norms(problem: Problem, arrays: dict[str, Array]) -> list[Launch]:
    """The launches that give 1 over each result's two sums of the mask."""
    assert problem.mask
    results = problem.result.size
    sizes = np.array((problem.sizes[0] // results, *problem.sizes[1:]))
    steps = np.array(problem.layout.pick(problem.mask.strides, "NCDHW", 0))
    margins = np.array([problem.margin * (axis in problem.layout.letters) for axis in "DHW"])
    margins, own = np.array((0, 0, *margins)), steps != 0
    lengths = np.where(own, sizes, 1)
    scored_repeats = prod((sizes - 2 * margins)[~own].tolist())
    pieces = prod(lengths[:-1].tolist()) * ceil_div(int(lengths[-1]), _MASK_PIECE)
    blocks = max(min(ceil_div(pieces, _MASK_THREADS // WARP), _MOST_MASK_BLOCKS // results), 1)
    parameters = struct(
        axes=np.array((lengths, steps, margins * own), "i8"),
        results=np.array((steps[0] * (results > 1), blocks), "i8"),
        repeats=np.array(
            (scored_repeats, prod(sizes[~own].tolist()) if problem.has_l1 else scored_repeats), "f8"
        ),
        crops_both=np.int64(not problem.has_l1),
    )
    kernel = Kernel.of("mask_sums", Mask=problem.mask.dtype)
    partials, norms = arrays["mask_partials"].slot, arrays["norms"]
    return [
        Launch(
            kernel,
            results * blocks,
            _MASK_THREADS,
            16 * WARP,
            parameters,
            (arrays["mask"].slot, partials),
        ),
        reduction.finish_sum(
            norms.spec, blocks, 1, partials=partials, out=norms.slot, inverts=True
        ),
    ]
