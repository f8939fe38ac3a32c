"""`crop_resize` gives the bytes of Pillow, and the numbers of torchvision's chains."""

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

import cupyops as co
import cupyops.torch
from tests.images import noise
from tests.ops.crop_resize.oracle import by_pillow, chain, random_boxes, random_images
from tests.ops.resize.test_pillow import FIRST_PASS, MODES

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def assert_pillows(backend, images, size, mode, boxes=None, resized=None, flip=None):
    options = {"boxes": boxes, "resized": resized, "flip": flip, "mode": mode}
    there = [*map(backend.put, images)]
    actual = co.crop_resize(there, size, first_pass=FIRST_PASS, layout="HWC", **options)
    for i, (image, result) in enumerate(zip(images, backend.get(actual), strict=True)):
        each = [a[i] if isinstance(a, np.ndarray) else a for a in (boxes, resized, flip)]
        expected = chain(image, size, *each, mode, by_pillow)
        np.testing.assert_array_equal(result, expected, f"{image.shape}, {each} to {size}")


@pytest.mark.parametrize("mode", MODES)
def test_bytes_of_random_images_and_boxes(backend, mode):
    """On a GPU, 180 images in each of these six cases."""
    random = np.random.default_rng(MODES.index(mode))
    count, largest = {"cuda": (30, 700), "cpu": (5, 200), "emulated": (3, 90)}[backend.name]
    for call in range(6):
        images, boxes = random_images(random, count, largest)
        size = tuple(random.integers(1, largest // 2, 2).tolist())
        resized = [None, random.integers(1, largest, (count, 2)), min(size[0], 12)][call % 3]
        assert_pillows(backend, images, size, mode, boxes, resized, random.random(count) < 0.5)


@pytest.mark.parametrize("channels", [1, 2, 4, 6])
def test_any_channels(backend, channels):
    images, boxes = random_images(np.random.default_rng(channels), 3, 70, channels)
    assert_pillows(backend, images, (19, 37), "bicubic", boxes)


def test_long_windows_and_halved_tiles(backend):
    images = [noise(shape, "uint8") for shape in ((30, 3000, 3), (3000, 30, 3), (700, 800, 3))]
    assert_pillows(backend, images, (9, 40), "bicubic")


@pytest.mark.parametrize("resized", range(6, 17))
def test_the_window_rounds_halves_to_even_and_pads_less_before(backend, resized):
    assert_pillows(
        backend, [noise((23, 18, 3), "uint8")], (11, 10), "lanczos", None, (resized,) * 2
    )


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
@pytest.mark.parametrize("kind", ["RGB", "L", "RGBA", "LA", "CMYK", "F"])
def test_pil_images(kind, mode):
    pictures = [Image.fromarray(noise((n, 40, 4), "uint8")).convert(kind) for n in (50, 31)]
    boxes, flips = [(3, 4, 40, 30), (0, 9, 31, 20)], [True, False]
    options = {"boxes": boxes, "flip": flips, "mode": mode, "first_pass": FIRST_PASS}
    actual = co.crop_resize(pictures, (12, 17), **options)
    for picture, (top, left, h, w), flip, result in zip(
        pictures, boxes, flips, actual, strict=True
    ):
        crop = picture.crop((left, top, left + w, top + h))
        expected = np.asarray(crop.resize((17, 12), Image.Resampling[mode.upper()]))
        np.testing.assert_allclose(result[:, ::-1] if flip else result, expected, 0, 1e-4)


def test_bytes_are_normalised_in_float32(backend):
    image = np.arange(256, dtype="uint8").repeat(3).reshape(1, 16, 16, 3)
    actual = co.crop_resize(backend.put(image), 16, mean=MEAN, std=STD, layout="NHWC")
    expected = (image / np.float32(255) - np.float32(MEAN)) / np.float32(STD)
    np.testing.assert_array_equal(backend.get(actual), expected, strict=True)


@pytest.mark.parametrize("recipe", ["training", "evaluation", "CLIP", "letterbox"])
def test_torchvisions_chains(device, recipe):
    transforms = pytest.importorskip("torchvision.transforms")
    steps = transforms.functional
    photographs = data.astronaut()[:301], data.chelsea()[:, :237], data.coffee()
    sides = np.array([each.shape[:2] for each in photographs])
    boxes, flips = random_boxes(np.random.default_rng(0), sides).tolist(), [True, False, True]
    fitted = (sides * 224 / sides.max(1, keepdims=True)).round().astype(int).tolist()
    bicubic = transforms.InterpolationMode.BICUBIC

    def training(picture, i):
        crop = steps.resized_crop(picture, *boxes[i], [224, 224])
        return steps.hflip(crop) if flips[i] else crop

    options, resize = {
        "training": ({"boxes": boxes, "flip": flips}, training),
        "evaluation": ({"resized": 256}, lambda p, i: steps.resize(p, 256)),
        "CLIP": ({"resized": 224, "mode": "bicubic"}, lambda p, i: steps.resize(p, 224, bicubic)),
        "letterbox": ({"resized": fitted}, lambda p, i: steps.resize(p, fitted[i])),
    }[recipe]
    finish = transforms.Compose(
        [transforms.CenterCrop(224), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    )
    expected = [finish(resize(Image.fromarray(p), i)) for i, p in enumerate(photographs)]
    images = [torch.tensor(each, device=device).permute(2, 0, 1) for each in photographs]
    actual = cupyops.torch.crop_resize(
        images, 224, mean=MEAN, std=STD, first_pass=FIRST_PASS, **options
    )
    assert torch.equal(actual.cpu(), torch.stack(expected))
