"""Resize gives Pillow's bytes, and its floats."""

import numpy as np
import PIL
import pytest
from PIL import Image
from skimage import data

import cupyops as co
from tests.images import noise

MODES = ["box", "bilinear", "hamming", "bicubic", "lanczos", "nearest"]
FIRST_PASS = None if int(PIL.__version__.split(".")[0]) >= 13 else "horizontal"


def pillow(image, size, mode):
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling[mode.upper()]))


def ours(backend, image, size, mode, first_pass=FIRST_PASS):
    layout = "HWC"[: image.ndim]
    return backend.get(
        co.resize(backend.put(image), size, mode=mode, first_pass=first_pass, layout=layout)
    )


@pytest.mark.sweep(6)
@pytest.mark.parametrize("source", ["noise", "photograph"])
@pytest.mark.parametrize("mode", MODES)
def test_bytes_on_random_shapes(backend, mode, source):
    """40 shapes of its own in each of these 12 cases. The emulator takes smaller ones."""
    rng = np.random.default_rng([MODES.index(mode), len(source)])
    largest = 60 if backend.name == "emulated" else 500
    picture = noise((512, 512, 3), "uint8") if source == "noise" else data.astronaut()
    for case in range(40):
        height, width, *size = rng.integers(1, largest, 4).tolist()
        if case % 10 == 9:
            size[case % 20 // 10] = (height, width)[case % 20 // 10]
        image = picture[-height:, :width, 0] if case % 2 else picture[-height:, :width]
        actual, expected = ours(backend, image, size, mode), pillow(image, size, mode)
        np.testing.assert_array_equal(actual, expected, f"{image.shape} to {size}")


@pytest.mark.parametrize("mode", MODES)
def test_noise_from_512_to_252(backend, mode):
    image = noise((512, 512), "uint8")
    expected = pillow(image, (252, 252), mode)
    np.testing.assert_array_equal(ours(backend, image, (252, 252), mode), expected)


@pytest.mark.parametrize(("shape", "size"), [((40, 3000), (9, 4)), ((3000, 40), (4, 9))])
def test_bytes_under_long_windows(backend, shape, size):
    image = noise((*shape, 3), "uint8")
    np.testing.assert_array_equal(
        ours(backend, image, size, "bicubic"), pillow(image, size, "bicubic")
    )


def test_first_pass_fixes_the_order(backend):
    image = noise((50, 60), "uint8")
    between = {"horizontal": (50, 33), "vertical": (21, 60)}
    results = {first: ours(backend, image, (21, 33), "lanczos", first) for first in between}
    for first, size in between.items():
        expected = pillow(pillow(image, size, "lanczos"), (21, 33), "lanczos")
        np.testing.assert_array_equal(results[first], expected)
    assert (results["horizontal"] != results["vertical"]).any()


def test_depth_goes_last_in_bytes(backend):
    volume = noise((9, 30, 20), "uint8")
    slices = np.stack([pillow(plane, (13, 27), "bicubic") for plane in volume])
    expected = pillow(slices.reshape(9, -1), (4, 13 * 27), "bicubic").reshape(4, 13, 27)
    options = {"mode": "bicubic", "layout": "DHW", "first_pass": FIRST_PASS}
    actual = backend.get(co.resize(backend.put(volume), (4, 13, 27), **options))
    np.testing.assert_array_equal(actual, expected)


def test_a_pil_image():
    image = Image.fromarray(data.astronaut())
    actual = co.resize(image, (100, 60), mode="lanczos", first_pass=FIRST_PASS)
    np.testing.assert_array_equal(actual, image.resize((60, 100), Image.Resampling.LANCZOS))


@pytest.mark.parametrize("size", [(17, 23), (140, 301), (150, 9), (1, 1)])
@pytest.mark.parametrize("mode", MODES)
def test_mode_f(backend, mode, size):
    image = noise((64, 97))
    np.testing.assert_allclose(
        ours(backend, image, size, mode), pillow(image, size, mode), atol=1e-5
    )
