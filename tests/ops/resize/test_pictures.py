"""A PIL image of any mode resizes to Pillow's bytes."""

import numpy as np
import pytest
from PIL import Image

import cupyops as co
import cupyops.dask
from tests.ops.resize.test_pillow import FIRST_PASS, MODES

EIGHT_BITS = ["L", "LA", "La", "RGB", "RGBA", "RGBa", "RGBX", "CMYK", "YCbCr", "LAB", "HSV"]


def picture(mode, size=(23, 17)):
    random = np.random.default_rng(0)
    if mode == "F":
        return Image.fromarray(random.random(size[::-1], "float32"))
    return Image.frombytes(mode, size, random.bytes(4 * size[0] * size[1]))


@pytest.mark.parametrize("filter_", MODES)
@pytest.mark.parametrize("mode", [*EIGHT_BITS, "I;16", "I;16L", "F"])
def test_every_mode(mode, filter_):
    image = picture(mode)
    for size in [(9, 11), (40, 31), (17, 8), (2, 22), (17, 23)]:
        expected = np.asarray(image.resize(size[::-1], Image.Resampling[filter_.upper()]))
        actual = co.resize(image, size, mode=filter_, first_pass=FIRST_PASS)
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("mode", ["I;16B", "I;16N"])
def test_the_byte_order_of_a_mode_changes_no_value(mode):
    image = picture(mode)
    native = Image.fromarray(np.asarray(image).astype("uint16"))
    np.testing.assert_array_equal(co.resize(image, (9, 11)), co.resize(native, (9, 11)))


@pytest.mark.parametrize("resize", [co.resize, cupyops.dask.resize], ids=["arrays", "dask"])
@pytest.mark.parametrize(
    "options", [{"size": 5}, {"scale_factor": 0.7, "antialias": False, "layout": "hwc"}]
)
def test_transparent_black_does_not_darken_an_edge(resize, options):
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[:, :4] = 255
    result = np.asarray(resize(Image.fromarray(pixels), **options))
    alpha = result[..., 3]
    assert ((alpha > 0) & (alpha < 255)).any()
    assert (result[alpha > 0, :3] == 255).all()
