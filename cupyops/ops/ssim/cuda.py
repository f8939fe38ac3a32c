"""The launch plans of SSIM, and of its loss with an L1 term."""

from collections.abc import Sequence
from math import prod

from cupyops.ops import reduction
from cupyops.ops.ssim import tiling
from cupyops.ops.ssim.call import SsimCall
from cupyops.ops.ssim.launches import SLOPE_UNIT, Array, score, volume_scratch
from cupyops.ops.ssim.numbers import numbers_settings, numbers_struct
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


def forward_scratch(call: SsimCall, wrt: Wrt) -> dict[str, Spec]:
    if call.reduction == "none":
        return volume_scratch(call, 0)
    partials = call.results * tiling.most_partials(call, len(wrt))
    specs = {"partials": dense((partials,), "float64")}
    if call.has_norms:
        specs["mask_partials"] = dense((2 * most(call.result.size, _MOST_MASK_BLOCKS),), "float64")
    return specs | volume_scratch(call, len(wrt))


def backward_scratch(call: SsimCall, wrt: Wrt) -> dict[str, Spec]:
    return volume_scratch(call, len(wrt)) if call.reduction == "none" else {}


def forward(call: SsimCall, wrt: Wrt, outputs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """Return the launches on (*inputs, *results, *saved, *scratch). Any norms are saved last."""
    if call.result.size == 0:
        return []
    scratch = forward_scratch(call, wrt)
    if call.reduction == "none":
        return score(call, _named(call, ["map"], outputs, scratch), limits).launches
    results = ["result", "l1", "ssim"][: call.results]
    names = [*results, *_gradients(wrt), *_any_norms(call)]
    arrays = _named(call, names, outputs, scratch)
    launches, count = score(call, arrays, limits)
    partials, outs = arrays["partials"].slot, [arrays[name].slot for name in results]
    finish = reduction.finish_sum(call.result, count, 1, partials, *outs)
    norms = _norms(call, arrays) if call.has_norms else []
    return [*norms, *launches, finish]


def backward(call: SsimCall, wrt: Wrt, specs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """Return the launches on (*inputs, *specs, *scratch): `specs` is (upstream, *saved, *grads)."""
    if call.result.size == 0:
        return []
    if call.reduction == "none":
        arrays = _named(call, ["map", *_gradients(wrt)], specs, backward_scratch(call, wrt))
        return score(call, arrays, limits).launches
    saved = [f"saved_{i}" for i in wrt]
    names = ["upstream", *saved, *_any_norms(call), *_gradients(wrt)]
    arrays = _named(call, names, specs, {})
    return [_scale(call, arrays, i) for i in wrt]


def _scale(call: SsimCall, arrays: dict[str, Array], image: int) -> Launch:
    """Plan kernels_cu/ssim/scale.cu, which turns an image's saved gradient into the wanted one."""
    names = "upstream", "norms", f"saved_{image}", *_gradients((image,)), "numbers"
    saved, upstream = arrays[names[2]].spec, arrays["upstream"].spec
    norms = arrays["norms"].spec if call.has_norms else None
    reduction.check_saved(saved, saved.like())
    axes = len(upstream.shape)
    step = upstream.merged_stride(axes)
    per_image = upstream.size > 1 and (step != 0 or norms is not None or call.reads_range)
    parameters = struct(
        given=numbers_struct(call),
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
            call.real,
            factor=SLOPE_UNIT / (1 if norms else call.pixels) * call.scales[image],
        ),
    )
    blocks = ceil_div(saved.size * item_size(saved.dtype), _SCALE_THREADS * _PACKET_BYTES)
    settings = {"PER_IMAGE": per_image, "NORMS": bool(norms), **numbers_settings(call)}
    kernel = Kernel.of("scale", Pixel=saved.dtype, Real=call.real, **settings)
    slots = tuple(arrays[name].slot if name in arrays else None for name in names)
    return Launch(kernel, blocks, _SCALE_THREADS, 0, parameters, slots)


def _gradients(wrt: Wrt) -> list[str]:
    return [f"grad_{'xy'[i]}" for i in wrt]


def _any_norms(call: SsimCall) -> list[str]:
    return ["norms"] if call.has_norms else []


def _named(
    call: SsimCall, names: Sequence[str], specs: Sequence[Spec], scratch: dict[str, Spec]
) -> dict[str, Array]:
    """Return a pass's arrays: the inputs, then `specs` under `names`, then the scratch."""
    inputs = {
        "x": call.images[0],
        "y": call.images[1],
        "mask": call.mask and call.mask.spec,
        "numbers": call.numbers,
    }
    given = {name: spec for name, spec in inputs.items() if spec}
    named = given | dict(zip(names, specs, strict=True)) | scratch
    return {name: Array(slot, spec) for slot, (name, spec) in enumerate(named.items())}


def _norms(call: SsimCall, arrays: dict[str, Array]) -> list[Launch]:
    """Return the launches that give 1 over each result's two sums of the mask."""
    assert call.mask
    results = call.result.size
    sizes = (call.sizes[0] // results, *call.sizes[1:])
    steps = call.layout.strides(call.mask.spec, "NCDHW")
    margins = (0, 0, *call.margins)
    shared = [axis for axis, step in enumerate(steps) if step == 0]
    lengths = tuple(1 if axis in shared else n for axis, n in enumerate(sizes))
    scored_repeats = prod(sizes[axis] - 2 * margins[axis] for axis in shared)
    repeats = prod(sizes[axis] for axis in shared) if call.has_l1 else scored_repeats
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
        **of_type("int64", crops_both=not call.has_l1),
    )
    kernel = Kernel.of("mask_sums", Mask=call.mask.spec.dtype)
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
        reduction.finish_sum(norms.spec, blocks, 1, partials, norms.slot, inverts=True),
    ]
