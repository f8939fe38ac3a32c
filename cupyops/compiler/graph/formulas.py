"""Functions for formulas. They build nodes from nodes, and compute at once from all else."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from math import sqrt

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.node import Literal, Node, Operand, apply, as_node, is_exactly

square = partial(apply, "square")
inverse_root = partial(apply, "inverse_root")
log = partial(apply, "logarithm")
exp = partial(apply, "exponential")
larger = partial(apply, "larger")
smaller = partial(apply, "smaller")


def root(x: Operand) -> Operand:
    return sqrt(x) if isinstance(x, float) else apply("root", x)


def where(test: Operand, then: Operand, otherwise: Operand) -> Operand:
    """Return `then` where `test` is not 0, and `otherwise` elsewhere."""
    if isinstance(test, int | float):
        return then if test else otherwise
    return apply("choice", test, then, otherwise)


def either(first: Operand, second: Operand) -> Operand:
    """Return `first or second`, element by element."""
    return where(first, first, second)


def ratio(a: Operand, b: Operand) -> Operand:
    """Return `a / b`, or 0 where b is 0."""
    return where(b, a / either(b, 1), 0)


def times(a: Operand, b: Operand) -> Operand:
    """Return `a * b`, which is absent if either is."""
    return 0 if is_exactly(a, 0) or is_exactly(b, 0) else a * b


def clipped(x: Operand, lower: Operand, upper: Operand) -> Operand:
    return smaller(larger(x, lower), upper)


def largest(operands: Iterable[Operand]) -> Operand:
    """Return the largest of operands that are not negative, or 0 if there is none."""
    return reduce(larger, [*operands] or [0.0])


def spread(operand: Operand, shape: Shape) -> Node:
    """Return the operand as a node, broadcast to a shape."""
    node = as_node(operand)
    if isinstance(node, Literal):
        return Literal((), shape, node.number)
    return node if node.shape == shape else node + Literal((), shape)


def total(terms: Sequence[Node]) -> Node:
    """Return the sum as a balanced tree. A repeated term is scaled, so that it is computed once."""
    nodes = [term if n == 1 else float(n) * term for term, n in Counter(terms).items()]
    while len(nodes) > 1:
        nodes = [reduce(Node.__add__, nodes[i : i + 2]) for i in range(0, len(nodes), 2)]
    return nodes[0]
