"""`ball`, `simplex` and `nuclear_norm` against their optimality conditions, and `patch_NLM`."""

import pickle

import numpy as np
import pytest
from scipy import ndimage

from cupyops import proximal as px
from tests.proximal.graphs import assert_close

TYPES = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def step(backend, fn, rho, v, dtype="float64"):
    result = backend.get(fn.prox(rho, backend.put(v.astype(dtype))))
    assert (result.dtype, result.shape) == (dtype, v.shape)
    return result.astype("float64")


@TYPES
@pytest.mark.parametrize("shape", [(5,), (50, 61)])
def test_ball(backend, shape, dtype, tolerance):
    """Outside, the result lies on the sphere, on the way from the centre to the point."""
    v, centre = noise(*shape), np.full(shape, 0.5)
    moved = step(backend, px.ball(px.Variable(shape), 0.7, b=centre), 3, v, dtype) - centre
    assert_close(moved / 0.7, (v - centre) / np.linalg.norm(v - centre), tolerance)
    wide = px.ball(px.Variable(shape), 1e3)
    assert (step(backend, wide, 3, v, dtype) == v.astype(dtype)).all()
    assert not step(backend, px.ball(px.Variable(shape), 0), 3, 0 * v, dtype).any()
    assert (wide.eval(backend.put(v)), wide.eval(backend.put(1e4 * v))) == (0, np.inf)


@TYPES
@pytest.mark.parametrize(
    ("shape", "axis"), [((1,), 0), ((20, 17, 3), -1), ((6, 40), 0), ((2, 700, 3), 1)]
)
def test_simplex(backend, shape, axis, dtype, tolerance):
    """All that stay positive fall by one level, and the others lay under it."""
    v = noise(*shape).round(1).astype(dtype).astype("float64")  # with ties
    fn = px.simplex(px.Variable(shape), axis)
    x = step(backend, fn, 2, v, dtype)
    assert x.min() >= 0
    assert abs(x.sum(axis) - 1).max() <= tolerance
    level = (v - x).max(axis, keepdims=True)
    assert abs(np.where(x > 0, v - x - level, 0)).max() <= tolerance
    assert fn.eval(backend.put(x / x.sum(axis, keepdims=True))) == 0
    assert fn.eval(backend.put(x + 0.1)) == np.inf


def test_simplex_far_from_zero_and_with_nan(backend):
    v = np.array([[1e20, 1e20, 0], [1e7 + 1, 1e7, -np.inf], [1, np.nan, 0]])
    x = step(backend, px.simplex(px.Variable((3, 3)), 1), 1, v, "float32")
    assert x[:2].tolist() == [[0.5, 0.5, 0], [1, 0, 0]]
    assert np.isnan(x[2]).all()


@pytest.mark.sweep(6)
@TYPES
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((19, 20, 2, 3), (-2, -1)),
        ((30, 3, 3), (-2, -1)),
        ((30, 4, 3), (2, 1)),
        ((3, 21, 19), (0, 2)),
        ((18, 1, 5), (1, 2)),
        ((2, 9, 7), (1, 2)),
    ],
)
def test_nuclear_norm(backend, shape, axes, dtype, tolerance):
    """The move over the step is a subgradient: its norm is at most 1, and it meets the value."""
    fn, v = px.nuclear_norm(px.Variable(shape), axes), noise(*shape)
    x = step(backend, fn, 0.8, v, dtype)
    slope = 0.8 * (v - x)
    assert np.linalg.norm(slope, 2, axes).max() <= 1 + tolerance
    values = np.linalg.norm(x, "nuc", axes)
    assert values.any()
    assert abs((slope * x).sum(axes) - values).max() <= tolerance * values.max()
    assert fn.eval(backend.put(x)) == pytest.approx(values.sum(), rel=1e-12)


def test_small_singular_values_keep_their_digits(backend):
    left, _, right = np.linalg.svd(noise(40, 3, 4), full_matrices=False)
    values = np.repeat([[1, 3e-4, 2e-4], [1, 1, 1], [1, 0, 0], [0, 0, 0]], 10, 0)[:, None]
    fn = px.nuclear_norm(px.Variable((40, 3, 4)))
    x = step(backend, fn, 1e4, left * values @ right, "float32")
    assert_close(x, left * (values - 1e-4).clip(0) @ right, 1e-6)


@pytest.mark.parametrize("side", [3, 5])
def test_a_nan_spoils_only_its_matrix(backend, side):
    v = noise(2, side, side)
    v[0, 1, 1] = np.nan
    rho = np.array([1.0, 2.0])[:, None, None]
    x = step(backend, px.nuclear_norm(px.Variable(v.shape)), rho, v)
    assert np.isnan(x[0]).all()
    assert_close(x[1], px.nuclear_norm(px.Variable(v.shape[1:])).prox(2, v[1]), 1e-12)


def test_the_matrices_of_pixels_are_fused():
    for shape in ((300, 400, 2, 3), (300, 400, 31, 3)):
        assert (
            len(px.nuclear_norm(px.Variable(shape))._program(None).lowered("float32").outline) == 1
        )


def means_by_scipy(image, h, patch=3, search=11, gamma=1):
    low, span = image.min(), np.ptp(image)
    u = np.atleast_3d(((image - low) / span) ** gamma)
    margin, (rows, columns, _) = patch // 2 + search // 2, u.shape
    wide = np.pad(u, [(margin, margin), (margin, margin), (0, 0)], "reflect")
    inside, sums, weights = np.s_[margin : margin + rows, margin : margin + columns], 0, 0
    for offset in np.ndindex(search, search):
        shifted = np.roll(wide, np.subtract(offset, search // 2), (0, 1))
        distance = ndimage.uniform_filter(((wide - shifted) ** 2).mean(-1), patch)
        weight = np.exp(-distance / h**2)[inside][..., None]
        sums, weights = sums + weight * shifted[inside], weights + weight
    return low + span * (sums / weights).reshape(image.shape) ** (1 / gamma)


@pytest.mark.sweep(4)
@TYPES
@pytest.mark.parametrize(
    ("shape", "patch", "search", "gamma"),
    [
        ((19, 33, 3), 3, 11, 1),
        ((9, 61), 5, 3, 0.5),
        ((2, 3, 1), 3, 7, 1),
        ((1, 5), 1, 3, 2),
        ((7, 8, 6), 7, 5, 1),
        ((5, 6), 31, 1, 1),
        ((11, 12), 3, 21, 1),
    ],
)
def test_patch_nlm(backend, shape, patch, search, gamma, dtype, tolerance):
    v = 5 + 3 * noise(*shape)
    fn = px.patch_NLM(px.Variable(shape), 0.6, 9, patch, search, gamma)
    assert_close(
        step(backend, fn, 7, v, dtype), means_by_scipy(v, 0.18, patch, search, gamma), tolerance
    )


def test_patch_nlm_follows_rho_and_leaves_a_flat_image(backend):
    v, x = noise(40, 30), px.Variable((40, 30))
    fn = 2 * px.patch_NLM(x, sigma_fixed=0, searchWindowSizeNLM=3)
    assert_close(step(backend, fn, 50, v), means_by_scipy(v, 0.2, search=3), 1e-12)
    assert (step(backend, fn, 50, 0 * v + 4) == 4).all()
    assert fn.eval(backend.put(v)) == 0


@pytest.mark.parametrize("solver", ["pc", "admm"])
def test_patch_nlm_as_a_prior(place, solver):
    clean = np.tri(24)
    x, b = px.Variable(clean.shape), clean + 0.1 * noise(24, 24)
    problem = px.Problem(px.sum_squares(x - b) + px.patch_NLM(x))
    steps = {"rho": 4} if solver == "admm" else {"sigma": 4}
    problem.solve(solver, max_iters=30, device=place, **steps)
    assert abs(x.value - clean).std() < 0.6 * abs(b - clean).std()
    assert place == "cpu" or "replayed in a CUDA graph" in problem.explain()


@pytest.mark.parametrize(
    "build",
    [
        lambda x: px.ball(x, px.Constant(2.0), b=1),
        lambda x: px.simplex(x, 0, beta=2),
        lambda x: 3 * px.nuclear_norm(x, (1, 0)),
        lambda x: px.patch_NLM(x, 0.5, 7, 5, 3, 2),
    ],
)
def test_a_pickle_keeps_the_arguments(build):
    fn, v = build(px.Variable((6, 7))), noise(6, 7)
    assert (pickle.loads(pickle.dumps(fn)).prox(2, v) == fn.prox(2, v)).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: px.ball(x, -1), "must not be negative"),
        (lambda x: px.ball(x, np.ones(5)), "must be one number"),
        (lambda x: px.simplex(x, (0, 1)), "must be one axis"),
        (lambda x: px.simplex(x, 1).prox(np.arange(1, 6), noise(4, 5)), "varies inside a group"),
        (lambda x: px.nuclear_norm(x[0]), "needs matrices"),
        (lambda x: px.nuclear_norm(x, 0), "must be two"),
        (lambda x: px.patch_NLM(x[0]), "needs an image"),
        (lambda x: px.patch_NLM(x, templateWindowSizeNLM=4), "must be an odd"),
        (lambda x: px.patch_NLM(x, templateWindowSizeNLM=33), "between 1 and 31"),
        (lambda x: px.patch_NLM(x, gamma_trans=0), "must be positive"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build(px.Variable((4, 5)))
