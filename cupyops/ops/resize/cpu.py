"""The definition of a resize: a sparse matrix along each axis, in float64 or fixed point."""

import numpy as np
from scipy.sparse import csr_array

from cupyops.ops.resize.call import ResizeCall
from cupyops.ops.resize.weights import FRACTION_BITS, Axis


def forward(call: ResizeCall, image: np.ndarray) -> list[np.ndarray]:
    if image.size == 0:
        return [np.empty(call.result.shape, image.dtype)]
    if call.moves_pixels:
        for index in call.order():
            image = image.take(call.axis(index).band().first, index)
        return [image]
    for index in call.order():
        image = along(resize_matrix(call.axis(index), call.fixed_point), image, index)
        if call.fixed_point:
            rounded = (image + 2 ** (FRACTION_BITS - 1)) >> FRACTION_BITS
            image = rounded.clip(0, 255).astype(np.uint8)
    if call.image.dtype in ("uint16", "int16"):
        limits = np.iinfo(call.image.dtype)
        image = np.rint(image).clip(limits.min, limits.max)
    return [image]


def along(matrix: csr_array, image: np.ndarray, axis: int) -> np.ndarray:
    """Apply a sparse matrix to each line of an image along an axis, in the matrix's type."""
    lines = np.moveaxis(image, axis, 0)
    sums: np.ndarray = matrix @ lines.astype(matrix.dtype, order="C").reshape(len(lines), -1)
    return np.moveaxis(sums.reshape(len(sums), *lines.shape[1:]), 0, axis)


def resize_matrix(axis: Axis, fixed_point: bool) -> csr_array:
    """Return an axis's matrix without its zeros, so that a NaN spoils only its own windows."""
    rows, columns, values = axis.band(fixed_point).entries()
    return csr_array((values, (rows, columns)), shape=(axis.outputs, axis.inputs))
