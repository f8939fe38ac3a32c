"""Inputs on which a plain float32 SSIM goes wrong."""

import numpy as np
import pytest
import torch

import cupyops as co
from tests.images import noise, noise_pair, photograph_pair, relative_error
from tests.references import conv2d_ssim

PADDINGS = ["same", "valid", "reflect"]


def value_and_gradient(backend, x, y, **options):
    value, (gradient,) = co.value_and_grad(co.ssim, backend.put(x), backend.put(y), **options)
    return backend.get(value), backend.get(gradient)


def exact(x, y, **options):
    value, (gradient,) = co.value_and_grad(co.ssim, x.astype("f8"), y.astype("f8"), **options)
    return value, gradient


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("image", [photograph_pair()[0], np.zeros((20, 20), "f4")], ids=np.ndim)
def test_equal_images_give_exactly_one(backend, image, reduction):
    x = backend.put(image)
    assert (backend.get(co.ssim(x, x, reduction=reduction)) == 1).all()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_nearly_equal_constants_do_not_exceed_one(backend, padding, reduction):
    x, y = (backend.put(np.full((30, 30), level, "f4")) for level in (0.6, 0.6 + 1e-7))
    result = backend.get(co.ssim(x, y, padding=padding, reduction=reduction))
    assert 1 - 1e-6 < result.min() <= result.max() <= 1


def test_data_far_beyond_its_range_does_not_exceed_one(backend):
    x = np.repeat(noise((40, 4)) * 1000, 15, axis=1).cumsum(0, dtype="f4") // 5000 * 777
    scores = backend.get(
        co.ssim(backend.put(x), backend.put(x * np.float32(1.01)), reduction="none")
    )
    assert np.isfinite(scores).all()
    assert scores.max() <= 1


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("level_x", "level_y"), [(100, 100), (-3000, -3000), (4, 0), (5, -5)])
def test_data_far_from_zero(backend, padding, level_x, level_y):
    x, y = noise_pair((2, 60, 150))
    x, y = level_x + x / 100, level_y + y / 100
    value, gradient = value_and_gradient(backend, x, y, padding=padding)
    right_value, right_gradient = exact(x, y, padding=padding)
    assert abs(value - right_value) < 1e-5
    assert abs(backend.get(co.ssim(backend.put(x), backend.put(y), padding=padding)) - value) < 1e-6
    assert relative_error(gradient, right_gradient) < 1e-4


@pytest.mark.parametrize("window", [3, 11])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_each_plane_has_its_own_offset(backend, layout, window):
    levels = np.array([0, 100, -700, 0, 40, 9000], "f4").reshape(2, 3, 1, 1)
    x, y = (np.einsum(f"NCHW->{layout}", levels + a / 10) for a in noise_pair((2, 3, 24, 37)))
    options = {"layout": layout, "padding": "valid", "window": window}
    value, gradient = value_and_gradient(backend, x, y, **options)
    right_value, right_gradient = exact(x, y, **options)
    assert abs(value - right_value) < 1e-5
    assert relative_error(gradient, right_gradient) < 1e-4


def test_outliers_leave_other_data_alone(backend):
    x, y = noise_pair((50, 60))
    x[0], y[:, 0], x[-1, -1] = 1e4, -1e4, 1e4
    scores = backend.get(co.ssim(backend.put(x), backend.put(y), reduction="none"))
    right = co.ssim(x.astype("f8"), y.astype("f8"), reduction="none")
    np.testing.assert_allclose(scores[6:-6, 6:-6], right[6:-6, 6:-6], atol=1e-5)


def test_the_offset_is_found_among_nans(backend):
    x, y = (100 + a / 100 for a in noise_pair((60, 30)))
    x[:3] = x[9:] = np.nan
    options = {"window": 3, "padding": "valid", "reduction": "none"}
    scores = backend.get(co.ssim(backend.put(x), backend.put(y), **options))
    right = co.ssim(x.astype("f8"), y.astype("f8"), **options)
    assert np.isfinite(right).any()
    np.testing.assert_allclose(scores, right, atol=1e-5, equal_nan=True)


@pytest.mark.sweep(12)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", [(0, 0), (0, 129), (39, 0), (39, 129), (17, 100), (3, 126)])
def test_one_nan_spoils_its_own_window_only(backend, padding, bad, where):
    images = noise_pair((3, 40, 130))
    images[where[0] % 2][1][where] = bad
    x, y = map(backend.put, images)
    assert np.isnan(backend.get(co.ssim(x, y, padding=padding)))

    rows, columns = np.indices((40, 130))
    distance = np.full(x.shape, np.inf)
    distance[1] = np.maximum(abs(rows - where[0]), abs(columns - where[1]))
    inside = np.s_[:, 5:-5, 5:-5] if padding == "valid" else np.s_[:]
    scores = backend.get(co.ssim(x, y, padding=padding, reduction="none"))
    np.testing.assert_array_equal(np.isnan(scores), distance[inside] <= 5)

    value, gradient = value_and_gradient(backend, *images, padding=padding)
    assert np.isnan(value)
    assert np.isnan(gradient[distance <= 5]).all()
    assert np.isfinite(gradient[distance > 10]).all()


def test_a_nan_stays_in_its_own_image(backend):
    x, y = noise_pair((3, 2, 15, 15))
    x[1, 1, 14, 14] = np.nan
    each = backend.get(co.ssim(backend.put(x), backend.put(y), reduction="image"))
    assert list(np.isnan(each)) == [False, True, False]


def test_the_taps_are_rounded_as_other_libraries_round_them(backend):
    """The sum of the taps shows in the mean of noise, which is near 0."""
    images = noise_pair((1, 2, 300, 400))
    expected = conv2d_ssim(*map(torch.from_numpy, images)).double().mean().item()
    assert abs(backend.get(co.ssim(*map(backend.put, images))) - expected) < 1e-7
