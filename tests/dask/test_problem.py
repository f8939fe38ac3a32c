"""Dask arrays in expressions, and the options and errors of a solve in chunks."""

import copy
import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest

import cupyops.dask as cd
import cupyops.proximal as px
from cupyops.dask._solver import depth, tasks
from tests.images import noise

DATA = noise((24, 8)).astype("float64")
LAZY = da.from_array(DATA, (12, 8))
FEW = {"max_iters": 3, "eps_rel": 0}


def denoising(b):
    x = px.Variable(b.shape)
    return x, px.Problem(px.sum_squares(x - b) + 0.1 * px.tv(x))


def unreadable(shape, chunks=100, dtype="float32"):
    def fail(block):
        raise AssertionError("A chunk was read.")

    return da.zeros(shape, chunks=chunks).map_blocks(fail, meta=np.empty(0, dtype))


def test_expressions_stay_lazy_through_copies():
    shape = (5000, 5000)
    x, b = px.Variable(shape), unreadable(shape, 2500)
    z, kernel = px.Variable(shape, complex=True), unreadable((3, 3))
    terms = [
        px.sum_squares(b * px.conv(kernel, x) / b - b, b=b, c=b),
        2 * px.weighted_poisson_norm(b + x, b, b, c=b) / 3,
        px.box(x, b, b) + px.huber(z - unreadable(shape, 2500, "complex64"), b),
        px.weighted_group_norm1(px.grad(x), -1, b[..., None]),
        px.norm1(px.pxwise_matrixmult(b[:, None], x)),
    ]
    x.value = z.value = px.Constant(b).value
    assert z.value.dtype == "complex64"
    problem = copy.deepcopy(px.Problem(terms))
    assert isinstance(problem.variables()[0].value, da.Array)
    assert "array[5000×5000]" in repr(terms)


def test_a_solve_loads_no_array_whole(monkeypatch):
    monkeypatch.setattr("cupyops.proximal.arrays._MOST_LOADED", 0)
    x = px.Variable(DATA.shape)
    fit = px.weighted_poisson_norm(LAZY * x + LAZY, LAZY, LAZY)
    for solver, prior in [("pc", [px.norm1(x / LAZY, c=LAZY, gamma=1)]), ("mlem", [])]:
        problem = px.Problem([fit, px.nonneg(x), *prior])
        with pytest.warns(UserWarning, match="reached max_iters") as caught:
            cd.solve(problem, solver, max_iters=2, x0=LAZY, eps_rel=1e-9)
        assert ('such as "pc"' in str(caught[0].message)) == (solver == "mlem")


def test_an_array_counts_as_it_was_in_the_expression():
    b = LAZY.copy()
    constant = px.Constant(b)
    b[0] = 7
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(constant)).value.compute(), DATA)
    x, problem = denoising(constant)
    constant.value = 2 * LAZY
    assert cd.solve(problem, **FEW) == pytest.approx(denoising(2 * DATA)[1].solve(**FEW))
    assert pickle.loads(pickle.dumps(problem)).variables()[0].value.chunks == x.value.chunks


def test_calls_that_need_whole_arrays_still_work_and_point_to_dask():
    (x, problem), (y, plain) = denoising(LAZY), denoising(DATA)
    with pytest.warns(UserWarning, match=r"cupyops\.dask\.solve\(problem\)"):
        assert problem.solve() == plain.solve()
    np.testing.assert_array_equal(x.value, y.value)
    x.value = 2 * LAZY
    np.testing.assert_array_equal((x - LAZY).value, DATA)
    assert px.sum_squares(x, b=LAZY).value == pytest.approx((DATA**2).sum())
    with pytest.raises(ValueError, match="bp must hold counts"):
        px.poisson_norm(x, -LAZY).prox(1, DATA)


@pytest.mark.filterwarnings("ignore:The problem holds Dask")
def test_a_volume_is_refused_before_it_is_loaded():
    with pytest.raises(ValueError, match=r"would load all of it.*cupyops\.dask\.solve"):
        denoising(unreadable((2000,) * 3, 1000))[1].solve()


@pytest.mark.parametrize("dtype", ["uint16", ">f4", "float16", "bool"])
def test_types_of_data_and_plain_arrays_beside_it(dtype):
    b, objectives = (9 * DATA).astype(int).astype(dtype), []
    for data, solve in [(b, px.Problem.solve), (da.from_array(b, 5), cd.solve)]:
        x, weight = px.Variable(b.shape), px.Constant(0.3)
        problem = px.Problem(px.sum_squares(DATA * x - data, c=0 * DATA) + weight * px.tv(x))
        objectives.append(solve(problem, dtype="float32", **FEW))
        assert x.value.dtype == "float32"
    assert objectives[0] == pytest.approx(objectives[1], rel=1e-5)


def test_colours_in_chunks_of_their_own_and_no_chunks_at_all():
    b, objectives = noise((12, 3)), []
    for data, solve in [(b, px.Problem.solve), (b, cd.solve), (da.from_array(b, (6, 1)), cd.solve)]:
        x = px.Variable(b.shape)
        objectives.append(solve(px.Problem(px.norm1(px.mul_color(x, "opp") - data)), **FEW))
    assert objectives == pytest.approx(objectives[:1] * 3)


@pytest.mark.parametrize("initval", [None, 0.5, DATA.ravel(), LAZY])
def test_starts(narrow_halos, initval):
    narrow_halos(3)
    results = []
    for b, solve in [(DATA, px.Problem.solve), (LAZY, cd.solve)]:
        x, problem = denoising(b)
        x.initval = initval
        objectives = [solve(problem, warm_start=True, max_iters=n, eps_rel=0) for n in (0, 3, 3)]
        results.append([*objectives, *np.ravel(x.value)])
    np.testing.assert_allclose(*results)


def test_a_callback_and_a_progress_bar(capsys):
    (x, problem), seen = denoising(LAZY), []
    cd.solve(problem, conv_check=2, verbose=1, callback=lambda x: seen.append(x) or len(seen) == 2)
    assert (problem.result.status, problem.result.iterations) == ("stopped", 4)
    assert "4/5000" in capsys.readouterr().err
    np.testing.assert_array_equal(seen[1].compute(), x.value.compute())
    assert abs(seen[0] - seen[1]).max() > 0
    with pytest.raises(RuntimeError, match="needs a solution"):
        problem.pullback(DATA, [])


def test_an_interrupt_keeps_the_last_check(monkeypatch):
    def interrupt(*given):
        raise KeyboardInterrupt

    (x, problem), (y, plain) = denoising(LAZY), denoising(DATA)
    with pytest.raises(KeyboardInterrupt):
        cd.solve(
            problem,
            conv_check=3,
            tau=0.3,
            callback=lambda x: monkeypatch.setattr(tasks, "check", interrupt),
        )
    assert (problem.result.status, problem.result.iterations) == ("stopped", 3)
    plain.solve(tau=0.3, **FEW)
    np.testing.assert_allclose(x.value.compute(), y.value)


def test_steps_that_break_the_condition_warn():
    with pytest.warns(UserWarning, match="breaks the method's condition"):
        cd.solve(denoising(LAZY)[1], tau=1, sigma=1, **FEW)


def test_chunks_that_save_nothing_warn(monkeypatch):
    monkeypatch.setattr("cupyops.dask._solver.recipe._LARGE", 100)
    monkeypatch.setattr("cupyops.dask._solver.depth.ON_CPU", depth.Costs(1, 100))
    x = px.Variable(DATA.shape)
    with pytest.warns(UserWarning, match=r"array\[24×8\] is loaded whole"):
        cd.solve(px.Problem(px.norm1(x - px.Constant(LAZY)[::-1])), **FEW)
    shifted = px.Problem(px.norm1(x[20:]) + px.norm1(x - LAZY.rechunk((2, 8))))
    with pytest.warns(UserWarning, match="with its halo is 12 times as large"):
        cd.solve(shifted, max_iters=0, eps_rel=0)


def own(array, out):
    out[...] = array


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda x: px.norm1(px.fft(x)), r": fft\(x0.* is not local"),
        (lambda x: px.norm1(px.wavelet(x, "haar", 1)), r": wavelet\(x0.* is not local"),
        (lambda x: px.norm1(px.warp(x, np.eye(3))), r": warp\(x0.* is not local"),
        (lambda x: px.norm1(np.eye(8) @ x), r"@ x0.* is not local"),
        (lambda x: px.norm1(x.ravel()), r": reshape\(x0.* is not local"),
        (lambda x: px.norm1(px.LinOpFactory((8, 8), (8, 8), own, own)(x)), r"own\(x0.* not local"),
        (lambda x: px.norm1(px.resize(x, (6, 8))), r": resize\(x0.* not local along axis 0"),
        (lambda x: px.norm1(x.sum(0)), r"x0.sum\(.* not local along axis 0"),
        (lambda x: px.norm1(x[::-1]), r"x0\[::-1\].* not local along axis 0"),
        (lambda x: px.norm1(x[2]), r"x0\[2\].* not local along axis 0"),
        (lambda x: px.norm1(x - x.T), r": transpose\(x0.* not local along axis 0"),
        (lambda x: px.norm1(x[:4] - x[::2]), r"x0\[:.* not local along axis 0"),
        (lambda x: px.norm1(x - px.broadcast_to(px.Variable(8), (8, 8))), r": broadcast_to\(x0"),
        (lambda x: px.ball(x, 1), r"<ball\(x0.* not local along axis 0"),
        (lambda x: px.group_norm1(x, 0), r"<group_norm1\(x0.* not local along axis 0"),
        (px.patch_NLM, r"<patch_NLM\(x0.* not local along axis 0"),
        (lambda x: px.denoiser(x, min), r"<denoiser\(x0.* has a step in Python"),
        (lambda x: px.norm1(px.Variable(5)), r"No term ties Variable\(\(5,\)\)"),
    ],
)
def test_what_is_not_local_is_named_before_any_work(term, message):
    x = px.Variable((8, 8))
    with pytest.raises(ValueError, match=message):
        cd.solve(px.Problem(px.sum_squares(x - unreadable((8, 8), (4, 8))) + term(x)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"solver": "admm"}, ValueError, "'admm' does not run in chunks"),
        ({"solver": "mlem"}, ValueError, r"'mlem' takes one poisson_norm.*Use \"pc\""),
        ({"rho": 1}, TypeError, "rho is not an option"),
        ({"checkpoint_every": 0}, ValueError, "checkpoint_every=0 must be at least 1"),
        ({"checkpoint_dir": "nowhere"}, NotADirectoryError, "'nowhere' is not a folder"),
        ({"x0": LAZY.T}, ValueError, r"x0 has shape \(8, 24\)"),
        ({"x0": LAZY * np.nan}, ValueError, "x0 holds NaN"),
        ({"device": "gpu"}, ValueError, "device"),
    ],
)
def test_a_bad_option_loses_nothing(options, error, message):
    x, problem = denoising(LAZY)
    cd.solve(problem, **FEW)
    value, result = x.value, problem.result
    with pytest.raises(error, match=message):
        cd.solve(problem, **options)
    assert x.value is value
    assert problem.result is result


@pytest.mark.parametrize(
    ("term", "error", "message"),
    [
        (
            lambda x, b: px.norm1(x - b * np.nan),
            ValueError,
            r"holds NaN.*chunk \(.,\) with its halo",
        ),
        (lambda x, b: px.poisson_norm(x, -b), ValueError, "bp must hold counts"),
        (lambda x, b: px.box(x, b, 0), ValueError, "The box is empty"),
        (lambda x, b: px.norm1(x / (0 * b)), ZeroDivisionError, "divided by 0"),
        (lambda x, b: px.norm1(x - da.ma.masked_less(b, 0.5)), ValueError, "masked array"),
    ],
)
def test_bad_data_is_refused(term, error, message):
    with pytest.raises(error, match=message):
        cd.solve(px.Problem(term(px.Variable(DATA.shape), LAZY)))


def test_proximal_needs_no_dask_and_a_solve_no_distributed():
    script = """
import sys
sys.modules["distributed"] = None
from cupyops.proximal import Problem, Variable, sum_squares, tv
assert "dask" not in sys.modules
import dask.array as da, cupyops.dask
x = Variable(8)
cupyops.dask.solve(Problem(sum_squares(x - da.ones(8, chunks=4)) + tv(x)))
assert abs(x.value.compute() - 1).max() < 1e-3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
