"""Data at any offset and scale, values that are not finite, and the limits of the sigmas."""

import numpy as np
import pytest

import cupyops as co
from tests.images import noise, noise_pair, relative_error
from tests.ops.bilateral.oracle import assert_matches_definition

SHAPE = (20, 40)


def test_a_guide_far_from_zero(backend):
    x, guide = noise_pair(SHAPE)
    images = [backend.put(x), backend.put(100 + np.float32(0.01) * guide)]
    assert_matches_definition(backend, images, 1.0, 0.003)


def test_an_image_far_from_zero_is_right_to_its_last_bit(backend):
    x = 1000 + noise(SHAPE)
    expected = co.bilateral(x.astype(np.float64), 1, 0.3)
    error = backend.get(co.bilateral(backend.put(x), 1, 0.3)) - expected
    assert np.abs(error).max() < 0.51 * np.spacing(np.float32(1000))


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_any_scale(backend, scale, joint):
    images = [backend.put(np.float32(scale) * image) for image in noise_pair(SHAPE)[: 1 + joint]]
    assert_matches_definition(backend, images, 1.0, 0.3 * scale)


def test_thousands_of_taps_keep_a_constant(backend):
    x, guide = np.full((45, 70), 65535, np.float32), noise((45, 70))
    result = co.joint_bilateral(backend.put(x), backend.put(guide), 12, 0.3, radius=32)
    assert np.abs(backend.get(result) - 65535).max() < 0.1


@pytest.mark.parametrize(("spatial", "range_"), [(1e-25, 1), (1, 1e-12)])
def test_a_tiny_sigma_changes_nothing(backend, spatial, range_):
    x = noise(SHAPE)
    np.testing.assert_array_equal(backend.get(co.bilateral(backend.put(x), spatial, range_)), x)


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("point", [(0, 0), (10, 31), (19, 39)])
def test_a_nan_spoils_only_the_windows_that_hold_it(backend, which, point):
    images = noise_pair(SHAPE)
    clean = backend.get(co.joint_bilateral(*map(backend.put, images), 1, 0.3))
    images[which][point] = np.nan
    result, pullback = co.vjp(co.joint_bilateral, *map(backend.put, images), 1, 0.3, wrt=(1, 3))
    distance = np.abs(np.indices(SHAPE) - np.reshape(point, (2, 1, 1))).max(axis=0)
    np.testing.assert_array_equal(backend.get(result), np.where(distance <= 2, np.nan, clean))
    gradient, range_ = pullback(1)
    np.testing.assert_array_equal(np.isnan(backend.get(gradient)), distance <= 4)
    assert np.isnan(range_)


def test_a_fill_value_in_the_guide_is_an_edge(backend):
    x, guide = noise_pair(SHAPE)
    guide[:, 20:] = 1e30
    result = backend.get(co.joint_bilateral(backend.put(x), backend.put(guide), 1, 0.3))
    expected = co.joint_bilateral(x[:, :20], guide[:, :20], 1, 0.3)
    assert relative_error(result[:, :20], expected) < 1e-6


@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("sigmas", [(0, 1), (1, 0), (np.nan, 1), (1, np.nan)])
def test_a_bad_sigma_that_the_host_does_not_see_gives_nan(backend, sigmas):
    inputs = [backend.put(a) for a in (noise(SHAPE), *np.float32(sigmas))]
    assert np.isnan(backend.get(co.bilateral(*inputs, radius=2))).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("tiny", [1e-25, -1e-50, 1e-300])
@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("is_array", [False, True])
def test_a_vanishing_sigma_gives_the_image_and_its_gradients(backend, dtype, tiny, which, is_array):
    x, sigmas = 1e9 * noise(SHAPE, dtype), [1.0, 3e8]
    sigmas[which] = backend.put(tiny) if is_array else tiny
    result, pullback = co.vjp(co.bilateral, backend.put(x), *sigmas, wrt=(0, 1, 2))
    np.testing.assert_array_equal(backend.get(result), x)
    by_x, *by_sigmas = pullback(1)
    np.testing.assert_array_equal(backend.get(by_x), 1)
    assert np.isfinite([float(gradient) for gradient in by_sigmas]).all()
