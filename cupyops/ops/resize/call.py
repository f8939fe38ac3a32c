"""The options of a resize, and the checked call that they and an image's spec make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import floor
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from cupyops.ops.resize.modes import check_filter, check_type
from cupyops.ops.resize.weights import Axis, Ends
from cupyops.runtime import checks
from cupyops.runtime.layout import Layout, layout_doubts, resolve_layout
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.symbols import most

MAX_SIDE = 2**29  # so that indices along an axis fit in 32 bits


class Options(NamedTuple):
    """A resize's options. The array API also takes one number for `size` or `scale_factor`."""

    size: tuple[int, ...] | None = None
    scale_factor: tuple[float, ...] | None = None
    mode: str = "bilinear"
    antialias: bool = True
    align_corners: bool = False
    first_pass: str | None = None
    layout: str | None = None
    # If set, the operator is the transpose of resizing an image of this shape.
    original: tuple[int, ...] | None = None
    border: str = "drop"


class TileOptions(NamedTuple):
    """The options that give `part` of a resized image of `shape`, from `region` of that image."""

    options: Options
    shape: tuple[int, ...]
    part: tuple[Ends, ...]
    region: tuple[Ends, ...]


@dataclass(frozen=True)
class ResizeCall:
    image: Spec
    layout: Layout
    axes: tuple[Axis, ...]  # one for each spatial axis
    first_pass: str | None = None
    doubts: Sequence[str] = ()

    @property
    def fixed_point(self) -> bool:
        return self.image.dtype == "uint8"

    @property
    def moves_pixels(self) -> bool:
        """Whether each output is a copy of one input."""
        picks = self.axes[0].is_nearest and not self.axes[0].transposed
        return picks or all(axis.is_identity for axis in self.axes)

    @property
    def channels_last(self) -> bool:
        """Whether the channels are innermost in memory, whatever the layout calls the axes."""
        (channels,) = self.layout.sizes(self.image.shape, "C")
        (stride,) = self.layout.strides(self.image, "C")
        sides = [axis for axis in self.layout.spatial if self.image.shape[axis] > 1]
        if channels == 1 or stride == 0 or not sides:
            return self.layout.letters[-1] == "C"
        return bool(abs(stride) < abs(self.image.strides[sides[-1]]))

    @property
    def result(self) -> Spec:
        return self.after(self.layout.spatial, self.image.dtype)

    def axis(self, index: int) -> Axis:
        return self.axes[self.layout.spatial.index(index)]

    def after(self, resized: Sequence[int], dtype: str) -> Spec:
        """Return the image once the axes with these indices are resized, planar or
        channels-last."""
        sizes = enumerate(self.image.shape)
        shape = [self.axis(index).outputs if index in resized else n for index, n in sizes]
        return dense(shape, dtype, self.layout.order(self.channels_last))

    @property
    def changing(self) -> list[int]:
        """The indices of the axes that change."""
        return [index for index in self.layout.spatial if not self.axis(index).is_identity]

    def order(self) -> list[int]:
        """Return the indices of the axes that change, in the order in which they are resized."""
        spatial = self.layout.spatial
        if self.fixed_point:
            order = list(reversed(spatial))
            if self.vertical_first:
                order[:2] = order[1], order[0]
        else:
            # The order is free, so make the image small as early as possible.
            order = sorted(spatial, key=lambda i: self.axis(i).growth)
        return [index for index in order if index in self.changing]

    @property
    def vertical_first(self) -> bool:
        """Whether fixed point resizes the rows before the columns."""
        if len(self.axes) == 1:
            return False
        if self.first_pass:
            return self.first_pass == "vertical"
        # Pillow 13's choice.
        rows, columns = (axis.length - axis.resized for axis in self.axes[-2:])
        return bool(rows > most(0, 2 * columns))


def check(image: Spec, options: Options) -> ResizeCall:
    mode, antialias = check_filter(options.mode, options.antialias, options.first_pass)
    check_type("x", image, mode, options.original is not None)
    shape = (*image.shape[: image.stacked], *options.original) if options.original else image.shape
    layout = resolve_layout(options.layout, "x", shape, image.stacked)
    corners = checks.flag("align_corners", options.align_corners)
    checks.choice("border", options.border, ("drop", "symmetric"))
    lengths = [shape[axis] for axis in layout.spatial]
    transposed = options.original is not None
    mirrors = options.border == "symmetric" and mode != "nearest"
    axes = tuple(
        Axis(*sizes, mode, antialias, corners, transposed, mirrors=mirrors)
        for sizes in check_sizes(lengths, options.size, options.scale_factor, corners)
    )
    if options.size is not None and options.scale_factor is not None:
        axes = tuple(_with_overshoot(axis, options) for axis in axes)
    doubts = () if options.original else layout_doubts(options.layout, shape)
    return ResizeCall(image, layout, axes, options.first_pass, tuple(doubts))


def _with_overshoot(axis: Axis, options: Options) -> Axis:
    """Check an axis whose size and step are both given, so that it may reach past the image."""
    beyond = (axis.resized - 0.5) * axis.step - axis.length
    if beyond < 0:
        return axis
    if axis.is_nearest:
        has_value = options.border == "drop"  # It reads the edge.
    elif axis.mirrors or axis.is_plain:
        has_value = beyond <= MAX_SIDE
    else:
        # Further out, the weights that are left in the image can add up to 0.
        has_value = beyond < (axis.stretch - 1 if axis.mode == "box" else axis.step) / 2
    if not has_value:
        raise ValueError(
            f"size={options.size} at scale_factor={options.scale_factor} puts an output "
            f"{beyond:.3g} samples beyond the edge of x, which mode={axis.mode!r} cannot give with "
            f'border={options.border!r}. Pass a smaller size, or a filter with border="symmetric".'
        )
    return axis._replace(overshoot=beyond + 1)


def check_tile(image: Spec, tile: TileOptions) -> ResizeCall:
    whole = check(dense(tile.shape, image.dtype), tile.options)
    pairs = zip(whole.layout.spatial, whole.axes, strict=True)
    axes = tuple(axis._replace(tile=(tile.part[i], tile.region[i])) for i, axis in pairs)
    return replace(whole, image=image, axes=axes)


def check_sizes(
    lengths: Sequence[int], size: Any, scale_factor: Any, corners: bool
) -> list[tuple[int, int, float]]:
    """Return each axis's length, its new length, and the step between its new samples."""
    if size is None and scale_factor is None:
        raise ValueError("Pass one of size and scale_factor. Neither was given.")
    if corners and size is not None and scale_factor is not None:
        raise ValueError("align_corners=True sets the step, so pass size or scale_factor alone.")
    if not all(0 < n <= MAX_SIDE for n in lengths):
        raise ValueError(f"x has sides {tuple(lengths)}, but each must be from 1 to {MAX_SIDE}.")
    if size is not None:
        resized = [_check_size(n, size) for n in _for_each_axis("size", size, len(lengths))]
        steps = [n / m for n, m in zip(lengths, resized, strict=True)]
    if scale_factor is not None:
        each = _for_each_axis("scale_factor", scale_factor, len(lengths))
        factors = [checks.number("scale_factor", f, 1 / MAX_SIDE, MAX_SIDE) for f in each]
        steps = [1 / f for f in factors]
    if size is None:
        resized = [floor(n * f) for n, f in zip(lengths, factors, strict=True)]
        if not all(0 < m <= MAX_SIDE for m in resized):
            raise ValueError(
                f"scale_factor={scale_factor} turns sides of {tuple(lengths)} into "
                f"{tuple(resized)}, but each must be from 1 to {MAX_SIDE}."
            )
    if corners:
        steps = [(n - 1) / (m - 1) if m > 1 else 0 for n, m in zip(lengths, resized, strict=True)]
    return list(zip(lengths, resized, steps, strict=True))


def _for_each_axis(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, tuple | list) and not (isinstance(value, np.ndarray) and value.ndim):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"{name}={value} has length {len(value)}, but x has {count} spatial axes. "
            "Give a number for each, in the layout's order, or one number for all."
        )
    return list(value)


def _check_size(n: Any, size: Any) -> Any:
    is_fraction = isinstance(n, Real) and not isinstance(n, Integral)
    whole: Any = floor(n) if is_fraction and n % 1 == 0 else n
    # A tracer's symbolic integer is no number, but can be an index. So can an array, at a cost.
    if not hasattr(whole, "__index__") or hasattr(whole, "__array__"):
        raise TypeError(f"size={size!r} must hold integers, not {type(n).__name__}.")
    if not 0 < whole <= MAX_SIDE:
        raise ValueError(f"size={size} must hold numbers from 1 to {MAX_SIDE}.")
    return whole
