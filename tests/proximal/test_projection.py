"""CT reconstructions in the language of inverse problems."""

import pickle

import numpy as np
import pytest
from scipy.sparse.linalg import LinearOperator, svds

import cupyops as co
from cupyops import proximal as px
from cupyops.ops.projection.call import Options
from cupyops.ops.projection.norm import norm_bound
from tests import backends
from tests.backends import cpu_and_gpu
from tests.images import noise, relative_error
from tests.ops.projection.scans import KINDS, coordinates, random_scan

SHAPE = (16, 18)
PHANTOM = 0.2 + 1.0 * (np.linalg.norm(coordinates(SHAPE) - (1, -2), axis=-1) < 5)


def fan(views):
    return co.Scan.fan(SHAPE, np.arange(views) * 2 * np.pi / views, 40, 40, 20, spacing=1.1)


def matrix_of(scan):
    return co.project(np.eye(PHANTOM.size).reshape(-1, *SHAPE), scan).reshape(PHANTOM.size, -1).T


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_norm_bound_is_true_and_tight(kind, seed):
    scan, volume, sinogram = random_scan(kind, seed)
    operator = LinearOperator(
        (np.prod(sinogram), np.prod(volume)),
        lambda x: co.project(x.reshape(volume), scan),
        lambda y: co.backproject(y.reshape(sinogram), scan),
        dtype="float64",
    )
    (norm,) = svds(operator, 1, return_singular_vectors=False, random_state=0)
    bound = px.CompGraph(px.project(px.Variable(volume), scan)).norm_bound
    assert norm <= bound <= 1.02 * norm


def test_rays_that_all_miss():
    assert norm_bound(Options(co.Scan.parallel(SHAPE, [0], 3, offset=99)._text), None) == 0


@pytest.mark.parametrize("kind", ["fan", "cone", "tilted"])
def test_a_graph_with_fused_steps_on_both_sides(backend, kind):
    scan, volume, sinogram = random_scan(kind, 2)
    x, weights = noise((2, *volume), "float64"), noise(sinogram, "float64", 1)
    graph = px.CompGraph(weights * px.project(2 * px.Variable(x.shape), scan))
    y = weights * co.project(2 * x, scan)
    assert relative_error(backend.get(graph.forward(backend.put(x.ravel()))), y.ravel()) < 1e-12
    back = backend.get(graph.adjoint(backend.put(y.ravel())))
    assert relative_error(back, 2 * co.backproject(weights * y, scan).ravel()) < 1e-12


@cpu_and_gpu
def test_least_squares(backend):
    scan, x = fan(24), px.Variable(SHAPE)
    y = co.project(PHANTOM, scan) + noise((24, 40), "float64") / 10
    px.Problem(px.sum_squares(px.project(x, scan) - backend.put(y))).solve(
        "cg", eps_rel=1e-9, dtype="float64"
    )
    expected = np.linalg.lstsq(matrix_of(scan), y.ravel(), rcond=None)[0].reshape(SHAPE)
    assert relative_error(backend.get(x.value), expected) < 1e-4


@cpu_and_gpu
def test_tv_from_few_views_beats_fbp(backend):
    scan, x = fan(7), px.Variable(SHAPE)
    y = co.project(backend.put(PHANTOM.astype("float32")), scan)
    problem = px.Problem(px.sum_squares(px.project(x, scan) - y) + 0.1 * px.tv(x) + px.nonneg(x))
    problem.solve()
    assert problem.result.status == "converged"
    by_tv, by_fbp = (relative_error(backend.get(a), PHANTOM) for a in (x.value, co.fbp(y, scan)))
    assert by_tv < 0.03 < 0.3 < by_fbp


@pytest.mark.filterwarnings("ignore:The solver")
def test_mlem(backend):
    scan, x = fan(12), px.Variable(SHAPE)
    counts = np.random.default_rng(0).poisson(20 * co.project(PHANTOM, scan)).astype("float64")
    problem = px.Problem(px.poisson_norm(px.project(x, scan), backend.put(counts)) + px.nonneg(x))
    problem.solve("mlem", max_iters=6, eps_rel=0, eps_abs=0, dtype="float64")
    matrix, expected = matrix_of(scan), np.ones(PHANTOM.size)
    for _ in range(6):
        seen = matrix @ expected
        expected *= matrix.T @ (counts.ravel() / np.where(seen > 0, seen, 1)) / matrix.sum(0)
    assert relative_error(backend.get(x.value).ravel(), expected) < 1e-10


@pytest.mark.filterwarnings("ignore:The solver")
def test_the_iterations_replay_as_a_graph(emulator, monkeypatch):
    scan, x = fan(90), px.Variable(SHAPE)  # whose views take several packets
    y, values = co.project(PHANTOM, scan), []
    for put in (np.asarray, backends.on_emulator(emulator, monkeypatch).put):
        problem = px.Problem(px.sum_squares(px.project(x, scan) - put(y)) + 0.1 * px.tv(x))
        problem.solve(max_iters=8, conv_check=2, eps_rel=0, eps_abs=0, dtype="float64")
        values.append(np.array(x.value))
    assert emulator.graphs
    assert relative_error(*values) < 1e-10


def test_it_prints_and_pickles():
    expression = px.project(px.Variable(SHAPE), fan(5))
    assert "project(" in repr(expression)
    assert "Scan.fan(shape=(16, 18)" in repr(expression)
    graph = pickle.loads(pickle.dumps(px.CompGraph(expression)))
    np.testing.assert_array_equal(
        graph.forward(PHANTOM.ravel()), co.project(PHANTOM, fan(5)).ravel()
    )


def test_a_variable_that_does_not_fit():
    with pytest.raises(ValueError, match=r"x has shape \(18, 16\), which does not fit the scan"):
        px.project(px.Variable(SHAPE[::-1]), fan(5))
