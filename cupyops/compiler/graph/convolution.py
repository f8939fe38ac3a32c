"""Chooses how a convolution runs: tap by tap, as its factors, or through Fourier transforms."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.borders import cropped, padded
from cupyops.compiler.graph.fourier import FourierFilter, with_all_axes
from cupyops.compiler.graph.indexing import moved, sliced
from cupyops.compiler.graph.known import Known, fixed, table
from cupyops.compiler.graph.node import Node
from cupyops.compiler.graph.stencils import Bordered, Convolve

MOST_DIRECT_TAPS = 225  # With more, Fourier transforms are faster.

_ROUNDINGS = 4  # of the largest tap, by which a kernel may differ from the product of its factors


def convolved(
    x: Node, kernel: Known, dims: int, mode: str, is_fixed: bool, may_transform: bool = True
) -> Node:
    """Return the convolution of the first `dims` axes. The kernel's others broadcast.

    `mode` is one of `numpy.pad`'s, or "valid". Only a kernel that `is_fixed` is factored.
    """
    shape = with_all_axes(kernel.shape, x.shape)
    if prod(shape[dims:]) == 1:  # Last axes with one tap are as good as channels.
        dims = 1 + max((axis for axis, k in enumerate(shape) if k > 1), default=0)
        if is_fixed and (factors := _factors(kernel)):
            for factor in factors:
                x = convolved(x, factor, len(factor.shape), mode, False)
            return x
    taps = (*shape[:dims], *[1] * (len(shape) - dims))
    transforms = may_transform and prod(taps) > MOST_DIRECT_TAPS
    if mode == "edge" and not transforms:
        return Convolve((x, kernel), x.shape, dims, periodic=False)
    if mode == "wrap":
        return _periodic(x, kernel, dims, transforms)

    # Any other border is a periodic convolution of a padded image, of which no part that has
    # wrapped around is kept. Zeros at one end serve for both.
    starts, lengths, wider = [(k - 1) // 2 for k in taps], x.shape, x
    if mode == "valid":
        lengths = tuple(n - k + 1 for n, k in zip(x.shape, taps, strict=True))
    elif mode == "constant" and transforms:
        starts, wider = [0] * len(taps), padded(x, [(0, k // 2) for k in taps])
    else:
        wider = padded(x, [((k - 1) // 2, k // 2) for k in taps], mode)
    if transforms:
        wider = padded(wider, [(0, each) for each in _speeding_zeros(wider.shape, taps)])
    result = cropped(_periodic(wider, kernel, dims, transforms), starts, lengths)
    return result if mode in ("valid", "constant") else Bordered.of(result, x, kernel, dims, mode)


def shape_on_axes(kernel: Shape, axes: Shape) -> Shape:
    """Return the shape of `on_axes`."""
    if len(kernel) != len(axes):
        raise ValueError(f"A kernel of shape {kernel} must have one axis for each of {axes}.")
    lengths = dict(zip(axes, kernel, strict=True))
    return tuple(lengths.get(axis, 1) for axis in range(max(axes) + 1))


def on_axes(kernel: Known, axes: Shape) -> Known:
    """Return a kernel with its axes in the places of the image's, and one tap on those between."""
    if axes == tuple(range(len(axes))):
        return kernel
    shape, order = shape_on_axes(kernel.shape, axes), np.argsort(axes).tolist()
    same = sliced(moved(kernel, order, range(len(order))), shape)
    return table(
        "kernel", shape, lambda xp, k: k.transpose(order).reshape(shape), kernel, definition=same
    )


def _periodic(x: Node, kernel: Known, dims: int, transforms: bool) -> Node:
    if not transforms:
        return Convolve((x, kernel), x.shape, dims, periodic=True)
    shape = with_all_axes(kernel.shape, x.shape)
    axes = [axis for axis in range(dims) if shape[axis] > 1]
    if len(axes) == dims:
        return FourierFilter.of(x, kernel, dims)
    first, kept = range(len(axes)), (*[shape[a] for a in axes], *[1] * (dims - len(axes)))
    packed = (*kept, *shape[dims:])
    kernel = table(
        "kernel",
        packed,
        lambda xp, array: array.reshape(packed),
        kernel,
        definition=sliced(kernel, packed),
    )
    return moved(FourierFilter.of(moved(x, axes, first), kernel, len(axes)), first, axes)


def _speeding_zeros(shape: Sequence[int], taps: Sequence[int]) -> list[int]:
    """Return by how much each convolved axis falls short of a length with small factors."""
    from scipy.fft import next_fast_len

    return [next_fast_len(n, True) - n if k > 1 else 0 for n, k in zip(shape, taps, strict=True)]


def _factors(kernel: Known) -> list[Known]:
    """Return a kernel for each axis, if this one is their product and they halve the work."""
    lengths = [k for k in kernel.shape if k > 1]
    if 2 * sum(lengths) >= prod(lengths) or not 0 < max(lengths, default=0) <= MOST_DIRECT_TAPS:
        return []
    array, (given,) = kernel.host_array.astype("float64"), kernel.sources
    top: Any = np.unravel_index(abs(array).argmax(), array.shape)
    if not 0 < abs(array[top]) < np.inf:
        return []
    lines = [
        array[(*top[:axis], slice(None), *top[axis + 1 :])].reshape(*[1] * axis, k) / array[top]
        for axis, k in enumerate(array.shape)
        if k > 1
    ]
    lines[0] *= array[top]
    product = prod(line.reshape(with_all_axes(line.shape, array.shape)) for line in lines)
    rounding = np.finfo("float32" if given.array.dtype == "float32" else "float64").eps
    if abs(product - array).max() > _ROUNDINGS * rounding * abs(array[top]):
        return []
    return [fixed("kernel", line, follows=[kernel]) for line in lines]
