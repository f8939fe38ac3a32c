"""What only a GPU shows: large arrays, repeatability, waiting and graphs."""

import numpy as np
import pytest
import torch

import cupyops as co
from tests import backends
from tests.images import noise, noise_pair, relative_error
from tests.ops.bilateral.oracle import assert_matches_definition

pytestmark = pytest.mark.gpu


def train(x, guide, spatial, range_, **options):
    inputs = (x, guide, spatial, range_)
    result, pullback = co.vjp(co.joint_bilateral, *inputs, wrt=(0, 1, 2, 3), **options)
    return [result, *pullback(x)]


@pytest.mark.parametrize(
    ("shape", "layout", "radius"),
    [
        ((70000, 4, 5), "NHW", 2),
        ((2, 1, 224, 224), "NCHW", None),
        ((70, 75, 81), "DHW", None),
        ((30, 33, 40), "DHW", 12),
        ((70, 140), "HW", 64),
        ((3, 34, 40), "DHW", 32),
    ],
)
def test_larger_cases(shape, layout, radius):
    backend = backends.on_gpu()
    images = [*map(backend.put, noise_pair(shape))]
    spatial = (radius or 3) / 2.5
    assert_matches_definition(backend, images, spatial, 0.3, radius=radius, layout=layout)


def test_over_two_to_the_31_elements(cupy, much_memory):
    much_memory(36)
    plane = noise((1024, 1025), "float16")
    x = cupy.zeros((2050, *plane.shape), "float16")
    x[-1] = cupy.asarray(plane)
    result, pullback = co.vjp(co.bilateral, x, 1, 0.3, layout="NHW")
    expected, expected_pullback = co.vjp(co.bilateral, plane.astype(np.float64), 1, 0.3)
    assert relative_error(result[-1].get(), expected) < 1e-3
    assert relative_error(pullback(x)[0][-1].get(), expected_pullback(plane)[0]) < 1e-3


def test_the_same_bits_every_time(cupy):
    inputs = [*map(cupy.asarray, noise_pair((1, 1, 64, 96, 128))), cupy.ones(3), cupy.ones(())]
    first = train(*inputs)
    for _ in range(20):
        assert all(map(cupy.array_equal, train(*inputs), first))


def test_a_call_does_not_wait_unless_the_window_needs_it(cupy):
    x, sigma = cupy.asarray(noise((60, 70))), cupy.ones((), "float32")

    def calls():
        co.bilateral(x, np.float32([1, 1]), sigma)
        train(x, x, (sigma, 1), sigma, radius=2)

    with cupy.cuda.Stream() as stream:
        calls()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(500_000_000)
        calls()
        assert not stream.done
    stream.synchronize()


def test_a_graph_follows_sigmas_on_the_device(cupy):
    x, guide = map(cupy.asarray, noise_pair((60, 70)))
    spatial, range_ = cupy.ones(2, "float32"), cupy.ones((), "float32")
    with cupy.cuda.Stream() as stream:
        train(x, guide, spatial, range_, radius=3)
        stream.begin_capture()
        with pytest.raises(ValueError, match="Pass radius"):
            co.bilateral(x, spatial, range_)
        actual = train(x, guide, spatial, range_, radius=3)
        graph = stream.end_capture()
        spatial *= 1.5
        range_ *= 0.3
        graph.launch()
        assert all(map(cupy.array_equal, actual, train(x, guide, spatial, range_, radius=3)))


def test_the_gradient_of_a_sigma_on_the_host_follows_a_busy_stream(cupy):
    x, guide = map(cupy.asarray, noise_pair((1, 1, 20, 30, 40)))
    expected = train(x, guide, (1, 1, 1), 0.3)
    late = cupy.zeros_like(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(100_000_000)
        late += x
        actual = train(late, guide, (1, 1, 1), 0.3)
        assert [each.tolist() for each in actual[::-1]] == [e.tolist() for e in expected[::-1]]


def test_a_graph_refuses_the_gradient_of_a_sigma_on_the_host(cupy):
    x = cupy.asarray(noise((60, 70)))
    with cupy.cuda.Stream() as stream:
        train(x, x, 1.0, 0.3)
        stream.begin_capture()
        with pytest.raises(ValueError, match="Keep that number in an array on the GPU"):
            train(x, x, 1.0, 0.3)
        stream.end_capture()
