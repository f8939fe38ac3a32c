"""The definition of a resize: a sparse matrix along each axis, in float64 or fixed point."""

import numpy as np
from scipy.sparse import csr_array

from cupyops.ops.resize.problem import Problem
from cupyops.ops.resize.weights import FRACTION_BITS, Axis


def forward(problem: Problem, image: np.ndarray) -> list[np.ndarray]:
    if image.size == 0:
        return [np.empty(problem.result.shape, image.dtype)]
    if problem.moves_pixels:
        for index in problem.order():
            image = image.take(problem.axis(index).band().first, index)
        return [image]
    for index in problem.order():
        matrix = resize_matrix(problem.axis(index), problem.fixed_point)
        lines = np.moveaxis(image, index, 0)
        sums = matrix @ lines.astype(matrix.dtype, order="C").reshape(len(lines), -1)
        if problem.fixed_point:
            sums = (
                ((sums + 2 ** (FRACTION_BITS - 1)) >> FRACTION_BITS).clip(0, 255).astype(np.uint8)
            )
        image = np.moveaxis(sums.reshape(-1, *lines.shape[1:]), 0, index)
    if problem.image.dtype in ("uint16", "int16"):
        limits = np.iinfo(problem.image.dtype)
        image = np.rint(image).clip(limits.min, limits.max)
    return [image]


def resize_matrix(axis: Axis, fixed_point: bool) -> csr_array:
    """Without its zeros, so that a NaN spoils only the windows that hold it."""
    rows, columns, values = axis.band(fixed_point).entries()
    return csr_array((values, (rows, columns)), shape=(axis.outputs, axis.inputs))
