"""How a solver lays its arrays out in one."""

from collections.abc import Hashable, Mapping
from itertools import accumulate
from math import prod
from typing import Any

from cupyops.proximal.nodes.indexing import Transpose, sliced, stacked
from cupyops.proximal.nodes.node import Leaf, Node
from cupyops.proximal.shapes import Shape


class Pack:
    """Arrays that lie one after another in a flat one, so that one kernel can write them all.

    Given a `grid`, which is the first axes of each, they are planar: their other axes lie first.
    """

    def __init__(self, name: str, shapes: Mapping[Any, Shape], grid: Shape = ()) -> None:
        *starts, self.size = 0, *accumulate(map(prod, shapes.values()))
        self.shapes, self.grid = dict(shapes), grid
        self._starts = dict(zip(shapes, starts, strict=True))
        self.leaf = Leaf((), (self.size,), name)
        self.nodes = self.parts(self.leaf)

    def parts(self, flat: Node) -> dict[Any, Node]:
        def part(key: Hashable) -> Node:
            stored, axes = self._stored(key)
            node = sliced(flat, stored, self._starts[key])
            return Transpose((node,), self.shapes[key], axes) if self.grid else node

        return {key: part(key) for key in self.shapes}

    def joined(self, parts: Mapping[Any, Node]) -> Node:
        assert not self.grid
        return stacked([parts[key] for key in self.shapes])

    def view(self, flat: Any, key: Hashable) -> Any:
        start, (stored, axes) = self._starts[key], self._stored(key)
        array = flat[start : start + prod(stored)].reshape(stored)
        return array.transpose(axes) if self.grid else array

    def _stored(self, key: Hashable) -> tuple[Shape, Shape]:
        """An array's shape in memory, and the transpose that gives it its own."""
        channels = self.shapes[key][len(self.grid) :]
        axes = (*range(len(channels), len(self.shapes[key])), *range(len(channels)))
        return (*channels, *self.grid), axes
