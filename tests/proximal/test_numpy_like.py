"""Indexing, padding, sums and matrix products against NumPy, and convolutions against SciPy."""

import pickle
import re

import numpy as np
import pytest
from scipy import ndimage, signal, sparse

import cupyops as co
from cupyops import proximal as px
from cupyops.compiler.graph.known import dense
from cupyops.runtime import arrays as interchange
from tests.proximal.graphs import assert_close, assert_matches_cpu, matrix_of

pytestmark = pytest.mark.usefixtures("eager_patches")

BORDERS = ("wrap", "constant", "nearest", "reflect", "mirror", "valid")


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def check(backend, build, definition, shape):
    """The value, an exact adjoint, a true bound, the kernels, and a pickled copy."""
    x, array = px.Variable(shape), noise(*shape)
    expression, expected = build(x), np.asarray(definition(array))
    x.value = backend.put(array)
    assert_close(backend.get(expression.value), expected, 1e-13)
    x.value = array
    copy = pickle.loads(pickle.dumps(expression))
    assert_close(copy.value, expected, 1e-13)
    assert repr(copy) == repr(expression)
    graph = px.CompGraph(expression)
    assert px.dot_test(expression) < 1e-13
    assert px.est_CompGraph_norm(graph, 0.03, try_fast_norm=False) <= graph.norm_bound
    assert_matches_cpu(backend, graph, "float64")


def steps_of(expression):
    """Those of the operator, and those of its adjoint."""
    graph = px.CompGraph(expression)
    return [program.lowered("float32").outline for program in (graph._forward, graph._adjoint)]


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[2:-2, ::-1, None, 0],
        lambda x: x[-1],
        lambda x: x[..., 1],
        lambda x: x[None, 18:, -2::-3],
        lambda x: x[np.int64(3), 4, -1],
        lambda x: x[-100:100:7, 20:2:-50],
        lambda x: x[()],
        lambda x: x.T,
        lambda x: x.reshape(3, -1)[:, 5:],
        lambda x: x.reshape((-1, 23)).T.ravel(),
        lambda x: x.sum(),
        lambda x: x.sum(0),
        lambda x: x.sum(1)[::2] / 2,
        lambda x: x.sum(-1, keepdims=True),
        lambda x: x.sum((0, 2)),
    ],
)
def test_what_an_array_does(backend, function):
    check(backend, function, function, (23, 28, 3))


@pytest.mark.sweep(6)
@pytest.mark.parametrize("mode", ["constant", "edge", "wrap", "reflect", "symmetric"])
@pytest.mark.parametrize(
    ("shape", "width"),
    [
        ((24, 28), 2),
        ((40,), (0, 19)),
        ((21, 19, 2), ((3, 0), (1, 2), (0, 0))),
        ((1, 2, 3), (7, 9)),
        ((18,), (40, 75)),
    ],
)
def test_pad(backend, shape, width, mode):
    check(backend, lambda x: px.pad(x, width, mode), lambda a: np.pad(a, width, mode), shape)


@pytest.mark.parametrize(("shape", "target"), [((1, 20), (2, 30, 20)), ((), (40, 50)), ((5,), 5)])
def test_broadcast_to(backend, shape, target):
    check(
        backend, lambda x: px.broadcast_to(x, target), lambda a: np.broadcast_to(a, target), shape
    )


@pytest.mark.sweep(6)
@pytest.mark.parametrize("kind", [np.array, px.Constant, sparse.csr_matrix, sparse.coo_array])
@pytest.mark.parametrize(("rows", "shape"), [(3, (4,)), (40, (70,)), (37, (20, 24)), (1, (30, 1))])
def test_a_matrix_on_either_side(backend, kind, rows, shape):
    matrix = noise(rows, shape[0]) * (noise(shape[0], rows).T < 0)
    check(backend, lambda x: kind(matrix) @ x, lambda a: matrix @ a, shape)
    check(backend, lambda x: x @ kind(matrix.T), lambda a: a @ matrix.T, shape[::-1])


def test_a_square_matrix_gives_each_thread_a_small_patch(backend):
    check(backend, lambda x: noise(20, 20) @ x, lambda a: noise(20, 20) @ a, (20, 24))
    for (launch,) in steps_of(noise(200, 200) @ px.Variable((200, 400))):
        assert launch.blocks * launch.threads >= 200 * 400 / 16


def test_a_vector_times_an_expression(backend):
    check(backend, lambda x: noise(30) @ x, lambda a: noise(30) @ a, (30, 2))
    check(backend, lambda x: x @ noise(30), lambda a: a @ noise(30), (30,))


def test_a_sparse_matrix_as_users_hold_it(backend):
    """With repeated places, integers, rows that are empty, or no entry at all."""
    matrix = sparse.csr_array(([1, 2, 3], [2, 0, 2], [0, 0, 3]), (2, 3))
    expression, full = matrix @ px.Variable(3), matrix.toarray()
    check(backend, lambda x: matrix @ x, lambda a: full @ a, (3,))
    check(backend, lambda x: sparse.dok_array((2, 3)) @ x, lambda a: np.zeros(2), (3,))
    assert matrix.indices.tolist() == [2, 0, 2]
    matrix.data[:] = 0
    assert (matrix_of(px.CompGraph(expression)) == full).all()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dense"])
def test_a_matrix_on_the_gpu(cupy, form):
    import cupyx.scipy.sparse

    matrix = noise(50, 40).clip(0)
    given = cupy.asarray(matrix)
    if form != "dense":
        given = getattr(cupyx.scipy.sparse, f"{form}_matrix")(sparse.csr_matrix(matrix))
    x = px.Variable(40)
    x.value = noise(40)
    assert_close((given @ x).value.get(), matrix @ noise(40), 1e-13)
    px.Problem(px.sum_squares(given @ x - noise(50))).solve("cg", dtype="float64", eps_rel=1e-9)
    assert_close(x.value.get(), np.linalg.lstsq(matrix, noise(50), rcond=None)[0], 1e-3)


def test_a_replaced_matrix_and_kernel_are_followed(backend):
    x, matrix, kernel = px.Variable((20, 6)), px.Constant(np.eye(20)), px.Constant(np.ones((5, 5)))
    graph = px.CompGraph(matrix @ px.conv(kernel, x, axes=(1, 0), mode="mirror"))
    assert_matches_cpu(backend, graph, "float64")
    matrix.value, kernel.value = noise(20, 20), noise(5, 5)
    fresh = px.CompGraph(noise(20, 20) @ px.conv(noise(5, 5).T, x, mode="mirror"))
    assert_matches_cpu(backend, graph, "float64", fresh)
    assert graph.norm_bound == pytest.approx(fresh.norm_bound)


def test_a_batch_shares_the_launches(backend):
    x = px.Variable((40, 45))
    parts = [noise(9, 40) @ x, sparse.eye(40, k=1) @ x, noise(50, 40) @ x[:, 1], x.sum()]
    parts += [px.conv(noise(3, 3), x[::-1], mode="mirror"), px.resize(x, 20, axes=1)]
    graph = px.CompGraph(px.vstack(parts))
    for program, apply in ((graph._forward, graph.forward), (graph._adjoint, graph.adjoint)):
        rows = noise(3, program.sizes[0])
        device = interchange.device_of(backend.put(rows))
        (result,) = program(device, "float64", [dense(rows, device, "float64")], batch=3)
        assert_close(backend.get(result), np.stack([*map(apply, rows)]), 1e-13)


def by_scipy(kernel, array, mode):
    if mode == "valid":
        return signal.convolve(array, kernel, mode, "direct")
    return ndimage.convolve(array, kernel, mode=mode)


@pytest.mark.sweep(6)
@pytest.mark.parametrize("mode", BORDERS)
@pytest.mark.parametrize(
    "kernel",
    [noise(3, 4), noise(17, 16), noise(1, 5), np.outer(noise(6), noise(7))],
    ids=["small", "large", "a row", "separable"],
)
def test_a_border_of_conv(backend, kernel, mode):
    def definition(array):
        return by_scipy(kernel, array, mode)

    check(backend, lambda x: px.conv(kernel, x, mode=mode), definition, (23, 28))


@pytest.mark.parametrize("mode", BORDERS[:-1])
@pytest.mark.parametrize("taps", [(7, 2), (16, 15)])
def test_a_kernel_that_is_longer_than_the_image(mode, taps):
    x, kernel = px.Variable((3, 4)), noise(*taps)
    names = {"nearest": "edge", "reflect": "symmetric", "mirror": "reflect"}
    x.value = noise(3, 4)
    wide = np.pad(x.value, [((k - 1) // 2, k // 2) for k in taps], names.get(mode, mode))
    graph = px.CompGraph(expression := px.conv(kernel, x, mode=mode))
    assert_close(expression.value, by_scipy(kernel, wide, "valid"), 1e-13)
    assert px.dot_test(expression) < 1e-13
    assert np.linalg.norm(matrix_of(graph), 2) <= graph.norm_bound


@pytest.mark.sweep(4)
@pytest.mark.parametrize("mode", ["wrap", "reflect", "valid"])
@pytest.mark.parametrize(
    ("axes", "taps"), [((2, 0), (3, 2)), ((1, 2), (15, 16)), (-1, (4,)), ((2, 1), (16, 15))]
)
def test_conv_on_any_axes(backend, axes, taps, mode):
    kernel = noise(*taps)
    whole = np.moveaxis(kernel.reshape(*taps, *[1] * (3 - len(taps))), range(len(taps)), axes)

    def definition(array):
        return by_scipy(whole, array, mode)

    check(backend, lambda x: px.conv(kernel, x, axes=axes, mode=mode), definition, (3, 18, 20))


@pytest.mark.parametrize("mode", BORDERS[1:])
@pytest.mark.parametrize("side", [3, 16])
def test_a_kernel_for_each_channel_with_a_border(mode, side):
    kernel, array = noise(side, side, 2), noise(18, 20, 2)
    expected = [by_scipy(kernel[..., c], array[..., c], mode) for c in range(2)]
    assert_close(px.conv(kernel, array, 2, mode=mode).value, np.stack(expected, -1), 1e-13)


@pytest.mark.parametrize("mode", BORDERS)
def test_only_a_large_kernel_that_has_no_factors_is_transformed(mode):
    x, bell = px.Variable((300, 400)), np.exp(-(np.arange(-15, 16) ** 2) / 50)

    def is_transformed(kernel):
        return any("Fourier" in str(step) for step in steps_of(px.conv(kernel, x, mode=mode))[0])

    separable = np.outer(bell, bell)
    assert not is_transformed(separable)
    assert not is_transformed(separable.astype("float32"))
    assert is_transformed(px.Constant(separable))
    assert is_transformed(separable + 1e-12 * np.eye(31))


@pytest.mark.parametrize("mode", BORDERS)
def test_a_blur_has_a_bound_near_its_norm(mode):
    """The product of the parts' bounds would be 9 for "nearest", and 2 for the mirrors."""
    kernel = abs(noise(16, 17))
    graph = px.CompGraph(px.conv(kernel / kernel.sum(), px.Variable((40, 50)), mode=mode))
    assert graph.norm_bound < (3 if mode == "nearest" else 1.3)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: px.grad(x[2:-2, ::-1], periodic=True, spacing=(1, 2)),
        lambda x: px.pad(2 * x, 3, "symmetric")[::2] - 1,
        lambda x: px.broadcast_to(x, (2, *x.shape)) * noise(2, 1, 1),
        lambda x: px.conv(noise(3, 3), x, mode="constant")[10:],
        lambda x: px.conv(noise(5, 5), x.T, mode="valid"),
    ],
)
def test_they_fuse(build):
    assert [len(steps) for steps in steps_of(build(px.Variable((300, 400))))] == [1, 1]


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("axes", "spacing"), [((2, 0), (0.5, 3)), (1, 2), (None, 1)])
def test_grad_with_options(backend, axes, spacing, periodic):
    def definition(a):
        chosen = range(3) if axes is None else np.atleast_1d(axes)
        ends = [a.take([0 if periodic else -1], axis) for axis in chosen]
        parts = [np.diff(a, axis=axis, append=end) for axis, end in zip(chosen, ends, strict=True)]
        return np.stack(parts, -1) / spacing

    options = {"axes": axes, "spacing": spacing, "periodic": periodic}
    check(backend, lambda x: px.grad(x, **options), definition, (5, 19, 20))
    norms = np.linalg.norm(definition(noise(5, 19, 20)), axis=-1)
    assert px.tv(noise(5, 19, 20), **options).value == pytest.approx(norms.sum())


@pytest.mark.parametrize(("size", "axes"), [((9, 30), (1, 2)), ((7, 4), (3, 1)), (11, 2)])
def test_resize_on_any_axes(backend, size, axes):
    def definition(a):
        for axis, n in zip(np.atleast_1d(axes), np.atleast_1d(size), strict=True):
            lines = np.moveaxis(a, axis, -1)
            resized = co.resize(lines.reshape(-1, a.shape[axis]), int(n), layout="NW")
            a = np.moveaxis(resized.reshape(*lines.shape[:-1], n), -1, axis)
        return a

    check(backend, lambda x: px.resize(x, size, axes=axes), definition, (2, 18, 20, 3))


def test_tgv_on_other_axes():
    x, y, b = px.Variable((2, 7, 8)), px.Variable((7, 8, 2)), noise(2, 7, 8)
    first = px.Problem(px.sum_squares(x - b) + px.tgv(x, 0.5, 1, axes=(1, 2))).solve()
    second = px.Problem(px.sum_squares(y - b.transpose(1, 2, 0)) + px.tgv(y, 0.5, 1, 2)).solve()
    assert first == pytest.approx(second, rel=1e-9)


def test_the_text_reads_as_it_was_written():
    x = px.Variable((6, 5))
    text = repr(np.eye(2) @ px.conv([1, 2], (x - 1)[2:-2, ::-1], axes=1, mode="valid").sum(1))
    assert "array[2×2] @ conv(array[2], (x0 - 1)[2:-2, ::-1], axes=(1,), mode='valid').sum" in text


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: x[[0, 1]], TypeError, "write uneven_subsample(x, indices)"),
        (lambda x: x[:, np.arange(2)], TypeError, "write uneven_subsample(x, indices)"),
        (lambda x: x[np.ones((4, 5), bool)], TypeError, "write mask * x"),
        (lambda x: x[True], TypeError, "not bool"),
        (lambda x: x[4], IndexError, "outside an axis of length 4"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: x[3:1], ValueError, "takes no element"),
        (lambda x: x * x, TypeError, "not linear. Pass a number, an array or a Constant"),
        (lambda x: x @ x.T, TypeError, "not linear. Pass a number, an array or a Constant"),
        (lambda x: x - x.sum(0), ValueError, "use broadcast_to"),
        (lambda x: np.eye(20) @ x, ValueError, "Write x.ravel()"),
        (lambda x: sparse.eye(3) @ x, ValueError, "shape (3, 3) cannot multiply shape (4, 5)"),
        (lambda x: x.sum(2), ValueError, "distinct axes"),
        (lambda x: px.pad(x, -1), ValueError, "no number under 0"),
        (lambda x: px.pad(x, 1.5), TypeError, "integer"),
        (lambda x: px.pad(x, (1, 2, 3)), ValueError, "a pair for each axis"),
        (lambda x: px.pad(x, 1, "mean"), ValueError, "is not one of"),
        (lambda x: px.broadcast_to(x, (4, 6)), ValueError, "cannot be broadcast"),
        (lambda x: px.conv(np.ones(5), x, mode="valid"), ValueError, "leaves nothing"),
        (lambda x: px.conv(np.ones(2), x, axes=(0, 1)), ValueError, "one axis for each"),
        (lambda x: px.conv(np.ones(2), x, 1, axes=0), ValueError, "Pass only one"),
        (lambda x: px.conv(np.ones(2), x, mode="same"), ValueError, "is not one of"),
        (lambda x: px.grad(x, axes=()), ValueError, "at least one axis"),
        (lambda x: px.grad(x, spacing=(1, 0)), ValueError, "must be a positive number"),
        (lambda x: px.grad(x, spacing=(1, 2, 3)), ValueError, "one for each of the axes"),
        (lambda x: px.resize(x, (2, 2), axes=1), ValueError, "must list the new lengths"),
    ],
)
def test_an_error_says_what_to_write(build, error, message):
    with pytest.raises(error, match=re.escape(message)):
        build(px.Variable((4, 5)))
