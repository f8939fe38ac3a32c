"""CompGraph's calls, and ProxImaL's two graphs."""

import numpy as np
import pytest
from scipy.sparse import linalg

from cupyops import proximal as px
from tests.proximal.graphs import assert_close, assert_matches_cpu, graph_p, graph_t, matrix_of

VECTOR = np.array([1.0, 4, 9, 16, 25, 36])
IMAGE = [3, 5, 7, 9, 11, 0]


@pytest.fixture
def differences():
    return px.CompGraph(px.grad(px.Variable(6)))


def assert_passes_proximals_dot_test(backend, graph, pairs):
    random = np.random.default_rng(1)
    for _ in range(pairs):
        x, y = (random.random(n, "float32") for n in (graph.input_size, graph.output_size))
        image, back = backend.get(graph.forward_cuda(x)), backend.get(graph.adjoint_cuda(y))
        assert abs(image.astype("float64") @ y - back.astype("float64") @ x) <= 5e-4


def test_graph_t(kernels, request):
    full = kernels.name == "cuda"
    if not full:
        request.getfixturevalue("eager_patches")
    graph = px.CompGraph(graph_t(*((320, 240) if full else (30, 20)), np.random.default_rng(0)))
    assert (graph.input_size, graph.output_size) == ((460_800, 927_744) if full else (3600, 7248))
    assert_passes_proximals_dot_test(kernels, graph, 50 if full else 3)
    assert_matches_cpu(kernels, graph, "float32")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_graph_p(kernels, request, dtype):
    if kernels.name != "cuda":
        request.getfixturevalue("eager_patches")
    graph = px.CompGraph(graph_p(2000 if kernels.name == "cuda" else 44, np.random.default_rng(0)))
    assert_matches_cpu(kernels, graph, dtype)


@pytest.mark.parametrize(
    ("given", "computed"),
    [("float32",) * 2, ("float64",) * 2, ("int64", "float64"), ("uint8", "float32")],
)
def test_the_vectors_type_decides(backend, differences, given, computed):
    result = backend.get(differences.forward(backend.put(VECTOR.astype(given))))
    assert (result.dtype, result.tolist()) == (computed, IMAGE)


def test_any_strides_and_any_shape(backend, differences):
    wide = backend.put(np.repeat(VECTOR, 2))
    shifted = backend.put(np.array([0, *VECTOR]))
    transposed = backend.put(VECTOR.reshape(2, 3).T).T
    for x in (wide[::2], shifted[1:], transposed, backend.put(VECTOR[::-1])[::-1]):
        assert backend.get(differences.forward(x)).tolist() == IMAGE


def test_the_output_that_is_given_is_filled_and_returned(backend, differences):
    x = backend.put(VECTOR)
    larger = backend.put(np.full(14, -1.0))
    for y in (backend.put(np.zeros((2, 3))), backend.put(np.zeros(6, "float32")), larger[1:13:2]):
        assert differences.forward(x, y) is y
        assert backend.get(y).ravel().tolist() == IMAGE
    assert backend.get(larger)[::2].tolist() == [-1] * 7
    assert backend.get(x).tolist() == VECTOR.tolist()


def test_the_output_may_overlap_the_input(backend, differences):
    for start in (0, 2):
        memory = backend.put(np.array([*VECTOR, 0, 0]))
        y = differences.forward(memory[:6], memory[start : start + 6])
        assert backend.get(y).tolist() == IMAGE


@pytest.mark.parametrize("build", [lambda x: x, lambda x: px.resize(x, [6]), px.Variable.__neg__])
def test_the_result_is_never_the_input(backend, build):
    graph, x = px.CompGraph(build(px.Variable(6))), backend.put(VECTOR)
    for apply in (graph.forward, graph.adjoint):
        assert abs(backend.get(apply(x, backend.put(np.zeros(6))))).tolist() == VECTOR.tolist()
        apply(x)[...] = 0
    assert backend.get(x).tolist() == VECTOR.tolist()


def test_the_cuda_calls_take_host_arrays_as_proximals_do(kernels, differences):
    y, v = np.zeros((2, 3)), kernels.put(np.zeros(6))
    assert kernels.get(differences.forward_cuda(VECTOR, y, printt=False)).shape == (2, 3)
    assert y.ravel().tolist() == IMAGE
    assert differences.adjoint_cuda(np.ones(6), v, printt=True) is v
    assert kernels.get(v).tolist() == [-1, 0, 0, 0, 0, 1]


def test_gpu_data_never_goes_through_the_host(kernels, differences):
    on_gpu = kernels.put(VECTOR)
    with pytest.raises(TypeError, match=r"x is on (cuda:0|emulator) and y is on cpu"):
        differences.forward(on_gpu, np.zeros(6))
    with pytest.raises(TypeError, match=r"weight is on (cuda:0|emulator) and .* is on cpu"):
        px.CompGraph(on_gpu * px.Variable(6)).forward(VECTOR)


def test_a_nan_spreads_only_through_its_taps(backend):
    x = np.zeros((9, 9))
    x[4, 4] = np.nan
    graph = px.CompGraph(px.conv_nofft(np.ones((3, 3)), px.Variable((9, 9))))
    for apply in (graph.forward, graph.adjoint):
        assert np.isnan(backend.get(apply(backend.put(x)))).sum() == 9


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda K: K.forward(np.ones(5)), ValueError, "x has 5 elements.* needs 6"),
        (lambda K: K.adjoint_cuda(np.ones((2, 2))), ValueError, r"u has 4 .*\(2, 2\).* needs 6"),
        (lambda K: K.adjoint(VECTOR, np.ones(7)), ValueError, "v has 7 elements.* needs 6"),
        (lambda K: K.forward(VECTOR, np.ones(6, int)), TypeError, "y has type int64"),
        (lambda K: K.forward(VECTOR, [0] * 6), TypeError, "only an array can be filled"),
        (lambda K: K.forward(VECTOR * 1j), TypeError, "real numbers"),
        (lambda K: px.CompGraph(px.grad([1, 2])), ValueError, "no variable"),
        (lambda K: px.CompGraph(VECTOR), TypeError, "not ndarray"),
        (lambda K: px.dot_test(px.Variable(2), device="gpu"), ValueError, "'cpu', 'cuda'"),
    ],
)
def test_bad_input(differences, call, error, message):
    with pytest.raises(error, match=message):
        call(differences)


def least_squares_problem():
    x = px.Variable((6, 7))
    graph = px.CompGraph(px.vstack([px.conv_nofft(np.ones((3, 2)), x), px.grad(x) + 1]))
    b = np.random.default_rng(0).standard_normal(graph.output_size)
    return graph, b, np.linalg.lstsq(matrix_of(graph), b)[0]


def test_scipys_solvers():
    graph, b, expected = least_squares_problem()
    operator = graph.as_linear_operator()
    assert_close(linalg.lsqr(operator, b, atol=1e-12, btol=1e-12)[0], expected, 1e-8)
    assert_close(linalg.cg(operator.T @ operator, operator.T @ b, rtol=1e-12)[0], expected, 1e-8)
    assert_close(operator @ np.eye(42), matrix_of(graph), 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 1e-6)])
def test_cupys_solvers(cupy, dtype, tolerance):
    from cupyx.scipy.sparse.linalg import cg, lsmr

    graph, b, expected = least_squares_problem()
    operator, b = graph.as_linear_operator("cuda", dtype=dtype), cupy.asarray(b, dtype)
    solved = cg(operator.H @ operator, operator.H @ b, rtol=tolerance)[0]
    assert solved.dtype == dtype
    assert_close(solved.get(), expected, 100 * tolerance)
    solved = lsmr(operator, b, atol=tolerance, btol=tolerance, maxiter=200)[0]
    assert_close(solved.get(), expected, 1000 * tolerance)


@pytest.mark.gpu
def test_a_side_stream_and_a_captured_graph(cupy):
    x = px.Variable((300, 400))
    blurred = x
    for _ in range(4):
        blurred = px.conv(np.ones((5, 5)) / 25, blurred)
    graph = px.CompGraph(px.vstack([px.resize(blurred, (50, 60)), px.grad(x)]))
    vector = np.random.default_rng(0).random(x.size, "float32")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.zeros(x.size, "float32")
        graph.forward(source)
        stream.begin_capture()
        result = graph.forward(source)
        captured = stream.end_capture()
        source.set(vector)
        litter = [cupy.full(x.size, 7, "float32") for _ in range(8)]
        captured.launch()
        assert_close(result.get(), graph.forward(vector), 1e-5)
        assert all((each == 7).all() for each in litter)


@pytest.mark.gpu
def test_over_two_to_the_31_elements(cupy, much_memory):
    much_memory(20)
    rows, columns = 2**15 + 1, 2**16
    graph = px.CompGraph(px.conv_nofft([1, 0, 0], px.Variable((rows, columns))))
    x = cupy.arange(rows, dtype="float32")[:, None] + cupy.zeros(columns, "float32")
    for apply, last in ((graph.forward, [rows - 1] * 2), (graph.adjoint, [rows - 3, 2 * rows - 3])):
        assert apply(x).reshape(rows, columns)[-2:, -1].tolist() == last
