"""Seeded inputs, and ways to compare results."""

import numpy as np
from skimage import data

from cupyops.runtime.spec import numpy_dtype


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
