"""What an operator may know of an array before it runs: its shape, strides and type."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

FLOAT_TYPES = ("float32", "float64", "float16", "bfloat16")
INTEGER_TYPES = ("uint8", "uint16", "int16")


class Spec(NamedTuple):
    """An array without its data. Strides count elements, and the type has its NumPy name.

    `host` marks a parameter, or its gradient, that stays on the host while the pass runs on a GPU.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    host: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def extent(self) -> int:
        """A bound on the offset of any element, and on any index."""
        pairs = zip(self.shape, self.strides, strict=True)
        return sum((n - 1) * max(abs(stride), 1) for n, stride in pairs)

    def memory_order(self) -> list[int]:
        """The axes from outermost to innermost in memory; C order for a broadcast array."""
        axes = range(len(self.shape))
        long = [axis for axis in axes if self.shape[axis] > 1]
        if any(self.strides[axis] == 0 for axis in long):
            return list(axes)
        # The stride of an axis of length 1 means nothing, so such an axis keeps its place.
        by_stride = iter(sorted(long, key=lambda axis: -abs(self.strides[axis])))
        return [next(by_stride) if axis in long else axis for axis in axes]

    def like(self, shape: Sequence[int] | None = None, dtype: str | None = None) -> "Spec":
        """A dense array with this one's memory order."""
        shape = self.shape if shape is None else shape
        return dense(shape, dtype or self.dtype, self.memory_order())


def dense(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> Spec:
    """An array with no gaps, whose axes lie in memory in `order` (C order by default)."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = step * max(shape[axis], 1)
    return Spec(tuple(shape), tuple(strides), dtype)


def allocator(xp: ModuleType, spec: Spec) -> Callable[[], Any]:
    """A function that makes an uninitialised NumPy or CuPy array to a dense `spec`."""
    order = spec.memory_order()
    empty = partial(xp.empty, tuple(spec.shape[axis] for axis in order), numpy_dtype(spec.dtype))
    if order == sorted(order):
        return empty
    axes = tuple(map(order.index, sorted(order)))
    return lambda: empty().transpose(axes)


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]
    return np.dtype(name)


def item_size(name: str) -> int:
    return 2 if name == "bfloat16" else np.dtype(name).itemsize


def working_type(*specs: Spec) -> str:
    """The type that arithmetic on these arrays is done in."""
    return "float64" if any(spec.dtype == "float64" for spec in specs) else "float32"
