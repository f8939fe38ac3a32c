"""The last backward pass of a mean scales the saved gradients where they lie, and no other does."""

import pytest
import torch

from cupyops.torch import l1_ssim_loss, ssim
from tests.torch.tensors import pair

SHAPE = (3, 2, 20, 30)

on_kernels = pytest.mark.parametrize(
    "device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def leaves(device, shape=SHAPE, dtype=torch.float32):
    return [image.requires_grad_() for image in pair(shape, device, dtype)]


def saved_at(result):
    return [tensor.data_ptr() for tensor in result.grad_fn.saved_tensors]


@pytest.mark.sweep(6)
@on_kernels
@pytest.mark.parametrize("function", [ssim, l1_ssim_loss])
@pytest.mark.parametrize("reduction", ["mean", "image"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.recent_torch
def test_the_same_bits_in_the_saved_memory(device, function, reduction, masked, dtype):
    images = leaves(device, dtype=dtype)
    mask = images[0][0, 0] > 0.5 if masked else None
    result = function(*images, reduction=reduction, mask=mask)
    upstream = (1000 + 100 * torch.arange(6.0, device=device))[::2]
    upstream = upstream if result.ndim else upstream[1]
    saved = saved_at(result)
    expected = torch.autograd.grad(result, images, upstream, retain_graph=True)
    result.backward(upstream)
    for image, right in zip(images, expected, strict=True):
        assert right.data_ptr() not in saved
        assert image.grad.data_ptr() in saved
        assert right.any()
        assert torch.equal(image.grad, right)


@on_kernels
def test_one_plan_serves_any_upstream_gradient(device):
    x, y = leaves(device, (3, 1, 9, 12, 14))
    weights = torch.arange(1.0, 7.0, device=device)
    for upstream in (weights[:3], weights[::2], weights[1].expand(3), torch._neg_view(weights[:3])):
        result = ssim(x.detach(), y, window=3, reduction="image")
        (expected,) = torch.autograd.grad(result, y, upstream, retain_graph=True)
        assert torch.equal(torch.autograd.grad(result, y, upstream)[0], expected)


@on_kernels
@pytest.mark.parametrize("everywhere", [True, False])
def test_memory_that_a_hook_hands_back_is_left_alone(device, everywhere):
    x, y = leaves(device)
    packed = []

    def pack(tensor):
        packed.append((tensor, tensor.detach().clone()))
        return tensor

    if everywhere:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = ssim(x, y)
    else:
        result = ssim(x, y)
        result.grad_fn._raw_saved_tensors[2].register_hooks(pack, lambda tensor: tensor)
    result.backward()
    assert packed
    assert all(torch.equal(*both) for both in packed)


@on_kernels
@pytest.mark.recent_torch
def test_a_retry_after_a_failed_backward_pass_raises(device):
    result = ssim(*leaves(device))
    hook = result.grad_fn.register_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        result.backward()
    hook.remove()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


@pytest.mark.gpu
def test_a_captured_backward_pass_can_be_replayed_alone():
    graphed = torch.cuda.make_graphed_callables(ssim, tuple(leaves("cuda")))
    x, y = leaves("cuda")
    (expected,) = torch.autograd.grad(ssim(x, y), x)
    result = graphed(x, y)
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(result, x, retain_graph=True)[0], expected)
