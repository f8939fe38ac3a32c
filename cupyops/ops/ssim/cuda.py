"""The launch plans of SSIM, and of its loss with an L1 term."""

from collections.abc import Sequence
from math import prod

from cupyops.ops import reduction
from cupyops.ops.ssim import tiling
from cupyops.ops.ssim.launches import SLOPE_UNIT, Array, score, volume_scratch
from cupyops.ops.ssim.numbers import numbers_settings, numbers_struct
from cupyops.ops.ssim.problem import Problem
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense, item_size
from cupyops.runtime.structs import of_type, struct
from cupyops.runtime.symbols import least, most

_SCALE_THREADS = 256
_PACKET_BYTES = 16
_MASK_THREADS = 256
_MASK_PIECE = 1024  # of a row, for a warp
_MOST_MASK_BLOCKS = 1024  # unless there are more results than this


def forward_scratch(problem: Problem, wrt: Wrt) -> dict[str, Spec]:
    if problem.reduction == "none":
        return volume_scratch(problem, 0)
    specs = {"partials": dense((tiling.most_partials(problem),), "float64")}
    if problem.mask:
        specs["mask_partials"] = dense(
            (2 * most(problem.result.size, _MOST_MASK_BLOCKS),), "float64"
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
    names = ["result", *_gradients(wrt), *_norms_if_masked(problem)]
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
    names = ["upstream", *saved, *_norms_if_masked(problem), *_gradients(wrt)]
    arrays = _named(problem, names, specs, {})
    return [_scale(problem, arrays, i) for i in wrt]


def _scale(problem: Problem, arrays: dict[str, Array], image: int) -> Launch:
    """Plan kernels_cu/ssim/scale.cu, which turns an image's saved gradient into the wanted one."""
    names = "upstream", "norms", f"saved_{image}", *_gradients((image,)), "numbers"
    saved, upstream = arrays[names[2]].spec, arrays["upstream"].spec
    norms = arrays["norms"].spec if problem.mask else None
    reduction.check_saved(saved, saved.like())
    axes = len(upstream.shape)
    step = upstream.merged_stride(axes)
    per_image = upstream.size > 1 and (step != 0 or norms is not None or problem.reads_range)
    parameters = struct(
        given=numbers_struct(problem),
        **of_type(
            "int64",
            size=saved.size,
            images=upstream.size,
            image_stride=saved.merged_stride(axes),
            upstream_stride=step,
            norms_stride=norms.merged_stride(axes) if norms else 0,
            norm=norms.strides[-1] if norms else 0,
        ),
        **of_type(
            problem.real,
            factor=SLOPE_UNIT / (1 if norms else problem.pixels) * problem.scales[image],
        ),
    )
    blocks = ceil_div(saved.size * item_size(saved.dtype), _SCALE_THREADS * _PACKET_BYTES)
    settings = {"PER_IMAGE": per_image, "NORMS": bool(norms), **numbers_settings(problem)}
    kernel = Kernel.of("scale", Pixel=saved.dtype, Real=problem.real, **settings)
    slots = tuple(arrays[name].slot if name in arrays else None for name in names)
    return Launch(kernel, blocks, _SCALE_THREADS, 0, parameters, slots)


def _gradients(wrt: Wrt) -> list[str]:
    return [f"grad_{'xy'[i]}" for i in wrt]


def _norms_if_masked(problem: Problem) -> list[str]:
    return ["norms"] if problem.mask else []


def _named(
    problem: Problem, names: Sequence[str], specs: Sequence[Spec], scratch: dict[str, Spec]
) -> dict[str, Array]:
    """A pass's arrays: the inputs, then `specs` under `names`, then the scratch."""
    inputs = {
        "x": problem.images[0],
        "y": problem.images[1],
        "mask": problem.mask,
        "numbers": problem.numbers,
    }
    given = {name: spec for name, spec in inputs.items() if spec}
    named = given | dict(zip(names, specs, strict=True)) | scratch
    return {name: Array(slot, spec) for slot, (name, spec) in enumerate(named.items())}


def _norms(problem: Problem, arrays: dict[str, Array]) -> list[Launch]:
    """The launches that give 1 over each result's two sums of the mask."""
    assert problem.mask
    results = problem.result.size
    sizes = (problem.sizes[0] // results, *problem.sizes[1:])
    steps = problem.layout.strides(problem.mask, "NCDHW")
    margins = (0, 0, *[problem.margin if axis in problem.layout.letters else 0 for axis in "DHW"])
    shared = [axis for axis, step in enumerate(steps) if step == 0]
    lengths = tuple(1 if axis in shared else n for axis, n in enumerate(sizes))
    scored_repeats = prod(sizes[axis] - 2 * margins[axis] for axis in shared)
    repeats = prod(sizes[axis] for axis in shared) if problem.has_l1 else scored_repeats
    pieces = prod(lengths[:-1]) * ceil_div(lengths[-1], _MASK_PIECE)
    blocks = most(least(ceil_div(pieces, _MASK_THREADS // WARP), _MOST_MASK_BLOCKS // results), 1)
    parameters = struct(
        **of_type(
            "int64",
            lengths=lengths,
            strides=steps,
            margins=tuple(0 if axis in shared else n for axis, n in enumerate(margins)),
            result_stride=steps[0] * sizes[0],
            blocks_per_result=blocks,
        ),
        **of_type("float64", repeats=(scored_repeats, repeats)),
        **of_type("int64", crops_both=not problem.has_l1),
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
