"""The definition of MS-SSIM, forward and backward, in NumPy."""

import numpy as np

from cupyops.ops.ms_ssim.problem import Problem
from cupyops.ops.ssim.cpu import evaluate
from cupyops.ops.ssim.problem import Problem as Level
from cupyops.runtime.operator import Wrt


@np.errstate(invalid="ignore", divide="ignore")
def forward(problem: Problem, wrt: Wrt, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    means, gradients = [], []
    images = [x, y]
    for level in problem.levels:
        scores, *by_images = evaluate(level, wrt, images[0], images[1], 1)
        means.append(scores.mean(level.layout.spatial, np.float64).reshape(level.sizes[:2]))
        gradients.append(by_images)
        images = [
            _pool(level, a.astype(level.real) * s)
            for a, s in zip(images, level.scales, strict=True)
        ]
    stack, weights = np.stack(means, -1), np.array(problem.weights)
    products = (np.maximum(stack, 0) ** weights).prod(-1, keepdims=True)
    result = products.reshape(*problem.result.shape, problem.planes_per_result).mean(-1)
    slopes = np.where(stack <= 0, 0, weights * products / stack)
    outputs = [result, slopes.reshape(problem.slopes.shape)]
    for first, *others in zip(*gradients, strict=True):
        pairs = zip(others, problem.coarser_sizes, strict=True)
        rows = [each.reshape(*problem.batch, size) for each, size in pairs]
        outputs += [first, np.concatenate([np.empty((*problem.batch, 0)), *rows], -1)]
    return outputs[: 1 + len(problem.saved(wrt))]


def backward(problem: Problem, wrt: Wrt, *arrays: np.ndarray) -> list[np.ndarray]:
    _, _, upstream, slopes, *saved = arrays
    slopes = np.moveaxis(slopes * upstream[..., None, None] / problem.planes_per_result, -1, 0)
    gradients = []
    for i, first, others in zip(wrt, saved[::2], saved[1::2], strict=True):
        parts = [first, *np.split(others, np.cumsum(problem.coarser_sizes, dtype=int), -1)[:-1]]
        total = None
        for level, slope, part in reversed(list(zip(problem.levels, slopes, parts, strict=True))):
            shape = level.images[0].shape
            each_plane = [1 if axis in level.layout.spatial else n for axis, n in enumerate(shape)]
            own = part.astype(level.real).reshape(shape) * slope.reshape(each_plane) / level.count
            total = own if total is None else own + _unpool(level, total)
        assert total is not None
        gradients.append(total * problem.levels[0].scales[i])
    return gradients


def _pool(level: Level, image: np.ndarray) -> np.ndarray:
    """Means of two on each spatial axis. An odd one first gets a zero at its start."""
    for axis in level.layout.spatial:
        lines = np.moveaxis(image, axis, 0)
        lines = np.concatenate([np.zeros_like(lines[: len(lines) % 2]), lines])
        image = np.moveaxis((lines[::2] + lines[1::2]) / 2, 0, axis)
    return image


def _unpool(level: Level, pooled: np.ndarray) -> np.ndarray:
    """The transpose of that."""
    for axis in level.layout.spatial:
        n = level.images[0].shape[axis]
        pooled = pooled.take((np.arange(n) + n % 2) // 2, axis) / 2
    return pooled
