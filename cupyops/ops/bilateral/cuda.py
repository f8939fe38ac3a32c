"""The bilateral filter's launch plans."""

from collections.abc import Sequence
from math import prod
from typing import Any

from cupyops.ops.bilateral.problem import Problem, Wanted
from cupyops.ops.bilateral.tiling import Block, choose_block, choose_stage, resident_blocks
from cupyops.ops.reduction import finish_sum
from cupyops.runtime.kernel import Kernel, Launch, Limits, ceil_div
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.structs import Struct, of_type, struct

# An array of a pass: its index there, and its spec.
_Array = tuple[int, Spec]


def forward(problem: Problem, arrays: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on `arrays`, which are (*inputs, result, *saved)."""
    if problem.x.size == 0:
        return []
    count = 3 if problem.self_guided else 4
    y, norm, exact = [*list(enumerate(arrays))[count:], None, None][:3]
    block = choose_block(problem, None)
    pointers = [array and array[0] for array in (y, exact, norm)]
    return [_launch("bilateral", problem, block, limits, {"y": y, "norm": norm}, pointers, {})]


def scratch(problem: Problem, wrt: Wrt) -> tuple[Spec, ...]:
    """The backward pass's partial sums, for each sigma that is wanted."""
    wanted = problem.wanted(wrt)
    counts = [len(problem.radii)] * wanted.spatial + [1] * wanted.range
    empty = problem.x.size == 0
    blocks = 0 if empty or not counts else _blocks(problem, choose_block(problem, wanted))
    return tuple(dense((count * blocks,), "float64") for count in counts)


def backward(problem: Problem, wrt: Wrt, arrays: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on `arrays`, which are (*inputs, upstream, result, *saved, *gradients), and then
    on the scratch."""
    count = 3 if problem.self_guided else 4
    upstream, result, norm, *exact = list(enumerate(arrays))[count : -len(wrt)]
    gradients = dict(zip(wrt, list(enumerate(arrays))[-len(wrt) :], strict=True))
    sigmas = [i for i in wrt if i >= count - 2]
    partials = dict(zip(sigmas, enumerate(scratch(problem, wrt), len(arrays)), strict=True))
    sums = [
        finish_sum(
            gradients[i][1], spec.size // gradients[i][1].size, 1, partials=at, out=gradients[i][0]
        )
        for i, (at, spec) in partials.items()
    ]
    if problem.x.size == 0:
        return sums

    wanted = problem.wanted(wrt)
    block = choose_block(problem, wanted)
    images = {
        "upstream": upstream,
        "y": (exact or [result])[0],
        "norm": norm,
        "grad_x": gradients.get(0),
        "grad_guide": None if problem.self_guided else gradients.get(1),
    }
    blocks_per_call = _blocks(problem, block) // problem.calls
    partials_at = tuple(axis * blocks_per_call for axis in _padded(block.axes, 0))
    rest = (*images.values(), partials.get(count - 2), partials.get(count - 1))
    pointers = [array and array[0] for array in rest]
    flags = {f"FOR_{name.upper()}": flag for name, flag in zip(Wanted._fields, wanted, strict=True)}
    launch = _launch(
        "bilateral_backward",
        problem,
        block,
        limits,
        images,
        pointers,
        flags,
        **of_type("int64", partials_at=partials_at),
        **of_type("int32", blocks_per_call=blocks_per_call),
    )
    return [launch, *sums]


def _padded(values: Sequence[int], missing: int) -> tuple[int, ...]:
    """A value for each of the kernel's z, y and x."""
    return (missing, missing, *values)[-3:]


def _spatial(
    problem: Problem, block: Block, values: Sequence[int], missing: int
) -> tuple[int, ...]:
    """The entries of a shape, or of strides, for the kernel's z, y and x."""
    return _padded([values[problem.layout.spatial[axis]] for axis in block.axes], missing)


def _tiles(problem: Problem, block: Block) -> list[int]:
    return list(map(ceil_div, _spatial(problem, block, problem.x.shape, 1), block.outputs))


def _blocks(problem: Problem, block: Block) -> int:
    return problem.layout.sizes(problem.x.shape, "N")[0] * prod(_tiles(problem, block))


def _strides(problem: Problem, block: Block, spec: Spec, index: str) -> Struct:
    """The kernel's struct Strides. That of an axis of length 1 may be any number, so it is 0."""
    strides = tuple(stride * (n > 1) for n, stride in zip(spec.shape, spec.strides, strict=True))
    n, c = problem.layout.strides(spec._replace(strides=strides), "NC")
    z, y, x = _spatial(problem, block, strides, 0)
    return struct(**of_type("int64", n=n), **of_type(index, c=c, z=z, y=y, x=x))


def _filter(problem: Problem, block: Block) -> Struct:
    """The kernel's struct Filter."""
    spatial, sigmas = problem.sigma_spatial.single, (problem.sigma_spatial, problem.sigma_range)
    step = 0 if spatial.size == 1 else 1 if spatial.host else spatial.strides[0]
    sigma_at = (*(step * axis for axis in _padded(block.axes, 0)), spatial.size * spatial.host)
    images = problem.layout.sizes(problem.x.shape, "N")[0]
    sizes = _spatial(problem, block, problem.x.shape, 1)
    return struct(
        **of_type("float64", numbers=(0,) * 4),
        **of_type(
            "int64",
            sigma_at=sigma_at,
            call_strides=tuple(each.merged_stride(problem.layout.stacked) for each in sigmas),
            channels=problem.channels,
        ),
        **of_type("int32", images_per_call=images // problem.calls),
        **of_type("int32", grid=(*sizes, *_tiles(problem, block))),
    )


def _launch(
    name: str,
    problem: Problem,
    block: Block,
    limits: Limits,
    images: dict[str, _Array | None],
    pointers: Sequence[int | None],
    flags: dict[str, Any],
    **members: Struct,
) -> Launch:
    """The struct holds the filter, the strides of x, the guide and `images`, and `members`."""
    stage = choose_stage(problem, block, limits)
    shared_bytes = block.shared_bytes(stage)
    specs = {"x": problem.x, "guide": problem.guide}
    specs |= {key: array[1] if array else problem.x for key, array in images.items()}
    index = "int32" if all(spec.extent < 2**31 for spec in specs.values()) else "int64"
    spatial, range_ = problem.sigma_spatial, problem.sigma_range
    by_axis = {"RADIUS": block.radii, "WARPS": block.warps, "STAGE": stage}
    kernel = Kernel.of(
        name,
        X=problem.x.dtype,
        Guide=problem.guide.dtype,
        Real=problem.real,
        Index=index,
        SpatialSigma=problem.real if spatial.host else spatial.dtype,
        RangeSigma=problem.real if range_.host else range_.dtype,
        AXES=len(block.axes),
        GUIDES=problem.guide_channels,
        GROUP=block.group,
        GROUPED=problem.channels > block.group,
        SELF=problem.self_guided,
        WORDS=block.words,
        PIXEL_ALIGNMENT=block.alignment,
        RUN=block.run,
        UNROLL=block.unroll,
        LONG_SUMS=block.long_sums,
        BLOCKS=resident_blocks(block, shared_bytes, limits),
        **{f"{key}_{'ZYX'[i]}": n for key, each in by_axis.items() for i, n in enumerate(each)},
        **flags,
    )
    guide = 0 if problem.self_guided else 1
    inputs = (0, guide, None if spatial.host else guide + 1, None if range_.host else guide + 2)
    strides = {key: _strides(problem, block, spec, index) for key, spec in specs.items()}
    parameters = struct(filter=_filter(problem, block), **strides, **members)
    blocks = _blocks(problem, block)
    return Launch(kernel, blocks, block.threads, shared_bytes, parameters, (*inputs, *pointers))
