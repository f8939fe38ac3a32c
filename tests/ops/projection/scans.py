"""Seeded scans of every kind, and their rays in the user's units."""

import numpy as np
from scipy.spatial.transform import Rotation

import cupyops as co

KINDS = ["parallel", "fan", "cone", "wide cone", "helical", "tilted", "tilted parallel"]
CIRCULAR = KINDS[:4]


def cone_vectors(angles, source, detector, spacing=(1, 1), offset=(0, 0)):
    """A circular scan's rows of 12, in (x, y, z)."""
    cos, sin, zero = np.cos(angles), np.sin(angles), np.zeros(len(angles))
    along, across, up = (
        np.stack(v, 1) for v in ((-sin, cos, zero), (cos, sin, zero), (zero, zero, zero + 1))
    )
    centre = detector * along + offset[1] * across + offset[0] * up
    return np.hstack([-source * along, centre, spacing[1] * across, spacing[0] * up])


def random_scan(kind, seed, is_near=True):
    """Return a scan, with rays at 45° and rays that miss, and its volume's and sinogram's shape."""
    random = np.random.default_rng(seed)
    axes = 2 if kind in ("parallel", "fan") else 3
    shape = tuple(random.integers(1, 40 if axes == 2 else 22, axes).tolist())
    is_plain = seed % 3 == 0  # so that rays pass through samples, and are exactly diagonal
    voxel = np.ones(axes) if is_plain else random.uniform(0.5, 2, axes)
    detector = tuple((2 * random.integers(1, 22 if axes == 2 else 13, axes - 1) + 1).tolist())
    angles = np.append(np.arange(8) * np.pi / 4, random.uniform(-7, 7, 5))
    radius = np.linalg.norm(voxel * shape) / 2
    nearest = 1.01 if is_near else 1.3  # FDK's weight magnifies rounding right beside the source.
    source = radius * (nearest if seed % 4 == 1 else random.uniform(2, 6))
    if kind == "wide cone":
        source = nearest * np.linalg.norm((voxel * shape)[1:]) / 2
    distances = source, source * random.uniform(0, 2)
    reach = radius * (1 if kind.endswith("parallel") else sum(distances) / source)
    spacing = random.uniform(1, 4) * reach / np.array(detector)
    spacing = np.ones(axes - 1) if is_plain else spacing
    offset = np.zeros(axes - 1) if is_plain else random.uniform(-2, 2, axes - 1) * spacing
    options = {"spacing": spacing, "offset": offset, "voxel": voxel}
    if kind == "parallel":
        scan = co.Scan.parallel(shape, angles, *detector, **options)
    elif kind == "fan":
        scan = co.Scan.fan(shape, angles, *detector, *distances, **options)
    elif kind.endswith("cone"):
        scan = co.Scan.cone(shape, angles, detector, *distances, **options)
    else:
        vectors = cone_vectors(angles, *distances, spacing, offset).reshape(-1, 4, 3)
        if kind == "helical":
            vectors[:, :2, 2] += np.linspace(-radius, radius, len(angles))[:, None]
            vectors[::2, 3] *= -1
        else:
            vectors = vectors @ Rotation.random(len(angles), seed).as_matrix()
        beam = "parallel" if kind == "tilted parallel" else "cone"
        scan = co.Scan.from_vectors(
            shape, vectors.reshape(-1, 12), detector, beam=beam, voxel=voxel
        )
    return scan, shape, (len(angles), *detector)


def lines(vectors, detector, diverges):
    """Return a point and a unit direction, in (z, y, x), for each view, row and column."""
    first, centre, across, up = np.moveaxis(vectors.reshape(-1, 1, 1, 4, 3)[..., ::-1], 3, 0)
    rows, columns = (np.arange(n) - (n - 1) / 2 for n in detector)
    points = centre + columns[:, None] * across + rows[:, None, None] * up
    directions = points - first if diverges else first + 0 * points
    return points, directions / np.linalg.norm(directions, axis=-1, keepdims=True)


def coordinates(shape, voxel=1):
    """Return each sample's place, with the axis last."""
    return (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) * voxel


def chords(points, directions, centre, radii):
    """Return the lengths of lines within an ellipsoid along the axes."""
    start, step = (points - centre) / radii, directions / radii
    a, b, c = (step**2).sum(-1), (start * step).sum(-1), (start**2).sum(-1) - 1
    return 2 * np.sqrt(np.maximum(b**2 - a * c, 0)) / a
