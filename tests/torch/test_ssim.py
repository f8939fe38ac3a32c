"""SSIM's functions and module in torch."""

import copy
import io

import pytest
import pytorch_msssim
import torch

import cupyops as co
from cupyops.torch import SSIM, fused_ssim, ssim
from tests.images import relative_error
from tests.references import conv2d_ssim
from tests.torch.tensors import pair


def error(actual, expected):
    return relative_error(actual.double().cpu().numpy(), expected.double().cpu().numpy())


def gradient_of(function, x, *rest):
    x = x.detach().requires_grad_()
    value = function(x, *rest)
    return value.detach(), torch.autograd.grad(value, x)[0]


def full_size(device):
    return (5, 5, 1080, 1920) if device.type == "cuda" else (1, 5, 200, 300)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_the_check_of_fused_ssim(device, padding, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    a, b = pair(full_size(device), device)

    def formula(x, y):
        return conv2d_ssim(x, y, padding).mean()

    peer = formula if padding == "same" else pytorch_msssim.SSIM(data_range=1.0, channel=5)
    value, gradient = gradient_of(fused_ssim, a, b, padding)
    peer_value, peer_gradient = gradient_of(peer, a, b)
    assert torch.isclose(value, peer_value)
    assert torch.isclose(fused_ssim(a, b, padding, train=False), peer_value)
    assert torch.isclose(gradient, peer_gradient).all()
    assert error(gradient, gradient_of(formula, a.double(), b.double())[1]) < 1e-5


def test_a_scaled_loss_in_float16(device):
    a, b = pair(full_size(device), device, torch.float16)
    value, gradient = gradient_of(lambda x: 65536 * (1 - ssim(x, b)), a)
    _, right = gradient_of(lambda x: 65536 * (1 - conv2d_ssim(x, b.double()).mean()), a.double())
    assert (value.dtype, gradient.dtype) == (torch.float32, torch.float16)
    assert error(gradient, right) < 1e-3


@pytest.mark.sweep(3)
@pytest.mark.parametrize("reduction", ["mean", "image", "none"])
@pytest.mark.parametrize("padding", ["same", "valid", "reflect"])
def test_gradcheck(device, padding, reduction):
    images = [t.requires_grad_() for t in pair((2, 1, 6, 7), device, torch.float64)]
    module = SSIM(window=5, padding=padding, reduction=reduction)
    assert torch.autograd.gradcheck(module, images, fast_mode=device.type == "cpu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_changes_nothing(device, dtype):
    a, b = pair((1, 3, 20, 30), device)
    expected = gradient_of(ssim, a, b)
    with torch.autocast(device.type, dtype):
        assert ssim(0 * a, 0 * a) == 1
        assert all(map(torch.equal, gradient_of(ssim, a, b), expected))


@pytest.mark.parametrize(
    ("x_type", "y_type"),
    [
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.uint8),
    ],
)
def test_types(device, x_type, y_type):
    a, b = pair((1, 3, 20, 30), device)
    a, b = a.to(x_type), (b * 255 if y_type == torch.uint8 else b).to(y_type)
    value, gradient = gradient_of(ssim, a, b)
    exact_b = b.double() / (255 if y_type == torch.uint8 else 1)
    right_value, right = gradient_of(lambda x: conv2d_ssim(x, exact_b).mean(), a.double())
    assert gradient.dtype == x_type
    assert abs(value - right_value) < 1e-5
    assert error(gradient, right) < max(torch.finfo(x_type).eps, 1e-5)


def test_options_reach_the_operator(device):
    a, b = pair((2, 20, 30, 3), device)
    options = {
        "data_range": 2,
        "window": 7,
        "sigma": None,
        "padding": "valid",
        "k1": 0.1,
        "k2": 0.2,
    }
    options |= {"sample_covariance": True, "reduction": "none", "layout": "NHWC"}
    expected = torch.from_numpy(co.ssim(a.cpu(), b.cpu(), **options))
    torch.testing.assert_close(SSIM(**options)(a, b).cpu(), expected)


def test_channels_last_stays_channels_last(device):
    a, b = (t.to(memory_format=torch.channels_last) for t in pair((2, 3, 20, 30), device))
    assert gradient_of(ssim, a, b)[1].stride() == a.stride()
    assert ssim(a, b, reduction="none").stride() == a.stride()


def test_fused_ssim_is_always_channels_first(device):
    a, b = pair((1, 6, 20, 3), device)
    assert fused_ssim(a, b) == ssim(a, b, layout="NCHW") == fused_ssim(a[0], b[0])
    with pytest.raises(ValueError, match="does not look like the default layout"):
        ssim(a, b)


def test_fused_ssim_without_training(device):
    a, b = pair((1, 3, 20, 30), device)
    assert not fused_ssim(a.requires_grad_(), b, train=False).requires_grad


@pytest.mark.recent_torch
def test_fused_ssim_and_the_module_compile():
    a, b = pair((1, 3, 20, 30), "cpu")
    for function in (fused_ssim, SSIM(window=7)):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(gradient_of(compiled, a, b), gradient_of(function, a, b))


def test_the_module_survives_copies_and_files():
    module = SSIM(window=7, padding="valid")
    assert repr(module) == "SSIM(window=7, padding='valid')"
    assert module.state_dict() == {}
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    a, b = pair((1, 3, 20, 30), "cpu")
    for other in (copy.deepcopy(module), torch.load(file, weights_only=False)):
        assert other(a, b) == ssim(a, b, window=7, padding="valid")


def test_bad_input():
    a, b = pair((1, 3, 20, 30), "cpu")
    with pytest.raises(TypeError, match="unexpected keyword argument 'win_size'"):
        SSIM(win_size=7)
    with pytest.raises(TypeError, match=r"y must be a torch\.Tensor, not ndarray"):
        ssim(a, b.numpy())
    with pytest.raises(TypeError, match="x is on cpu and y is on meta"):
        ssim(a, b.to("meta"))
    with pytest.raises(TypeError, match="x has type complex64"):
        ssim(a.cfloat(), b)
    with pytest.raises(TypeError, match="data_range must be a Python or NumPy number, not Tensor"):
        ssim(a, b, data_range=a.max())
    with pytest.raises(ValueError, match="padding='full' is not one of"):
        fused_ssim(a, b, "full")
