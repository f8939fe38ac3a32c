"""A checked scan as plain data, and the rays that follow from it."""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np


class Rays(NamedTuple):
    """The rays of each view, in voxels from the volume's centre and along the array's axes.

    The central ray passes through `points`. A step to the next column, or in 3D the next row, moves
    a ray's point by `steps`. If the rays diverge, that is added to its direction too.
    """

    points: np.ndarray
    directions: np.ndarray
    steps: np.ndarray  # with the axes view, column or row, and the array's axis
    diverge: bool

    def landings(self) -> np.ndarray:
        """Return for each view the affine maps from a point to its column, any row, and its depth.
        The first ones are yet to be divided by the last, which is 1 for parallel rays."""
        frames = np.concatenate([self.steps, self.directions[:, None]], 1)
        slopes = np.linalg.inv(frames.swapaxes(1, 2))
        maps = np.concatenate([slopes, -slopes @ self.points[..., None]], 2)
        if not self.diverge:
            maps[:, -1] = 0
        maps[:, -1, -1] += 1
        return maps

    def are_upright(self, rows: int) -> bool:
        """Whether a 3D detector's rows are level and its columns vertical in every view, and no ray
        comes near to having z as its main axis."""
        if self.steps[:, 0, 0].any() or self.steps[:, 1, 1:].any():
            return False
        (upward, down, right), across = self.directions.T, self.steps[:, 0, 1:]
        spread = abs(self.steps[:, 1, 0]) * rows / 2 if self.diverge else 0
        steepest = abs(upward) + spread
        least_level = abs(down * across[:, 1] - right * across[:, 0]) / np.hypot(*across.T)
        return bool((steepest < 0.7 * least_level).all())


@dataclass(frozen=True, eq=False)
class Geometry:
    """A checked scan. `kind` names its constructor, and the rest are that one's arguments."""

    kind: str
    shape: tuple[int, ...]
    views: np.ndarray  # the angles, or the rows of 12
    detector: tuple[int, ...]
    voxel: tuple[float, ...]
    diverges: bool
    distances: tuple[float, ...] = ()  # of the source and of the detector
    spacing: tuple[float, ...] = ()
    offset: tuple[float, ...] = ()

    def as_text(self) -> str:
        """Return all of it in a string, which any front end can take as an option."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        views = b64encode(self.views.astype("<f8").tobytes()).decode()
        return json.dumps(fields | {"views": views})

    @cached_property
    def vectors(self) -> np.ndarray:
        """The vectors of each view, in the user's units and along the array's axes: the source or
        the rays' direction, the detector's centre, and the steps to the next column and any next
        row."""
        if self.kind == "from_vectors":
            return self.views.reshape(-1, 4, 3)[..., ::-1]
        cos, sin, zero = np.cos(self.views), np.sin(self.views), np.zeros(len(self.views))
        along, across, up = (
            np.stack(each, 1)[:, -len(self.shape) :]
            for each in ((zero, cos, -sin), (zero, sin, cos), (zero + 1, zero, zero))
        )
        source, detector = self.distances or (-1, 0)
        axes = list(zip((across, up), self.spacing[::-1], self.offset[::-1], strict=False))
        centre = detector * along + sum(offset * axis for axis, _, offset in axes)
        return np.stack([-source * along, centre, *[step * axis for axis, step, _ in axes]], 1)

    def rays(self, views: range, slab: range) -> Rays:
        """Return the rays of some views, as a slab of the volume's first axis sees them."""
        first, centre, *steps = (self.vectors[views.start : views.stop] / self.voxel).swapaxes(0, 1)
        shift = np.zeros(len(self.shape))
        shift[0] = (slab.start + slab.stop - self.shape[0]) / 2
        if not self.diverges:
            along = first / np.linalg.norm(first, axis=1, keepdims=True)
            nearest = centre - along * (along * centre).sum(1, keepdims=True)
            return Rays(nearest - shift, along, np.stack(steps, 1), False)
        # A detector that is scaled about the source has the same rays. This one is at the volume.
        scale = (np.linalg.norm(first, axis=1) / np.linalg.norm(centre - first, axis=1))[:, None]
        along = scale * (centre - first)
        return Rays(first + along - shift, along, scale[:, None] * np.stack(steps, 1), True)


@lru_cache(maxsize=64)
def geometry_of(text: str) -> Geometry:
    fields: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()
    }
    views = np.frombuffer(b64decode(fields.pop("views")), "<f8")
    return Geometry(
        views=views.reshape(-1, 12) if fields["kind"] == "from_vectors" else views, **fields
    )
