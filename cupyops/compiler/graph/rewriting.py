"""New graphs from old ones. What does not change is shared."""

from collections.abc import Callable, Mapping, Sequence

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.graph.node import Leaf, Node

Replacements = Mapping[Node, Node]


def rewritten(roots: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """Return the graph with `change(node)` for each node, whose inputs have been changed before."""
    return _rebuilt(roots, in_order(roots), {}, change)


def substituted(roots: Sequence[Node], replacements: Replacements) -> list[Node]:
    """Return the graph with other nodes in the place of some."""
    return _rebuilt(roots, in_order(roots, but=replacements), replacements, lambda node: node)


def merged(
    roots: Sequence[Node], replacements: Replacements | None = None, order: Sequence[Node] = ()
) -> list[Node]:
    """Return the graph with one node for all that compute the same, after any replacements. A
    caller that has its nodes in `order` saves a walk."""
    distinct: dict[object, Node] = {}

    def first_equal(node: Node) -> Node:
        if isinstance(node, Leaf):
            return node
        return distinct.setdefault((type(node), node.inputs, node.shape, node.fields), node)

    return _rebuilt(roots, order or in_order(roots), replacements or {}, first_equal)


def _rebuilt(
    roots: Sequence[Node],
    order: Sequence[Node],
    replacements: Replacements,
    change: Callable[[Node], Node],
) -> list[Node]:
    """Return the new roots. A replacement is taken as it is."""
    new = dict(replacements)  # which holds only the nodes that differ
    differing = new.keys()
    for old in order:
        if old in new:
            continue
        node = old
        if not differing.isdisjoint(old.inputs):
            inputs = tuple(map(new.get, old.inputs, old.inputs))
            node = old if inputs == old.inputs else old.with_inputs(inputs)
        if (node := change(node)) is not old:
            new[old] = node
    return [new.get(root, root) for root in roots]
