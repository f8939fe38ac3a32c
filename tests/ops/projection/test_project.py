"""Projection against other implementations and exact integrals, and its transpose."""

from pathlib import Path

import numpy as np
import pytest
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

import cupyops as co
from tests.images import VIEWS, noise, relative_error
from tests.ops.projection.scans import (
    CIRCULAR,
    KINDS,
    chords,
    cone_vectors,
    coordinates,
    lines,
    random_scan,
)

ANGLES = np.array([0, 0.3, np.pi / 4, 1.2, np.pi / 2, 2.5, 4.0, 5.9])


def test_astras_numbers(backend):
    golden = np.load(Path(__file__).parents[2] / "data/ct_parallel.npz")
    scan = co.Scan.parallel(golden["x"].shape, golden["angles"], 45, spacing=golden["spacing"])
    actual = backend.get(co.project(backend.put(golden["x"]), scan))
    np.testing.assert_allclose(actual, golden["y"], atol=2e-5 * abs(golden["y"]).max())


def scan_and_lines(beam):
    """Return a scan with offsets and unequal voxels, its samples' places, and its rays."""
    shape, voxel = (40, 56, 44), np.array([1.1, 0.8, 1])
    spacing, offset, detector = (3, 2.5), (2, -3), (15, 31)
    vectors = cone_vectors(ANGLES, 70, 40, spacing, offset)
    if beam == "cone":
        scan = co.Scan.cone(
            shape, ANGLES, detector, 70, 40, spacing=spacing, offset=offset, voxel=voxel
        )
    elif beam.startswith("tilted"):
        vectors = (vectors.reshape(-1, 4, 3) @ Rotation.random(8, 0).as_matrix()).reshape(-1, 12)
        scan = co.Scan.from_vectors(shape, vectors, detector, beam=beam.split()[1], voxel=voxel)
    else:
        options = {"spacing": spacing[1], "offset": offset[1], "voxel": voxel[1:]}
        distances = (70, 40) if beam == "fan" else ()
        scan = getattr(co.Scan, beam)(shape[1:], ANGLES, detector[1], *distances, **options)
        vectors = cone_vectors(ANGLES, 70, 40, spacing, (0, offset[1]))
        rays = lines(vectors, (1, detector[1]), beam == "fan")
        return scan, coordinates(shape[1:], voxel[1:]), *[each[:, 0, :, 1:] for each in rays]
    return scan, coordinates(shape, voxel), *lines(vectors, detector, beam.endswith("cone"))


BEAMS = ["parallel", "fan", "cone", "tilted cone", "tilted parallel"]


@pytest.mark.parametrize("beam", BEAMS)
def test_the_integrals_of_a_gaussian(backend, beam):
    scan, places, points, directions = scan_and_lines(beam)
    centre, width = np.array([1, -2, 3])[-places.shape[-1] :], 5
    x = np.exp(-((places - centre) ** 2).sum(-1) / (2 * width**2))
    distances = ((points - centre) ** 2).sum(-1) - ((points - centre) * directions).sum(-1) ** 2
    expected = np.sqrt(2 * np.pi) * width * np.exp(-distances / (2 * width**2))
    # Linear interpolation is off by up to an eighth of the second derivative, on each axis.
    actual = backend.get(co.project(backend.put(x), scan))
    np.testing.assert_allclose(actual, expected, atol=2 * 1.1**2 / (8 * width**2) * expected.max())


@pytest.mark.parametrize("beam", BEAMS)
def test_the_integrals_of_an_ellipse(backend, beam):
    scan, places, points, directions = scan_and_lines(beam)
    centre, radii = (np.array(each)[-places.shape[-1] :] for each in ([1, -2, 3], [13, 18, 15]))
    scaled = np.linalg.norm((places - centre) / radii, axis=-1)
    x = (0.5 + (1 - scaled) * radii.mean()).clip(
        0, 1
    )  # about the part of each voxel that is inside
    actual = backend.get(co.project(backend.put(x), scan))
    expected = chords(points, directions, centre, radii)
    through = expected > 1.4 * radii.mean()  # Rays that graze it see its voxels' edges.
    assert through.sum() > 50
    np.testing.assert_allclose(actual[through], expected[through], 0.02)
    assert not actual[chords(points, directions, centre, radii + 2.5) == 0].any()


@pytest.mark.parametrize("beam", BEAMS)
def test_josephs_method_ray_by_ray(beam):
    scan, places, points, directions = scan_and_lines(beam)
    x, axes = noise(places.shape[:-1], "float64"), places.shape[-1]
    corner, voxel = places[(0,) * axes], places[(1,) * axes] - places[(0,) * axes]
    actual = co.project(x, scan).ravel()
    for ray in range(0, actual.size, 7):
        start, step = (
            (points.reshape(-1, axes)[ray] - corner) / voxel,
            directions.reshape(-1, axes)[ray] / voxel,
        )
        main = abs(step).argmax()
        samples = start + (np.arange(x.shape[main])[:, None] - start[main]) * step / step[main]
        total = map_coordinates(x, samples.T, order=1, mode="grid-constant").sum()
        assert actual[ray] == pytest.approx(total / abs(step[main]), abs=1e-10)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_tie_goes_to_the_later_axis(backend, dtype):
    """cos and sin of 45° differ by a rounding, and a sloping ray depends on its main axis."""
    x, angles = backend.put(noise((9, 8, 9), dtype)), np.arange(1, 8, 2) * np.pi / 4
    nearer_to_x = angles + 1e-4 * np.array([1, -1, 1, -1])
    at_tie, to_x, to_y = (
        backend.get(co.project(x, co.Scan.cone((9, 8, 9), each, (9, 1), 12, 0)))
        for each in (angles, nearer_to_x, 2 * angles - nearer_to_x)
    )
    assert abs(at_tie - to_x).max() < 2e-3 < 2e-2 < abs(at_tie - to_y).max()


PAIRS = [*[(co.project, kind) for kind in KINDS], *[(co.fbp, kind) for kind in CIRCULAR]]


@pytest.mark.sweep(30)
@pytest.mark.parametrize(
    ("function", "kind"), PAIRS, ids=lambda each: getattr(each, "__name__", each)
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5)])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.filterwarnings("ignore:This scan covers")
def test_a_dot_test_and_the_definition(backend, function, kind, dtype, tolerance, seed):
    scan, volume, sinogram = random_scan(kind, seed, is_near=function is co.project)
    batch = [(), (3,), (), (17,)][seed % 4] if len(volume) == 2 else [(), (2,)][seed % 2]
    shapes = (volume, sinogram) if function is co.project else (sinogram, volume)
    x, y = (noise((*batch, *shape), dtype, i) - 0.5 for i, shape in enumerate(shapes))
    result, pullback = co.vjp(function, backend.put(x), scan)
    there, back = (backend.get(each).astype("f8") for each in (result, *pullback(backend.put(y))))
    assert there.any()
    scale = np.linalg.norm(there) * np.linalg.norm(y) / np.sqrt(y.size)  # the usual size of the sum
    assert abs(np.vdot(there, y) - np.vdot(x, back)) < tolerance * scale
    expected, exact_pullback = co.vjp(function, x.astype("f8"), scan)
    assert relative_error(there, expected) < tolerance
    assert relative_error(back, exact_pullback(y.astype("f8"))[0]) < tolerance
    if function is co.project:
        np.testing.assert_array_equal(backend.get(co.backproject(backend.put(y), scan)), back)


@pytest.mark.parametrize("rows", [(), (3,)], ids=["fan", "cone"])
@pytest.mark.filterwarnings("ignore:This scan covers")
def test_a_source_whose_own_plane_cuts_the_volume(backend, rows):
    fan = co.Scan.fan((6, 60), [0.2, -0.1, 3.0], 101, 4, 1, spacing=3)
    cone = co.Scan.cone((5, 6, 60), [0.2, -0.1, 3.0], (3, 101), 4, 1, spacing=(0.7, 3))
    scan = cone if rows else fan
    x, y = noise((5, 6, 60), "float64"), noise((3, *rows, 101), "float64")
    for function, source in ((co.project, x), (co.backproject, y), (co.fbp, y)):
        assert (
            relative_error(backend.get(function(backend.put(source), scan)), function(source, scan))
            < 1e-12
        )


@pytest.mark.parametrize("spacing", [0.1, 7])
@pytest.mark.parametrize("rows", [(), (41,)], ids=["fan", "cone"])
def test_pixels_much_finer_or_coarser_than_voxels(backend, spacing, rows):
    shape, make = (*[3] * len(rows), 18, 21), co.Scan.cone if rows else co.Scan.fan
    scan = make(shape, np.arange(9) * np.pi / 4.5, (*rows, 300), 60, 0, spacing=spacing)
    y = noise((9, *rows, 300), "float64")
    for function in (co.backproject, co.fbp):
        assert (
            relative_error(backend.get(function(backend.put(y), scan)), function(y, scan)) < 1e-12
        )


@pytest.mark.parametrize("row_step", [0.21, -0.21, 1])
@pytest.mark.parametrize("beam", ["cone", "parallel"])
def test_a_shadow_that_is_taller_and_wider_than_the_stage(backend, beam, row_step):
    vectors = cone_vectors(np.arange(9) * 0.8, 90, 0, (row_step, 0.3))
    vectors[:, 2] = 9  # The rays descend, or climb if they are parallel.
    scan = co.Scan.from_vectors((19, 17, 18), vectors, (101, 90), beam=beam)
    y = noise((9, 101, 90))
    result = backend.get(co.backproject(backend.put(y), scan))
    assert relative_error(result, co.backproject(y.astype("f8"), scan)) < 1e-5


def test_a_distant_source_in_any_unit_keeps_its_digits(backend):
    x = noise((30, 41))
    expected = co.project(x.astype("f8"), co.Scan.parallel(x.shape, ANGLES, 50))
    for unit in (1e-9, 1):
        scan = co.Scan.fan(x.shape, ANGLES, 50, 1e10 * unit, 0, spacing=unit, voxel=unit)
        there = co.project(backend.put(x), scan)
        assert relative_error(backend.get(there) / unit, expected) < 1e-6
        back = backend.get(co.backproject(there, scan))
        assert relative_error(back, co.backproject(backend.get(there).astype("f8"), scan)) < 1e-5


@pytest.mark.sweep(3)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("axes", [2, 3])
def test_any_strides(backend, view, axes):
    source = view(backend.put(noise((3, 3, 30, 41))))
    (first, *rest), copy = source.shape[-axes:], backend.put(backend.get(source))
    make = co.Scan.cone if axes == 3 else co.Scan.fan
    scan = make((first, *rest), np.arange(first) * 2 * np.pi / first, rest, 90, 30)
    for function in (co.project, co.backproject, co.fbp):
        np.testing.assert_array_equal(
            *[backend.get(function(each, scan)) for each in (source, copy)]
        )


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("dtype", "result", "tolerance"),
    [
        ("float16", "float16", 1e-3),
        ("bfloat16", "bfloat16", 8e-3),
        ("uint16", "float32", 1e-5),
        ("int16", "float32", 1e-5),
    ],
)
def test_other_types(backend, dtype, result, tolerance):
    source, scan = noise((2, 20, 24), dtype), co.Scan.parallel((20, 24), np.arange(20) / 6, 24)
    for function in (co.project, co.backproject, co.fbp):
        actual = backend.get(function(backend.put(source), scan))
        assert actual.dtype.name == result
        assert relative_error(actual, function(source.astype("f8"), scan)) < tolerance


def test_an_empty_batch(backend):
    scan = co.Scan.parallel((5, 6), ANGLES, 7)
    sinograms = co.project(backend.put(noise((2, 0, 5, 6))), scan)
    assert sinograms.shape == (2, 0, 8, 7)
    assert co.backproject(sinograms, scan).shape == co.fbp(sinograms, scan).shape == (2, 0, 5, 6)


def test_the_definition_in_several_blocks(monkeypatch):
    scan, volume, sinogram = random_scan("cone", 1)
    sources = {co.project: noise(volume), co.backproject: noise(sinogram), co.fbp: noise(sinogram)}
    expected = [function(source, scan) for function, source in sources.items()]
    monkeypatch.setattr("cupyops.ops.projection.cpu._SAMPLES_AT_ONCE", 1)
    monkeypatch.setattr("cupyops.ops.projection.cpu._MOST_KEPT_SAMPLES", 0)
    for (function, source), right in zip(sources.items(), expected, strict=True):
        assert relative_error(function(source, scan), right) < 1e-6
