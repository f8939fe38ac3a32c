"""New graphs from old ones. What does not change is shared."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.graph.node import Leaf, Node


def rewritten(roots: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """Return the graph with `change(node)` for each node, whose inputs have been changed before."""
    new: dict[Node, Node] = {}
    for node in in_order(roots):
        inputs = tuple([new[each] for each in node.inputs])
        new[node] = change(node if inputs == node.inputs else node.with_inputs(inputs))
    return [new[root] for root in roots]


def substituted(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Return the graph with other nodes in the place of some."""
    new = dict(replacements)
    for node in in_order(roots, lambda node: () if node in new else node.inputs):
        if node not in new and not new.keys().isdisjoint(node.inputs):
            new[node] = node.with_inputs(tuple([new.get(each, each) for each in node.inputs]))
    return [new.get(root, root) for root in roots]


def merged(roots: Sequence[Node]) -> list[Node]:
    """Return the graph with one node for all that compute the same."""
    distinct: dict[Any, Node] = {}

    def first_equal(node: Node) -> Node:
        if isinstance(node, Leaf):
            return node
        return distinct.setdefault((type(node), node.inputs, node.shape, node.fields), node)

    return rewritten(roots, first_equal)
