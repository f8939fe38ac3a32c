"""Tiled iterations, untiled ones and the NumPy definition agree, whatever the tile."""

import re
from contextlib import nullcontext

import numpy as np
import pytest

from cupyops import proximal as px
from cupyops.compiler import structure
from cupyops.compiler.schedule import tiles as planner
from cupyops.compiler.schedule.cycles import BoxModel, StreamModel
from cupyops.compiler.schedule.pixels import CannotTile
from cupyops.proximal.solvers import engine, primal_dual
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model
from cupyops.runtime import gpu
from tests import backends
from tests.emulator.device import Emulator, KernelFault
from tests.emulator.test_mutations import without_barrier
from tests.proximal.graphs import assert_close, forget_schedules
from tests.proximal.problems import LocalProblem

IMAGE = np.random.default_rng(0).random((45, 101))
VOLUME = np.random.default_rng(0).random((23, 9, 33))


def solved(variables, terms, solver="pc", **options):
    """The unknowns, the numbers that the checks found, and the explanation."""
    problem = px.Problem(terms)
    objective = problem.solve(solver, eps_rel=0, **options)
    numbers = np.concatenate([[objective], *problem.result.history.values()])
    return np.concatenate([x.value.ravel() for x in variables]), numbers, problem.explain()


def assert_agrees(actual, expected, dtype="float64"):
    assert_close(actual[0], expected[0], 1e-4 if dtype == "float32" else 1e-10)
    if dtype == "float64":
        np.testing.assert_allclose(actual[1], expected[1], rtol=1e-8, atol=1e-10)
    else:  # whose residuals are only rounding once a solve has converged
        assert actual[1][0] == pytest.approx(expected[1][0], rel=1e-4, abs=1e-4)


def never_tile(monkeypatch):
    def refuse(shapes):
        raise CannotTile("a test forbids it")

    monkeypatch.setattr(primal_dual, "grid_of", refuse)


def set_depth(monkeypatch, depth, streams=False):
    kind, other = (StreamModel, BoxModel) if streams else (BoxModel, StreamModel)
    candidates = kind.candidates

    def of_that_depth(self, run):
        return (each for each in candidates(self, run) if each.depth == min(depth, run))

    monkeypatch.setattr(kind, "candidates", of_that_depth)
    monkeypatch.setattr(other, "candidates", lambda self, run: ())
    forget_schedules(monkeypatch)


def pick_tiles_at_random(monkeypatch, seed, largest, streams=False):
    """Any that fits and has at most `largest` pixels, unless it is mostly halo."""

    def choose(models, run):
        def merit(each):
            small = each.threads * each.patch <= largest
            useful = np.prod([axis.owned / axis.side for axis in each.sides]) > 0.2
            return small and useful, each.depth > 1, useful, small, random.random()

        random = np.random.default_rng(seed)
        candidates = [each for model in models for each in model.candidates(run)]
        if not (candidates := [t for t in candidates if (t.stream is not None) == streams]):
            raise CannotTile("no tile fits")
        return max(candidates, key=merit)

    monkeypatch.setattr(planner, "choose", choose)
    monkeypatch.setattr(StreamModel, "_registers", lambda self, tiling: 64)  # it may spill
    forget_schedules(monkeypatch)


def assert_all_agree(monkeypatch, seed, shapes, largest, streams=False):
    """On the first problem for the seed that fits a tile."""
    dtype, solver = ["float64", "float32"][seed % 3 == 2], ["pc", "ladmm"][seed % 4 == 3]
    options = {"max_iters": 19 + seed % 5, "conv_check": 12, "dtype": dtype}
    pick_tiles_at_random(monkeypatch, seed, largest, streams)
    for attempt in range(seed, 20_000, 1000):
        problem = LocalProblem(attempt, shapes[seed % len(shapes)])
        parts = problem.variables, problem.terms, solver
        if "no tile fits" not in (tiled := solved(*parts, device="cuda", **options))[2]:
            break
    expected = solved(*parts, device="cpu", **options)
    assert "one kernel on tiles" in tiled[2]
    assert ("streams through" in tiled[2]) == streams
    assert_agrees(tiled, expected, dtype)
    if seed % 4 == 0:
        never_tile(monkeypatch)
        untiled = solved(*parts, device="cuda", **options)
        assert "replayed in a CUDA graph" in untiled[2]
        assert_agrees(untiled, expected, dtype)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("seed", range(16))
def test_a_random_local_problem(kernels, monkeypatch, seed):
    shapes = [(1201,), (5, 7), (1, 40), (37, 83), (48, 96), (29, 70, 3), (9, 13, 37), (6, 2)]
    assert_all_agree(monkeypatch, seed, shapes, 768)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 180))
def test_a_larger_random_local_problem(monkeypatch, seed):
    shapes = [(20011,), (3, 5), (257, 391), (256, 256), (131, 203, 3), (33, 41, 77), (300, 9)]
    assert_all_agree(monkeypatch, seed, shapes, 2**14)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("seed", range(6))
def test_a_random_problem_in_streaming_tiles(kernels, monkeypatch, seed):
    shapes = [(25, 7, 35), (29, 21, 5), (47, 3, 6), (31, 5, 2, 9), (27, 6, 7, 3)]
    assert_all_agree(monkeypatch, seed, shapes, 768, streams=True)


def denoising(b):
    x = px.Variable(b.shape)
    return [x], px.sum_squares(x - b) + 0.2 * px.tv(x)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 24])
def test_any_count_of_iterations(kernels, monkeypatch, count):
    monkeypatch.setattr(engine, "MOST_PASSES", 2)
    set_depth(monkeypatch, 3)
    options = {"max_iters": count, "dtype": "float64"}
    tiled = solved(*denoising(IMAGE), device="cuda", **options)
    assert "A launch runs up to 3," in tiled[2]
    assert_agrees(tiled, solved(*denoising(IMAGE), **options))


@pytest.mark.parametrize("b", [IMAGE, VOLUME], ids=["box", "stream"])
def test_tiles_with_64_bit_indices(kernels, monkeypatch, b):
    monkeypatch.setattr(structure, "index_type", lambda largest: "int64")
    if b is VOLUME:
        set_depth(monkeypatch, 3, streams=True)
    options = {"max_iters": 9, "dtype": "float64"}
    tiled = solved(*denoising(b), device="cuda", **options)
    assert "one kernel on tiles" in tiled[2]
    assert_agrees(tiled, solved(*denoising(b), **options))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("count", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("shape", [(23, 9, 33), (8, 2, 35), (17, 35, 5)], ids=str)
def test_any_count_of_iterations_in_a_stream(kernels, monkeypatch, shape, count):
    set_depth(monkeypatch, 3, streams=True)
    b = np.random.default_rng(0).random(shape)
    options = {"max_iters": count + 1, "dtype": "float64"}
    tiled = solved(*denoising(b), device="cuda", **options)
    assert re.search(r"streams through \d+ planes.\nA launch runs up to 3,", tiled[2])
    assert_agrees(tiled, solved(*denoising(b), **options))


def test_a_batch_in_streaming_tiles(kernels, monkeypatch):
    set_depth(monkeypatch, 2, streams=True)
    device, states = gpu.current_gpu(), []
    for place in (None, device):
        method = primal_dual.PockChambolle(
            Model([*denoising(VOLUME)[1]]), Machine(place, "float64", 2)
        )
        method.prepare({"tau": 0.2})
        method.start({method.model.variables[0]: np.stack([VOLUME, -VOLUME])})
        method.advance(3)
        checked = method.check()
        arrays = checked.result, checked.sums
        states.append(np.hstack([*map(kernels.get, arrays)] if place else arrays))
    assert [each.lowered.tiling.stream for each in method.engine.bindings] == [0, 0]
    np.testing.assert_allclose(*states, rtol=1e-10, atol=1e-12)


def test_a_gradient_through_streaming_tiles(kernels, monkeypatch):
    set_depth(monkeypatch, 2, streams=True)
    b, gradients = px.Constant(VOLUME), []
    for device in ("cpu", "cuda"):
        problem = px.Problem(denoising(b)[1])
        problem.solve(device=device, dtype="float64", max_iters=8, eps_rel=0)
        gradients += problem.pullback(VOLUME, [b])
    pullback = problem._driver._pullbacks[problem._driver.last]
    assert pullback._iterate.lowered("float64").tiling.stream == 0
    assert_close(gradients[1], gradients[0], 1e-10)


@pytest.mark.parametrize("tiles", [True, False])
def test_a_graph_is_replayed_with_new_steps_and_new_data(kernels, monkeypatch, tiles):
    set_depth(monkeypatch, 2)
    if not tiles:
        never_tile(monkeypatch)
    b = px.Constant(IMAGE[:20, :30])
    (x,), terms = denoising(b)
    options = {"max_iters": 14, "conv_check": 7, "dtype": "float64"}
    problem, held = px.Problem(terms), []
    for tau, value in ((0.1, b.value), (0.3, b.value), (0.3, IMAGE[20:40, :30])):
        b.value = value
        problem.solve(device="cuda", tau=tau, **options)
        held.append(x.value)
        px.Problem(terms).solve(tau=tau, **options)
        assert_close(held[-1], x.value, 1e-12)


def test_runs_of_one_length_share_their_graphs(emulator, monkeypatch):
    backends.on_emulator(emulator, monkeypatch)
    set_depth(monkeypatch, 2)
    problem = px.Problem(denoising(IMAGE[:9, :9])[1])
    for _ in range(2):
        problem.solve(device="cuda", max_iters=24, conv_check=8, eps_rel=0)
    recorded = len(emulator.graphs)
    problem.solve(device="cuda", max_iters=24, conv_check=8, eps_rel=0)
    assert {len(graph) for graph in emulator.graphs} == {4}
    assert len(emulator.graphs) == recorded


def test_a_tiled_solve_goes_on_from_another_solver(kernels):
    x = px.Variable((11, 13, 3))
    terms = px.sum_squares(x - IMAGE[:11, :39].reshape(x.shape)) + 0.2 * px.tv(x, 2)
    results = []
    for device in ("cpu", "cuda"):
        problem, options = px.Problem(terms), {"device": device, "dtype": "float64"}
        problem.solve("admm", max_iters=2, **options)
        objectives = [problem.solve(max_iters=n, warm_start=True, **options) for n in (4, 0, 3)]
        results.append(np.append(x.value, objectives))
    assert_close(*results, 1e-10)


@pytest.mark.parametrize("barrier", [None, -1, -2])
def test_a_missing_barrier_is_noticed(emulator_cache, monkeypatch, barrier):
    def edit(source):
        return without_barrier(source, barrier) if barrier and "int turns" in source else source

    backends.on_emulator(Emulator(emulator_cache, edit=edit), monkeypatch)
    parts, options = denoising(IMAGE[:30, :30]), {"max_iters": 6, "dtype": "float64"}
    with pytest.raises(AssertionError) if barrier else nullcontext():
        assert_agrees(solved(*parts, device="cuda", **options), solved(*parts, **options))


def test_a_stream_that_keeps_to_one_half_of_shared_memory_is_noticed(emulator_cache, monkeypatch):
    emulator = Emulator(emulator_cache, edit=lambda source: source.replace("half.swap();", ""))
    backends.on_emulator(emulator, monkeypatch)
    set_depth(monkeypatch, 3, streams=True)
    with pytest.raises(KernelFault, match="order of threads"):
        solved(*denoising(VOLUME), device="cuda", max_iters=4)


def plan_of(terms):
    """The kernels' part of `explain`, on an emulator with an H100's limits."""
    return px.Problem(terms).explain().split("rebalanced at checks.\n")[1]


@pytest.fixture
def on_h100(emulator, monkeypatch):
    emulator.limits = emulator.limits._replace(multiprocessors=132)
    return backends.on_emulator(emulator, monkeypatch).put


def blur(side):
    return np.ones((side, side)) / side**2


@pytest.mark.parametrize(
    "terms",
    [
        lambda x, b: px.sum_squares(x - b) + px.tv(x, 2),
        lambda x, b: px.norm1(x - b) + px.huber(px.grad(x, 2), 0.1) + px.box(x, 0, 1),
        lambda x, b: px.sum_squares(x - b) + px.tgv(x, 0.1, 0.2, 2),
        lambda x, b: px.sum_squares((b > 0) * (x - b)) + px.tv(x, 2),
        lambda x, b: px.sum_squares(px.conv(blur(3), x) - b) + px.tv(x, 2) + px.nonneg(x),
        lambda x, b: px.poisson_norm(px.conv_nofft(blur(3), x), b) + px.tv(x, 2),
    ],
    ids=["TV", "Huber", "TGV", "inpainting", "blur", "Poisson"],
)
@pytest.mark.parametrize("shape", [(500, 500), (300, 300, 3)], ids=["grey", "colour"])
def test_local_problems_run_several_iterations_at_once(on_h100, terms, shape):
    plan = plan_of(terms(px.Variable(shape), on_h100(np.ones(shape))))
    assert "one kernel on tiles" in plan
    assert "runs up to 1," not in plan


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "operator",
    [
        lambda x: px.conv(np.tri(3, 2), x, mode="constant"),
        lambda x: px.conv(blur(5), x, mode="nearest"),
        lambda x: px.pad(x[1:, :-2], ((0, 1), (2, 0))),
        lambda x: px.pad(x, 20)[:-40, 20:-20],
        lambda x: px.grad(x, axes=(1, 0), spacing=(1, 2), periodic=True),
        lambda x: px.conv(np.tri(3), x, mode="mirror"),
        lambda x: px.pad(x, 2, "wrap")[:-4, 4:],
        lambda x: x - px.broadcast_to(x.sum() / x.size, x.shape) + x[::-1],
    ],
)
def test_shifts_and_borders_are_right_whether_tiled_or_not(kernels, monkeypatch, operator):
    pick_tiles_at_random(monkeypatch, 0, 1500)
    x = px.Variable((37, 41))
    seen = operator(x)
    data = np.random.default_rng(0).random(seen.shape)
    terms = px.sum_squares(seen - data) + 0.1 * px.tv(x)
    options = {"max_iters": 9, "conv_check": 7, "dtype": "float64"}
    assert_agrees(solved([x], terms, device="cuda", **options), solved([x], terms, **options))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("solver", ["pc", "ladmm"])
@pytest.mark.parametrize(
    "operator",
    [
        lambda x: x,
        lambda x: px.conv(np.arange(12).reshape(3, 2, 2) / 66, x),
        lambda x: px.conv_nofft(np.arange(12).reshape(2, 2, 3) / 66, x),
        lambda x: px.pad(x[1:], ((0, 1), (0, 0), (0, 0))),
        lambda x: px.grad(x, periodic=True),
    ],
    ids=["plain", "periodic", "clamped", "shifted", "gradient"],
)
def test_a_stream_has_neighbours_on_every_axis(kernels, monkeypatch, operator, solver):
    pick_tiles_at_random(monkeypatch, 0, 768, streams=True)
    x = px.Variable(VOLUME.shape)
    seen = operator(x)
    terms = px.sum_squares(seen - np.random.default_rng(0).random(seen.shape)) + 0.1 * px.tv(x)
    options = {"solver": solver, "max_iters": 10, "conv_check": 8, "dtype": "float64"}
    streamed = solved([x], terms, device="cuda", **options)
    assert "streams through" in streamed[2]
    assert_agrees(streamed, solved([x], terms, **options))


def own_operator(x):
    def double(source, target):
        target[...] = 2 * source

    return px.LinOpFactory(x.shape, x.shape, double, double, 2)(x)


KERNEL, FOURIER = "a generated kernel", "a Fourier transform"


@pytest.mark.parametrize(
    ("operator", "steps", "reason"),
    [
        (lambda x: px.conv(np.tri(9), x), [KERNEL] * 2, "too wide"),
        (lambda x: px.conv_nofft(np.tri(15), x), [KERNEL] * 2, "a sum of 225 terms"),
        (lambda x: px.subsample(px.conv(np.tri(5), x), 2), [KERNEL] * 2, "one grid"),
        (lambda x: px.transpose(x, (1, 0)), [KERNEL], "not a stencil"),
        (lambda x: px.conv(np.tri(31), x), [FOURIER, KERNEL] * 4, "whole arrays"),
        (own_operator, ["an operator of your own", KERNEL] * 2, "whole arrays"),
    ],
    ids=["wide", "wider", "subsample", "transpose", "Fourier", "own"],
)
def test_other_problems_split_only_where_they_must(on_h100, operator, steps, reason):
    x = px.Variable((1000, 1000))
    seen = operator(x)
    fit = px.sum_squares(seen - on_h100(np.ones(seen.shape)))
    head, *lines, last = plan_of(fit + px.tv(x) + px.nonneg(x)).splitlines()
    assert [line.strip().rsplit(" of ", 1)[0] for line in lines] == steps
    assert ("CUDA graph" in head) == (operator is not own_operator)
    assert last.startswith("It is not tiled")
    assert reason in last


@pytest.mark.sweep(6)
@pytest.mark.parametrize("solver", ["pc", "admm", "ladmm", "hqs"])
@pytest.mark.parametrize(
    "operator",
    [lambda x: x, lambda x: px.conv(np.tri(17) / 153, x), lambda x: px.resize(x, (9, 20))],
    ids=["cosine", "Fourier and conjugate gradients", "resize"],
)
def test_every_method_replays_as_a_graph(kernels, monkeypatch, solver, operator):
    never_tile(monkeypatch)
    x = px.Variable((12, 14))
    seen = operator(x)
    terms = px.sum_squares(seen - IMAGE[: seen.shape[0], : seen.shape[1]]) + 0.1 * px.tv(x)
    options = {"max_iters": 1, "max_inner_iters": 3} if solver == "hqs" else {"max_iters": 3}
    problem, device = px.Problem(terms), gpu.current_gpu()
    recordings, record = [], type(device).record
    monkeypatch.setattr(type(device), "record", lambda *a: recordings.append(1) or record(*a))
    for _ in range(3):
        problem.solve(solver, device="cuda", dtype="float64", eps_rel=0, **options)
    replayed = x.value
    assert len(recordings) == 1
    assert "replayed in a CUDA graph" in problem.explain()
    problem.solve(solver, eps_rel=0, **options)
    assert_close(replayed, x.value, 1e-9)
