"""A problem's terms and variables, as every solver sees them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce
from operator import attrgetter

from cupyops.proximal import linear
from cupyops.proximal.data import Data
from cupyops.proximal.expression import Constant, Hidden, Variable, names_of
from cupyops.proximal.functions import graphs
from cupyops.proximal.functions.base import ProxFn
from cupyops.proximal.functions.graphs import Affine
from cupyops.proximal.functions.priors import denoiser
from cupyops.proximal.nodes.arithmetic import known
from cupyops.proximal.nodes.node import Leaf, Node, in_order
from cupyops.proximal.nodes.pointwise import Add, Multiply, Negate, Zero, total
from cupyops.proximal.nodes.whole import Callback

# A node for each variable.
Unknowns = Mapping[Variable, Node]


class Term:
    """The function `fn` of K x + k, where x is the variables."""

    def __init__(self, fn: ProxFn) -> None:
        self.fn = fn
        self.shape, self.size = fn.lin_op.shape, fn.lin_op.size
        self.variables = fn.variables()
        self.constants = [part for part in fn.lin_op._parts() if isinstance(part, Constant)]
        self.quadratic = graphs.as_quadratic(fn)
        self._affine = fn.lin_op._node

    def at(self, x: Unknowns) -> Node:
        """K x + k, or 0 for an element that the function drops, whose k may be anything."""
        u = linear.substituted(self._affine, {v._node: x[v] for v in self.variables})
        return u if self.fn._has_outer_terms or not self.constants else graphs.kept(self.fn, u)

    def linear(self, x: Unknowns) -> Node:
        """K x. A variable that `x` lacks is 0."""
        return linear.linear_part(self._affine, {v._node: node for v, node in x.items()})

    def adjoint(self, u: Node) -> Unknowns:
        """Kᵀ u."""
        leaf, parts = self._transposed
        return {v: linear.substituted(part, {leaf: u}) for v, part in parts.items()}

    @cached_property
    def offset(self) -> Node | None:
        """k, unless it is 0."""
        zeros = {v: Zero((), v.shape) for v in self.variables}
        return self.at(zeros) if self.constants else None

    @cached_property
    def shift(self) -> Node | None:
        """What the function's own `b` adds to its weighted argument, unless that is 0."""
        return graphs.argument(self.fn).offset

    @cached_property
    def bounds(self) -> dict[Variable, float]:
        """On the norm of K from each variable."""
        return {v: linear.norm_bound(self.linear({v: v._node}), [v._node]) for v in self.variables}

    @cached_property
    def direct(self) -> Affine | None:
        """K x + k, if it only scales and shifts each element of one variable."""
        if len(self.variables) != 1:
            return None
        (x,) = self.variables
        weights: dict[Node, Node | None] = {x._node: None}
        root = self.linear({x: x._node})
        for node in in_order(root)[1:]:
            if not isinstance(node, Multiply | Negate | Add):
                return None
            inputs = [weights[source] or graphs.ONE for source in node.inputs]
            if isinstance(node, Multiply):
                weights[node] = graphs.times(weights[node.inputs[0]], known(node.weight))
            elif isinstance(node, Negate):
                weights[node] = Negate((*inputs,), inputs[0].shape)
            else:
                weights[node] = reduce(graphs.plus, inputs)
        return Affine(weights[root], self.offset)

    @cached_property
    def has_callback(self) -> bool:
        """Whether K holds an operator of the user's."""
        return any(isinstance(node, Callback) for node in in_order(self._affine))

    @property
    def data(self) -> list[Data]:
        """All of its arrays, with the constants' present values."""
        return [*self._fixed_data, *[c._data for c in self.constants]]

    @cached_property
    def _fixed_data(self) -> list[Data]:
        return [each for node in in_order(self._affine) for each in node.data] + self.fn._own_data

    @cached_property
    def _transposed(self) -> tuple[Node, Unknowns]:
        u, root = Leaf((), self.shape), self.linear({v: v._node for v in self.variables})
        parts = linear.transposed(root, u, [v._node for v in self.variables])
        return u, dict(zip(self.variables, parts, strict=True))


class Model:
    def __init__(self, functions: Sequence[ProxFn]) -> None:
        self.terms = list(map(Term, functions))
        found = {variable for term in self.terms for variable in term.variables}
        self.variables = sorted(found, key=attrgetter("_serial"))
        self.visible = [v for v in self.variables if not isinstance(v, Hidden)]
        self.names = names_of(self.variables)
        self.constants = list({c: None for term in self.terms for c in term.constants})
        self.has_denoiser = any(isinstance(fn, denoiser) and fn.alpha for fn in functions)
        if not self.visible:
            raise ValueError("The problem holds no variable, so there is nothing to solve for.")

    @cached_property
    def constant(self) -> float:
        """The part of the objective that is added on the host."""
        return sum(graphs.constant(term.fn) for term in self.terms)


def adjoint(pairs: Iterable[tuple[Term, Node]], variables: Iterable[Variable]) -> Unknowns:
    """The sum of Kᵀ u over pairs of a term and its u."""
    shares = defaultdict(list)
    for term, u in pairs:
        for variable, share in term.adjoint(u).items():
            shares[variable].append(share)
    return {v: total(shares[v] or [Zero((), v.shape)]) for v in variables}
