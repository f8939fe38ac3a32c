"""Holds a solve's result to what "converged" promises, by arithmetic that shares none with it."""

import copy
from typing import NamedTuple

import numpy as np

from cupyops import proximal as px
from tests.proximal.graphs import as_reals, from_reals
from tests.proximal.optimum import Objective, parameter


class Point(NamedTuple):
    objective: float
    violation: float  # the largest of any constraint, over its scale


class Judge:
    """`twins` has a built-in function for each one of the user's. The start is 0."""

    def __init__(self, terms, twins=None):
        self._terms = [(twins or {}).get(fn, fn) for fn in terms]
        self._objective = Objective(self._terms)
        self._floor = sum(map(_own_minimum, self._terms))
        start = self._point(
            {v: np.zeros(v._node.size) for v in self._objective.variables}
        ).objective
        self._allowance = 1e-10 * abs(start - self._floor) if np.isfinite(start) else 0
        self.optimum = self._point(self._objective.minimiser(self._floor)).objective

    def assess(self):
        """The variables' present values."""
        point = self._point(
            {v: as_reals(v, v.value).astype(float) for v in self._objective.variables}
        )
        if point.violation == 0:
            self.optimum = min(self.optimum, point.objective)
        return point

    def excess(self, point):
        """It is at most 1 where the promise holds."""
        allowed = 1e-3 * abs(self.optimum - self._floor) + self._allowance
        error = point.objective - self.optimum
        return max(error / (allowed or 1e-300), point.violation / 1e-3)

    def _point(self, values):
        objective = violation = 0.0
        for fn, u in zip(self._terms, self._objective.arguments(values), strict=True):
            weight, b = parameter(fn, "weight", 1.0), parameter(fn, "b")
            inside = _nearest_in_domain(fn, weight * (fn.beta * u - b))
            if miss := np.abs(weight * (fn.beta * u - b) - inside).max():
                scale = max(np.abs(inside).max(), self._objective.size_of(fn, values))
                violation = max(violation, miss / scale)
            objective += parameter(fn, "c") @ u + fn.gamma * u @ u + fn.d
            objective += fn.alpha * fn._eval(from_reals(fn.lin_op, inside))
        return Point(objective, violation)


def _nearest_in_domain(fn, z):
    if isinstance(fn, px.nonneg | px.poisson_norm):
        return np.maximum(z, 0)
    if isinstance(fn, px.masked_nonneg | px.box | px.ball | px.simplex):
        return as_reals(fn.lin_op, fn._prox(1, from_reals(fn.lin_op, z)))
    return z


def _own_minimum(fn):
    """Over any argument, or `d` for a function that has none."""
    if fn.c.any() or fn.gamma or isinstance(fn, px.sum_entries):
        free = copy.copy(fn)
        free._lin_op = px.Variable(fn.lin_op.shape, complex=fn.lin_op._is_complex)
        found = Objective([free]).minimiser(fn.d)
        return free.eval(from_reals(fn.lin_op, *found.values())) if found else fn.d
    if isinstance(fn, px.poisson_norm):
        counts = parameter(fn, "bp") * (parameter(fn, "weight", 1.0) != 0)
        return fn.d + fn.alpha * np.sum(counts - counts * np.log(counts + (counts == 0)))
    return fn.d
