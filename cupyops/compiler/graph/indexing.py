"""Nodes that only move elements."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod, sqrt

import numpy as np

from cupyops.compiler.emit.builder import Builder, Point, broadcast, replaced
from cupyops.compiler.emit.indices import Index, unflatten
from cupyops.compiler.emit.ir import Place, Value, Within
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.node import Literal, Node, Operand
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.kernel import ceil_div


@dataclass(eq=False, repr=False)
class Slice(Node):
    """The input's elements from `start` on, in C order. Users write only the whole: a reshape."""

    start: int = 0

    work = 0

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return inputs[0].reshape(-1)[self.start : self.start + self.size].reshape(self.shape)

    def element(self, at: Builder, index: Point) -> Value:
        (source,), place = self.inputs, Place.of(self.start, self.shape, index)
        if source in at.in_memory:
            return at.load(source, place)
        return at.read(source, unflatten(place.offset, source.shape))

    def pulled(self, u: Node, position: int) -> Operand:
        before, after = self.start, self.inputs[0].size - self.size - self.start
        parts = [Literal((), (before,)), u, Literal((), (after,))]
        return sliced(stacked([part for part in parts if part.size]), self.inputs[0].shape)

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        return sliced(inputs[0], self.shape, self.start)


@dataclass(eq=False, repr=False)
class Stack(Node):
    """The inputs, flat and one after another. Each starts at a multiple of `alignment`, and nothing
    may read the gaps."""

    alignment: int = 1

    name = "stacked"

    @property
    def starts(self) -> list[int]:
        return starts_of([source.size for source in self.inputs], self.alignment)

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        result = np.zeros(self.shape, dtype)
        for start, array in zip(self.starts, inputs, strict=True):
            result[start : start + array.size] = array.reshape(-1)
        return result

    def element(self, at: Builder, index: Point) -> Value:
        return self._search(at, index[0], self.starts, range(len(self.inputs)))

    def _search(self, at: Builder, offset: Index, starts: list[int], among: range) -> Value:
        if len(among) == 1:
            source = self.inputs[among[0]]
            return at.read(source, unflatten(offset - starts[among[0]], source.shape))
        half, search = len(among) // 2, partial(self._search, at, offset, starts)
        before = Within(offset, offset.low - 1, starts[among[half]] - 1)
        return at.when([before], partial(search, among[:half]), partial(search, among[half:]))

    def pulled(self, u: Node, position: int) -> Operand:
        return sliced(u, self.inputs[position].shape, self.starts[position])

    def reads(self, source: Node) -> float:
        return source.size / self.size


@dataclass(eq=False, repr=False)
class Transpose(Node):
    axes: Shape

    work = 0

    @property
    def _inverse(self) -> Shape:
        return tuple(map(self.axes.index, range(len(self.axes))))

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return inputs[0].transpose(self.axes)

    def element(self, at: Builder, index: Point) -> Value:
        return at.read(self.inputs[0], [index[axis] for axis in self._inverse])

    def pulled(self, u: Node, position: int) -> Operand:
        return Transpose((u,), self.inputs[0].shape, self._inverse)


@dataclass(eq=False, repr=False)
class Flip(Node):
    axes: Shape

    name = "flipped"
    work = 0

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return np.flip(inputs[0], self.axes)

    def element(self, at: Builder, index: Point) -> Value:
        flipped = [index[axis] * -1 + (self.shape[axis] - 1) for axis in self.axes]
        return at.read(self.inputs[0], replaced(index, self.axes, flipped))

    def pulled(self, u: Node, position: int) -> Operand:
        return Flip((u,), self.shape, self.axes)


@dataclass(eq=False, repr=False)
class Broadcast(Node):
    work = 0

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], self.shape)

    def element(self, at: Builder, index: Point) -> Value:
        return at.read(self.inputs[0], broadcast(index, self.inputs[0].shape))

    def pulled(self, u: Node, position: int) -> Operand:
        return u  # `vjp` sums over the new axes

    def gain(self, device: Gpu | None) -> float:
        return sqrt(self.size / self.inputs[0].size)


@dataclass(eq=False, repr=False)
class Subsample(Node):
    steps: Shape

    name = "subsampled"
    work = 0

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return inputs[0][_every(self.steps)]

    def element(self, at: Builder, index: Point) -> Value:
        return at.read(self.inputs[0], [i * n for i, n in zip(index, self.steps, strict=True)])

    def pulled(self, u: Node, position: int) -> Operand:
        return Upsample((u,), self.inputs[0].shape, self.steps)


@dataclass(eq=False, repr=False)
class Upsample(Node):
    """The input at every `steps`th element, and zeros between."""

    steps: Shape

    name = "upsampled"
    work = 0

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        result = np.zeros(self.shape, dtype)
        result[_every(self.steps)] = inputs[0]
        return result

    def element(self, at: Builder, index: Point) -> Value:
        divided = list(map(at.divide, index, self.steps))
        source = [quotient for quotient, _ in divided]
        return at.when([exact for _, exact in divided], lambda: at.read(self.inputs[0], source))

    def pulled(self, u: Node, position: int) -> Operand:
        return Subsample((u,), self.inputs[0].shape, self.steps)

    def reads(self, source: Node) -> float:
        return 1 / prod(self.steps)


def sliced(node: Node, shape: Shape, start: int = 0) -> Node:
    if isinstance(node, Slice):
        start, node = start + node.start, node.inputs[0]
    return node if shape == node.shape else Slice((node,), shape, start)


def stacked(nodes: Sequence[Node], alignment: int = 1) -> Node:
    shape = (starts_of([node.size for node in nodes], alignment)[-1] + nodes[-1].size,)
    return Stack((*nodes,), shape, alignment) if len(nodes) > 1 else sliced(nodes[0], shape)


def starts_of(sizes: Sequence[int], alignment: int) -> list[int]:
    if alignment > 1:
        sizes = [ceil_div(size, alignment) * alignment for size in sizes]
    return [0, *accumulate(sizes[:-1])]


def moved(node: Node, axes: Sequence[int], places: Sequence[int]) -> Node:
    """Return the node with some axes in other places, as `numpy.moveaxis` does."""
    order = [axis for axis in range(len(node.shape)) if axis not in axes]
    for place, axis in zip(places, axes, strict=True):
        order.insert(place, axis)
    if isinstance(node, Transpose):
        order, node = [node.axes[axis] for axis in order], node.inputs[0]
    shape = tuple(node.shape[axis] for axis in order)
    return node if order == sorted(order) else Transpose((node,), shape, tuple(order))


def segments(node: Node, in_memory: Container[Node], start: int = 0) -> list[tuple[Node, int]]:
    """Return the nodes that lie one after another in this one, each with its offset."""
    reshapes = isinstance(node, Slice) and node.size == node.inputs[0].size
    if node in in_memory or not (reshapes or isinstance(node, Stack)):
        return [(node, start)]
    pairs = zip(node.inputs, node.starts if isinstance(node, Stack) else [0], strict=True)
    return [
        each for source, offset in pairs for each in segments(source, in_memory, start + offset)
    ]


def _every(steps: Shape) -> tuple[slice, ...]:
    return tuple(slice(None, None, step) for step in steps)
