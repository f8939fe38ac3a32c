"""Resize at ever new sizes, under streams and graphs, and at sizes past 32 bits."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import cupyops as co
import cupyops.torch
from cupyops.runtime.gpu import gpu
from tests.images import noise
from tests.ops.resize.test_pillow import MODES

pytestmark = pytest.mark.gpu


def assert_right(result, image, **options):
    expected = co.resize(image, result.shape[-2:], **options)
    np.testing.assert_allclose(result.get(), expected, atol=2e-6)


@pytest.mark.parametrize("part", range(4))
def test_the_cpus_bytes_on_2000_random_pairs_of_sizes(cupy, part):
    rng, image = np.random.default_rng(part), noise((1400, 1400, 3), "uint8")
    x = cupy.asarray(image)
    for case in range(500):
        height, width, *size = rng.integers(1, 1400 if case % 5 == 0 else 400, 4).tolist()
        options = {"mode": MODES[case % len(MODES)], "layout": "HWC"}
        actual = co.resize(x[:height, :width], size, **options).get()
        expected = co.resize(image[:height, :width], size, **options)
        assert np.array_equal(actual, expected), (height, width, size, options)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_100000_sizes_grow_no_memory(cupy, dtype):
    x, pool, held = cupy.asarray(noise((3, 400, 400), dtype)), cupy.cuda.MemoryPool(), []
    sizes = np.random.default_rng(0).permutation(np.indices((320, 320)).reshape(2, -1).T + 40)
    with cupy.cuda.using_allocator(pool.malloc):
        co.resize(x, 399)  # larger than any later call
        for i, (height, width) in enumerate(sizes[:100_000].tolist()):
            co.resize(x[:, :height, :width], (400 - width, 399 - height))
            if i in (29_999, 99_999):
                gc.collect()
                held.append((sys.getallocatedblocks(), pool.total_bytes(), len(gpu(0)._functions)))
    (objects, *on_the_gpu), (objects_later, *on_the_gpu_later) = held
    assert objects_later - objects < 7000  # a tenth of an object for each call
    assert on_the_gpu_later == on_the_gpu
    assert pool.used_bytes() == 0


@pytest.mark.parametrize(
    ("dtype", "options"), [("float32", {}), ("uint8", {}), ("float32", {"mode": "nearest"})]
)
@pytest.mark.parametrize("shape", [(3, 90, 110), (4, 2000, 2100)], ids=["small", "large"])
def test_a_graph_captures_a_size_that_has_not_been_seen(cupy, shape, dtype, options):
    image = noise(shape, dtype)
    x = cupy.zeros_like(cupy.asarray(image))
    co.resize(x[:, :50], (11, 13), **options)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result = co.resize(x, (shape[1] // 2 + 1, 41), **options)
        graph = stream.end_capture()
        for i in range(300):
            co.resize(x[:, : 10 + i % 71], (1 + i % 103, 1 + i % 101), **options)
        x.set(image)
        graph.launch()
        assert_right(result, image, **options)


def test_torch_captures_a_size_that_has_not_been_seen():
    x = torch.zeros(2, 3, 900, 1100, device="cuda", requires_grad=True)

    def step(size):
        result = cupyops.torch.resize(x, size, mode="hamming")
        return result.detach(), *torch.autograd.grad(result, x, result)

    step((20, 30))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = step((701, 1303))
    x.detach().uniform_()
    graph.replay()
    assert all(map(torch.equal, outputs, step((701, 1303))))


def test_new_sizes_do_not_wait(cupy):
    image = noise((200, 210), "uint8")
    x = cupy.asarray(image)
    co.resize(x, (5, 5))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as slow:
        with torch.cuda.stream(torch.cuda.ExternalStream(slow.ptr)):
            torch.cuda._sleep(2_000_000_000)
        results = [co.resize(x, (20 + i, 90 - i)) for i in range(30)]
    assert not slow.done
    cupy.cuda.Device().synchronize()
    for result in results:
        assert_right(result, image)


def test_eight_threads_meet_new_sizes_at_once(cupy):
    image = noise((120, 130))
    x = cupy.asarray(image)
    cupy.cuda.Device().synchronize()

    def work(thread):
        with cupy.cuda.Stream(non_blocking=True):
            for result in [co.resize(x, (10 + i, 10 + (i + thread) % 40)) for i in range(40)]:
                assert_right(result, image)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_the_backward_pass_gives_the_same_bits(cupy):
    result, pullback = co.vjp(co.resize, cupy.zeros((4, 3, 500, 600), "f4"), 224, mode="bicubic")
    upstream = cupy.asarray(noise(result.shape))
    assert len({pullback(upstream)[0].get().tobytes() for _ in range(5)}) == 1


def test_more_than_65535_planes(cupy):
    image = noise((70_000, 1, 6, 7))
    assert_right(co.resize(cupy.asarray(image), (9, 4)), image)


def test_a_channels_last_batch_past_two_to_the_31_elements(cupy, much_memory):
    much_memory(10)
    x = cupy.asarray(noise((44, 64, 64, 3), "float16"))
    large = co.resize(x, 4096, layout="NHWC")
    assert large.size > 2**31
    assert (large[-1:] == co.resize(x[-1:], 4096, layout="NHWC")).all()
    assert (
        co.resize(large, 500, layout="NHWC")[-1:] == co.resize(large[-1:], 500, layout="NHWC")
    ).all()


def test_labels_past_two_to_the_31_elements(cupy, much_memory):
    much_memory(6)
    x = cupy.asarray(noise((34, 64, 64), "uint8"))
    large = co.resize(x, 8192, mode="nearest", layout="NHW")
    assert large.size > 2**31
    assert (co.resize(large, 64, mode="nearest", layout="NHW") == x).all()
