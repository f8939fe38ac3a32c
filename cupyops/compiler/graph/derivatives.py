"""The backward pass of a graph that need not be linear, down to the arrays that it brings along."""

from collections.abc import Collection, Sequence

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.graph.formulas import total
from cupyops.compiler.graph.indexing import Slice
from cupyops.compiler.graph.known import Given, Known
from cupyops.compiler.graph.linear import vjp
from cupyops.compiler.graph.node import Literal, Map, Node, Operand

# Their derivatives may be infinite or NaN in a branch that a choice leaves out.
_SINGULAR = ("quotient", "root", "inverse_root", "logarithm")


def backward(
    roots: Sequence[Node], upstreams: Sequence[Node], leaves: Sequence[Node]
) -> list[Node]:
    """Return each leaf's gradient, given each root's. Nothing passes where a gradient is 0."""
    together = Node((*roots,), ())

    def pulled(node: Node, u: Node, position: int) -> Operand:
        if node is together:
            return upstreams[position]
        share = node.pulled(u, position)
        return u.choose(share, 0) if _may_be_singular(node, position) else share

    return vjp(together, Literal((), ()), leaves, pulled)


def backward_to_sources(
    roots: Sequence[Node], upstreams: Sequence[Node], sources: Sequence[Given]
) -> list[Node]:
    """Return the gradients of arrays that the graph reads, also through leaves that follow them."""
    shares: dict[Node, list[Node]] = {source: [] for source in sources}
    pending = [(roots, upstreams)]
    while pending:
        roots, upstreams = pending.pop()
        leaves = [
            node
            for node in in_order(roots)
            if isinstance(node, Known)
            and (node in shares or node.definition)
            and not shares.keys().isdisjoint(node.sources)
        ]
        for leaf, gradient in zip(leaves, backward(roots, upstreams, leaves), strict=True):
            if leaf.definition:
                pending.append(([leaf.definition], [gradient]))
            else:
                shares[leaf].append(gradient)
    return [total(shares[source] or [Literal((), source.shape)]) for source in sources]


def linearisation_point(
    gradients: Sequence[Node], leaves: Collection[Node], upstreams: Collection[Node]
) -> list[Node]:
    """Return the nodes of the forward pass that are worth keeping for many backward ones.

    All that those read of it follows from these element by element, which costs next to nothing.
    """
    origins = {leaf: leaf for leaf in leaves}
    varying, needed = set(upstreams), dict[Node, None]()
    for node in in_order(gradients):
        below = {origins[source]: None for source in node.inputs if source in origins}
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
            needed |= below
        elif below:
            origins[node] = next(iter(below)) if len(below) == 1 and node.is_elementwise else node
    return [*needed]


def _may_be_singular(node: Node, position: int) -> bool:
    if not isinstance(node, Map):
        return False
    if node.name != "product":
        return node.name in _SINGULAR
    factor = node.inputs[1 - position]
    return bool((factor.inputs[0] if isinstance(factor, Slice) else factor).inputs)
