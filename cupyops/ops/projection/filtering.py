"""What filtered backprojection does to a sinogram: its weights and its filter.

See Kak and Slaney, "Principles of Computerized Tomographic Imaging", chapter 3.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cupyops.ops.projection.geometry import Geometry

# scikit-image's windows, for the frequencies of a padded line in the order of a Fourier transform.
WINDOWS: dict[str, Callable[[int], np.ndarray]] = {
    "ramp": np.ones,
    "shepp-logan": lambda size: np.sinc(np.fft.fftfreq(size)),
    "cosine": lambda size: np.cos(np.pi * np.fft.fftfreq(size)),
    "hamming": lambda size: np.fft.fftshift(np.hamming(size)),
    "hann": lambda size: np.fft.fftshift(np.hanning(size)),
}

_SLACK = 1e-4  # radians by which rounded angles may fall short of what they were meant to cover
_WIDEST_GAP = 20  # in usual gaps, and only beyond an eighth of a turn


class Filtering(NamedTuple):
    """A scan's weights and filter: the tables of ramp_filter.cu, in that kernel's order."""

    taps: np.ndarray  # by the distance in columns
    tangents: np.ndarray  # of each column's angle from the central ray; 0 for parallel rays
    fan_angles: np.ndarray
    row_tangents: np.ndarray
    weights: np.ndarray  # of each view
    from_start: np.ndarray  # each view's angle from the ends of what the scan covers
    to_end: np.ndarray
    overscan: float | None  # half of what a short scan covers beyond half a turn

    def of_views(self, views: range) -> "Filtering":
        part = slice(views.start, views.stop)
        return self._replace(
            weights=self.weights[part], from_start=self.from_start[part], to_end=self.to_end[part]
        )

    def pixel_weights(self) -> np.ndarray:
        """Return a weight for each view, row and column."""
        cosines = (1 + self.tangents**2 + self.row_tangents[:, None] ** 2) ** -0.5
        weights = self.weights[:, None]
        if self.overscan is not None:  # Parker's, which sum to 1 over the two rays along a line
            weights = weights * _taper(self.from_start, 2 * (self.overscan + self.fan_angles))
            weights = weights * _taper(self.to_end, 2 * (self.overscan - self.fan_angles))
        return np.asarray(weights[:, None] * cosines)


def filtering_of(geometry: Geometry, window: str) -> Filtering:
    """Return the filtering of a circular scan of two views or more.

    Its weights suit a depth of 1 at the centre.
    """
    places = [
        (np.arange(n) - (n - 1) / 2) * spacing + offset
        for n, spacing, offset in zip(
            geometry.detector, geometry.spacing, geometry.offset, strict=True
        )
    ]
    span = sum(geometry.distances) if geometry.diverges else np.inf
    row_tangents, tangents = [np.zeros(1), *[each / span for each in places]][-2:]
    pitch = geometry.spacing[-1] * (geometry.distances[0] / span if geometry.diverges else 1)

    order, edges = _edges(geometry.views)
    covered = edges[-1] - edges[0]
    is_short = geometry.diverges and covered < 2 * np.pi - _SLACK
    # A fan sees each line twice in a turn, and parallel rays once in half a turn.
    period = 2 * np.pi if geometry.diverges else np.pi
    shares = np.diff(edges) if is_short else _once_over(edges - edges[0], period) * np.pi / period
    return Filtering(
        taps=_taps(len(tangents), window) / pitch,
        tangents=tangents,
        fan_angles=np.arctan(tangents),
        row_tangents=row_tangents,
        weights=shares[np.argsort(order)],
        from_start=geometry.views - edges[0],
        to_end=edges[-1] - geometry.views,
        overscan=(covered - np.pi) / 2 if is_short else None,
    )


def doubts(geometry: Geometry, filtering: Filtering) -> list[str]:
    found = []
    widest = abs(filtering.fan_angles).max()
    if filtering.overscan is not None and filtering.overscan < widest - _SLACK:
        found.append(
            f"This scan covers {np.pi + 2 * filtering.overscan:.4g} radians, but its fan needs π "
            f"plus {2 * widest:.4g}. Some lines are never seen, so fbp will show streaks."
        )
    gaps = np.diff(np.unique(geometry.views))
    if gaps.max() > max(_WIDEST_GAP * np.median(gaps), np.pi / 4):
        found.append(
            f"The angles have a gap of {gaps.max():.4g} radians, for which fbp lets the two views "
            "beside it stand. If they wrap around, pass numpy.unwrap(angles)."
        )
    return found


def _edges(angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the views by angle, and the ends of the arcs that they then stand for."""
    order = np.argsort(angles, kind="stable")
    rising = angles[order]
    padded = np.concatenate([2 * rising[:1] - rising[1], rising, 2 * rising[-1:] - rising[-2]])
    return order, (padded[:-1] + padded[1:]) / 2


def _once_over(edges: np.ndarray, period: float) -> np.ndarray:
    """Return the arcs' lengths, with each part divided by how often the scan passes that angle."""
    passes, extra = divmod(edges[-1], period)
    turns, phases = np.divmod(edges, period)

    def up_to(phase: np.ndarray | float) -> np.ndarray:
        return np.asarray(
            np.minimum(phase, extra) / (passes + 1) + np.maximum(phase - extra, 0) / max(passes, 1)
        )

    return np.asarray(np.diff(turns * up_to(period) + up_to(phases)))


def _taps(columns: int, window: str) -> np.ndarray:
    """Return the band-limited ramp for a pitch of 1, under a window."""
    size = max(64, 1 << (2 * columns - 1).bit_length())
    distances = np.minimum(np.arange(size), size - np.arange(size))
    ramp = np.where(distances % 2, -1 / (np.pi * np.maximum(distances, 1)) ** 2, 0)
    ramp[0] = 1 / 4
    response = np.fft.fft(ramp).real * WINDOWS[window](size)
    return np.asarray(np.fft.ifft(response).real[:columns])


def _taper(distances: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return for each view and column a weight that rises from 0 to 1 over the column's width."""
    is_rising = distances[:, None] < widths
    fractions = np.where(is_rising, distances[:, None] / np.where(widths > 0, widths, 1), 1)
    return np.asarray(np.sin(np.pi / 2 * fractions) ** 2)
