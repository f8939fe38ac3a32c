"""Checks a backend's SSIM against the NumPy definition in float64."""

import numpy as np

import cupyops as co
from tests.images import noise, relative_error

# How far the result, and a gradient relative to its norm, may be off in each type.
VALUE_TOLERANCE = {"float64": 1e-10, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
GRADIENT_TOLERANCE = {"float64": 1e-10, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def in_float64(image, data_range):
    top = {"uint8": 255, "uint16": 65535}.get(image.dtype.name, 1) if data_range is None else 1
    return image.astype(np.float64) / top


def assert_matches_definition(backend, x, y, wrt=(0,), function=co.ssim, **options):
    """The arrays are on the backend. The value is checked both with and without gradients."""
    exact = [in_float64(backend.get(image), options.get("data_range")) for image in (x, y)]
    on_host = {"mask": backend.get(options["mask"])} if "mask" in options else {}
    expected, expected_pullback = co.vjp(function, *exact, wrt=wrt or (0,), **options | on_host)
    results = [function(x, y, **options)]
    if wrt:
        result, pullback = co.vjp(function, x, y, wrt=wrt, **options)
        results.append(result)
        # Large enough to keep the gradients of a mean clear of float16's smallest numbers.
        size = 1 if options.get("reduction") == "none" else exact[0].size
        size *= options.get("data_range") or 1
        upstream = np.asarray((noise(result.shape, seed=2) + 0.5) * size).astype(result.dtype)
        gradients = pullback(backend.put(upstream))
        for i, actual, right in zip(wrt, gradients, expected_pullback(upstream), strict=True):
            assert actual.dtype == (x, y)[i].dtype
            assert (
                relative_error(backend.get(actual), right) < GRADIENT_TOLERANCE[actual.dtype.name]
            )
    for result in results:
        assert result.shape == expected.shape
        error = np.abs(backend.get(result).astype(np.float64) - expected)
        # A single score in float32 carries the cancellation of its own window, which means average.
        error = np.sqrt(np.mean(error**2)) if options.get("reduction") == "none" else error.max()
        assert error < VALUE_TOLERANCE[result.dtype.name]
