"""A graph's derivative, and what follows if it is linear: its two parts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.graph.formulas import spread, times, total
from cupyops.compiler.graph.indexing import Stack, sliced
from cupyops.compiler.graph.known import Known
from cupyops.compiler.graph.node import Literal, Map, Node, Number, Operand, is_exactly
from cupyops.compiler.graph.operations import OPERATIONS
from cupyops.compiler.graph.sums import summed


def dependents(root: Node, leaves: Sequence[Node]) -> list[Node]:
    """Return the graph's nodes that depend on one of the leaves, in order."""
    found = dict.fromkeys(leaves)
    order = in_order([root], lambda node: () if node in found else node.inputs)
    for node in order:
        if not found.keys().isdisjoint(node.inputs):
            found[node] = None
    return [node for node in order if node in found]


def vjp(
    root: Node,
    u: Node,
    leaves: Sequence[Node],
    pulled: Callable[[Node, Node, int], Operand] = lambda node, u, i: node.pulled(u, i),
) -> list[Node]:
    """Return each leaf's gradient, given the root's. For a linear graph that is the transpose."""
    order = dependents(root, leaves)
    shares: dict[Node, list[Node]] = defaultdict(list, {root: [u]})
    varying = set(order)
    for node in reversed(order):
        if node in leaves or not shares[node]:
            continue
        upstream = total(shares[node])
        for position, source in enumerate(node.inputs):
            if source in varying and not is_exactly(share := pulled(node, upstream, position), 0):
                shares[source].append(_summed_to(share, source))
    return [total(shares[leaf] or [Literal((), leaf.shape)]) for leaf in leaves]


def _summed_to(share: Node, source: Node) -> Node:
    """Undo the broadcasting of an input in its gradient."""
    padded = (*[1] * (len(share.shape) - len(source.shape)), *source.shape)
    return sliced(summed(share, tuple(a for a, n in enumerate(padded) if n == 1)), source.shape)


def linear_part(root: Node, variables: Mapping[Node, Node]) -> Node:
    """Return an affine graph with a new node for each variable's, and with its constants as 0."""
    kept: dict[Node, Operand] = dict(variables)
    for node in dependents(root, [*variables]):
        if node not in kept:
            kept[node] = _with_zeros(node, [kept.get(source, 0) for source in node.inputs])
    return kept[root]  # type: ignore[no-any-return]


def constant_part(root: Node, variables: Sequence[Node]) -> Operand:
    """Return an affine graph with its variables as 0. The result broadcasts to the root."""
    kept: dict[Node, Operand] = dict.fromkeys(variables, 0)
    for node in dependents(root, variables):
        if node not in kept:
            kept[node] = _with_zeros(node, [kept.get(source, source) for source in node.inputs])
    return kept.get(root, root)


def _with_zeros(node: Node, inputs: Sequence[Operand]) -> Operand:
    """Return an affine node on new inputs, some of them the integer 0. Its coefficients stay."""
    if weight := weight_of(node):
        return times(weight, inputs[1])
    if isinstance(node, Map):
        return OPERATIONS[node.name].numpy(*inputs)
    operands = inputs if isinstance(node, Stack) else inputs[:1]
    if not any(operands):
        return 0
    new = [spread(each, old.shape) for each, old in zip(operands, node.inputs, strict=False)]
    return node.with_inputs((*new, *node.inputs[len(new) :]))


def weight_of(node: Node) -> Known | Number | None:
    """Return the coefficient of a node in a linear graph, if that is a product with one."""
    is_product = isinstance(node, Map) and node.name == "product"
    return node.inputs[0] if is_product else None  # type: ignore[return-value]
