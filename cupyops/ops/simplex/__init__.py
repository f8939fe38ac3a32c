"""The projection of `cupyops.proximal.simplex`."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div
from cupyops.runtime.operator import Operator, Pass, Wrt
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.structs import of_type, struct

_THREADS, _MOST_THREADS = 128, 1024
_LONGEST_FOR_A_THREAD = 32
_MANY_LINES = 2**14  # side by side, which keep a GPU busy with a thread for each
_EACH = 8  # elements for a thread of a block


class Options(NamedTuple):
    axis: int  # counted from the end, so it is negative


def _forward(inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    """Describe the projection of a dense array."""
    (z,), axis = inputs, len(inputs[0].shape) + options.axis

    def launches(limits: Limits) -> list[Launch]:
        length, stride = z.shape[axis], prod(z.shape[axis + 1 :])
        count = z.size // length
        is_shared = length > _LONGEST_FOR_A_THREAD and (stride < WARP or count < _MANY_LINES)
        blocks, threads = ceil_div(count, _THREADS), _THREADS
        if is_shared:
            blocks, threads = count, min(ceil_div(length, _EACH * WARP) * WARP, _MOST_THREADS)
        parameters = struct(**of_type("int64", count=count, length=length, stride=stride))
        kernel = Kernel.of("simplex", Real=z.dtype, SHARED=is_shared)
        return [Launch(kernel, blocks, threads, 8 * (WARP + 1), parameters, (0, 1))]

    return Pass((dense(z.shape, z.dtype),), tuple, lambda a: [_projected(a, axis)], launches)


def _projected(array: np.ndarray, axis: int) -> np.ndarray:
    """Return the projection of each line along an axis.

    The level is the highest of those that the k largest elements would have alone.
    """
    z = np.moveaxis(array, axis, -1).astype("float64")
    z -= z.max(-1, keepdims=True)
    levels = (np.sort(z)[..., ::-1].cumsum(-1) - 1) / np.arange(1, z.shape[-1] + 1)
    z -= levels.max(-1, keepdims=True)
    return np.moveaxis(z.clip(0), -1, axis)


SIMPLEX = Operator("projection onto a simplex", ("z",), Options, _forward, None)
