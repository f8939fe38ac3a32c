"""The bilateral filter's launch plans."""

from collections.abc import Sequence
from math import prod
from typing import Any

from cupyops.ops.bilateral.call import BilateralCall, Wanted
from cupyops.ops.bilateral.tiling import Block, choose_block, choose_stage, resident_blocks
from cupyops.ops.reduction import finish_sum
from cupyops.runtime.kernel import Kernel, Launch, Limits, ceil_div
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.steps import Download, Step
from cupyops.runtime.structs import Struct, of_type, struct
from cupyops.runtime.symbols import where

# An array of a pass: its index there, and its spec.
_Array = tuple[int, Spec]


def forward(call: BilateralCall, arrays: Sequence[Spec], limits: Limits) -> list[Launch]:
    """Return the launches on `arrays`, which are (*inputs, result, *saved)."""
    if call.x.size == 0:
        return []
    count = call.inputs
    y, norm, exact = [*list(enumerate(arrays))[count:], None, None][:3]
    block = choose_block(call, None)
    pointers = [array and array[0] for array in (y, exact, norm)]
    return [_launch("bilateral", call, block, limits, {"y": y, "norm": norm}, pointers, {})]


def scratch(call: BilateralCall, wrt: Wrt) -> tuple[Spec, ...]:
    """Return the backward pass's partial sums for each sigma that is wanted, and then room on the
    GPU for each gradient that goes to the host."""
    sigmas = _wanted_sigmas(call, wrt)
    blocks = _blocks(call, _backward_blocks(call, wrt)[0][1]) if call.x.size and sigmas else 0
    counts = [len(call.radii) if i == call.inputs - 2 else 1 for i in sigmas]
    return (
        *[dense((count * blocks,), "float64") for count in counts],
        *[dense(sigma.shape, sigma.dtype) for sigma in sigmas.values() if sigma.host],
    )


def backward(call: BilateralCall, wrt: Wrt, arrays: Sequence[Spec], limits: Limits) -> list[Step]:
    """Return the steps on `arrays`, which are (*inputs, upstream, result, *saved, *gradients),
    and then on the scratch."""
    upstream, result, norm, *exact = list(enumerate(arrays))[call.inputs : -len(wrt)]
    gradients = dict(zip(wrt, list(enumerate(arrays))[-len(wrt) :], strict=True))
    sigmas, spare = _wanted_sigmas(call, wrt), enumerate(scratch(call, wrt), len(arrays))
    partials = {i: next(spare) for i in sigmas}
    for_host = {i: next(spare) for i, sigma in sigmas.items() if sigma.host}
    sums = []
    for i, (at, spec) in partials.items():
        out, gradient = (gradients | for_host)[i]
        sums.append(finish_sum(gradient, spec.size // gradient.size, 1, at, out))

    images = {
        "upstream": upstream,
        "y": (exact or [result])[0],
        "norm": norm,
        "grad_x": gradients.get(0),
        "grad_guide": None if call.self_guided else gradients.get(1),
    }
    rest = (*images.values(), partials.get(call.inputs - 2), partials.get(call.inputs - 1))
    pointers = [array and array[0] for array in rest]
    walks = [
        _backward_launch(call, wanted, block, limits, images, pointers)
        for wanted, block in (_backward_blocks(call, wrt) if call.x.size else ())
    ]
    if not for_host:
        return [*walks, *sums]
    copies = tuple((at, gradients[i][0], spec) for i, (at, spec) in for_host.items())
    every = tuple(range(len(arrays) + len(partials) + len(for_host)))
    return [*walks[:1], *sums, Download(copies, tuple(walks[1:]), every)]


def _wanted_sigmas(call: BilateralCall, wrt: Wrt) -> dict[int, Spec]:
    sigmas = dict(enumerate((call.sigma_spatial, call.sigma_range), call.inputs - 2))
    return {i: sigmas[i] for i in wrt if i in sigmas}


def _backward_blocks(call: BilateralCall, wrt: Wrt) -> list[tuple[Wanted, Block]]:
    """Return the gradients and the block of each launch that walks the window.

    The sigmas' gradients need only the planes ahead. So if the host waits for those, the planes
    behind come second, and keep the GPU busy while the host gets to its next call.
    """
    wanted = call.wanted(wrt)
    ahead = wanted, choose_block(call, wanted, "ahead")
    if not (wanted.x or wanted.guide):
        return [ahead]
    is_awaited = any(sigma.host for sigma in _wanted_sigmas(call, wrt).values())
    adds_exactly = call.x.dtype == call.real and (call.guide.dtype == call.real or not wanted.guide)
    if is_awaited and adds_exactly and ahead[1].radii[0]:
        of_images = wanted._replace(spatial=False, range=False)
        return [ahead, (of_images, choose_block(call, of_images, "behind"))]
    return [(wanted, choose_block(call, wanted))]


def _backward_launch(
    call: BilateralCall,
    wanted: Wanted,
    block: Block,
    limits: Limits,
    images: dict[str, _Array | None],
    pointers: Sequence[int | None],
) -> Launch:
    blocks_per_call = _blocks(call, block) // call.calls
    partials_at = tuple(axis * blocks_per_call for axis in _padded(block.axes, 0))
    flags = {f"FOR_{name.upper()}": flag for name, flag in zip(Wanted._fields, wanted, strict=True)}
    return _launch(
        "bilateral_backward",
        call,
        block,
        limits,
        images,
        pointers,
        flags,
        **of_type("int64", partials_at=partials_at),
        **of_type("int32", blocks_per_call=blocks_per_call),
    )


def _padded(values: Sequence[int], missing: int) -> tuple[int, ...]:
    """Return a value for each of the kernel's z, y and x."""
    return (missing, missing, *values)[-3:]


def _spatial(
    call: BilateralCall, block: Block, values: Sequence[int], missing: int
) -> tuple[int, ...]:
    """Return the entries of a shape, or of strides, for the kernel's z, y and x."""
    return _padded([values[call.layout.spatial[axis]] for axis in block.axes], missing)


def _tiles(call: BilateralCall, block: Block) -> list[int]:
    return list(map(ceil_div, _spatial(call, block, call.x.shape, 1), block.outputs))


def _blocks(call: BilateralCall, block: Block) -> int:
    return call.layout.sizes(call.x.shape, "N")[0] * prod(_tiles(call, block))


def _strides(call: BilateralCall, block: Block, spec: Spec, index: str) -> Struct:
    """Return the kernel's struct Strides. An axis of length 1 may have any stride, and gets 0."""
    strides = tuple(
        where(n > 1, stride, 0) for n, stride in zip(spec.shape, spec.strides, strict=True)
    )
    n, c = call.layout.strides(spec._replace(strides=strides), "NC")
    z, y, x = _spatial(call, block, strides, 0)
    return struct(**of_type("int64", n=n), **of_type(index, c=c, z=z, y=y, x=x))


def _filter(call: BilateralCall, block: Block) -> Struct:
    """Return the kernel's struct Filter."""
    spatial, sigmas = call.sigma_spatial.single, (call.sigma_spatial, call.sigma_range)
    step = 0 if spatial.size == 1 else 1 if spatial.host else spatial.strides[0]
    range_at = spatial.size if spatial.host else 0
    sigma_at = (*(step * axis for axis in _padded(block.axes, 0)), range_at)
    images = call.layout.sizes(call.x.shape, "N")[0]
    sizes = _spatial(call, block, call.x.shape, 1)
    return struct(
        **of_type("float64", numbers=(0,) * 4),
        **of_type(
            "int64",
            sigma_at=sigma_at,
            call_strides=tuple(each.merged_stride(call.layout.stacked) for each in sigmas),
            channels=call.channels,
        ),
        **of_type("int32", images_per_call=images // call.calls),
        **of_type("int32", grid=(*sizes, *_tiles(call, block))),
    )


def _launch(
    name: str,
    call: BilateralCall,
    block: Block,
    limits: Limits,
    images: dict[str, _Array | None],
    pointers: Sequence[int | None],
    flags: dict[str, Any],
    **members: Struct,
) -> Launch:
    """Return a launch whose struct has the filter, all the images' strides, and `members`."""
    stage = choose_stage(call, block, limits)
    shared_bytes = block.shared_bytes(stage)
    specs = {"x": call.x, "guide": call.guide, "mask": call.mask.spec if call.mask else call.x}
    specs |= {key: array[1] if array else call.x for key, array in images.items()}
    index = "int32" if all(spec.extent < 2**31 for spec in specs.values()) else "int64"
    spatial, range_ = call.sigma_spatial, call.sigma_range
    by_axis = {"WARPS": block.warps, "STAGE": stage}
    kernel = Kernel.of(
        name,
        X=call.x.dtype,
        Guide=call.guide.dtype,
        Real=call.real,
        Index=index,
        SpatialSigma=call.real if spatial.host else spatial.dtype,
        RangeSigma=call.real if range_.host else range_.dtype,
        AXES=len(block.axes),
        GUIDES=call.guide_channels,
        GROUP=block.group,
        GROUPED=call.channels > block.group,
        SELF=call.self_guided,
        MASK=call.mask is not None,
        WORDS=block.words,
        PIXEL_ALIGNMENT=block.alignment,
        FIRST_Z=block.planes[0],
        LAST_Z=block.planes[1],
        RADIUS_Y=block.radii[1],
        RADIUS_X=block.radii[2],
        RUN=block.run,
        PATCH_X=block.patch_width,
        UNROLL=block.unroll,
        UNROLL_ROWS=block.unrolls_rows and stage[1] == block.widths[1],
        LONG_SUMS=block.long_sums,
        BLOCKS=resident_blocks(block, shared_bytes, limits),
        **{f"{key}_{'ZYX'[i]}": n for key, each in by_axis.items() for i, n in enumerate(each)},
        **flags,
    )
    inputs = (
        0,
        0 if call.self_guided else 1,
        call.inputs - 3 if call.mask else None,
        None if spatial.host else call.inputs - 2,
        None if range_.host else call.inputs - 1,
    )
    strides = {key: _strides(call, block, spec, index) for key, spec in specs.items()}
    parameters = struct(filter=_filter(call, block), **strides, **members)
    blocks = _blocks(call, block)
    return Launch(kernel, blocks, block.threads, shared_bytes, parameters, (*inputs, *pointers))
