"""PSNR's launch plans; see kernels_cu/psnr/squared_error.cu."""

from collections.abc import Mapping, Sequence
from math import prod

from cupyops.ops import reduction
from cupyops.ops.psnr.call import PsnrCall
from cupyops.ops.ssim.numbers import numbers_settings, numbers_struct
from cupyops.ops.walk import most_partials, walk_of
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.structs import of_type, struct

_POINTERS = "x y mask numbers partials map upstream slopes grad_x grad_y"


def scratch(call: PsnrCall) -> tuple[Spec, ...]:
    """Return the partial sums of the squares and of the mask, and each image's decibels."""
    if call.squares:
        return ()
    return dense((2, most_partials(prod(call.batch))), "float64"), dense(call.batch, "float64")


def forward(call: PsnrCall, wrt: Wrt, limits: Limits) -> list[Launch]:
    """Return the launches on (*inputs, result, *saved, *scratch)."""
    if call.result.size == 0:
        return []
    if call.squares:
        return [_squared_error(call, "MAP", _slots(call, "map"), [call.result] * 2)[0]]
    slots = _slots(call, "result", *(["slopes"] if wrt else []), "partials", "decibels")
    sums, count = _squared_error(call, "SUMS", slots, call.images)
    each = call.images_per_result
    parameters = struct(
        **of_type("int64", count=count), **of_type("float64", pixels=call.pixels, share=1 / each)
    )
    kernel = Kernel.of("psnr", Real=call.real, MASK=call.mask is not None)
    arrays = slots["partials"], slots["decibels"], slots.get("slopes")
    threads = reduction.threads_to_sum(count)
    return [
        sums,
        Launch(kernel, prod(call.batch), threads, 16 * WARP, parameters, arrays),
        reduction.finish_sum(call.result, each, 1 / each, slots["decibels"], slots["result"]),
    ]


def backward(call: PsnrCall, wrt: Wrt, specs: Sequence[Spec], limits: Limits) -> list[Launch]:
    """Return the launches on the inputs and `specs`, which are (upstream, slopes, *gradients)."""
    if call.result.size == 0:
        return []
    upstream, slopes, *gradients = specs
    reduction.check_saved(slopes, call.slopes)
    slots = _slots(call, "upstream", "slopes", *[f"grad_{'xy'[i]}" for i in wrt])
    stride = upstream.merged_stride(len(upstream.shape))
    return [_squared_error(call, "GRADIENTS", slots, (gradients[0], gradients[-1]), stride)[0]]


def _slots(call: PsnrCall, *others: str) -> dict[str, int]:
    optional = {"mask": call.mask, "numbers": call.numbers}
    names = ["x", "y", *[name for name, each in optional.items() if each], *others]
    return {name: slot for slot, name in enumerate(names)}


def _squared_error(
    call: PsnrCall,
    mode: str,
    slots: Mapping[str, int],
    outputs: Sequence[Spec],
    upstream_stride: int = 0,
) -> tuple[Launch, int]:
    """Return the launch, and its teams for each image. `outputs` give the strides of two arrays."""
    x, y = call.images
    mask = call.mask.spec if call.mask else x
    specs = [spec._replace(shape=call.shape) for spec in (x, y, mask, *outputs)]
    walk = walk_of(specs, call.layout.batch_axes)
    teams = walk.summing_teams if mode == "SUMS" else walk.pieces
    kernel = Kernel.of(
        "squared_error",
        X=x.dtype,
        Y=y.dtype,
        Mask=mask.dtype,
        Real=call.real,
        MODE=mode,
        MASK=call.mask is not None,
        LUMA=call.luma,
        **numbers_settings(call),
    )
    launch = walk.launch(
        kernel,
        teams,
        tuple(map(slots.get, _POINTERS.split())),
        given=numbers_struct(call),
        **of_type(
            "int64",
            channels=tuple(call.layout.strides(spec, "C")[0] for spec in specs),
            images_per_result=call.images_per_result,
            upstream_stride=upstream_stride,
        ),
        **of_type(call.real, factors=call.factors, scale=call.scale, tie=call.tie),
    )
    return launch, teams
