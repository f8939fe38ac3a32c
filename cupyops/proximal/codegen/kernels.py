"""The launches that compute one stored node."""

from collections.abc import Container, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from cupyops.proximal.codegen.fusion import MOST_CODE, Cost
from cupyops.proximal.codegen.ir import Source
from cupyops.proximal.codegen.printer import Printed
from cupyops.proximal.codegen.region_printer import print_kernel
from cupyops.proximal.codegen.regions import plan_regions
from cupyops.proximal.data import Data
from cupyops.proximal.nodes.indexing import Slice, Stack
from cupyops.proximal.nodes.node import Node
from cupyops.runtime.kernel import Kernel, Launch

_MOST_SEGMENTS = 8  # in one kernel


class Fused(NamedTuple):
    """Launches on `sources`, nodes before data, and then the output. Each source has its type."""

    launches: list[Launch]
    sources: dict[Source, str]


def generate(
    name: str,
    node: Node,
    in_memory: Container[Node],
    costs: Mapping[Node, Cost],
    dtype: str,
    index_type: str,
) -> Fused:
    """`in_memory` has the nodes that are there before this one."""
    printed = []
    for segments in _batches(node, in_memory, costs):
        regions = [r for part, start in segments for r in plan_regions(part, start, in_memory)]
        # Borders have few threads and long loops, so they start first.
        printed.append(print_kernel(name, sorted(regions, key=lambda r: r.hole is None)))
    return bound(name, printed, dtype, index_type)


def bound(name: str, printed: Sequence[Printed], dtype: str, index_type: str) -> Fused:
    pairs = [
        (s, index_type if s in each.signature.tables else dtype)
        for each in printed
        for s in each.signature.arrays
    ]
    sources = dict(sorted(pairs, key=lambda pair: isinstance(pair[0], Data)))
    return Fused([_launch(name, each, [*sources], dtype, index_type) for each in printed], sources)


def index_type_for(nodes: list[Node]) -> str:
    """With room for the offsets that lie outside an array until a check has passed."""
    arrays: list[Node | Data] = [*nodes, *[data for node in nodes for data in node.data]]
    return "int32" if max(prod(each.shape) for each in arrays) < 2**30 else "int64"


def _segments(node: Node, start: int, in_memory: Container[Node]) -> Iterator[tuple[Node, int]]:
    """The nodes that lie one after another in this one, each with its offset."""
    reshapes = isinstance(node, Slice) and node.size == node.inputs[0].size
    if node in in_memory or not (reshapes or isinstance(node, Stack)):
        yield node, start
        return
    for source in node.inputs:
        yield from _segments(source, start, in_memory)
        start += source.size


def _batches(
    node: Node, in_memory: Container[Node], costs: Mapping[Node, Cost]
) -> list[list[tuple[Node, int]]]:
    """The segments that each kernel computes."""
    batches: list[list[tuple[Node, int]]] = []
    code = 0
    for part, start in _segments(node, 0, in_memory):
        own = 1 if part in in_memory else costs[part].code
        if not batches or code + own > MOST_CODE or len(batches[-1]) == _MOST_SEGMENTS:
            batches.append([])
            code = 0
        batches[-1].append((part, start))
        code += own
    return batches


def _launch(
    name: str, printed: Printed, sources: list[Source], dtype: str, index_type: str
) -> Launch:
    kernel = Kernel(name, (("Real", dtype), ("Index", index_type)), printed.text)
    arrays = (*map(sources.index, printed.signature.arrays), len(sources))
    sizes = printed.blocks, printed.threads, printed.shared_bytes
    return Launch(kernel, *sizes, printed.signature.parameters(dtype), arrays)
