"""CVXPY's minimum of a sum of built-in functions, by an interior-point method."""

from math import prod

import numpy as np
import scipy.sparse

from cupyops import proximal as px
from tests.proximal.graphs import matrix_of


def minimum_of(terms):
    import cvxpy as cp

    unknowns = {v: cp.Variable(v.size) for fn in terms for v in fn.variables()}
    total, constraints = 0, []
    for fn in terms:
        u = affine(fn.lin_op, unknowns)
        total += fn.c.ravel() @ u + fn.gamma * cp.sum_squares(u) + fn.d
        if fn.alpha:
            weight = parameter(fn, "_weight", 1.0)
            value, domain = atom(fn, cp.multiply(weight, fn.beta * u - fn.b.ravel()), weight != 0)
            total += fn.alpha * value
            constraints += domain
    problem = cp.Problem(cp.Minimize(total), constraints)
    problem.solve(cp.CLARABEL)
    assert problem.status == "optimal"
    return problem.value


def affine(expression, unknowns):
    import cvxpy as cp

    variables = expression.variables()
    values = [v.value for v in variables]
    for v in variables:
        v.value = np.zeros(v.shape)
    offset = expression.value.ravel()
    for v, value in zip(variables, values, strict=True):
        v.value = value
    matrix = scipy.sparse.csr_array(matrix_of(px.CompGraph(expression)))
    return matrix @ cp.hstack([unknowns[v] for v in variables]) + offset


def parameter(fn, name, default=None):
    data = getattr(fn, name)
    return np.broadcast_to(data.array if data else default, fn.lin_op.shape).ravel()


def atom(fn, z, kept):
    """f(z), and the constraints of its domain."""
    import cvxpy as cp

    match fn:
        case px.sum_squares():
            return cp.sum_squares(z), []
        case px.sum_entries():
            return cp.sum(z), []
        case px.norm1():
            return cp.norm1(z), []
        case px.group_norm1():
            shape, axes = fn.lin_op.shape, fn._groups
            places = np.moveaxis(np.arange(z.size).reshape(shape), axes, range(len(axes)))
            rows = places.reshape(prod(shape[axis] for axis in axes), -1)
            return cp.sum(cp.norm(cp.vstack([z[row] for row in rows]), axis=0)), []
        case px.huber():
            return cp.sum(cp.huber(z, parameter(fn, "_delta")[0])) / 2, []
        case px.poisson_norm():
            counts = parameter(fn, "_counts")
            (seen,) = np.nonzero(counts * kept)
            return cp.sum(z) - counts[seen] @ cp.log(z[seen]), [z >= 0]
        case px.nonneg():
            return 0, [z >= 0]
        case px.masked_nonneg():
            return 0, [z >= 0, cp.multiply(parameter(fn, "_mask") == 0, z) == 0]
        case px.box():
            return 0, [z >= parameter(fn, "_lower"), z <= parameter(fn, "_upper")]
        case px.zero_prox():
            return 0, []
    raise NotImplementedError(fn)
