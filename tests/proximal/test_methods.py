"""The methods for special problems: "cg", "fista" and "mlem"."""

import gc
import re
import weakref

import numpy as np
import pytest
from scipy import fft, ndimage, signal, sparse

from cupyops import proximal as px
from cupyops.compiler.program import evaluated
from cupyops.proximal.solvers.diagonal import diagonal
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Term
from examples.inverse_problems import CASES
from tests.proximal import study
from tests.proximal.graphs import assert_close, matrix_of
from tests.proximal.optimum import minimum_of
from tests.proximal.problems import SpecialProblem
from tests.proximal.test_solvers import assert_follows_the_cpu

ss = px.sum_squares


def uniform(seed, *shape):
    return np.random.default_rng(seed).random(shape)


def solved(terms, *solver, **options):
    problem = px.Problem(terms)
    objective = problem.solve(*solver, **options)
    assert problem.result.status == "converged"
    return objective


def test_cg_on_an_ill_conditioned_matrix(place):
    v = px.Variable(20)
    terms = ss(px.pxwise_matrixmult(uniform(0, 20, 20), v) - uniform(1, 20)) + 1e-6 * ss(v)
    assert solved(terms, "cg", device=place, dtype="float64") == pytest.approx(1.5058e-4, rel=1e-4)


@pytest.mark.parametrize("product", [np.matmul, px.pxwise_matrixmult, "sparse", "own"])
def test_cg_with_one_column_10000_times_the_others(place, product):
    matrix, b, v = uniform(0, 40, 10) * [1e4, *[1] * 9], uniform(1, 40), px.Variable(10)

    def times(matrix):
        return lambda x, out: np.copyto(out, (np.asarray(matrix, like=x) * x).sum(1))

    seen = {
        np.matmul: lambda: matrix @ v,
        "sparse": lambda: sparse.csr_array(matrix) @ v,
        "own": lambda: px.LinOpFactory(10, 40, times(matrix), times(matrix.T))(v),
    }.get(product, lambda: product(matrix, v))()
    solved(ss(seen - b), "cg", device=place, dtype="float64", max_iters=40)
    assert_close(v.value, np.linalg.lstsq(matrix, b, rcond=None)[0], 1e-8)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: uniform(1, 18, 20) * x - 1,
        lambda x: px.vstack([-x[::2, 3:], 3 * px.pad(x, 2, "reflect")]),
        lambda x: px.conv(uniform(1, 3, 4) - 0.5, x, mode="constant"),
        lambda x: px.conv(uniform(1, 16, 17), x),
        lambda x: px.conv(np.outer(uniform(1, 5), uniform(2, 6)), x, mode="valid"),
        lambda x: (uniform(1, 7, 18) - 0.5) @ x,
        lambda x: sparse.random(30, 18, 0.2, random_state=0) @ x,
        lambda x: px.broadcast_to(x.sum(0), (2, 20)),
    ],
)
def test_the_preconditioner_is_the_diagonal(build):
    x = px.Variable((18, 20))
    seen = build(x)
    weights = px.Constant(uniform(3, *seen.shape))
    found = diagonal(Term(ss(seen)), weights._node, Machine(None, "float64"))[x]
    expected = weights.value.ravel() @ matrix_of(px.CompGraph(seen)) ** 2
    assert_close(evaluated(found).array.ravel(), expected, 1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cg_stays_at_the_optimum_of_a_singular_problem(place, dtype):
    x, y, b = px.Variable((12, 12)), px.Variable(3), uniform(0, 12, 12, 2)
    terms = [ss(px.grad(x) - b), ss(y[:2] - 1)]
    objective = px.Problem(terms).solve("cg", max_iters=2000, eps_rel=0, device=place, dtype=dtype)
    assert objective == pytest.approx(minimum_of(terms), rel=1e-5)
    assert abs(x.value).max() < 100


@pytest.mark.parametrize("solver", ["cg", "fista"])
@pytest.mark.parametrize("seen", [lambda x: 0 * x, lambda x: x[1:], px.grad])
def test_a_problem_with_no_minimum_never_converges(solver, seen):
    x = px.Variable(6)
    with pytest.warns(UserWarning, match="The solver"):
        px.Problem(ss(seen(x)) + px.sum_entries(x)).solve(solver, max_iters=500)


def cosines(x, out):
    out[...] = np.asarray(fft.dctn(np.asarray(x.tolist()), norm="ortho"), like=x)


def cosines_back(u, out):
    out[...] = np.asarray(fft.idctn(np.asarray(u.tolist()), norm="ortho"), like=u)


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    "other",
    [
        lambda x: [],
        px.nonneg,
        lambda x: px.box(uniform(2, 8, 9) * x - 0.1, 0, 0.3),
        lambda x: px.weighted_norm1(x, uniform(2, 8, 9).round(), alpha=0.05, gamma=0.1),
        lambda x: 0.1 * px.group_norm1(2 * x, 0),
        lambda x: px.ball(x.T[::-1], 2),
        lambda x: px.simplex(x, 1),
        lambda x: 0.2 * px.nuclear_norm(x),
        lambda x: 0.05 * px.norm1(px.LinOpFactory(x.shape, x.shape, cosines, cosines_back)(x)),
    ],
)
def test_fista_reaches_the_optimum(place, other):
    x, b = px.Variable((8, 9)), uniform(0, 8, 9) - 0.2
    blurred = px.conv(uniform(1, 3, 3) / 4, x, mode="reflect")
    terms = [ss(blurred - b), px.huber(px.grad(x), 0.1, alpha=0.3, beta=2), *np.ravel(other(x))]
    assert solved(terms, "fista", device=place) == pytest.approx(minimum_of(terms), rel=1e-3)


def test_fista_with_two_variables_and_a_function_of_the_users(place):
    x, y, b = px.Variable(30), px.Variable(30), uniform(0, 30)
    fit = [ss(px.conv([1, 2, 1], x) + 10 * y - b), 0.1 * px.norm1(y)]
    smooth = px.diff_fn(x, lambda z: (z * z).sum(), lambda z: 2 * z)
    expected = minimum_of([*fit, ss(x)])
    assert solved([*fit, smooth], "fista", device=place) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["Gaussian", "random"])
def test_fista_deblurs_in_fewer_iterations_than_pc(name):
    clean = CASES["deblurring"](32).clean
    bell = np.exp(-(np.arange(-4, 5) ** 2) / 4.5)
    kernel = np.outer(bell, bell) if name == "Gaussian" else uniform(0, 9, 9)
    kernel /= kernel.sum()
    x = px.Variable(clean.shape)
    b = np.random.default_rng(0).normal(px.conv(kernel, clean).value, 0.05)
    terms = ss(px.conv(kernel, x) - b) + px.nonneg(x)
    problem, optimum, needed = px.Problem(terms), minimum_of(terms), {}
    for solver in ("pc", "fista"):
        problem.solve(solver, conv_check=10, max_iters=1000, eps_rel=0)
        history = problem.result.history
        needed[solver] = history["iteration"][history["objective"] < 1.001 * optimum][0]
    assert needed["fista"] < needed["pc"]


@pytest.mark.sweep(4)
@pytest.mark.parametrize("mode", ["wrap", "valid"])
@pytest.mark.parametrize("taps", [(3, 4), (16, 15)])
def test_mlem_is_richardson_and_lucys_iteration(backend, taps, mode):
    kernel, x = uniform(0, *taps), px.Variable((20, 22))

    def blur(image):
        is_valid = mode == "valid"
        return (signal if is_valid else ndimage).convolve(image, kernel, mode=mode)

    matrix = np.stack([blur(each.reshape(x.shape)).ravel() for each in np.eye(x.size)], 1)
    counts = np.random.default_rng(1).poisson(blur(uniform(2, *x.shape) ** 4))
    expected = np.ones(x.size)
    for _ in range(7):
        expected *= matrix.T @ (counts.ravel() / (matrix @ expected + 0.5)) / matrix.sum(0)
    fit = px.poisson_norm(px.conv(kernel, x, mode=mode) + 0.5, backend.put(counts))
    problem = px.Problem(px.nonneg(x) + 3 * fit + 0 * px.tv(x))
    objective = problem.solve(
        "richardson_lucy", max_iters=7, conv_check=4, eps_rel=0, dtype="float64"
    )
    assert_close(backend.get(x.value).ravel(), expected, 1e-10)
    assert objective == pytest.approx(3 * fit.value, rel=1e-12)


@pytest.mark.parametrize("side", [3, 16])
def test_mlem_with_no_counts_and_with_pixels_that_nothing_sees(place, side):
    """That is 0/0, and with a Fourier transform it is rounding over rounding."""
    x, image = px.Variable((60, 64)), np.zeros((60, 64))
    kernel, image[20, 20] = uniform(0, side, side) + 0.1, 1000
    seen = px.conv(kernel, x)[:40]
    counts = px.conv(kernel, image)[:40].value.round()
    problem = px.Problem(px.poisson_norm(seen, abs(counts)) + px.nonneg(x))
    problem.solve("mlem", max_iters=200, eps_rel=0, device=place, dtype="float32")
    assert x.value.min() >= 0
    assert not x.value[49:51].any()
    assert x.value[20, 20] > 900
    assert x.value.sum() == pytest.approx(1000, rel=0.01)


def test_mlem_converges_from_a_start_and_drops_missing_counts(place):
    x, matrix = px.Variable(12), uniform(0, 30, 12) ** 6
    counts = np.random.default_rng(1).poisson(matrix @ (100 * uniform(2, 12).round()))
    kept = uniform(3, 30) < 0.8
    terms = [px.weighted_poisson_norm(matrix @ x + 2, counts, kept), px.nonneg(x)]
    floor = px.weighted_poisson_norm(counts, counts, kept).value
    objective = solved(terms, "mlem", x0=np.full(12, 50), device=place)
    assert objective - floor == pytest.approx(minimum_of(terms) - floor, rel=1e-3)
    with pytest.raises(ValueError, match="Pass a positive x0"):
        px.Problem(terms).solve("mlem", x0=-np.ones(12), device=place)


@pytest.mark.parametrize("solver", ["cg", "fista", "mlem"])
def test_a_replaced_kernel_and_replaced_data_are_followed(place, solver):
    def problem_of(x, kernel, b):
        seen = px.conv(kernel, x, mode="constant")
        fit = px.poisson_norm(seen, b) if solver == "mlem" else ss(seen - b)
        return px.Problem([fit, *([] if solver == "cg" else [px.nonneg(x)])])

    x, y, options = (
        px.Variable(20),
        px.Variable(20),
        {"max_iters": 9, "eps_rel": 0, "device": place},
    )
    kernel, b = px.Constant(np.ones(3)), px.Constant(np.ones(20))
    problem = problem_of(x, kernel, b)
    for constant, value in ((kernel, kernel.value), (kernel, uniform(0, 3)), (b, uniform(1, 20))):
        constant.value = value
        problem.solve(solver, **options)
        problem_of(y, kernel.value, b.value).solve(solver, **options)
        assert_close(x.value, y.value, 1e-4)
    assert place == "cpu" or "replayed in a CUDA graph" in problem.explain()


@pytest.mark.sweep(4)
@pytest.mark.parametrize("seed", range(32))
@pytest.mark.usefixtures("kernels", "eager_patches")
def test_the_kernels_follow_the_cpu(seed):
    terms = SpecialProblem(seed).terms
    solver = ["cg", "fista", "mlem", "pc", "cg", "fista", "mlem", "admm"][seed % 8]
    assert_follows_the_cpu(px.Problem(terms).variables(), terms, solver, "float64")


@pytest.mark.sweep(4)
@pytest.mark.parametrize("seed", range(12))
def test_a_part_of_the_study(place, seed):
    solvers = [["cg"], ["fista"], ["mlem"], ["pc"]][seed % 4]
    outcomes = study.outcomes_of(seed, solvers, device=place, problems="special")
    assert outcomes
    assert not any(each.is_false or each.status == "diverged" for each in outcomes)


@pytest.mark.parametrize(
    ("solver", "build", "message"),
    [
        ("cg", lambda x: ss(x) + px.nonneg(x), r'<nonneg\(x0\).* is none. Use "fista" or "pc"'),
        ("fista", lambda x: ss(x) + px.tv(x), r'group_norm1\(grad.* is neither. Use "pc"'),
        ("fista", lambda x: px.norm1(px.conv([1, 2], x)), "orthogonal transform"),
        ("fista", lambda x: px.norm1(x) + px.nonneg(x), r"<norm1\(x0\).* and <nonneg\(x0\)"),
        ("mlem", lambda x: px.poisson_norm(x, 1), r"nonneg\(x\), and the second is missing"),
        ("mlem", lambda x: ss(x) + px.nonneg(x), r"<sum_squares\(x0\).* is in the way"),
        ("mlem", lambda x: px.poisson_norm(x, 1) + px.nonneg(x - 1), "is in the way"),
        ("mlem", lambda x: px.poisson_norm(px.conv([1, -1], x), 1) + px.nonneg(x), "negative"),
        ("mlem", lambda x: px.poisson_norm(9 - x, 1) + px.nonneg(x), "negative"),
    ],
)
def test_a_method_that_does_not_fit_names_the_term(solver, build, message):
    with pytest.raises(ValueError, match=message):
        px.Problem(build(px.Variable(5))).solve(solver)


@pytest.mark.parametrize(
    ("solver", "build"),
    [
        ("cg", lambda x, b: ss(sparse.eye(6) @ px.pad(x, 1)[1:-1, 1:-1] - b)),
        ("fista", lambda x, b: ss(x - b) + px.ball(x, 1, b=b)),
        ("mlem", lambda x, b: px.poisson_norm(px.conv([1, 2], x), b) + px.nonneg(x)),
        ("pc", lambda x, b: px.simplex(x, 0, b=b) + px.nuclear_norm(x - b) + px.patch_NLM(x, b=b)),
    ],
)
def test_no_cycle_keeps_the_data(solver, build):
    gc.disable()
    try:
        b = px.Constant(uniform(0, 6, 7))
        px.Problem(build(px.Variable(b.shape), b)).solve(solver, max_iters=2, eps_rel=0)
        data = weakref.ref(b._node)
        del b
        assert data() is None
    finally:
        gc.enable()


def test_they_take_no_steps():
    with pytest.raises(TypeError, match="whose steps are all chosen for you"):
        px.Problem(ss(px.Variable(5))).solve("cg", tau=1)


@pytest.mark.parametrize(
    ("better", "build"),
    [
        ("cg", lambda seen, x, b: ss(seen - b)),
        ("fista", lambda seen, x, b: ss(seen - b) + px.nonneg(x)),
        ("mlem", lambda seen, x, b: px.poisson_norm(seen, b) + px.nonneg(x)),
        ("admm", lambda seen, x, b: px.norm1(seen - b) + px.tv(x)),
    ],
)
def test_the_defaults_warning_names_a_better_method(better, build):
    x = px.Variable(9)
    with pytest.warns(UserWarning, match=re.escape(f'such as "{better}"')):
        px.Problem(build(px.conv([1, 2, 1], x), x, uniform(0, 9))).solve(max_iters=3)


def test_the_advice_after_max_iters_runs_no_operator_in_vain(monkeypatch):
    monkeypatch.setattr("cupyops.proximal.solvers.fista.frame_bound", None)
    x = px.Variable(8)
    problem = px.Problem(px.poisson_norm(px.conv([1, 2], x), np.arange(8)) + px.nonneg(x))
    with pytest.warns(UserWarning, match='such as "mlem"'):
        problem.solve(max_iters=2)
