"""A list of arrays of any sizes as an operator's first input.

To a plan, a list is its first array and a few totals. So its plan is as cheap as a batch's, and the
same for any sizes. The kernels find each array in a table, which is among the call's numbers.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cupyops.runtime.arrays import mixed_devices
from cupyops.runtime.batches import stack_of
from cupyops.runtime.operator import Operator
from cupyops.runtime.plans import Form

# A row of the table has these, and then the array's shape and its strides in bytes: how many bytes
# it lies from the first array, and the `elements` and the `lengths` of the rows above.
LEADING_COLUMNS = 3


class Totals(NamedTuple):
    """Of the arrays in one call's list."""

    elements: int
    lengths: int = 0  # of all their axes
    widest_stride: int = 0  # in bytes


def summarised(
    forms: Sequence[Form], options: Any, stacked: int, totals: Totals | None = None
) -> tuple[tuple[Form, ...], Any]:
    """Return the forms and the options by which a call with a list is planned.

    Without `totals` they serve only to describe the outputs, and the sizes may be a compiler's.
    """
    listed, (shape, *rest) = forms[: options.listed], forms[0]
    if stacked:
        shape = (*stack_of([form[0] for form in listed], stacked), *shape[stacked:])
    totals = totals or Totals(sum(prod(form[0][stacked:]) for form in listed))
    return ((shape, *rest), *forms[options.listed :]), options._replace(totals=tuple(totals))


def split(flat: Any, listed: Sequence[Any], stacked: int = 0) -> list[Any]:
    """Return a view of each array's gradient, in any front end. A pass lays them end to end."""
    shapes = [tuple(each.shape)[stacked:] for each in listed]
    stack, ends = tuple(flat.shape)[:stacked], pairwise([0, *accumulate(map(prod, shapes))])
    return [
        flat[..., start:stop].reshape((*stack, *shape))
        for shape, (start, stop) in zip(shapes, ends, strict=True)
    ]


class Staging:
    """One call of an operator that has a `stage`. Plan it by `forms` and `options`, which checks
    those, and then get its `numbers`.

    A form is an array's shape, its strides in units of `unit` bytes, its type and maybe its device.
    """

    def __init__(
        self,
        operator: Operator,
        forms: Sequence[Form],
        options: Any,
        stacked: int = 0,
        unit: int = 1,
    ) -> None:
        self._operator, self._stacked = operator, stacked
        self.count = options.images
        self.forms, self.options = tuple(forms), options
        if not options.listed:
            self._shapes = np.array([forms[0][0][stacked:]])
            return
        shapes, strides, *kinds = zip(*forms[: self.count], strict=True)
        _check_alike(operator.inputs[0], shapes, *kinds[:2])
        self._stacked_shapes, self._strides = _as_rows(shapes), _as_rows(strides) * unit
        self._shapes = self._stacked_shapes[:, stacked:]
        self._sizes = np.stack([self._shapes.prod(1), self._shapes.sum(1)], 1)
        widest = int(np.abs(self._strides[:, stacked:]).max(initial=0))
        elements, lengths = self._sizes.sum(0).tolist()
        totals = Totals(elements, lengths, widest)
        self.forms, self.options = summarised(forms, options, stacked, totals)

    def misaligned(self, item: int) -> list[int]:
        """Return the indices of a list's arrays whose strides are no multiples of `item` bytes."""
        return np.nonzero(self._strides % item)[0].tolist() if item > 1 else []

    def checked(self, values: Sequence[np.ndarray | None], apart: Sequence[int] = ()) -> list[Any]:
        """Return what the operator's `stage` gives. `values` and `apart` are as for that."""
        assert self._operator.stage
        return self._operator.stage(self._shapes, self._stack(), values, apart, self.options)

    def numbers(
        self, staged: Iterable[Any], arrays: Sequence[Any], address: Callable[[Any], int]
    ) -> "array[float]":
        """Return what `checked` gave and then a list's table, for an `Upload`."""
        parts = [*staged]
        if self.options.listed:
            parts.append(self._table(np.fromiter(map(address, arrays), np.int64, self.count)))
        return array("d", b"".join([np.asarray(part, "d").tobytes() for part in parts]))

    def _stack(self) -> tuple[int, ...]:
        return stack_of([form[0] for form in self.forms], self._stacked) if self._stacked else ()

    def _table(self, addresses: np.ndarray) -> np.ndarray:
        """The calls of a stack follow each other, as one longer list."""
        stack, depth, axes = self._stack(), self._stacked, self._shapes.shape[1]
        table = np.empty((prod(stack), self.count, LEADING_COLUMNS + 2 * axes))
        table[..., 0] = addresses - addresses[0]
        if depth:
            steps = self._strides[:, :depth] * (self._stacked_shapes[:, :depth] > 1)
            table[..., 0] += np.indices(stack).reshape(depth, -1).T @ steps.T
        table[..., 1:3] = self._sizes
        table[..., 3 : 3 + axes], table[..., 3 + axes :] = self._shapes, self._strides[:, depth:]
        sizes = table.reshape(-1, table.shape[-1])[:, 1:3]
        sizes[:] = sizes.cumsum(0) - sizes
        return table


def _as_rows(rows: Sequence[Sequence[int]]) -> np.ndarray:
    count = len(rows) * len(rows[0])
    return np.fromiter(chain.from_iterable(rows), np.int64, count).reshape(len(rows), -1)


def first_unlike(items: Sequence[Any]) -> int:
    """Return the index of the first item that differs from item 0, or 0 if none does."""
    if items.count(items[0]) == len(items):
        return 0
    return next(i for i, item in enumerate(items) if item != items[0])


def _check_alike(
    name: str, shapes: Sequence[Any], types: Sequence[Any], devices: Sequence[Any] = (None,)
) -> None:
    if i := first_unlike(devices):
        raise mixed_devices((f"{name}[0]", f"{name}[{i}]"), (devices[0], devices[i]))
    if i := first_unlike(types):
        raise TypeError(
            f"{name}[{i}] has type {types[i]}, but {name}[0] has type {types[0]}. "
            "Convert them to one type."
        )
    if i := first_unlike([*map(len, shapes)]):
        raise ValueError(
            f"{name}[{i}] has shape {tuple(shapes[i])}, but {name}[0] has shape "
            f"{tuple(shapes[0])}. They must have the same axes and channels."
        )
