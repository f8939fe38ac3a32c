"""Nodes that cut an array's margins off, or give it new ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cupyops.compiler.emit.builder import Builder, Point, replaced
from cupyops.compiler.emit.indices import Index
from cupyops.compiler.emit.ir import ZERO, Value, Within
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.node import Node, Operand
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.kernel import ceil_div

MODES = ("constant", "edge", "wrap", "reflect", "symmetric")  # as in `numpy.pad`


@dataclass(eq=False, repr=False)
class Shifted(Node):
    """Of its input and itself, the smaller lies in the larger from `starts` on. Those are sizes."""

    starts: Shape

    work = 0


@dataclass(eq=False, repr=False)
class Crop(Shifted):
    name = "cropped"

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return inputs[0][_box(self.starts, self.shape)]

    def element(self, at: Builder, index: Point) -> Value:
        return at.read(self.inputs[0], [i + n for i, n in zip(index, self.starts, strict=True)])

    def pulled(self, u: Node, position: int) -> Operand:
        return Embed((u,), self.inputs[0].shape, self.starts)


@dataclass(eq=False, repr=False)
class Embed(Shifted):
    """The input among zeros."""

    name = "embedded"

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        result = np.zeros(self.shape, dtype)
        result[_box(self.starts, inputs[0].shape)] = inputs[0]
        return result

    def element(self, at: Builder, index: Point) -> Value:
        (source,), place = self.inputs, [i - n for i, n in zip(index, self.starts, strict=True)]
        conditions = [at.inside(i, 0, n - 1) for i, n in zip(place, source.shape, strict=True)]
        return at.when(conditions, partial(at.read, source, place))

    def pulled(self, u: Node, position: int) -> Operand:
        return Crop((u,), self.inputs[0].shape, self.starts)

    def reads(self, source: Node) -> float:
        return source.size / self.size


@dataclass(eq=False, repr=False)
class Pad(Shifted):
    """The input with margins on one axis, which repeat its elements."""

    axis: int
    mode: str

    name = "padded"

    def _sources(self) -> np.ndarray:
        n, before = self.inputs[0].shape[self.axis], self.starts[self.axis]
        return sources(n, before, self.shape[self.axis] - n - before, self.mode)

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return inputs[0].take(self._sources(), self.axis)

    def element(self, at: Builder, index: Point) -> Value:
        (source,), axis = self.inputs, self.axis
        i, n = index[axis] - self.starts[axis], source.shape[axis]
        if self.mode in ("edge", "wrap"):
            place = at.clamp(i, n) if self.mode == "edge" else at.wrap(i, n)
        else:
            place = at.mirror(i, n, repeats_edge=self.mode == "symmetric")
        return at.read(source, replaced(index, [axis], [place]))

    def pulled(self, u: Node, position: int) -> Operand:
        return Fold((u,), self.inputs[0].shape, *self.fields)

    def gain(self, device: Gpu | None) -> float:
        return float(np.bincount(self._sources()).max() ** 0.5)

    def reads(self, source: Node) -> float:
        return source.size / self.size  # which leaves out the margins, as they are thin


@dataclass(eq=False, repr=False)
class Fold(Shifted):
    """The transpose of `Pad`: each element of the margins is added to the one that it repeats."""

    axis: int
    mode: str

    name = "folded"

    @property
    def _lengths(self) -> tuple[int, int, int]:
        """The lengths of the axis itself, and of the margins before and after it."""
        n, before = self.shape[self.axis], self.starts[self.axis]
        return n, before, self.inputs[0].shape[self.axis] - n - before

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        n, before, _ = self._lengths
        return folded(inputs[0], self.axis, sources(*self._lengths, self.mode), n, before)

    def element(self, at: Builder, index: Point) -> Value:
        (n, before, after), i = self._lengths, index[self.axis]

        def read(place: Index) -> Value:
            return at.read(self.inputs[0], replaced(index, [self.axis], [place + before]))

        def margin(first: int, length: int) -> Value:
            return at.total(self.name, [length], lambda step: read(step[0] + first))

        if self.mode == "edge":
            if at.is_inside(i, 1, n - 2):
                return read(i)
            margins = (0, -before, before), (n - 1, n, after)
            sums = [at.when([Within(i, e, e)], partial(margin, a, m)) for e, a, m in margins if m]
            return sum(sums, read(i))

        # Only elements near the ends have more than one copy.
        skipped = int(self.mode == "reflect")
        near = (after, before) if self.mode == "wrap" else (before + skipped, after + skipped)
        if at.is_inside(i, near[0], n - 1 - near[1]):
            return read(i)
        period, result = n if self.mode == "wrap" else 2 * (n - skipped), ZERO
        copies = [(i, list[Within]())]
        if self.mode != "wrap":
            copies.append((i * -1 + (skipped - 1), [Within(i, skipped, n - 1 - skipped)]))
        for turn in range(-ceil_div(before, period), ceil_div(after, period) + 2):
            for copy, conditions in copies:
                place = copy + turn * period
                exists = Within(place, -before, n - 1 + after)
                result += at.when([*conditions, exists], partial(read, place))
        return result

    def pulled(self, u: Node, position: int) -> Operand:
        return Pad((u,), self.inputs[0].shape, *self.fields)

    @property
    def calls(self) -> int:
        n, before, after = self._lengths
        return 3 + (before + after if self.mode == "edge" else (before + after) // n)

    def reads(self, source: Node) -> float:
        return 1


def cropped(x: Node, starts: Sequence[int], shape: Sequence[int]) -> Node:
    return x if (*shape,) == x.shape else Crop((x,), (*shape,), (*starts,))


def padded(x: Node, widths: Sequence[Sequence[int]], mode: str = "constant") -> Node:
    """Return `numpy.pad` of a node, given the two widths for each axis."""
    shape = tuple(n + sum(each) for n, each in zip(x.shape, widths, strict=True))
    if mode == "constant":
        return x if shape == x.shape else Embed((x,), shape, tuple(each[0] for each in widths))
    for axis, n in enumerate(x.shape):
        if n < shape[axis]:
            starts = tuple(widths[a][0] if a == axis else 0 for a in range(len(shape)))
            wider = (*shape[: axis + 1], *x.shape[axis + 1 :])
            x = Pad((x,), wider, starts, axis, mode if n > 1 else "edge")
    return x


def sources(n: int, before: int, after: int, mode: str) -> np.ndarray:
    """Return the index of the element at each place of a padded axis."""
    places = np.arange(-before, n + after)
    if mode == "edge" or n == 1:
        return places.clip(0, n - 1)
    if mode == "wrap":
        return places % n
    last = 2 * n - (2 if mode == "reflect" else 1)
    places %= last + 1 if mode == "symmetric" else last
    return np.where(places < n, places, last - places)


def folded(array: np.ndarray, axis: int, places: np.ndarray, n: int, before: int) -> np.ndarray:
    """Return the transpose of padding one axis, whose `sources` are `places`."""
    lines = np.moveaxis(array, axis, 0)
    result = lines[before : before + n].copy(order="K")
    for place in (*range(before), *range(before + n, len(lines))):
        result[places[place]] += lines[place]
    return np.moveaxis(result, 0, axis)


def _box(starts: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + n) for start, n in zip(starts, shape, strict=True))
