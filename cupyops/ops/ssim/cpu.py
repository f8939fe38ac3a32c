"""The definition of SSIM, forward and backward, in NumPy.

With s = x + y and d = x - y, and local means and variances of those,

    u = mean(d)² / (mean(s)² + mean(d)² + 2 C1),    v = var(d) / (var(s) + var(d) + 2 C2),

and S = (1 - 2u)(1 - 2v). That is the usual formula, in a form that cannot exceed 1.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import correlate1d

from cupyops.ops.masks import masked
from cupyops.ops.ssim.call import SsimCall, window_taps
from cupyops.ops.ssim.pair import LUMA_OF_BLACK, LUMA_WEIGHTS
from cupyops.runtime.operator import Wrt

_FAR = 2  # data beyond this many ranges from zero is moved to zero before it is squared


@np.errstate(invalid="ignore", over="ignore")
def forward(call: SsimCall, wrt: Wrt, *inputs: np.ndarray) -> list[np.ndarray]:
    """The result and any terms. Unless that is the map, also its gradients by the scaled images
    times `pixels`, and any norms."""
    mask, weights = _mask_and_weights(call, inputs)
    x, y = signals(call, inputs[:2], mask)
    scored_weights = weights[_scored(call)]
    if call.reduction == "none":
        (scores,) = evaluate(call, (), x, y, 1)
        if call.has_l1:
            distances = call.l1_weight * abs(_differences(call, x, y))
            scores = call.by_score * (scores - 1) + distances
        return [_weighted(call, scored_weights, scores)]

    def total(array: np.ndarray) -> np.ndarray:
        return array.sum(tuple(range(len(call.result.shape), x.ndim)), np.float64, keepdims=True)  # type: ignore[no-any-return]

    def over(numerator: np.ndarray | int, sums: np.ndarray) -> np.ndarray:
        return np.where(sums == 0, 0, numerator / np.where(sums == 0, 1, sums))

    count = total(scored_weights)
    pixels = total(mask) if call.has_l1 else count
    upstream = scored_weights * (call.by_score * over(pixels, count)).astype(call.real)
    scores, *saved = evaluate(call, wrt, x, y, upstream)
    results = [over(total(_weighted(call, scored_weights, scores)), count)]
    if call.has_l1:
        distance = over(total(_weighted(call, weights, abs(_differences(call, x, y)))), pixels)
        shortfall = over(total(_weighted(call, scored_weights, 1 - scores)), count)
        results = [call.l1_weight * distance - call.by_score * shortfall, distance, *results]
        saved = _with_l1(call, wrt, x, y, weights, saved)
    outputs = [result.reshape(call.result.shape) for result in results[: call.results]]
    outputs += [by_images(call, gradient, mask) for gradient in saved]
    if call.has_norms:
        outputs.append(over(1, np.stack([count, pixels], -1)).reshape(call.norms.shape))
    return outputs


@np.errstate(invalid="ignore", over="ignore")
def backward(call: SsimCall, wrt: Wrt, *arrays: np.ndarray) -> list[np.ndarray]:
    upstream, *saved = arrays[3 if call.mask else 2 :]
    upstream = upstream.astype(call.real)
    if call.reduction == "none":
        mask, weights = _mask_and_weights(call, arrays)
        x, y = signals(call, arrays[:2], mask)
        weights = upstream * weights[_scored(call)]
        _, *gradients = evaluate(call, wrt, x, y, call.by_score * weights)
        if call.has_l1:
            gradients = _with_l1(call, wrt, x, y, weights, gradients)
        gradients = [by_images(call, gradient, mask) for gradient in gradients]
    else:
        each = upstream * saved.pop()[..., 1] if call.has_norms else upstream / call.pixels
        each = np.expand_dims(each, tuple(range(upstream.ndim, len(call.shape))))
        gradients = [gradient.astype(call.real) * each for gradient in saved]
    return [gradient * call.scales[i] for i, gradient in zip(wrt, gradients, strict=True)]


def signals(
    call: SsimCall, images: Sequence[np.ndarray], mask: np.ndarray | int = 1
) -> Sequence[np.ndarray]:
    """Return what is scored: the images or their luma, in their own units and perhaps zeroed."""
    if call.luma:
        images = [
            call.weigh_colours(image) + (LUMA_OF_BLACK / scale - call.low * sum(LUMA_WEIGHTS))
            for image, scale in zip(images, call.scales, strict=True)
        ]
    return [masked(mask, each.astype(call.real)) for each in images] if call.zeroes else images


def by_images(call: SsimCall, gradient: np.ndarray, mask: np.ndarray | int = 1) -> np.ndarray:
    """Return the gradient by an image, given that by its signal."""
    gradient = masked(mask, gradient) if call.zeroes else gradient
    return gradient * call.luma_weights() if call.luma else gradient


def _mask_and_weights(
    call: SsimCall, inputs: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask and the weights of the scores, which are each the given mask or ones."""
    mask = call.mask_or_ones(inputs)
    return mask, mask if call.weighs else np.broadcast_to(np.ones((), call.real), call.shape)


def _weighted(call: SsimCall, weights: np.ndarray | int, values: np.ndarray) -> np.ndarray:
    return masked(weights, values) if call.weighs else weights * values


def _scored(call: SsimCall) -> tuple[slice, ...]:
    """The pixels that have scores."""
    return tuple(slice(margin, -margin or None) for margin in call.on_axes(call.margins))


def _differences(call: SsimCall, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return x - y of the scaled images."""
    scale_x, scale_y = call.scales
    ratio = scale_y / scale_x
    return np.asarray((x.astype(call.real) - y.astype(call.real) * ratio) * scale_x)


def _with_l1(
    call: SsimCall,
    wrt: Wrt,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    gradients: list[np.ndarray],
) -> list[np.ndarray]:
    """The gradients, plus those of the weighted sum of the L1 term."""
    differences = _differences(call, x, y)
    sums = 2 * x.astype(call.real) * call.scales[0] - differences
    signs = np.where(abs(differences) <= call.tie * abs(sums), 0, np.sign(differences))
    slopes = _weighted(call, call.l1_weight * weights, signs)
    return [g - slopes if i else g + slopes for i, g in zip(wrt, gradients, strict=True)]


@np.errstate(invalid="ignore", over="ignore")
def evaluate(
    call: SsimCall, wrt: Wrt, x: np.ndarray, y: np.ndarray, upstream: np.ndarray | int
) -> list[np.ndarray]:
    """The map of S, then the gradients of `sum(upstream * S)` by the scaled images."""
    if x.size == 0:
        return [np.empty(call.map_shape), *(np.empty(x.shape) for _ in wrt)]
    x, offset_x = _prepare(call, x, call.scales[0])
    y, offset_y = _prepare(call, y, call.scales[1])
    s, d = x + y, x - y
    mean_s, mean_d = _blur(call, s), _blur(call, d)
    var_s = np.maximum(_blur(call, s * s) - mean_s**2, 0)
    var_d = np.maximum(_blur(call, d * d) - mean_d**2, 0)
    true_s, true_d = mean_s + (offset_x + offset_y), mean_d + (offset_x - offset_y)
    level = true_s**2 + true_d**2 + 2 * call.c1
    spread = var_s + var_d + 2 * call.c2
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
            _blur_transpose(call, _weighted(call, 4 * upstream, slopes))
            for slopes in (by_mean - mean * by_variance, by_variance)
        )
        return _unpad(call, linear + _weighted(call, quadratic, signal))

    by_s = through(s, mean_s, by_level * u * true_s, by_spread * v)
    by_d = through(d, mean_d, by_level * (u - 1) * true_d, by_spread * (v - 1))
    return [scores, *(by_s - by_d if i else by_s + by_d for i in wrt)]


def _prepare(call: SsimCall, image: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The padded and scaled image less an offset for each plane, and those offsets."""
    image = image.astype(call.real)
    axes = call.layout.spatial
    is_data = np.isfinite(image) & (image != 0) if call.zeroes else np.isfinite(image)
    magnitudes = np.where(is_data, np.abs(image), np.inf)
    nearest = magnitudes.min(axes, keepdims=True)
    sign = np.where((image == nearest).any(axes, keepdims=True), 1, -1).astype(image.dtype)
    offset = np.where(np.isfinite(nearest) & (nearest * scale > _FAR), sign * nearest, 0)
    widths = [(pad, pad) for pad in _pads(call)]
    padded = np.pad(image, widths, "reflect" if call.padding == "reflect" else "constant")
    return (padded - offset) * scale, offset * scale


def _pads(call: SsimCall) -> list[int]:
    return call.on_axes((0, 0, 0) if call.padding == "valid" else call.radii)


def _unpad(call: SsimCall, array: np.ndarray) -> np.ndarray:
    """The transpose of padding, in place."""
    for axis in call.layout.spatial:
        lines, pad = np.moveaxis(array, axis, 0), _pads(call)[axis]
        size = len(lines) - 2 * pad
        if call.padding == "reflect":
            sources = np.pad(np.arange(size), pad, "reflect")
            for i in (*range(pad), *range(pad + size, len(lines))):
                lines[pad + sources[i]] += lines[i]
        array = np.moveaxis(lines[pad : pad + size], 0, axis)
    return array


def _blur(call: SsimCall, array: np.ndarray) -> np.ndarray:
    """The weighted mean of each whole window."""
    windows = zip(call.radii[-call.axes :], call.sigmas[-call.axes :], strict=True)
    for axis, (radius, sigma) in zip(call.layout.spatial, windows, strict=True):
        taps = np.array(window_taps(radius, sigma, call.real), call.real)
        inside = (*[slice(None)] * axis, slice(radius, -radius or None))
        array = correlate1d(array, taps, axis)[inside]
    return array


def _blur_transpose(call: SsimCall, array: np.ndarray) -> np.ndarray:
    return _blur(call, np.pad(array, [(2 * r, 2 * r) for r in call.on_axes(call.radii)]))
