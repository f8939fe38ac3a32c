"""A `Constant` may be any coefficient, and all that follows from it follows its value."""

import pickle

import numpy as np
import pytest

from cupyops import proximal as px
from cupyops.compiler import structure
from tests.proximal.graphs import assert_close

SHAPE = (6, 5, 3)
B = np.random.default_rng(9).random(SHAPE)


def values(shape):
    return [np.random.default_rng(seed).uniform(0.5, 1.5, shape) for seed in (0, 1)]


OPERATORS = {
    "a number": (lambda c, x: c * x, values(())),
    "a mask": (lambda c, x: x * c, values((5, 1))),
    "an expression": (lambda c, x: px.mul_elemwise(1 - 2 * c, x), values(3)),
    "a divisor": (lambda c, x: x / c, values(3)),
    "scale": (px.scale, values(1)),
    "conv": (px.conv, [each - 1 for each in values((3, 2))]),
    "conv by Fourier": (px.conv, [each - 1 for each in values((16, 15))]),
    "conv_nofft": (px.conv_nofft, values((3, 2))),
    "matrices": (px.pxwise_matrixmult, values((5, 2, 3))),
    "colours": (lambda c, x: px.mul_color(x, c), values((3, 3))),
    "warp": (lambda c, x: px.warp(x, c), [np.eye(3) + 0.1 * values((3, 3))[0], np.ones((3, 3))]),
    "indices": (
        lambda c, x: px.uneven_subsample(x, c),
        [(4 * v - 3).astype(int) for v in values((3, 9))],
    ),
}

FUNCTIONS = {
    "a weight": (lambda c, x: 2 * (c * px.tv(x, 2)), values(())),
    "a weight on a sum": (
        lambda c, x: (px.norm1(x, c=B, gamma=1, d=2) + px.nonneg(x))[0] * c + 1,
        values(()),
    ),
    "a divisor of a term": (lambda c, x: px.norm1(x) / c, values(())),
    "alpha": (lambda c, x: px.sum_squares(x, alpha=c), values(())),
    "beta": (lambda c, x: px.norm1(x, beta=c, b=1), [np.array(1.0), np.array(-2.0)]),
    "gamma and d": (lambda c, x: px.norm1(x, gamma=c, d=c), [np.array(0.0), np.array(2.0)]),
    "b and c": (lambda c, x: 3 * px.norm1(x, b=c, c=c), [np.zeros(3), np.ones(3)]),
    "delta": (lambda c, x: px.huber(x, c), values(3)),
    "counts": (lambda c, x: px.poisson_norm(x, c), values(SHAPE)),
    "bounds": (lambda c, x: px.box(x, -c, c / 2), values(())),
    "weights": (lambda c, x: px.weighted_norm1(x, c), [each.round() - 1 for each in values(SHAPE)]),
}


def plain(value):
    return value if value.shape else float(value)


def forbid_planning(monkeypatch):
    monkeypatch.setattr(structure, "_traced", lambda *_: pytest.fail("It was planned again."))


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator(backend, monkeypatch, name):
    (build, arrays), x = OPERATORS[name], px.Variable(SHAPE)
    constant = px.Constant(backend.put(arrays[0]))
    graph = px.CompGraph(build(constant, x))
    for array in arrays:
        constant.value, fresh = backend.put(array), px.CompGraph(build(plain(array), x))
        image = graph.forward(backend.put(B))
        assert_close(backend.get(image), fresh.forward(B), 1e-13)
        assert_close(backend.get(graph.adjoint(image)), fresh.adjoint(fresh.forward(B)), 1e-13)
        assert graph.norm_bound == pytest.approx(fresh.norm_bound)
        forbid_planning(monkeypatch)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(backend, monkeypatch, name):
    (build, arrays), x = FUNCTIONS[name], px.Variable(SHAPE)
    constant = px.Constant(backend.put(arrays[0]))
    fn = build(constant, x)
    v = np.random.default_rng(2).standard_normal(fn.lin_op.shape)
    for array in arrays:
        constant.value, fresh = backend.put(array), build(plain(array), x)
        point = fn.prox(1.5, backend.put(v))
        assert_close(backend.get(point), fresh.prox(1.5, v), 1e-13)
        assert fn.eval(point) == pytest.approx(fresh.eval(backend.get(point)))
        assert (fn.alpha, fn.beta, fn.gamma, fn.d) == pytest.approx(
            (fresh.alpha, fresh.beta, fresh.gamma, fresh.d)
        )
        forbid_planning(monkeypatch)


def terms_with(name, coefficient, x):
    term = (
        px.norm1(OPERATORS[name][0](coefficient, x))
        if name in OPERATORS
        else FUNCTIONS[name][0](coefficient, x)
    )
    return px.sum_squares(x - B) + 0.1 * term


@pytest.mark.parametrize("solver", ["pc", "admm"])
@pytest.mark.parametrize("name", OPERATORS | FUNCTIONS)
def test_a_stored_problem_follows_its_constant(place, name, solver):
    arrays, x = (OPERATORS | FUNCTIONS)[name][1], px.Variable(SHAPE)
    constant = px.Constant(arrays[0])
    constant, problem = pickle.loads(
        pickle.dumps((constant, px.Problem(terms_with(name, constant, x))))
    )
    options = {"max_iters": 25, "conv_check": 10, "eps_rel": 0, "dtype": "float64"}
    for array in arrays:
        constant.value = array
        expected = px.Problem(terms_with(name, plain(array), x)).solve(solver, **options)
        assert problem.solve(solver, device=place, **options) == pytest.approx(expected, rel=1e-7)


def test_a_sweep_of_weights_plans_nothing_and_starts_warm(kernels, monkeypatch):
    weight, x = px.Constant(0.05), px.Variable(SHAPE)
    problem = px.Problem(px.sum_squares(x - kernels.put(B)) + px.tgv(x, weight, 2 * weight, 2))
    first = problem.solve(max_iters=40, conv_check=20, eps_rel=0)
    problem.solve(max_iters=1, eps_rel=0, warm_start=True)
    forbid_planning(monkeypatch)
    weight.value = 0.0501
    assert problem.solve(max_iters=1, eps_rel=0, warm_start=True) == pytest.approx(first, rel=0.05)


def test_a_weight_of_zero_drops_a_constraint():
    weight, x = px.Constant(1.0), px.Variable(2)
    problem = px.Problem(px.sum_squares(x + 1) + weight * px.nonneg(x))
    for weight.value, expected in ((1, 0), (0, -1)):
        problem.solve()
        np.testing.assert_allclose(x.value, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "bad", "error", "message"),
    [
        ("a weight", -1, ValueError, "alpha=-"),
        ("a weight", np.nan, ValueError, "alpha=nan"),
        ("beta", 0, ValueError, "beta=0"),
        ("delta", [1, 0, 1], ValueError, "delta must be positive"),
        ("bounds", -1, ValueError, "box is empty"),
        ("a divisor", [1, 0, 1], ZeroDivisionError, "divided by 0"),
        ("conv", np.full((3, 2), np.nan), ValueError, "kernel .* holds NaN"),
        ("warp", np.full((3, 3), np.inf), ValueError, "H .* infinity"),
        ("indices", np.ones((3, 9)), TypeError, "must hold integers"),
    ],
)
def test_a_bad_replacement_is_refused_and_can_be_mended(name, bad, error, message):
    good = (OPERATORS | FUNCTIONS)[name][1][0]
    constant = px.Constant(good)
    problem = px.Problem(terms_with(name, constant, px.Variable(SHAPE)))
    first, constant.value = problem.solve(max_iters=3, eps_rel=0), bad
    with pytest.raises(error, match=message):
        problem.solve()
    constant.value = good
    assert problem.solve(max_iters=3, eps_rel=0) == first


def test_a_weight_must_be_one_number():
    with pytest.raises(ValueError, match=r"has shape \(2,\), but it must be one number"):
        px.Constant([1, 2]) * px.norm1(px.Variable(2))
