"""Runs a solver's graphs on one device, in one type, and perhaps on a batch of problems."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.graph.indexing import Slice, stacked
from cupyops.compiler.graph.known import Given, Known, dense
from cupyops.compiler.graph.node import Argument, Leaf, Map, Node, Operand, as_node
from cupyops.compiler.graph.rewriting import merged
from cupyops.compiler.program import Program, evaluated
from cupyops.compiler.schedule.launches import Tiles
from cupyops.proximal.solvers.pack import Key, Pack
from cupyops.runtime import spec
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu


class Machine:
    """A device, a type and a batch, for which graphs are compiled and run.

    Use it with its device current. With a `batch`, each of its arrays has that first axis, and a
    `Constant` may hold an array for each problem.
    """

    def __init__(self, device: Gpu | None, dtype: str, batch: int = 0) -> None:
        self.device, self.dtype, self.batch = device, dtype, batch
        self.epsilon, self.tiny = float(np.finfo(dtype).eps), float(np.finfo(dtype).tiny)
        self._kept: dict[Node, Known] = {}

    def program(
        self, name: str, roots: Sequence[Node], *leaves: Node, tiles: Tiles | None = None
    ) -> Program:
        return Program(name, self.separated(roots, leaves), leaves, tiles)

    def run(self, program: Program, *arrays: Array, **options: Any) -> list[Array]:
        return program(self.device, self.dtype, arrays, batch=self.batch, **options)

    def separated(self, roots: Sequence[Node], leaves: Sequence[Node]) -> list[Node]:
        """Return the graph with a leaf for each largest part that depends only on the problem's
        arrays. That is computed once, and kept until a `Constant` changes."""
        varying, needed, arrays = set(leaves), set(roots), dict[Node, set[Node] | None]()
        for node in (order := in_order(roots, but=varying)):
            if isinstance(node, Argument) or not varying.isdisjoint(node.inputs):
                varying.add(node)
                needed.update(node.inputs)
            else:
                arrays[node] = _arrays_of(node, [arrays[source] for source in node.inputs])
        for node in needed - varying - self._kept.keys():
            if (read := arrays[node]) is None or len(read) > 1:
                self._kept[node] = evaluated(node)
        return merged(roots, self._kept, order)

    def numbers(self, operands: Sequence[Operand]) -> Known:
        """Return a leaf with these scalars, which are worked out in float64."""
        if not any(isinstance(each, Node) for each in operands):
            return Given("numbers", np.array(operands, "float64"))
        root = stacked(merged([*map(as_node, operands)]))
        return evaluated(root, "numbers", "float64", self.dtype if self.device else "")

    def put(self, array: Array) -> Array:
        """Return the array dense and on this device, copying only if needed."""
        return dense(array, self.device, self.dtype)

    def empty(self, size: int, dtype: str = "") -> Array:
        shape, dtype = (self.batch, size) if self.batch else (size,), dtype or self.dtype
        return (
            self.device.empty(spec.dense(shape, dtype)) if self.device else np.empty(shape, dtype)
        )

    def packed(self, layout: Pack, parts: Mapping[Key, Array], into: Array = None) -> Array:
        """Return a flat array with those of the parts that it has a place for, and 0 elsewhere."""
        flat = self.empty(layout.size) if into is None else into
        flat.fill(0)
        for key in parts.keys() & layout.shapes.keys():
            layout.view(flat, key)[...] = self.put(parts[key])
        return flat

    def noise(self, size: int, random: np.random.Generator) -> Array:
        return self.put(random.standard_normal(size, "float32"))

    def write(self, array: Array, source: Array) -> None:
        if self.device and source.shape == array.shape:
            self.device.write(array, source)
        else:
            array[...] = source

    def read(self, array: Array) -> list[float]:
        """Return the numbers of an array, or of its first problem. This waits for the device."""
        return first_row(self.device.to_host(array) if self.device else array)


def first_row(array: np.ndarray) -> list[float]:
    return (array[0] if array.ndim > 1 else array).tolist()  # type: ignore[no-any-return]


def _arrays_of(node: Node, of_inputs: Sequence[set[Node] | None]) -> set[Node] | None:
    """Return the arrays that a node reads at its own pixel, or None if it does more than that."""
    if not node.inputs:
        return {node} if isinstance(node, Leaf) and node.shape else set()
    if None in of_inputs or not isinstance(node, Map | Slice):
        return None
    return set().union(*of_inputs)  # type: ignore[arg-type]
