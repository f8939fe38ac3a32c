"""The generated kernels: random graphs against the CPU, what is fused, and the size of the code."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupyops import proximal as px
from cupyops.compiler.emit.indices import Derived, Index, Var, flatten, unflatten
from tests import backends
from tests.proximal.graphs import (
    ComplexGraph,
    RandomGraph,
    as_reals,
    assert_matches_cpu,
    from_reals,
    graph_p,
    graph_t,
    launches_of,
    matrix_of,
    vector_of,
)

SMALL = {"sides": (1, 2, 3, 4, 5, 7), "most_elements": 60}
MEDIUM = {"sides": (1, 5, 12, 16, 23, 28, 32), "most_elements": 1500}
LARGE = {"sides": (1, 3, 37, 300, 401, 640, 768), "most_elements": 500_000}


def kernel_count(code):
    return len(re.findall(r"^// \w+, step", code, re.MULTILINE))


def check_random_graph(backend, seed, sizes, kind=RandomGraph):
    expression = kind(seed, **sizes, put=backend.put).expression
    on_cpu = px.CompGraph(kind(seed, **sizes).expression)
    graph = px.CompGraph(expression)
    assert_matches_cpu(backend, graph, "float32" if seed % 3 else "float64", on_cpu)
    assert graph.norm_bound == pytest.approx(on_cpu.norm_bound, rel=1e-9)
    if seed % 3 == 0:
        assert px.dot_test(expression, device="cuda") < 1e-11


@pytest.mark.sweep(40)
@pytest.mark.parametrize("seed", range(200))
@pytest.mark.parametrize("kind", [RandomGraph, ComplexGraph])
def test_the_definition_of_a_random_graph(kind, seed):
    expression = kind(seed, **SMALL).expression
    graph, variables = px.CompGraph(expression), expression.variables()
    matrix, random = matrix_of(graph), np.random.default_rng(seed)
    u = random.standard_normal(len(matrix))
    back = graph.adjoint(from_reals(expression, u))
    assert np.allclose(back, vector_of(variables, matrix.T @ u), 0, 1e-12)
    assert np.linalg.norm(matrix, 2) <= graph.norm_bound + 1e-14
    # The value is the linear part, and what is left at 0.
    values = []
    for scale in (0, 1):
        for variable in variables:
            reals = scale * random.standard_normal(variable._node.size)
            variable.value = from_reals(variable, reals)
        values.append(as_reals(expression, expression.value))
    x = np.concatenate([as_reals(variable, variable.value) for variable in variables])
    assert np.allclose(values[1] - values[0], matrix @ x, 0, 1e-12)


@pytest.mark.sweep(10)
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kind", [RandomGraph, ComplexGraph])
@pytest.mark.usefixtures("eager_patches")
def test_a_random_graph_on_the_emulator(emulator, monkeypatch, kind, seed):
    backend = backends.on_emulator(emulator, monkeypatch)
    check_random_graph(backend, seed, [MEDIUM, SMALL][seed < 12], kind)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40, 420))
def test_a_random_graph_on_the_gpu(request, seed):
    if seed % 10 > 2:
        request.getfixturevalue("eager_patches")
    sizes = [LARGE, SMALL, SMALL, SMALL, MEDIUM][min(seed % 10, 4)]
    check_random_graph(backends.on_gpu(), seed, sizes, RandomGraph if seed < 340 else ComplexGraph)


@pytest.mark.parametrize("mode", ["symmetric", "reflect"])
def test_a_mirror_of_an_index_that_is_divided(kernels, mode):
    x = px.Variable((12, 12))
    padded = px.pad(px.hstack([x, -x]), ((1, 4), (20, 0)), mode)
    assert_matches_cpu(kernels, px.CompGraph(padded), "float64")


def test_proximals_graphs_are_one_kernel_each_way():
    random = np.random.default_rng(0)
    for expression in (graph_p(2000, random), graph_t(320, 240, random)):
        assert kernel_count(px.CompGraph(expression).cuda_code) == 2


def test_what_is_costly_and_read_often_is_stored():
    kernel, x = np.ones((7, 7)), px.Variable((100, 100))
    assert kernel_count(px.CompGraph(px.conv(kernel, px.conv(kernel, x))).cuda_code) == 4
    assert kernel_count(px.CompGraph(px.grad(px.grad(2 * x), 2)).cuda_code) == 2


def test_only_a_large_periodic_convolution_goes_through_fourier_transforms():
    x = px.Variable((100, 100))
    assert "Fourier" not in px.CompGraph(px.conv(np.tri(15), x)).cuda_code
    assert "Fourier" in px.CompGraph(px.conv(np.tri(17), x)).cuda_code


def test_new_data_needs_no_new_kernel():
    codes = {
        px.CompGraph(3**i * graph_t(20, 30, np.random.default_rng(i))).cuda_code for i in (1, 2)
    }
    assert len(codes) == 1


def stencils(y, level):
    return px.conv_nofft(np.random.default_rng(level).random((3, 1 + level % 4)) / 3, y)


GROWING = {
    "stencils": stencils,
    "doubling": lambda y, level: y + y,
    "symmetrising": lambda y, level: y + px.transpose(y, (1, 0)),
    "residuals": lambda y, level: y - stencils(y, level),
    "shuffling": lambda y, level: px.reshape(
        px.transpose(px.reshape(y, (-1, 125)), (1, 0)), y.shape
    ),
    "stacking": lambda y, level: px.reshape(px.subsample(px.vstack([y, 2 * y]), 2), y.shape),
}


def grown(step, levels, side):
    y = px.Variable((side, side))
    for level in range(levels):
        y = step(y, level)
    return px.CompGraph(y)


@pytest.mark.parametrize("step", GROWING.values(), ids=GROWING)
def test_code_grows_no_faster_than_the_graph(step):
    def size(levels):
        graph = grown(step, levels, 1000)
        return sum(len(each.kernel.text) for each in launches_of([graph._forward, graph._adjoint]))

    assert size(100) < 2.3 * size(50) < 2.3 * 50 * 15_000


@pytest.mark.parametrize(("name", "levels"), [("stencils", 50), ("doubling", 30), ("stacking", 9)])
def test_a_long_chain(kernels, name, levels):
    assert_matches_cpu(kernels, grown(GROWING[name], levels, 9), "float64")


def test_hundreds_of_terms(kernels):
    x, random = px.Variable(5), np.random.default_rng(0)
    total = px.sum([random.random(5) * x for _ in range(300)])
    assert_matches_cpu(kernels, px.CompGraph(px.vstack([total, *[x] * 20])), "float64")


def evaluate(index, values):
    def atom(a):
        if not isinstance(a, Derived):
            return values[a]
        i, n = (evaluate(each, values) for each in a.arguments)
        assert i >= 0  # where C and Python agree
        return i // n if a.operation == "/" else i % n

    return index.constant + sum(k * atom(a) for a, k in index.terms)


@given(st.data())
def test_simplified_indices_keep_their_values_and_ranges(data):
    numbers = st.integers(-12, 12)
    lows = data.draw(st.lists(numbers, min_size=1, max_size=3))
    variables = [Var("i", low, low + data.draw(st.integers(0, 9))) for low in lows]
    values = {var: data.draw(st.integers(var.low, var.high)) for var in variables}
    index = sum(
        (Index.of(var) * data.draw(numbers) for var in variables), Index.of(data.draw(numbers))
    )
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    parts = unflatten(index, shape)
    rest = evaluate(index, values)
    assert evaluate(flatten(parts, shape), values) == rest
    for part, n in zip(parts[:0:-1], shape[:0:-1], strict=True):
        rest, last = divmod(rest, n)
        assert part.low <= evaluate(part, values) == last <= part.high
    assert parts[0].low <= evaluate(parts[0], values) == rest <= parts[0].high
