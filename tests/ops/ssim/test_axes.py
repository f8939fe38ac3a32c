"""A window and a sigma for each axis."""

import numpy as np
import pytest

import cupyops as co
from tests.images import noise, noise_pair, relative_error
from tests.ops.ssim.oracle import assert_matches_definition
from tests.references import sliced_ssim, with_gradients

WINDOWS = {
    "wide": ((3, 9), (0.8, 2.0)),
    "tall": ((11, 5), (1.5, None)),
    "rows alone": ((1, 7), (0, 1.5)),
    "columns alone": ((5, 1), (1.0, 1.0)),
    "thin": ((3, 7, 7), (0.5, 1.5, 1.5)),
    "slices": ((1, 5, 7), (1, 1, 2)),
    "depth and width": ((5, 1, 3), (None, 1, 1)),
}


@pytest.mark.sweep(12)
@pytest.mark.parametrize(("window", "sigma"), WINDOWS.values(), ids=WINDOWS)
@pytest.mark.parametrize("padding", ["same", "valid", "reflect"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_against_the_formula(backend, window, sigma, padding, reduction):
    images = noise_pair((2, 2, *(6, 23, 37)[-len(window) :]), "float64")
    options = {"window": window, "sigma": sigma, "padding": padding, "reduction": reduction}
    result, pullback = co.vjp(co.ssim, *map(backend.put, images), wrt=(0, 1), **options)
    upstream = np.asarray(noise(result.shape, "float64", 2))

    def formula(x, y):
        scores = sliced_ssim(x, y, window, sigma, padding)
        return scores.mean() if reduction == "mean" else scores

    value = co.ssim(*map(backend.put, images), **options)
    expected = with_gradients(formula, images, upstream)
    actual = value, result, *pullback(backend.put(upstream))
    for each, right in zip(actual, [expected[0], *expected], strict=True):
        assert relative_error(backend.get(each), right) < 1e-10


@pytest.mark.sweep(3)
@pytest.mark.parametrize("window", [(3, 9), (7, 1), (1, 5)])
@pytest.mark.parametrize("padding", ["same", "valid", "reflect"])
def test_a_masked_loss_with_the_channels_last(backend, window, padding):
    x, y = map(backend.put, noise_pair((21, 130, 3)))
    options = {"mask": backend.put(noise((21, 130))), "layout": "HWC", "padding": padding}
    assert_matches_definition(backend, x, y, function=co.l1_ssim_loss, window=window, **options)


def test_a_window_of_one_keeps_slices_apart(backend):
    x, y = noise_pair((4, 20, 30))
    x[1, 5, 5] = np.nan
    x, y = backend.put(x), backend.put(y)
    options = {"reduction": "none", "sample_covariance": True}
    volume = co.ssim(x, y, window=[1, 5, 5], layout="DHW", **options)
    planes = co.ssim(x, y, window=5, layout="NHW", **options)
    np.testing.assert_allclose(backend.get(volume), backend.get(planes), atol=2e-6)


@pytest.mark.parametrize("window", [(1, 5, 5), (5, 1, 5), (5, 5, 1)])
def test_ms_ssim_does_not_halve_an_axis_that_is_left_out(backend, window):
    """Along that axis the volumes do not change, so they score as one of their planes does."""
    axis, (x, noisy) = window.index(1), noise_pair((21, 26), "float64")
    planes, options = (x, (x + noisy) / 2), {"weights": (0.3, 0.3, 0.4), "wrt": (0, 1)}
    volumes = [backend.put(np.stack([each] * 3, axis)) for each in planes]
    value, gradients = co.value_and_grad(
        co.ms_ssim, *volumes, window=window, layout="DHW", **options
    )
    expected, by_planes = co.value_and_grad(co.ms_ssim, *planes, window=5, **options)
    assert backend.get(value) == pytest.approx(expected, 1e-12)
    for actual, right in zip(gradients, by_planes, strict=True):
        assert relative_error(backend.get(actual), np.stack([right / 3] * 3, axis)) < 1e-10


@pytest.mark.parametrize("window", [(3, 7), (1, 5), (5, 1)])
def test_ms_ssim_of_images(backend, window):
    x, noisy = noise_pair((2, 29, 41))
    images = backend.put(x), backend.put((x + noisy) / 2)
    assert_matches_definition(
        backend, *images, (0, 1), co.ms_ssim, window=window, weights=(0.5, 0.5)
    )


def test_ms_ssim_says_which_sides_it_needs():
    with pytest.raises(
        ValueError, match=r"4 by 200 by 200 pixels.* sides of over 32 by 160 by 160"
    ):
        co.ms_ssim(*noise_pair((4, 200, 200)), window=(3, 11, 11), layout="DHW")
