"""A solve's status can be believed. The optima written here are CVXPY's."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from cupyops import proximal as px
from cupyops.compiler.graph.known import Given
from cupyops.proximal import sum_squares as ss
from cupyops.proximal.solvers import method
from cupyops.proximal.solvers.levels import Levels
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model
from cupyops.proximal.solvers.restarts import Restarts
from cupyops.runtime import arrays as interchange
from tests.proximal import study
from tests.proximal.judge import Judge

SOLVERS = study.SOLVERS[:4]  # those that take any problem
B = np.random.default_rng(0).random((16, 16))
S = B[::2, ::2]
SEEN = np.random.default_rng(1).random(B.shape) < 0.5

never_warns = pytest.mark.filterwarnings("error::UserWarning")
may_give_up = pytest.mark.filterwarnings("ignore:The solver .* (stalled|reached)")


@pytest.fixture
def x():
    return px.Variable(B.shape)


def doubled(source, target):
    target[...] = 2 * source


def doubling(x, norm_bound):
    return px.LinOpFactory(x.shape, x.shape, doubled, doubled, norm_bound)(x)


def halved(x):
    return px.subsample(x, 2)


HARD = {
    "a heavy fit": (lambda x: 1e6 * ss(halved(x) - (1 + S)) + px.tv(x), "pc", 39.791),
    "a light prior": (
        lambda x: ss(halved(px.conv(np.ones((2, 2)) / 4, x)) - (2 + S)) + 1e-7 * px.tv(x),
        "pc",
        6.4942e-6,
    ),
    "a light prior by ADMM": (
        lambda x: ss(halved(x) - (1 + S)) + 1e-7 * px.tv(x),
        "admm",
        3.979e-6,
    ),
    "a prior under the rounding": (
        lambda x: ss(x, b=255 * B) + 1e-6 * px.norm1(px.grad(x)),
        "pc",
        1e-6 * np.abs(px.grad(255 * B).value).sum(),
    ),
    "a loose bound": (lambda x: ss(doubling(x, 1e6) - B) + 0.1 * px.tv(x), "pc", 6.1541),
    "a bound that is too low": (lambda x: ss(doubling(x, 0.1) - B) + 0.1 * px.tv(x), "pc", 6.1541),
    "no operator": (lambda x: ss(0 * x - B), "pc", 96.534),
    "no operator by ADMM": (lambda x: ss(0 * x - B), "admm", 96.534),
    "no weight": (lambda x: 0 * ss(x - B) + 3, "hqs", 3),
}


@pytest.mark.parametrize("dtype", study.TYPES)
@pytest.mark.parametrize("name", HARD)
@never_warns
def test_a_hard_problem_converges(place, x, name, dtype):
    terms, solver, optimum = HARD[name]
    problem = px.Problem(terms(x))
    assert problem.solve(solver, device=place, dtype=dtype) == pytest.approx(optimum, rel=1e-3)
    assert problem.result.status == "converged"


@pytest.mark.parametrize("filler", [1e6, 1e300, np.inf, np.nan])
@pytest.mark.parametrize("solver", ["pc", "admm"])
@pytest.mark.parametrize("inside", [True, False], ids=["in the expression", "as b"])
def test_what_lies_under_a_weight_of_zero_has_no_effect(place, x, filler, solver, inside):
    outcomes = []
    for data in (np.where(SEEN, B, filler), np.where(SEEN, B, 0)):
        fit = px.weighted_sum_squares(x - data if inside else x, SEEN, b=0 if inside else data)
        problem = px.Problem(fit + 0.1 * px.tv(x))
        outcomes.append(
            (problem.solve(solver, device=place, dtype="float32"), problem.result.iterations)
        )
        x.value = x.value.astype("float64")
        assert fit.value + 0.1 * px.tv(x).value == pytest.approx(6.6644, rel=1e-4)
    assert outcomes[0] == outcomes[1]


def test_dropped_data_in_the_kernels(kernels, x):
    data = np.where(SEEN, B, np.nan)
    problem = px.Problem(px.weighted_norm1(px.conv([1, 1], x) - data, SEEN, b=data) + ss(x))
    on_cpu, actual = (problem.solve(device=d, max_iters=9, eps_rel=0) for d in ("cpu", "cuda"))
    assert actual == pytest.approx(on_cpu, rel=1e-5)


def test_nan_that_reaches_an_element_that_counts_is_refused(x):
    spread = px.conv([1, 1], np.where(SEEN, B, np.nan))
    with pytest.raises(ValueError, match="holds NaN"):
        px.Problem(px.weighted_sum_squares(x - spread, SEEN)).solve()


def least_squares(kind, factor):
    random = np.random.default_rng(0)
    matrix, v = random.standard_normal((30, 6)), px.Variable(6)
    b, scales = matrix.sum(1) + 1e-3 * random.standard_normal(30), np.array([factor, 1, 1, 1, 1, 1])
    if kind == "column":
        return ss(px.pxwise_matrixmult(matrix * scales, v) - b)
    if kind == "direction":
        rotation = np.linalg.qr(random.standard_normal((6, 6)))[0]
        return ss(px.pxwise_matrixmult(matrix * scales @ rotation, v) - b)
    if kind == "weights":
        return ss(px.pxwise_matrixmult(matrix, scales * v) - b)
    if kind == "row":
        return ss(np.resize([factor, *[1] * 29], 30) * (px.pxwise_matrixmult(matrix, v) - b))

    def forward(source, target):
        target[...] = matrix * scales @ source

    def adjoint(source, target):
        target[...] = source @ (matrix * scales)

    return ss(px.LinOpFactory(6, 30, forward, adjoint)(v) - b)


@may_give_up
@pytest.mark.parametrize("factor", [1e4, 1e7])
@pytest.mark.parametrize("kind", ["column", "direction", "weights", "row", "the user's"])
def test_badly_scaled_least_squares_is_not_called_converged_early(kind, factor):
    terms = [least_squares(kind, factor)]
    judge, problem = Judge(terms), px.Problem(terms)
    for solver, count in (("pc", 500), ("admm", 50), ("hqs", 2)):
        for dtype in study.TYPES:
            problem.solve(solver, dtype=dtype, max_iters=count)
            assert problem.result.status != "converged" or judge.excess(judge.assess()) <= 1


@may_give_up
@pytest.mark.parametrize("unit", [1e-12, 1e-18, 1e-25])
@pytest.mark.parametrize("solver", ["pc", "admm"])
def test_squares_that_underflow_do_not_look_converged(place, x, unit, solver):
    problem = px.Problem(ss(halved(x) - unit * S) + 1e-6 * unit * px.tv(x))
    optimum = problem.solve(dtype="float64")
    assert problem.result.status == "converged"
    problem.solve(solver, device=place, dtype="float32", max_iters=100)
    x.value = x.value.astype("float64")
    reached = (ss(halved(x) - unit * S) + 1e-6 * unit * px.tv(x)).value
    assert problem.result.status != "converged" or reached <= 1.001 * optimum


def test_an_unfinished_solve_warns():
    v, random = px.Variable(20), np.random.default_rng
    fit = ss(px.pxwise_matrixmult(random(0).random((20, 20)), v) - random(1).random(20))
    problem = px.Problem(fit + 1e-6 * ss(v))
    with pytest.warns(
        UserWarning, match="reached max_iters after 300 .* Raise max_iters"
    ) as caught:
        problem.solve(max_iters=300)
    assert (problem.result.status, caught[0].filename) == ("max_iters", __file__)


@never_warns
def test_no_warning_without_a_tolerance_or_with_a_denoiser(x):
    px.Problem(ss(x - B) + px.tv(x)).solve(max_iters=2, eps_rel=0)
    px.Problem(ss(x - B) + px.denoiser(x, lambda v, sigma: v / 2)).solve(max_iters=2)


def test_an_optimum_that_float32_cannot_hold_stalls(place, x):
    problem = px.Problem(1e4 * px.norm1(x - 1000.1) + ss(x - (1000 + B)))
    with pytest.warns(UserWarning, match='stalled after .* Try dtype="float64"'):
        problem.solve(device=place, dtype="float32")
    assert problem.result.status == "stalled"
    assert problem.result.iterations < 2000
    problem.solve(device=place, dtype="float64")
    assert problem.result.status == "converged"


INFEASIBLE = {
    "two intervals": lambda x: [px.box(x, 0, 1), px.box(x, 2, 3)],
    "intervals that nearly meet": lambda x: [px.nonneg(x - 1000.5), px.nonneg(1000 - x)],
    "beside large data": lambda x: [
        ss(x - 1e6 * B),
        px.nonneg(x - 1),
        px.nonneg(-px.conv([1, 1], x)),
    ],
    "a wide box": lambda x: [ss(x - B), px.box(x, -1e9, 0), px.box(halved(x), 0.01, 1e9)],
    "one element": lambda x: [
        ss(x - B),
        px.nonneg(x),
        px.nonneg((B.min() < B) - 0.01 - x * (B.min() == B)),
    ],
    "no operator": lambda x: [ss(x - B), px.nonneg(0 * x - 1)],
    "no variable": lambda x: [ss(x - B), px.box(B, 2, 3)],
    "counts": lambda x: [px.poisson_norm(x, 0 * B), px.box(x, -2, -1)],
}


@pytest.mark.filterwarnings("ignore:The solver")
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", INFEASIBLE)
def test_constraints_that_cannot_be_met(name, solver, x):
    problem = px.Problem(INFEASIBLE[name](x))
    for dtype in study.TYPES:
        problem.solve(solver, dtype=dtype, max_iters={"admm": 150, "hqs": 6}.get(solver, 600))
        assert problem.result.status != "converged"
        assert problem.result.infeasibility > 0


@pytest.mark.sweep(6)
@pytest.mark.parametrize("seed", range(12))
def test_a_part_of_the_study(place, seed):
    solvers = ["pc", SOLVERS[1 + seed % 3]]
    for outcome in study.outcomes_of(seed, solvers, device=place):
        assert not outcome.is_false
        assert outcome.status == "converged" or not (outcome.is_moderate and outcome.solver == "pc")


@pytest.mark.parametrize(("initval", "start"), [(B, B), (B.ravel(), B), (2, 2 + 0 * B)])
def test_initval_is_the_start(x, initval, start):
    problem, x.initval = px.Problem(ss(x)), initval
    for options, expected in [({}, start), ({"x0": -B}, -B), ({"warm_start": True}, -B)]:
        problem.solve(max_iters=0, eps_rel=0, **options)
        np.testing.assert_array_equal(x.value, expected)
    x.initval = S
    with pytest.raises(ValueError, match=r"initval of .* has shape \(8, 8\)"):
        problem.solve()


def test_two_threads_that_solve_one_problem_take_turns(place, x):
    problem = px.Problem(ss(x - B) + 0.1 * px.tv(x))

    def solve(count):
        return problem.solve(device=place, max_iters=count, eps_rel=0, conv_check=1)

    counts = [20, 30, 40, 50] * 2
    expected = list(map(solve, counts))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(solve, counts)) == expected


@pytest.mark.parametrize(
    ("term", "dtype", "message"),
    [
        (lambda x: ss(x, beta=1e200), "float64", r"beta=1e\+200 must lie between"),
        (lambda x: px.norm1(x, beta=-1e-200), "float64", "beta=-1e-200 must lie between"),
        (lambda x: ss(x, beta=1e30), "float32", r"beta=1e\+30 .* overflow float32"),
        (lambda x: 1e300 * ss(x, beta=1e10), "float64", "overflow float64"),
        (lambda x: ss(1e200 * x), "float64", r"gain of 1e\+200 overflows float64"),
        (lambda x: ss(x - 1e39), "float32", r"holds 1e\+39, which overflows float32"),
    ],
)
def test_numbers_beyond_the_type(x, term, dtype, message):
    with pytest.raises(ValueError, match=message):
        px.Problem(term(x)).solve(dtype=dtype)


@pytest.mark.sweep(2)
@may_give_up
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ["stencils", "whole arrays"])
def test_a_deleted_problem_is_freed_without_the_collector(backend, solver, kind):
    def alive():
        return {id(each) for each in gc.get_objects() if type(each) in (Given, Machine)}

    gc.collect()
    gc.disable()
    try:
        before, x = alive(), px.Variable((6, 7))
        b, own = backend.put(B[:6, :7]), px.diff_fn(x, lambda z: (z * z).sum(), lambda z: 2 * z)
        seen = (
            px.conv([1, 2], x) if kind == "stencils" else px.resize(px.resize(x, (3, 3)), x.shape)
        )
        terms = [ss(seen - b), 0.1 * px.tv(x), *([] if kind == "stencils" else [own])]
        problem = px.Problem(terms)
        problem.solve(solver, max_iters=2, **({"max_inner_iters": 2} if solver == "hqs" else {}))
        del problem, terms, seen, own
        assert alive() <= before
    finally:
        gc.enable()


@may_give_up
def test_restarts_in_the_kernels_follow_the_cpu(kernels, monkeypatch):
    monkeypatch.setattr(method, "_PATIENCE", 0)
    x, taken, better_of = px.Variable((6, 7)), [], Restarts.better_of

    def watched(self, checked, *rest):
        chosen = better_of(self, checked, *rest)
        taken.append(chosen is not checked)
        return chosen

    monkeypatch.setattr(Restarts, "better_of", watched)
    problem = px.Problem(px.norm1(px.conv([1, 2], x) - B[:6, :7]) + px.tv(x, isotropic=False))
    on_cpu, actual = (
        problem.solve(device=device, dtype="float64", max_iters=90, conv_check=5)
        for device in ("cpu", "cuda")
    )
    assert any(taken)
    assert actual == pytest.approx(on_cpu, rel=1e-8)


def test_the_floor_has_each_terms_own_minimum_and_none_along_a_ray(backend):
    x, point = px.Variable(3), backend.put(np.array([1, -2, 0.5], "float32"))
    minima = {
        px.norm1(x, c=[0.5, 3, -3], gamma=1, d=7): 7 - 2.0,
        px.diff_fn(x, lambda z: ((z - 1) ** 2).sum() + 4, lambda z: 2 * (z - 1)): 4.0,
        px.norm1([1, 2], gamma=1): 0.0,
        px.nonneg(x, c=-1, d=5): 5.0,  # which has no minimum, though the point lies outside it
    }
    machine = Machine(interchange.device_of(point), "float32")
    scales = SimpleNamespace(slopes={}, arguments={})
    floor = Levels(Model([*minima]), machine).floor(machine.put(point), scales)
    assert [*floor.minima.values()] == pytest.approx([*minima.values()], abs=1e-6)
    assert not floor.is_bound
