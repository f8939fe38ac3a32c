"""How the resampling kernel's blocks cover a row of the output."""

from typing import NamedTuple

from cupyops.ops.resize.weights import Axis
from cupyops.runtime.kernel import WARP, Limits, ceil_div
from cupyops.runtime.symbols import least, most, where

ROWS = 8  # the output rows of a block
CHUNK = 128
MOST_TAPS = 256  # of a horizontal filter; a longer one takes the vertical filter's role

_BATCH = 16  # the kernel reads this many rows of weights at a time
_MOST_LANES = 256
_MOST_OUTPUT_CELLS = 2048  # of a tile, so that its weights stay in the L1 cache
_SMALL_OUTPUTS = 2  # for each thread of a small tile
_SMALL_CELLS = 4096  # in all the groups of rows, for each multiprocessor
_MOST_OWN_WINDOW = 64


class Tiling(NamedTuple):
    lanes: int
    tile_width: int  # in output columns
    wide: bool
    threads: int
    shared_bytes: int
    own_weights: bool  # whether each block computes its weights, which saves a launch


def is_small(columns: Axis | None, width: int, row_groups: int, real: str, limits: Limits) -> bool:
    """Whether a stage is bound by latency. `row_groups` counts those of every channel and plane."""
    # In floating point an input costs several times as much as an output, unless its tile is large.
    inputs = (columns.inputs if columns else width) * (1 if real == "int32" else 4)
    return bool(row_groups * most(inputs, width) < _SMALL_CELLS * limits.multiprocessors)


def row_pitch(axis: Axis) -> int:
    """Return the room for the input rows of a group of output rows."""
    return ceil_div(axis.span(ROWS), _BATCH) * _BATCH


def wide_columns(real: str) -> int:
    """Return the columns for each thread of a large tile, whose sums fill 32 registers."""
    return 2 if real == "float64" else 4


def cover(
    rows: Axis | None,
    columns: Axis | None,
    width: int,
    channels: int,
    flat: bool,
    small: bool,
    real: str,
) -> Tiling:
    """Return the tiling of one stage.

    `channels` are innermost in memory. A `flat` row holds them and the columns in order, with no
    gaps.
    """

    def span(outputs: int) -> int:
        return columns.span(outputs) if columns else outputs

    # Bytes are bound by instruction issue. They take little shared memory, so a small block makes
    # several rounds over a large tile, which spreads the cost of setting up.
    in_bytes = real == "int32"
    most_threads, most_outputs = (
        (128, 2 * _MOST_OUTPUT_CELLS) if in_bytes else (256, _MOST_OUTPUT_CELLS)
    )
    capacity = most_threads * wide_columns(real) * (4 if in_bytes or not columns else 1)
    # As many lanes as leave room for a few output columns, shared evenly among the slabs. A warp's
    # worth is best, unless slabs would then share the sectors that they write.
    lanes = most(capacity // span(least(width, 8)), 1)
    lanes = least(lanes, where((channels % WARP == 0) | small, WARP, _MOST_LANES))
    lanes = ceil_div(channels, ceil_div(channels, lanes))
    if small:
        # A small image is bound by latency, so give each thread as little to do as possible.
        inputs = most(most_threads // lanes, least(span(least(width, 4)), capacity // lanes))
        tile_width = _tile_width(
            columns, width, inputs, most(_SMALL_OUTPUTS * most_threads // lanes, 1)
        )
    else:
        most_outputs *= where(lanes > WARP, 2, 1)  # since so many lanes need few weights
        tile_width = _tile_width(columns, width, capacity // lanes, most_outputs // lanes)

    cells, outputs = span(tile_width) * lanes, tile_width * lanes
    short_rows = row_pitch(rows) <= CHUNK if rows else True
    wide = not small and (cells > most_threads) & flat & (lanes == channels) & short_rows
    for_rows = ceil_div(cells, where(wide, wide_columns(real), 1))
    for_columns = ceil_div(outputs, 1 if small else 4)
    threads = least(ceil_div(most(for_rows, for_columns), WARP) * WARP, most_threads)
    shared_bytes = _shared_bytes(cells if columns else 0, real)
    # Bytes need a division for each weight, and their sums in order: too much for every block.
    own = (
        small
        and not in_bytes
        and bool(short_rows)
        and all(_is_short(a) for a in (rows, columns) if a)
    )
    return Tiling(lanes, tile_width, wide, threads, shared_bytes, own)


def _is_short(axis: Axis) -> bool:
    return bool(most(axis.window, axis.span(1)) <= _MOST_OWN_WINDOW)


def _tile_width(columns: Axis | None, width: int, inputs: int, outputs: int) -> int:
    """Return the width of the fewest equal tiles that have at most so many input and output
    columns."""
    fits = most(least(least(width, outputs), columns.served_by(inputs) if columns else inputs), 1)
    equal = ceil_div(width, ceil_div(width, fits))
    # Tiles that start at a multiple of 8 write whole sectors.
    aligned = ceil_div(equal, 8) * 8
    return where(aligned <= fits, aligned, equal)


def _shared_bytes(cells: int, real: str) -> int:
    """Return the bytes for the weights of a chunk, and for the tile (resample_tile.cuh)."""
    real_bytes = 8 if real == "float64" else 4
    cell_bytes, packet_bytes = (ROWS, ROWS) if real == "int32" else (ROWS * real_bytes, 16)
    return CHUNK * ROWS * real_bytes + ceil_div(cells, 8) * (8 * cell_bytes + packet_bytes)
