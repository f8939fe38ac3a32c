"""The kernels and steps that no plain call of an operator reaches keep the operators' rules."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import cupyops as co
from cupyops import proximal as px
from tests import backends
from tests.conformance.test_properties import TOLERANCE
from tests.conformance.test_rules import bits
from tests.images import noise, relative_error

SHAPE = (256, 72, 6)
SHEAR = [[1, -0.0004, 0.25], [0, 1, 0.5], [0, 0, 1]]


def both_ways(operator, shape):
    graph = px.CompGraph(operator(px.Variable(shape)))
    return lambda x: (apply(x) for apply in (graph.forward, graph.adjoint))


def fourier(shape):
    graph = px.CompGraph(px.fft(px.Variable((*shape[:2], 3), complex=True), 1, centered=True))
    return lambda x: (f(x.view("complex64")).view(x.dtype) for f in (graph.forward, graph.adjoint))


def proximal_step(function, shape):
    fn = function(px.Variable(shape))
    return lambda x: [fn.prox(4.0, x.ravel())]


def crops_of_strips(x):
    """The list's table is too long for a kernel's arguments, so an `Upload` copies it."""
    strips = [x[top : top + 4] for top in range(0, len(x), 4)]
    options = {"size": (3, 9), "boxes": [(1, 2, 3, x.shape[1] - 2)] * len(strips), "mean": 0.5}
    result, pullback = co.vjp(co.crop_resize, strips, layout="HWC", **options)
    return result, pullback(result)[0][-1]


# Each takes the shape of an image, and returns a function from the image to some results. If the
# image is an even number of copies of some rows, their last elements do not depend on that number.
STEPS = {
    "warp": partial(both_ways, lambda x: px.warp(x, SHEAR)),
    "wavelet": partial(both_ways, lambda x: px.wavelet(x, "db2", 1, (0, 1))),
    "fft": fourier,
    "simplex by threads": partial(proximal_step, lambda x: px.simplex(x, 2)),
    "simplex by blocks": partial(proximal_step, lambda x: px.simplex(x, 1)),
    "singular values": partial(proximal_step, lambda x: px.nuclear_norm(x.reshape(-1, 2, 3))),
    "nlm": partial(proximal_step, lambda x: px.patch_NLM(x, searchWindowSizeNLM=3)),
    "upload": lambda shape: crops_of_strips,
}

every_step = pytest.mark.parametrize("name", STEPS)


@pytest.mark.gpu
@every_step
def test_over_two_to_the_31_elements(cupy, much_memory, name):
    much_memory(40)
    part, ends = cupy.asarray(noise((64, 1024, 6))), []
    for copies in (2, 5500):
        x = cupy.tile(part, (copies, 1, 1))
        results = STEPS[name](x.shape)(x)
        ends.append([*map(last_elements, results)])  # which holds one result at a time
    assert x.size > 2**31
    for expected, actual in zip(*ends, strict=True):
        assert relative_error(actual, expected) < 1e-5


def last_elements(array):
    return array.ravel()[-4096:].get()


@pytest.mark.gpu
def test_a_solve_and_its_pullback_on_a_state_of_over_two_to_the_31_elements(cupy, much_memory):
    much_memory(50)
    part = cupy.asarray(noise((64, 4096)))

    def ends(copies):
        b = px.Constant(cupy.tile(part, (copies, 1)))
        x = px.Variable(b.shape)
        problem = px.Problem(px.sum_squares(x - b) + 0.1 * px.tv(x))
        problem.solve(max_iters=4, eps_rel=0, tau=0.25, sigma=0.25)
        return [*map(last_elements, (x.value, *problem.pullback(x.value, [b])))]

    assert 3 * 2750 * part.size > 2**31
    for expected, actual in zip(ends(2), ends(2750), strict=True):
        assert relative_error(actual, expected) < 1e-4


@pytest.mark.gpu
@every_step
def test_eight_threads_share_it_on_their_own_streams(cupy, name):
    step, images = STEPS[name](SHAPE), [cupy.asarray(noise(SHAPE, seed=i)) for i in range(8)]
    expected = [{bits(step(x))} for x in images]

    def on_own_stream(x):
        with cupy.cuda.Stream(non_blocking=True):
            return {bits(step(x)) for _ in range(10)}

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(on_own_stream, images)) == expected


@pytest.mark.gpu
@every_step
def test_a_side_stream_behind_a_long_kernel(cupy, name):
    with cupy.cuda.Stream(non_blocking=True) as side:
        step, source = STEPS[name](SHAPE), cupy.asarray(noise(SHAPE))
        late = cupy.empty_like(source)

        def copy_and_step():
            late[...] = source
            return [*step(late)]

        expected = bits(copy_and_step())
        late[...] = cupy.asarray(noise(SHAPE, seed=1))
        assert bits(step(late)) != expected
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(1_000_000_000)
        actual = copy_and_step()
        assert not side.done
        assert bits(actual) == expected


@pytest.mark.gpu
@every_step
def test_a_captured_graph_replays_on_new_data(cupy, name):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        step, x = STEPS[name](SHAPE), cupy.asarray(noise(SHAPE))
        before = bits(step(x))
        stream.begin_capture()
        try:
            results = [*step(x)]
        finally:
            graph = stream.end_capture()
        x[...] = cupy.asarray(noise(SHAPE, seed=1))
        expected = bits(step(x))
        graph.launch()
        assert bits(results) == expected != before


def random_functions(name, seed):
    """Yield functions of ever new sizes. The seed fixes what selects their kernels."""
    random = np.random.default_rng(seed)
    short, other, axis = random.integers(1, 4), random.integers(1, 7), int(random.integers(3))
    patch, search = (2 * random.integers(4, size=2) + 1).tolist()
    while True:
        rows, columns = random.integers(9, 70, 2).tolist()
        if name == "simplex":
            yield px.simplex(px.Variable((rows, columns, other)), axis)
        elif name == "nuclear_norm":
            yield px.nuclear_norm(px.Variable((rows, short, columns, other)), (1, 3))
        else:
            yield px.patch_NLM(px.Variable((rows, columns, other)), 0.6, 9, patch, search)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["simplex", "nuclear_norm", "patch_NLM"])
@backends.with_kernels
def test_proximal_steps_of_random_sizes(backend, name, seed):
    """The random graphs of tests/proximal/test_generator.py do this for the linear steps."""
    dtype, functions = "float32" if seed % 3 else "float64", random_functions(name, seed)
    for i in range(20 if backend.name == "cuda" else 2):
        fn = next(functions)
        v = 3 * noise(fn.lin_op.shape, dtype, i) - 1
        actual = backend.get(fn.prox(2.0, backend.put(v)))
        assert relative_error(actual, fn.prox(2.0, v.astype("float64"))) < TOLERANCE[dtype]
