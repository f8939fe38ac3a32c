"""A sparse matrix on the leading axes, which serves gathers and warps and their transposes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from cupyops.proximal.codegen.builder import Builder, Point
from cupyops.proximal.codegen.indices import Index, flatten, unflatten
from cupyops.proximal.codegen.ir import ZERO, Value
from cupyops.proximal.data import Data
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.shapes import Shape
from cupyops.runtime.gpu import working_on


@dataclass(frozen=True, eq=False, repr=False)
class Sparse(Node):
    """Compressed rows. The last `channels` axes are not part of the matrix."""

    offsets: Data
    columns: Data
    weights: Data
    channels: int

    name = "gathered"

    @staticmethod
    def of(
        source: Node, shape: Shape, channels: int, rows: Any, columns: Data, weights: Any
    ) -> "Sparse":
        """From entries in the order of their rows. Call it with their device current."""
        count = prod(shape[: len(shape) - channels])
        offsets = columns.derived(
            columns.xp.searchsorted(rows, columns.xp.arange(count + 1)), "rows"
        )
        return Sparse(
            (source,), shape, offsets, columns, columns.derived(weights, "weights"), channels
        )

    def _pixels(self, shape: Shape) -> Shape:
        return shape[: len(shape) - self.channels]

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        sizes = [prod(self._pixels(shape)) for shape in (self.shape, inputs[0].shape)]
        indices = self.columns.on(None, "int64"), self.offsets.on(None, "int64")
        matrix = csr_array((self.weights.on(None, dtype), *indices), shape=sizes)
        return (matrix @ inputs[0].reshape(sizes[1], -1)).reshape(self.shape)  # type: ignore[no-any-return]

    def element(self, at: Builder, index: Point) -> Value:
        (source,), (entries,) = self.inputs, self.columns.shape
        if not entries:
            return ZERO
        pixels, source_pixels = self._pixels(self.shape), self._pixels(source.shape)
        row, channel = flatten(index[: len(pixels)], pixels), index[len(pixels) :]

        def term(entry: Index) -> Value:
            column = at.entry(self.columns, entry, prod(source_pixels) - 1)
            place = (*unflatten(column, source_pixels), *channel)
            return at.coefficient(self.weights, [entry]) * at.read(source, place)

        start, stop = (at.entry(self.offsets, row + i, entries) for i in (0, 1))
        return at.run_total(self.name, start, stop, term)

    def _rows(self) -> Any:
        xp = self.offsets.xp
        return xp.searchsorted(self.offsets.array, xp.arange(*self.columns.shape), "right") - 1

    def transposed(self, u: Node) -> Sequence[Node]:
        with working_on(self.columns.device):
            order = self.columns.xp.argsort(self.columns.array, kind="stable")
            entries = self.columns.array[order], self.columns.derived(self._rows()[order])
            shape = self.inputs[0].shape
            return [Sparse.of(u, shape, self.channels, *entries, self.weights.array[order])]

    def gain(self) -> float:
        """Schur's bound. No weight is negative."""
        if not self.columns.array.size:
            return 0.0
        with working_on(self.columns.device):
            lines = self._rows(), self.columns.array
            sums = [float(self.columns.xp.bincount(i, self.weights.array).max()) for i in lines]
        return float(prod(sums) ** 0.5)

    def reads(self, source: Node) -> float:
        return self.columns.shape[0] / prod(self._pixels(self.shape))


def gather(source: Node, indices: Data) -> Node:
    """The elements at `indices`, of shape (axes, ...), and 0 for those outside."""
    with working_on(indices.device):
        places = indices.array.reshape(len(source.shape), -1, 1)
        weights = indices.xp.ones(places.shape[1:])
        return _sampling(source, indices.shape[1:], list(places), weights, indices)


def warp(source: Node, shape: Shape, matrix: Data) -> Node:
    """Bilinear samples of the first two axes at `matrix @ (row, column, 1)`, made Euclidean."""
    xp = matrix.xp
    with working_on(matrix.device), np.errstate(all="ignore"):
        grid = xp.indices(shape[:2], "float64").reshape(2, -1, 1)
        *point, depth = (h[0] * grid[0] + h[1] * grid[1] + h[2] for h in matrix.array)
        places, weights = [], 1
        for coordinate, corners in zip(point, ([0, 0, 1, 1], [0, 1, 0, 1]), strict=True):
            exact = coordinate / depth
            places.append(xp.floor(exact) + xp.asarray(corners))
            weights = weights * (1 - abs(exact - places[-1]))
        return _sampling(source, shape, places, weights, matrix)


def _sampling(source: Node, shape: Shape, places: list[Any], weights: Any, origin: Data) -> Node:
    """`weights` has a row for each pixel, and `places` the same for each of the source's axes."""
    kept = weights > 0
    for place, n in zip(places, source.shape, strict=False):
        kept &= (place >= 0) & (place < n)
    columns = 0
    for place, n in zip(places, source.shape, strict=False):
        columns = columns * n + place[kept].astype("int64")
    rows, _ = origin.xp.nonzero(kept)
    channels = len(source.shape) - len(places)
    return Sparse.of(
        source, shape, channels, rows, origin.derived(columns, "columns"), weights[kept]
    )
