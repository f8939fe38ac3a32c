"""Nodes that move elements along the last axis by a table."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType

import numpy as np

from cupyops.compiler.emit.builder import Builder, Point
from cupyops.compiler.emit.indices import Index
from cupyops.compiler.emit.ir import Value, Within
from cupyops.compiler.graph.known import Known, table
from cupyops.compiler.graph.node import Node, Operand
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu, namespace, working_on


@dataclass(eq=False, repr=False)
class Gather(Node):
    """`y[..., p] = x[..., places[p]]` for the inputs x and `places`, and 0 where a place is -1."""

    name = "gathered"

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        x, places = inputs
        return np.where(places < 0, 0, x[..., places])

    def element(self, at: Builder, index: Point) -> Value:
        (source, places), last = self.inputs, self.inputs[0].shape[-1] - 1
        place = at.entry(places, index[-1], -1, last)
        return at.when([Within(place, 0, last)], lambda: at.read(source, (*index[:-1], place)))

    def pulled(self, u: Node, position: int) -> Operand:
        source, places = self.inputs
        assert isinstance(places, Known)
        (count,), kind = source.shape, index_type(places.size)
        order = table(
            "order", places.shape, lambda xp, p: xp.argsort(p, kind="stable"), places, kind
        )
        starts = table("starts", (count + 1,), partial(_starts, count), places, kind)
        return Scatter((u, starts, order, places), source.shape)

    def gain(self, device: Gpu | None) -> float:
        places = self.inputs[1]
        assert isinstance(places, Known)
        with working_on(device):
            counts = namespace(device).bincount(places.on(device, places.dtype) + 1, minlength=2)
            return float(counts[1:].max() ** 0.5)


@dataclass(eq=False, repr=False)
class Scatter(Node):
    """A vector's `Gather` transposed: y[i] sums u at `order[starts[i] : starts[i + 1]]`.
    The last input is the `places`, for its own transpose."""

    name = "scattered"

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        u, starts, order, _ = inputs
        places = np.repeat(np.arange(self.size), np.diff(starts))
        return np.bincount(places, u[order[starts[0] :]], self.size).astype(dtype)

    def element(self, at: Builder, index: Point) -> Value:
        u, starts, order, _ = self.inputs

        def term(entry: Index) -> Value:
            return at.read(u, [at.entry(order, entry, 0, u.size - 1)])

        start, stop = (at.entry(starts, index[0] + i, 0, u.size) for i in (0, 1))
        return at.run_total(self.name, start, stop, term)

    def pulled(self, u: Node, position: int) -> Operand:
        return Gather((u, self.inputs[3]), self.inputs[0].shape)

    def reads(self, source: Node) -> float:
        return source.size / self.size


def gathered(x: Node, places: Known) -> Node:
    return Gather((x, places), (*x.shape[:-1], places.size))


def index_type(largest: int) -> str:
    """Return a type with room for the offsets that lie outside an array until they are checked."""
    return "int32" if largest < 2**30 else "int64"


def _starts(count: int, xp: ModuleType, places: Array) -> Array:
    return xp.searchsorted(xp.sort(places), xp.arange(count + 1, dtype=places.dtype))
