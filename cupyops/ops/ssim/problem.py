"""SSIM's options, and the checked problem that they and two images' specs make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from cupyops.runtime import checks
from cupyops.runtime.layout import Layout, resolve_layout
from cupyops.runtime.operator import Batch
from cupyops.runtime.spec import FLOAT_TYPES, INTEGER_TYPES, Spec, dense, working_type

MAX_WINDOW = 63
MAX_SIDE = 2**29  # so that indices along an axis, mirrored ones too, fit in 32 bits

RANGES = {"ssim_weight": (0, 1), "data_range": (1e-30, 1e30)}

_MASK_TYPES = ("bool", *FLOAT_TYPES, *INTEGER_TYPES, "int32", "int64")
_INTEGER_RANGES = {"uint8": 255, "uint16": 65535}


class Options(NamedTuple):
    data_range: float | None = None
    window: int = 11
    sigma: float | None = 1.5
    padding: str = "same"
    k1: float = 0.01
    k2: float = 0.03
    sample_covariance: bool = False
    reduction: str = "mean"
    layout: str | None = None


class LossOptions(NamedTuple):
    ssim_weight: float = 0.2
    data_range: float | None = None
    window: int = 11
    sigma: float | None = 1.5
    padding: str = "same"
    k1: float = 0.01
    k2: float = 0.03
    sample_covariance: bool = False
    reduction: str = "mean"
    layout: str | None = None


@dataclass(frozen=True)
class Problem:
    """SSIM of `images[i] * scales[i]`, whose range is 1, computed in the type `real`.

    With an `ssim_weight`, it is the loss that has an L1 term. The levels of MS-SSIM have the
    reduction "plane": a mean for each channel of each image.
    """

    images: tuple[Spec, Spec]
    scales: tuple[float, float]
    layout: Layout
    real: str
    radius: int
    sigma: float | None
    padding: str
    c1: float
    c2: float
    reduction: str
    mask: Spec | None = None  # broadcast to the images' shape
    own_mask_shape: tuple[int, ...] = ()  # before that
    ssim_weight: float | None = None
    numbers: Spec | None = None  # which stand for the weight, and perhaps the range; see numbers.py
    reads_range: bool = False

    def swapped(self) -> "Problem":
        return replace(self, images=self.images[::-1], scales=self.scales[::-1])

    @property
    def axes(self) -> int:
        return len(self.layout.spatial)

    @property
    def sizes(self) -> tuple[int, ...]:
        """N, C, D, H and W."""
        return self.layout.sizes(self.images[0].shape, "NCDHW")

    @property
    def calls(self) -> int:
        """The number of calls in a stack."""
        return prod(self.images[0].shape[: self.layout.stacked])

    @property
    def slices(self) -> int:
        """Of a volume, that have scores."""
        return self.layout.sizes(self.map_shape, "D")[0]

    @property
    def has_l1(self) -> bool:
        return self.ssim_weight is not None

    @property
    def by_score(self) -> float:
        """The result's derivative by the mean of S."""
        return 1 if self.ssim_weight is None else -self.ssim_weight

    @property
    def l1_weight(self) -> float:
        return 0 if self.ssim_weight is None else 1 - self.ssim_weight

    @property
    def tie(self) -> float:
        """Pixels are equal if `|x - y| <= tie |x + y|`. A float holds 7 / 255 only to rounding."""
        return float(np.finfo(self.real).eps) if self.scales[0] != self.scales[1] else 0

    @property
    def margin(self) -> int:
        """The pixels at each edge that have no score."""
        return self.radius if self.padding == "valid" else 0

    @property
    def map_shape(self) -> tuple[int, ...]:
        shape, spatial = self.images[0].shape, self.layout.spatial
        return tuple(n - 2 * self.margin * (axis in spatial) for axis, n in enumerate(shape))

    @property
    def result(self) -> Spec:
        x, y = self.images
        if self.reduction == "none":
            shared = x.dtype == y.dtype and x.dtype in FLOAT_TYPES
            return self.layout.like(x, self.map_shape, x.dtype if shared else self.real)
        if self.reduction == "plane":
            return dense(self.sizes[:2], self.real)
        kept = self.layout.batch_axes if self.reduction == "image" else self.layout.stacked
        return dense(x.shape[:kept], self.real)

    @property
    def count(self) -> int:
        """The number of scores behind each number in the result."""
        if self.reduction == "plane":
            return prod(self.map_shape[axis] for axis in self.layout.spatial)
        return prod(self.map_shape[len(self.result.shape) :])

    @property
    def pixels(self) -> int:
        """The same for the L1 term, if there is one. It is yet to divide the saved gradients."""
        return prod(self.images[0].shape[len(self.result.shape) :]) if self.has_l1 else self.count

    @property
    def norms(self) -> Spec:
        """With a mask: 1 over its sums, which stand for `count` and `pixels`, or 0 if they are."""
        return dense((*self.result.shape, 2), self.real)

    @property
    def taps(self) -> np.ndarray:
        return np.array(window_taps(self.radius, self.sigma, self.real), self.real)

    def batches(self, *others: Spec) -> list[Batch]:
        """Return the inputs and `others`, such as an upstream gradient, for a `Pass`."""
        axes, arrays = self.layout.batch_axes, [*self.images]
        if self.mask:
            # Only the batch axes need to be broadcast, should it be copied.
            shape = self.mask.shape[:axes] + self.own_mask_shape[axes:]
            arrays.append(self.mask._replace(shape=shape))
        batches = [Batch(array, axes) for array in arrays]
        if self.numbers:
            batches.append(Batch(self.numbers, self.layout.stacked))
        return batches + [Batch(array, min(axes, len(array.shape))) for array in others]


@lru_cache(maxsize=64)
def window_taps(radius: int, sigma: float | None, real: str) -> tuple[float, ...]:
    offsets = np.arange(-radius, radius + 1)
    if sigma is None:
        # The centre takes up the rounding. Taps that miss a sum of 1 bias the variances, by
        # enough to move a photograph's mean by 1e-5.
        taps = np.full(len(offsets), 1 / len(offsets), real)
        taps[radius] = 1 - 2 * radius * float(taps[0])
    else:
        # Rounding before the division gives other libraries' taps to the bit, their bias included.
        # Any other order moves the mean by some 3e-7, which shows where the mean is near 0.
        weights = np.exp(-(offsets**2) / (2 * sigma**2))
        taps = weights.astype(real) / weights.sum().astype(real)
    return tuple(taps.tolist())


def check(
    inputs: Sequence[Spec], options: Options | LossOptions, numbers: Spec | None = None
) -> Problem:
    """`inputs` are x, y and perhaps the mask."""
    x, y, *mask = inputs
    checks.image_type("x", x)
    checks.image_type("y", y)
    if x.shape != y.shape:
        raise ValueError(f"x has shape {x.shape} and y has shape {y.shape}. They must be equal.")
    layout = resolve_layout(options.layout, "x", x.shape, x.stacked)
    checks.choice("padding", options.padding, ("same", "valid", "reflect"))
    checks.choice("reduction", options.reduction, ("mean", "image", "none"))
    sample = checks.flag("sample_covariance", options.sample_covariance)
    window = _check_window(options, [x.shape[axis] for axis in layout.spatial])

    # Scaling the variances by n / (n - 1) is the same as scaling C2 by the inverse.
    c2 = checks.number("k2", options.k2, 1e-9, 1e9) ** 2 * (
        1 - 1 / window ** len(layout.spatial) if sample else 1
    )
    reads_range = numbers is not None and options.data_range is not None
    data_range = 1 if reads_range else options.data_range
    problem = Problem(
        images=(x, y),
        scales=(_scale("x", x, data_range), _scale("y", y, data_range)),
        layout=layout,
        real=working_type(x, y),
        radius=window // 2,
        sigma=None if options.sigma is None else checks.number("sigma", options.sigma, 1e-9, 1e9),
        padding=options.padding,
        c1=checks.number("k1", options.k1, 1e-9, 1e9) ** 2,
        c2=c2,
        reduction=options.reduction,
        mask=_check_mask(mask[0], x, layout) if mask else None,
        own_mask_shape=mask_shape(mask[0], x, layout) if mask else (),
        ssim_weight=_check_loss(options) if isinstance(options, LossOptions) else None,
        numbers=numbers,
        reads_range=reads_range,
    )
    if problem.count == 0 and problem.result.size:
        raise ValueError(
            f"x has shape {x.shape}, so reduction={options.reduction!r} is a mean of nothing."
        )
    return problem


def mask_shape(mask: Spec, image: Spec, layout: Layout) -> tuple[int, ...]:
    """The mask's shape with as many axes as the image's."""
    own_axes = (*range(layout.stacked), *layout.spatial)
    if len(mask.shape) != len(own_axes):
        return mask.shape
    lengths = dict(zip(own_axes, mask.shape, strict=True))
    return tuple(lengths.get(axis, 1) for axis in range(len(image.shape)))


def _check_mask(mask: Spec, image: Spec, layout: Layout) -> Spec:
    if mask.dtype not in _MASK_TYPES:
        raise TypeError(f"mask has type {mask.dtype}. Convert it to bool or to float32.")
    shape = mask_shape(mask, image, layout)
    pairs = zip(shape, image.shape, strict=False)
    if len(shape) != len(image.shape) or any(n != 1 and n != side for n, side in pairs):
        sides = tuple(image.shape[axis] for axis in layout.spatial)
        raise ValueError(
            f"mask has shape {mask.shape}, which does not broadcast to x's shape {image.shape}. "
            f"Give it as many axes as x, or only the spatial ones, {sides}."
        )
    steps = iter(step for step, n in zip(mask.strides, mask.shape, strict=True) if n != 1)
    strides = tuple(0 if n == 1 else next(steps) for n in shape)
    return mask._replace(shape=image.shape, strides=strides)


def _check_loss(options: LossOptions) -> float:
    if options.reduction == "none" and options.padding == "valid":
        raise ValueError(
            'reduction="none" cannot have padding="valid", since the L1 term covers the whole '
            'image and the scores do not. Use padding="same" or "reflect".'
        )
    return checks.number("ssim_weight", options.ssim_weight, *RANGES["ssim_weight"])


def _check_window(options: Options | LossOptions, sides: list[int]) -> int:
    window = checks.number("window", options.window, 3, MAX_WINDOW)
    if window % 2 != 1:
        raise ValueError(f"window={options.window!r} must be an odd integer, to have a centre.")
    if options.padding == "valid" and any(side < window for side in sides):
        raise ValueError(
            f"x is {_by(sides)} pixels, so no whole window={options.window} fits, as "
            'padding="valid" needs. Use a smaller window, or padding="same" or "reflect".'
        )
    if any(side > MAX_SIDE for side in sides):
        raise ValueError(f"x is {_by(sides)} pixels, but a side is at most {MAX_SIDE}.")
    return int(window)


def _by(sides: list[int]) -> str:
    return " by ".join(map(str, sides))


def _scale(name: str, image: Spec, data_range: float | None) -> float:
    if data_range is not None:
        return 1 / checks.number("data_range", data_range, *RANGES["data_range"])
    if image.dtype == "int16":
        raise ValueError(
            f"{name} has type int16, which has no usual range. Pass data_range, the span of its "
            "values (4095 for 12-bit CT, say)."
        )
    return 1 / _INTEGER_RANGES.get(image.dtype, 1)
