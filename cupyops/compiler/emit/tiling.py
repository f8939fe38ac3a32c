"""The shape of a tile, and how its threads and shared memory are laid out."""

from math import prod
from typing import NamedTuple

from cupyops.compiler.emit.stages import Stages
from cupyops.runtime.kernel import ceil_div


class Axis(NamedTuple):
    """One axis of a tile, of `threads * patch` pixels. After the `halo` come those it stores."""

    length: int
    threads: int
    patch: int
    halo: int
    owned: int

    @property
    def side(self) -> int:
        return self.threads * self.patch

    @property
    def tiles(self) -> int:
        return ceil_div(self.length, self.owned)

    def has_tile_in(self, start: int, stop: int) -> bool:
        first = ceil_div(start + self.halo, self.owned) * self.owned - self.halo
        return first + self.side <= stop


class Tiling(NamedTuple):
    """The tiles of a kernel, which runs up to `depth` turns. `resident` blocks fit at once.

    A thread's patch is a line of pixels `along` one axis. A tile may `stream` along another: it is
    then one plane thick, and moves through the run of planes that it owns.
    """

    axes: tuple[Axis, ...]
    along: int
    depth: int
    resident: int
    stream: int | None = None

    @property
    def sides(self) -> list[Axis]:
        """The axes that it does not stream along."""
        return [axis for number, axis in enumerate(self.axes) if number != self.stream]

    @property
    def threads(self) -> int:
        return prod(axis.threads for axis in self.axes)

    @property
    def patch(self) -> int:
        return self.axes[self.along].patch

    @property
    def blocks(self) -> int:
        return prod(axis.tiles for axis in self.axes)

    def stride(self, axis: int) -> int:
        """Return how many threads lie from one to the next on an axis."""
        return prod(each.threads for each in self.axes[axis + 1 :])

    def field_starts(self, stages: Stages) -> list[int]:
        """Return where each shared value starts in shared memory, and the end. Gaps take the reads
        of the threads at the tile's edge, whose neighbours do not exist."""
        offsets = {offset for each in stages.offsets.values() for offset in each}
        steps = [(self.stride(a), axis.patch) for a, axis in enumerate(self.axes)]
        gap = max(
            sum(
                stride * ceil_div(abs(d), patch)
                for d, (stride, patch) in zip(o, steps, strict=True)
            )
            for o in offsets or [(0,) * len(steps)]
        )
        return [gap + i * (self.threads * self.patch + gap) for i in range(len(stages.offsets) + 1)]
