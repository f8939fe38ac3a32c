"""The two whole steps of `cupyops.proximal.patch_NLM`: an image's extremes, and non-local means.

Their inputs are dense, and may open with stacked axes.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div
from cupyops.runtime.operator import Operator, Pass, Wrt
from cupyops.runtime.spec import Spec, dense, item_size
from cupyops.runtime.structs import of_type, struct

LARGEST_PATCH = WARP - 1

_THREADS = 128
_MOST_ROWS = 8  # of a strip
_HELD_BYTES = 128  # of one of a lane's three columns of pixels, so that they fit the registers

_SEARCHING_THREADS, _MOST_SEARCHING_BLOCKS = 256, 1024


class Options(NamedTuple):
    """The sides of a patch and of the search window, which are odd."""

    patch: int
    search: int

    @property
    def margin(self) -> int:
        return self.patch // 2 + self.search // 2


def _means(inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    """Describe the non-local means.

    The image's last axes are rows, columns and channels. The result lacks its margins.
    """
    (x,), (patch, search) = inputs, options
    *stack, height, width, channels = x.shape
    rows, columns = height - 2 * options.margin, width - 2 * options.margin

    def launches(limits: Limits) -> list[Launch]:
        held = _HELD_BYTES // (channels * item_size(x.dtype))
        strip = min(max(held - (patch - 1), patch // 2, 1), _MOST_ROWS)
        down, across = ceil_div(rows, strip), ceil_div(columns, WARP - (patch - 1))
        count = prod(stack) * down * across
        parameters = struct(
            **of_type("int64", count=count),
            **of_type("int32", rows=rows, columns=columns, down=down, across=across),
        )
        kernel = Kernel.of(
            "nlm", Real=x.dtype, CHANNELS=channels, PATCH=patch, SEARCH=search, ROWS=strip
        )
        return [Launch(kernel, ceil_div(count * WARP, _THREADS), _THREADS, 0, parameters, (0, 1))]

    result = dense((*stack, rows, columns, channels), x.dtype)
    return Pass((result,), tuple, lambda image: [_means_on_cpu(image, options)], launches)


def _means_on_cpu(image: np.ndarray, options: Options) -> np.ndarray:
    patch, search = options
    rows, columns = (n - 2 * options.margin for n in image.shape[:2])
    shift, reach = search // 2, patch // 2

    def window(array: np.ndarray, i: int, j: int, more: int = 0) -> np.ndarray:
        return array[i : i + rows + more, j : j + columns + more]

    own = window(image, shift, shift, patch - 1)
    sums, weights = np.zeros_like(window(image, 0, 0)), np.zeros((rows, columns, 1), image.dtype)
    for top, left in np.ndindex(search, search):
        shifted = window(image, top, left, patch - 1)
        squares = np.square(own - shifted).mean(-1, keepdims=True)
        down = sum(squares[i : i + rows] for i in range(patch))
        weight = np.exp(-sum(down[:, j : j + columns] for j in range(patch)) / patch**2)  # type: ignore[index]
        sums += weight * window(shifted, reach, reach)
        weights += weight
    sums /= weights
    return sums


def _extremes(inputs: Sequence[Spec], options: None, wrt: Wrt) -> Pass:
    """Describe the search for the extremes.

    The result has a last axis of 2, for the lowest element and the highest.
    """
    (x,), stack = inputs, inputs[0].shape[: inputs[0].stacked]
    length, threads = x.size // prod(stack), _SEARCHING_THREADS
    blocks = min(ceil_div(length, 4 * threads), _MOST_SEARCHING_BLOCKS)

    def launch(length: int, blocks: int, arrays: tuple[int, int]) -> Launch:
        parameters = struct(**of_type("int64", length=length), **of_type("int32", blocks=blocks))
        kernel, shared_bytes = Kernel.of("extremes", Real=x.dtype), 16 * threads // WARP
        return Launch(kernel, prod(stack) * blocks, threads, shared_bytes, parameters, arrays)

    return Pass(
        (dense((*stack, 2), x.dtype),),
        lambda: (dense((*stack, blocks, 2), x.dtype),),
        lambda array: [np.array([array.min(), array.max()])],
        lambda limits: [launch(length, blocks, (0, 2)), launch(2 * blocks, 1, (2, 1))],
    )


MEANS = Operator("non-local mean", ("x",), Options, _means, None)
EXTREMES = Operator("search for the extremes", ("x",), None, _extremes, None)
