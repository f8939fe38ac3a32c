"""The bilateral grid's launch plans; see kernels_cu/bilateral_grid/cell.cuh."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from cupyops.ops.bilateral_grid.call import GridCall, scale_of
from cupyops.ops.masks import with_all_axes
from cupyops.ops.reduction import team_size
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div, divisor
from cupyops.runtime.layout import Layout
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense, item_size
from cupyops.runtime.structs import Struct, of_type, struct
from cupyops.runtime.symbols import least, most

_THREADS = 256
_CORNERS = 4
_SLICE_THREADS = 128
# A thread that goes down a run takes 128 registers, so four blocks fit a multiprocessor.
_RUN_BLOCKS = 4
_RUN_BYTES = 48  # the most for a node's coefficients, or they would not fit those registers
_RUNS = 5, 36  # pixels: the shortest run that pays, and the usual one of a large image
_TURNS = 6, 4  # the pixels of a run that are loaded at once, forward and backward
# Without runs: a block's pixels, and the blocks on a multiprocessor.
_PIXEL_SHARE = 1024
_PIXEL_BLOCKS = {"float32": 8, "float64": 6}
# The gradient's shares grow with the work, so that a node has few sums to gather, but only as far
# as a thread's sums stay accurate in float32.
_SPLAT_SHARES = 4096, 32768
_SPLAT_BLOCKS = 1024
_STAGED_BYTES = 4096  # for each number of a pixel


def forward(call: GridCall, limits: Limits) -> list[Launch]:
    """Return the launches on (*inputs, result)."""
    walked = _mirrored(call) if _lies_by_columns(call) else call
    return [_slice(walked, call.result, {}, limits)] if call.x.size else []


def scratch(call: GridCall, wrt: Wrt) -> tuple[Spec, ...]:
    """Return the backward pass's partial sums for the grid."""
    if 1 not in wrt:
        return ()
    sums = _cells(call) * _splat_shares(call) * call.nodes[0] * _CORNERS * call.grid.shape[-4]
    return (dense((sums,), call.real),)


def backward(
    call: GridCall, wrt: Wrt, upstream: Spec, gradients: Sequence[Spec], limits: Limits
) -> list[Launch]:
    """Return the launches on (*inputs, upstream, *gradients, *scratch)."""
    if _lies_by_columns(call):
        call = _mirrored(call)
        gradients = [
            _mirrored_grid(g) if i == 1 else g for i, g in zip(wrt, gradients, strict=True)
        ]
    first = _inputs(call) + 1
    arrays = dict(zip(wrt, enumerate(gradients, first), strict=True))
    of_grid, partials = arrays.pop(1, None), first + len(wrt)
    launches = []
    if arrays and call.x.size:
        launches.append(_slice(call, upstream, arrays, limits))
    if of_grid and call.x.size:
        launches.append(_splat(call, upstream, partials))
    if of_grid and call.grids:
        launches.append(_gather(call, partials, *of_grid))
    return launches


def _lies_by_columns(call: GridCall) -> bool:
    """Whether x is transposed in memory. The kernels' lanes lie along what they take for a row."""
    down, across = call.layout.moving_strides(call.x, "HW")
    return 0 < abs(down) < abs(across)


def _mirrored(call: GridCall) -> GridCall:
    """Return the same call, in which rows are called columns and columns rows."""
    layout = Layout(call.layout.letters.replace("HW", "WH"))
    grid, corner, whole = _mirrored_grid(call.grid), call.corner[::-1], call.whole[::-1]
    return replace(call, layout=layout, grid=grid, corner=corner, whole=whole)


def _mirrored_grid(grid: Spec) -> Spec:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (grid.shape, grid.strides))
    return grid._replace(shape=shape, strides=strides)


def _inputs(call: GridCall) -> int:
    return 3 if call.guide else 2


def _cells_along(call: GridCall) -> list[int]:
    return [most(nodes - 1, 1) for nodes in call.nodes[1:]]


def _cells(call: GridCall) -> int:
    """Count the cells of all the grids."""
    return call.grids * prod(_cells_along(call))


def _cell_sides(call: GridCall) -> list[int]:
    """Return bounds on the rows and the columns of pixels in one cell."""
    spans = map(ceil_div, call.whole, _cells_along(call))
    return list(map(least, spans, call.layout.sizes(call.x.shape, "HW")))


def _cell_pixels(call: GridCall) -> int:
    """Return a bound on the pixels of one cell, in all the images that read it."""
    return call.images_per_grid * prod(_cell_sides(call))


def _run_length(call: GridCall, limits: Limits) -> int:
    """Return the pixels that a thread of grid_slice.cu takes down a column, or 1 if runs would
    not pay. A small image's runs are just short enough to fill the GPU."""
    if call.grid.shape[-4] * item_size(call.real) > _RUN_BYTES:
        return 1
    (rows, columns), (shortest, usual) = _cell_sides(call), _RUNS
    filling = limits.multiprocessors * _RUN_BLOCKS // _cells(call)
    blocks = most(filling, ceil_div(_cell_pixels(call), usual * _SLICE_THREADS))
    strips = most(blocks * _SLICE_THREADS // (call.images_per_grid * columns), 1)
    run = ceil_div(rows, strips)
    return run if run >= shortest else 1


def _splat_shares(call: GridCall) -> int:
    pixels, (smallest, largest) = _cell_pixels(call), _SPLAT_SHARES
    return ceil_div(pixels, least(most(_cells(call) * pixels // _SPLAT_BLOCKS, smallest), largest))


def _strides(call: GridCall, image: Spec | None) -> tuple[int, ...]:
    """Return the kernels' struct Strides."""
    return call.layout.strides(image, "NCHW") if image else (0,) * 4


def _node_strides(call: GridCall, grid: Spec) -> tuple[int, ...]:
    return grid.merged_stride(call.layout.batch_axes), *grid.strides[-4:]


def _axis(call: GridCall, nodes: int, cells: int, whole: int, first: int, length: int) -> Struct:
    """Return the kernels' struct Axis."""
    return struct(
        **of_type("float64", cell_length=whole / cells, edge_offset=(cells - 0.5) / (2 * cells)),
        **of_type("uint32", cells=divisor(cells)),
        **of_type("int32", nodes=nodes, whole=whole, first=first, length=length),
        **of_type(call.real, half_step=0.5 / whole),
    )


def _cover(call: GridCall, runs: int, shares: int) -> Struct:
    """Return the kernels' struct Cover, for at most so many runs in a cell."""
    sides = call.layout.sizes(call.x.shape, "HW")
    axes = zip(call.nodes[1:], _cells_along(call), call.whole, call.corner, sides, strict=True)
    rows, columns = (_axis(call, *axis) for axis in axes)
    share_size = ceil_div(runs, shares * WARP) * WARP  # so that only the last has idle lanes
    return struct(
        **of_type(
            "int64",
            x=_strides(call, call.x),
            guide=_strides(call, call.guide),
            images_per_grid=call.images_per_grid,
        ),
        rows=rows,
        columns=columns,
        **of_type("uint32", shares=divisor(shares)),
        **of_type("int32", share_size=share_size, levels=call.nodes[0]),
        **of_type(call.real, x_scale=scale_of(call.x), guide_scale=scale_of(call.guide or call.x)),
    )


def _settings(call: GridCall, result: Spec) -> dict[str, str | int]:
    return {
        "X": call.x.dtype,
        "Guide": call.guide.dtype if call.guide else call.real,
        "Result": result.dtype,
        "Real": call.real,
        "INPUTS": call.inputs,
        "OUTPUTS": call.outputs,
        "GUIDED": call.guide is not None,
    }


def _slice(
    call: GridCall, result: Spec, gradients: dict[int, tuple[int, Spec]], limits: Limits
) -> Launch:
    """Plan grid_slice.cu, in either direction.

    Given the slots and specs of x's or the guide's `gradients`, `result` is the upstream one.
    """
    (x_slot, of_x), (guide_slot, of_guide) = (gradients.get(i, (None, None)) for i in (0, 2))
    (rows, columns), run = _cell_sides(call), _run_length(call, limits)
    runs = call.images_per_grid * ceil_div(rows, run) * columns
    shares = ceil_div(runs, _SLICE_THREADS if run > 1 else _PIXEL_SHARE)
    parameters = struct(
        cover=_cover(call, runs, shares),
        **of_type(
            "int64",
            nodes=_node_strides(call, call.grid),
            result=_strides(call, result),
            grad_x=_strides(call, of_x),
            grad_guide=_strides(call, with_all_axes(of_guide, call.layout) if of_guide else None),
        ),
        **of_type("int32", run=run),
    )
    kernel = Kernel.of(
        "grid_slice",
        **_settings(call, result),
        Node=call.grid.dtype,
        BACKWARD=bool(gradients),
        THREADS=_SLICE_THREADS,
        TURN=_TURNS[bool(gradients)] if run > 1 else 1,
        BLOCKS=_RUN_BLOCKS if run > 1 else _PIXEL_BLOCKS[call.real],
    )
    shared_bytes = call.nodes[0] * (call.grid.shape[-4] | 1) * _CORNERS * item_size(call.real)
    arrays = 0, 1, 2 if call.guide else None, _inputs(call), x_slot, guide_slot
    return Launch(kernel, _cells(call) * shares, _SLICE_THREADS, shared_bytes, parameters, arrays)


def _splat(call: GridCall, upstream: Spec, partials: int) -> Launch:
    shares, staged = _splat_shares(call), _STAGED_BYTES // item_size(call.real)
    parameters = struct(
        cover=_cover(call, _cell_pixels(call), shares),
        **of_type("int64", upstream=_strides(call, upstream)),
    )
    kernel = Kernel.of("grid_splat", **_settings(call, upstream), THREADS=_THREADS, STAGED=staged)
    blocks = _cells(call) * shares * ceil_div(call.nodes[0], _THREADS // WARP)
    shared_bytes = (3 + call.inputs + call.outputs) * _STAGED_BYTES + 4 * staged
    arrays = 0, 2 if call.guide else None, _inputs(call), partials
    return Launch(kernel, blocks, _THREADS, shared_bytes, parameters, arrays)


def _gather(call: GridCall, partials: int, slot: int, gradient: Spec) -> Launch:
    shares = _splat_shares(call)
    (levels, rows, columns), (cell_rows, cell_columns) = call.nodes, _cells_along(call)
    lanes = team_size(shares // 8, WARP)
    parameters = struct(
        **of_type("int64", strides=_node_strides(call, gradient), size=gradient.size),
        **of_type("int32", levels=levels, rows=rows, columns=columns),
        **of_type("int32", cell_rows=cell_rows, cell_columns=cell_columns),
        **of_type("int32", shares=shares, lanes=lanes),
    )
    kernel = Kernel.of(
        "grid_gradient", Node=gradient.dtype, Real=call.real, COEFFICIENTS=call.grid.shape[-4]
    )
    blocks = ceil_div(gradient.size * lanes, _THREADS)
    return Launch(kernel, blocks, _THREADS, 0, parameters, (partials, slot))
