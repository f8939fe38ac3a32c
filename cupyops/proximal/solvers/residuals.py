"""How far an iterate is from the optimum's conditions, block by block.

The optimum has K x + k = z for each term that is split off, and slopes y whose Σ Kᵀ y is 0 for each
variable. Each of these blocks is measured on its own, so none can hide behind
another's units.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import inf, sqrt
from typing import NamedTuple

from cupyops.compiler.graph.formulas import root
from cupyops.compiler.graph.node import Node, Operand
from cupyops.proximal.expression import node_of
from cupyops.proximal.solvers.model import Term, Unknowns, adjoint
from cupyops.proximal.solvers.pack import Key
from cupyops.proximal.solvers.scales import MISFIT, Bounds, Scales

# Where z or y is 0 at the optimum, this share of its estimated size stands in for it.
_FLOOR = 1e-4


class Iterate(NamedTuple):
    """One iteration, as nodes on the state before it."""

    state: Mapping[Key, Node]
    x: Unknowns
    z: Mapping[Term, Node]  # the proximal point of each term that is split off
    slopes: Mapping[Term, Node]  # a subgradient at that z, or at K x + k if the term has none
    own_slopes: Unknowns  # a subgradient of the terms that a variable's own proximal step takes
    halfway: Sequence[Node] = ()  # all that the iteration's second half needs of its first
    further: Mapping[Hashable, Node] = {}  # arrays whose sums a check needs too


class Residual(NamedTuple):
    """The residual of one block. The first three are Euclidean norms, as floats or as nodes."""

    norm: float
    scale: float  # of the things that it is the difference of
    operands: float  # the same before any cancellation, as it was expected
    elements: int

    def excess(self, eps_abs: float, eps_rel: float) -> float:
        """Return the norm over what the tolerances allow."""
        return ratio(self.norm, eps_abs * sqrt(self.elements) + eps_rel * self.scale)


def ratio(size: float, allowed: float) -> float:
    """Return a quotient in which 0 is within any allowance, and nothing else is within one of 0."""
    if allowed:
        return size / allowed
    return inf if size else 0.0


def arrays_of(iterate: Iterate) -> dict[Hashable, Node]:
    """Return the arrays whose norms `primal` and `dual` need."""
    _, x, z, slopes, own_slopes, *_ = iterate
    pulls = adjoint(slopes.items(), x)
    return {
        **{("misfit", term): term.at(x) - z[term] for term in z},
        **{("z", term): z[term] for term in z},
        **{("imbalance", v): pulls[v] + own_slopes.get(v, 0) for v in x},
        **{("slope", term): node for term, node in slopes.items()},
        **{("slope", v): node for v, node in own_slopes.items()},
    }


def primal(
    squares: Mapping[Hashable, Operand], scales: Scales, split: Iterable[Term]
) -> list[Residual]:
    def of(term: Term) -> Residual:
        # A constraint such as K x = b has z = 0, but only its misfit relative to b matters.
        offset = scales.offsets[term] if term.is_constraint else 0
        scale = root(squares["z", term]) + offset + _FLOOR * scales.arguments[term]
        return Residual(root(squares["misfit", term]), scale, scales.arguments[term], term.size)

    return list(map(of, split))


def dual(squares: Mapping[Hashable, Operand], scales: Scales, bounds: Bounds) -> list[Residual]:
    residuals = []
    for v in scales.unknowns:
        gains = {term: each[v] for term, each in bounds.items() if v in each}
        pulls = sum(gain * root(squares.get(("slope", term), 0.0)) for term, gain in gains.items())
        usual = sum(gain * scales.slopes[term] for term, gain in gains.items())
        scale = pulls + root(squares.get(("slope", v), 0.0)) + _FLOOR * usual
        residuals.append(
            Residual(root(squares["imbalance", v]), scale, usual / MISFIT, node_of(v).size)
        )
    return residuals
