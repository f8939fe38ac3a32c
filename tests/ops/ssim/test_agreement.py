"""SSIM gives other libraries' numbers, under the arguments in docs/ssim.md."""

import numpy as np
import pytest
import pytorch_msssim
import torch
from skimage.metrics import structural_similarity

import cupyops as co
from tests.images import noise_pair, photograph_pair, relative_error
from tests.references import conv2d_ssim, gaussian

TOLERANCE = {"float32": 1e-5, "float64": 1e-10}
SKIMAGE = {"window": 7, "sigma": None, "padding": "valid", "sample_covariance": True}


@pytest.fixture(params=["noise", "astronaut", "camera"])
def images(request, dtype):
    if request.param == "noise":
        return noise_pair((2, 3, 45, 52), dtype)
    return photograph_pair(dtype, request.param)


@pytest.fixture(params=TOLERANCE)
def dtype(request):
    return request.param


def test_scikit_image_default(backend, images, dtype):
    x, y = (image[0] for image in images)
    expected = structural_similarity(x, y, data_range=1, channel_axis=0)
    actual = backend.get(co.ssim(backend.put(x), backend.put(y), **SKIMAGE))
    assert abs(actual - expected) < TOLERANCE[dtype]


def test_scikit_image_gaussian_with_other_constants(backend, images, dtype):
    x, y = (image[0] * 200 for image in images)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "K1": 0.02, "K2": 0.05}
    expected = structural_similarity(x, y, data_range=200, channel_axis=0, **options)
    x, y = backend.put(x), backend.put(y)
    actual = backend.get(co.ssim(x, y, data_range=200, padding="valid", k1=0.02, k2=0.05))
    assert abs(actual - expected) < TOLERANCE[dtype]


def test_scikit_image_on_bytes(backend):
    x, y = ((image[0] * 255).astype(np.uint8).transpose(1, 2, 0) for image in photograph_pair())
    actual = backend.get(co.ssim(backend.put(x), backend.put(y), layout="HWC", **SKIMAGE))
    assert abs(actual - structural_similarity(x, y, channel_axis=2)) < 1e-5


def test_pytorch_msssim(backend, images, dtype):
    x, y = map(torch.from_numpy, images)
    win = gaussian(x.dtype).repeat(x.shape[1], 1, 1, 1) if dtype == "float64" else None
    expected = pytorch_msssim.ssim(x, y, data_range=1, size_average=False, win=win).numpy()
    actual = backend.get(co.ssim(*map(backend.put, images), padding="valid", reduction="image"))
    assert np.abs(actual - expected).max() < TOLERANCE[dtype]


@pytest.mark.sweep(8)
@pytest.mark.parametrize("padding", ["same", "valid", "reflect"])
def test_conv2d_value_and_gradients(backend, images, dtype, padding):
    x, y = (torch.from_numpy(image).double().requires_grad_() for image in images)
    expected = conv2d_ssim(x, y, padding).mean()
    expected.backward()
    value, gradients = co.value_and_grad(
        co.ssim, *map(backend.put, images), wrt=(0, 1), padding=padding
    )
    assert abs(backend.get(value) - expected.item()) < TOLERANCE[dtype]
    # A photograph's variances are small beside its means, which costs any float32 SSIM a digit.
    tolerance = TOLERANCE[dtype] * (10 if dtype == "float32" and len(x) == 1 else 1)
    for actual, tensor in zip(gradients, (x, y), strict=True):
        assert relative_error(backend.get(actual), tensor.grad.numpy()) < tolerance


@pytest.mark.parametrize("padding", ["same", "valid", "reflect"])
def test_conv2d_map_and_its_gradients(backend, padding):
    images = noise_pair((2, 2, 21, 30), "float64")
    x, y = (torch.from_numpy(image).requires_grad_() for image in images)
    expected = conv2d_ssim(x, y, padding, window=9, sigma=2)
    upstream = torch.randn(expected.shape, dtype=x.dtype, generator=torch.manual_seed(0))
    expected.backward(upstream)
    options = {"padding": padding, "window": 9, "sigma": 2, "reduction": "none"}
    scores, pullback = co.vjp(co.ssim, *map(backend.put, images), wrt=(0, 1), **options)
    assert np.abs(backend.get(scores) - expected.detach().numpy()).max() < 1e-10
    for actual, tensor in zip(pullback(backend.put(upstream.numpy())), (x, y), strict=True):
        assert relative_error(backend.get(actual), tensor.grad.numpy()) < 1e-10
