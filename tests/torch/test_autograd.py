"""The adapter under torch's modes and transforms. What is not supported raises."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from cupyops import proximal as px
from cupyops.ops.ssim.call import Options
from cupyops.torch import _execute, linear_operator, ssim
from tests.torch.tensors import pair

SHAPE = (3, 2, 20, 30)


@pytest.fixture(params=["mean", "none"])
def loss(request):
    return lambda x, y: ssim(x, y, reduction=request.param).sum()


def gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*inputs), inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_gradients(device, mode):
    x, y = pair(SHAPE, device)
    expected = ssim(x, y)
    x.requires_grad_()
    with mode():
        assert not ssim(x, y).requires_grad
        assert ssim(x, y) == expected


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_no_grad_computes_no_gradient(device, emulator):
    x, y = pair(SHAPE, device)
    with torch.no_grad():
        ssim(x.requires_grad_(), y)
    assert dict(emulator.launched[0].kernel.settings)["GRADIENTS"] == 0


def test_retain_graph_and_a_scaled_loss(device, loss):
    x, y = pair(SHAPE, device)
    value = loss(x.requires_grad_(), y)
    value.backward(retain_graph=True)
    first = x.grad.clone()
    (-4 * value).backward()
    torch.testing.assert_close(x.grad, -3 * first, atol=0, rtol=1e-6)


def test_either_image_or_one_for_both(device, loss):
    x, y = pair(SHAPE, device)
    both = gradients(loss, x, y)
    torch.testing.assert_close(gradients(lambda y: loss(x, y), y)[0], both[1])
    assert not gradients(lambda x: loss(x, x), x)[0].any()


def test_a_lazily_negated_tensor(device):
    x, y = pair(SHAPE, device)
    assert ssim(torch._neg_view(-x), y) == ssim(x, y)


def test_an_input_changed_before_backward_raises(device):
    x, y = pair(SHAPE, device)
    scores = ssim(x.requires_grad_(), y, reduction="none")
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scores.sum().backward()


def test_saved_tensors_that_come_back_in_another_order(device, loss):
    x, y = (t.to(memory_format=torch.channels_last) for t in pair(SHAPE, device))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
        actual = gradients(loss, x, y)
    torch.testing.assert_close(actual, gradients(loss, x, y))


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_memory_is_taken_on_the_tensors_own_gpu(device, monkeypatch):
    """Machines with two GPUs are rare, so this one pretends that another is current."""
    current, taken_on, guards = ["another"], set(), torch._C._dynamo.guards
    empty = guards._empty_strided_cuda

    @contextmanager
    def switched(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", switched)
    monkeypatch.setattr(_execute, "current_index", lambda: current[-1])
    monkeypatch.setattr(
        guards, "_empty_strided_cuda", lambda *spec: taken_on.add(current[-1]) or empty(*spec)
    )
    gradients(lambda x, y: ssim(x, y, reduction="none").sum(), *pair(SHAPE, device))
    assert taken_on == {device.index}
    assert current == ["another"]


def test_a_call_of_known_shapes_follows_what_now_needs_a_gradient(device, loss):
    x, y = pair(SHAPE, device)
    both = gradients(loss, x, y)
    for _ in range(2):
        torch.testing.assert_close(gradients(lambda x: loss(x, y), x)[0], both[0])
        torch.testing.assert_close(gradients(lambda y: loss(x, y), y)[0], both[1])
        torch.testing.assert_close(gradients(loss, x, y), both)


def test_sizes_may_be_numpys_integers(device):
    x = torch.arange(6.0, device=device)
    differences = linear_operator(px.grad(px.Variable((np.int64(6),))))
    assert gradients(lambda x: differences(x).sum(), x)[0].tolist() == [-1, 0, 0, 0, 0, 1]


def test_checkpointing(device, loss):
    x, y = pair(SHAPE, device)
    actual = gradients(lambda *a: checkpoint(loss, *a, use_reentrant=False), x, y)
    torch.testing.assert_close(actual, gradients(loss, x, y), atol=0, rtol=0)


@pytest.mark.recent_torch
def test_a_second_derivative_raises(device, loss):
    x, y = pair(SHAPE, device)
    (gradient,) = torch.autograd.grad(loss(x.requires_grad_(), y), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (gradient.square().sum() + x.sum()).backward()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x, y).sum())(x.detach())


@pytest.mark.recent_torch
def test_forward_mode_raises(device):
    x, y = pair(SHAPE, device)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda x: ssim(x, y), (x,), (y,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ssim(forward_ad.make_dual(x, y), y)


@pytest.mark.recent_torch
def test_func_grad_and_vmap(device, loss):
    x, y = pair(SHAPE, device)
    torch.testing.assert_close(torch.func.grad(loss, (0, 1))(x, y), gradients(loss, x, y))
    each = torch.stack([gradients(loss, image, y[0])[0] for image in x])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss), (0, None))(x, y[0]), each)
    outer = gradients(lambda x: torch.vmap(loss, (1, None))(x.movedim(0, 1), y[0]).sum(), x)
    torch.testing.assert_close(outer[0], each)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.recent_torch
def test_compiles_to_one_graph(device, loss, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for shape in (SHAPE, (2, 2, 25, 17)):
        x, y = pair(shape, device)
        torch.testing.assert_close(compiled(x, y), loss(x, y))
        torch.testing.assert_close(gradients(compiled, x, y), gradients(loss, x, y))


def test_a_trace_holds_the_operator():
    x, y = pair(SHAPE, "cpu")
    assert make_fx(lambda x, y: ssim(x, y))(x, x.clone())(x, y) == ssim(x, y)


def test_meta_tensors():
    x = torch.empty(SHAPE, device="meta")
    assert ssim(x, x, padding="valid", reduction="none").shape == (3, 2, 10, 20)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reduction", ["image", "none"])
def test_opcheck(device, reduction):
    x, y = pair(SHAPE, device)
    arguments = (
        [x.requires_grad_(), y],
        1,
        0,
        *Options(window=(11,), sigma=(1.5,), reduction=reduction),
    )
    assert set(torch.library.opcheck(torch.ops.cupyops.ssim, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_side_stream_behind_a_long_kernel(loss):
    source, y = pair((2, 3, 300, 400), "cuda")
    expected = gradients(loss, source, y)
    x = torch.zeros_like(source)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        gradients(loss, x, y)
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        x.copy_(source)
        actual = gradients(loss, x, y)
        assert not stream.query()
    stream.synchronize()
    assert all(map(torch.equal, actual, expected))


@pytest.mark.gpu
def test_a_captured_training_step(loss):
    x, y = pair(SHAPE, "cuda")
    gradients(loss, x, y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = gradients(loss, x, y)
    x *= 0.5
    graph.replay()
    assert all(map(torch.equal, actual, gradients(loss, x, y)))


@pytest.mark.gpu
def test_memory_comes_from_torch_alone():
    import cupy

    before = cupy.get_default_memory_pool().total_bytes()
    gradients(ssim, *pair((2, 3, 700, 900), "cuda"))
    assert cupy.get_default_memory_pool().total_bytes() == before
