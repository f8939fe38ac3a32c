"""The definition of a resize: a sparse matrix along each axis, in float64 or fixed point."""

from typing import Any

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
        image = along(resize_matrix(problem.axis(index), problem.fixed_point), image, index)
        if problem.fixed_point:
            rounded = (image + 2 ** (FRACTION_BITS - 1)) >> FRACTION_BITS
            image = rounded.clip(0, 255).astype(np.uint8)
    if problem.image.dtype in ("uint16", "int16"):
        limits = np.iinfo(problem.image.dtype)
        image = np.rint(image).clip(limits.min, limits.max)
    return [image]


def along(matrix: Any, image: np.ndarray, axis: int) -> np.ndarray:
    """Apply a sparse matrix to each line of an image along an axis, in the matrix's type."""
    lines = np.moveaxis(image, axis, 0)
    sums: np.ndarray = matrix @ lines.astype(matrix.dtype, order="C").reshape(len(lines), -1)
    return np.moveaxis(sums.reshape(len(sums), *lines.shape[1:]), 0, axis)


def resize_matrix(axis: Axis, fixed_point: bool) -> csr_array:
    """Without its zeros, so that a NaN spoils only the windows that hold it."""
    rows, columns, values = axis.band(fixed_point).entries()
    return csr_array((values, (rows, columns)), shape=(axis.outputs, axis.inputs))
