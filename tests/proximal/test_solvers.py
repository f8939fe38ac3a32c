"""Untuned, the solvers reach the optimum, and their kernels follow the NumPy definition."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from cupyops import proximal as px
from cupyops.compiler.graph import sums
from examples.inverse_problems import CASES
from tests.proximal.graphs import assert_close
from tests.proximal.optimum import minimum_of
from tests.proximal.problems import RandomProblem

EXACT = ["pc", "admm", "ladmm"]
ALL = [*EXACT, "hqs"]

GOLDEN = dict(np.load(Path(__file__).parents[1] / "data/tv_denoise.npz"))
SIDE = 16


def tv_denoising(unit=1):
    x = px.Variable(GOLDEN["y"].shape)
    prior = unit * float(GOLDEN["lam"]) * px.group_norm1(px.grad(x), [2])
    return x, px.Problem(px.sum_squares(x - unit * GOLDEN["y"]) + prior)


@cache
def minimum_of_example(name):
    return minimum_of(CASES[name](SIDE).terms)


@pytest.mark.parametrize("solver", EXACT)
@pytest.mark.parametrize("unit", [1, 1000, 0.001])
def test_tv_denoising_in_any_units(place, solver, unit):
    x, problem = tv_denoising(unit)
    objective = problem.solve(solver, device=place) / unit**2
    assert problem.result.status == "converged"
    assert objective == pytest.approx(GOLDEN["iso.objective"], rel=1e-4)
    assert_close(x.value / unit, GOLDEN["iso.x"], 5e-3)


def test_tv_denoising_where_the_data_is(backend):
    x = px.Variable(GOLDEN["y"].shape)
    problem = px.Problem(px.sum_squares(x - backend.put(GOLDEN["y"])) + 0.2 * px.tv(x))
    assert problem.solve() == pytest.approx(GOLDEN["iso.objective"], rel=1e-4)
    assert problem.result.status == "converged"
    assert backend.get(x.value).dtype == ("float64" if backend.name == "cpu" else "float32")


@pytest.mark.sweep(5)
@pytest.mark.parametrize("solver", ALL)
@pytest.mark.parametrize("name", CASES)
def test_an_example_with_the_defaults(place, name, solver):
    terms = CASES[name](SIDE).terms
    problem = px.Problem(terms)
    objective = problem.solve(solver, device=place)
    assert objective == pytest.approx(minimum_of_example(name), rel=1e-3)
    assert objective == pytest.approx(sum(fn.value for fn in terms), rel=1e-5)
    assert problem.result.status == "converged" or solver == "hqs"
    assert problem.result.infeasibility == 0


@pytest.mark.sweep(2)
@pytest.mark.parametrize("solver", EXACT)
@pytest.mark.parametrize("name", CASES)
def test_an_example_with_tight_tolerances(place, name, solver):
    problem = px.Problem(CASES[name](SIDE).terms)
    objective = problem.solve(solver, device=place, dtype="float64", eps_rel=1e-6)
    assert objective == pytest.approx(minimum_of_example(name), rel=1e-5)


@pytest.mark.sweep(6)
@pytest.mark.parametrize("seed", range(24))
def test_a_random_problem(place, seed):
    terms = RandomProblem(seed).terms
    minimum, problem = minimum_of(terms), px.Problem(terms)
    for solver in EXACT:
        objective = problem.solve(solver, device=place, dtype=["float64", "float32"][seed % 2])
        assert objective == pytest.approx(minimum, rel=1e-3)


@pytest.mark.parametrize("solver", ["pc", "ladmm"])
def test_the_steps_do_not_run_apart_on_a_linear_programme(solver):
    terms = RandomProblem(66).terms
    assert px.Problem(terms).solve(solver) == pytest.approx(minimum_of(terms), rel=1e-3)


@pytest.mark.parametrize("solver", ALL)
def test_three_variables(place, solver):
    b = GOLDEN["y"][:12, :12]
    cartoon, spikes, shading = (px.Variable(b.shape) for _ in range(3))
    terms = [
        px.sum_squares(cartoon + spikes + 100 * shading - b),
        0.1 * px.tv(cartoon),
        0.15 * px.norm1(spikes),
        1e4 * px.sum_squares(px.grad(shading)),
    ]
    problem = px.Problem(terms)
    assert problem.solve(solver, device=place) == pytest.approx(minimum_of(terms), rel=1e-3)
    assert problem.result.status == "converged" or solver == "hqs"


Y = np.array([1.0, 2, 3])
SMALL = {
    "a scaled difference": (lambda x: px.sum_squares(2 * (x - Y)), Y, 0),
    "a number": (lambda x: px.sum_squares(x - 1), 1, 0),
    "two squares": (lambda x: px.sum_squares(x - Y) + px.sum_squares(x - 3 * Y), 2 * Y, 28),
    "a norm alone": (px.norm1, 0, 0),
    "a constraint alone": (lambda x: px.box(x, Y, Y), Y, 0),
    "a linear cost": (lambda x: px.sum_entries(-Y * x) + px.box(x, 0, 2), 2, -12),
    "two intervals": (lambda x: [px.norm1(x - Y), px.box(x, -5, 2), px.nonneg(x - 2)], 2, 2),
    "a constant term": (lambda x: px.sum_squares(x - Y) + px.norm1(Y) + 4, Y, 10),
    "a zero operator": (lambda x: px.sum_squares(x - Y) + px.norm1(0 * x - 1), Y, 3),
    "a zero weight": (lambda x: px.sum_squares(x - Y) + 0 * px.tv(x), Y, 0),
    "an equation": (lambda x: px.sum_squares(x) + px.box(px.conv([1, 1, 1], x), 6, 6), 2, 12),
}


@pytest.mark.parametrize("solver", ALL)
@pytest.mark.parametrize("name", SMALL)
def test_a_problem_with_a_known_answer(place, name, solver):
    terms, answer, minimum = SMALL[name]
    x = px.Variable(3)
    problem = px.Problem(terms(x))
    tolerance = 2e-2 if solver == "hqs" else 3e-3
    assert problem.solve(solver, device=place) == pytest.approx(minimum, abs=tolerance)
    np.testing.assert_allclose(x.value, answer, atol=tolerance)
    assert problem.result.status == "converged"


@pytest.mark.parametrize(
    ("solver", "steps"),
    [
        ("pock_chambolle", {"tau": 0.02, "sigma": 6, "theta": 1}),
        ("pc", {"tau": 0.02}),
        ("pc", {"sigma": 6}),
        ("admm", {"rho": 10}),
        ("linearized_admm", {"lmb": 0.16, "mu": 0.02}),
        ("ladmm", {"lmb": 0.2}),
        ("half_quadratic_splitting", {"rho_0": 2, "rho_scale": 1.2, "rho_max": 1e4}),
    ],
)
def test_sound_steps_by_hand(place, solver, steps, recwarn):
    _, problem = tv_denoising()
    objective = problem.solve(solver, device=place, **steps)
    assert objective == pytest.approx(GOLDEN["iso.objective"], rel=1e-3)
    assert not recwarn.list


def test_steps_by_hand_give_the_textbook_iteration():
    """Chambolle and Pock's, with the primal step first."""
    y, tau, sigma, theta = GOLDEN["y"].astype("float64"), 0.1, 1.2, 0.7
    x, problem = tv_denoising()
    problem.solve(tau=tau, sigma=sigma, theta=theta, max_iters=7)
    K, image, dual = px.CompGraph(px.grad(x)), np.zeros(y.size), np.zeros((y.size, 2))
    for _ in range(7):
        before = image
        image = (image - tau * K.adjoint(dual.ravel()) + 2 * tau * y.ravel()) / (1 + 2 * tau)
        dual += sigma * K.forward(image + theta * (image - before)).reshape(-1, 2)
        dual /= np.maximum(np.linalg.norm(dual, axis=1, keepdims=True) / 0.2, 1)
    assert_close(x.value.ravel(), image, 1e-12)


@pytest.mark.parametrize(
    ("solver", "steps"), [("pc", {"tau": 10, "sigma": 10}), ("ladmm", {"lmb": 0.1, "mu": 10})]
)
def test_steps_that_are_too_large(place, solver, steps):
    _, problem = tv_denoising()
    with pytest.warns(UserWarning, match="breaks the method's condition.* factor of 7") as caught:
        problem.solve(solver, device=place, max_iters=1000, **steps)
    assert caught[0].filename == __file__
    assert problem.result.status == "max_iters"


def smooth(x):
    return px.sum_squares(px.conv([[1, 2], [3, 5]], x) - 1)


@pytest.mark.parametrize(
    ("terms", "way"),
    [
        (lambda x: px.sum_squares(np.arange(6.0) * x - 1) + px.norm1(x), "in space"),
        (lambda x: smooth(x) + px.nonneg(x), "Fourier transform of axes (0, 1)"),
        (lambda x: px.sum_squares(x - 1) + px.tv(x), "cosine transform of axes (0, 1)"),
        (lambda x: smooth(x) + px.tv(x), "conjugate gradients"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_least_squares_is_direct_where_it_is_diagonal(place, terms, way, dtype):
    problem = px.Problem(terms(px.Variable((5, 6))))
    problem.solve("admm", device=place, dtype=dtype, max_iters=1)
    assert way in problem.explain()


def assert_follows_the_cpu(variables, terms, solver, dtype):
    options = {"max_iters": 2, "max_inner_iters": 3} if solver == "hqs" else {"max_iters": 12}
    problem, outcomes = px.Problem(terms), []
    for device in ("cpu", "cuda"):
        objective = problem.solve(solver, device=device, dtype=dtype, conv_check=5, **options)
        numbers = np.concatenate([[objective], *problem.result.history.values()])
        outcomes.append((np.concatenate([x.value.ravel() for x in variables]), numbers))
    tolerance = 1e-4 if dtype == "float32" else 1e-9
    (x, numbers), (expected_x, expected_numbers) = outcomes[::-1]
    assert x.dtype == dtype
    assert_close(x, expected_x, tolerance)
    np.testing.assert_allclose(numbers, expected_numbers, rtol=100 * tolerance, atol=tolerance)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("name", "solver"), [*zip(CASES, ["admm", "pc", "hqs", "ladmm", "pc"], strict=True)]
)
def test_the_kernels_of_an_example(kernels, name, solver):
    case = CASES[name](10)
    assert_follows_the_cpu([case.x], case.terms, solver, "float32")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("seed", range(4))
def test_the_kernels_of_a_random_problem(kernels, eager_patches, monkeypatch, seed):
    monkeypatch.setattr(sums, "_MOST_FOR_ONE_BLOCK", 16)  # so that sums take two stages
    problem = RandomProblem(seed)
    assert_follows_the_cpu(problem.variables, problem.terms, ALL[seed], "float64")


@pytest.mark.gpu
@pytest.mark.parametrize("solver", ALL)
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_of_a_large_example(name, solver):
    case = CASES[name](601)
    assert_follows_the_cpu([case.x], case.terms, solver, "float64")
