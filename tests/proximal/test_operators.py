"""Each operator against ProxImaL's arrays and SciPy, and the faults of other implementations."""

from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import cupyops as co
from cupyops import proximal as px
from tests.proximal.graphs import assert_close, assert_matches_cpu, matrix_of

GOLDEN = np.load(Path(__file__).parents[1] / "data/linops.npz")


def small_graph_t(_, a):
    x, w = px.Variable((5, 5)), px.Variable((5, 5, 2))
    blurred = px.conv_nofft(np.ones((1, 3)) / 3, px.conv_nofft(np.ones((3, 1)) / 3, x))
    g = px.grad(w, 2)
    return px.vstack(
        (
            px.subsample(blurred, (2, 2)) - np.arange(9).reshape(3, 3),
            px.pxwise_matrixmult(np.arange(100).reshape(5, 5, 2, 2), px.grad(x, 2)) - w,
            g + px.transpose(g, (0, 1, 3, 2)),
        )
    )


# Each takes a variable, and a function that gives the case's arrays by name.
CASES = {
    "conv_odd": lambda x, a: px.conv(a("kernel"), x),
    "conv_3d": lambda x, a: px.conv(a("kernel"), x),
    "conv_dims2": lambda x, a: px.conv(a("kernel"), x, dims=2),
    "conv_nofft_odd": lambda x, a: px.conv_nofft(a("kernel"), x),
    "conv_nofft_even": lambda x, a: px.conv_nofft(a("kernel"), x),
    "conv_nofft_chan": lambda x, a: px.conv_nofft(a("kernel"), x),
    "grad_2d": lambda x, a: px.grad(x),
    "grad_3d": lambda x, a: px.grad(x),
    "grad_dims2": lambda x, a: px.grad(x, 2),
    "subsample": lambda x, a: px.subsample(x, a("steps")),
    "uneven_subsample": lambda x, a: px.uneven_subsample(x, a("indices")),
    "transpose": lambda x, a: px.transpose(x, a("axes")),
    "reshape": lambda x, a: px.reshape(x, (2, 6)),
    "scale": lambda x, a: px.scale(-2.5, x),
    "pxwise": lambda x, a: px.pxwise_matrixmult(a("A"), x),
    "mul_elemwise": lambda x, a: px.mul_elemwise(a("weight"), x),
    "mul_color_opp": lambda x, a: px.mul_color(x, "opp"),
    "mul_color_yuv": lambda x, a: px.mul_color(x, "yuv"),
    "sum": lambda x, a: px.sum([x, px.transpose(x, (1, 0)), a("c")]),
    "vstack": lambda x, a: px.vstack([px.grad(x), 2 * x]),
    "hstack": lambda x, a: px.hstack([2 * x, -3 * x]),
    "warp_shift": lambda x, a: px.warp(x, a("H")),
    "graph_t": small_graph_t,
}


def noise(*shape):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape)


def applied(backend, expression, x):
    return backend.get(px.CompGraph(expression).forward(backend.put(x))).reshape(expression.shape)


def test_every_recorded_case_is_spelt_out():
    assert set(CASES) == {key.split(".")[0] for key in GOLDEN}


@pytest.mark.parametrize("case", CASES)
def test_proximals_arrays(backend, case):
    x, image, u, back = (GOLDEN[f"{case}.{key}"] for key in ("x", "Kx", "u", "KTu"))
    expression = CASES[case](px.Variable(x.shape), lambda name: GOLDEN[f"{case}.{name}"])
    assert expression.shape == image.shape
    graph = px.CompGraph(expression)
    for apply, vector, expected in ((graph.forward, x, image), (graph.adjoint, u, back)):
        actual = backend.get(apply(backend.put(vector.astype("float32"))))
        assert_close(actual, expected.ravel(), 2e-5)


@pytest.mark.sweep(5)
@pytest.mark.parametrize(("operator", "mode"), [(px.conv, "wrap"), (px.conv_nofft, "nearest")])
@pytest.mark.parametrize(
    ("shape", "taps"),
    [
        ((7, 8), (4, 2)),
        ((4, 5, 6), (3, 2, 3)),
        ((3, 1), (8, 5)),
        ((20, 19), (16, 17)),
        ((9,), (2,)),
    ],
)
def test_convolutions_equal_scipys_and_have_exact_adjoints(backend, operator, mode, shape, taps):
    x, kernel = noise(*shape), noise(*taps)
    expression = operator(kernel, px.Variable(shape))
    assert_close(applied(backend, expression, x), ndimage.convolve(x, kernel, mode=mode), 1e-13)
    graph, u = px.CompGraph(expression), noise(x.size)
    assert_close(backend.get(graph.adjoint(backend.put(u))), matrix_of(graph).T @ u, 1e-13)


@pytest.mark.parametrize("taps", [(3, 3), (3, 3, 1), (3, 3, 3), (16, 16), (16, 16, 3)])
def test_every_channel_is_blurred(backend, taps):
    x, kernel = noise(6, 7, 3), noise(*taps)
    slices = np.broadcast_to(kernel.reshape(*taps[:2], -1), (*taps[:2], 3))
    expected = [ndimage.convolve(x[..., c], slices[..., c], mode="wrap") for c in range(3)]
    actual = applied(backend, px.conv(kernel, px.Variable(x.shape), dims=2), x)
    assert_close(actual, np.stack(expected, -1), 1e-13)


def test_fourier_transforms_of_a_variable_at_an_odd_offset(backend):
    first, second = px.Variable(1), px.Variable((6, 8))
    graph = px.CompGraph(px.vstack([first, px.conv(noise(16, 16) / 16, second)]))
    for dtype in ("float32", "float64"):
        assert_matches_cpu(backend, graph, dtype)


WARPS = {
    "zoom in": [[0.3, 0, 1], [0, 0.4, 0.5], [0, 0, 1]],
    "zoom out": [[2.5, 0.2, -3], [-0.3, 1.7, 0], [0, 0, 1]],
    "horizon": [[1, 0.1, 0], [0, 1, 0.3], [-0.25, 0, 1]],
    "outside": [[1, 0, 100], [0, 1, 0], [0, 0, 1]],
    "mirrored": [[0, -1, 0.5], [-1, 0, 0], [0, 0, -1]],
    "both sides of the horizon": [[0.5, 0.3, -2.5], [0.7, -0.9, -1], [0.21, 0.17, -1]],
    "onto a line": [[0.3, 0.2, 1], [0.6, 0.4, 0.5], [0, 0, 1]],
    "onto a point": [[2.5, 2.5, 2.5], [1, 1, 1], [1, 1, 1]],
    "zero": [[0] * 3] * 3,
}


@pytest.mark.parametrize("name", WARPS)
def test_warp_equals_scipys_and_has_an_exact_adjoint(backend, name):
    x, matrix = noise(6, 7, 2), np.array(WARPS[name], float)
    points = np.tensordot(matrix, [*np.indices((9, 5)), np.ones((9, 5))], 1)
    places = np.where(points[2] == 0, -9, points[:2] / np.where(points[2] == 0, 1, points[2]))
    planes = [
        ndimage.map_coordinates(x[..., c], places, order=1, mode="grid-constant") for c in (0, 1)
    ]
    expression = px.warp(px.Variable(x.shape), matrix, (9, 5))
    assert_close(applied(backend, expression, x), np.stack(planes, -1), 1e-13)
    graph, u = px.CompGraph(expression), noise(90)
    assert_close(backend.get(graph.adjoint(backend.put(u))), matrix_of(graph).T @ u, 1e-13)


@pytest.mark.parametrize("zoom", [1, 0.9, 0.51, 0.1, 0])
def test_the_bound_of_a_warp_is_schurs_in_float64_and_never_less(backend, zoom):
    matrix = backend.put(np.array([[zoom, 0, 0.3], [0, zoom, 0.1], [0, 0, 1]]))
    graph = px.CompGraph(px.warp(px.Variable((20, 30)), matrix))
    exact = backend.get(graph.adjoint(backend.put(np.ones(600)))).max() ** 0.5
    assert exact <= graph.norm_bound <= exact * (1 + 2e-6)


def test_a_warp_is_as_exact_far_from_the_origin(backend):
    """There, another rounding of a position would move its weights by 1e-12."""
    matrix = [[1.1, 1e-5, 0.3], [0.2, 1.07, 0.7], [1e-3, 1e-6, 1.09]]
    assert_matches_cpu(backend, px.CompGraph(px.warp(px.Variable((3, 9000)), matrix)), "float64")


@pytest.mark.parametrize("channels", [(), (5,)])
def test_the_adjoint_of_any_warp_finds_every_tap(backend, channels):
    random, matrix = np.random.default_rng(0), px.Constant(np.eye(3))
    graph = px.CompGraph(px.warp(px.Variable((23, 17, *channels)), matrix, (19, 31)))
    for trial in range(60):
        entries = np.eye(3) + random.normal(0, 1, (3, 3)) * [[1, 1, 9], [1, 1, 9], [0.05, 0.05, 1]]
        if trial % 3 == 0:  # singular, or nearly
            entries[trial % 2] = 3 * entries[2] + 10.0 ** -(trial // 3) * entries[trial % 2]
        matrix.value, u = entries, random.standard_normal(graph.output_size)
        np.testing.assert_allclose(
            backend.get(graph.adjoint(backend.put(u))), graph.adjoint(u), 0, 1e-9
        )


def test_repeated_indices_add_up_and_those_outside_give_zero(backend):
    indices = [np.array([0, 0, 1, -1, 2, 0]), np.array([1, 1, 0, 0, 0, 1])]
    graph = px.CompGraph(px.uneven_subsample(px.Variable((2, 2)), indices))
    forward = graph.forward(backend.put(np.array([1.0, 2, 3, 4])))
    assert backend.get(forward).tolist() == [2, 2, 3, 0, 0, 2]
    assert backend.get(graph.adjoint(backend.put(np.arange(1.0, 7)))).tolist() == [0, 9, 3, 0]


@pytest.mark.parametrize(
    ("shape", "size", "layout"),
    [((9, 8), (4, 13), "HW"), ((9, 8, 3), (5, 5), "HWC"), ((4, 5, 6), (2, 7, 3), "DHW")],
)
def test_resize_is_the_array_apis(backend, shape, size, layout):
    x = noise(*shape)
    expression = px.resize(px.Variable(shape), size, mode="bicubic")
    assert_close(
        applied(backend, expression, x), co.resize(x, size, mode="bicubic", layout=layout), 1e-13
    )
    graph, u = px.CompGraph(expression), noise(expression.size)
    assert_close(backend.get(graph.adjoint(backend.put(u))), matrix_of(graph).T @ u, 1e-13)


BOUNDED = {
    "conv": (lambda x: px.conv(noise(3, 4), x), 1.0),
    "conv_nofft": (lambda x: px.conv_nofft(np.ones((5, 5)), x), 1.5),
    "one-sided conv_nofft": (lambda x: px.conv_nofft([0, 0, 0, 0, 1], x), 1.0),
    "pxwise_matrixmult": (lambda x: px.pxwise_matrixmult(noise(5, 4, 2, 3), x), 1.5),
    "grad": (px.grad, 1.0),
    "resize": (lambda x: px.resize(x, (11, 2), "lanczos"), 1.5),
    "separate variables": (lambda x: px.vstack([x, px.Variable(3), 1]), 1.0),
}


@pytest.mark.parametrize(("build", "slack"), BOUNDED.values(), ids=BOUNDED)
def test_the_norm_bound_is_true_and_close(build, slack):
    graph = px.CompGraph(build(px.Variable((5, 4, 3))))
    norm = np.linalg.norm(matrix_of(graph), 2)
    assert norm <= graph.norm_bound <= slack * norm * (1 + 1e-6)


def running_sum(x, out):
    x[...] = x.cumsum(1)  # its input is its own to spoil
    out[...] = x[:, 1:]


def running_sum_adjoint(u, out):
    out[:, 1:] = u
    out[...] = out[:, ::-1].cumsum(1)[:, ::-1]


def test_a_users_operator(backend):
    x = px.Variable((3, 4))
    own = px.LinOpFactory((3, 4), [3, 3], running_sum, running_sum_adjoint)
    expression = px.vstack([2 * own(x), x, own(px.transpose(px.reshape(x, (4, 3)), (1, 0)))])
    graph = px.CompGraph(expression)
    assert graph.forward(np.ones(12))[:21].tolist() == [4, 6, 8] * 3 + [1] * 12
    assert_matches_cpu(backend, graph, "float32")
    assert graph.norm_bound == np.inf
    assert px.dot_test(expression, device="cpu" if backend.name == "cpu" else "cuda") < 1e-13


def doubled(x, out):
    out[...] = 2 * x


CANCELLED = {
    "weights": lambda x: 0.1 * x + 0.2 * x - 0.3 * x,
    "transforms": lambda x: px.ifft(px.fft(x)) - x,
    "blurs": lambda x: px.conv([1, 3, 2], 0.3 * x) - 0.3 * px.conv([1, 3, 2], x),
    "nearly": lambda x: px.ifft(px.fft(x)) - (1 - 1e-14) * x,
    "unbounded": lambda x: (
        px.LinOpFactory(x.shape, x.shape, doubled, doubled)(0.3 * x) - 0.7 * x + 0.1 * x
    ),
}


@pytest.mark.parametrize("size", [2, 7, 1000])
@pytest.mark.parametrize("name", CANCELLED)
def test_the_dot_test_passes_an_operator_that_is_zero_up_to_rounding(name, size):
    x = px.Variable(size)
    assert px.dot_test(CANCELLED[name](x)) < 1e-13
    wrong = px.LinOpFactory(size, size, doubled, lambda u, out: doubled(-u, out))
    assert px.dot_test(CANCELLED[name](x) + 1e-9 * wrong(x)) > 1e-2


def test_the_dot_test_does_not_take_a_bend_or_float32_for_an_excuse():
    def bent(x, out):
        out[...] = x**3

    def narrow(x, out):
        out[...] = x.astype("float32") * 2.002

    for forward in (bent, narrow):
        assert px.dot_test(px.LinOpFactory(99, 99, forward, doubled)(px.Variable(99))) > 1e-5


def test_the_dot_test_finds_an_adjoint_that_is_wrong_only_at_the_border():
    def shift(x, out):
        out[1:] = x[:-1]

    def roll_back(u, out):
        out[...] = np.roll(u, -1, 0)

    shape = (300, 300)
    assert px.dot_test(px.LinOpFactory(shape, shape, shift, roll_back)(px.Variable(shape))) > 1e-3


def test_a_callback_that_returns_its_result_is_refused():
    own = px.LinOpFactory(3, 3, lambda x, out: 2 * x, lambda u, out: 2 * u)
    with pytest.raises(TypeError, match=r"output\[...\] = result"):
        px.CompGraph(own(px.Variable(3))).forward(np.ones(3))


X = px.Variable((4, 5, 3))
REFUSED = [
    (lambda: X + px.Variable((5, 4, 3)), ValueError, r"\(4, 5, 3\) and \(5, 4, 3\)"),
    (lambda: px.Variable(3) - X, ValueError, r"\(3,\) and \(4, 5, 3\)"),
    (lambda: X - np.ones((4, 5)), ValueError, r"\(4, 5, 3\) and \(4, 5\)"),
    (lambda: np.ones((2, 4, 5, 3)) + X, ValueError, r"\(2, 4, 5, 3\) and \(4, 5, 3\)"),
    (lambda: X * np.ones(5), ValueError, r"\(5,\).*\(4, 5, 3\)"),
    (lambda: X * X, TypeError, "product of two variables"),
    (lambda: px.mul_elemwise(2 * X, X), TypeError, "product of two variables"),
    (lambda: px.Constant(np.ones(5)) * X, ValueError, r"\(5,\).*\(4, 5, 3\)"),
    (lambda: X / 0, ZeroDivisionError, "divided by 0"),
    (lambda: X + "one", TypeError, "array of numbers"),
    (lambda: px.warp(X, 1j * np.eye(3)), TypeError, "real numbers"),
    (lambda: px.Variable((3, 0)), ValueError, r"shape=\(3, 0\)"),
    (lambda: px.Variable((3.5, 2)), TypeError, "integer"),
    (lambda: px.conv(np.ones((1, 1, 1, 1)), X), ValueError, r"\(1, 1, 1, 1\).*\(4, 5, 3\)"),
    (lambda: px.conv(np.ones((3, 3, 2)), X, dims=2), ValueError, r"\(3, 3, 2\).*\(4, 5, 3\)"),
    (lambda: px.conv_nofft(np.ones((0, 3)), X), ValueError, "empty"),
    (lambda: px.grad(X, 4), ValueError, r"dims=4.*\(4, 5, 3\)"),
    (lambda: px.subsample(X, (2, 2)), ValueError, r"\(2, 2\).*\(4, 5, 3\)"),
    (lambda: px.subsample(X, (2, 0, 1)), ValueError, "under 1"),
    (lambda: px.uneven_subsample(X, np.ones((2, 6), int)), ValueError, r"\(2, 6\).*\(4, 5, 3\)"),
    (lambda: px.uneven_subsample(X, np.ones((3, 6))), TypeError, "integers"),
    (lambda: px.pxwise_matrixmult(np.ones((4, 5, 3, 2)), X), ValueError, r"3, 2\).*\(4, 5, 3\)"),
    (lambda: px.mul_color(px.Variable((4, 4)), "opp"), ValueError, r"\(3, 3\).*\(4, 4\)"),
    (lambda: px.mul_color(X, "hsv"), ValueError, "'opp', 'yuv'"),
    (lambda: px.scale([1, 2, 3], X), ValueError, "mul_elemwise"),
    (lambda: px.warp(X, np.eye(2)), ValueError, r"\(2, 2\).*\(3, 3\)"),
    (lambda: px.warp(X, np.eye(3), (4, 4, 2)), ValueError, r"\(4, 5, 3\).*\(4, 4, 2\)"),
    (lambda: px.warp(X, np.eye(3) * np.nan), ValueError, "finite"),
    (lambda: px.resize(X, 3), ValueError, r"size=3.*\(4, 5, 3\)"),
    (lambda: px.resize(X, (2, 2), "cubic"), ValueError, "mode='cubic'"),
    (lambda: px.transpose(X, (0, 1)), ValueError, r"\(0, 1\).*\(4, 5, 3\)"),
    (lambda: px.transpose(X, (0, 1, 1)), ValueError, "distinct"),
    (lambda: px.reshape(X, (7, -1)), ValueError, r"\(4, 5, 3\).*\(7, -1\)"),
    (lambda: px.hstack([X, px.Variable(7)]), ValueError, r"\(4, 5, 3\) and \(7,\)"),
    (lambda: px.vstack([]), ValueError, "at least one"),
    (lambda: px.sum(X), TypeError, "list"),
    (lambda: px.LinOpFactory(3, 3, print, print)(X), ValueError, r"\(4, 5, 3\).*\(3,\)"),
    (lambda: px.LinOpFactory(3, 3, print, None), TypeError, "adjoint must be a function"),
]


@pytest.mark.parametrize(("write", "error", "message"), REFUSED)
def test_what_does_not_fit_fails_where_it_is_written(write, error, message):
    with pytest.raises(error, match=message):
        write()
