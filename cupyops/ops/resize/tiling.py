"""How the resampling kernel's blocks cover a row of the output."""

from collections.abc import Callable
from typing import NamedTuple

from cupyops.ops.resize.tables import ROWS, row_pitch
from cupyops.ops.resize.weights import Axis
from cupyops.runtime.kernel import WARP, ceil_div

CHUNK = 128
MOST_TAPS = 256  # of a horizontal filter; a longer one takes the vertical filter's role

_MOST_LANES = 32
_MOST_OUTPUT_CELLS = 2048  # of a tile, so that its weights stay in the L1 cache
_SMALL_TILE = 128  # input cells
_BLOCKS_TO_FILL = 2  # large tiles for each multiprocessor


class Tiling(NamedTuple):
    lanes: int
    tile_width: int  # in output columns
    wide: bool
    threads: int
    shared_bytes: int


def wide_columns(real: str) -> int:
    """The columns for each thread of a large tile, whose sums fill 32 registers."""
    return 2 if real == "float64" else 4


def cover(
    rows: Axis | None,
    columns: Axis | None,
    width: int,
    channels: int,
    flat: bool,
    row_groups: int,
    real: str,
    multiprocessors: int,
) -> Tiling:
    """`channels` are innermost in memory. A `flat` row holds them and the columns in order, with no
    gaps. `row_groups` counts those of every plane."""
    span: Callable[[int], int] = columns.span if columns else lambda outputs: outputs
    # Bytes are bound by instruction issue. They take little shared memory, so a small block makes
    # several rounds over a large tile, which spreads the cost of setting up.
    in_bytes = real == "int32"
    most_threads, most_outputs = (
        (128, 2 * _MOST_OUTPUT_CELLS) if in_bytes else (256, _MOST_OUTPUT_CELLS)
    )
    capacity = most_threads * wide_columns(real) * (4 if in_bytes or not columns else 1)
    # As many lanes as leave room for a few output columns, shared evenly among the slabs.
    lanes = min(max(capacity // span(min(width, 8)), 1), _MOST_LANES)
    lanes = ceil_div(channels, ceil_div(channels, lanes))

    tile_width = _tile_width(span, width, capacity // lanes, most_outputs // lanes)
    blocks = row_groups * ceil_div(channels, lanes) * ceil_div(width, tile_width)
    small = blocks < _BLOCKS_TO_FILL * multiprocessors
    if small:
        # A small image is bound by latency, so give each thread as little to do as possible.
        inputs = max(_SMALL_TILE // lanes, min(span(min(width, 4)), capacity // lanes))
        tile_width = _tile_width(span, width, inputs, max(2 * _SMALL_TILE // lanes, 1))

    cells, outputs = span(tile_width) * lanes, tile_width * lanes
    long_window = rows is not None and row_pitch(rows) > CHUNK
    wide = cells > most_threads and flat and lanes == channels and not small and not long_window
    for_rows = ceil_div(cells, wide_columns(real) if wide else 1)
    for_columns = ceil_div(outputs, 1 if small else 4)
    threads = min(ceil_div(max(for_rows, for_columns), WARP) * WARP, most_threads)
    return Tiling(lanes, tile_width, wide, threads, _shared_bytes(cells if columns else 0, real))


def _tile_width(span: Callable[[int], int], width: int, inputs: int, outputs: int) -> int:
    """The width of the fewest equal tiles that have at most so many input and output columns."""
    fits, too_wide = 1, min(width, outputs) + 1
    while too_wide - fits > 1:
        middle = (fits + too_wide) // 2
        fits, too_wide = (middle, too_wide) if span(middle) <= inputs else (fits, middle)
    equal = ceil_div(width, ceil_div(width, fits))
    # Tiles that start at a multiple of 8 write whole sectors.
    aligned = ceil_div(equal, 8) * 8
    return aligned if aligned <= fits else equal


def _shared_bytes(cells: int, real: str) -> int:
    """The weights of a chunk, and the tile (resample_tile.cuh)."""
    real_bytes = 8 if real == "float64" else 4
    cell_bytes, packet_bytes = (ROWS, ROWS) if real == "int32" else (ROWS * real_bytes, 16)
    return CHUNK * ROWS * real_bytes + ceil_div(cells, 8) * (8 * cell_bytes + packet_bytes)
