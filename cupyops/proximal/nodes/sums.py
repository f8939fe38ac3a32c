"""Sums over whole arrays, in two stages and so in a fixed order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from cupyops.ops.reduction import finish_sum
from cupyops.proximal.codegen.builder import Builder, Point
from cupyops.proximal.codegen.indices import unflatten
from cupyops.proximal.codegen.ir import Value, Within
from cupyops.proximal.nodes.arithmetic import mapped
from cupyops.proximal.nodes.indexing import stacked
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.nodes.whole import Whole
from cupyops.runtime import spec
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.kernel import ceil_div
from cupyops.runtime.operator import Pass

MOST_PARTS = 2**16  # of one sum: threads enough to fill a GPU, yet few for the block that adds them


@dataclass(frozen=True, eq=False, repr=False)
class Parts(Node):
    """A vector with the same sum as the input."""

    name = "part"

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        result = np.zeros(self.shape, dtype)
        result[0] = inputs[0].sum(dtype="float64")
        return result

    def element(self, at: Builder, index: Point) -> Value:
        (source,) = self.inputs

        def term(turn: Point) -> Value:
            offset = turn[0] * self.size + index[0]
            exists = Within(offset, 0, source.size - 1)
            return at.when([exists], lambda: at.read(source, unflatten(offset, source.shape)))

        return at.total(self.name, [ceil_div(source.size, self.size)], term)

    def reads(self, source: Node) -> float:
        return source.size / self.size


@dataclass(frozen=True, eq=False, repr=False)
class Totals(Whole):
    """The sums of equally long runs of the input."""

    name = "totals"
    title = "a sum"

    def apply(self, array: Any, device: Gpu | None) -> Any:
        if device is None:
            return array.reshape(self.size, -1).sum(1)
        return adder(device, self.size, array.size // self.size, array.dtype.name)((array,))[0]


def sums(nodes: Sequence[Node]) -> Node:
    """A vector with the sum of each node."""
    parts = min(max(node.size for node in nodes), MOST_PARTS)
    return Totals((stacked([Parts((node,), (parts,)) for node in nodes]),), (len(nodes),))


def squared(node: Node) -> Node:
    return mapped("squared", lambda v: v * v, node)


@lru_cache(maxsize=256)
def adder(device: Gpu, count: int, parts: int, dtype: str) -> Callable[..., list[Any]]:
    """The pass from `count` runs of that many parts to their sums."""
    result = spec.dense((count,), dtype)
    launch = finish_sum(result, parts, 1, partials=0, out=1, partial_type=dtype)
    return device.runner(Pass((result,), tuple, tuple, lambda _: [launch]), 1)
