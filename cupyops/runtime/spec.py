"""What an operator may know of an array before it runs: its shape, strides and type."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from types import ModuleType
from typing import NamedTuple

import numpy as np

from cupyops.runtime.aliases import Array
from cupyops.runtime.symbols import most

FLOAT_TYPES = ("float32", "float64", "float16", "bfloat16")
INTEGER_TYPES = ("uint8", "uint16", "int16")
INTEGER_RANGES = {"uint8": 255, "uint16": 65535}  # the value of white, where there is a usual one
NOT_IN_NUMPY = ("bfloat16", "float8")  # how those types' names begin


class Spec(NamedTuple):
    """An array without its data. Strides count elements, and the type has its NumPy name.

    `host` marks a parameter, or its gradient, that stays on the host while the pass runs on a GPU.
    The first `stacked` axes are those of vmap; see batches.py.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    host: bool = False
    stacked: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def extent(self) -> int:
        """A bound on the offset of any element, and on any index."""
        pairs = zip(self.shape, self.strides, strict=True)
        return sum((n - 1) * most(abs(stride), 1) for n, stride in pairs)

    def memory_order(self) -> list[int]:
        """Return the axes from outermost to innermost in memory; C order for a broadcast array."""
        axes = range(len(self.shape))
        long = [axis for axis in axes if self.shape[axis] > 1]
        if any(self.strides[axis] == 0 for axis in long):
            return list(axes)
        # The stride of an axis of length 1 means nothing, so such an axis keeps its place.
        by_stride = iter(sorted(long, key=lambda axis: -abs(self.strides[axis])))
        return [next(by_stride) if axis in long else axis for axis in axes]

    @property
    def single(self) -> "Spec":
        """The array of one call in a stack."""
        return Spec(self.shape[self.stacked :], self.strides[self.stacked :], self.dtype, self.host)

    def like(
        self, shape: Sequence[int] | None = None, dtype: str | None = None, outermost: int = 0
    ) -> "Spec":
        """Return a dense array with this one's memory order, but for its `outermost` first axes."""
        order = [*range(outermost), *[axis for axis in self.memory_order() if axis >= outermost]]
        return dense(self.shape if shape is None else shape, dtype or self.dtype, order)

    def broadcast(self, lengths: Sequence[int]) -> "Spec":
        """Return the view whose first axes have these lengths, where they may have had 1."""
        count = len(lengths)
        steps = [
            0 if n == 1 else step for n, step in zip(self.shape[:count], self.strides, strict=False)
        ]
        shape, strides = (*lengths, *self.shape[count:]), (*steps, *self.strides[count:])
        return self._replace(shape=shape, strides=strides)

    def merges(self, axes: int) -> bool:
        """Whether one stride steps through the first so many axes together, in C order."""
        long = [axis for axis in range(axes) if self.shape[axis] > 1]
        return all(self.strides[a] == self.shape[b] * self.strides[b] for a, b in pairwise(long))

    def merged_stride(self, axes: int) -> int:
        """Return the one stride that steps through the first so many axes, which must merge."""
        if axes == 1:
            return self.strides[0]
        return next((self.strides[a] for a in reversed(range(axes)) if self.shape[a] > 1), 0)

    def lies_as(self, other: "Spec") -> bool:
        """Whether each element has the same offset in an array of the same shape."""
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(a == b or n < 2 for n, a, b in axes) or 0 in self.shape


def dense(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> Spec:
    """Return an array with no gaps, whose axes lie in memory in `order` (C order by default)."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = step * max(shape[axis], 1)
    return Spec(tuple(shape), tuple(strides), dtype)


def allocator(xp: ModuleType, spec: Spec) -> Callable[[], Array]:
    """Return a function that makes an uninitialised NumPy or CuPy array to a dense `spec`."""
    order = spec.memory_order()
    empty = partial(xp.empty, tuple(spec.shape[axis] for axis in order), numpy_dtype(spec.dtype))
    if order == sorted(order):
        return empty
    return partial(_transposed, empty, tuple(map(order.index, sorted(order))))


def _transposed(empty: Callable[[], Array], axes: tuple[int, ...]) -> Array:
    return empty().transpose(axes)


def numpy_dtype(name: str) -> np.dtype:
    if name.startswith(NOT_IN_NUMPY):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
    return np.dtype(name)


def item_size(name: str) -> int:
    if name.startswith(NOT_IN_NUMPY):
        return 2 if name == "bfloat16" else 1
    return np.dtype(name).itemsize


def bits_type(name: str) -> str:
    """Return the kernels' integer type of a type's size, for elements that are only moved."""
    return {1: "uint8", 2: "uint16", 4: "int32", 8: "int64"}[item_size(name)]


def working_type(*specs: Spec) -> str:
    """Return the type that arithmetic on these arrays is done in."""
    return "float64" if any(spec.dtype == "float64" for spec in specs) else "float32"
