"""The definition of PSNR, forward and backward, in NumPy."""

from collections.abc import Sequence

import numpy as np

from cupyops.ops.masks import masked
from cupyops.ops.psnr.call import PsnrCall
from cupyops.runtime.operator import Wrt


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def forward(call: PsnrCall, wrt: Wrt, *inputs: np.ndarray) -> list[np.ndarray]:
    """Return the result, and for gradients the slopes."""
    weights = call.mask_or_ones(inputs)
    squares = masked(weights, _differences(call, inputs) ** 2)
    if call.squares:
        return [squares]
    axes = tuple(range(len(call.batch), squares.ndim))
    total, weight = squares.sum(axes, np.float64), weights.sum(axes, np.float64)
    decibels = np.where(weight == 0, 0, -10 * np.log10(total / weight))
    result = decibels.reshape(*call.result.shape, call.images_per_result).mean(-1)
    slopes = np.where(total == 0, 0, -20 / np.log(10) / total / call.images_per_result)
    return [result, slopes] if wrt else [result]


@np.errstate(invalid="ignore", over="ignore")
def backward(call: PsnrCall, wrt: Wrt, *arrays: np.ndarray) -> list[np.ndarray]:
    *inputs, upstream, slopes = arrays
    each = np.expand_dims(upstream * slopes, tuple(range(slopes.ndim, len(call.shape))))
    gradient = masked(call.mask_or_ones(inputs), each * _differences(call, inputs))
    if call.luma:
        gradient = gradient * call.luma_weights()
    return [gradient * (-call.scales[1] if i else call.scales[0]) for i in wrt]


def _differences(call: PsnrCall, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the differences of the scaled images, or of their luma."""
    x, y = (image.astype(call.real) * n for image, n in zip(inputs, call.factors, strict=False))
    differences = np.where(abs(x - y) < 2 * call.tie * abs(y), 0, x - y)
    if call.luma:
        differences = call.weigh_colours(differences)
    return np.asarray(differences * call.scale)
