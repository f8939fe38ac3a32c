"""PSNR's options, and the checked call that they and two images' specs make."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from cupyops.ops.ssim.pair import ImagePair, check_pair, low_and_span
from cupyops.runtime import checks
from cupyops.runtime.spec import Spec, dense


class Options(NamedTuple):
    data_range: float | None = None
    luma: bool = False
    reduction: str = "mean"
    layout: str | None = None
    squares: bool = False  # whether the result is the map of squared differences, as Dask needs


def tidied(options: Options) -> Options:
    """Return the options with L in place of a pair, whose low end cancels in each difference."""
    _, span = low_and_span(options.data_range)
    return options if span is options.data_range else options._replace(data_range=span)


@dataclass(frozen=True, kw_only=True)
class PsnrCall(ImagePair):
    squares: bool

    @property
    def factors(self) -> tuple[int, int]:
        """The factors that take x and y to the units of the one with the wider range.

        Being whole, they are exact, whereas a rounded 1 / 255 would bias small differences.
        """
        x, y = self.scales
        return (1, 1) if x == y else (round(x / min(x, y)), round(y / min(x, y)))

    @property
    def scale(self) -> float:
        """The factor that takes those common units to a range of 1."""
        return self.scales[0] / self.factors[0]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[: self.layout.batch_axes]

    @property
    def pixels(self) -> int:
        """The number of values that are compared in one image."""
        return prod(self.shape[self.layout.batch_axes :])

    @property
    def images_per_result(self) -> int:
        return prod(self.batch[len(self.means.shape) :])

    @property
    def result(self) -> Spec:
        return (
            self.layout.like(self.images[0], self.shape, self.real) if self.squares else self.means
        )

    @property
    def slopes(self) -> Spec:
        """The result's derivative by half of each image's sum of squares."""
        return dense(self.batch, self.real)


def check(inputs: Sequence[Spec], options: Options, numbers: Spec | None = None) -> PsnrCall:
    """Return the checked call. `inputs` are x, y and perhaps the mask."""
    pair = check_pair(inputs, options, numbers)
    checks.choice("reduction", options.reduction, ("mean", "image"))
    call = PsnrCall(**vars(pair), squares=options.squares)
    if call.pixels * call.images_per_result == 0 and call.result.size:
        raise pair.mean_of_nothing()
    return call
