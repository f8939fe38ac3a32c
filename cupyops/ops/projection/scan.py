"""The public description of a CT scan, and the checks of its arguments."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from cupyops.ops.projection.geometry import Geometry, geometry_of
from cupyops.runtime import checks, formats
from cupyops.runtime.arrays import as_array, device_of
from cupyops.runtime.operator import frozen

MAX_SIDE = 2**20  # of a volume or a detector

_LENGTHS = 1e-12, 1e12  # the least and the greatest, so that their squares fit float32
_MOST_RADIANS = 50
_FLATTEST = 1e-9  # the least volume that a view's three unit vectors may span


class Scan:
    """The geometry of a CT scan. Make one with `parallel`, `fan`, `cone` or `from_vectors`.

    Coordinates (z, y, x) run along the volume's axes, from its centre. In a view at the angle θ,
    rays travel along (y: cos θ, x: -sin θ), the detector's columns along (y: sin θ, x: cos θ), and
    its rows along z.

    A scan is immutable, and can be compared, hashed and pickled. ``len(scan)`` counts its views,
    and ``scan[i]`` keeps those of a slice or of an array of indices.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> scan = co.Scan.parallel((64, 64), np.arange(180) * np.pi / 180, 91)
    >>> scan[::2]
    Scan.parallel(shape=(64, 64), angles=<90 from 0 to 3.107>, detector=91, spacing=1.0, ...)
    """

    __module__ = "cupyops"  # which a pickle names
    __iter__ = None

    _text: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Make a scan with Scan.parallel, Scan.fan, Scan.cone or Scan.from_vectors.")

    @staticmethod
    def parallel(
        shape: Sequence[int],
        angles: Any,
        detector: int,
        *,
        spacing: float = 1,
        offset: float = 0,
        voxel: float | Sequence[float] = 1,
    ) -> "Scan":
        """Parallel rays through an image, or through each slice of a volume.

        Parameters
        ----------
        shape
            The image's (H, W).
        angles
            One for each view, in radians and in any order.
        detector
            Its number of columns. Column k of n is at ``(k - (n - 1) / 2) * spacing + offset``.
        spacing, offset
            In the unit of `voxel`.
        voxel
            The distance between samples: one number, or one for each axis.
        """
        return _circular("parallel", shape, angles, detector, (), spacing, offset, voxel)

    @staticmethod
    def fan(
        shape: Sequence[int],
        angles: Any,
        detector: int,
        source_distance: float,
        detector_distance: float,
        *,
        spacing: float = 1,
        offset: float = 0,
        voxel: float | Sequence[float] = 1,
    ) -> "Scan":
        """Rays from a point to a flat detector, through an image.

        Parameters
        ----------
        shape, angles, detector, spacing, offset, voxel
            As for `parallel`.
        source_distance, detector_distance
            Each from the image's centre. The source must lie outside the image.
        """
        distances = source_distance, detector_distance
        return _circular("fan", shape, angles, detector, distances, spacing, offset, voxel)

    @staticmethod
    def cone(
        shape: Sequence[int],
        angles: Any,
        detector: Sequence[int],
        source_distance: float,
        detector_distance: float,
        *,
        spacing: float | Sequence[float] = 1,
        offset: float | Sequence[float] = 0,
        voxel: float | Sequence[float] = 1,
    ) -> "Scan":
        """Rays from a point that circles the z axis, to a flat panel.

        Parameters
        ----------
        shape
            The volume's (D, H, W).
        detector
            Its (rows, columns).
        spacing, offset
            One number, or one for the rows and one for the columns.
        angles, source_distance, detector_distance, voxel
            As for `fan`.
        """
        distances = source_distance, detector_distance
        return _circular("cone", shape, angles, detector, distances, spacing, offset, voxel)

    @staticmethod
    def from_vectors(
        shape: Sequence[int],
        vectors: Any,
        detector: Sequence[int],
        *,
        beam: str = "cone",
        voxel: float | Sequence[float] = 1,
    ) -> "Scan":
        """Any scan of a volume with a flat panel, such as a helical, tilted or calibrated one.

        Parameters
        ----------
        shape, detector, voxel
            As for `cone`.
        vectors
            ASTRA's row of 12 for each view: the source (or the rays' direction), the detector's
            centre, and the steps to the next column and to the next row, each as (x, y, z).
        beam
            "cone" or "parallel".
        """
        checks.choice("beam", beam, ("cone", "parallel"))
        views = _finite("vectors", vectors)
        if views.ndim != 2 or views.shape[1] != 12 or not len(views):
            raise ValueError(
                f"vectors has shape {views.shape}, but needs a row of 12 for each view."
            )
        sides = (
            _lengths("shape", shape, "(D, H, W)"),
            _lengths("detector", detector, "(rows, columns)"),
        )
        sizes = _numbers("voxel", voxel, 3, *_LENGTHS)
        return _checked(Geometry("from_vectors", sides[0], views, sides[1], sizes, beam == "cone"))

    def __len__(self) -> int:
        return len(geometry_of(self._text).views)

    def __getitem__(self, index: Any) -> "Scan":
        geometry = geometry_of(self._text)
        if not isinstance(index, slice):
            index = _on_host("index", index)
            if index.ndim != 1 or (index.size and index.dtype.kind not in "iub"):
                raise TypeError(
                    "Index a scan with a slice or an array of indices, as in scan[[0]]."
                )
        if (isinstance(index, np.ndarray) and not index.size) or not len(geometry.views[index]):
            raise ValueError("That index keeps no view, but a scan needs at least one.")
        return _scan_of(replace(geometry, views=geometry.views[index]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scan) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A Scan is immutable. Make a new one.")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __repr__(self) -> str:
        def spelled(value: Any) -> str:
            if not isinstance(value, np.ndarray):
                return repr(value)
            ends = f"from {value[0]:.4g} to {value[-1]:.4g}" if value.ndim == 1 else "views"
            return f"<{len(value)} {ends}>"

        geometry = geometry_of(self._text)
        arguments = ", ".join(f"{k}={spelled(v)}" for k, v in _arguments(geometry).items())
        return f"Scan.{geometry.kind}({arguments})"

    def __getstate__(self) -> dict[str, Any]:
        geometry = geometry_of(self._text)
        return {
            formats.KEY: formats.FORMAT,
            "kind": geometry.kind,
            "arguments": _arguments(geometry),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        formats.version(state)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Its maker has been warned.
            vars(self).update(vars(getattr(Scan, state["kind"])(**state["arguments"])))


def text_of(scan: Any) -> str:
    """Return what stands for a scan among an operator's options."""
    if not isinstance(scan, Scan):
        raise TypeError(f"scan must be a cupyops.Scan, not {type(scan).__name__}.")
    return scan._text


def _scan_of(geometry: Geometry) -> Scan:
    scan = object.__new__(Scan)
    vars(scan)["_text"] = geometry.as_text()
    return scan


def _arguments(geometry: Geometry) -> dict[str, Any]:
    """Return those of its constructor, by name."""

    def plain(values: tuple[Any, ...]) -> Any:
        return values if len(values) > 1 else values[0]

    is_circular = geometry.kind != "from_vectors"
    arguments: dict[str, Any] = {"shape": geometry.shape}
    arguments["angles" if is_circular else "vectors"] = geometry.views
    arguments["detector"] = plain(geometry.detector)
    arguments |= zip(("source_distance", "detector_distance"), geometry.distances, strict=False)
    if is_circular:
        arguments |= {"spacing": plain(geometry.spacing), "offset": plain(geometry.offset)}
    else:
        arguments["beam"] = "cone" if geometry.diverges else "parallel"
    return arguments | {"voxel": geometry.voxel}


def _circular(
    kind: str,
    shape: Any,
    angles: Any,
    detector: Any,
    distances: Sequence[float],
    spacing: Any,
    offset: Any,
    voxel: Any,
) -> Scan:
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


def _checked(geometry: Geometry) -> Scan:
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
    return _scan_of(geometry)


def _on_host(name: str, value: Any) -> np.ndarray:
    array = as_array(name, value)
    return device.to_host(array) if (device := device_of(array)) else array  # type: ignore[no-any-return]


def _finite(name: str, value: Any) -> np.ndarray:
    array = _on_host(name, value)
    if array.dtype.kind in "bc":
        raise TypeError(f"{name} has type {array.dtype}, but it must hold real numbers.")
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
