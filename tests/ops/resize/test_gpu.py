"""Resize's tables under streams, graphs and eviction, and sizes past 32 bits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import cupyops as co
from cupyops.runtime import tables
from cupyops.runtime.gpu import gpu
from tests.images import noise

pytestmark = pytest.mark.gpu


def keep_busy(stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(2_000_000_000)


def assert_right(result, image):
    np.testing.assert_allclose(result.get(), co.resize(image, result.shape[-2:]), atol=1e-6)


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(tables, "MOST_BYTES", 2**17)


def test_a_graph_replays_after_10000_other_sizes(cupy, monkeypatch):
    monkeypatch.setattr(tables, "MOST_BYTES", 2**22)
    image = noise((3, 90, 110))
    x = cupy.asarray(image)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        co.resize(x, (37, 41))
        stream.begin_capture()
        result = co.resize(x, (37, 41))
        graph = stream.end_capture()
        kernels, held = len(gpu(0)._functions), []
        for i in range(10_000):
            # Evicted tables are held for as long as the GPU lags, so look when it has caught up.
            if caught_up := i % 100 == 99:
                stream.synchronize()
            co.resize(x[:, : 10 + i % 71, : 10 + i % 97], (1 + i % 103, 1 + i % 101))
            if caught_up:
                held.append(gpu(0).tables._pool.used_bytes())
        assert len(gpu(0)._functions) == kernels
        assert max(held[10:]) < 2**23
        x *= 0.5
        graph.launch()
        assert_right(result, image * 0.5)


def test_a_capture_with_no_warm_up_says_so(cupy):
    x = cupy.asarray(noise((30, 30)))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        co.resize(x, (11, 13))
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="Make the same call once before you capture it"):
            co.resize(x, (13, 11))
        stream.end_capture()


def test_new_sizes_do_not_wait_and_evicted_tables_outlive_their_work(cupy, small_cache):
    image = noise((200, 210))
    x = cupy.asarray(image)
    co.resize(x, (5, 5))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as slow:
        keep_busy(slow)
        results = [co.resize(x, (20 + i, 90 - i)) for i in range(30)]
    with cupy.cuda.Stream(non_blocking=True):
        for i in range(60):
            co.resize(x, (100 + i, 190 - i))
    assert not slow.done
    cupy.cuda.Device().synchronize()
    for result in results:
        assert_right(result, image)


def test_another_stream_waits_for_an_upload(cupy):
    image = noise((77, 79))
    x = cupy.asarray(image)
    co.resize(x, (5, 5))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as slow:
        keep_busy(slow)
        co.resize(x, (23, 29))
    with cupy.cuda.Stream(non_blocking=True):
        assert_right(co.resize(x, (23, 29)), image)


def test_eight_threads_share_a_small_cache(cupy, small_cache):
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
