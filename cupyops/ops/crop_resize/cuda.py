"""The launches of `crop_resize`, either way: kernels_cu/crop_resize/crop_plan.cu and then its twin.

The host may not know the boxes, so it sets aside blocks and memory by the sizes of whole images.
"""

from math import ceil, prod
from typing import NamedTuple

from cupyops.ops.crop_resize.call import MAX_SIDE, CropCall
from cupyops.ops.resize.arguments import filter_settings
from cupyops.ops.resize.weights import FILTERS, Axis
from cupyops.runtime.kernel import MOST_BLOCKS, Kernel, Launch, Limits, ceil_div, divisor
from cupyops.runtime.layout import Layout
from cupyops.runtime.lists import LEADING_COLUMNS
from cupyops.runtime.spec import FLOAT_TYPES, Spec, bits_type, dense, item_size
from cupyops.runtime.steps import Step, Upload
from cupyops.runtime.structs import Struct, of_type, struct
from cupyops.runtime.symbols import most

_THREADS = 256
_MOST_LANES = 4  # the channels of a block
_TILE_INPUTS = 2**15  # the pixels under a tile, above which it is halved
_JOB_BYTES, _TILE_BYTES, _RANGE_BYTES = 136, 12, 8  # of the structs in crop_job.cuh
_NEVER = 2**62


class _Room(NamedTuple):
    """The blocks and the memory that are set aside, under the names of crop_plan.cu."""

    allowance: tuple[int, int, int]
    blocks: int
    tiles: int
    tables: int
    bytes_for_image: int
    bytes_for_length: int
    end: int


def scratch(call: CropCall, backward: bool) -> tuple[Spec, ...]:
    """Return the memory for the plan, and then any for the call's numbers."""
    if call.result.size == 0:
        return ()
    memory, count = dense((_room(call, backward).end,), "uint8"), _numbers(call)["end"]
    return (memory, dense((count,), "float64")) if count else (memory,)


def launches(call: CropCall, upstream: Spec | None, limits: Limits) -> list[Step]:
    """Return the steps on (images, *arrays, result, *scratch) or, given an upstream gradient, on
    (images, *arrays, upstream, gradient, *scratch)."""
    if call.result.size == 0:
        return []
    backward, places, batch = upstream is not None, _numbers(call), len(call.arrays) + 1
    images, memory = (batch + 1, batch + 2) if backward else (0, batch + 1)
    numbers = memory + 1 if places["end"] else None
    slots = {name: numbers if a.host else i for i, (name, a) in enumerate(call.arrays.items(), 1)}
    room, lanes = _room(call, backward), min(call.channels, _MOST_LANES)
    groups = ceil_div(call.channels, lanes)
    if room.blocks * groups > MOST_BLOCKS:
        raise MemoryError(f"A result of shape {call.result.shape} is too large for one call.")

    strides = {
        "images": _strides(call.layout, call.gradient if backward else call.image, call),
        "result": _strides(call.out_layout, upstream or call.result),
    }
    real = _weights_type(call)
    axis = Axis(1, 1, 1, call.mode, call.antialias, False, backward)
    settings = {"Real": real, **filter_settings(axis)}
    plan = Launch(
        Kernel.of("crop_plan", MAX_SIDE=MAX_SIDE, TILE_INPUTS=_TILE_INPUTS, **settings),
        prod(call.batch),
        _THREADS,
        0,
        _plan_struct(call, room, places, strides),
        (images, batch, *map(slots.get, ("boxes", "resized", "flip")), numbers, memory),
    )

    widest = [call.totals.widest_stride, *strides["images"][1:], *strides["result"][1:]]
    if backward and call.options.listed:
        widest[0] = call.gradient.size * item_size(call.image.dtype)
    types = [call.image.dtype, call.result.dtype]
    is_float = call.result.dtype in FLOAT_TYPES
    if call.mode == "nearest" and not (backward or call.options.normalises or types[0] != types[1]):
        types, is_float = [bits_type(types[0])] * 2, False
    source, target = reversed(types) if backward else types
    chunk_shift = 10 if real == "float64" else 11
    kernel = Kernel.of(
        "crop_resize",
        In=source,
        Out=target,
        IS_FLOAT=is_float,
        Wide=call.working_type,
        Index="int32" if all(abs(stride) < 2**31 for stride in widest) else "int64",
        LANES=lanes,
        CHUNK_SHIFT=chunk_shift,
        **settings,
    )
    parameters = struct(
        **of_type("uint32", groups=divisor(groups)),
        **of_type("int32", channels=call.channels, normalises=call.options.normalises),
        **of_type("int64", tiles=room.tiles),
    )
    cell_bytes = 4 if real == "int32" else lanes * item_size(real)
    shared_bytes = 0 if axis.is_nearest and not backward else (5 << chunk_shift) // 4 * cell_bytes
    run = Launch(
        kernel, room.blocks * groups, _THREADS, shared_bytes, parameters, (memory, numbers)
    )
    return [plan, run] if numbers is None else [Upload((numbers,)), plan, run]


def _weights_type(call: CropCall) -> str:
    return "int32" if call.image.dtype == "uint8" else call.working_type


def _room(call: CropCall, backward: bool) -> _Room:
    (height, width), count, totals = call.size, prod(call.batch), call.totals
    if backward:
        # A tile has 1,024 pixels and at least 8 a side, unless it spans the image.
        allowance = 3 + 2 * height * width // _TILE_INPUTS, 1024, 8
    else:
        square, wide = (ceil_div(height, h) * ceil_div(width, w) for h, w in ((32, 32), (8, 128)))
        allowance = most(square, wide), _TILE_INPUTS // 2, _NEVER
    blocks = count * allowance[0] + totals.elements // call.channels // allowance[1]
    blocks += totals.lengths // allowance[2]
    # An axis has up to `2 * radius * max(step, 1) + 2` weights for each output in the window, and
    # one more for each input.
    weight_bytes = (ceil(2 * _radius(call)) + 2) * item_size(_weights_type(call))
    weight_bytes = ceil_div(weight_bytes, 8) * 8
    for_length = weight_bytes + (_RANGE_BYTES if backward else 0)
    for_image = (height + width) * (weight_bytes + _RANGE_BYTES)
    tiles = count * _JOB_BYTES
    tables = tiles + ceil_div(blocks * _TILE_BYTES, 8) * 8
    end = tables + count * for_image + totals.lengths * for_length
    return _Room(allowance, blocks, tiles, tables, for_image, for_length, end)


def _radius(call: CropCall) -> float:
    return FILTERS[call.mode][0] if call.mode in FILTERS else 0.5


def _numbers(call: CropCall) -> dict[str, int]:
    """Return where each part of a call's numbers starts: see stage.py, and runtime/lists.py."""
    places, end = {}, 2 * call.channels if call.options.normalises else 0
    for name, array in call.arrays.items():
        if array.host:
            places[name], end = end, end + array.size
    if call.options.listed:
        columns = LEADING_COLUMNS + 2 * len(call.image.single.shape)
        places["list"], end = end, end + prod(call.batch) * columns
    return {**places, "end": end}


def _strides(layout: Layout, array: Spec, of_images: CropCall | None = None) -> tuple[int, ...]:
    """Return the kernel's struct Strides."""
    item = item_size(array.dtype)
    if of_images and of_images.options.listed:
        return 0, 0, 0, item
    return tuple(stride * item for stride in layout.moving_strides(array, "NCHW"))


def _integers(call: CropCall, name: str, places: dict[str, int]) -> Struct:
    offset, per_image, per_item, size, kind = 0, 0, 0, 0, "u"
    if array := call.arrays.get(name):
        axes = len(call.batch)
        if array.host:
            array, offset = dense(array.shape, "float64"), 8 * places[name]
        size, kind = item_size(array.dtype), array.dtype[0]
        per_image, per_item = array.merged_stride(axes), sum(array.strides[axes:])
    return struct(
        **of_type("int64", offset=offset, per_image=per_image * size, per_item=per_item * size),
        **of_type("int32", bytes=size, kind=ord(kind)),
    )


def _plan_struct(
    call: CropCall, room: _Room, places: dict[str, int], strides: dict[str, tuple[int, ...]]
) -> Struct:
    options, letters = call.options, call.layout.letters.lstrip("V")
    new_size = options.resized or call.size
    by_shorter_side = len(new_size) == 1
    if resized := call.arrays.get("resized"):
        by_shorter_side = len(resized.shape) == len(call.batch)
    height, width = (0, 0) if options.listed else call.layout.sizes(call.image.shape, "HW")
    return struct(
        boxes=_integers(call, "boxes", places),
        resized=_integers(call, "resized", places),
        flips=_integers(call, "flip", places),
        **of_type(
            "int64",
            **strides,
            blocks=room.allowance,
            tiles=room.tiles,
            tables=room.tables,
            bytes_for_image=room.bytes_for_image,
            bytes_for_length=room.bytes_for_length,
            list=places.get("list", -1),
        ),
        **of_type("float64", radius=_radius(call)),
        **of_type(
            "int32",
            axes=len(letters),
            channel_axis=letters.find("C"),
            row_axis=letters.find("H"),
            channels=call.channels,
            height=height,
            width=width,
            size=call.size,
            new_size=(new_size[0], new_size[-1]),
            by_shorter_side=by_shorter_side,
            flip=options.flip,
            vertical_first={None: -1, "horizontal": 0, "vertical": 1}[options.first_pass],
        ),
    )
