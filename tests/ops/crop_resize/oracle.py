"""One image at a time through Pillow, or through `resize`, and random calls to compare."""

import numpy as np

import cupyops as co
from tests.images import noise
from tests.ops.resize.test_pillow import FIRST_PASS, pillow


def random_boxes(random, sides):
    lengths = random.integers(1, np.add(sides, 1))
    return np.hstack([random.integers(0, np.subtract(sides, lengths) + 1), lengths])


def random_images(random, count, largest, channels=3, dtype="uint8"):
    """A list of HWC images, and a box for each."""
    sides = random.integers(1, largest, (count, 2))
    images = [noise((*each, channels), dtype, random.integers(2**31)) for each in sides]
    return images, random_boxes(random, sides)


def by_pillow(crop, size, mode):
    planes = np.moveaxis(crop, -1, 0)
    if FIRST_PASS:  # Pillow 12.2 and 12.3 would go down first on a very tall crop.
        planes = [pillow(plane, (len(plane), size[1]), mode) for plane in planes]
    return np.stack([pillow(plane, size, mode) for plane in planes], -1)


def by_resize(crop, size, mode, **options):
    return co.resize(crop, size, mode=mode, layout="HWC", **options)


def chain(image, size, box=None, resized=None, flip=False, mode="bilinear", resize=by_resize):
    """An HWC image, up to its normalisation."""
    if box is not None:
        top, left, height, width = box
        image = image[top : top + height, left : left + width]
    if np.ndim(resized) == 0 and resized is not None:
        resized = [int(resized * side / min(image.shape[:2])) for side in image.shape[:2]]
    image = resize(image, tuple(map(int, size if resized is None else resized)), mode)
    for axis, wanted in enumerate(size):
        spare, pads = image.shape[axis] - wanted, [(0, 0)] * 3
        if spare >= 0:
            image = image.take(round(spare / 2) + np.arange(wanted), axis)
        else:
            pads[axis] = -spare // 2, (1 - spare) // 2
            image = np.pad(image, pads)
    return image[:, ::-1] if flip else image
