"""How the kernels' blocks cover an image and its window; see kernels_cu/bilateral/window.cuh."""

from itertools import product
from math import prod
from typing import Literal, NamedTuple

from cupyops.ops.bilateral.call import BilateralCall, Wanted
from cupyops.runtime.kernel import WARP, Limits, ceil_div
from cupyops.runtime.spec import item_size

_SHORT_SIDE = 16
_MOST_IN_GROUP = 4
_MOST_PLAIN_TAPS = 512  # of a window whose sums are taken in one go
_STATE_REGISTERS = 88  # for a run's own pixels, its sums and the pixels under it
_UNROLLED_INSTRUCTIONS = 1400
_UNROLLED_PLANE = 2400  # instructions; it pays only in a volume's forward pass
_LEAST_SHARED_BYTES = 64 * 1024  # of any GPU
_USUAL_ROOM = 113 * 1024  # for each of two blocks, on the GPUs that the shapes are tuned for
_REDUCTION_BYTES = 4 * WARP * 8

Triple = tuple[int, int, int]

# The window's planes that a launch walks. An output's own plane is among those ahead.
Part = Literal["whole", "ahead", "behind"]


class Block(NamedTuple):
    """A block's shape, which does not depend on the GPU. Triples are the kernel's z, y and x."""

    axes: tuple[int, ...]  # the indices, among the spatial axes, of the kernel's last ones
    radii: Triple
    planes: tuple[int, int]  # the offsets of the first and the last that it walks
    group: int
    words: int
    word_bytes: int
    alignment: int
    run: int
    unroll: int
    unrolls_rows: bool  # whether it should, if all a plane's rows are in one stage
    long_sums: bool
    lean: bool  # whether a thread needs so few registers that more blocks could be resident
    warps: Triple
    patch_width: int  # of a warp's outputs

    @property
    def outputs(self) -> Triple:
        patch_height = self.run * WARP // self.patch_width
        return self.warps[0], self.warps[1] * patch_height, self.warps[2] * self.patch_width

    @property
    def widths(self) -> tuple[int, int]:
        """The planes and rows of the window to load, which include the outputs' own."""
        return max(self.planes[1], 0) - self.planes[0] + 1, 2 * self.radii[1] + 1

    @property
    def threads(self) -> int:
        return prod(self.warps) * WARP

    def shared_bytes(self, stage: tuple[int, int]) -> int:
        planes, rows, columns = self.outputs
        pixels = (planes + stage[0] - 1) * (rows + stage[1] - 1) * (columns + 2 * self.radii[2] | 1)
        return max(pixels * self.words * self.word_bytes, _REDUCTION_BYTES)


def choose_block(call: BilateralCall, wanted: Wanted | None, part: Part = "whole") -> Block:
    """Return the block for the forward pass, or for a backward pass that computes `wanted`."""
    # Lanes lie along the kernel's x and y, so a short side would leave most of them idle there.
    sides = [call.x.shape[axis] for axis in call.layout.spatial]
    axes = tuple(sorted(range(len(sides)), key=lambda axis: min(sides[axis], _SHORT_SIDE)))
    z, y, x = (0, 0, *(call.radii[axis] for axis in axes))[-3:]

    guides = int(call.guide_channels)
    groups = ceil_div(call.channels, _MOST_IN_GROUP)
    group = guides if call.self_guided else int(ceil_div(call.channels, groups))
    words, own, sums, cost = _needs(call, wanted, guides, group)
    long_sums = (2 * z + 1) * (2 * y + 1) * (2 * x + 1) > _MOST_PLAIN_TAPS
    size = item_size(call.real)
    # float64 counts for more than twice, since its exponential needs many registers too.
    registers = (own + words + sums * (2 if long_sums else 1)) * (4 if size == 8 else 1)
    run = next((n for n in (8, 4, 2) if n * registers <= _STATE_REGISTERS), 1)
    if size == 8:
        cost += 40  # for the exponential

    # A pixel is an odd number of the widest loads that fit it, or lanes would meet in a bank.
    if words * size % 32 == 0:
        words += 16 // size
    alignment = min(words * size & -(words * size), 16)
    # A square patch has the least halo. Its 16 rows meet in no bank if loads take 8 bytes or more.
    patch_width = WARP // 2 if z and run == 8 and alignment >= 8 else WARP
    if z:
        warps = (8, 1, 1) if run == 8 else (4, 2, 1)
    elif y or len(sides) > 1:
        warps = (1, 4, 1) if run == 8 else (1, 8, 1)
    else:
        run, warps = 1, (1, 1, 8)
    unroll = max(_UNROLLED_INSTRUCTIONS // (run * cost * (2 if wanted else 1)), 1)
    plane = (2 * y + 1) * (2 * x + 1) * run * cost
    lean = run * registers <= _STATE_REGISTERS // 2 and run == 8
    block = Block(
        axes,
        (z, y, x),
        (0 if part == "ahead" else -z, -1 if part == "behind" else z),
        group,
        words,
        size,
        alignment,
        run,
        unroll,
        z > 0 and not wanted and plane <= _UNROLLED_PLANE,
        long_sums,
        lean,
        warps,
        patch_width,
    )
    # Fewer planes are better than a second stage, which loads most of them again.
    if warps[0] == 8:
        thinner = (block._replace(warps=(planes, 1, 1)) for planes in (8, 7, 6))
        block = next((b for b in thinner if b.shared_bytes(b.widths) <= _USUAL_ROOM), block)
    while block.threads > WARP and block.shared_bytes((1, 1)) > _LEAST_SHARED_BYTES:
        most = block.warps.index(max(block.warps))
        z, y, x = (n // 2 if i == most else n for i, n in enumerate(block.warps))
        block = block._replace(warps=(z, y, x))
    return block


def _needs(
    call: BilateralCall, wanted: Wanted | None, guides: int, group: int
) -> tuple[int, int, int, int]:
    """Return the words in a pixel; those of an output's own pixel that it uses; its sums; and
    roughly the instructions for a tap."""
    x = 0 if call.self_guided else group
    weight = 2 * guides + 2
    if wanted is None:
        return guides + x, guides, group + 1, weight + group + 1
    sums = (group if wanted.x else 0) + (guides if wanted.guide else 0)
    if not any(wanted[1:]):
        return guides + group, guides, sums, weight + sums
    words = guides + x + 2 * group
    return words, words, sums, weight + sums + 4 * group + 1


def resident_blocks(block: Block, shared_bytes: int, limits: Limits) -> int:
    """Return how many blocks a multiprocessor should hold, which sets a thread's registers."""
    threads = 768 if block.lean else 512 if block.run > 1 else 256
    return max(min(threads // block.threads, limits.fitting(shared_bytes)), 1)


def choose_stage(call: BilateralCall, block: Block, limits: Limits) -> tuple[int, int]:
    """Return the planes and rows of the window that a stage takes: those that load the fewest
    pixels, and leave room for a second block to compute while this one loads."""
    least = block.shared_bytes((1, 1))
    if least > limits.shared_per_block:
        raise ValueError(
            f"A radius of {block.radii[2]} with {call.guide_channels} channels in the guide "
            f"needs {least} bytes of shared memory in {call.real}, but this GPU has "
            f"{limits.shared_per_block}. Use a smaller radius, fewer channels or float32."
        )
    room = max(limits.room(2), least)
    widths = block.widths
    even = [sorted({ceil_div(width, n) for n in range(1, width + 1)}) for width in widths]
    return min(
        (stage for stage in product(even[0], even[1]) if block.shared_bytes(stage) <= room),
        key=lambda stage: block.shared_bytes(stage) * prod(map(ceil_div, widths, stage)),
    )
