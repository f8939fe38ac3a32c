"""SSIM's options, and the checked problem that they and two images' specs make."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from cupyops.runtime import checks
from cupyops.runtime.layout import Layout, resolve_layout
from cupyops.runtime.spec import FLOAT_TYPES, Spec, dense, working_type

MAX_WINDOW = 63
MAX_SIDE = 2**29  # so that indices along an axis, mirrored ones too, fit in 32 bits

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


@dataclass(frozen=True)
class Problem:
    """SSIM of `images[i] * scales[i]`, whose range is 1, computed in the type `real`."""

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
            return x.like(self.map_shape, x.dtype if shared else self.real)
        per_image = self.reduction == "image" and self.layout.batched
        return dense(x.shape[:1] if per_image else (), self.real)

    @property
    def count(self) -> int:
        """The number of scores behind each number in the result."""
        return prod(self.map_shape[len(self.result.shape) :])

    @property
    def taps(self) -> np.ndarray:
        offsets = np.arange(-self.radius, self.radius + 1)
        if self.sigma is None:
            # The centre takes up the rounding. Taps that miss a sum of 1 bias the variances, by
            # enough to move a photograph's mean by 1e-5.
            taps = np.full(len(offsets), 1 / len(offsets), self.real)
            taps[self.radius] = 1 - 2 * self.radius * float(taps[0])
            return taps
        # Rounding before the division gives other libraries' taps to the bit, their bias included.
        # Any other order moves the mean by some 3e-7, which shows where the mean is near 0.
        weights = np.exp(-(offsets**2) / (2 * self.sigma**2))
        return np.asarray(weights.astype(self.real) / weights.sum().astype(self.real))


def check(images: Sequence[Spec], options: Options) -> Problem:
    x, y = images
    checks.image_type("x", x)
    checks.image_type("y", y)
    if x.shape != y.shape:
        raise ValueError(f"x has shape {x.shape} and y has shape {y.shape}. They must be equal.")
    layout = resolve_layout(options.layout, "x", x.shape)
    if len(layout.spatial) != 2:
        raise ValueError(
            f'x has shape {x.shape} and layout "{layout.letters}", '
            "but ssim needs the two spatial axes H and W."
        )
    checks.choice("padding", options.padding, ("same", "valid", "reflect"))
    checks.choice("reduction", options.reduction, ("mean", "image", "none"))
    sample = checks.flag("sample_covariance", options.sample_covariance)
    window = _check_window(options, [x.shape[axis] for axis in layout.spatial])

    # Scaling the variances by n / (n - 1) is the same as scaling C2 by the inverse.
    c2 = checks.number("k2", options.k2, 1e-9, 1e9) ** 2 * (1 - 1 / window**2 if sample else 1)
    problem = Problem(
        images=(x, y),
        scales=(_scale("x", x, options.data_range), _scale("y", y, options.data_range)),
        layout=layout,
        real=working_type(x, y),
        radius=window // 2,
        sigma=None if options.sigma is None else checks.number("sigma", options.sigma, 1e-9, 1e9),
        padding=options.padding,
        c1=checks.number("k1", options.k1, 1e-9, 1e9) ** 2,
        c2=c2,
        reduction=options.reduction,
    )
    if problem.count == 0 and problem.result.size:
        raise ValueError(
            f"x has shape {x.shape}, so reduction={options.reduction!r} is a mean of nothing."
        )
    return problem


def _check_window(options: Options, sides: list[int]) -> int:
    window = checks.number("window", options.window, 3, MAX_WINDOW)
    if window % 2 != 1:
        raise ValueError(f"window={options.window!r} must be an odd integer, to have a centre.")
    if options.padding == "valid" and any(side < window for side in sides):
        raise ValueError(
            f"x is {sides[0]} by {sides[1]} pixels, so no whole window={options.window} fits, as "
            'padding="valid" needs. Use a smaller window, or padding="same" or "reflect".'
        )
    if any(side > MAX_SIDE for side in sides):
        raise ValueError(f"x is {sides[0]} by {sides[1]} pixels, but a side is at most {MAX_SIDE}.")
    return int(window)


def _scale(name: str, image: Spec, data_range: float | None) -> float:
    if data_range is not None:
        return 1 / checks.number("data_range", data_range, 1e-30, 1e30)
    if image.dtype == "int16":
        raise ValueError(
            f"{name} has type int16, which has no usual range. Pass data_range, the span of its "
            "values (4095 for 12-bit CT, say)."
        )
    return 1 / _INTEGER_RANGES.get(image.dtype, 1)
