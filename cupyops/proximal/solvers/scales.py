"""Estimates, from a problem's data, of the sizes of its unknowns and of its functions' slopes.

They change with the problem's units as the answer does, so the first steps need no tuning. They
need be right only to a factor of ten or so, since `balance` corrects them.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from math import inf, sqrt
from typing import Any, NamedTuple

from cupyops.compiler.graph.formulas import (
    either,
    largest,
    ratio,
    root,
    smaller,
    square,
    times,
    where,
)
from cupyops.compiler.graph.node import Node, Operand
from cupyops.compiler.graph.sums import sum_of
from cupyops.proximal.expression import Variable, node_of
from cupyops.proximal.functions import builtin
from cupyops.proximal.solvers.model import Model, Term

Bounds = Mapping[Term, Mapping[Variable, float]]

MISFIT = 0.1  # the usual distance from a function's minimum, as a share of its argument's size

_PLACED = builtin.poisson_norm, builtin.box  # whose own parameters say where they are least

_MOST_LINKS = 3  # terms, through which a size or a slope passes from one block to another


class Scales(NamedTuple):
    """Euclidean norms over whole arrays, as floats or as nodes."""

    unknowns: dict[Variable, Operand]
    offsets: dict[Term, Operand]  # of k
    arguments: dict[Term, Operand]  # of K x
    slopes: dict[Term, Operand]
    steepness: dict[Term, Operand]  # the usual factor from K x + k to f's argument

    def curvature(self, term: Term) -> Operand:
        return self.slopes[term] / (MISFIT * self.arguments[term])

    @property
    def nodes(self) -> list[Node]:
        return [each for part in self for each in part.values() if isinstance(each, Node)]  # type: ignore[attr-defined]

    def with_values(self, values: Iterable[Operand]) -> "Scales":
        """Return the scales with these in the place of `nodes`."""
        unused = iter(values)
        parts: list[Any] = [*self]
        return Scales(
            *[{k: next(unused) if isinstance(v, Node) else v for k, v in p.items()} for p in parts]
        )


class Data(NamedTuple):
    """The arrays of a term that the scales depend on, or the root mean square of each."""

    offset: Operand  # k
    shift: Operand  # of f's argument
    weight: Operand
    c: Operand
    first: Operand = 0  # f's own parameters
    second: Operand = 0


def data_of(term: Term) -> Data:
    """Return the arrays, with infinities as 0. Where f is least, dropped elements do not count."""
    form, own = term.form, term.form.own if isinstance(term.fn, builtin.huber) else ()
    if isinstance(term.fn, _PLACED):
        own = (*map(form.kept, form.own),)
    arrays = term.offset, form.argument.offset, form.weight, form.c, *own
    return Data(*[where(abs(each) < inf, each, 0) for each in arrays])


def typical(term: Term) -> Data:
    """Return the root mean squares as graphs, so that the device can work them out."""
    return Data(*map(_root_mean_square, data_of(term)))


def estimate(model: Model, bounds: Bounds, data: Mapping[Term, Data]) -> Scales:
    """Return a problem's scales, given the root mean squares of its `data`."""
    terms, lengths = list(bounds), {term: sqrt(term.size) for term in bounds}
    offsets = {term: data[term].offset * lengths[term] for term in terms}
    targets = {t: _larger(offsets[t], _centre(t, data[t]) * lengths[t]) for t in terms}
    unknowns = _unknowns(model.variables, targets, bounds)
    arguments = {t: either(_reach(targets[t], bounds[t], unknowns), 1.0) for t in terms}
    steepness = {t: abs(t.form.beta) * data[t].weight for t in model.terms}
    slopes = {
        t: _slope(t, data[t], steepness[t], MISFIT * arguments[t] / lengths[t]) * lengths[t]
        for t in terms
    }
    return Scales(
        unknowns, offsets, arguments, _with_reactions(slopes, arguments, bounds), steepness
    )


def _root_mean_square(operand: Operand) -> Operand:
    if not isinstance(operand, Node):
        return float(abs(operand))
    return root(sum_of(square(operand)) / float(operand.size))


def _larger(*sizes: Operand) -> Operand:
    return largest(filter(None, sizes))


def _reach(
    target: Operand, gains: Mapping[Variable, float], sizes: Mapping[Variable, Operand]
) -> Operand:
    return _larger(target, *[gain * sizes[v] for v, gain in gains.items()])


def _centre(term: Term, data: Data) -> Operand:
    """Return the size of an element at which the function is least."""
    form, places = term.form, (data.first, data.second) if isinstance(term.fn, _PLACED) else ()
    size = _larger(data.shift, *places)
    inner = size / (either(data.weight, 1) * abs(form.beta)) if size else 0
    return _larger(inner, ratio(data.c, 2 * form.gamma) if form.gamma else 0)


def _unknowns(
    variables: Sequence[Variable], targets: Mapping[Term, Operand], bounds: Bounds
) -> dict[Variable, Operand]:
    """Return the expected size of each variable.

    A variable that meets no data takes its size from those that it shares a term with.

    A constraint's bounds may be far wider than the answer, so they count last.
    """
    sizes: dict[Variable, Operand] = dict.fromkeys(variables, 0.0)
    free = [term for term in bounds if not isinstance(term.fn, builtin.Constraint)]
    for terms in (free, [*bounds]) if len(free) < len(bounds) else (free,):
        for _ in variables[:_MOST_LINKS]:
            reaches = {term: _reach(targets[term], bounds[term], sizes) for term in terms}
            for v in variables:
                found = [size / bounds[t][v] for t, size in reaches.items() if v in bounds[t]]
                sizes[v] = either(sizes[v], _larger(*found))
    return {v: either(sizes[v], sqrt(node_of(v).size)) for v in variables}


def _slope(term: Term, data: Data, steepness: Operand, distance: Operand) -> Operand:
    """Return the slope at one element, so far from the minimum. It is 0 where nothing is known."""
    fn, form = term.fn, term.form
    inner: Operand = 0
    if isinstance(fn, builtin.sum_squares):
        inner = 2 * steepness * distance
    elif isinstance(fn, builtin.huber):
        inner = smaller(steepness * distance, either(data.first, inf))
    elif isinstance(fn, builtin.poisson_norm):
        inner = MISFIT
    elif isinstance(fn, builtin.norm1 | builtin.group_norm1 | builtin.sum_entries):
        inner = 1
    parts = (
        times(abs(form.alpha), times(steepness, inner)),
        data.c,
        times(form.gamma, 2 * distance),
    )
    return sum(filter(None, parts))


def _with_reactions(
    slopes: Mapping[Term, Operand], arguments: Mapping[Term, Operand], bounds: Bounds
) -> dict[Term, Operand]:
    """Return the slopes, with those that are not known filled in.

    A constraint, or a function of the user's, pushes as hard as the terms that it resists.
    """
    found = {term: slope for term, slope in slopes.items() if slope}
    for _ in range(_MOST_LINKS):
        further = {}
        for term in (each for each in slopes if each not in found):
            pushes = [
                found[other] * (bounds[other][v] / gain)
                for v, gain in bounds[term].items()
                for other in found
                if v in bounds[other]
            ]
            if pushes:
                further[term] = reduce(smaller, pushes)
        found |= further
    return {t: either(found.get(t, 0), float(t.size) / arguments[t]) for t in slopes}
