"""Complex arrays, which a graph holds as real ones with a last axis of 2: pairs.

The real inner product of pairs is Re⟨a, b⟩, so a transpose conjugates with no rule of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cupyops.compiler.emit.builder import Builder, Point, broadcast
from cupyops.compiler.emit.indices import Index
from cupyops.compiler.emit.ir import Value, Within
from cupyops.compiler.graph.borders import cropped, padded
from cupyops.compiler.graph.indexing import Broadcast, moved, sliced
from cupyops.compiler.graph.known import Given, Known, dense, fixed
from cupyops.compiler.graph.node import Node, Operand
from cupyops.runtime import arrays as interchange
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu

COMPLEX = {"float32": "complex64", "float64": "complex128"}


@dataclass(eq=False, repr=False)
class ComplexProduct(Node):
    """The first input times the second, which broadcasts, or times its conjugate."""

    conjugates: bool = False

    name = "product"
    is_elementwise = True

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        x, w = (np.ascontiguousarray(each, dtype).view(COMPLEX[dtype]) for each in inputs)
        return np.ascontiguousarray(x * (w.conj() if self.conjugates else w)).view(dtype)

    def element(self, at: Builder, index: Point) -> Value:
        (a, b), (c, d) = (
            [at.read(node, broadcast((*index[:-1], Index.of(i)), node.shape)) for i in (0, 1)]
            for node in self.inputs
        )
        d = -d if self.conjugates else d
        return at.when([Within(index[-1], 0, 0)], lambda: a * c - b * d, lambda: a * d + b * c)

    def pulled(self, u: Node, position: int) -> Operand:
        x, w = self.inputs
        if position == 0:
            return ComplexProduct((u, w), self.shape, not self.conjugates)
        return ComplexProduct((x, u) if self.conjugates else (u, x), self.shape, True)


def promoted(x: Node) -> Node:
    """Return a real node as pairs."""
    if isinstance(x, Broadcast):  # which stays on top, where a product's gain can see it
        return Broadcast((promoted(x.inputs[0]),), (*x.shape, 2))
    return padded(sliced(x, (*x.shape, 1)), [(0, 0)] * len(x.shape) + [(0, 1)])


def part(z: Node, position: int) -> Node:
    """Return the real part for position 0, and the imaginary one for 1."""
    shape = z.shape[:-1]
    return sliced(cropped(z, [0] * len(shape) + [position], (*shape, 1)), shape)


def conjugated(z: Node) -> Node:
    return fixed("signs", np.array([1.0, -1.0])) * z


def turned(z: Node, factors: Array) -> Node:
    """Return the product with complex numbers of the host's that never change."""
    return ComplexProduct((z, fixed("phases", paired(factors, None, "float64"))), z.shape)


def on_each_part(x: Node, is_complex: bool, operator: Callable[[Node], Node]) -> Node:
    """Apply a real operator of the last axes, for which the two parts of pairs are a batch."""
    if not is_complex:
        return operator(x)
    result = operator(moved(x, [len(x.shape) - 1], [0]))
    return moved(result, [0], [len(result.shape) - 1])


class ForPairs(Known):
    """A real leaf with one more axis, so that it broadcasts to pairs. It shares its memory."""

    def __init__(self, leaf: Known) -> None:
        super().__init__(leaf.name, (*leaf.shape, 1))
        self._leaf, self.definition = leaf, sliced(leaf, self.shape)

    @property
    def sources(self) -> tuple[Given, ...]:
        return self._leaf.sources

    @property
    def array(self) -> Array:
        return self._leaf.array[..., None]

    def _compute(self, device: Gpu | None, dtype: str) -> Array:
        result = self._leaf.on(device, dtype)[..., None]
        self.streams |= self._leaf.streams
        return result


def for_pairs(leaf: Known) -> Known:
    return ForPairs(leaf) if leaf.shape else leaf


def paired(array: Array, device: Gpu | None, dtype: str) -> Array:
    """Return an array as dense pairs of that type on a device, copying only if needed."""
    return dense(array, device, COMPLEX[dtype])[..., None].view(dtype)


def unpaired(pairs: Array) -> Array:
    """Return pairs as a complex array where they are, copying only if needed."""
    dtype = pairs.dtype.name
    return dense(pairs, interchange.device_of(pairs), dtype).view(COMPLEX[dtype])[..., 0]


def on_pairs(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Return a function of a complex array as one of pairs. A real result stays as it is."""

    def wrapped(pairs: Array) -> Array:
        if (result := function(unpaired(pairs))).dtype.kind != "c":
            return result
        return paired(result, interchange.device_of(pairs), pairs.dtype.name)

    return wrapped
