"""From an iterate to a result: its projection, its objective, and how far it is from feasible."""

from collections.abc import Callable, Collection, Container
from functools import partial
from math import inf, isnan, nan
from typing import Any

import numpy as np

from cupyops.proximal.expression import Variable
from cupyops.proximal.functions import builtin, graphs
from cupyops.proximal.functions.base import ProxFn
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.nodes.whole import Call
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model, Term, Unknowns
from cupyops.proximal.solvers.pack import Pack

_PROJECTING_RHO = 1e20  # at which a proximal step only moves a point into the function's domain


def projected(model: Model, x: Unknowns, satisfied: Container[Term] = ()) -> dict[Variable, Node]:
    """Onto the constraints that are directly on a variable. The built-in ones are intervals, so
    one after another they reach their intersection."""
    result = dict(x)
    for term in model.terms:
        if term.direct and term not in satisfied and (projection := _projection(term.fn)):
            (v,) = term.variables
            result[v] = term.direct.before(projection)(graphs.ONE, result[v])
    return result


def values(model: Model, x: Unknowns) -> dict[Term, Node]:
    """Arrays whose sum, with `Model.constant`, is the objective. Constraints count 0."""
    found = {term: value(term.fn, term.at(x)) for term in model.terms}
    return {term: node for term, node in found.items() if node}


def value(fn: ProxFn, u: Node) -> Node | None:
    """`graphs.value`, for a function of the user's too."""
    if graphs.is_builtin(fn):
        return graphs.value(fn, u)
    return Call((u,), (1,), partial(_value, fn))


class Infeasibility:
    """The most by which an element lies outside its function's domain."""

    def __init__(self, model: Model, machine: Machine, layout: Pack) -> None:
        self._machine = machine
        self._parts: list[tuple[Term, Callable[[Any], Any], Callable[[Any, Any], Any]]] = []
        for term in model.terms:
            fn, u = term.fn, term.at(layout.nodes)
            if not graphs.is_builtin(fn):
                self._parts.append((term, machine.compile("argument", u, layout.leaf), _distance))
            elif fn.alpha and isinstance(fn, builtin._Constraint | builtin.poisson_norm):
                z = machine.compile("argument", graphs.argument(fn)(u), layout.leaf)
                self._parts.append((term, z, type(fn)._violation))

    def __call__(self, x: Any) -> dict[Term, float]:
        """For each term that has a domain."""
        x = self._machine.put(x) if self._parts else x
        return {t: float(how(t.fn, u(x).reshape(t.shape))) for t, u, how in self._parts}


def largest(sizes: Collection[float]) -> float:
    """It is 0 at least, and NaN if any is."""
    return nan if any(map(isnan, sizes)) else max([0.0, *sizes])


def _projection(fn: ProxFn) -> graphs.Prox | None:
    if not graphs.is_builtin(fn):
        return lambda _, u: Call((u,), u.shape, partial(_nearest, fn))
    return graphs.inner_prox(fn) if graphs.is_constraint(fn) else None


def _nearest(fn: ProxFn, u: Any) -> Any:
    """A function of the user's shows that it is a constraint by being infinite."""
    return fn.prox(_PROJECTING_RHO, u) if fn.eval(u) == inf else u


def _value(fn: ProxFn, u: Any) -> np.ndarray:
    if (value := fn.eval(u)) == inf:
        value = fn.eval(fn.prox(_PROJECTING_RHO, u))
    return np.array([value - fn.d])


def _distance(fn: ProxFn, u: Any) -> Any:
    return abs(u - _nearest(fn, u)).max()
