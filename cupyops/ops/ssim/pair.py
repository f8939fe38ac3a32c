"""Two images that are scored against each other: the rules that SSIM and PSNR share for their
types, their range, their luma and their mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from numbers import Real
from typing import Any

import numpy as np

from cupyops.ops.masks import Mask, check_mask, with_all_axes
from cupyops.runtime import checks
from cupyops.runtime.layout import Layout, resolve_layout
from cupyops.runtime.operator import Batch, Region
from cupyops.runtime.spec import (
    FLOAT_TYPES,
    INTEGER_RANGES,
    INTEGER_TYPES,
    Spec,
    dense,
    working_type,
)

RANGES = {"ssim_weight": (0, 1), "data_range": (1e-30, 1e30)}

# BT.601's luma of colours from 0 to 1. kernels_cu/ssim/luma.cuh has the same.
LUMA_WEIGHTS = (65.481 / 255, 128.553 / 255, 24.966 / 255)
LUMA_OF_BLACK = 16 / 255

_MASK_TYPES = ("bool", *FLOAT_TYPES, *INTEGER_TYPES, "int32", "int64")


@dataclass(frozen=True, kw_only=True)
class ImagePair:
    """Two checked images. Times their `scales` they have the range 1, and compare in `real`."""

    images: tuple[Spec, Spec]
    scales: tuple[float, float]
    layout: Layout
    real: str
    luma: bool
    mask: Mask | None
    reduction: str
    numbers: Spec | None  # which stand for the weight, and perhaps the range; see numbers.py
    reads_range: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of what is compared, which is the images or their luma."""
        shape = self.images[0].shape
        return self.layout.with_channels(shape, 1) if self.luma else shape

    @property
    def sizes(self) -> tuple[int, ...]:
        """The lengths N, C, D, H and W of what is compared."""
        return self.layout.sizes(self.shape, "NCDHW")

    @property
    def calls(self) -> int:
        """The number of calls in a stack."""
        return prod(self.shape[: self.layout.stacked])

    @property
    def means(self) -> Spec:
        """The result of the reduction "mean" or "image"."""
        kept = self.layout.batch_axes if self.reduction == "image" else self.layout.stacked
        return dense(self.shape[:kept], self.real)

    @property
    def tie(self) -> float:
        """Pixels are equal if `|x - y| <= tie |x + y|`. A float holds 7 / 255 only to rounding."""
        if self.scales[0] == self.scales[1]:
            return 0
        return float(np.finfo(self.real).eps) * (2 if self.luma else 1)

    def batches(self, *others: Spec) -> list[Batch]:
        """Return the inputs and `others`, such as an upstream gradient, for a `Pass`."""
        axes = self.layout.batch_axes
        batches = [Batch(image, axes) for image in self.images]
        if self.mask:
            batches.append(self.mask.batch(axes))
        if self.numbers:
            batches.append(Batch(self.numbers, self.layout.stacked))
        return batches + [Batch(array, min(axes, len(array.shape))) for array in others]

    def channels_for(self, part: Region) -> Region:
        """Return a part of what is compared, with all the channels that it comes from."""
        pairs = zip(self.layout.letters, part, strict=True)
        return tuple(range(3) if letter == "C" and self.luma else each for letter, each in pairs)

    def mean_of_nothing(self) -> ValueError:
        shape = self.images[0].shape
        return ValueError(
            f"x has shape {shape}, so reduction={self.reduction!r} is a mean of nothing."
        )

    def mask_or_ones(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return a weight for each value that is compared, given x, y and any mask."""
        if self.mask:
            return self.mask.broadcast(inputs[2].astype(self.real))
        return np.broadcast_to(np.ones((), self.real), self.shape)

    def luma_weights(self) -> np.ndarray:
        """Return the weights along the images' axis C."""
        shape = self.layout.with_channels((1,) * len(self.shape), 3)
        return np.array(LUMA_WEIGHTS, self.real).reshape(shape)

    def weigh_colours(self, image: np.ndarray) -> np.ndarray:
        """Return the luma less that of black."""
        weighted = image.astype(self.real) * self.luma_weights()
        return np.sum(weighted, self.layout.letters.index("C"), keepdims=True)  # type: ignore[no-any-return]


def check_pair(inputs: Sequence[Spec], options: Any, numbers: Spec | None) -> ImagePair:
    """Return the checked pair x and y, with any mask."""
    x, y, *mask = inputs
    checks.image_type("x", x)
    checks.image_type("y", y)
    if x.shape != y.shape:
        raise ValueError(f"x has shape {x.shape} and y has shape {y.shape}. They must be equal.")
    layout = resolve_layout(options.layout, "x", x.shape, x.stacked)
    luma = checks.flag("luma", options.luma)
    if luma and layout.sizes(x.shape, "C")[0] != 3:
        raise ValueError(
            f"luma=True needs the three channels R, G and B, but x has shape {x.shape} in layout "
            f'"{layout.letters}". Drop any alpha channel, or leave luma out for grey images.'
        )
    if mask and mask[0].dtype not in _MASK_TYPES:
        raise TypeError(f"mask has type {mask[0].dtype}. Convert it to bool or to float32.")
    shape = layout.with_channels(x.shape, 1) if luma else x.shape
    what = "the luma's shape" if luma else "x's shape"
    reads_range = numbers is not None and options.data_range is not None
    data_range = 1 if reads_range else options.data_range
    return ImagePair(
        images=(x, y),
        scales=(_scale("x", x, data_range), _scale("y", y, data_range)),
        layout=layout,
        real=working_type(x, y),
        luma=luma,
        mask=check_mask(mask[0], shape, layout, what) if mask else None,
        reduction=options.reduction,
        numbers=numbers,
        reads_range=reads_range,
    )


def mask_shape(inputs: Sequence[Spec], options: Any) -> tuple[int, ...]:
    return with_all_axes(inputs[2], check_pair(inputs, options, None).layout).shape


def low_and_span(data_range: Any) -> tuple[Any, Any]:
    """Return the lowest value and L, for a `data_range` that may be a pair."""
    if isinstance(data_range, np.ndarray) and data_range.shape == (2,):
        data_range = data_range.tolist()
    if not isinstance(data_range, (tuple, list)):
        return 0.0, data_range
    if len(data_range) != 2 or not all(map(_is_number, data_range)):
        raise TypeError(f"data_range={data_range!r} must be a number, or a pair (low, high).")
    # NumPy's own integers would wrap around.
    low, high = (each.item() if isinstance(each, np.generic) else each for each in data_range)
    if isinstance(low, Real) and isinstance(high, Real) and not low < high:
        raise ValueError(f"data_range={data_range!r} must be (low, high), with low < high.")
    return low, high - low


def _is_number(value: Any) -> bool:
    """Return whether it may be one number. JAX may trace an array, so later checks judge those."""
    return isinstance(value, Real) or hasattr(value, "shape")


def _scale(name: str, image: Spec, data_range: Any) -> float:
    if data_range is not None:
        return 1 / checks.number("data_range", data_range, *RANGES["data_range"])
    if image.dtype == "int16":
        raise ValueError(
            f"{name} has type int16, which has no usual range. Pass data_range, the span of its "
            "values (4095 for 12-bit CT, say)."
        )
    return 1 / INTEGER_RANGES.get(image.dtype, 1)
