"""The launch plan of kernels_cu/resize/gather.cu."""

from math import prod

from cupyops.ops.resize import arguments
from cupyops.ops.resize.arguments import AXES, NO_AXIS, axis_struct
from cupyops.ops.resize.call import ResizeCall
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div, divisor
from cupyops.runtime.spec import bits_type, item_size
from cupyops.runtime.structs import of_type, struct
from cupyops.runtime.symbols import least, most

_THREADS = 256
# A thread spreads the cost of its weights over its rows, but few rows keep more loads in flight.
_MOST_ROWS = {1: 64, 2: 64, 4: 16, 8: 8}  # by the bytes of a pixel
_BLOCKS_TO_FILL = 32  # for each multiprocessor, before a block takes more rows
_TAP_BYTES = 16  # an offset and a weight, at most
_MOST_TAPS = 64  # of an output


def suits(call: ResizeCall) -> bool:
    """Whether the outputs have so few taps that each should read its own."""
    axis = call.axes[0]
    if call.moves_pixels or not axis.is_plain:
        return call.moves_pixels
    if axis.mirrors and any(each.overshoot for each in call.axes):
        return False  # Its last windows are wider than their taps.
    taps = _taps(call)
    if axis.transposed:
        return taps == 1 or (axis.is_nearest and taps <= 8 and taps ** len(call.axes) <= _MOST_TAPS)
    # The separable stages read each input once, so they win where outputs share many.
    return bool(prod(each.growth * taps for each in call.axes) <= taps)


def _taps(call: ResizeCall) -> int:
    """Return the taps that the kernel takes along each axis: a power of two."""
    if call.moves_pixels:
        return 1
    if not call.axes[0].transposed:
        return int(2 * call.axes[0].support)
    counts = [axis.most_windows for axis in call.axes if not axis.is_identity]
    return next((n for n in (1, 2, 4, 8) if all(count <= n for count in counts)), 16)


def launch(call: ResizeCall, limits: Limits) -> Launch:
    image, result = call.image, call.result
    sizes = dict(zip(AXES, call.layout.sizes(result.shape, AXES), strict=True))
    source, target = (
        dict(zip(AXES, call.layout.moving_strides(a, AXES), strict=True)) for a in (image, result)
    )
    # A signal has no rows, so a thread takes its column of several signals.
    row = "H"
    if len(call.axes) == 1:
        row = "N" if call.channels_last or sizes["N"] > sizes["C"] else "C"
    # The kernel's lane, column, slice, plane and image, where "-" stands for none.
    indices = ("CWD-N" if call.channels_last else "-WDCN").replace(row, "-")
    extents = [sizes.get(letter, 1) for letter in indices]
    cells, height = prod(extents), sizes[row]

    threads = least(ceil_div(cells, WARP) * WARP, _THREADS)
    cell_blocks = ceil_div(cells, threads)
    wanted = cell_blocks * height // (_BLOCKS_TO_FILL * limits.multiprocessors)
    taps = _taps(call)
    most_rows = _MOST_ROWS[item_size(image.dtype)] // min(taps, 4)
    bands = ceil_div(height, least(most(wanted, 4), least(most_rows, threads)))
    block_rows = ceil_div(height, bands)
    blocks = cell_blocks * ceil_div(height, block_rows)
    arguments.check_fits(call, blocks, height, *extents)

    index = "int32" if image.extent < 2**31 and result.size < 2**31 - _THREADS else "int64"
    depth, rows, columns = map(axis_struct, (NO_AXIS, NO_AXIS, *call.axes)[-3:])
    parameters = struct(
        depth=depth,
        rows=rows,
        columns=columns,
        **of_type(
            index,
            source=tuple(source.get(letter, 0) for letter in indices),
            target=tuple(target.get(letter, 0) for letter in indices),
            source_row=source[row],
            target_row=target[row],
            cells=cells,
        ),
        **of_type(
            "uint32",
            extents=tuple(n for extent in extents[:-1] for n in divisor(extent)),
            cell_blocks=divisor(cell_blocks),
        ),
        **of_type("int32", height=height, block_rows=block_rows),
    )
    return Launch(
        _kernel(call, index),
        blocks,
        threads,
        block_rows * taps * _TAP_BYTES,
        parameters,
        (0, 1),
    )


def _kernel(call: ResizeCall, index: str) -> Kernel:
    pixel, real, axis = call.image.dtype, arguments.weights_type(call), call.axes[0]
    across_first = not (call.fixed_point and call.vertical_first)
    if call.moves_pixels:
        pixel, real, across_first = bits_type(pixel), "float32", True
        axis = axis if axis.is_nearest and not axis.transposed else NO_AXIS
    settings = arguments.filter_settings(axis)
    return Kernel.of(
        "gather",
        Pixel=pixel,
        Real=real,
        Index=index,
        AXES=len(call.axes),
        TAPS=_taps(call),
        ACROSS_FIRST=across_first,
        **settings,
    )
