"""A scan as a value, and the arguments that it refuses."""

import copy
import pickle

import numpy as np
import pytest
import torch

import cupyops as co
from tests.images import noise
from tests.ops.projection.scans import KINDS, cone_vectors, random_scan

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ANGLES = np.array([0, 0.5, 1.5])


def test_it_prints_its_geometry():
    assert repr(co.Scan.fan((4, 6), ANGLES, 9, 20, 10, spacing=2, voxel=(1, 0.5))) == (
        "Scan.fan(shape=(4, 6), angles=<3 from 0 to 1.5>, detector=9, source_distance=20.0, "
        "detector_distance=10.0, spacing=2.0, offset=0.0, voxel=(1.0, 0.5))"
    )
    assert repr(co.Scan.from_vectors((2, 3, 4), cone_vectors(ANGLES, 9, 9), (5, 6))) == (
        "Scan.from_vectors(shape=(2, 3, 4), vectors=<3 views>, detector=(5, 6), beam='cone', "
        "voxel=(1.0, 1.0, 1.0))"
    )


def test_it_is_immutable_and_keeps_no_reference_to_the_angles():
    angles = ANGLES.copy()
    scan = co.Scan.parallel((4, 6), angles, 9)
    angles[0] = 3
    assert scan == co.Scan.parallel([4, 6], ANGLES.tolist(), np.int64(9), voxel=np.ones(2))
    assert scan != co.Scan.parallel((4, 6), angles, 9)
    with pytest.raises(AttributeError, match="immutable"):
        scan.angles = angles
    with pytest.raises(TypeError, match=r"Make a scan with Scan\.parallel"):
        co.Scan((4, 6), angles, 9)


def test_angles_as_users_hold_them(backend):
    held = (
        torch.tensor(ANGLES),
        ANGLES.astype(">f4"),
        ANGLES[::-1].copy()[::-1],
        backend.put(ANGLES),
    )
    assert len({co.Scan.parallel((4, 6), each, 9) for each in held}) == 1
    assert co.Scan.parallel((4, 6), range(3), 9) == co.Scan.parallel((4, 6), [0.0, 1, 2], 9)


@pytest.mark.parametrize("kind", KINDS)
def test_it_pickles_by_its_public_name(kind):
    scan = random_scan(kind, 1)[0]
    assert pickle.loads(stored := pickle.dumps(scan)) == copy.deepcopy(scan) == scan
    assert b"cupyops." not in stored


@pytest.mark.parametrize("kind", ["fan", "helical"])
@pytest.mark.parametrize("index", [slice(2, None, 3), [7, -1, 7], np.arange(13) % 4 == 0], ids=str)
def test_indexing_keeps_those_views(kind, index):
    scan, shape, _ = random_scan(kind, 2)
    expected = co.project(x := noise(shape), scan)[index]
    np.testing.assert_array_equal(co.project(x, scan[index]), expected)
    assert len(scan[index]) == len(expected)


def test_bad_indices():
    scan = co.Scan.parallel((4, 6), ANGLES, 9)
    for index in (1, [0.5]):
        with pytest.raises(TypeError, match="with a slice or an array of indices"):
            scan[index]
    for index in (slice(3, None), [], [False] * 3):
        with pytest.raises(ValueError, match="keeps no view"):
            scan[index]
    with pytest.raises(IndexError):
        scan[[3]]


def test_angles_that_look_like_degrees():
    with pytest.warns(UserWarning, match="span 179 radians, so they look like degrees") as caught:
        scan = co.Scan.parallel((4, 6), np.arange(180), 9)
    assert [each.filename for each in caught] == [__file__]
    assert len(pickle.loads(pickle.dumps(scan))[::2]) == 90  # with no second warning


FAN = {
    "shape": (40, 60),
    "angles": ANGLES,
    "detector": 9,
    "source_distance": 99,
    "detector_distance": 0,
}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"angles": [0, np.nan]}, ValueError, "angles must be finite, but that of view 1 is not"),
        ({"angles": [np.inf]}, ValueError, "angles must be finite"),
        ({"angles": 180}, ValueError, r"angles has shape \(\), but must list one for each view"),
        ({"angles": []}, ValueError, r"angles has shape \(0,\)"),
        ({"angles": [1j]}, TypeError, "angles has type complex128"),
        ({"source_distance": 25}, ValueError, r"In view 2 the source is inside .* \(20.0, 30.0\)"),
        ({"voxel": 9}, ValueError, "In view 0 the source is inside the volume"),
        ({"source_distance": -99}, ValueError, "source_distance=-99 must lie between"),
        ({"shape": (9, 40, 60)}, ValueError, r"must be \(H, W\).* For slices, give those of one"),
        ({"shape": (40, 0)}, ValueError, "integers from 1 to 1048576"),
        ({"detector": (9, 9)}, ValueError, r"detector=\(9, 9\) must be columns"),
        ({"detector": 9.5}, ValueError, "detector=9.5 must be columns"),
        ({"spacing": 0}, ValueError, "spacing=0 must lie between"),
        ({"offset": np.nan}, ValueError, "offset=nan must lie between"),
        ({"voxel": (1, 1, 1)}, ValueError, "must be one number, or one for each of 2 axes"),
    ],
)
def test_bad_circular_scans(change, error, message):
    with pytest.raises(error, match=message):
        co.Scan.fan(**FAN | change)


@pytest.mark.parametrize(
    ("columns", "value", "message"),
    [
        (slice(0, 3), 1, "In view 1 the source is inside the volume"),
        (slice(6, 9), 0, "In view 1 the rays do not cross the detector"),
        (slice(6, 12), 1, "In view 1 the rays do not cross the detector"),
        (4, np.nan, "vectors must be finite, but that of view 1 is not"),
    ],
)
def test_bad_vectors(columns, value, message):
    vectors = cone_vectors(ANGLES, 9, 9)
    vectors[1, columns] = value
    with pytest.raises(ValueError, match=message):
        co.Scan.from_vectors((4, 4, 4), vectors, (5, 6))


def test_vectors_for_two_dimensions():
    vectors = cone_vectors(ANGLES, 9, 9)
    with pytest.raises(ValueError, match=r"vectors has shape \(3, 6\), but needs a row of 12"):
        co.Scan.from_vectors((4, 4, 4), vectors[:, :6], (5, 6))


def test_arrays_that_do_not_fit(backend):
    fan, cone = co.Scan.fan(**FAN), co.Scan.cone((2, 3, 4), ANGLES, (5, 6), 9, 9)
    with pytest.raises(
        ValueError, match=r"x has shape \(60, 40\), which does not fit .* = \(40, 60\)"
    ):
        co.project(backend.put(noise((60, 40))), fan)
    with pytest.raises(
        ValueError, match=r"y has shape \(5, 3, 6\).*\(views, rows, columns\) = \(3, 5"
    ):
        co.backproject(backend.put(noise((5, 3, 6))), cone)
    with pytest.raises(ValueError, match=r"x has shape \(3, 4\), which does not fit"):
        co.project(backend.put(noise((3, 4))), cone)
    with pytest.raises(TypeError, match="y has type complex64"):
        co.fbp(backend.put(noise((3, 9), "complex64")), fan)
    with pytest.raises(TypeError, match=r"scan must be a cupyops\.Scan, not ndarray"):
        co.project(backend.put(noise((40, 60))), ANGLES)
