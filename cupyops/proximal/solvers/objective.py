"""From an iterate to a result: its projection, its objective, and how far it is from feasible."""

from collections.abc import Collection, Container, Sequence
from functools import partial
from math import inf, isnan, nan

import numpy as np

from cupyops.compiler.graph.node import Node, Operand
from cupyops.proximal.expression import Variable
from cupyops.proximal.functions.algebra import Prox
from cupyops.proximal.functions.base import ProxFn
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model, Term, Unknowns
from cupyops.proximal.solvers.pack import Pack
from cupyops.runtime.aliases import Array

_PROJECTING_RHO = 1e20  # at which a proximal step only moves a point into the function's domain


def projected(model: Model, x: Unknowns, satisfied: Container[Term] = ()) -> dict[Variable, Node]:
    """Project onto the constraints that are directly on a variable."""
    result = dict(x)
    for term in model.projected:
        if term.direct and term not in satisfied:
            (v,) = term.variables
            result[v] = term.direct.before(_projection(term))(1, result[v])
    return result


def values(model: Model, x: Unknowns) -> dict[Term, Node]:
    """Return arrays whose sum, with `Model.constant`, is the objective. Constraints count 0."""
    found = {term: value(term, term.at(x)) for term in model.terms}
    return {term: node for term, node in found.items() if node}


def value(term: Term, u: Node) -> Operand:
    """Return `Form.value`, for a function of the user's too."""
    return (
        term.form.value(u) if term.is_builtin else term.on_host(partial(_value, term.fn), u, (1,))
    )


def descent(term: Term, x: Unknowns, rhos: Sequence[float]) -> list[Node]:
    """Return a term's `value` at x, and after a proximal step with each rho."""
    points = [u := term.at(x)]
    for rho in rhos:
        if term.is_builtin:
            points.append(term.form.prox(1 / rho, u))
        else:
            points.append(term.on_host(partial(term.fn.prox, rho), u, u.shape))
    return [value(term, point) for point in points]


def excesses(model: Model, x: Unknowns) -> dict[Term, Node]:
    """Return how far each element lies outside its function's domain, for those that have one."""
    found = {}
    for term in model.terms:
        form, u = term.form, term.at(x)
        if not term.is_builtin:
            found[term] = abs(u - term.on_host(partial(_nearest, term.fn), u, u.shape))
        elif term.fn.alpha and form.f.excess:
            found[term] = form.f.excess(form.argument(u), *form.own)
    return found


class Infeasibility:
    """The most by which an element lies outside its function's domain."""

    def __init__(self, model: Model, machine: Machine, layout: Pack) -> None:
        self._machine = machine
        self._programs = {
            term: machine.program("excess", [excess], layout.leaf)
            for term, excess in excesses(model, layout.nodes).items()
        }

    def __call__(self, x: Array, spare: Array) -> dict[Term, float]:
        """Return the infeasibility of each term that has a domain. It may overwrite `spare`."""
        found = {}
        for term, program in self._programs.items():
            into = [spare[: term.size]] if term.size <= spare.size else []
            found[term] = float(self._machine.run(program, x, into=into)[0].max())
        return found


def largest(sizes: Collection[float]) -> float:
    """Return the largest, which is 0 at least, and NaN if any is."""
    return nan if any(map(isnan, sizes)) else max([0.0, *sizes])


def _projection(term: Term) -> Prox:
    if not term.is_builtin:
        return lambda _, u: term.on_host(partial(_nearest, term.fn), u, u.shape)
    return term.form.inner_prox


def _nearest(fn: ProxFn, u: Array) -> Array:
    """Return the nearest point in the domain of a function of the user's.

    A function of the user's shows that it is a constraint by being infinite.
    """
    return fn.prox(_PROJECTING_RHO, u) if fn.eval(u) == inf else u


def _value(fn: ProxFn, u: Array) -> np.ndarray:
    if (value := fn.eval(u)) == inf:
        value = fn.eval(fn.prox(_PROJECTING_RHO, u))
    return np.array([value - fn.d])
