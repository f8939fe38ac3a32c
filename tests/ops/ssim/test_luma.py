"""Scores of the luma, and a data range that is a pair."""

import numpy as np
import pytest
import torch
from pytorch_msssim import ms_ssim
from skimage import data
from skimage.color import rgb2ycbcr
from skimage.metrics import structural_similarity

import cupyops as co
from tests.images import noise, noise_pair, relative_error
from tests.ops.ssim.oracle import assert_matches_definition
from tests.references import gaussian, luma, sliced_ssim, with_gradients


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_against_scikit_image(backend, dtype):
    photo = data.astronaut()[40:140, 150:270]
    noisy = (
        (photo + np.random.default_rng(0).normal(0, 9, photo.shape)).clip(0, 255).astype("uint8")
    )
    expected = structural_similarity(
        *[rgb2ycbcr(image)[..., 0] for image in (photo, noisy)],
        data_range=255,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    images = [a if dtype == "uint8" else (a / 255).astype(dtype) for a in (photo, noisy)]
    actual = co.ssim(*map(backend.put, images), luma=True, padding="valid", layout="HWC")
    assert backend.get(actual) == pytest.approx(expected, abs=1e-10 if dtype == "float64" else 1e-5)


@pytest.mark.sweep(6)
@pytest.mark.parametrize("shape", [(2, 3, 19, 37), (1, 3, 6, 9, 21)], ids=["images", "volumes"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("masking", ["weight", "zero"])
@pytest.mark.parametrize("wrt", [(1,), (0, 1)], ids=str)
def test_the_low_end_comes_first_and_the_mask_last(backend, shape, reduction, masking, wrt):
    images = [3 * image - 1 for image in noise_pair(shape, "float64")]
    mask = noise((shape[0], 1, *shape[2:]), seed=2) > 0.3
    kept, axes = torch.tensor(mask).double(), len(shape) - 2

    def formula(x, y):
        x, y = (luma(image, -1, 2) * (kept if masking == "zero" else 1) for image in (x, y))
        l1, shortfall = kept * (x - y).abs(), 1 - sliced_ssim(x, y, [5] * axes, [1.5] * axes)
        weights = kept if masking == "weight" else torch.ones_like(kept)
        if reduction == "none":
            return 0.8 * l1 + 0.2 * weights * shortfall
        return 0.8 * l1.sum() / kept.sum() + 0.2 * shortfall[weights > 0].mean()

    options = {"luma": True, "data_range": (-1, 2), "window": 5, "reduction": reduction}
    options |= {"mask": backend.put(mask), "masking": masking}
    result, pullback = co.vjp(co.l1_ssim_loss, *map(backend.put, images), wrt=wrt, **options)
    upstream = np.asarray(noise(result.shape, "float64", 3))
    value, *gradients = with_gradients(formula, images, upstream)
    actual = result, *pullback(backend.put(upstream))
    for each, right in zip(actual, [value, *[gradients[i] for i in wrt]], strict=True):
        assert relative_error(backend.get(each), right) < 1e-10


@pytest.mark.parametrize("channels_last", [False, True])
def test_ms_ssim(backend, channels_last):
    x, noisy = noise_pair((2, 3, 67, 75), "float64")
    images, weights = (x, (x + noisy) / 2), [0.2, 0.3, 0.5]
    there = [backend.put(a.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2) for a in images]
    value, gradients = co.value_and_grad(
        co.ms_ssim,
        *(there if channels_last else map(backend.put, images)),
        wrt=(0, 1),
        luma=True,
        window=5,
        weights=weights,
    )
    taps = gaussian(torch.float64, 5)[None, None, None]
    expected = with_gradients(
        lambda x, y: ms_ssim(luma(x), luma(y), 1, win=taps, weights=weights), images
    )
    for actual, right in zip((value, *gradients), expected, strict=True):
        assert relative_error(backend.get(actual), right) < 1e-10


@pytest.mark.sweep(2)
@pytest.mark.parametrize("function", [co.ssim, co.l1_ssim_loss])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_render_against_bytes(backend, function, dtype):
    x, y = backend.put(noise((2, 30, 41, 3), dtype)), backend.put(noise((2, 30, 41, 3), "uint8", 1))
    assert_matches_definition(backend, x, y, function=function, luma=True, layout="NHWC")


def test_a_render_that_is_the_photograph_has_no_slope(backend):
    photo = noise((3, 60, 90), "uint8")
    images = map(backend.put, (photo / np.float32(255), photo))
    _, (gradient,) = co.value_and_grad(co.l1_ssim_loss, *images, ssim_weight=0, luma=True)
    assert not backend.get(gradient).any()


@pytest.mark.parametrize(
    "pair", [(-100, 100), [-100.0, 100], np.int8([-100, 100]), (*np.int8([-100, 100]),)], ids=repr
)
def test_a_pair_is_its_span_and_clamps_nothing(backend, pair):
    x, y = (backend.put(400 * image - 200) for image in noise_pair((20, 30)))
    for function in (co.ssim, co.l1_ssim_loss, co.psnr):
        expected = backend.get(function(x, y, data_range=200))
        assert backend.get(function(x, y, data_range=pair)) == expected
        assert backend.get(co.vjp(function, x, y, data_range=pair)[0]) == pytest.approx(
            expected, 1e-5
        )


def test_a_mask_has_the_lumas_shape():
    x, y = noise_pair((3, 20, 30))
    with pytest.raises(ValueError, match=r"does not broadcast to the luma's shape \(1, 20, 30\)"):
        co.ssim(x, y, luma=True, mask=x > 0.5)
