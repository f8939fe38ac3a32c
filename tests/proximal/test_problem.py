"""What `Problem` promises around a solve: its options, its result, and its errors."""

import numpy as np
import pytest

from cupyops import proximal as px
from cupyops.compiler.program import Program
from cupyops.proximal.solvers.options import IGNORED
from tests.proximal.graphs import assert_close

SOLVERS = ["pc", "admm", "ladmm", "hqs"]
B = np.random.default_rng(0).normal(0.5, 0.5, (6, 7))


@pytest.fixture
def x():
    return px.Variable(B.shape)


def denoising(x, b=B):
    return px.sum_squares(x - b) + 0.3 * px.tv(x) + px.nonneg(x)


@pytest.fixture
def problem(x):
    return px.Problem(denoising(x))


def test_a_sum_and_lists_are_the_same(x, problem):
    fit, *rest = denoising(x)
    assert px.Problem([fit, rest[0] + rest[1]]).solve() == problem.solve()


def test_the_solver_of_a_problem_is_the_default(x, problem):
    assert px.Problem(denoising(x), solver="admm").solve() == problem.solve("admm")


def test_a_program_for_proximal(x, problem):
    options = {name: None if name in ("metric", "convlog") else "any" for name in IGNORED}
    gradient = px.grad(x, implem="halide")
    terms = [
        px.sum_squares(x - B, implem="halide"),
        0.3 * px.group_norm1(gradient, [2], implem="halide"),
        px.nonneg(x),
    ]
    assert px.Problem(terms, **options).solve(**options, tau=None) == problem.solve()


@pytest.mark.parametrize(("given", "dtype"), [(None, "float64"), (np.float32, "float32")])
def test_types_on_the_cpu(x, given, dtype):
    objective = px.Problem(denoising(x, B.astype("float32"))).solve(dtype=given)
    assert (type(objective), x.value.dtype) == (float, dtype)


def test_host_data_comes_back_to_the_host(kernels, x, problem):
    seen = []
    problem.solve(device="cuda", max_iters=3, callback=seen.append)
    assert [(type(a), a.dtype) for a in (x.value, *seen)] == [(np.ndarray, "float32")] * 2
    assert "on the CPU" not in problem.explain()
    problem.solve(x0=kernels.put(B), max_iters=3)
    assert kernels.get(x.value).shape == B.shape


def test_gpu_data_never_goes_to_the_cpu(kernels, x):
    with pytest.raises(TypeError, match="the solve"):
        px.Problem(denoising(x, kernels.put(B))).solve(device="cpu")


def test_only_a_check_reads_from_the_device(kernels, monkeypatch, x):
    problem = px.Problem(denoising(x, kernels.put(B)))
    problem.solve(max_iters=1)
    device, sizes = problem._driver.last.machine.device, []
    to_host = type(device).to_host
    monkeypatch.setattr(type(device), "to_host", lambda d, a: sizes.append(a.size) or to_host(d, a))
    problem.solve(max_iters=12, conv_check=6)
    assert len(sizes) == 2
    assert max(sizes) < B.size


@pytest.mark.parametrize("solver", SOLVERS)
def test_with_no_tolerance_every_iteration_runs(x, solver):
    problem = px.Problem(px.sum_squares(x - B) + px.norm1(x))
    objective = problem.solve(solver, eps_abs=0, eps_rel=0, max_iters=25, conv_check=10)
    result = problem.result
    assert (result.status, result.iterations) == ("max_iters", 25)
    assert list(result.history) == ["iteration", "objective", "primal_residual", "dual_residual"]
    assert {array.shape for array in result.history.values()} == {(3,)}
    assert result.history["iteration"].tolist() == [10, 20, 25]
    assert result.history["objective"][-1] == objective


def test_an_absolute_tolerance(problem):
    counts = []
    for eps_abs in (1e-2, 1e-8):
        problem.solve(eps_abs=eps_abs, eps_rel=0, conv_check=5)
        assert problem.result.status == "converged"
        counts.append(problem.result.iterations)
    assert 2 * counts[0] < counts[1]


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_iterations_give_the_projected_start(x, problem, solver):
    objective = problem.solve(solver, x0=B, max_iters=0)
    np.testing.assert_array_equal(x.value, B.clip(0))
    assert objective == pytest.approx(sum(fn.value for fn in denoising(x)))
    assert problem.result.history["objective"].size == 0


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_early_result_is_projected_onto_direct_constraints_only(x, solver):
    terms = [px.sum_squares(x - B), px.nonneg(x), px.nonneg(1 - 2 * x), px.box(px.grad(x), 0, 0)]
    problem = px.Problem(terms)
    objective = problem.solve(solver, max_iters=1, x0=B)
    assert 0 <= x.value.min() <= x.value.max() <= 0.5
    assert objective == pytest.approx(terms[0].value)
    assert problem.result.infeasibility == pytest.approx(np.abs(px.grad(x).value).max())
    assert problem.result.infeasibility > 1e-3


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_infeasible_problem_does_not_converge(x, solver):
    problem = px.Problem(px.sum_squares(x - B) + px.box(x, 0, 1) + px.box(px.conv([1, 1], x), 3, 4))
    problem.solve(solver, max_iters=300)
    assert problem.result.status == "max_iters"
    assert problem.result.infeasibility >= 1


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.filterwarnings("ignore:The solver .* diverged")
def test_a_problem_with_no_minimum_does_not_converge(x, solver):
    problem = px.Problem(px.sum_entries(x) + px.tv(x))
    problem.solve(solver, max_iters=500)
    assert problem.result.status in ("diverged", "max_iters")


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("factor", [np.nan, 30])
def test_divergence_warns(place, x, solver, factor):
    problem = px.Problem(px.sum_squares(B * x - 1) + px.denoiser(x, lambda v, sigma: factor * v))
    with pytest.warns(UserWarning, match="diverged after") as caught:
        problem.solve(solver, device=place)
    assert caught[0].filename == __file__
    assert problem.result.status == "diverged"
    assert problem.result.iterations < 5000


def test_too_large_a_theta_warns(problem):
    with pytest.warns(UserWarning, match="theta=1.1 breaks"):
        problem.solve(theta=1.1, max_iters=1)


@pytest.mark.parametrize("answer", [True, np.True_])
def test_a_callback_stops_the_solve(x, problem, answer):
    seen = []

    def callback(iterate):
        seen.append(iterate.copy())
        iterate[...] = np.nan
        return answer if seen[1:] else "not a truth value"

    objective = problem.solve(callback=callback, conv_check=3)
    assert (problem.result.status, problem.result.iterations) == ("stopped", 6)
    np.testing.assert_array_equal(x.value, seen[1])
    assert objective == pytest.approx(sum(fn.value for fn in denoising(x)))


def test_an_interrupt_between_checks_leaves_the_latest_iterate(place, x):
    calls = []

    def denoise(v, sigma):
        calls.append(sigma)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return v / 2

    problem = px.Problem(px.sum_squares(x - B) + px.denoiser(x, denoise))
    with pytest.raises(KeyboardInterrupt):
        problem.solve(device=place, conv_check=5, eps_rel=0)
    assert (problem.result.status, problem.result.iterations) == ("stopped", 7)
    interrupted = x.value
    problem.solve(device=place, max_iters=7, eps_rel=0)
    assert_close(interrupted, x.value, 1e-6)


def test_several_variables_go_in_order_of_creation():
    first, second, seen = px.Variable(2), px.Variable(()), []
    problem = px.Problem(px.sum_squares(second - 5) + px.sum_squares(first - [1, 2]))
    problem.solve(x0=[[7, 8], 9], max_iters=0)
    assert (first.value.tolist(), second.value) == ([7, 8], 9)
    problem.solve(callback=seen.append)
    np.testing.assert_allclose(np.hstack(seen[-1]), [1, 2, 5], atol=1e-6)
    with pytest.raises(
        ValueError, match=r"list of arrays of the variables' shapes \[\(2,\), \(\)\]"
    ):
        problem.solve(x0=np.zeros(3))
    with pytest.raises(ValueError, match=r"x0\[0\] has shape \(\)"):
        problem.solve(x0=[9, [7, 8]])


def test_the_progress_bar(problem, capsys):
    problem.solve()
    assert capsys.readouterr() == ("", "")
    problem.solve(verbose=1, max_iters=20)
    assert "20/20" in capsys.readouterr().err


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_second_solve_starts_afresh(place, x, solver):
    problem = px.Problem(denoising(x) + px.sum_squares(px.conv([1, 2], x)))
    first = problem.solve(solver, device=place), x.value
    assert problem.solve(solver, device=place) == first[0]
    np.testing.assert_array_equal(x.value, first[1])


@pytest.mark.parametrize("solver", ["pc", "admm", "ladmm"])
def test_a_warm_start_goes_on_from_the_last_solve(place, problem, solver):
    objective = problem.solve(solver, device=place, eps_rel=1e-5, conv_check=2)
    assert problem.result.iterations > 20
    again = problem.solve(solver, device=place, warm_start=True, conv_check=2)
    assert problem.result.iterations <= 4
    assert again == pytest.approx(objective, rel=1e-4)


@pytest.mark.parametrize("solver", ["pc", "admm"])
def test_a_new_constant_needs_no_new_program(backend, monkeypatch, x, solver):
    b = px.Constant(backend.put(B))
    problem = px.Problem(denoising(x, b))
    problem.solve(solver, max_iters=12, conv_check=10)
    b.value = backend.put(100 * B[::-1])
    with monkeypatch.context() as patch:
        patch.setattr(Program, "__init__", None)
        objective = problem.solve(solver, max_iters=12, conv_check=10)
    fresh = px.Problem(denoising(x, b))
    assert objective == pytest.approx(fresh.solve(solver, max_iters=12, conv_check=10), rel=1e-5)


def test_explain(x, problem):
    assert x.value is problem.result is None
    assert "The steps are rebalanced" in problem.explain()
    assert x.value is problem.result is None
    problem.solve(tau=0.25, sigma=0.5, max_iters=1)
    assert problem.explain().splitlines() == [
        "Solver: Chambolle and Pock's primal-dual method, on the CPU in float64.",
        "x0 = Variable((6, 7))",
        "Proximal step on x0, with tau = 0.25:",
        "    sum_squares(x0 - array[6×7])",
        "    nonneg(x0)",
        "Split off, with sigma = 0.5:",
        "    group_norm1(grad(x0, 2), alpha=0.3)",
    ]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "term",
    [
        lambda x, a: px.sum_squares(x - a),
        lambda x, a: px.sum_squares(x, b=a),
        lambda x, a: px.sum_squares(a * x),
        lambda x, a: px.sum_squares(px.conv(a, x)),
        lambda x, a: px.weighted_norm1(x, a),
    ],
)
def test_data_that_is_not_finite(backend, x, term, bad):
    array = B.copy()
    array[2, 3] = bad
    with pytest.raises(ValueError, match="NaN" if np.isnan(bad) else "infinity"):
        px.Problem(term(x, backend.put(array))).solve()


def test_a_replaced_constant_is_checked_too(x):
    b = px.Constant(B)
    problem = px.Problem(denoising(x, b))
    problem.solve()
    kept, b.value = x.value, B * np.nan
    with pytest.raises(ValueError, match=r"constant .* holds NaN"):
        problem.solve()
    assert x.value is kept


def test_an_open_box_is_not_bad_data(x):
    px.Problem(px.sum_squares(x - B) + px.box(x, -np.inf, 0.5)).solve()
    assert_close(x.value, B.clip(None, 0.5), 1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"solver": "newton"}, ValueError, "solver='newton'.*admm"),
        ({"max_iter": 3}, TypeError, "max_iter is not an option"),
        ({"rho": 1}, TypeError, "rho is not an option of the solver 'pc'.* belongs to 'admm'"),
        ({"metric": print}, ValueError, "metric must be None"),
        ({"convlog": []}, ValueError, "convlog must be None"),
        ({"x0": B.T}, ValueError, r"x0 has shape \(7, 6\), but the variable has \(6, 7\)"),
        ({"x0": B * np.nan}, ValueError, "x0 holds NaN"),
        ({"x0": B * 1j}, TypeError, "x0 has type complex"),
        ({"max_iters": -1}, ValueError, "max_iters=-1"),
        ({"max_iters": 2.5}, TypeError, "max_iters=2.5"),
        ({"conv_check": 0}, ValueError, "conv_check=0"),
        ({"eps_rel": -1}, ValueError, "eps_rel"),
        ({"eps_abs": np.nan}, ValueError, "eps_abs"),
        ({"tau": 0}, ValueError, "tau=0 must be positive"),
        ({"sigma": -1}, ValueError, "sigma"),
        ({"solver": "hqs", "rho_0": 9, "rho_max": 1}, ValueError, "rho_0=9 exceeds"),
        ({"solver": "hqs", "rho_scale": 0.5}, ValueError, "rho_scale"),
        ({"device": "gpu"}, ValueError, "device='gpu'"),
        ({"dtype": "float16"}, ValueError, "dtype='float16'"),
        ({"callback": 1}, TypeError, "callback must be a function"),
    ],
)
def test_bad_options(x, problem, options, error, message):
    with pytest.raises(error, match=message):
        problem.solve(**options)
    assert x.value is problem.result is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: px.Problem(px.norm1(x) + -0.1 * px.tv(x)), ValueError, "negative weight"),
        (lambda x: px.Problem(x - B), TypeError, "sum or a list of proximal functions"),
        (lambda x: px.Problem([]), ValueError, "no variable"),
        (lambda x: px.Problem(px.norm1(B)), ValueError, "no variable"),
        (lambda x: px.Problem(px.norm1(x), solver="lsqr"), ValueError, "solver='lsqr'"),
        (lambda x: px.Problem(px.norm1(x), tau=1), TypeError, "no option tau"),
    ],
)
def test_bad_problems(x, call, error, message):
    with pytest.raises(error, match=message):
        call(x)
