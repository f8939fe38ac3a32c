"""An axis's matrix, laid out for kernels_cu/resample.cu. Each table is integers, then weights."""

import numpy as np

from cupyops.ops.resize.weights import Axis
from cupyops.runtime.kernel import ceil_div

ROWS = 8  # the output rows of a block
_BATCH = 16  # the kernel reads this many rows of weights at a time


def row_pitch(axis: Axis) -> int:
    return ceil_div(axis.span(ROWS), _BATCH) * _BATCH


def row_weights_start(axis: Axis) -> int:
    return _aligned(2 * ceil_div(axis.outputs, ROWS))


def column_weights_start(axis: Axis) -> int:
    return _aligned(1 + axis.outputs)


def for_rows(axis: Axis, real: str) -> bytes:
    """For each group of output rows: the first input row and a count; then weights[row, ROWS].

    Odd groups take their input rows upwards.
    """
    band = axis.band(real == "int32")
    rows = np.arange(ceil_div(axis.outputs, ROWS) * ROWS).reshape(-1, 1, ROWS)
    first = band.first[::ROWS]
    end = band.end[np.minimum(rows[:, 0, -1], axis.outputs - 1)]
    step = 1 - 2 * (np.arange(len(rows)) % 2)
    start = np.where(step > 0, first, end - 1)
    inputs = start[:, None] + step[:, None] * np.arange(row_pitch(axis))
    return _join(np.stack([start, end - first], axis=1), band.at(rows, inputs[..., None]), real)


def for_columns(axis: Axis, real: str) -> bytes:
    """The number of taps and each output's first input column, then weights[tap / 4, output, 4]."""
    band = axis.band(real == "int32")
    taps = band.weights.shape[1] if axis.transposed else (band.end - band.first).max()
    first = np.minimum(band.first, axis.inputs - taps)
    offsets = np.arange(ceil_div(taps, 4) * 4).reshape(-1, 1, 4)
    weights = band.at(np.arange(axis.outputs)[:, None], first[:, None] + offsets)
    return _join(np.append(taps, first), weights, real)


def _aligned(integers: int) -> int:
    return ceil_div(4 * integers, 16) * 16


def _join(integers: np.ndarray, weights: np.ndarray, real: str) -> bytes:
    header = integers.astype(np.int32).tobytes().ljust(_aligned(integers.size), b"\0")
    return header + weights.astype(real).tobytes()
