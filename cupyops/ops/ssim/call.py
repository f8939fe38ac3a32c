"""The checked call that SSIM's options and two images' specs make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from cupyops.ops.ssim.options import BOX, LossOptions, Options
from cupyops.ops.ssim.pair import RANGES, ImagePair, check_pair
from cupyops.runtime import checks
from cupyops.runtime.layout import Layout
from cupyops.runtime.spec import FLOAT_TYPES, Spec, dense

MAX_WINDOW = 63
MAX_SIDE = 2**29  # so that indices along an axis, mirrored ones too, fit in 32 bits


@dataclass(frozen=True, kw_only=True)
class SsimCall(ImagePair):
    """With an `ssim_weight`, it is the loss that has an L1 term. The levels of MS-SSIM have the
    reduction "plane": a mean for each channel of each image."""

    radii: tuple[int, ...]  # for D, H and W; 0 where there is no such axis
    sigmas: tuple[float, ...]  # likewise
    padding: str
    c1: float
    c2: float
    low: float  # what luma takes for black
    zeroes: bool  # whether a mask multiplies the images, and not the scores
    ssim_weight: float | None
    terms: bool

    def swapped(self) -> "SsimCall":
        return replace(self, images=self.images[::-1], scales=self.scales[::-1])

    def with_rows_as_slices(self) -> "SsimCall":
        """Return the same call on planes, as one on volumes whose slices have one row."""
        (_, radius_y, radius_x), (_, sigma_y, sigma_x) = self.radii, self.sigmas
        return replace(
            self,
            layout=Layout(self.layout.letters.replace("H", "D")),
            radii=(radius_y, 0, radius_x),
            sigmas=(sigma_y, BOX, sigma_x),
        )

    @property
    def axes(self) -> int:
        return len(self.layout.spatial)

    @property
    def is_volume(self) -> bool:
        return "D" in self.layout.letters

    @property
    def plane_axes(self) -> str:
        """What the kernel of planes takes for N, C, D, H and W. Slices of one row make a plane."""
        return "NCHDW" if self.is_volume and self.axes == 2 else "NCDHW"

    @property
    def plane_shape(self) -> tuple[int, ...]:
        """The shape without those slices of a volume that have no scores."""
        return self._cropped((self.margins[0], 0, 0))

    @property
    def has_l1(self) -> bool:
        return self.ssim_weight is not None

    @property
    def weighs(self) -> bool:
        """Whether a mask weights the scores."""
        return self.mask is not None and not self.zeroes

    @property
    def has_norms(self) -> bool:
        """Whether a mean divides by a sum of the mask."""
        return self.mask is not None and self.reduction != "none" and (self.weighs or self.has_l1)

    @property
    def by_score(self) -> float:
        """The result's derivative by the mean of S."""
        return 1 if self.ssim_weight is None else -self.ssim_weight

    @property
    def l1_weight(self) -> float:
        return 0 if self.ssim_weight is None else 1 - self.ssim_weight

    @property
    def margins(self) -> tuple[int, ...]:
        """The pixels at each end of D, H and W that have no score."""
        return self.radii if self.padding == "valid" else (0, 0, 0)

    def on_axes(self, values: Sequence[int]) -> list[int]:
        """Return the values for D, H and W at the layout's axes, and 0 at the others."""
        named = dict(zip("DHW", values, strict=True))
        return [named.get(letter, 0) for letter in self.layout.letters]

    @property
    def map_shape(self) -> tuple[int, ...]:
        return self._cropped(self.margins)

    def _cropped(self, margins: Sequence[int]) -> tuple[int, ...]:
        return tuple(n - 2 * k for n, k in zip(self.shape, self.on_axes(margins), strict=True))

    @property
    def result(self) -> Spec:
        x, y = self.images
        if self.reduction == "none":
            shared = x.dtype == y.dtype and x.dtype in FLOAT_TYPES
            return self.layout.like(x, self.map_shape, x.dtype if shared else self.real)
        return dense(self.sizes[:2], self.real) if self.reduction == "plane" else self.means

    @property
    def results(self) -> int:
        """How many arrays the user gets: the result, and perhaps the two terms."""
        return 3 if self.terms else 1

    @property
    def count(self) -> int:
        """The number of scores behind each number in the result."""
        if self.reduction == "plane":
            return prod(self.map_shape[axis] for axis in self.layout.spatial)
        return prod(self.map_shape[len(self.result.shape) :])

    @property
    def pixels(self) -> int:
        """The number of L1 terms behind each, or else of scores. It divides the saved gradients."""
        return prod(self.shape[len(self.result.shape) :]) if self.has_l1 else self.count

    @property
    def norms(self) -> Spec:
        """1 over the mask's sums that stand for `count` and `pixels`, or 0 where those are 0."""
        return dense((*self.result.shape, 2), self.real)


@lru_cache(maxsize=64)
def window_taps(radius: int, sigma: float, real: str) -> tuple[float, ...]:
    offsets = np.arange(-radius, radius + 1)
    if sigma == BOX:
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
) -> SsimCall:
    """Return the checked call on x, y and perhaps a mask."""
    pair = check_pair(inputs, options, numbers)
    checks.choice("padding", options.padding, ("same", "valid", "reflect"))
    checks.choice("reduction", options.reduction, ("mean", "image", "none"))
    checks.choice("masking", options.masking, ("weight", "zero"))
    sides = [pair.shape[axis] for axis in pair.layout.spatial]
    windows = _check_windows(options, sides)
    sigmas = _check_sigmas(options.sigma, windows)
    c2 = checks.number("k2", options.k2, 1e-9, 1e9) ** 2
    if checks.flag("sample_covariance", options.sample_covariance):
        c2 *= 1 - 1 / prod(windows)  # which is the same as scaling the variances by the inverse
    weight, terms = _check_loss(options) if isinstance(options, LossOptions) else (None, False)
    call = SsimCall(
        **vars(pair),
        radii=(0, 0, *[window // 2 for window in windows])[-3:],
        sigmas=(BOX, BOX, *sigmas)[-3:],
        padding=options.padding,
        c1=checks.number("k1", options.k1, 1e-9, 1e9) ** 2,
        c2=c2,
        low=checks.number("data_range[0]", options.low, -1e30, 1e30),
        zeroes=pair.mask is not None and options.masking == "zero",
        ssim_weight=weight,
        terms=terms,
    )
    if call.count == 0 and call.result.size:
        raise pair.mean_of_nothing()
    return call


def _check_loss(options: LossOptions) -> tuple[float, bool]:
    terms = checks.flag("terms", options.terms)
    if options.reduction == "none" and terms:
        raise ValueError('terms=True gives two means, so reduction must be "mean" or "image".')
    if options.reduction == "none" and options.padding == "valid":
        raise ValueError(
            'reduction="none" cannot have padding="valid", since the L1 term covers the whole '
            'image and the scores do not. Use padding="same" or "reflect".'
        )
    return checks.number("ssim_weight", options.ssim_weight, *RANGES["ssim_weight"]), terms


def _for_each_axis(name: str, value: Any, axes: int) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(
            f"{name} has {len(values)} values, but x has {axes} spatial axes. Give one value, or "
            "one for each."
        )
    return (values * axes)[:axes]


def _check_windows(options: Options | LossOptions, sides: list[int]) -> list[int]:
    given = _for_each_axis("window", options.window, len(sides))
    # An axis may be left out, but with no window at all there would be no variances.
    narrowest = 3 if all(each == given[0] for each in given) else 1
    windows = [checks.number("window", each, narrowest, MAX_WINDOW) for each in given]
    if any(window % 2 != 1 for window in windows):
        raise ValueError(f"window={options.window!r} must be an odd integer, to have a centre.")
    if options.padding == "valid" and any(n < w for n, w in zip(sides, windows, strict=True)):
        raise ValueError(
            f"x is {by(sides)} pixels, so no whole window={options.window} fits, as "
            'padding="valid" needs. Use a smaller window, or padding="same" or "reflect".'
        )
    if any(side > MAX_SIDE for side in sides):
        raise ValueError(f"x is {by(sides)} pixels, but a side is at most {MAX_SIDE}.")
    return list(map(int, windows))


def _check_sigmas(sigma: Any, windows: list[int]) -> list[float]:
    return [
        BOX if window == 1 or each in (None, BOX) else checks.number("sigma", each, 1e-9, 1e9)
        for each, window in zip(_for_each_axis("sigma", sigma, len(windows)), windows, strict=True)
    ]


def by(sides: Sequence[int]) -> str:
    return " by ".join(map(str, sides))
