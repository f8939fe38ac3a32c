"""The definition of MS-SSIM, forward and backward, in NumPy."""

import numpy as np

from cupyops.ops.ms_ssim.call import MsSsimCall
from cupyops.ops.ssim.call import SsimCall
from cupyops.ops.ssim.cpu import by_images, evaluate, signals
from cupyops.runtime.operator import Wrt


@np.errstate(invalid="ignore", divide="ignore")
def forward(call: MsSsimCall, wrt: Wrt, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    means, gradients = [], []
    images = signals(call.levels[0], (x, y))
    for level in call.levels:
        scores, *by_signals = evaluate(level, wrt, images[0], images[1], 1)
        means.append(scores.mean(level.layout.spatial, np.float64).reshape(level.sizes[:2]))
        gradients.append(by_signals)
        images = [
            _pool(level, a.astype(level.real) * s)
            for a, s in zip(images, level.scales, strict=True)
        ]
    stack, weights = np.stack(means, -1), np.array(call.weights)
    products = (np.maximum(stack, 0) ** weights).prod(-1, keepdims=True)
    result = products.reshape(*call.result.shape, call.planes_per_result).mean(-1)
    slopes = np.where(stack <= 0, 0, weights * products / stack)
    outputs = [result, slopes.reshape(call.slopes.shape)]
    for first, *others in zip(*gradients, strict=True):
        pairs = zip(others, call.coarser_sizes, strict=True)
        rows = [each.reshape(*call.batch, size) for each, size in pairs]
        outputs += [first, np.concatenate([np.empty((*call.batch, 0)), *rows], -1)]
    return outputs[: 1 + len(call.saved(wrt))]


def backward(call: MsSsimCall, wrt: Wrt, *arrays: np.ndarray) -> list[np.ndarray]:
    _, _, upstream, slopes, *saved = arrays
    slopes = np.moveaxis(slopes * upstream[..., None, None] / call.planes_per_result, -1, 0)
    gradients = []
    for i, first, others in zip(wrt, saved[::2], saved[1::2], strict=True):
        parts = [first, *np.split(others, np.cumsum(call.coarser_sizes, dtype=int), -1)[:-1]]
        total = None
        for level, slope, part in reversed(list(zip(call.levels, slopes, parts, strict=True))):
            shape = level.shape
            each_plane = [1 if axis in level.layout.spatial else n for axis, n in enumerate(shape)]
            own = part.astype(level.real).reshape(shape) * slope.reshape(each_plane) / level.count
            total = own if total is None else own + _unpool(level, total)
        assert total is not None
        gradients.append(by_images(call.levels[0], total) * call.levels[0].scales[i])
    return gradients


def _halved(level: SsimCall) -> list[int]:
    return [axis for axis, radius in enumerate(level.on_axes(level.radii)) if radius]


def _pool(level: SsimCall, image: np.ndarray) -> np.ndarray:
    """Means of two on each axis that has a window. An odd one first gets a zero at its start."""
    for axis in _halved(level):
        lines = np.moveaxis(image, axis, 0)
        lines = np.concatenate([np.zeros_like(lines[: len(lines) % 2]), lines])
        image = np.moveaxis((lines[::2] + lines[1::2]) / 2, 0, axis)
    return image


def _unpool(level: SsimCall, pooled: np.ndarray) -> np.ndarray:
    """Apply the transpose of the pooling."""
    for axis in _halved(level):
        n = level.shape[axis]
        pooled = pooled.take((np.arange(n) + n % 2) // 2, axis) / 2
    return pooled
