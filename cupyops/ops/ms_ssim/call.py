"""MS-SSIM's options, and the SSIM calls of its levels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import NamedTuple

from cupyops.ops.ssim.call import SsimCall, by
from cupyops.ops.ssim.call import check as check_ssim
from cupyops.ops.ssim.options import Options as SsimOptions
from cupyops.runtime import checks
from cupyops.runtime.spec import Spec, dense

WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
MOST_LEVELS = 12


class Options(NamedTuple):
    data_range: float | None = None
    weights: tuple[float, ...] | None = None
    window: int | tuple[int, ...] = 11
    sigma: float | tuple[float, ...] | None = 1.5
    k1: float = 0.01
    k2: float = 0.03
    reduction: str = "mean"
    layout: str | None = None
    luma: bool = False
    low: float = 0.0


@dataclass(frozen=True)
class MsSsimCall:
    """Each level has a mean for each plane. The images after the first are dense and scaled."""

    levels: tuple[SsimCall, ...]
    weights: tuple[float, ...]
    result: Spec

    @property
    def inputs(self) -> int:
        return 3 if self.levels[0].numbers else 2

    @property
    def batch(self) -> tuple[int, ...]:
        first = self.levels[0]
        return first.images[0].shape[: first.layout.batch_axes]

    @property
    def slopes(self) -> Spec:
        """The derivatives of each plane's product by its levels' means."""
        return dense((*self.batch, self.levels[0].sizes[1], len(self.levels)), self.result.dtype)

    @property
    def coarser_sizes(self) -> list[int]:
        """The elements of one image of the batch, at each level but the first."""
        return [prod(level.sizes[1:]) for level in self.levels[1:]]

    @property
    def coarser(self) -> Spec:
        """An array that holds those levels of each image, one after another."""
        return dense((*self.batch, sum(self.coarser_sizes)), self.result.dtype)

    @property
    def planes_per_result(self) -> int:
        return prod(self.batch[len(self.result.shape) :]) * self.levels[0].sizes[1]

    def saved(self, wrt: Sequence[int]) -> list[Spec]:
        """The slopes; and for each image or its luma, the gradients of the sums of scores at the
        first level and then at the others."""
        first = self.levels[0]
        finest = [first.layout.like(first.images[i], first.shape) for i in wrt]
        gradients = [spec for each in finest for spec in (each, self.coarser)]
        return [self.slopes, *gradients] if wrt else []


def check(images: Sequence[Spec], options: Options, numbers: Spec | None = None) -> MsSsimCall:
    checks.choice("reduction", options.reduction, ("mean", "image"))
    weights = _check_weights(options.weights)
    shared = {name: value for name, value in options._asdict().items() if name != "weights"}
    first = check_ssim(images, SsimOptions(**shared), numbers)
    _check_sides(first, len(weights), options.window)

    levels, shape = [replace(first, padding="valid", reduction="plane")], first.shape
    for _ in weights[1:]:
        pairs = zip(shape, first.on_axes(first.radii), strict=True)
        shape = tuple((n + 1) // 2 if radius else n for n, radius in pairs)
        pooled = dense(shape, first.real, first.layout.order(channels_last=False))
        levels.append(
            replace(
                levels[0], images=(pooled, pooled), scales=(1, 1), luma=False, reads_range=False
            )
        )
    # An infinite C1 leaves the second fraction of S.
    levels[:-1] = [replace(level, c1=inf) for level in levels[:-1]]
    return MsSsimCall(tuple(levels), weights, first.result)


def _check_sides(first: SsimCall, levels: int, window: object) -> None:
    sides, radii = first.sizes[-first.axes :], first.radii[-first.axes :]
    pairs = list(zip(sides, radii, strict=True))
    # A side of n is ceil(n / 2) at the next level.
    fitting = (k for k in range(levels, 0, -1) if all(n > radius << k for n, radius in pairs))
    if (most := next(fitting, 0)) == levels:
        return
    needed = [radius << levels for radius in (radii if len(set(radii)) > 1 else radii[:1])]
    advice = f"Pass at most {most} weights, or a smaller window" if most else "Use a smaller window"
    raise ValueError(
        f"x is {by(sides)} pixels, but {levels} weights with window={window} need sides of "
        f"over {by(needed)}. {advice}."
    )


def _check_weights(weights: object) -> tuple[float, ...]:
    values = weights.tolist() if hasattr(weights, "tolist") else weights
    if values is None:
        return WEIGHTS
    if not isinstance(values, tuple | list) or not 1 <= len(values) <= MOST_LEVELS:
        raise ValueError(f"weights={weights!r} must list from 1 to {MOST_LEVELS} numbers.")
    return tuple(checks.number("weights", value, 0, 1e3) for value in values)
