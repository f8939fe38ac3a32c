"""Batches of problems, streams, captured graphs and memory."""

import gc

import numpy as np
import pytest

from cupyops import proximal as px
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model
from cupyops.proximal.solvers.options import SOLVERS
from cupyops.runtime import arrays as interchange
from cupyops.runtime import gpu
from tests.proximal.graphs import assert_close

RANDOM = np.random.default_rng(0)
BUSY = "long long start = clock64(); while (clock64() - start < 300000000) {} y = 0"


@pytest.mark.sweep(2)
@pytest.mark.parametrize("solver", ["pc", "admm", "hqs"])
@pytest.mark.parametrize("kernel", [None, np.tri(16) / 136], ids=["denoising", "deblurring"])
def test_a_batch_chooses_and_adapts_its_steps_with_no_wait(backend, monkeypatch, solver, kernel):
    """Each problem has data in other units, and a weight of its own."""
    random = np.random.default_rng(1)
    images, weights = random.random((3, 9, 11)) * [[[1]], [[50]], [[0.1]]], np.array([0.1, 2, 0.03])
    x, b, weight = px.Variable((9, 11)), px.Constant(images[0]), px.Constant(weights[0])
    terms = px.sum_squares((x if kernel is None else px.conv(kernel, x)) - b) + weight * px.tv(x)
    steps, count = ({"max_inner_iters": 3}, 0) if solver == "hqs" else ({}, 9)

    def solve(machine, before_solving=lambda: None):
        method = SOLVERS[solver](Model(terms), machine)
        for _ in range(2):  # The first round makes and uploads what is needed.
            method.prepare(steps)
            method.start({})
            for _ in range(3):
                method.advance(count)
                method.adapt(checked := method.check())
            before_solving()
        return checked.result

    expected = []
    for b.value, weight.value in zip(images, weights, strict=True):
        expected.append(solve(Machine(None, "float64")))
    b._node.replace(backend.put(images))
    weight._node.replace(backend.put(weights))
    device = interchange.device_of(b._node.array)

    def forbid_waits():
        for name in ("to_host", "wait") if device else ():
            monkeypatch.setattr(type(device), name, None)

    for actual, right in zip(
        backend.get(solve(Machine(device, "float64", 3), forbid_waits)), expected, strict=True
    ):
        assert_close(actual, right, 1e-8)


def test_a_solve_that_cannot_fit_says_what_it_needs(kernels, monkeypatch):
    x = px.Variable((300, 400))
    problem = px.Problem(px.sum_squares(x - kernels.put(np.ones(x.shape, "float32"))) + px.tv(x))
    assert "It needs 5.0 MiB on the GPU." in problem.explain()  # 11 images, and some sums
    kind = type(gpu.current_gpu())
    empty = kind.empty

    def small_only(device, spec):
        if spec.size > 2 * x.size:
            raise MemoryError("Out of memory.")
        return empty(device, spec)

    with monkeypatch.context() as patch:
        patch.setattr(kind, "empty", small_only)
        with pytest.raises(MemoryError, match=r"needs 5.0 MiB on .* did not start. Out of memory"):
            problem.solve()
    assert x.value is problem.result is None
    assert problem.solve(max_iters=0, eps_rel=0) == x.size


@pytest.mark.gpu
def test_a_volume_that_outgrows_the_card(cupy):
    x = px.Variable((2048,) * 3)
    problem = px.Problem(px.sum_squares(x - cupy.ones(())) + px.tv(x))
    assert "It needs 416." in problem.explain()
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=r"needs 416.\d GiB"):
        problem.solve()


@pytest.mark.gpu
@pytest.mark.parametrize("solver", ["pc", "admm"])
def test_a_solve_takes_what_it_says_and_frees_it_at_once(cupy, solver):
    x, pool = px.Variable((600, 500)), cupy.cuda.MemoryPool()
    gc.disable()
    try:
        with cupy.cuda.using_allocator(pool.malloc):
            fit = px.sum_squares(px.conv(np.tri(17), x) - cupy.ones(x.shape, "float32"))
            problem = px.Problem(fit + px.tv(x))
            problem.solve(solver, max_iters=60, eps_rel=0)
            said = float(problem.explain().split("It needs ")[1].split(" MiB")[0])
            assert pool.used_bytes() / 2**20 == pytest.approx(said, rel=0.03)
            del problem, fit
            cupy.fft.config.get_plan_cache().clear()  # which CuPy keeps from the kernel's spectrum
            assert pool.used_bytes() == pytest.approx(x.value.nbytes, abs=512)
    finally:
        gc.enable()


@pytest.mark.gpu
def test_one_graph_on_four_streams_at_once(cupy):
    graph = px.CompGraph(px.conv(RANDOM.random((31, 31)), px.Variable((509, 509))))
    vectors = [cupy.asarray(RANDOM.random(509**2, "float32")) for _ in range(4)]
    expected = [graph.forward(vector).get() for vector in vectors]
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in vectors], []
    for _ in range(20):
        for stream, vector in zip(streams, vectors, strict=True):
            with stream:
                results.append(graph.forward(vector))
    cupy.cuda.Device().synchronize()
    for result, right in zip(results, expected * 20, strict=True):
        np.testing.assert_array_equal(result.get(), right)


@pytest.mark.gpu
@pytest.mark.parametrize("is_deleted", [True, False], ids=["deleted", "replaced"])
def test_weights_outlive_a_side_stream_that_needs_them(cupy, is_deleted):
    weights, vector = px.Constant(cupy.full(10**5, 2, "float32")), cupy.ones(10**5, "float32")
    graph, busy = (
        px.CompGraph(weights * px.Variable(10**5)),
        cupy.ElementwiseKernel("", "int32 y", BUSY),
    )
    graph.forward(vector)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        busy(size=1)
        result = graph.forward(vector)
    if is_deleted:
        del graph, weights
    else:
        weights.value = cupy.full(10**5, 3, "float32")
        assert (graph.forward(vector) == 3).all()
    litter = [cupy.full(10**5, 7, "float32") for _ in range(8)]
    stream.synchronize()
    assert (result == 2).all()
    assert (litter[-1] == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_a_captured_call_with_an_output_leaves_other_arrays_alone(cupy, step):
    x = px.Variable((300, 400))
    graph = px.CompGraph(px.resize(px.conv(np.tri(17), x), (50, 60)))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        vector, out = (
            cupy.asarray(RANDOM.random(x.size, "float32")),
            cupy.zeros(3000 * step, "float32"),
        )
        expected = graph.forward(vector, out[::step]).get()
        stream.begin_capture()
        graph.forward(vector, out[::step])
        captured = stream.end_capture()
        out.fill(0)
        litter = [cupy.full(n, 7, "float32") for n in (3000, x.size) for _ in range(8)]
        captured.launch()
        np.testing.assert_array_equal(out[::step].get(), expected)
        assert all((each == 7).all() for each in litter)
