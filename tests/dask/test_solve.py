"""A solve in chunks is the whole problem's, iteration by iteration."""

import dask
import dask.array as da
import numpy as np
import pytest

import cupyops as co
import cupyops.dask as cd
import cupyops.proximal as px
from cupyops.dask._solver import depth, stepper, tasks
from cupyops.dask._solver.grid import Cut, Extent, Grid, Line
from tests.backends import cpu_and_gpu
from tests.dask.problems import LocalProblem
from tests.images import noise

pytestmark = pytest.mark.filterwarnings("ignore:The solver .* reached max_iters")

SHAPE, CHUNKS = (64, 12), ((20, 1, 43), 12)
DATA = np.kron(noise((8, 3)), np.ones((8, 4))) + 0.2 * noise(SHAPE)
BLUR = np.array([[1, 2, 0], [2, 4, 1], [0, 1, 1]]) / 12
WIDE = np.tri(17, 15) / np.tri(17, 15).sum()  # which takes Fourier transforms
SCAN = co.Scan.parallel((4, 3), [0, 1, 2], 5)

JOBS = {
    "denoising": lambda x, b: px.sum_squares(x - b) + 0.1 * px.tv(x),
    "inpainting": lambda x, b: px.weighted_sum_squares(x - b, b > 0.5) + 0.1 * px.tv(x),
    "tgv": lambda x, b: px.sum_squares(x - b) + px.tgv(x, 0.1, 0.2),
    "deblurring": lambda x, b: px.sum_squares(px.conv(BLUR, x) - b) + 0.1 * px.tv(x) + px.nonneg(x),
    "poisson": lambda x, b: px.poisson_norm(px.conv(BLUR, x), 9 * b) + px.tv(x) + px.nonneg(x),
}
LANGUAGE = {
    "a wide kernel": lambda x, b: px.sum_squares(px.conv(WIDE, x) - b),
    "a wide kernel, mirrored": lambda x, b: px.norm1(px.conv(WIDE, x, mode="mirror") - b),
    "no transform": lambda x, b: px.sum_squares(px.conv_nofft(BLUR, x) - b),
    "a kernel for each row": lambda x, b: px.norm1(px.conv(b.T[:3], x.T, dims=1) - 1),
    "a lazy kernel on axes": lambda x, b: px.norm1(px.conv(b[:2, :3], x, axes=(1, 0)) - b),
    "spacing": lambda x, b: px.norm1(px.grad(x, spacing=(2, 1)) - px.grad(b)),
    "a sum of columns": lambda x, b: px.sum_squares(x.sum(1) - b[:, 0]),
    "one column": lambda x, b: px.sum_squares(x[None, 1:, 3] - b[None, 1:, 0]),
    "matrices": lambda x, b: px.norm1(px.pxwise_matrixmult(b[:, None], x) - 1),
    "colours": lambda x, b: px.norm1(px.mul_color(x[:, :3], "yuv") - b[:, :3]),
    "resized rows": lambda x, b: px.norm1(px.resize(x, [5], axes=1) - b[:, :5]),
    "repeats": lambda x, b: px.norm1(b * px.broadcast_to(x, (2, *SHAPE)) - px.broadcast_to(1, 12)),
    "groups": lambda x, b: px.simplex(x - b, 1) + px.group_norm1(x, 1),
    "complex weights": lambda x, b: px.sum_squares(px.real((b + 1j) * x) - px.imag(b * 1j)),
    "an absorbed offset": lambda x, b: px.absorb_offset(px.norm1(x - b)),
    "an expression as a weight": lambda x, b: px.norm1((1 - px.Constant(b)) * x - 1),
    "terms with no variable": lambda x, b: px.norm1(x - b) + px.norm1(b) + px.norm1([1, 2]) + 3,
}


def both(job, b=DATA, chunks=CHUNKS, **options):
    """Return the whole problem and the one in chunks, once solved."""
    data = b, da.from_array(b, chunks)
    whole, chunked = (px.Problem(job(px.Variable(b.shape), each)) for each in data)
    assert cd.solve(chunked, **options) == pytest.approx(whole.solve(**options), rel=1e-6)
    return whole, chunked


def assert_same_solve(whole, chunked, tolerance=1e-9, get=np.asarray):
    for v, twin in zip(whole.variables(), chunked.variables(), strict=True):
        assert isinstance(twin.value, da.Array)
        value = get(twin.value.compute())
        assert twin.value.dtype == value.dtype == v.value.dtype
        np.testing.assert_allclose(value, v.value, rtol=0, atol=tolerance)
    assert chunked.result.status == whole.result.status
    assert chunked.result.infeasibility == pytest.approx(whole.result.infeasibility, abs=tolerance)
    for name, expected in whole.result.history.items():
        np.testing.assert_allclose(chunked.result.history[name], expected, tolerance, tolerance)


@pytest.mark.sweep(8)
@pytest.mark.parametrize("seed", range(40))
@cpu_and_gpu
def test_a_random_problem_in_uneven_and_thin_chunks(backend, narrow_halos, seed):
    narrow_halos(2 + seed % 3)
    whole, chunked = LocalProblem(seed), LocalProblem(seed, backend.put)
    options = {"max_iters": 14, "conv_check": 10, "x0": 0.5 + noise(whole.x.shape)}
    options |= {"tau": 0.2} if seed % 4 == 1 else {}
    whole.problem.solve(**options)
    cd.solve(chunked.problem, dtype="float64", **options)
    assert_same_solve(whole.problem, chunked.problem, get=backend.get)


@pytest.mark.parametrize("name", LANGUAGE)
def test_the_local_part_of_the_language(narrow_halos, name):
    narrow_halos(2)
    data = np.tile(DATA, (3, 1)) if "wide" in name else DATA

    def job(x, b):
        return LANGUAGE[name](x, b) + px.tv(x)

    assert_same_solve(*both(job, data, (50, 12), max_iters=3, x0=data))


def test_slices_of_a_ct_scan(narrow_halos):
    narrow_halos(3)
    sinograms, solved = noise((30, 3, 5)), []
    for y in (sinograms, da.from_array(sinograms, (11, 3, 5))):
        x = px.Variable((30, 4, 3))
        solved.append(px.Problem(px.sum_squares(px.project(x, SCAN) - y) + px.tv(x)))
    assert solved[0].solve(max_iters=4) == pytest.approx(cd.solve(solved[1], max_iters=4))
    assert_same_solve(*solved)


@pytest.mark.parametrize("name", JOBS)
def test_untuned_solves_stop_together(narrow_halos, name):
    narrow_halos(11 if name in ("denoising", "inpainting", "tgv") else 6)
    with dask.config.set(scheduler="sync"):
        whole, chunked = both(JOBS[name], chunks=(32, 12), eps_rel=1e-3)
    assert chunked.result.status == "converged"
    assert_same_solve(whole, chunked, 1e-7)


def test_restarts_and_short_graphs(narrow_halos, monkeypatch):
    narrow_halos(6)
    means, divided = [], tasks.divided
    monkeypatch.setattr(tasks, "divided", lambda *given: means.append(1) or divided(*given))
    monkeypatch.setattr("cupyops.proximal.solvers.method._PATIENCE", 0)
    data = DATA[:, 0], da.from_array(DATA[:, 0], 32)
    variables = [px.Variable(64) for _ in data]
    whole, chunked = (
        px.Problem(px.norm1(x - b) + px.tv(x)) for x, b in zip(variables, data, strict=True)
    )
    whole.solve(max_iters=80, conv_check=10)
    cd.solve(chunked, max_iters=80, conv_check=10, checkpoint_every=1)
    assert means
    assert_same_solve(whole, chunked)


@pytest.mark.parametrize("kernel", [BLUR, WIDE], ids=["direct", "transformed"])
@pytest.mark.parametrize("mode", ["wrap", "constant"])
def test_mlem_starts_from_ones(narrow_halos, kernel, mode):
    narrow_halos(2)

    def job(x, b):
        return px.poisson_norm(px.conv(kernel, x, mode=mode), b) + px.nonneg(x)

    counts = np.tile(DATA, (3, 2))
    assert_same_solve(*both(job, counts, (70, 24), solver="mlem", max_iters=4))


@pytest.mark.parametrize("name", ["denoising", "mlem"])
@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_numpy_chunks_on_a_gpu(backend, narrow_halos, monkeypatch, name):
    narrow_halos(4)
    made, make = [], stepper.Stepper.__init__
    monkeypatch.setattr(stepper.Stepper, "__init__", lambda *a: made.append(a[0]) or make(*a))

    def job(x, b):
        likelihood = px.poisson_norm(px.conv(BLUR, x), b) + px.nonneg(x)
        return likelihood if name == "mlem" else JOBS[name](x, b)

    b, options = np.tile(DATA, (1, 4)), {"max_iters": 7, "solver": name if name == "mlem" else "pc"}
    whole, chunked = (px.Problem(job(px.Variable(b.shape), a)) for a in (b, da.from_array(b, 32)))
    whole.solve(dtype="float32", **options)
    with dask.config.set(scheduler="sync"):
        cd.solve(chunked, device="cuda", **options)
    assert_same_solve(whole, chunked, 1e-4)
    engine = made[0]._method.engine
    assert [bool(each.lowered.tiling) for each in engine.bindings] == [name != "mlem"] * 2


@pytest.mark.parametrize("periodic", [False, True])
def test_one_stepper_serves_chunks_of_one_shape(narrow_halos, monkeypatch, periodic):
    narrow_halos(3)
    made, make = [], stepper.Stepper.__init__
    monkeypatch.setattr(stepper.Stepper, "__init__", lambda *a: made.append(a[0]) or make(*a))

    def job(x, b):
        return px.sum_squares(x - b) + px.tv(x, periodic=periodic)

    with dask.config.set(scheduler="sync"):
        assert_same_solve(*both(job, chunks=(16, 12), max_iters=6))
    assert len(made) == (1 if periodic else 2)


@pytest.mark.gpu
def test_an_array_on_a_gpu_takes_the_solve_there(cupy):
    x = px.Variable(SHAPE)
    problem = px.Problem(px.norm1(px.conv(cupy.asarray(BLUR), x) - da.from_array(DATA, CHUNKS)))
    cd.solve(problem, max_iters=2)
    assert isinstance(x.value.compute(), cupy.ndarray)
    with pytest.raises(TypeError, match="on a GPU and the solve is on cpu"):
        cd.solve(problem, device="cpu")


def test_only_halos_are_exchanged(narrow_halos, monkeypatch):
    narrow_halos(3)
    sizes, halo = [], tasks.halo

    def counted(*given):
        pieces = halo(*given)
        sizes.extend(each.nbytes for each in pieces.values())
        return pieces

    monkeypatch.setattr(tasks, "halo", counted)
    x = px.Variable((20, 20))
    problem = px.Problem(JOBS["denoising"](x, da.ones((20, 20), chunks=10)))
    cd.solve(problem, max_iters=4, eps_rel=0)
    # Two rounds, of which the first starts from no state. That has 3 numbers for each pixel.
    assert sum(sizes) == 4 * (13**2 - 10**2) * 3 * 8 == 6624
    assert "in 4 chunks on CPUs" in problem.explain()
    assert "up to 2 iterations in halos of 3×3, and exchanges 6.47 kiB" in problem.explain()


@pytest.mark.parametrize(
    ("side", "reach", "costs", "turns"),
    [(512, 1, depth.ON_GPU, 26), (64, 1, depth.ON_CPU, 5), (256, 30, depth.ON_GPU, 2)],
)
def test_the_depth_follows_the_chunks_and_the_stencil(side, reach, costs, turns):
    cut = Cut((0, side, 2 * side, 3 * side), reach, 0, 1, False)
    extent = Extent((3 * side,) * 3, tuple(Line(axis, 3 * side, 1) for axis in range(3)))
    chosen = depth.chosen(Grid((cut,) * 3), extent, 50, 1, costs, 1)
    assert chosen.turns == turns
    assert sum(chosen.rounds(50)) == 50
