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
    groups = np.arange(ceil_div(axis.outputs, ROWS))
    first = band.first[::ROWS]
    end = band.end[np.minimum(ROWS * groups + ROWS, axis.outputs) - 1]
    start = np.where(groups % 2, end - 1, first)
    outputs, inputs, values = band.entries()
    group = outputs // ROWS
    weights = np.zeros((len(groups), row_pitch(axis), ROWS), real)
    weights[group, np.abs(inputs - start[group]), outputs - group * ROWS] = values
    return _join(np.stack([start, end - first], axis=1), weights)


def for_columns(axis: Axis, real: str) -> bytes:
    """The number of taps and each output's first input column, then weights[tap / 4, output, 4]."""
    band = axis.band(real == "int32")
    taps = max((band.end - band.first).max(), 1)
    first = np.minimum(band.first, axis.inputs - taps)
    outputs, inputs, values = band.entries()
    tap = inputs - first[outputs]
    weights = np.zeros((ceil_div(taps, 4), axis.outputs, 4), real)
    weights[tap >> 2, outputs, tap & 3] = values
    return _join(np.append(taps, first), weights)


def _aligned(integers: int) -> int:
    return ceil_div(4 * integers, 16) * 16


def _join(integers: np.ndarray, weights: np.ndarray) -> bytes:
    header = integers.astype(np.int32).tobytes().ljust(_aligned(integers.size), b"\0")
    return header + weights.tobytes()
