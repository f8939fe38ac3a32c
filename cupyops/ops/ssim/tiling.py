"""The shape of SSIM's blocks, and how they cover the images (kernels_cu/ssim/strip.cuh)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cupyops.ops.ssim.problem import Problem
from cupyops.runtime.kernel import REGISTERS, WARP, Limits, ceil_div
from cupyops.runtime.spec import item_size
from cupyops.runtime.symbols import most, where

DEPTH_THREADS = 128

_DEPTH_BLOCKS = 1024  # at least, if the volumes are deep enough
_PLANAR_THREADS = 256
_MOST_LANES = 5
_FEWEST_OUTPUT_COLUMNS = 32
_MOST_BLOCKS = 2048  # unless there are more groups than this
_FULL_WAVE = 32  # blocks for each group, at which a wave leaves few multiprocessors idle


@dataclass(frozen=True)
class Block:
    """The compile-time shape of a block. It does not depend on the images' height or width."""

    radius: int
    gradients: int
    stages_weights: bool  # whether a mask or an upstream gradient passes through shared memory
    real_bytes: int
    lanes: int
    threads: int
    rows: int
    resident: int  # how many share a multiprocessor
    depth_rows: int  # the slices in a step of the passes along a volume's depth
    remembers: bool  # whether it keeps pixels in shared memory until their gradients are ready

    @property
    def reach(self) -> int:
        return self.radius * (2 if self.gradients else 1)

    @property
    def history(self) -> int:
        return ceil_div(self.reach, self.rows) + 1 if self.remembers and self.gradients else 0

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
        """The size of the kernel's struct Shared, which the kernel asserts."""
        tile = self.tile_pitch * 4
        history = max(self.history * self.threads, 1) * 2
        weights = self.tile_pitch if self.stages_weights else 1
        per_thread = 8 + 2 * 4 + 12  # a total, two keys and a note
        warp_sums, factors = self.lanes * WARP * 8, 32
        size = (tile + history + weights) * self.rows * self.real_bytes
        size += per_thread * self.threads + warp_sums + factors
        return ceil_div(size, 16) * 16


class Tiling(NamedTuple):
    """The members of the kernel's struct of the same name. The first six have 64 bits."""

    channels: int
    slabs_per_image: int
    slabs_per_group: int
    strips: int
    share: int
    strips_per_share: int
    blocks_per_group: int
    strip_length: int
    slices: int
    height: int
    width: int
    pitch: int
    lead: int
    start: int
    border: int


class Lines(NamedTuple):
    """A count of blocks, and then the members of struct Depth in kernels_cu/ssim/ssim_depth.cuh."""

    blocks: int
    blocks_per_band: int
    bands: int
    blocks_per_result: int
    band_length: int


def choose_block(problem: Problem, gradients: int, limits: Limits) -> Block:
    real_bytes = item_size(problem.real)
    # The vertical filters' unfinished sums decide how many threads a multiprocessor can hold.
    sums = 2 * problem.radius * (4, 7, 8)[gradients] * real_bytes // 4
    registers = 128 if sums <= 80 else 256
    threads = REGISTERS // registers
    # A step needs some 7 registers for each row. It is also unrolled, so a wide window takes fewer
    # rows to compile quickly.
    rows = 8 if sums <= 72 or 80 < sums <= 112 else 4 if sums <= 256 else 2
    block = Block(
        radius=problem.radius,
        gradients=gradients,
        stages_weights=bool(gradients if problem.reduction == "none" else problem.mask),
        real_bytes=real_bytes,
        lanes=1,
        threads=_PLANAR_THREADS,
        # A volume's next rows are moments, which take twice the registers of pixels.
        rows=min(rows, 4) if problem.axes == 3 and gradients else rows,
        resident=threads // _PLANAR_THREADS,
        depth_rows=rows,
        remembers=problem.axes < 3,
    )
    # Lanes divide a block's columns among them, so the block grows to keep its halo a small part.
    for lanes in _lane_choices(problem):
        wide = replace(block, lanes=lanes, threads=threads, resident=1)
        if wide.output_columns >= _FEWEST_OUTPUT_COLUMNS:
            block = wide
            break
    choices = (
        replace(block, rows=n, remembers=b) for n in (8, 4, 2) for b in (block.remembers, False)
    )
    room = limits.room(block.resident)
    return next(each for each in choices if each.rows <= block.rows and each.shared_bytes <= room)


def _lane_choices(problem: Problem) -> list[int]:
    """How many channels might share a column, best first; none unless channels are innermost."""
    strides = (problem.layout.strides(image, "CW") for image in problem.images)
    if problem.axes == 3 or not any(0 < abs(channel) < abs(column) for channel, column in strides):
        return []
    # Each pass over the pixels reads the others' channels too, and a spare lane is wasted work.
    channels = problem.sizes[1]
    choices = range(2, min(channels, _MOST_LANES) + 1)
    return sorted(choices, key=lambda lanes: ceil_div(channels, lanes) * (lanes + 1))


def groups(problem: Problem, lanes: int) -> int:
    """The sets of planes whose blocks add to one result, or to one for each lane."""
    if problem.reduction == "plane":
        return problem.sizes[0] * ceil_div(problem.sizes[1], lanes)
    return problem.calls if problem.reduction == "none" else problem.result.size


def most_partials(problem: Problem) -> int:
    """A bound on the number of partial sums that holds for any device and strides."""
    results, lanes = problem.result.size, _MOST_LANES if problem.reduction == "plane" else 1
    return most(results, lanes * _MOST_BLOCKS) + results * depth_partials(problem)


def depth_partials(problem: Problem) -> int:
    """Those of each result that come from a volume's L1 term."""
    has_some = problem.axes == 3 and problem.has_l1 and problem.images[0].size
    return cover_depth(problem).blocks_per_result if has_some else 0


def cover_depth(problem: Problem) -> Lines:
    images, channels, depth, height, width = problem.sizes
    per_band = ceil_div(height * width, DEPTH_THREADS)
    wanted = ceil_div(_DEPTH_BLOCKS, images * channels * per_band)
    # A band also reads a window's worth of slices around it.
    length = most(ceil_div(depth, wanted), 4 * problem.radius)
    bands = ceil_div(depth, length)
    blocks = images * channels * bands * per_band
    return Lines(blocks, per_band, bands, blocks // groups(problem, 1), length)


def cover(problem: Problem, block: Block, limits: Limits) -> Tiling:
    images, channels, _, height, width = problem.sizes
    channels *= problem.slices
    slabs_per_image, sets = ceil_div(channels, block.lanes), groups(problem, block.lanes)
    slabs = images * slabs_per_image // sets
    # Pixels with no score still have a gradient, an L1 term and a part in the next level.
    every_pixel = block.gradients or problem.has_l1 or problem.reduction == "plane"
    border = 0 if every_pixel or problem.axes == 1 else problem.margin
    lead = {"valid": 0, "same": problem.radius, "reflect": block.reach}[problem.padding]
    # The columns with no score between two slabs must keep a run from touching both.
    pitch = width + 2 * lead + max(block.rows - 1 - 2 * problem.radius, 0)
    strips = ceil_div((slabs - 1) * pitch + width - 2 * border, block.output_columns)
    # A band must first fill its filters, and setting it up costs about one step.
    start_cost = 2 * block.reach + block.rows
    strip_length = height - 2 * border + start_cost
    rows = strips * strip_length - start_cost
    share = _share(rows, start_cost, sets, block, limits)
    return Tiling(
        channels=channels,
        slabs_per_image=slabs_per_image,
        slabs_per_group=slabs,
        strips=strips,
        share=share,
        strips_per_share=(share << 16) // strip_length,
        blocks_per_group=ceil_div(rows, share),
        strip_length=strip_length,
        slices=problem.slices,
        height=height,
        width=width,
        pitch=pitch,
        lead=lead,
        start=lead + border - block.reach,
        border=border,
    )


def _share(rows: int, start_cost: int, groups: int, block: Block, limits: Limits) -> int:
    """The rows for each block that finish soonest: one wave of blocks, if the groups divide it."""
    slots = limits.multiprocessors * block.resident

    def share_for(waves: int) -> int:
        blocks = most(min(waves * slots, _MOST_BLOCKS) // groups, 1)
        # Up to a whole number of steps.
        return ceil_div(ceil_div(rows, blocks) + start_cost, block.rows) * block.rows - start_cost

    def duration(share: int) -> int:
        return ceil_div(groups * ceil_div(rows, share), slots) * (share + start_cost)

    best = share_for(1)
    if groups * _FULL_WAVE <= slots:
        return best
    for share in map(share_for, range(2, 8)):
        best = where(duration(share) < duration(best), share, best)
    return best
