"""Chooses the nodes that are written to memory. All others are recomputed by their consumers."""

from collections import Counter, defaultdict
from math import prod
from typing import NamedTuple

from cupyops.proximal.codegen.builder import MOST_INLINED_GROUP
from cupyops.proximal.nodes.indexing import Slice, Stack, viewed
from cupyops.proximal.nodes.node import Leaf, Node, in_order
from cupyops.proximal.nodes.whole import Whole

# Costs, in arithmetic instructions: a load from the cache, and a round trip through memory.
_LOAD = 3
_STORE = 80

# Bounds on what is inlined into one element, in loads. They keep the code linear in the graph.
MOST_CODE = 512
_MOST_REPEATED_CODE = 100  # for an input that its consumer reads more than once
_TRIVIAL_CODE = 3  # which is never worth storing
_MOST_DEPTH = 24
_RESHAPE_DEPTH = 6  # since each one multiplies the length of the indices below it


class Cost(NamedTuple):
    """Of one element of a node, with all that is inlined into it."""

    work: float = _LOAD
    code: int = 1
    depth: int = 0


def choose_stored(root: Node) -> tuple[list[Node], dict[Node, Cost]]:
    """The nodes to compute into memory, in order and ending with the root, and all nodes' costs."""
    order = in_order(root)
    demand = _demand(order)
    uses = Counter(source for node in order for source in node.inputs)
    stored: set[Node] = {node for node in order if isinstance(node, Whole)}
    costs: dict[Node, Cost] = {}

    def cost(node: Node) -> Cost:
        return Cost() if node in stored else costs[node]

    def code(node: Node) -> int:
        return len(node.data) + node.calls * sum(cost(source).code for source in node.inputs)

    for node in order:
        if isinstance(node, Whole):
            base, _ = viewed(node.inputs[0], stored)
            stored |= set() if isinstance(base, Leaf) else {base}
        elif not isinstance(node, Stack):  # whose inputs lie side by side, each with its own code
            most = MOST_CODE if node.calls == 1 else _MOST_REPEATED_CODE
            for source in sorted(node.inputs, key=lambda source: -cost(source).code):
                if code(node) > most and cost(source).code > _TRIVIAL_CODE:
                    stored.add(source)
        if not node.inputs:
            costs[node] = Cost()
            continue
        work = node.work + sum(node.reads(source) * cost(source).work for source in node.inputs)
        depth = max(cost(source).depth for source in node.inputs)
        depth += _RESHAPE_DEPTH if depth and isinstance(node, Slice | Stack) else 1
        costs[node] = Cost(work, code(node), depth)
        repeats = demand[node] / node.size - 1
        if (
            (repeats > 0 and repeats * (work - _LOAD) > _STORE)
            or depth >= _MOST_DEPTH
            or (uses[node] > 1 and costs[node].code > MOST_CODE)
            or (uses[node] > 1 and isinstance(node, Stack))
            or prod(node.shape[axis] for axis in node.together) > MOST_INLINED_GROUP
        ):
            stored.add(node)
    return [node for node in order if node in stored or node is root], costs


def _demand(order: list[Node]) -> dict[Node, float]:
    """How many elements of each node are computed, if no consumer is computed more than once.

    Elementwise paths from a node to one `end` meet at the same index, so they count once.
    """
    reads: dict[Node, dict[Node, float]] = defaultdict(dict, {order[-1]: {}})
    demand: dict[Node, float] = {}
    for node in reversed(order):
        demand[node] = sum(reads[node].values()) if node is not order[-1] else node.size
        computed = node.size if isinstance(node, Whole) else min(demand[node], node.size)
        (end, *others) = reads[node] or [node]
        for source in node.inputs:
            if node.is_elementwise and source.shape == node.shape:
                is_alone = not others and end.is_elementwise
                reads[source][end if is_alone else node] = computed
            else:
                reads[source][node] = reads[source].get(node, 0) + computed * node.reads(source)
    return demand
