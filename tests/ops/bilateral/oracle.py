"""Checks a backend's bilateral filter against the NumPy definition in float64."""

import numpy as np

import cupyops as co
from tests.images import noise, relative_error

TOLERANCE = {"float64": 1e-11, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
# A sigma's gradient is a sum whose terms cancel, so it is held less tightly.
SIGMA_TOLERANCE = {"float64": 1e-10, "float32": 1e-4}


def assert_matches_definition(backend, images, spatial, range_, wrt=None, **options):
    """`images` are x and the guide, or x alone, on the backend. By default all has a gradient."""
    function = co.joint_bilateral if len(images) == 2 else co.bilateral
    wrt = tuple(range(len(images) + 2)) if wrt is None else wrt
    exact = [backend.get(image).astype(np.float64) for image in images]
    expected, pullback = co.vjp(function, *exact, spatial, range_, wrt=wrt or (0,), **options)

    result = function(*images, spatial, range_, **options)
    assert result.dtype == images[0].dtype
    assert relative_error(backend.get(result), expected) < TOLERANCE[result.dtype.name]
    if not wrt:
        return
    # Under noise alone, a sigma's gradient would be a sum of mean 0, and could be 0 by chance.
    detail = (exact[0] - exact[0].mean()) / np.ptp(exact[0])
    upstream = (noise(result.shape, seed=2) - 0.3 + detail).astype(result.dtype)
    again, actual_pullback = co.vjp(function, *images, spatial, range_, wrt=wrt, **options)
    np.testing.assert_array_equal(*(backend.get(a).astype(np.float64) for a in (again, result)))
    real = "float64" if any(image.dtype == np.float64 for image in images) else "float32"
    gradients = actual_pullback(backend.put(upstream))
    for i, actual, right in zip(wrt, gradients, pullback(upstream), strict=True):
        if i < len(images):
            assert actual.dtype == images[i].dtype
            assert relative_error(backend.get(actual), right) < TOLERANCE[actual.dtype.name]
        else:
            assert relative_error(actual, right) < SIGMA_TOLERANCE[real]
