"""The definition of SSIM, forward and backward, in NumPy.

With s = x + y and d = x - y, and local means and variances of those,

    u = mean(d)² / (mean(s)² + mean(d)² + 2 C1),    v = var(d) / (var(s) + var(d) + 2 C2),

and S = (1 - 2u)(1 - 2v). That is the usual formula, in a form that cannot exceed 1.
"""

import numpy as np
from scipy.ndimage import correlate1d

from cupyops.ops.ssim.problem import Problem
from cupyops.runtime.operator import Wrt

_FAR = 2  # data beyond this many ranges from zero is moved to zero before it is squared


def forward(problem: Problem, wrt: Wrt, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """The result and, unless it is the map, the gradients of the sum of S by the scaled images."""
    if problem.reduction == "none":
        return _evaluate(problem, (), x, y, 1)
    scores, *saved = _evaluate(problem, wrt, x, y, 1)
    axes = tuple(range(len(problem.result.shape), x.ndim))
    return [scores.sum(axes, dtype=np.float64) / max(problem.count, 1), *saved]


def backward(
    problem: Problem,
    wrt: Wrt,
    x: np.ndarray,
    y: np.ndarray,
    upstream: np.ndarray,
    *saved: np.ndarray,
) -> list[np.ndarray]:
    upstream = upstream.astype(problem.real)
    if problem.reduction == "none":
        _, *gradients = _evaluate(problem, wrt, x, y, upstream)
    else:
        each = np.expand_dims(upstream / problem.count, tuple(range(upstream.ndim, x.ndim)))
        gradients = [gradient.astype(problem.real) * each for gradient in saved]
    return [gradient * problem.scales[i] for i, gradient in zip(wrt, gradients, strict=True)]


@np.errstate(invalid="ignore", over="ignore")
def _evaluate(
    problem: Problem, wrt: Wrt, x: np.ndarray, y: np.ndarray, upstream: np.ndarray | int
) -> list[np.ndarray]:
    """The map of S, then the gradients of `sum(upstream * S)` by the scaled images."""
    if x.size == 0:
        return [np.empty(problem.map_shape), *(np.empty(x.shape) for _ in wrt)]
    x, offset_x = _prepare(problem, x, problem.scales[0])
    y, offset_y = _prepare(problem, y, problem.scales[1])
    s, d = x + y, x - y
    mean_s, mean_d = _blur(problem, s), _blur(problem, d)
    var_s = np.maximum(_blur(problem, s * s) - mean_s**2, 0)
    var_d = np.maximum(_blur(problem, d * d) - mean_d**2, 0)
    true_s, true_d = mean_s + (offset_x + offset_y), mean_d + (offset_x - offset_y)
    level = true_s**2 + true_d**2 + 2 * problem.c1
    spread = var_s + var_d + 2 * problem.c2
    u, v = true_d**2 / level, var_d / spread
    scores = (1 - 2 * u) * (1 - 2 * v)
    if not wrt:
        return [scores]

    by_level = 4 * upstream * (1 - 2 * v) / level
    by_spread = 4 * upstream * (1 - 2 * u) / spread

    def through(
        signal: np.ndarray, mean: np.ndarray, by_mean: np.ndarray, by_variance: np.ndarray
    ) -> np.ndarray:
        """The gradient by s or d, given those by its local mean and by half its variance."""
        linear = _blur_transpose(problem, by_mean - mean * by_variance)
        return _unpad(problem, linear + signal * _blur_transpose(problem, by_variance))

    by_s = through(s, mean_s, by_level * u * true_s, by_spread * v)
    by_d = through(d, mean_d, by_level * (u - 1) * true_d, by_spread * (v - 1))
    return [scores, *(by_s - by_d if i else by_s + by_d for i in wrt)]


def _prepare(problem: Problem, image: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The padded and scaled image less an offset for each plane, and those offsets."""
    image = image.astype(problem.real)
    axes = problem.layout.spatial
    magnitudes = np.where(np.isfinite(image), np.abs(image), np.inf)
    nearest = magnitudes.min(axes, keepdims=True)
    sign = np.where((image == nearest).any(axes, keepdims=True), 1, -1).astype(image.dtype)
    offset = np.where(np.isfinite(nearest) & (nearest * scale > _FAR), sign * nearest, 0)
    widths = _on_axes(image, axes, problem.radius - problem.margin)
    padded = np.pad(image, widths, "reflect" if problem.padding == "reflect" else "constant")
    return (padded - offset) * scale, offset * scale


def _unpad(problem: Problem, array: np.ndarray) -> np.ndarray:
    """The transpose of padding, in place."""
    pad = problem.radius - problem.margin
    for axis in problem.layout.spatial:
        lines = np.moveaxis(array, axis, 0)
        size = len(lines) - 2 * pad
        if problem.padding == "reflect":
            sources = np.pad(np.arange(size), pad, "reflect")
            for i in (*range(pad), *range(pad + size, len(lines))):
                lines[pad + sources[i]] += lines[i]
        array = np.moveaxis(lines[pad : pad + size], 0, axis)
    return array


def _blur(problem: Problem, array: np.ndarray) -> np.ndarray:
    """The weighted mean of each whole window."""
    inside = slice(problem.radius, -problem.radius)
    for axis in problem.layout.spatial:
        array = correlate1d(array, problem.taps, axis)[(slice(None),) * axis + (inside,)]
    return array


def _blur_transpose(problem: Problem, array: np.ndarray) -> np.ndarray:
    return _blur(
        problem, np.pad(array, _on_axes(array, problem.layout.spatial, 2 * problem.radius))
    )


def _on_axes(array: np.ndarray, axes: tuple[int, ...], width: int) -> list[tuple[int, int]]:
    return [(width, width) if axis in axes else (0, 0) for axis in range(array.ndim)]
