"""How the SSIM kernel's blocks are shaped, and how they cover the images (kernels_cu/strip.cuh)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cupyops.ops.ssim.problem import Problem
from cupyops.runtime.kernel import Limits, ceil_div
from cupyops.runtime.spec import item_size

_REGISTERS = 64 * 1024  # on each multiprocessor of every supported GPU
_RESERVED_SHARED = 1024  # what the driver takes for each block
_NOTE_BYTES = 12  # sizeof(ColumnNote)
_MOST_LANES = 5
_MOST_ROWS = 8
_FEWEST_OUTPUT_COLUMNS = 32
_MOST_BANDED_BLOCKS = 4096  # strips are cut into bands only up to this many blocks


@dataclass(frozen=True)
class Block:
    """The compile-time shape of a block. It does not depend on the images' height or width."""

    radius: int
    gradients: int
    reads_map: bool
    real_bytes: int
    lanes: int
    threads: int
    rows: int
    resident: int  # how many share a multiprocessor
    buffers: int = 2
    remembers: bool = False

    @property
    def history(self) -> int:
        return ceil_div(self.reach, self.rows) + 1 if self.remembers else 0

    @property
    def reach(self) -> int:
        return self.radius * (2 if self.gradients else 1)

    @property
    def columns(self) -> int:
        """As many as have a thread, if the threads' runs also cover their scores."""
        runs = self.threads // (self.rows * self.lanes)
        return min(self.threads // self.lanes, runs * self.rows + 2 * self.radius)

    @property
    def output_columns(self) -> int:
        return self.columns - 2 * self.reach

    @property
    def tile_pitch(self) -> int:
        """Room for all that the last run reads. Odd, to avoid bank conflicts."""
        runs = ceil_div(self.threads, self.rows * self.lanes)
        return (runs * self.rows + self.radius + self.reach) * self.lanes | 1

    @property
    def shared_bytes(self) -> int:
        plane = self.rows * self.tile_pitch * self.real_bytes
        rest = max(plane if self.reads_map else 0, self.threads * _NOTE_BYTES)
        history = max(self.history * self.rows * self.threads, 2) * 2 * self.real_bytes
        return self.buffers * 4 * plane + history + ceil_div(rest, 16) * 16

    def fits(self, limits: Limits) -> bool:
        share = limits.shared_per_multiprocessor // self.resident - _RESERVED_SHARED
        return self.shared_bytes <= min(limits.shared_per_block, share)


class Tiling(NamedTuple):
    """The members of the kernel's struct of the same name."""

    channels: int
    slabs_per_image: int
    slabs_per_group: int
    height: int
    width: int
    pitch: int
    lead: int
    start: int
    border: int
    strips: int
    bands: int
    band_rows: int


def choose_block(problem: Problem, gradients: int, limits: Limits) -> Block:
    real_bytes = item_size(problem.real)
    # The vertical filters' history, in registers, decides how many threads a multiprocessor holds.
    history = 2 * problem.radius * (4, 7, 8)[gradients] * real_bytes // 4
    threads = _REGISTERS // (128 if history <= 80 else 256)
    # A step is unrolled, so a wide window takes fewer rows at a time to compile quickly.
    rows = _MOST_ROWS if history <= 112 else 4 if history <= 256 else 2
    reads_map = gradients > 0 and problem.reduction == "none"
    block = Block(problem.radius, gradients, reads_map, real_bytes, 1, 256, rows, threads // 256)

    # Lanes divide a block's columns among them, so the block grows to keep its halo a small part.
    for lanes in _lane_choices(problem):
        wide = replace(block, lanes=lanes, threads=threads, resident=1)
        if wide.output_columns >= _FEWEST_OUTPUT_COLUMNS:
            block = wide
            break
    if gradients and problem.radius == 5 and real_bytes == 4:
        block = replace(block, remembers=True, rows=6)
    while not block.fits(limits):
        block = replace(block, rows=block.rows // 2)
    return block


def _lane_choices(problem: Problem) -> list[int]:
    """How many channels might share a column, best first; none unless channels are innermost."""
    (channels,) = problem.layout.pick(problem.images[0].shape, "C", 1)
    strides = (problem.layout.pick(image.strides, "CW", 0) for image in problem.images)
    if not any(0 < abs(channel) < abs(column) for channel, column in strides):
        return []
    # Each pass over the pixels reads the others' channels too, and a spare lane is wasted work.
    choices = range(2, min(channels, _MOST_LANES) + 1)
    return sorted(choices, key=lambda lanes: ceil_div(channels, lanes) * (lanes + 1))


def cover(problem: Problem, block: Block, limits: Limits) -> Tiling:
    images, channels, height, width = problem.layout.pick(problem.images[0].shape, "NCHW", 1)
    groups = 1 if problem.reduction == "none" else problem.result.size
    slabs_per_image = ceil_div(channels, block.lanes)
    slabs = images // groups * slabs_per_image
    border = 0 if block.gradients else problem.margin
    lead = {"valid": 0, "same": problem.radius, "reflect": block.reach}[problem.padding]
    # The columns with no score between two slabs must keep a run from touching both.
    pitch = width + 2 * lead + max(block.rows - 1 - 2 * problem.radius, 0)
    strips = ceil_div((slabs - 1) * pitch + width - 2 * border, block.output_columns)
    rows = height - 2 * border
    band_rows = _band_rows(rows, groups * strips, block, limits)
    return Tiling(
        channels=channels,
        slabs_per_image=slabs_per_image,
        slabs_per_group=slabs,
        height=height,
        width=width,
        pitch=pitch,
        lead=lead,
        start=lead + border - block.reach,
        border=border,
        strips=strips,
        bands=ceil_div(rows, band_rows),
        band_rows=band_rows,
    )


def most_blocks(problem: Problem) -> int:
    """A bound on the number of blocks that holds for any device and strides."""
    images, channels, _, width = problem.layout.pick(problem.images[0].shape, "NCHW", 1)
    pitch = width + 4 * problem.radius + _MOST_ROWS
    return images * channels * pitch // _FEWEST_OUTPUT_COLUMNS + images + _MOST_BANDED_BLOCKS


def _band_rows(rows: int, strips: int, block: Block, limits: Limits) -> int:
    """The height of band that finishes soonest.

    Short bands share the work out evenly, but each must first fill its filters' history.
    """
    halo = 2 * block.reach

    def height(blocks_each: int) -> int:
        blocks = min(blocks_each * limits.multiprocessors, _MOST_BANDED_BLOCKS)
        steps = ceil_div(ceil_div(rows, max(blocks // strips, 1)) + halo, block.rows)
        return steps * block.rows - halo

    def duration(band_rows: int) -> float:
        blocks_each = ceil_div(strips * ceil_div(rows, band_rows), limits.multiprocessors)
        # A block that runs without a neighbour cannot hide its waits.
        alone = 0.4 if blocks_each % block.resident else 0
        return (blocks_each + alone) * (band_rows + halo + block.rows)

    return min(map(height, range(1, 25)), key=duration)
