"""Windows so tall that the gradient takes three passes, and planes that are mostly padding."""

import numpy as np
import pytest

import cupyops as co
from tests.images import noise, noise_pair
from tests.ops.ssim.oracle import assert_matches_definition

TALL = {"window": (41, 5), "sigma": (9, 1), "layout": "NHWC"}


def similar_pair(shape, dtype="float32"):
    x, other = noise_pair(shape, dtype)
    return x, (x + other) / 2


@pytest.mark.sweep(3)
@pytest.mark.parametrize("padding", ["same", "valid", "reflect"])
@pytest.mark.parametrize(
    ("function", "options", "wrt"),
    [
        (co.ssim, {"reduction": "none"}, (0, 1)),
        (co.ssim, {"reduction": "image", "luma": True}, (1,)),
        (co.l1_ssim_loss, {}, (0,)),
        (co.l1_ssim_loss, {"masking": "zero"}, (0, 1)),
    ],
)
def test_a_tall_window_under_a_mask(backend, function, options, wrt, padding):
    x, y = map(backend.put, similar_pair((2, 95, 140, 3)))
    mask = backend.put(noise((2, 95, 140, 1)) > 0.2)
    assert_matches_definition(
        backend, x, y, wrt, function, mask=mask, padding=padding, **options, **TALL
    )


def test_a_tall_window_in_ms_ssim(backend):
    x, y = map(backend.put, similar_pair((2, 87, 21, 2)))
    assert_matches_definition(backend, x, y, function=co.ms_ssim, weights=(0.4, 0.6), **TALL)


@pytest.mark.parametrize("function", [co.ssim, co.l1_ssim_loss])
def test_every_small_height_far_from_zero(backend, function):
    """The filters start full of padding, which an offset makes other than 0."""
    for height in range(1, 20):
        offsets = np.array([0, 50, -7]).reshape(3, 1, 1)
        x, y = (backend.put(a + offsets) for a in similar_pair((3, height, 16), "float64"))
        assert_matches_definition(backend, x, y, function=function, layout="NHW", data_range=1)
