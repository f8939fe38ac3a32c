import numpy as np
import pytest
import pytorch_msssim
import torch

import cupyops as co
from tests.images import noise, noise_pair, relative_error
from tests.ops.ssim.oracle import assert_matches_definition

# For float32 gradients, as on photographs. The coarse levels of noise are nearly flat, so their
# variances cancel: pytorch-msssim's own float32 gradients are up to 2e-5 off.
SMOOTH = 1e-4


def related(shape, dtype="float32"):
    x = noise(shape)
    return x.astype(dtype), ((2 * x + noise(shape, seed=1)) / 3).astype(dtype)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("shape", "weights", "window"),
    [
        ((1, 2, 176, 192), None, 11),
        ((2, 1, 161, 183), None, 11),
        ((2, 3, 75, 66), (0.2, 0.3, 0.5), 5),
        ((1, 2, 21, 34, 35), (0.2, 0.3, 0.5), 3),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "for_values", "for_gradients"), [("float32", 1e-5, SMOOTH), ("float64", 1e-10, 1e-10)]
)
def test_pytorch_msssim(backend, shape, weights, window, dtype, for_values, for_gradients):
    images, upstream = related(shape), np.arange(1, shape[0] + 1, dtype=dtype)
    leaves = [torch.tensor(image, dtype=torch.float64, requires_grad=True) for image in images]
    taps = np.exp(-((np.arange(window) - window // 2) ** 2) / 4.5)
    taps = torch.tensor(taps / taps.sum()).repeat(shape[1], *[1] * len(shape[1:]))
    expected = pytorch_msssim.ms_ssim(*leaves, 1, False, win=taps, weights=weights)
    gradients = torch.autograd.grad(expected, leaves, torch.tensor(upstream).double())

    options = {"weights": weights, "window": window, "reduction": "image"}
    x, y = (backend.put(image.astype(dtype)) for image in images)
    result, pullback = co.vjp(co.ms_ssim, x, y, wrt=(0, 1), **options)
    np.testing.assert_allclose(backend.get(result), expected.detach(), atol=for_values)
    for actual, right in zip(pullback(backend.put(upstream)), gradients, strict=True):
        assert relative_error(backend.get(actual), right.numpy()) < for_gradients


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "wrt"),
    [
        ((2, 45, 300, 3), "NHWC", "float32", (0,)),
        ((23, 40, 7), "HWC", "float64", (1,)),
        ((3, 30, 41), "NHW", "float16", (0, 1)),
        ((2, 301), "CW", "float32", (0,)),
        ((21, 18, 23, 2), "DHWC", "float32", (1,)),
    ],
)
def test_the_kernels(backend, shape, layout, dtype, wrt):
    x, y = map(backend.put, related(shape, dtype))
    options = {"weights": [0.2, 0.3, 0.5], "window": 5, "layout": layout}
    assert_matches_definition(backend, x, y, wrt, co.ms_ssim, **options)


def test_a_render_against_bytes_in_other_strides(backend):
    x, y = related((3, 50, 60))
    x, y = backend.put(x)[:, ::-1], backend.put((y[:, ::-1] * 255).astype("uint8").T).T
    assert_matches_definition(backend, x, y, (0,), co.ms_ssim, weights=(0.5, 0.5))


def test_one_level_is_ssim(backend):
    x, y = map(backend.put, related((1, 30, 40)))
    value, (gradient,) = co.value_and_grad(co.ms_ssim, x, y, weights=[1])
    expected, (right,) = co.value_and_grad(co.ssim, x, y, padding="valid")
    assert backend.get(value) == pytest.approx(backend.get(expected), abs=1e-6)
    assert relative_error(backend.get(gradient), backend.get(right)) < 1e-6


def test_an_image_and_its_negative(backend):
    x = noise((2, 190, 190))
    y = np.stack([1 - x[0], x[1] / 2])
    value, (gradient,) = co.value_and_grad(co.ms_ssim, backend.put(x), backend.put(y))
    alone = backend.get(co.ms_ssim(backend.put(x[1]), backend.put(y[1])))
    assert backend.get(value) == pytest.approx(alone / 2)
    assert not backend.get(gradient)[0].any()
    assert np.isfinite(backend.get(gradient)).all()


def test_equal_images_and_a_nan(backend):
    x = noise((2, 1, 50, 50))
    y = x.copy()
    y[1, 0, 0, 49] = np.nan
    result = backend.get(co.ms_ssim(*map(backend.put, (x, y)), weights=(1, 1), reduction="image"))
    assert result[0] == 1
    assert np.isnan(result[1])


def test_a_small_image_says_how_many_weights_fit(backend):
    x, y = map(backend.put, related((64, 64)))
    with pytest.raises(ValueError, match=r"64 by 64 pixels.* over 160. Pass at most 3 weights"):
        co.ms_ssim(x, y)
    assert 0.5 < backend.get(co.ms_ssim(x, y, weights=np.array([0.2, 0.3, 0.5]))) < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": ()}, "from 1 to 12 numbers"),
        ({"weights": 3}, "from 1 to 12 numbers"),
        ({"weights": (0.5, -1)}, "weights=-1 must lie between"),
        ({"reduction": "none"}, "not one of 'mean', 'image'"),
        ({"weights": [1], "window": 41}, "Use a smaller window"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        co.ms_ssim(*noise_pair((40, 40)), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "layout"), [((2, 1081, 1000, 3), "NHWC"), ((161, 170, 165), "DHW")]
)
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_full_size(backend, shape, layout):
    x, y = related(shape)
    value, (gradient,) = co.value_and_grad(
        co.ms_ssim, backend.put(x), backend.put(y), layout=layout
    )
    expected, (right,) = co.value_and_grad(co.ms_ssim, x.astype("float64"), y, layout=layout)
    assert backend.get(value) == pytest.approx(expected, abs=1e-5)
    assert relative_error(backend.get(gradient), right) < SMOOTH
