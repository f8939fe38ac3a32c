"""Seeded inputs, and ways to compare results."""

import numpy as np
from skimage import data

from cupyops.runtime.spec import numpy_dtype

# Views of an array of shape (3, 3, 30, 41).
VIEWS = {
    "slice": lambda a: a[:, 1:, 3:-2, 1:-4],
    "steps": lambda a: a[::2, :, ::2, ::3],
    "flips": lambda a: a[::-1, ::-1, ::-1, ::-1],
    "transpose": lambda a: a.transpose(1, 0, 3, 2),
    "channels last": lambda a: a.reshape(3, 30, 41, 3).transpose(0, 3, 1, 2),
    "batch last": lambda a: a.reshape(3, 30, 41, 3).transpose(3, 0, 1, 2),
    "unaligned": lambda a: a.ravel()[1:-1229].reshape(4, 2, 30, 41),
}


def noise(shape, dtype="float32", seed=0):
    """Uniform noise over the type's usual range."""
    values = np.random.default_rng(seed).random(shape)
    top = {"uint8": 255, "uint16": 65535, "int16": 4095}.get(dtype, 1)
    return (values * top).astype(numpy_dtype(dtype))


def noise_pair(shape, dtype="float32"):
    return noise(shape, dtype, 0), noise(shape, dtype, 1)


def photograph_pair(dtype="float32", name="astronaut"):
    """Part of a photograph as NCHW, and a noisy copy."""
    picture = np.atleast_3d(getattr(data, name)())[40:168, 150:290] / 255
    x = picture.transpose(2, 0, 1)[None]
    y = (x + np.random.default_rng(0).normal(0, 0.05, x.shape)).clip(0, 1)
    return x.astype(dtype), y.astype(dtype)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
