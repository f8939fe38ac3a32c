"""How a problem's arrays are cut into chunks, and the window in which each chunk iterates.

A window is the volume with all that is far from the chunk left out. One that wraps around keeps
both ends of the axis, in their order. So its borders are the volume's own, and any mixture of
periodic and other operators is right there. What goes wrong at the other edges stays in the halo.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

from cupyops.compiler.emit.sizes import Shape
from cupyops.runtime.kernel import ceil_div

# A chunk's number along each cut.
Position = tuple[int, ...]


class Line(NamedTuple):
    """The axis of an array that runs along a cut. Element i lies at point `i * step`."""

    axis: int
    length: int
    step: int


class Extent(NamedTuple):
    """An array's shape, and its line for each cut, or None where all chunks share it."""

    shape: Shape
    lines: tuple[Line | None, ...]


@dataclass(frozen=True)
class Cut:
    """An axis of the volume that has several chunks. Its lengths count points."""

    edges: tuple[int, ...]  # of the chunks, from 0 to the end
    reach: int  # how far an error spreads in one iteration
    margin: int  # how far it starts from a window's edge
    unit: int  # which every step divides, so a window leaves out whole multiples of it
    wraps: bool
    halo: int = 0

    @property
    def count(self) -> int:
        return len(self.edges) - 1

    def owned(self, i: int, line: Line) -> range:
        """Return a chunk's elements. The last chunk also has any beyond the volume's end."""
        start, stop = (min(ceil_div(e, line.step), line.length) for e in self.edges[i : i + 2])
        return range(start, line.length if i == self.count - 1 else stop)

    def window(self, i: int, line: Line) -> list[range]:
        """Return the elements of a chunk's window, as one run or two."""
        *first, last = self.points[i]
        stop = line.length - (self.edges[-1] - last.stop) // line.step
        runs = [range(run.stop // line.step) for run in first]
        return [*runs, range(last.start // line.step, stop)]

    def offset(self, i: int, line: Line, element: int) -> int:
        """Return where an element lies in a chunk's window."""
        *first, last = self.window(i, line)
        return element if element < last.start else element - last.start + sum(map(len, first))

    def neighbours(self, i: int, lines: Iterable[Line]) -> list[int]:
        """Return the other chunks that own a part of that window."""
        found: set[int] = set()
        for line in lines:
            for run in self.window(i, line):
                first, last = (self._owner(run[k] * line.step) for k in (0, -1))
                found.update(range(first, last + 1))
        return sorted(found - {i})

    @cached_property
    def points(self) -> list[list[range]]:
        """Each chunk's window."""
        return [self._points(i) for i in range(self.count)]

    def _owner(self, point: int) -> int:
        return min(bisect_right(self.edges, point), self.count) - 1

    def _points(self, i: int) -> list[range]:
        n, unit = self.edges[-1], self.unit
        start, stop = self.edges[i] - self.halo, self.edges[i + 1] + self.halo
        if not self.wraps or (start >= 0 and stop <= n):
            front, back = (max(each, 0) // unit * unit for each in (start, n - stop))
            dropped = self._dropped(front + back)
            front = min(front, dropped)
            return [range(front, n - (dropped - front))]
        # The second run is long enough to hold an element of every array, even of a shorter one.
        end, again = ceil_div(stop % n, unit) * unit, min(start % n, n - self.halo)
        if stop - start >= n or not (gap := self._dropped((again - end) // unit * unit)):
            return [range(n)]
        return [range(end), range(end + gap, n)]

    def _dropped(self, most: int) -> int:
        """Return how many points to leave out. Around a period, the rest is a length on which
        Fourier transforms are fast."""
        from scipy.fft import next_fast_len

        for count in range(most, 0, -self.unit):
            if not self.wraps or next_fast_len(rest := self.edges[-1] - count, True) == rest:
                return count
        return 0


@dataclass(frozen=True)
class Grid:
    cuts: tuple[Cut, ...]

    @cached_property
    def positions(self) -> list[Position]:
        return [*product(*[range(cut.count) for cut in self.cuts])]

    def with_halos(self, turns: int) -> "Grid":
        """Return the grid with halos that last for so many iterations."""
        return Grid(tuple(replace(c, halo=turns * c.reach + c.margin) for c in self.cuts))

    def neighbours(self, extents: Sequence[Extent]) -> list[list[list[int]]]:
        """Return `Cut.neighbours` for these arrays, by the cut and then by the chunk."""
        lines = [{line for e in extents if (line := e.lines[c])} for c in range(len(self.cuts))]
        return [
            [cut.neighbours(i, own) for i in range(cut.count)]
            for cut, own in zip(self.cuts, lines, strict=True)
        ]

    def along(self, position: Position, extent: Extent) -> Iterator[tuple[Cut, int, Line]]:
        """Yield each cut of an array, with the chunk's number and the array's line there."""
        for cut, i, line in zip(self.cuts, position, extent.lines, strict=True):
            if line:
                yield cut, i, line

    def shape(self, position: Position, extent: Extent) -> Shape:
        """Return an array's shape in a chunk's window."""
        shape = [*extent.shape]
        for cut, i, line in self.along(position, extent):
            shape[line.axis] = sum(map(len, cut.window(i, line)))
        return (*shape,)

    def box(self, position: Position, extent: Extent) -> tuple[slice, ...]:
        """Return where a chunk's own elements of an array lie in its window."""
        box = [slice(None)] * len(extent.shape)
        for cut, i, line in self.along(position, extent):
            owned = cut.owned(i, line)
            start = cut.offset(i, line, owned.start)
            box[line.axis] = slice(start, start + len(owned))
        return (*box,)

    def in_halos(self, extent: Extent) -> int:
        """Return how many elements of an array all the halos hold together."""
        shape = [*extent.shape]
        for cut, _, line in self.along(self.positions[0], extent):
            shape[line.axis] = sum(len(r) for i in range(cut.count) for r in cut.window(i, line))
        return prod(shape) - prod(extent.shape)
