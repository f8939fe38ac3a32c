"""New graphs from old ones. What does not change is shared."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.graph.node import Leaf, Node

Replacements = Mapping[Node, Node]


def rewritten(
    roots: Sequence[Node], change: Callable[[Node], Node], replacements: Replacements | None = None
) -> list[Node]:
    """Return the graph with `change(node)` for each node, whose inputs have been changed before.
    A replacement is taken as it is."""
    new = dict(replacements or {})
    for node in in_order(roots, but=new):
        inputs = tuple(map(new.__getitem__, node.inputs))
        new[node] = change(node if inputs == node.inputs else node.with_inputs(inputs))
    return [new[root] for root in roots]


def substituted(roots: Sequence[Node], replacements: Replacements) -> list[Node]:
    """Return the graph with other nodes in the place of some."""
    return rewritten(roots, lambda node: node, replacements)


def merged(roots: Sequence[Node], replacements: Replacements | None = None) -> list[Node]:
    """Return the graph with one node for all that compute the same."""
    distinct: dict[Any, Node] = {}

    def first_equal(node: Node) -> Node:
        if isinstance(node, Leaf):
            return node
        return distinct.setdefault((type(node), *vars(node).values()), node)

    return rewritten(roots, first_equal, replacements)
