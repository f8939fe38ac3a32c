"""The definition of the wavelet transform, with a sparse matrix for each level and axis."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from cupyops.ops.wavelet.filters import Options


def forward(options: Options, x: np.ndarray) -> list[np.ndarray]:
    result, axes = x.copy(), range(-1 - options.axes, -1)
    levels = range(options.levels)
    for level in levels[::-1] if options.is_inverse else levels:
        box: Any = ..., *[slice(x.shape[axis] >> level) for axis in axes], slice(None)
        for axis in axes:
            lines = np.moveaxis(result[box], axis, 0)
            matrix = _level(options, len(lines)).astype(x.dtype)
            lines[...] = (matrix @ lines.reshape(len(lines), -1)).reshape(lines.shape)
    return [result]


def _level(options: Options, n: int) -> csr_array:
    """Return the matrix of one level on an axis of length n.

    Each filter h of K taps gives `Σ h[j] x[(2i + K/2 − j) mod n]`, the low one first.
    """
    filters = np.array(options.filters)
    band, i, j = np.indices((2, n // 2, filters.shape[1])).reshape(3, -1)
    places = band * (n // 2) + i, (2 * i + filters.shape[1] // 2 - j) % n
    matrix = csr_array((filters[band, j], places), (n, n))
    return matrix.T if options.is_inverse else matrix
