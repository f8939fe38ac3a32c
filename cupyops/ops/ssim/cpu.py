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


@np.errstate(invalid="ignore", over="ignore")
def forward(problem: Problem, wrt: Wrt, *inputs: np.ndarray) -> list[np.ndarray]:
    """The result. Unless that is the map, also its gradients by the scaled images times `pixels`,
    and with a mask its norms."""
    x, y = inputs[:2]
    weights = _weights(problem, *inputs)
    scored_weights = weights[_scored(problem)]
    if problem.reduction == "none":
        (scores,) = evaluate(problem, (), x, y, 1)
        if problem.has_l1:
            distances = problem.l1_weight * abs(_differences(problem, x, y))
            scores = problem.by_score * (scores - 1) + distances
        return [_weighted(problem, scored_weights, scores)]

    def total(array: np.ndarray) -> np.ndarray:
        return array.sum(tuple(range(len(problem.result.shape), x.ndim)), np.float64, keepdims=True)  # type: ignore[no-any-return]

    def over(numerator: np.ndarray | int, sums: np.ndarray) -> np.ndarray:
        return np.where(sums == 0, 0, numerator / np.where(sums == 0, 1, sums))

    count = total(scored_weights)
    pixels = total(weights) if problem.has_l1 else count
    upstream = scored_weights * (problem.by_score * over(pixels, count)).astype(problem.real)
    scores, *saved = evaluate(problem, wrt, x, y, upstream)
    losses = 1 - scores if problem.has_l1 else scores
    result = over(total(_weighted(problem, scored_weights, losses)), count)
    if problem.has_l1:
        distances = _weighted(problem, weights, abs(_differences(problem, x, y)))
        distance = over(total(distances), pixels)
        result = problem.l1_weight * distance - problem.by_score * result
        saved = _with_l1(problem, wrt, x, y, weights, saved)
    norms = [over(1, np.stack([count, pixels], -1)).reshape(problem.norms.shape)]
    return [result.reshape(problem.result.shape), *saved, *norms * bool(problem.mask)]


@np.errstate(invalid="ignore", over="ignore")
def backward(problem: Problem, wrt: Wrt, *arrays: np.ndarray) -> list[np.ndarray]:
    count = 3 if problem.mask else 2
    (x, y, *_), (upstream, *saved) = arrays[:count], arrays[count:]
    upstream = upstream.astype(problem.real)
    if problem.reduction == "none":
        weights = upstream * _weights(problem, *arrays[:count])[_scored(problem)]
        _, *gradients = evaluate(problem, wrt, x, y, problem.by_score * weights)
        gradients = (
            _with_l1(problem, wrt, x, y, weights, gradients) if problem.has_l1 else gradients
        )
    else:
        each = upstream * saved.pop()[..., 1] if problem.mask else upstream / problem.pixels
        each = np.expand_dims(each, tuple(range(upstream.ndim, x.ndim)))
        gradients = [gradient.astype(problem.real) * each for gradient in saved]
    return [gradient * problem.scales[i] for i, gradient in zip(wrt, gradients, strict=True)]


def _weights(
    problem: Problem, x: np.ndarray, y: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    """The mask or ones, broadcast to the images' shape."""
    if mask is None:
        return np.broadcast_to(np.ones((), problem.real), x.shape)
    return np.broadcast_to(mask.astype(problem.real).reshape(problem.own_mask_shape), x.shape)


def _weighted(problem: Problem, weights: np.ndarray | int, values: np.ndarray) -> np.ndarray:
    """The product. Under a mask, a weight of 0 also removes NaN and infinity."""
    return np.where(weights == 0, 0, weights * values) if problem.mask else weights * values


def _scored(problem: Problem) -> tuple[slice, ...]:
    """The pixels that have scores."""
    margins = [
        (n - m) // 2 for n, m in zip(problem.images[0].shape, problem.map_shape, strict=True)
    ]
    return tuple(slice(margin, -margin or None) for margin in margins)


def _differences(problem: Problem, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of the scaled images."""
    scale_x, scale_y = problem.scales
    ratio = scale_y / scale_x
    return np.asarray((x.astype(problem.real) - y.astype(problem.real) * ratio) * scale_x)


def _with_l1(
    problem: Problem,
    wrt: Wrt,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    gradients: list[np.ndarray],
) -> list[np.ndarray]:
    """The gradients, plus those of the weighted sum of the L1 term."""
    differences = _differences(problem, x, y)
    sums = 2 * x.astype(problem.real) * problem.scales[0] - differences
    signs = np.where(abs(differences) <= problem.tie * abs(sums), 0, np.sign(differences))
    slopes = _weighted(problem, problem.l1_weight * weights, signs)
    return [g - slopes if i else g + slopes for i, g in zip(wrt, gradients, strict=True)]


@np.errstate(invalid="ignore", over="ignore")
def evaluate(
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

    by_level, by_spread = (1 - 2 * v) / level, (1 - 2 * u) / spread

    def through(
        signal: np.ndarray, mean: np.ndarray, by_mean: np.ndarray, by_variance: np.ndarray
    ) -> np.ndarray:
        """The gradient by s or d, given those by its local mean and by half its variance."""
        linear, quadratic = (
            _blur_transpose(problem, _weighted(problem, 4 * upstream, slopes))
            for slopes in (by_mean - mean * by_variance, by_variance)
        )
        return _unpad(problem, linear + _weighted(problem, quadratic, signal))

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
