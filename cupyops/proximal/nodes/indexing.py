"""Nodes that only move elements."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from cupyops.proximal.codegen.builder import Builder, Point
from cupyops.proximal.codegen.indices import Index, unflatten
from cupyops.proximal.codegen.ir import Place, Value, Within
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.shapes import Shape


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Node):
    """The input's elements from `start` on, in C order. Users write only the whole: a reshape."""

    start: int = 0

    work = 0

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0].reshape(-1)[self.start : self.start + self.size].reshape(self.shape)

    def element(self, at: Builder, index: Point) -> Value:
        (source,), place = self.inputs, Place.of(self.start, self.shape, index)
        if source in at.in_memory:
            return at.load(source, place)
        return at.read(source, unflatten(place.offset, source.shape))

    def transposed(self, u: Node) -> Sequence[Node]:
        return [sliced(u, self.inputs[0].shape)]


@dataclass(frozen=True, eq=False, repr=False)
class Stack(Node):
    """The inputs, flat and one after another."""

    name = "stacked"

    @property
    def starts(self) -> list[int]:
        return [0, *accumulate(source.size for source in self.inputs)]

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate([array.reshape(-1) for array in inputs])

    def element(self, at: Builder, index: Point) -> Value:
        return self._search(at, index[0], self.starts, range(len(self.inputs)))

    def _search(self, at: Builder, offset: Index, starts: list[int], among: range) -> Value:
        if len(among) == 1:
            source = self.inputs[among[0]]
            return at.read(source, unflatten(offset - starts[among[0]], source.shape))
        half, search = len(among) // 2, partial(self._search, at, offset, starts)
        before = Within(offset, offset.low - 1, starts[among[half]] - 1)
        return at.when([before], partial(search, among[:half]), partial(search, among[half:]))

    def transposed(self, u: Node) -> Sequence[Node]:
        return [sliced(u, s.shape, i) for s, i in zip(self.inputs, self.starts, strict=False)]

    def reads(self, source: Node) -> float:
        return source.size / self.size


@dataclass(frozen=True, eq=False, repr=False)
class Transpose(Node):
    axes: Shape

    work = 0

    @property
    def _inverse(self) -> Shape:
        return tuple(map(self.axes.index, range(len(self.axes))))

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0].transpose(self.axes)

    def element(self, at: Builder, index: Point) -> Value:
        return at.read(self.inputs[0], [index[axis] for axis in self._inverse])

    def transposed(self, u: Node) -> Sequence[Node]:
        return [Transpose((u,), self.inputs[0].shape, self._inverse)]


@dataclass(frozen=True, eq=False, repr=False)
class Subsample(Node):
    steps: Shape

    name = "subsampled"
    work = 0

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0][_every(self.steps)]

    def element(self, at: Builder, index: Point) -> Value:
        return at.read(self.inputs[0], [i * n for i, n in zip(index, self.steps, strict=True)])

    def transposed(self, u: Node) -> Sequence[Node]:
        return [Upsample((u,), self.inputs[0].shape, self.steps)]


@dataclass(frozen=True, eq=False, repr=False)
class Upsample(Node):
    """The input at every `steps`th element, and zeros between."""

    steps: Shape

    name = "upsampled"
    work = 0

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        result = np.zeros(self.shape, dtype)
        result[_every(self.steps)] = inputs[0]
        return result

    def element(self, at: Builder, index: Point) -> Value:
        divided = list(map(at.divide, index, self.steps))
        source = [quotient for quotient, _ in divided]
        return at.when([exact for _, exact in divided], lambda: at.read(self.inputs[0], source))

    def reads(self, source: Node) -> float:
        return 1 / prod(self.steps)


def sliced(node: Node, shape: Shape, start: int = 0) -> Node:
    if isinstance(node, Slice):
        start, node = start + node.start, node.inputs[0]
    return node if shape == node.shape else Slice((node,), shape, start)


def stacked(nodes: Sequence[Node]) -> Node:
    shape = (sum(node.size for node in nodes),)
    return Stack((*nodes,), shape) if len(nodes) > 1 else sliced(nodes[0], shape)


def viewed(node: Node, in_memory: Container[Node]) -> tuple[Node, int]:
    """The node whose memory this one can share, and its offset there."""
    start = 0
    while isinstance(node, Slice) and node not in in_memory:
        start, node = start + node.start, node.inputs[0]
    return node, start


def _every(steps: Shape) -> tuple[slice, ...]:
    return tuple(slice(None, None, step) for step in steps)
