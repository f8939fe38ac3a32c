"""What lies only in windows whose mask is 0 has no effect, even if it is not finite."""

import numpy as np
import pytest

import cupyops as co
from tests.images import noise_pair


@pytest.mark.sweep(5)
@pytest.mark.parametrize("filler", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("function", "shape", "options"),
    [
        (co.ssim, (30, 40), {}),
        (co.ssim, (30, 40), {"reduction": "none", "padding": "valid"}),
        (co.l1_ssim_loss, (30, 40), {"padding": "reflect"}),
        (co.l1_ssim_loss, (90,), {"reduction": "none"}),
        (co.l1_ssim_loss, (12, 13, 14), {"layout": "DHW"}),
    ],
)
def test_a_hole_under_the_mask(backend, function, shape, options, filler):
    clean, mask = noise_pair(shape), np.ones(shape, bool)
    holed = [image.copy() for image in clean]
    holed[0][(slice(5, 7),) * len(shape)] = holed[1][(slice(6, 8),) * len(shape)] = filler
    mask[(slice(3, 10),) * len(shape)] = False
    options = {"window": 5, "mask": backend.put(mask), **options}

    def outcome(images):
        arrays = [*map(backend.put, images)]
        result, pullback = co.vjp(function, *arrays, wrt=(0, 1), **options)
        return [*map(backend.get, (function(*arrays, **options), result, *pullback(1)))]

    for actual, expected in zip(outcome(holed), outcome(clean), strict=True):
        assert np.isfinite(actual).all()
        np.testing.assert_array_equal(actual, expected)


def test_a_nan_in_a_window_that_counts_still_shows(backend):
    (x, y), mask = noise_pair((30, 40)), np.ones((30, 40), bool)
    x[5, 5], mask[5, 5] = np.nan, False
    assert np.isnan(backend.get(co.ssim(*map(backend.put, (x, y)), mask=backend.put(mask))))
