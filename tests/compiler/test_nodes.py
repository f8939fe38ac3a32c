"""The nodes' derivatives and transforms, against outside definitions."""

import numpy as np
import pytest
from scipy import fft

from cupyops import proximal as px
from cupyops.compiler.graph import fourier
from cupyops.compiler.graph.known import dense
from cupyops.compiler.graph.linear import vjp
from cupyops.compiler.graph.node import Leaf, apply
from cupyops.compiler.graph.operations import OPERATIONS
from cupyops.compiler.graph.sums import sums
from cupyops.compiler.program import Program
from cupyops.runtime import arrays as interchange
from tests.proximal.graphs import assert_close

RANDOM = np.random.default_rng(0)


def computed(backend, roots, leaves, *arrays, batch=0):
    device = interchange.device_of(backend.put(np.zeros(1)))
    arrays = [dense(np.array(each), device, "float64") for each in arrays]
    results = Program("test", roots, leaves)(device, "float64", arrays, batch=batch)
    return list(map(backend.get, results))


def assert_has_its_gradient(root, leaves, arrays):
    u, program = Leaf((), root.shape), Program("test", [root], leaves)
    upstream = RANDOM.standard_normal(root.size)
    pullback = Program("test", vjp(root, u, leaves), [*leaves, u])
    for i, gradient in enumerate(pullback(None, "float64", [*arrays, upstream])):
        move = 1e-6 * RANDOM.standard_normal(arrays[i].shape)
        ends = [[*arrays[:i], arrays[i] + sign * move, *arrays[i + 1 :]] for sign in (1, -1)]
        high, low = (program(None, "float64", each)[0] for each in ends)
        assert gradient @ move.ravel() == pytest.approx(
            (high - low) @ upstream / 2, rel=1e-6, abs=1e-14
        )


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_and_its_derivative(backend, name):
    count = OPERATIONS[name].derivative.__code__.co_argcount - 2
    arrays = [RANDOM.uniform(0.5, 2, shape) for shape in [(4, 5), (5,), (4, 1)][:count]]
    leaves = [Leaf((), array.shape) for array in arrays]
    root = apply(name, *leaves)
    (actual,) = computed(backend, [root], leaves, *arrays)
    assert_close(actual, np.ravel(OPERATIONS[name].numpy(*arrays)).astype(float), 1e-14)
    assert_has_its_gradient(root, leaves, arrays)


@pytest.mark.parametrize("name", ["larger", "smaller"])
def test_a_nan_passes_through_a_comparison(backend, name):
    a, b = Leaf((), (2,)), Leaf((), (2,))
    (actual,) = computed(backend, [apply(name, a, b)], [a, b], [np.nan, 1], [1, np.nan])
    assert np.isnan(actual).all()


@pytest.mark.parametrize(
    "function",
    [
        px.norm1,
        lambda x: px.huber(x, 0.3),
        lambda x: px.group_norm1(x, 1),
        lambda x: px.poisson_norm(x, 2),
    ],
)
def test_the_gradient_of_a_proximal_step(function):
    v, step = Leaf((), (6, 3)), Leaf((), ())
    root = (2 * function(px.Variable(v.shape)))._definition().prox(step, v)
    assert_has_its_gradient(root, [v, step], [RANDOM.standard_normal(v.shape), np.array(0.2)])


@pytest.mark.parametrize(("shape", "axis"), [((1, 3), 0), ((2,), 0), ((5, 18), 1), ((19, 4, 2), 0)])
def test_the_cosine_transform(backend, shape, axis):
    x, array = Leaf((), shape), RANDOM.standard_normal(shape)
    y = fourier.dct(x, axis)
    transformed, back = computed(backend, [y, fourier.idct(y, axis)], [x], array)
    assert_close(transformed, fft.dct(array, axis=axis).ravel() / 2, 1e-13)
    assert_close(back, array.ravel(), 1e-13)


@pytest.mark.parametrize(
    ("shape", "dims"), [((7,), 1), ((6, 5, 3), 2), ((1, 4, 1), 3), ((3, 2, 4, 3, 5), 5)]
)
def test_the_fourier_transform_of_a_batch(backend, shape, dims):
    x, array = Leaf((), shape), RANDOM.standard_normal((3, *shape))
    y = fourier.rfft(x, dims)
    transformed, back = computed(backend, [y, fourier.irfft(y, shape[:dims])], [x], array, batch=3)
    expected = np.ascontiguousarray(fft.rfftn(array, axes=range(1, dims + 1)))
    assert_close(transformed, expected.view(float).reshape(3, -1), 1e-13)
    assert_close(back, np.prod(shape[:dims]) * array.reshape(3, -1), 1e-13)


@pytest.mark.parametrize("shape", [(5, 3), (41, 53)])
def test_more_sums_than_one_kernel_takes(backend, shape):
    x, array = Leaf((), shape), RANDOM.standard_normal((2, *shape))
    (actual,) = computed(backend, [sums([x + i / 3 for i in range(40)])], [x], array, batch=2)
    assert_close(actual, array.sum((1, 2))[:, None] + x.size * np.arange(40) / 3, 1e-13)
