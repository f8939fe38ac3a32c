"""A list of arrays of any sizes as an operator's first input.

To a plan, a list is its first array and a few totals. So its plan is as cheap as a batch's, and the
same for any sizes. The kernels find each array in a table, which is among the call's numbers.
"""

import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from cupyops.runtime.aliases import AnyOptions, FrontArray
from cupyops.runtime.arrays import integer_rows, mixed_devices
from cupyops.runtime.batches import stack_of
from cupyops.runtime.operator import Operator
from cupyops.runtime.plans import Form

# A row of the table has these, and then the array's shape and its strides in bytes: how many bytes
# it lies from the first array, and the `elements` and the `lengths` of the rows above.
LEADING_COLUMNS = 3


class Totals(NamedTuple):
    """The sums over the arrays in one call's list, and their widest stride."""

    elements: int
    lengths: int = 0  # of all their axes
    widest_stride: int = 0  # in bytes


class Reader(NamedTuple):
    """The functions that give each fact of a front end's array.

    A list is read one fact at a time, which takes no Python step and keeps no object for each of
    its arrays.
    """

    strides: Callable[[FrontArray], Sequence[int]]
    dtype: Callable[[FrontArray], object] = attrgetter("dtype")
    device: Callable[[FrontArray], object] | None = None  # None if they are known to share one
    shape: Callable[[FrontArray], Sequence[int]] = attrgetter("shape")


def summarised(
    forms: Sequence[Form], options: AnyOptions, stacked: int
) -> tuple[tuple[Form, ...], AnyOptions]:
    """Return the forms and options that describe the outputs of a call with a list, from a form for
    every input. They are not enough for a plan, but the sizes may be a compiler's."""
    shapes = [form[0] for form in forms[: options.listed]]
    first = (*stack_of(shapes, stacked), *shapes[0][stacked:]), *forms[0][1:]
    totals = Totals(sum(prod(shape[stacked:]) for shape in shapes))
    return (first, *forms[options.listed :]), options._replace(totals=tuple(totals))


def split(flat: FrontArray, listed: Sequence[FrontArray], stacked: int = 0) -> list[FrontArray]:
    """Return a view of each array's gradient, in any front end. A pass lays them end to end."""
    shapes = [tuple(each.shape)[stacked:] for each in listed]
    stack, ends = tuple(flat.shape)[:stacked], pairwise([0, *accumulate(map(prod, shapes))])
    return [
        flat[..., start:stop].reshape((*stack, *shape))
        for shape, (start, stop) in zip(shapes, ends, strict=True)
    ]


class Staging:
    """One call of an operator that has a `stage`. Plan it by `forms` and `options`, which checks
    those, and then get its `numbers`."""

    def __init__(
        self,
        operator: Operator,
        forms: tuple[Form, ...],
        options: AnyOptions,
        listed: Sequence[FrontArray],
        reader: Reader,
        stacked: int = 0,
        unit: int = 1,
    ) -> None:
        """Read a call's list, and refuse one whose arrays are not alike.

        `forms` are those of the first array and of the inputs after any list. `listed` has that
        list's arrays, whose strides `reader` gives in units of `unit` bytes.
        """
        self._operator, self._stacked = operator, stacked
        self.forms, self.options, self.count = forms, options, options.images
        if not listed:
            self._shapes = np.array([forms[0][0][stacked:]])
            return
        _check_alike(operator.inputs[0], listed, reader)
        self._stacked_shapes = _shapes_of(operator.inputs[0], listed, reader)
        self._shapes = self._stacked_shapes[:, stacked:]
        self._strides = integer_rows(map(reader.strides, listed), len(forms[0][0])) * unit
        self._sizes = np.array([self._shapes.prod(1), self._shapes.sum(1)])
        widest = int(np.abs(self._strides[:, stacked:]).max(initial=0))
        self.options = options._replace(totals=(*self._sizes.sum(1).tolist(), widest))
        if stacked:
            shape = (*stack_of(self._stacked_shapes.tolist(), stacked), *forms[0][0][stacked:])
            self.forms = ((shape, *forms[0][1:]), *forms[1:])

    def misaligned(self, item: int) -> list[int]:
        """Return the indices of a list's arrays whose strides are no multiples of `item` bytes."""
        return np.nonzero(self._strides % item)[0].tolist() if item > 1 else []

    def checked(
        self, values: Sequence[np.ndarray | None], apart: Sequence[int] = ()
    ) -> list[np.ndarray]:
        """Return what the operator's `stage` gives. `values` and `apart` are as for that."""
        assert self._operator.stage
        return self._operator.stage(self._shapes, self._stack(), values, apart, self.options)

    def numbers(
        self,
        staged: Iterable[np.ndarray],
        arrays: Sequence[FrontArray],
        address: Callable[[FrontArray], int],
    ) -> "array[float]":
        """Return what `checked` gave and then a list's table, for an `Upload`."""
        numbers = array("d")
        for part in staged:
            numbers.frombytes(part.astype("d").tobytes())
        if self.options.listed:
            addresses = np.fromiter(map(address, arrays), np.int64, self.count)
            numbers.frombytes(self._table(addresses).tobytes())
        return numbers

    def _stack(self) -> tuple[int, ...]:
        return stack_of([form[0] for form in self.forms], self._stacked) if self._stacked else ()

    def _table(self, addresses: np.ndarray) -> np.ndarray:
        """Return a list's table. The calls of a stack follow each other, as one longer list."""
        stack, depth, axes = self._stack(), self._stacked, self._shapes.shape[1]
        table = np.empty((prod(stack), self.count, LEADING_COLUMNS + 2 * axes))
        offsets, sizes = addresses - addresses[0], self._sizes
        if depth:
            steps = self._strides[:, :depth] * (self._stacked_shapes[:, :depth] > 1)
            offsets = offsets + np.indices(stack).reshape(depth, -1).T @ steps.T
            sizes = np.tile(sizes, len(table))
        table[..., 0] = offsets
        table[..., 3 : 3 + axes], table[..., 3 + axes :] = self._shapes, self._strides[:, depth:]
        table.reshape(-1, table.shape[-1])[:, 1:3] = (sizes.cumsum(1) - sizes).T
        return table


def first_unlike(items: Sequence[object]) -> int:
    """Return the index of the first item that differs from item 0, or 0 if none does."""
    if items.count(items[0]) == len(items):
        return 0
    return next(i for i, item in enumerate(items) if item != items[0])


def _check_alike(name: str, listed: Sequence[FrontArray], reader: Reader) -> None:
    if reader.device and (i := first_unlike(devices := [*map(reader.device, listed)])):
        raise mixed_devices((f"{name}[0]", f"{name}[{i}]"), (devices[0], devices[i]))
    if i := first_unlike(types := [*map(reader.dtype, listed)]):
        raise TypeError(
            f"{name}[{i}] has type {types[i]}, but {name}[0] has type {types[0]}. "
            "Convert them to one type."
        )


def _shapes_of(name: str, listed: Sequence[FrontArray], reader: Reader) -> np.ndarray:
    """Return a row for each array, or refuse one that has other axes than the first."""
    try:
        return integer_rows(map(reader.shape, listed), len(reader.shape(listed[0])))
    except struct.error:
        shapes = [tuple(reader.shape(each)) for each in listed]
    i = first_unlike([*map(len, shapes)])
    raise ValueError(
        f"{name}[{i}] has shape {shapes[i]}, but {name}[0] has shape {shapes[0]}. They must have "
        "the same axes and channels."
    )
