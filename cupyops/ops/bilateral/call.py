"""The bilateral filter's options, and the checked call that they and the inputs' specs make."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, frexp, inf, ldexp, prod
from typing import Any, NamedTuple

import numpy as np

from cupyops.ops.masks import Mask, check_mask
from cupyops.runtime import checks
from cupyops.runtime.layout import Layout, resolve_layout
from cupyops.runtime.operator import Batch, Read
from cupyops.runtime.spec import FLOAT_TYPES, INTEGER_TYPES, Spec, working_type

MAX_RADIUS = {1: 64, 2: 64, 3: 32}  # by the number of spatial axes
MAX_GUIDE_CHANNELS = 32
MAX_SIDE = 2**30  # so that indices along an axis fit in 32 bits

_SIGMA_TYPES = (*FLOAT_TYPES, *INTEGER_TYPES, "int32", "int64")
_DEFAULT_RADIUS = "Unless it is given, the radius is about 2.5 times sigma_spatial."


class Options(NamedTuple):
    radius: tuple[int, ...] | None = None
    layout: str | None = None


class Wanted(NamedTuple):
    """Which gradients a backward pass computes. An image that guides itself has both parts."""

    x: bool
    guide: bool
    spatial: bool
    range: bool


@dataclass(frozen=True)
class BilateralCall:
    x: Spec
    guide: Spec
    mask: Mask | None
    sigma_spatial: Spec
    sigma_range: Spec
    self_guided: bool
    layout: Layout
    radii: tuple[int, ...]  # for each spatial axis

    @property
    def real(self) -> str:
        return working_type(self.x, self.guide)

    @property
    def inputs(self) -> int:
        """The number of the operator's inputs, of which the sigmas are the last two."""
        return (3 if self.self_guided else 4) + (self.mask is not None)

    @property
    def channels(self) -> int:
        return self.layout.sizes(self.x.shape, "C")[0]

    @property
    def guide_channels(self) -> int:
        return self.layout.sizes(self.guide.shape, "C")[0]

    @property
    def saved(self) -> tuple[Spec, ...]:
        """1 / W; and the result in the working type, if its own type would lose digits of that."""
        shape = self.layout.with_channels(self.x.shape, 1)
        norm, exact = (self.layout.like(self.x, each, self.real) for each in (shape, None))
        return (norm,) if self.x.dtype == self.real else (norm, exact)

    @property
    def calls(self) -> int:
        """The number of calls in a stack, each with sigmas of its own."""
        return prod(self.x.shape[: self.layout.stacked])

    def batches(self, arrays: Sequence[Spec]) -> list[Batch]:
        """Return a pass's inputs, of which all but the sigmas are images, for a `Pass`."""
        sigmas, axes = (self.inputs - 2, self.inputs - 1), self.layout.batch_axes
        batches = [Batch(a, a.stacked if i in sigmas else axes) for i, a in enumerate(arrays)]
        if self.mask:
            batches[self.inputs - 3] = self.mask.batch(axes)
        return batches

    def wanted(self, wrt: Sequence[int]) -> Wanted:
        guide = 0 if self.self_guided else 1
        return Wanted(0 in wrt, guide in wrt, self.inputs - 2 in wrt, self.inputs - 1 in wrt)


def settle(options: Any, read: Read) -> Any:
    """Check the sigmas that the host can see, and make `radius` a tuple."""
    default = options.radius is None
    spatial = read(0, False)
    waiting = default and spatial is None
    if waiting:
        spatial = read(0, True)
    for name, sigmas in (("sigma_spatial", spatial), ("sigma_range", read(1, waiting))):
        for sigma in sigmas or ():
            if not 0 < abs(sigma) < inf:
                raise ValueError(f"{name} has the value {sigma}, but it must be finite and not 0.")
    if not default:
        return Options(_whole_numbers(options.radius), options.layout)
    if spatial is None:
        raise ValueError(
            "The default window follows the values of sigma_spatial, which cannot be read while "
            "a call is compiled, traced or captured in a CUDA graph. Pass radius."
        )
    return Options(tuple([default_radius(sigma) for sigma in spatial]), options.layout)


def default_radius(sigma: float) -> int:
    """Return the radius of a width of `max(ceil(5 |sigma|) | 1, 5)`, multiplied in float32."""
    return max(ceil(_to_float32(5 * _to_float32(min(abs(sigma), 1e9)))) // 2, 2)


def _to_float32(value: float) -> float:
    """Round to float32 in plain Python, which a compiler can evaluate as it traces."""
    mantissa, exponent = frexp(value)
    return ldexp(round(mantissa * 2**24), exponent - 24)


def _whole_numbers(radius: Any) -> tuple[int, ...]:
    plain = isinstance(radius, (int, tuple, list))  # a compiler's integer has no attributes to ask
    values = radius.tolist() if not plain and hasattr(radius, "tolist") else radius
    values = values if isinstance(values, (tuple, list)) else (values,)
    if not all(isinstance(value, int | np.integer) and value >= 0 for value in values):
        raise ValueError(
            f"radius={radius!r} must be an integer of 0 or more, or one for each spatial axis."
        )
    return tuple([int(value) for value in values])


def check(inputs: Sequence[Spec], options: Options, masked: bool) -> BilateralCall:
    """Return the checked call on x, the guide unless x is its own, any mask, and the two sigmas."""
    *images, spatial, range_ = inputs
    given_mask = images.pop() if masked else None
    x, guide = images[0], images[-1]
    checks.image_type("x", x)
    checks.image_type("guide", guide)
    layout = resolve_layout(options.layout, "x", x.shape, x.stacked)
    _check_guide(x, guide, layout, "guide" if len(images) == 2 else "x")
    sides = [x.shape[axis] for axis in layout.spatial]
    if any(side > MAX_SIDE for side in sides):
        raise ValueError(f"x has shape {x.shape}, but a side is at most {MAX_SIDE}.")

    for name, sigma in (("sigma_spatial", spatial), ("sigma_range", range_)):
        if sigma.dtype not in _SIGMA_TYPES:
            raise TypeError(f"{name} has type {sigma.dtype}. Convert it to float32.")

    def for_each_axis() -> str:
        others = f", or one for each of the {len(sides)} spatial axes" if len(sides) > 1 else ""
        given = f'x has shape {x.shape} and layout "{layout.letters}"'
        return f"{given}, so it must be one number{others}."

    if spatial.single.size != 1 and spatial.single.shape != (len(sides),):
        raise ValueError(f"sigma_spatial has shape {spatial.shape}. {for_each_axis()}")
    if range_.single.size != 1:
        raise ValueError(f"sigma_range has shape {range_.shape}, but it must be one number.")

    assert options.radius is not None
    if (count := len(options.radius)) not in (1, len(sides)):
        raise ValueError(f"radius={options.radius} has {count} values. {for_each_axis()}")
    # An axis of length 1 has no neighbours, whatever its radius.
    pairs = zip(options.radius * len(sides), sides, strict=False)
    radii = tuple(0 if side == 1 else int(radius) for radius, side in pairs)
    axes = max(len([side for side in sides if side != 1]), 1)
    if max(radii) > MAX_RADIUS[axes]:
        raise ValueError(
            f"The radius is {max(radii)}, but in {axes}D it is at most {MAX_RADIUS[axes]}. "
            + _DEFAULT_RADIUS
        )
    mask = _check_mask(given_mask, x, layout) if given_mask else None
    return BilateralCall(x, guide, mask, spatial, range_, len(images) == 1, layout, radii)


def _check_mask(mask: Spec, x: Spec, layout: Layout) -> Mask:
    if mask.dtype != "bool":
        raise TypeError(
            f"mask has type {mask.dtype}, but a filter's mask says only which pixels count. Pass "
            "booleans, such as depth > 0."
        )
    return check_mask(mask, layout.with_channels(x.shape, 1), layout, "one channel of x,")


def _check_guide(x: Spec, guide: Spec, layout: Layout, name: str) -> None:
    def shapes() -> str:
        return f"x has shape {x.shape} and guide has shape {guide.shape}."

    if len(guide.shape) != len(x.shape):
        raise ValueError(f'{shapes()} Both must have the axes "{layout.letters}".')
    for axes, what in ((range(layout.batch_axes), "batch size"), (layout.spatial, "spatial shape")):
        if any(x.shape[axis] != guide.shape[axis] for axis in axes):
            raise ValueError(f'{shapes()} In layout "{layout.letters}", they differ in {what}.')
    (channels,) = layout.sizes(guide.shape, "C")
    if channels > MAX_GUIDE_CHANNELS or (channels == 0 and x.size):
        raise ValueError(
            f"{name} has {channels} channels, but a guide has from 1 to {MAX_GUIDE_CHANNELS}. "
            "joint_bilateral filters any number of channels under a guide that has fewer."
        )
