import numpy as np
import pytest
import torch
from skimage import data
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio

import cupyops as co
from tests.images import VIEWS, noise, noise_pair, relative_error
from tests.references import luma, with_gradients


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.parametrize("of_luma", [False, True])
def test_against_scikit_image(backend, dtype, of_luma):
    photos = np.stack([data.astronaut()[:90, :131], data.chelsea()[:90, :131]]) / 255
    errors = np.random.default_rng(0).normal(0, 1, photos.shape) * np.reshape(
        [0.1, 0.004], (2, 1, 1, 1)
    )
    top = np.iinfo(dtype).max if "int" in dtype else 1
    x, y = ((top * each).astype(dtype) for each in (photos, (photos + errors).clip(0, 1)))
    scaled = [each.astype("f8") / top for each in (x, y)]
    compared = [rgb2ycbcr(each)[..., 0] / 255 for each in scaled] if of_luma else scaled
    expected = [peak_signal_noise_ratio(a, b, data_range=1) for a, b in zip(*compared, strict=True)]
    for reduction, right in (("image", expected), ("mean", np.mean(expected))):
        actual = co.psnr(
            *map(backend.put, (x, y)), luma=of_luma, reduction=reduction, layout="NHWC"
        )
        assert actual.dtype == ("float64" if dtype == "float64" else "float32")
        np.testing.assert_allclose(
            backend.get(actual), right, 1e-12 if dtype == "float64" else 3e-7
        )


@pytest.mark.sweep(6)
@pytest.mark.parametrize("reduction", ["mean", "image"])
@pytest.mark.parametrize("of_luma", [False, True])
@pytest.mark.parametrize("wrt", [(0,), (1,), (0, 1)], ids=str)
def test_gradients_under_weights(backend, reduction, of_luma, wrt):
    images = [3 * image - 1 for image in noise_pair((3, 3, 17, 45), "float64")]
    mask = (noise((3, 17, 45), "float64", 2) - 0.2).clip(0)

    def formula(x, y):
        squares = (luma(x, -1, 2) - luma(y, -1, 2) if of_luma else (x - y) / 3) ** 2
        weights = torch.tensor(mask)[:, None].expand_as(squares)
        decibels = -10 * ((weights * squares).sum((1, 2, 3)) / weights.sum((1, 2, 3))).log10()
        return decibels.mean() if reduction == "mean" else decibels

    options = {"data_range": (-1, 2), "luma": of_luma, "reduction": reduction, "wrt": wrt}
    result, pullback = co.vjp(co.psnr, *map(backend.put, images), mask=backend.put(mask), **options)
    upstream = np.asarray(noise(result.shape, "float64", 3))
    value, *gradients = with_gradients(formula, images, upstream)
    actual = result, *pullback(backend.put(upstream))
    for each, right in zip(actual, [value, *[gradients[i] for i in wrt]], strict=True):
        assert relative_error(backend.get(each), right) < 1e-12


def test_equal_images_an_empty_mask_and_holes(backend):
    x, y = noise_pair((4, 20, 30))
    mask = np.ones(x.shape, bool)
    y[0], mask[1], mask[2, :5], x[2, :5] = x[0], False, False, np.nan
    options = {"mask": backend.put(mask), "reduction": "image", "layout": "NHW"}
    result, pullback = co.vjp(co.psnr, backend.put(x), backend.put(y), **options)
    expected = [np.inf, 0, co.psnr(x[2, 5:], y[2, 5:]), co.psnr(x[3], y[3])]
    np.testing.assert_allclose(backend.get(result), expected, 1e-6)
    gradient = backend.get(pullback(1)[0])
    np.testing.assert_array_equal(gradient != 0, mask & (x != y))
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("of_luma", [False, True])
def test_floats_against_bytes(backend, of_luma):
    photo, render = noise((3, 40, 50), "uint8"), noise((3, 40, 50), seed=1)
    value, (gradient,) = co.value_and_grad(
        co.psnr, *map(backend.put, (photo, render)), wrt=(1,), luma=of_luma
    )
    expected, (right,) = co.value_and_grad(
        co.psnr, photo / 255, render.astype("f8"), wrt=(1,), luma=of_luma
    )
    assert backend.get(value) == pytest.approx(expected, 1e-6)
    assert relative_error(backend.get(gradient), right) < 1e-6
    for images in ((photo, photo / np.float32(255)), (photo / np.float32(255), photo)):
        assert backend.get(co.psnr(*map(backend.put, images), luma=of_luma)) == np.inf


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_data_far_from_zero_at_any_scale(backend, scale):
    x, y = (np.float32(scale) * (1000 + image) for image in noise_pair((20, 30)))
    expected = -10 * np.log10(np.mean(((x.astype("f8") - y) / scale) ** 2))
    actual = co.psnr(backend.put(x), backend.put(y), data_range=scale)
    assert backend.get(actual) == pytest.approx(expected, 1e-6)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides(backend, view):
    x, y = noise_pair((3, 3, 30, 41))
    options = {"reduction": "image", "layout": "NCHW"}
    result, pullback = co.vjp(co.psnr, view(backend.put(x)), backend.put(view(y)), **options)
    expected, right = co.vjp(co.psnr, view(x).astype("f8"), view(y), **options)
    np.testing.assert_allclose(backend.get(result), expected, 1e-6)
    assert relative_error(backend.get(pullback(1)[0]), right(1)[0]) < 1e-6


def test_an_empty_batch(backend):
    x = backend.put(np.zeros((0, 3, 8, 8), "float32"))
    result, pullback = co.vjp(co.psnr, x, x, reduction="image")
    assert (result.shape, pullback(1)[0].shape) == ((0,), x.shape)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "message"),
    [
        ((3, 8, 8), "f4", {"reduction": "none"}, "reduction='none' is not one of 'mean', 'image'"),
        ((4, 8, 8), "f4", {"luma": True}, r"luma=True needs the three channels .* \(4, 8, 8\)"),
        ((8, 8), "f4", {"luma": True}, "luma=True needs the three channels"),
        ((8, 8), "i2", {}, "x has type int16, which has no usual range"),
        ((0, 3, 8, 8), "f4", {}, "a mean of nothing"),
        ((2, 3, 0, 8), "f4", {"reduction": "image"}, "a mean of nothing"),
    ],
)
def test_bad_input(backend, shape, dtype, options, message):
    x = backend.put(np.zeros(shape, dtype))
    with pytest.raises(ValueError, match=message):
        co.psnr(x, x, **options)
