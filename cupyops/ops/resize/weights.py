"""The banded matrix that resizes one axis, as kernels_cu/resize/resample_axis.cuh computes it."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import ceil, floor, frexp
from typing import NamedTuple

import numpy as np

from cupyops.runtime.symbols import deferred, least, most, where

FRACTION_BITS = 22  # of Pillow's fixed-point weights
NEAREST_MODES = ("nearest", "floor", "floor-centre")

# The start and the stop of a range of samples.
Ends = tuple[int, int]


def _cubic(x: np.ndarray, a: float) -> np.ndarray:
    x = np.abs(x)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _hamming(x: np.ndarray) -> np.ndarray:
    window = float(np.float32(0.54)) + float(np.float32(0.46)) * np.cos(np.pi * x)
    return np.where(x == 0, 1, np.sinc(x) * window * (np.abs(x) < 1))


# Each filter's radius, and its function.
FILTERS: dict[str, tuple[float, Callable[[np.ndarray], np.ndarray]]] = {
    "box": (0.5, lambda x: 1.0 * ((x > -0.5) & (x <= 0.5))),
    "bilinear": (1, lambda x: np.maximum(1 - np.abs(x), 0)),
    "hamming": (1, _hamming),
    "bicubic": (2, lambda x: _cubic(x, -0.5)),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3) * (np.abs(x) < 3)),
}


class Band(NamedTuple):
    """A matrix whose row i is `weights[i]` in the columns from `first[i]` up to `end[i]`.

    `first` and `end` never fall.
    """

    first: np.ndarray
    end: np.ndarray
    weights: np.ndarray

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row, the column and the value of each entry that is not 0."""
        places = np.flatnonzero(self.weights != 0)
        rows = places // self.weights.shape[1]
        columns = places + (self.first[rows] - rows * self.weights.shape[1])
        return rows, columns, self.weights.ravel()[places]

    def transposed(self, length: int) -> "Band":
        """Return the transpose of this matrix of `length` columns."""
        first = np.searchsorted(self.end, np.arange(length), "right")
        end = np.searchsorted(self.first, np.arange(length), "right")
        weights = np.zeros((length, max((end - first).max(), 1)), self.weights.dtype)
        rows, columns, values = self.entries()
        weights[columns, rows - first[columns]] = values
        return Band(first, end, weights)


class Axis(NamedTuple):
    """The resizing of one axis from `length` to `resized` samples, or the transpose of that.

    `mode` is a filter; "nearest", which is Pillow's; or torch's "floor", "floor-centre" or "area".
    A `tile` is a block of the matrix: some outputs, and the inputs that they need.
    If it `mirrors`, a tap outside the image reads the mirror image that repeats the edge.
    """

    length: int
    resized: int
    step: float  # between output samples, in input samples
    mode: str
    antialias: bool
    corners: bool  # whether the first output sample lies on the first input sample
    transposed: bool = False
    tile: tuple[Ends, Ends] | None = None
    mirrors: bool = False
    overshoot: float = 0  # a bound on how far the last output lies beyond the image, or 0

    @property
    def inputs(self) -> int:
        return self.tile[1][1] - self.tile[1][0] if self.tile else self._whole[1]

    @property
    def outputs(self) -> int:
        return self.tile[0][1] - self.tile[0][0] if self.tile else self._whole[0]

    @property
    def growth(self) -> float:
        return self._whole[0] / self._whole[1]

    @property
    def _whole(self) -> tuple[int, int]:
        """The outputs and inputs of the whole axis."""
        return (self.length, self.resized) if self.transposed else (self.resized, self.length)

    @property
    def is_identity(self) -> bool:
        return self.length == self.resized and self.step == 1

    @property
    def is_nearest(self) -> bool:
        return self.mode in NEAREST_MODES

    @property
    def is_plain(self) -> bool:
        """Whether a window has the same few taps at any step."""
        return self.is_nearest or not (self.antialias or self.mode == "area")

    @property
    def most_windows(self) -> int:
        """A bound on the windows of a plain mode that hold one old sample."""
        # Positions are exact if the step is a power of two, and torch's float32 holds the indices.
        is_exact = (deferred(frexp)(self.step)[0] == 0.5) & (self.length + self.resized < 2**22)
        return ceil(self.window * self.pace + where(is_exact, 0, self._rounding))

    @property
    def _rounding(self) -> float:
        """How far rounding may move the ends of a range of inputs apart. In torch's float32 indices
        that grows with the size."""
        return 0.01 + self._whole[1] / 2**21

    @property
    def stretch(self) -> float:
        return 1 if self.is_plain else most(self.step, 1)

    @property
    def support(self) -> float:
        """Half the width of the filter, in old samples."""
        return (FILTERS[self.mode][0] if self.mode in FILTERS else 0.5) * self.stretch

    @property
    def window(self) -> float:
        """About the old samples under a new one, or the distance in which they overlap."""
        return self.step + 2 if self.mode == "area" else 2 * (self.support + self.overshoot)

    @property
    def pace(self) -> float:
        """The new samples for each old one."""
        return 1 / most(self.step, 1e-9)

    def span(self, outputs: int) -> int:
        """Return a bound on the input samples under so many neighbouring outputs."""
        first, each = self._reach
        return least(ceil((outputs - 1) * each + first), self.inputs)

    def served_by(self, inputs: int) -> int:
        """Return the most neighbouring outputs whose `span` is at most `inputs`."""
        first, each = self._reach
        return where(self.inputs <= inputs, self.outputs, floor((inputs - first) / each) + 1)

    @property
    def _reach(self) -> tuple[float, float]:
        """A bound on the inputs under one output, and those for each further one."""
        if self.transposed:
            # The kernel gives an output that no window holds one input too.
            return self.window * self.pace + 1 + self._rounding, self.pace
        return self.window + self._rounding, most(self.step, 1e-9)

    def band(self, fixed_point: bool = False) -> Band:
        """Return the matrix, in float64 or in Pillow's fixed point."""
        if self.tile:
            rows, start = slice(*self.tile[0]), self.tile[1][0]
            first, end, weights = whole_band(self._replace(tile=None), fixed_point)
            return Band(first[rows] - start, end[rows] - start, weights[rows])
        band = self._filtered() if self.mode in FILTERS else self._unweighted()
        if fixed_point:
            scaled = band.weights * 2**FRACTION_BITS
            band = band._replace(weights=(scaled + np.copysign(0.5, scaled)).astype(np.int32))
        return band.transposed(self.length) if self.transposed else band

    def _centres(self) -> np.ndarray:
        index = np.arange(self.resized)
        return index * self.step + 0.5 if self.corners else (index + 0.5) * self.step

    def _filtered(self) -> Band:
        # The order of these operations is Pillow's. Another would move taps that lie on an edge.
        function, centres, support = FILTERS[self.mode][1], self._centres(), self.support
        first = np.floor(centres - support + 0.5).astype(np.int64)
        if self.antialias:
            end = np.floor(centres + support + 0.5).astype(np.int64)
        else:
            end = first + int(2 * support)
            function = partial(_cubic, a=-0.75) if self.mode == "bicubic" else function
        drops = self.antialias and not self.mirrors
        if drops:
            first, end = np.maximum(first, 0), np.minimum(end, self.length)
        taps = first[:, None] + np.arange((end - first).max())
        weights = function((taps - centres[:, None] + 0.5) * (1 / self.stretch))
        weights *= taps < end[:, None]
        band = Band(first, end, weights)
        if not drops:
            band = self._folded(band)
        if not self.antialias:
            return band
        totals = band.weights.cumsum(axis=1)[:, -1:]
        return band._replace(weights=band.weights / np.where(totals == 0, 1, totals))

    def _folded(self, band: Band) -> Band:
        """Move each tap outside the image to its mirror image, or else to the edge."""
        rows, taps, values = band.entries()
        last = self.length - 1
        if self.mirrors:
            taps %= 2 * self.length
            taps = np.minimum(taps, 2 * last + 1 - taps)
            last = min(last, max(2 * self.length - band.end[-1], 0))  # so that `first` never falls
        else:
            taps = taps.clip(0, last)
        first, end = band.first.clip(0, last), band.end.clip(1, self.length)
        weights = np.zeros((self.resized, (end - first).max()))
        np.add.at(weights, (rows, taps - first[rows]), values)
        return Band(first, end, weights)

    def _unweighted(self) -> Band:
        index = np.arange(self.resized)
        if self.mode == "area":
            first = index * self.length // self.resized
            end = -(-(index + 1) * self.length // self.resized)
            counts = (end - first)[:, None]
            return Band(first, end, (np.arange(counts.max()) < counts) / counts)
        if self.mode != "nearest":
            half = np.float32(0.5 if self.mode == "floor-centre" else 0)
            positions = (index.astype(np.float32) + half) * np.float32(self.step)
        elif self.corners:
            positions = self._centres()
        else:
            # Pillow adds the steps up, which breaks ties otherwise than a product would.
            positions = np.where(index == 0, self.step / 2, self.step).cumsum()
        first = np.minimum(positions.astype(np.int64), self.length - 1)
        return Band(first, first + 1, np.ones((self.resized, 1)))


# For the many tiles of one image.
whole_band = lru_cache(maxsize=6)(Axis.band)
