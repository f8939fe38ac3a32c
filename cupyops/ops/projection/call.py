"""The projections' options, and the checked call that they and an array's spec make."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from cupyops.ops.projection.filtering import WINDOWS, Filtering, doubts, filtering_of
from cupyops.ops.projection.geometry import Geometry, Rays, geometry_of
from cupyops.runtime import checks
from cupyops.runtime.spec import FLOAT_TYPES, Spec, dense, working_type

_VOLUME_AXES = {2: "(H, W)", 3: "(D, H, W)"}
_SINOGRAM_AXES = {2: "(views, columns)", 3: "(views, rows, columns)"}


class Options(NamedTuple):
    scan: str  # see Geometry.as_text
    filter: str = "ramp"  # of fbp
    is_transposed: bool = False
    part: tuple[int, ...] | None = None  # the ends of a range of views, and of a slab of the volume


@dataclass(frozen=True, eq=False)
class Matrix:
    """The map between a volume and a sinogram, or a block of it. With a `window`, it is fbp's."""

    geometry: Geometry
    window: str | None
    views: range
    slab: range

    @property
    def volume_shape(self) -> tuple[int, ...]:
        return len(self.slab), *self.geometry.shape[1:]

    @property
    def sinogram_shape(self) -> tuple[int, ...]:
        return len(self.views), *self.geometry.detector

    @cached_property
    def rays(self) -> Rays:
        return self.geometry.rays(self.views, self.slab)

    @cached_property
    def is_upright(self) -> bool:
        """Whether the scan is 3D and its rays `are_upright`. fbp's always count as that, since its
        scans are circular and it follows no ray along an axis."""
        *rows, _ = self.geometry.detector
        return bool(rows and (self.window or self.rays.are_upright(*rows)))

    @cached_property
    def filtering(self) -> Filtering:
        assert self.window
        filtering = filtering_of(self.geometry, self.window).of_views(self.views)
        whole = self.geometry.rays(self.views, range(self.geometry.shape[0]))
        at_centre = whole.landings()[:, -1, -1]  # the depth there
        return filtering._replace(weights=filtering.weights * at_centre**2)

    @cached_property
    def doubts(self) -> list[str]:
        return doubts(self.geometry, self.filtering) if self.window else []


@dataclass(frozen=True)
class ProjectionCall:
    source: Spec
    matrix: Matrix
    to_sinogram: bool

    @property
    def batch_axes(self) -> int:
        return len(self.source.shape) - len(self.matrix.volume_shape)

    @property
    def real(self) -> str:
        return working_type(self.source)

    @property
    def result(self) -> Spec:
        own = self.matrix.sinogram_shape if self.to_sinogram else self.matrix.volume_shape
        dtype = self.source.dtype if self.source.dtype in FLOAT_TYPES else self.real
        return dense((*self.source.shape[: self.batch_axes], *own), dtype)


def writes_sinogram(function: str, options: Options) -> bool:
    return (function == "project") != options.is_transposed


def check(function: str, source: Spec, options: Options) -> ProjectionCall:
    """Return the checked call of the public function that is named `function`."""
    to_sinogram = writes_sinogram(function, options)
    name = "x" if to_sinogram else "y"
    checks.image_type(name, source)
    if function == "fbp":
        checks.choice("filter", options.filter, tuple(WINDOWS))
    matrix = _matrix(options.scan, options.filter if function == "fbp" else None, options.part)
    own = matrix.volume_shape if to_sinogram else matrix.sinogram_shape
    if source.single.shape[-len(own) :] != own:
        axes = (_VOLUME_AXES if to_sinogram else _SINOGRAM_AXES)[len(own)]
        raise ValueError(
            f"{name} has shape {source.single.shape}, which does not fit the scan. Its last axes "
            f"must be {axes} = {own}, and any before those are a batch."
        )
    return ProjectionCall(source, matrix, to_sinogram)


@lru_cache(maxsize=64)
def _matrix(scan: str, window: str | None, part: tuple[int, ...] | None) -> Matrix:
    geometry = geometry_of(scan)
    if window and geometry.kind == "from_vectors":
        raise ValueError(
            "fbp needs a circular scan, but this one is from vectors. Solve for the volume "
            "instead, with cupyops.proximal.project."
        )
    if window and geometry.views.min() == geometry.views.max():
        raise ValueError("fbp needs views at two angles or more, but this scan has one.")
    ends = part or (0, len(geometry.views), 0, geometry.shape[0])
    return Matrix(geometry, window, range(*ends[:2]), range(*ends[2:]))
