"""How a solver lays its arrays out in one."""

from collections.abc import Hashable, Mapping
from math import prod
from typing import Any

from cupyops.compiler.emit.sizes import VECTOR, Shape
from cupyops.compiler.graph.indexing import Transpose, sliced, stacked, starts_of
from cupyops.compiler.graph.node import Leaf, Node
from cupyops.runtime.aliases import Array

# The name of a part: a variable, a term, a node, a string, or a tuple of those. It is not
# `Hashable`, since a mapping from variables must count as one from keys.
Key = Any


class Pack:
    """Arrays that lie one after another in a flat one, so that one kernel can write them all.

    Given a `grid`, which is the first axes of each, they are planar: their other axes lie first.
    """

    def __init__(
        self,
        name: str,
        shapes: Mapping[Key, Shape],
        grid: Shape = (),
        dtype: str = "",
        has_gaps: bool = False,
    ) -> None:
        """Lay the arrays out in the order of their shapes.

        With gaps, each array is aligned at any size, which saves variants of the kernels.
        """
        self.shapes, self.grid, self._alignment = dict(shapes), grid, VECTOR if has_gaps else 1
        sizes = [prod(shape) for shape in shapes.values()]
        starts = starts_of(sizes, self._alignment)
        self._starts, self.size = dict(zip(shapes, starts, strict=True)), starts[-1] + sizes[-1]
        self.leaf = Leaf((), (self.size,), name, dtype)
        self.nodes = self.parts(self.leaf)

    def parts(self, flat: Node) -> dict[Key, Node]:
        def part(key: Hashable) -> Node:
            stored, axes = self._stored(key)
            node = sliced(flat, stored, self._starts[key])
            return Transpose((node,), self.shapes[key], axes) if self.grid else node

        return {key: part(key) for key in self.shapes}

    def joined(self, parts: Mapping[Key, Node]) -> Node:
        def part(key: Hashable) -> Node:
            (stored, axes), node = self._stored(key), parts[key]
            order = tuple(map(axes.index, range(len(axes))))
            return Transpose((node,), stored, order) if self.grid else node

        return stacked([part(key) for key in self.shapes], self._alignment)

    def view(self, flat: Array, key: Hashable) -> Array:
        """Return a part of an array, after any batch axis."""
        start, (stored, axes), batch = self._starts[key], self._stored(key), flat.shape[:-1]
        array = flat[..., start : start + prod(stored)].reshape((*batch, *stored))
        return (
            array.transpose(*range(len(batch)), *[len(batch) + a for a in axes])
            if self.grid
            else array
        )

    def _stored(self, key: Hashable) -> tuple[Shape, Shape]:
        """Return an array's shape in memory, and the transpose that gives it its own."""
        channels = self.shapes[key][len(self.grid) :]
        axes = (*range(len(channels), len(self.shapes[key])), *range(len(channels)))
        return (*channels, *self.grid), axes
