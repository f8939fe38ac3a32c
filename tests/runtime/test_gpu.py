"""What only a GPU can show: streams, graphs, DLPack, and sizes past 32 bits."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import cupyops as co
from cupyops import proximal as px
from cupyops.runtime.arrays import as_array
from cupyops.torch import linear_operator
from tests.images import noise_pair

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 200_000_000


@pytest.fixture
def images(cupy):
    return [cupy.asarray(image) for image in noise_pair((2, 3, 200, 300))]


def as_bytes(value, gradients):
    return value.get().tobytes(), gradients[0].get().tobytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_tensors_are_not_copied(cupy, dtype):
    x = (torch.rand(3, 40, 50, device="cuda") * 200).to(dtype)[:, ::2, 1:]
    assert as_array("x", x).data.ptr == x.data_ptr()
    scores = co.ssim(x, x, reduction="none")
    assert isinstance(scores, cupy.ndarray)
    back = torch.from_dlpack(scores)
    assert back.data_ptr() == scores.data.ptr
    assert (back == 1).all()


def test_an_array_with_only_the_cuda_array_interface(images):
    class Foreign:
        __cuda_array_interface__ = images[0].__cuda_array_interface__

    assert co.ssim(Foreign(), images[1]) == co.ssim(*images)


def test_strides_that_split_an_element(cupy):
    x = cupy.ndarray((20, 20), "f4", cupy.zeros(1000, "f4").data, strides=(82, 4))
    with pytest.raises(ValueError, match="whole elements"):
        co.ssim(x, x)


def test_work_is_ordered_after_the_producer_and_does_not_wait(cupy, images):
    expected = co.ssim(*images).item()
    source = torch.from_dlpack(images[0])
    x = torch.zeros_like(source)
    consumer = cupy.cuda.Stream(non_blocking=True)
    with consumer:
        co.ssim(x, images[1])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), consumer:
        torch.cuda._sleep(BUSY_CYCLES)
        x.copy_(source)
        result = co.ssim(x, images[1])
        assert not consumer.done
        assert result.item() == expected


def test_a_captured_graph_replays_on_new_data(cupy, images):
    x, y = images
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        for _ in range(2):
            co.value_and_grad(co.ssim, x, y)
        stream.begin_capture()
        outcome = co.value_and_grad(co.ssim, x, y)
        graph = stream.end_capture()
        # These would take over the call's scratch and saved arrays, had those been released.
        bystanders = [cupy.zeros(size, "f4") for size in (1, 1, 8000, x.size, x.size)]
        x *= 0.5
        graph.launch()
        assert as_bytes(*outcome) == as_bytes(*co.value_and_grad(co.ssim, x, y))
        assert not any(array.any() for array in bystanders)


def test_the_same_bits_from_eight_threads_on_their_own_streams(cupy, images):
    expected = as_bytes(*co.value_and_grad(co.ssim, *images))

    def work(_):
        with cupy.cuda.Stream(non_blocking=True):
            return {as_bytes(*co.value_and_grad(co.ssim, *images)) for _ in range(13)}

    with ThreadPoolExecutor(8) as pool:
        assert set.union(*pool.map(work, range(8))) == {expected}


@pytest.mark.parametrize("reduction", ["mean", "image"])
def test_more_than_65535_planes(cupy, reduction):
    x, y = noise_pair((70_000, 1, 6, 7))
    outcomes = []
    for xp in (np, cupy):
        result, pullback = co.vjp(co.ssim, xp.asarray(x), xp.asarray(y), reduction=reduction)
        outcomes.append([cupy.asnumpy(result), cupy.asnumpy(pullback(result.size)[0])])
    (result, gradient), (actual, actual_gradient) = outcomes
    np.testing.assert_allclose(actual, result, atol=1e-5)
    np.testing.assert_allclose(actual_gradient, gradient, atol=1e-5 * np.abs(gradient).max())


def test_more_than_two_to_the_31_elements(cupy, much_memory):
    much_memory(20)
    last = [cupy.asarray(image) for image in noise_pair((1, 1, 1024, 2048), "float16")]
    x, y = (cupy.zeros((1030, 1, 1024, 2048), "f2") for _ in last)
    x[-1:], y[-1:] = last
    right, right_pullback = co.vjp(co.ssim, *last, reduction="image")
    result, pullback = co.vjp(co.ssim, x, y, reduction="image")
    assert (result[:-1] == 1).all()
    assert abs(result[-1] - right[0]) < 1e-7
    assert (pullback(2.0**20)[0][-1:] == right_pullback(2.0**20)[0]).all()
    del pullback
    assert (co.ssim(x, y, reduction="none")[-1:] == co.ssim(*last, reduction="none")).all()

    # Two rows that lie more than 2^31 elements apart.
    rows = [image[::1029, 0, 0] for image in (x, y)]
    assert co.ssim(*rows) == co.ssim(*(row.copy() for row in rows))


def test_a_stream_that_was_set_with_use_stays_current(cupy, images):
    camera = linear_operator(px.grad(px.Variable((9, 11))))
    x = px.Variable((33, 35))
    calls = [
        lambda: co.resize(images[0], (37, 41)),
        lambda: camera(torch.ones(9, 11, device="cuda")),
        lambda: px.Problem(px.sum_squares(px.resize(x, (7, 5)) - 1)).solve(device="cuda"),
    ]
    cupy.cuda.Device().synchronize()
    stream = cupy.cuda.Stream()
    stream.use()
    try:
        for call in calls:
            call()
            assert cupy.cuda.get_current_stream().ptr == stream.ptr
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("own_stream", [False, True])
def test_the_stream_of_a_cuda_array_interface_is_waited_for_on_the_gpu(cupy, images, own_stream):
    expected = co.ssim(*images).item()
    source = torch.from_dlpack(images[0])
    x, producer = torch.zeros_like(source), torch.cuda.Stream()

    class Foreign:
        __cuda_array_interface__ = x.__cuda_array_interface__ | {
            "version": 3,
            "stream": producer.cuda_stream,
        }

    with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null:
        co.ssim(Foreign(), images[1])
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(BUSY_CYCLES)
            x.copy_(source)
        result = co.ssim(Foreign(), images[1])
        assert not producer.query()
        assert result.item() == expected


def test_a_tensor_under_the_per_thread_default_stream(cupy, images):
    expected = co.ssim(*images).item()
    source = torch.from_dlpack(images[0])
    x = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream.ptds:
        torch.cuda._sleep(BUSY_CYCLES)
        x.copy_(source)
        assert co.ssim(x, images[1]).item() == expected


def test_the_per_thread_default_stream_as_cupys_default():
    code = "import torch, cupyops as co; x = torch.rand(30, 40, device='cuda')\n"
    code += "assert co.ssim(x, x) == 1"
    settings = {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)
