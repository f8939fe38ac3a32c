"""Gradients through a solve: against closed forms, and differences of other solves."""

import numpy as np
import pytest

from cupyops import proximal as px
from cupyops.proximal.solvers.machine import Machine
from tests.proximal.graphs import as_reals, from_reals
from tests.proximal.learned import CASES, direction_for, slope_along
from tests.proximal.optimum import Objective

TIGHT = {"eps_abs": 1e-11, "eps_rel": 0, "max_iters": 20_000, "dtype": "float64"}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@pytest.mark.parametrize("solver", ["pc", "ladmm", "admm", "cg", "fista"])
def test_ridge_regression_in_closed_form(place, solver):
    x, matrix, data, weight = px.Variable(4), noise(7, 4), noise(7, seed=1), 0.3
    constants = A, b, w = [*map(px.Constant, (matrix, data, weight))]
    problem = px.Problem(px.sum_squares(A @ x - b) + w * px.sum_squares(x))
    problem.solve(solver, device=place, **TIGHT)
    before = x.value.copy()
    found = problem.pullback(upstream := noise(4, seed=2), constants)

    hessian = matrix.T @ matrix + weight * np.eye(4)
    best, p = np.linalg.solve(hessian, np.stack([matrix.T @ data, upstream], 1)).T
    of_matrix = np.outer(data - matrix @ best, p) - np.outer(matrix @ p, best)
    for actual, expected in zip(found, (of_matrix, matrix @ p, -p @ best), strict=True):
        assert actual.shape == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)
    np.testing.assert_array_equal(x.value, before)


def test_a_wiener_filter_in_closed_form():
    """Its kernel goes through Fourier transforms."""
    x, taps, data, upstream = px.Variable((18, 18)), noise(18, 18) / 18, *noise(2, 18, 18, seed=1)
    constants = kernel, b = px.Constant(taps), px.Constant(data)
    problem = px.Problem(px.sum_squares(px.conv(kernel, x) - b) + px.sum_squares(x))
    problem.solve(**TIGHT)
    k, y, g = np.fft.fft2([np.fft.ifftshift(taps), data, upstream])
    best, p = k.conj() * y / (abs(k) ** 2 + 1), g / (abs(k) ** 2 + 1)
    of_kernel = np.fft.fftshift(np.fft.ifft2((y - k * best) * p.conj() - k * p * best.conj()))
    expected = of_kernel.real, np.fft.ifft2(k * p).real
    np.testing.assert_allclose(problem.pullback(upstream, constants), expected, atol=1e-6)


@pytest.mark.sweep(8)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CASES)
def test_central_differences_of_cvxpys_solutions(name, seed):
    pytest.importorskip("cvxpy")
    x, terms, constants = CASES[name](np.random.default_rng(seed))
    problem, upstream = px.Problem(terms), from_reals(x, noise(x._node.size))
    problem.solve(**TIGHT)
    gradients = problem.pullback(upstream, constants)

    def loss():
        tight = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-13)
        return Objective(terms).solved(**tight)[1][x] @ as_reals(x, upstream)

    for constant, gradient in zip(constants, gradients, strict=True):
        direction = direction_for(constant, gradient)
        expected = slope_along(loss, constant, direction, 1e-3)
        assert abs(expected) > 1e-3
        assert np.vdot(gradient, direction).real == pytest.approx(expected, 1e-3)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_of_a_backward_pass(kernels, name):
    x, terms, constants = CASES[name](np.random.default_rng(0))
    problem, results = px.Problem(terms), []
    # Each device finds a scan's norm itself, in float32, so it would choose slightly other steps.
    steps = {"tau": 0.1, "sigma": 0.1} if name == "tomography" else {}
    for device in ("cpu", "cuda"):
        problem.solve(device=device, dtype="float64", max_iters=9, eps_rel=0, **steps)
        results.append(problem.pullback(from_reals(x, noise(x._node.size)), constants))
    for expected, actual in zip(*results, strict=True):
        assert np.abs(actual - expected).max() <= 1e-8 * np.abs(expected).max()


def denoising(shape=(6, 7)):
    x, b, weight = px.Variable(shape), px.Constant(noise(*shape)), px.Constant(0.4)
    return px.Problem(px.sum_squares(x - b) + weight * px.tv(x)), x, [b, weight]


def test_the_backward_pass_of_total_variation_is_one_tiled_kernel(kernels):
    problem, x, constants = denoising((70, 90))
    results = []
    for device in ("cpu", "cuda"):
        problem.solve(device=device, dtype="float64", max_iters=11, eps_rel=0)
        results.append(problem.pullback(noise(*x.shape, seed=1), constants)[0])
    np.testing.assert_allclose(*results, atol=1e-9)
    binding = problem._driver._pullbacks[problem._driver.last]._iterate.on(
        problem._driver.last.machine.device, "float64"
    )
    assert len(binding.lowered.outline) == 1
    assert binding.depth > 1


@pytest.mark.parametrize("solver", ["ladmm", "admm", "hqs", "fista", "mlem"])
@pytest.mark.filterwarnings("ignore:The solve")
def test_any_method_may_have_found_the_solution(solver):
    x, counts = px.Variable(5), px.Constant(20 + noise(9))
    seen, results = (np.eye(9, 5) + 0.1) @ x + 1, []
    fit = px.huber(seen - counts, 3) if solver == "fista" else px.poisson_norm(seen, counts)
    problem = px.Problem(fit + px.nonneg(x[::-1] - 28 * np.eye(5)[0] if solver != "mlem" else x))
    for each in ("pc", solver):
        problem.solve(each, eps_rel=1e-8)
        results.append(problem.pullback(noise(5), [counts])[0])
    np.testing.assert_allclose(*results, atol=1e-4)


def test_several_variables_and_a_hidden_one():
    x, w, b = px.Variable(6), px.Variable(6), px.Constant(noise(6))
    problem = px.Problem(px.sum_squares(x + w - b) + px.tgv(x, 0.3, 0.2) + px.sum_squares(w))
    upstream = noise(2, 6, seed=1)

    def loss():
        problem.solve(**TIGHT)
        return np.vdot([x.value, w.value], upstream)

    loss()
    (gradient,) = problem.pullback([*upstream], [b])
    assert gradient @ noise(6) == pytest.approx(slope_along(loss, b, noise(6), 1e-4), 1e-4)


def test_it_stores_no_iterates_and_leaves_the_solve_as_it_was(monkeypatch):
    problem, x, constants = denoising((6, 8))
    sizes, empty = [], Machine.empty
    monkeypatch.setattr(Machine, "empty", lambda *a: sizes[-1].append(a[1]) or empty(*a))
    for count in (60, 600):
        sizes.append([])
        problem.solve(max_iters=count, eps_rel=0)
        state = problem._driver.last.engine.state.copy()
        sizes[-1].clear()
        problem.pullback(np.ones(x.shape), constants)
        np.testing.assert_array_equal(problem._driver.last.engine.state, state)
    assert sizes == [[x.size, 3 * x.size]] * 2  # the upstream gradient, and the point


def test_data_under_a_weight_of_0_has_no_gradient():
    x, b = px.Variable(4), px.Constant([1, np.nan, 2, 5])
    problem = px.Problem(px.weighted_sum_squares(x - b, [1, 0, 1, 1]) + px.sum_squares(px.grad(x)))
    problem.solve(**TIGHT)
    (gradient,) = problem.pullback(np.ones(4), [b])
    assert gradient[1] == 0
    assert gradient.sum() == pytest.approx(4)  # since an offset passes through


def test_it_warns_if_either_pass_falls_short():
    problem, x, constants = denoising()
    with pytest.warns(UserWarning, match="max_iters"):
        problem.solve(max_iters=3)
    with pytest.warns(
        UserWarning, match="solve ended as 'max_iters'|backward pass reached"
    ) as seen:
        problem.pullback(noise(*x.shape), constants)
    assert len(seen) == 2


def test_what_pullback_refuses():
    problem, x, (b, weight) = denoising()
    ones = np.ones(x.shape)
    with pytest.raises(RuntimeError, match="Call solve first"):
        problem.pullback(ones, [b])
    problem.solve()
    for arguments, error, message in (
        ((ones, b), TypeError, "must be a list of the problem's Constants"),
        ((ones, [x]), TypeError, "must be a list of the problem's Constants"),
        ((ones, [b, b]), ValueError, "each only once"),
        ((ones, [px.Constant(1)]), ValueError, r"constants\[0\].* does not hold"),
        ((ones.T, [b]), ValueError, r"upstream has shape \(7, 6\)"),
        ((1j * ones, [b]), TypeError, "upstream has type complex"),
        ((np.nan * ones, [b]), ValueError, "upstream holds NaN"),
    ):
        with pytest.raises(error, match=message):
            problem.pullback(*arguments)
    weight.value = 1
    with pytest.raises(RuntimeError, match="Solve again"):
        problem.pullback(ones, [b])


class Own(px.norm1):
    pass


@pytest.mark.parametrize(
    "prior",
    [
        Own,
        px.patch_NLM,
        lambda x: px.denoiser(x, lambda v, s: v),
        lambda x: px.diff_fn(x, np.sum, np.ones_like),
    ],
)
def test_a_step_with_no_derivative_is_named(prior):
    x, b = px.Variable((3, 3)), px.Constant(noise(3, 3))
    problem = px.Problem(px.sum_squares(x - b) + prior(x))
    problem.solve(max_iters=1, eps_rel=0)
    with pytest.raises(TypeError, match=f"{type(prior(x)).__name__}.* has no derivative"):
        problem.pullback(b.value, [b])


def test_indices_have_no_gradient():
    x, indices = px.Variable(3), px.Constant([[0, 2]])
    problem = px.Problem(px.sum_squares(px.uneven_subsample(x, indices) - 1))
    problem.solve()
    with pytest.raises(TypeError, match="holds indices"):
        problem.pullback(np.ones(3), [indices])
