"""The definition of the mode-seeking loss and of its gradients, in NumPy."""

import numpy as np

from cupyops.ops.mode_seeking.problem import Problem
from cupyops.runtime.operator import Wrt


@np.errstate(divide="ignore", invalid="ignore")
def forward(problem: Problem, saving: bool, *inputs: np.ndarray) -> list[np.ndarray]:
    images, latents = (
        np.abs(_difference(problem, inputs, pair)).mean(axis=1, dtype=np.float64) for pair in (0, 1)
    )
    offset = problem.eps if problem.per_sample else problem.eps * latents
    below = images + offset
    # 0 / 0 counts as 0, and has no slope.
    inverse = np.where((below == 0) & (latents == 0), 0, 1 / below)
    ratios = latents * inverse
    slopes = [-ratios * inverse, inverse if problem.per_sample else images * inverse**2]
    sizes = [[inputs[0].size], [inputs[2].size]]
    return [ratios.mean(), np.divide(slopes, sizes)][: 1 + saving]


@np.errstate(invalid="ignore")
def backward(problem: Problem, wrt: Wrt, *arrays: np.ndarray) -> list[np.ndarray]:
    *inputs, upstream, slopes = arrays

    def gradient(i: int) -> np.ndarray:
        factor = (-1) ** i * upstream * slopes[i // 2]
        signs = np.sign(_difference(problem, tuple(inputs), i // 2))
        return np.reshape(signs * factor[:, None], inputs[i].shape)

    return [gradient(i) for i in wrt]


def _difference(problem: Problem, inputs: tuple[np.ndarray, ...], pair: int) -> np.ndarray:
    """Of the images (pair 0) or the latents (1), with a row for each group."""
    a, b = (np.asarray(inputs[2 * pair + i], problem.result.dtype) for i in (0, 1))
    return np.reshape(a - b, (problem.groups, -1))
