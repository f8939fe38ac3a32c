"""The shape of SSIM's blocks, and how they cover the images (kernels_cu/ssim/strip.cuh)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cupyops.ops.ssim.call import SsimCall
from cupyops.runtime.kernel import REGISTERS, WARP, Limits, ceil_div
from cupyops.runtime.spec import item_size
from cupyops.runtime.symbols import most, where

DEPTH_THREADS = 128

_DEPTH_BLOCKS = 1024  # at least, if the volumes are deep enough
_PLANAR_THREADS = 256
_MOST_LANES = 5
_FEWEST_OUTPUT_COLUMNS = 32
_MOST_SUMS = 240  # that the vertical filters can keep in a thread's 255 registers
_MOST_BLOCKS = 2048  # unless there are more groups than this
_FULL_WAVE = 32  # blocks for each group, at which a wave leaves few multiprocessors idle


@dataclass(frozen=True)
class Block:
    """The compile-time shape of a block. It does not depend on the images' height or width."""

    radius_y: int
    radius_x: int
    gradients: int
    totals: int  # that a thread keeps: of the scores, and perhaps of the L1 term
    stages_weights: bool  # whether a mask or an upstream gradient passes through shared memory
    real_bytes: int
    lanes: int
    threads: int
    rows: int
    resident: int  # how many share a multiprocessor
    depth_rows: int  # the slices in a step of the passes along a volume's depth
    remembers: bool  # whether it keeps pixels in shared memory until their gradients are ready

    @property
    def reach_y(self) -> int:
        """How far an output's inputs lie above or below it."""
        return self.radius_y * (2 if self.gradients else 1)

    @property
    def reach_x(self) -> int:
        return self.radius_x * (2 if self.gradients else 1)

    @property
    def history(self) -> int:
        return ceil_div(self.reach_y, self.rows) + 1 if self.remembers and self.gradients else 0

    @property
    def columns(self) -> int:
        """The columns of a strip: those that have a thread, and whose scores the runs cover."""
        runs = self.threads // (self.rows * self.lanes)
        return min(self.threads // self.lanes, runs * self.rows + 2 * self.radius_x)

    @property
    def output_columns(self) -> int:
        return self.columns - 2 * self.reach_x

    @property
    def tile_pitch(self) -> int:
        """Room for all that the last run reads. Odd, to avoid bank conflicts."""
        runs = ceil_div(self.threads, self.rows * self.lanes)
        return (runs * self.rows + self.radius_x + self.reach_x) * self.lanes | 1

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's struct Shared, which the kernel asserts."""
        tile = self.tile_pitch * 4
        history = max(self.history * self.threads, 1) * 2
        weights = self.tile_pitch if self.stages_weights else 1
        per_thread = self.totals * 8 + 2 * 4 + 12  # with two keys and a note
        warp_sums, factors = (self.lanes + self.totals - 1) * WARP * 8, 32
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
    border_y: int
    border_x: int


class Lines(NamedTuple):
    """A count of blocks, and then the members of struct Depth in kernels_cu/ssim/ssim_depth.cuh."""

    blocks: int
    blocks_per_band: int
    bands: int
    blocks_per_result: int
    band_length: int


def for_kernels(call: SsimCall, gradients: int) -> SsimCall:
    """Return the call as the kernels take it. If a plane's two vertical filters do not fit in one
    thread, each gets a pass of its own, as along a volume's depth."""
    fits = _sums(call.radii[1], gradients, item_size(call.real)) <= _MOST_SUMS
    return call if fits or call.is_volume or not gradients else call.with_rows_as_slices()


def choose_block(call: SsimCall, gradients: int, limits: Limits) -> Block:
    real_bytes = item_size(call.real)
    radius_z, radius_y, radius_x = call.radii
    registers, rows = _registers_and_rows(radius_y, gradients, real_bytes)
    # The horizontal filters need no registers, but count for the size of the code.
    rows = min(rows, _registers_and_rows((radius_y + radius_x) // 2, gradients, real_bytes)[1])
    threads = REGISTERS // registers
    block = Block(
        radius_y=radius_y,
        radius_x=radius_x,
        gradients=gradients,
        totals=2 if call.has_l1 else 1,
        stages_weights=bool(gradients if call.reduction == "none" else call.weighs),
        real_bytes=real_bytes,
        lanes=1,
        threads=_PLANAR_THREADS,
        # A volume's next rows are moments, which take twice the registers of pixels.
        rows=min(rows, 4) if call.is_volume and gradients else rows,
        resident=threads // _PLANAR_THREADS,
        depth_rows=_registers_and_rows(radius_z, gradients, real_bytes)[1],
        remembers=not call.is_volume,
    )
    # The block grows to keep its halo a small part: of a lane's columns, or under a wide window.
    lanes = _lane_choices(call)
    if 3 * block.output_columns < 2 * block.columns:
        lanes.append(1)
    wide = [replace(block, lanes=n, threads=threads, resident=1) for n in lanes]
    shapes = [each for each in wide if each.output_columns >= _FEWEST_OUTPUT_COLUMNS]
    choices = (
        replace(shape, rows=rows, remembers=remembers)
        for shape in (*shapes, block, replace(block, resident=1))
        for rows in (8, 4, 2)
        for remembers in (block.remembers, False)
        if rows <= block.rows
    )
    return next(each for each in choices if each.shared_bytes <= limits.room(each.resident))


def _sums(radius: int, gradients: int, real_bytes: int) -> int:
    """Return the registers that hold the vertical filters' unfinished sums."""
    return 2 * radius * (4, 7, 8)[gradients] * real_bytes // 4


def _registers_and_rows(radius: int, gradients: int, real_bytes: int) -> tuple[int, int]:
    """Return a thread's registers, and the rows that it takes in one step."""
    sums = _sums(radius, gradients, real_bytes)
    # A step needs some 7 registers for each row. It is also unrolled, so a wide window takes fewer
    # rows to compile quickly.
    rows = 8 if sums <= 72 or 80 < sums <= 112 else 4 if sums <= 256 else 2
    return 128 if sums <= 80 else 256, rows


def _lane_choices(call: SsimCall) -> list[int]:
    """Return how many channels might share a column, best first, if channels are innermost."""
    strides = (call.layout.strides(image, "CW") for image in call.images)
    if call.is_volume or not any(0 < abs(channel) < abs(column) for channel, column in strides):
        return []
    # Each pass over the pixels reads the others' channels too, and a spare lane is wasted work.
    channels = call.sizes[1]
    choices = range(2, min(channels, _MOST_LANES) + 1)
    return sorted(choices, key=lambda lanes: ceil_div(channels, lanes) * (lanes + 1))


def groups(call: SsimCall, lanes: int) -> int:
    """Count the sets of planes whose blocks add to one result, or to one for each lane."""
    if call.reduction == "plane":
        return call.sizes[0] * ceil_div(call.sizes[1], lanes)
    return call.calls if call.reduction == "none" else call.result.size


def most_partials(call: SsimCall, gradients: int) -> int:
    """Return a bound on the number of partial sums that holds for any device and strides."""
    results, lanes = call.result.size, _MOST_LANES if call.reduction == "plane" else 1
    return most(results, lanes * _MOST_BLOCKS) + results * depth_partials(
        for_kernels(call, gradients)
    )


def depth_partials(call: SsimCall) -> int:
    """Count the partial sums of each result that come from a volume's L1 term."""
    has_some = call.is_volume and call.has_l1 and call.images[0].size
    return cover_depth(call).blocks_per_result if has_some else 0


def cover_depth(call: SsimCall) -> Lines:
    images, channels, depth, height, width = call.sizes
    per_band = ceil_div(height * width, DEPTH_THREADS)
    wanted = ceil_div(_DEPTH_BLOCKS, images * channels * per_band)
    # A band also reads a window's worth of slices around it.
    length = most(ceil_div(depth, wanted), max(4 * call.radii[0], 1))
    bands = ceil_div(depth, length)
    blocks = images * channels * bands * per_band
    return Lines(blocks, per_band, bands, blocks // groups(call, 1), length)


def cover(call: SsimCall, block: Block, limits: Limits) -> Tiling:
    images, channels, slices, height, width = call.layout.sizes(call.plane_shape, call.plane_axes)
    channels *= slices
    slabs_per_image, sets = ceil_div(channels, block.lanes), groups(call, block.lanes)
    slabs = images * slabs_per_image // sets
    # Pixels with no score still have a gradient, an L1 term and a part in the next level.
    every_pixel = block.gradients or call.has_l1 or call.reduction == "plane"
    _, border_y, border_x = (0, 0, 0) if every_pixel else call.margins
    lead = {"valid": 0, "same": block.radius_x, "reflect": block.reach_x}[call.padding]
    # The columns with no score between two slabs must keep a run from touching both.
    pitch = width + 2 * lead + max(block.rows - 1 - 2 * block.radius_x, 0)
    strips = ceil_div((slabs - 1) * pitch + width - 2 * border_x, block.output_columns)
    # A band must first fill its filters, and setting it up costs about one step.
    start_cost = 2 * block.reach_y + block.rows
    strip_length = height - 2 * border_y + start_cost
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
        slices=slices,
        height=height,
        width=width,
        pitch=pitch,
        lead=lead,
        start=lead + border_x - block.reach_x,
        border_y=border_y,
        border_x=border_x,
    )


def _share(rows: int, start_cost: int, groups: int, block: Block, limits: Limits) -> int:
    """Return the rows for each block that finish soonest: one wave, if the groups divide it."""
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
