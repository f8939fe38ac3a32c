"""Estimates, from a problem's data, of the sizes of its unknowns and of its functions' slopes.

They change with the problem's units as the answer does, so the first steps need no tuning. They
need be right only to a factor of ten or so, since `Balance` corrects them.
"""

from collections.abc import Mapping, Sequence
from math import sqrt
from typing import NamedTuple

from cupyops.proximal.data import Data
from cupyops.proximal.expression import Variable
from cupyops.proximal.functions import builtin, graphs
from cupyops.proximal.functions.base import ProxFn
from cupyops.proximal.nodes.arithmetic import known
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model, Term

Bounds = Mapping[Term, Mapping[Variable, float]]

MISFIT = 0.1  # the usual distance from a function's minimum, as a share of its argument's size


class Scales(NamedTuple):
    """Euclidean norms over whole arrays."""

    unknowns: dict[Variable, float]
    offsets: dict[Term, float]  # of k
    arguments: dict[Term, float]  # of K x
    slopes: dict[Term, float]

    def curvature(self, term: Term) -> float:
        return self.slopes[term] / (MISFIT * self.arguments[term])


def estimate(model: Model, machine: Machine, bounds: Bounds) -> Scales:
    terms = list(bounds)
    offsets = {term: _typical(term.offset, machine) * sqrt(term.size) for term in terms}
    targets = {term: max(offsets[term], _centre(term, machine) * sqrt(term.size)) for term in terms}
    unknowns = _unknowns(model.variables, targets, bounds)
    arguments = {
        term: max(targets[term], *[b * unknowns[v] for v, b in bounds[term].items()]) or 1.0
        for term in terms
    }
    slopes = {
        term: _slope(term.fn, MISFIT * arguments[term] / sqrt(term.size)) * sqrt(term.size)
        for term in terms
    }
    return Scales(unknowns, offsets, arguments, _with_reactions(slopes, arguments, bounds))


def _typical(node: Node | None, machine: Machine) -> float:
    return Data("k", machine.value_of(node), machine.device).typical if node else 0.0


def _centre(term: Term, machine: Machine) -> float:
    """The size of an element at which the function is least. Dropped elements do not count."""
    fn = term.fn
    places = [each for each in fn._own_data if each.name in ("bp", "lower", "upper")]
    if fn._weight:
        nodes = [term.shift, *[graphs.kept(fn, known(each)) for each in places]]
        size = max(_typical(node, machine) for node in nodes) / (fn._weight.typical or 1)
    else:
        size = max(each.typical for each in (fn._terms.b, *places))
    outer = fn._terms.c.typical / (2 * fn.gamma) if fn.gamma else 0
    return max(size / abs(fn.beta), outer)


def _unknowns(
    variables: Sequence[Variable], targets: Mapping[Term, float], bounds: Bounds
) -> dict[Variable, float]:
    """A variable that meets no data takes its size from those that it shares a term with.

    A constraint's bounds may be far wider than the answer, so they count last.
    """
    sizes: dict[Variable, float] = {}
    for with_constraints in (False, True):
        for _ in variables:
            found: dict[Variable, float] = {}
            for term, gains in bounds.items():
                if with_constraints or not isinstance(term.fn, builtin._Constraint):
                    size = max(targets[term], *[b * sizes.get(v, 0) for v, b in gains.items()])
                    found |= {v: max(found.get(v, 0), size / b) for v, b in gains.items() if size}
            sizes = found | sizes
    return {v: sizes.get(v, sqrt(v.size)) for v in variables}


def _slope(fn: ProxFn, distance: float) -> float:
    """Of one element, at that distance from the minimum. It is 0 where nothing is known."""
    steepness = fn._steepness
    inner = 0.0
    if isinstance(fn, builtin.sum_squares):
        inner = 2 * steepness * distance
    elif isinstance(fn, builtin.huber):
        inner = min(steepness * distance, fn._delta.typical or steepness * distance)
    elif isinstance(fn, builtin.poisson_norm):
        inner = MISFIT
    elif isinstance(fn, builtin.norm1 | builtin.group_norm1 | builtin.sum_entries):
        inner = 1.0
    return abs(fn.alpha) * steepness * inner + fn._terms.c.typical + 2 * fn.gamma * distance


def _with_reactions(
    slopes: Mapping[Term, float], arguments: Mapping[Term, float], bounds: Bounds
) -> dict[Term, float]:
    """A constraint, or a function of the user's, pushes as hard as the terms that it resists."""
    found = {term: slope for term, slope in slopes.items() if slope}
    for _ in slopes:
        further = {}
        for term in (each for each in slopes if each not in found):
            pushes = [
                found[other] * bounds[other].get(v, 0) / b
                for v, b in bounds[term].items()
                for other in found
            ]
            if any(pushes):
                further[term] = min(filter(None, pushes))
        found |= further
    return {term: found.get(term, term.size / arguments[term]) for term in slopes}
