"""Shapes and axes, and the checks of those that users give."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.runtime import arrays as interchange
from cupyops.runtime.aliases import ArrayLike

# What a user may pass for some axes. None leaves the choice to the operator.
Axes = int | Sequence[int] | None


def broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(n in (1, m) for n, m in pairs)


def check_broadcasts(name: str, shape: Shape, target: Shape) -> None:
    if not broadcasts(shape, target):
        raise ValueError(
            f"{name} has shape {shape}, which does not broadcast to the expression's {target}."
        )


def whole_numbers(name: str, value: ArrayLike, lowest: int) -> Shape:
    """Return an integer or a sequence of them as a tuple."""
    array = np.atleast_1d(interchange.as_array(name, value))
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name}={value!r} must be an integer or a sequence of integers.")
    if (array < lowest).any():
        raise ValueError(f"{name}={value!r} must hold no number under {lowest}.")
    return tuple(array.tolist())


def distinct_axes(name: str, value: ArrayLike, shape: Shape) -> Shape:
    """Return some axes of an array of that shape. Negative ones count from the end."""
    axes = tuple(a + len(shape) if a < 0 else a for a in whole_numbers(name, value, -len(shape)))
    if len(set(axes)) < len(axes) or any(axis >= len(shape) for axis in axes):
        raise ValueError(f"{name}={value!r} must name distinct axes of shape {shape}.")
    return axes


def chosen_axes(dims: int | None, axes: Axes, shape: Shape) -> Shape:
    """Return the `axes`, or else the first `dims`, or else all."""
    if axes is None:
        count = len(shape) if dims is None else dims
        if not isinstance(count, Integral) or not 1 <= int(count) <= len(shape):
            raise ValueError(
                f"dims={count!r} must count from 1 to all of the axes of shape {shape}."
            )
        return tuple(range(int(count)))
    if dims is not None:
        raise ValueError(f"dims={dims!r} and axes={axes!r} both name the axes. Pass only one.")
    if not (found := distinct_axes("axes", axes, shape)):
        raise ValueError(f"axes={axes!r} must name at least one axis of shape {shape}.")
    return found
