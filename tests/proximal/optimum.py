"""CVXPY's minimum of a sum of built-in functions, by an interior-point method."""

import warnings
from math import prod

import numpy as np
import scipy.sparse

from cupyops import proximal as px
from tests.proximal.graphs import as_reals, matrix_of


def minimum_of(terms):
    return Objective(terms).solved()[0]


class Objective:
    """A sum of functions, each of a sparse matrix times its variables plus an offset.

    A complex number is two real ones.
    """

    def __init__(self, terms):
        self._terms = list(terms)
        self.variables = list({v: None for fn in terms for v in fn.variables()})
        self._maps = {fn: affine(fn.lin_op) for fn in terms}

    def arguments(self, values):
        return [m @ _joined(np, fn, values) + k for fn, (m, k) in self._maps.items()]

    def size_of(self, fn, values):
        """The largest of a function's data, or a thousandth of what it is the difference of."""
        matrix, offset = self._maps[fn]
        operands = abs(matrix) @ abs(_joined(np, fn, values))
        return max(abs(offset).max(), abs(fn.b).max(), 1e-3 * operands.max())

    def solved(self, centre=None, unit=1, **settings):
        """The minimum and the variables there, or None if it is unbounded."""
        import cvxpy as cp

        unknowns = {
            v: cp.Variable(v._node.size) + (centre[v] if centre else 0) for v in self.variables
        }
        total, constraints = 0, []
        for fn in self._terms:
            matrix, offset = self._maps[fn]
            u = matrix @ _joined(cp, fn, unknowns) + offset
            total += parameter(fn, "c") @ u + fn.gamma * cp.sum_squares(u) + fn.d
            if fn.alpha:
                weight = parameter(fn, "weight", 1.0)
                z = cp.multiply(weight, fn.beta * u - parameter(fn, "b"))
                value, domain = atom(fn, z, weight != 0)
                total += fn.alpha * value
                constraints += domain
        problem = cp.Problem(cp.Minimize(total / unit), constraints)
        problem.solve(cp.CLARABEL, **settings)
        if problem.status.startswith("unbounded"):
            return None
        assert problem.status == "optimal" or (settings and problem.status == "optimal_inaccurate")
        return problem.value * unit, {v: each.value for v, each in unknowns.items()}

    def minimiser(self, floor):
        """For weights that lie far apart: each solve is centred and scaled by the one before."""
        import cvxpy as cp

        found, unit = None, max(abs(fn.alpha) for fn in self._terms) or 1
        tight = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-11)
        for _ in range(3):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    if not (answer := self.solved(found, unit, **tight)):
                        break
                unit, found = max(abs(answer[0] - floor), 1e-6 * unit), answer[1]
            except (cp.SolverError, AssertionError):
                unit *= 1e-3 if found is None else 1e2
        return found


def _joined(module, fn, values):
    return module.hstack([values[v] for v in fn.variables()])


def affine(expression):
    """Its sparse matrix, and its offset."""
    variables = expression.variables()
    values = [v.value for v in variables]
    for v in variables:
        v.value = np.zeros(v.shape)
    offset = as_reals(expression, expression.value)
    for v, value in zip(variables, values, strict=True):
        v.value = value
    return scipy.sparse.csr_array(matrix_of(px.CompGraph(expression))), offset


def parameter(fn, name, default=None):
    array = fn._terms.array(name) if name in fn._terms.given else default
    array = np.broadcast_to(array, fn.lin_op.shape)
    return as_reals(fn.lin_op, array) if name in "bc" else array.repeat(1 + fn.lin_op._is_complex)


def _members(fn):
    """The places of its groups' elements, with a column for each group."""
    shape, axes = fn.lin_op._node.shape, fn._node_groups
    places = np.moveaxis(np.arange(prod(shape)).reshape(shape), axes, range(len(axes)))
    return places.reshape(prod(shape[axis] for axis in axes), -1)


def atom(fn, z, kept):
    """f(z), and the constraints of its domain."""
    import cvxpy as cp

    def lengths():
        if not fn._node_groups:
            return cp.abs(z)
        return cp.norm(cp.vstack([z[row] for row in _members(fn)]), axis=0)

    match fn:
        case px.sum_squares():
            return cp.sum_squares(z), []
        case px.sum_entries():
            return cp.sum(z), []
        case px.norm1() | px.group_norm1():
            return cp.sum(lengths()), []
        case px.huber():
            return cp.sum(
                cp.huber(lengths() if fn._node_groups else z, parameter(fn, "delta")[0])
            ) / 2, []
        case px.poisson_norm():
            counts = parameter(fn, "bp")
            (seen,) = np.nonzero(counts * kept)
            return cp.sum(z) - counts[seen] @ cp.log(z[seen]), [z >= 0]
        case px.nonneg():
            return 0, [z >= 0]
        case px.masked_nonneg():
            return 0, [z >= 0, cp.multiply(parameter(fn, "mask") == 0, z) == 0]
        case px.box():
            return 0, [z >= parameter(fn, "lower"), z <= parameter(fn, "upper")]
        case px.ball():
            return 0, [cp.norm(z) <= parameter(fn, "radius")[0]]
        case px.simplex():
            return 0, [z >= 0, sum(z[row] for row in _members(fn)) == 1]
        case px.nuclear_norm() if fn.lin_op._is_complex:  # whose real form has each value twice
            sides = [fn.lin_op.shape[axis] for axis in fn._groups]
            parts = [[z[each[i::2].reshape(sides)] for i in (0, 1)] for each in _members(fn).T]
            return sum(cp.normNuc(cp.bmat([[a, -b], [b, a]])) for a, b in parts) / 2, []
        case px.nuclear_norm():
            sides = [fn.lin_op.shape[axis] for axis in fn._groups]
            return sum(cp.normNuc(z[each.reshape(sides)]) for each in _members(fn).T), []
        case px.zero_prox():
            return 0, []
    raise NotImplementedError(fn)
