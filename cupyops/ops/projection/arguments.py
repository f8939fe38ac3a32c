"""Checks the arguments of a scan's constructors, and makes its geometry of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupyops.ops.projection.geometry import Geometry
from cupyops.runtime import checks
from cupyops.runtime.aliases import ArrayLike
from cupyops.runtime.arrays import as_array, device_of
from cupyops.runtime.functions import frozen

MAX_SIDE = 2**20  # of a volume or a detector

_LENGTHS = 1e-12, 1e12  # the least and the greatest, so that their squares fit float32
_MOST_RADIANS = 50
_FLATTEST = 1e-9  # the least volume that a view's three unit vectors may span


def circular(
    kind: str,
    shape: Any,
    angles: ArrayLike,
    detector: Any,
    distances: Sequence[float],
    spacing: Any,
    offset: Any,
    voxel: Any,
) -> Geometry:
    """Return the geometry of a parallel, fan or cone scan."""
    views = _finite("angles", angles)
    if views.ndim != 1 or not len(views):
        raise ValueError(f"angles has shape {views.shape}, but must list one for each view.")
    if np.ptp(views) > _MOST_RADIANS:
        checks.warn(
            f"The angles span {np.ptp(views):.4g} radians, so they look like degrees. If they are, "
            "pass numpy.deg2rad(angles)."
        )
    shape = _lengths("shape", shape, "(D, H, W)" if kind == "cone" else "(H, W)")
    detector = _lengths("detector", detector, "(rows, columns)" if kind == "cone" else "columns")
    if distances:
        source = checks.number("source_distance", distances[0], *_LENGTHS)
        distances = source, checks.number("detector_distance", distances[1], 0, _LENGTHS[1])
    geometry = Geometry(
        kind=kind,
        shape=shape,
        views=views,
        detector=detector,
        voxel=_numbers("voxel", voxel, len(shape), *_LENGTHS),
        diverges=kind != "parallel",
        distances=tuple(distances),
        spacing=_numbers("spacing", spacing, len(detector), *_LENGTHS),
        offset=_numbers("offset", offset, len(detector), -_LENGTHS[1], _LENGTHS[1]),
    )
    return _checked(geometry)


def from_vectors(shape: Any, vectors: ArrayLike, detector: Any, beam: str, voxel: Any) -> Geometry:
    """Return the geometry of a scan that is given view by view."""
    checks.choice("beam", beam, ("cone", "parallel"))
    views = _finite("vectors", vectors)
    if views.ndim != 2 or views.shape[1] != 12 or not len(views):
        raise ValueError(f"vectors has shape {views.shape}, but needs a row of 12 for each view.")
    sides = (
        _lengths("shape", shape, "(D, H, W)"),
        _lengths("detector", detector, "(rows, columns)"),
    )
    sizes = _numbers("voxel", voxel, 3, *_LENGTHS)
    return _checked(Geometry("from_vectors", sides[0], views, sides[1], sizes, beam == "cone"))


def _checked(geometry: Geometry) -> Geometry:
    first, centre, *steps = geometry.vectors.swapaxes(0, 1)
    half_sides = np.multiply(geometry.shape, geometry.voxel) / 2
    if geometry.diverges and (inside := (abs(first) < half_sides).all(1)).any():
        raise ValueError(
            f"In view {inside.argmax()} the source is inside the volume, which reaches "
            f"{tuple(half_sides.tolist())} from its centre. Give distances in the unit of voxel."
        )
    frames = np.stack([centre - first if geometry.diverges else first, *steps], 1)
    lengths = np.linalg.norm(frames, axis=2).prod(1)
    if (is_flat := abs(np.linalg.det(frames)) <= _FLATTEST * lengths).any():
        raise ValueError(
            f"In view {is_flat.argmax()} the rays do not cross the detector: its steps are 0 or "
            "parallel to each other, or the rays run along it."
        )
    return geometry


def on_host(name: str, value: Any) -> np.ndarray:
    array = as_array(name, value)
    return device.to_host(array) if (device := device_of(array)) else array  # type: ignore[no-any-return]


def _finite(name: str, value: Any) -> np.ndarray:
    array = on_host(name, value)
    checks.real_type(name, array.dtype)
    array = array.astype("float64")
    if (bad := np.argwhere(~np.isfinite(np.atleast_1d(array)))).size:
        raise ValueError(f"{name} must be finite, but that of view {bad[0, 0]} is not.")
    return array


def _lengths(name: str, value: Any, wanted: str) -> tuple[int, ...]:
    given = frozen(value)
    lengths = given if isinstance(given, tuple) else (given,)
    are_whole = all(isinstance(n, int) and 0 < n <= MAX_SIDE for n in lengths)
    if len(lengths) != wanted.count(",") + 1 or not are_whole:
        advice = (
            " For slices, give those of one." if wanted == "(H, W)" and len(lengths) > 2 else ""
        )
        raise ValueError(
            f"{name}={value!r} must be {wanted}: integers from 1 to {MAX_SIDE}.{advice}"
        )
    return tuple(map(int, lengths))


def _numbers(name: str, value: Any, count: int, lowest: float, highest: float) -> tuple[float, ...]:
    given = frozen(value)
    values = given if isinstance(given, tuple) else (given,) * count
    if len(values) != count:
        each = f", or one for each of {count} axes" if count > 1 else ""
        raise ValueError(f"{name}={value!r} must be one number{each}.")
    return tuple(checks.number(name, each, lowest, highest) for each in values)
