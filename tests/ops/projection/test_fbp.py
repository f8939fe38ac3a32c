"""Filtered backprojection of exact line integrals, and against scikit-image."""

import numpy as np
import pytest
from skimage.transform import iradon, radon

import cupyops as co
from tests.images import noise, relative_error
from tests.ops.projection.scans import chords, cone_vectors, coordinates, lines

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FAN = 2 * np.arctan(36 / 100)  # the detector's angle, as the source sees it
UNEVEN = (
    np.linspace(0, 1, 110, endpoint=False)
    + np.sin(np.linspace(0, 4 * np.pi, 110, endpoint=False)) / 25
)

ANGLES = {
    "a turn": np.arange(96) * np.pi / 48,
    "a short scan": 1 + np.linspace(0, np.pi + FAN, 70),
    "a short scan, clockwise": -np.linspace(0, 1.6 * np.pi, 80),
    "a turn and a half": np.linspace(0, 3 * np.pi, 140),
    "uneven and shuffled": np.random.default_rng(0).permutation(2 * np.pi * UNEVEN),
}


def scanned_ball(beam, angles, centre):
    """Return a scan, the integrals of a ball of value 3, and the inner 80% of its central slice."""
    voxel, radius, rows = np.array([1, 0.9, 1.1]), 12, 7 if beam == "cone" else 1
    shape, options = (3, 44, 36), {"spacing": 1.1, "offset": 0.7}
    vectors = cone_vectors(angles, 60, 40, (1.1, 1.1), (0.7 * (beam == "cone"), 0.7))
    y = 3 * chords(*lines(vectors, (rows, 64), beam != "parallel"), (0, *centre), radius)
    inner = np.linalg.norm(coordinates(shape[1:], voxel[1:]) - centre, axis=-1) < 0.8 * radius
    if beam == "cone":
        return co.Scan.cone(shape, angles, (rows, 64), 60, 40, voxel=voxel, **options), y, inner
    distances = (60, 40) if beam == "fan" else ()
    scan = getattr(co.Scan, beam)(shape[1:], angles, 64, *distances, voxel=voxel[1:], **options)
    return scan, y[:, 0], inner


@pytest.mark.parametrize("beam", ["parallel", "fan", "cone"])
@pytest.mark.parametrize("angles", ANGLES.values(), ids=ANGLES)
@pytest.mark.parametrize("centre", [(0, 0), (5, -4)], ids=["centred", "aside"])
def test_a_uniform_ball_has_its_value(backend, beam, angles, centre):
    scan, y, inner = scanned_ball(beam, angles, centre)
    volume = backend.get(co.fbp(backend.put(y.astype("float32")), scan))
    values = (volume[1] if beam == "cone" else volume)[inner]
    assert values.mean() == pytest.approx(3, 0.01)
    assert values.std() < 0.03  # A wrong weight would show as a slope.


@pytest.mark.parametrize("end", [False, True])
def test_half_a_turn_of_parallel_rays(backend, end):
    scan, y, inner = scanned_ball("parallel", np.linspace(0, np.pi, 45, endpoint=end), (5, -4))
    assert backend.get(co.fbp(backend.put(y), scan))[inner].mean() == pytest.approx(3, 0.003)


def test_a_cylinder_has_its_value_in_every_slice(backend):
    """FDK is exact for what does not change along z."""
    angles = ANGLES["a turn"]
    y = chords(*lines(cone_vectors(angles, 40, 0), (41, 41), True), 0, np.array([1e6, 12, 12]))
    volume = backend.get(
        co.fbp(backend.put(y), co.Scan.cone((25, 11, 11), angles, (41, 41), 40, 0))
    )
    np.testing.assert_allclose(volume, 1, 0.01)


@pytest.mark.parametrize("name", ["ramp", "shepp-logan", "cosine", "hamming", "hann"])
def test_scikit_images_filters(backend, name):
    """Its images are ours upside down, and its sinograms have the columns first."""
    degrees, y = np.arange(40) * 4.5, noise((40, 61), "float64")
    expected = iradon(y.T, degrees, 41, name, circle=False)[::-1]
    actual = co.fbp(
        backend.put(y), co.Scan.parallel((41, 41), np.deg2rad(degrees), 61), filter=name
    )
    assert relative_error(backend.get(actual), expected) < 1e-12


def test_scikit_images_projection():
    x = np.exp(-((coordinates((41, 41)) - (4, -7)) ** 2).sum(-1) / 30)
    degrees = np.arange(0, 180, 11.0)
    expected = radon(x[::-1], degrees, circle=False).T
    scan = co.Scan.parallel(x.shape, np.deg2rad(degrees), 58, offset=-0.5)  # Its centre is 58 // 2.
    actual = co.project(x, scan)
    assert relative_error(actual, expected) < 0.01


@pytest.mark.parametrize(
    ("angles", "message"),
    [
        (np.linspace(0, np.pi, 40), "covers 3.222 radians, but its fan needs π plus 0.6"),
        (np.linspace(4, 9, 200) % (2 * np.pi), "a gap of 1.283 radians.*numpy.unwrap"),
    ],
)
def test_scans_that_get_a_warning(backend, angles, message):
    scan, y, _ = scanned_ball("fan", angles, (0, 0))
    with pytest.warns(UserWarning, match=message):
        co.fbp(backend.put(y), scan)


def test_what_fbp_refuses(backend):
    y, angles = backend.put(noise((2, 3, 4))), [0.0, 1]
    with pytest.raises(ValueError, match="fbp needs a circular scan, but this one is from vectors"):
        co.fbp(y, co.Scan.from_vectors((5, 5, 5), cone_vectors(angles, 9, 9), (3, 4)))
    with pytest.raises(ValueError, match="fbp needs views at two angles or more"):
        co.fbp(y, co.Scan.parallel((5, 5), [1, 1, 1], 4))
    with pytest.raises(ValueError, match="filter='ram-lak' is not one of 'ramp', 'shepp-logan'"):
        co.fbp(y, co.Scan.parallel((5, 5), [0, 1, 2], 4), filter="ram-lak")
