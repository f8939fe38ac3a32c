"""The public description of a CT scan."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from cupyops.ops.projection import arguments
from cupyops.ops.projection.geometry import Geometry, geometry_of
from cupyops.runtime import formats
from cupyops.runtime.aliases import ArrayLike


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
        angles: ArrayLike,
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
        return _scan_of(
            arguments.circular("parallel", shape, angles, detector, (), spacing, offset, voxel)
        )

    @staticmethod
    def fan(
        shape: Sequence[int],
        angles: ArrayLike,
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
        return _scan_of(
            arguments.circular("fan", shape, angles, detector, distances, spacing, offset, voxel)
        )

    @staticmethod
    def cone(
        shape: Sequence[int],
        angles: ArrayLike,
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
        return _scan_of(
            arguments.circular("cone", shape, angles, detector, distances, spacing, offset, voxel)
        )

    @staticmethod
    def from_vectors(
        shape: Sequence[int],
        vectors: ArrayLike,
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
        return _scan_of(arguments.from_vectors(shape, vectors, detector, beam, voxel))

    def __len__(self) -> int:
        return len(geometry_of(self._text).views)

    def __getitem__(self, index: Any) -> "Scan":
        geometry = geometry_of(self._text)
        if not isinstance(index, slice):
            index = arguments.on_host("index", index)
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
        given = ", ".join(f"{k}={spelled(v)}" for k, v in _arguments(geometry).items())
        return f"Scan.{geometry.kind}({given})"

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
    """Return the arguments of a scan's constructor, by name."""

    def plain(values: tuple[Any, ...]) -> Any:
        return values if len(values) > 1 else values[0]

    is_circular = geometry.kind != "from_vectors"
    named: dict[str, Any] = {"shape": geometry.shape}
    named["angles" if is_circular else "vectors"] = geometry.views
    named["detector"] = plain(geometry.detector)
    named |= zip(("source_distance", "detector_distance"), geometry.distances, strict=False)
    if is_circular:
        named |= {"spacing": plain(geometry.spacing), "offset": plain(geometry.offset)}
    else:
        named["beam"] = "cone" if geometry.diverges else "parallel"
    return named | {"voxel": geometry.voxel}
