"""MS-SSIM's options, and the SSIM problems of its levels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import NamedTuple

from cupyops.ops.ssim import problem as single
from cupyops.runtime import checks
from cupyops.runtime.spec import Spec, dense

WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
MOST_LEVELS = 12


class Options(NamedTuple):
    data_range: float | None = None
    weights: tuple[float, ...] | None = None
    window: int = 11
    sigma: float | None = 1.5
    k1: float = 0.01
    k2: float = 0.03
    reduction: str = "mean"
    layout: str | None = None


@dataclass(frozen=True)
class Problem:
    """Each level has a mean for each plane. The images after the first are dense and scaled."""

    levels: tuple[single.Problem, ...]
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
        """The slopes; and each image's gradients of the sums of scores, at the first level and then
        at the others."""
        first = self.levels[0]
        gradients = [
            spec for i in wrt for spec in (first.layout.like(first.images[i]), self.coarser)
        ]
        return [self.slopes, *gradients] if wrt else []


def check(images: Sequence[Spec], options: Options, numbers: Spec | None = None) -> Problem:
    checks.choice("reduction", options.reduction, ("mean", "image"))
    weights = _check_weights(options.weights)
    shared = {name: value for name, value in options._asdict().items() if name != "weights"}
    first = single.check(images, single.Options(**shared), numbers)
    spatial, shape = first.layout.spatial, first.images[0].shape
    # A side of n is ceil(n / 2) at the next level.
    fitting = (
        n for n in range(len(weights), 0, -1) if all(shape[a] > first.radius << n for a in spatial)
    )
    if (most := next(fitting, 0)) < len(weights):
        sides = " by ".join(str(shape[axis]) for axis in spatial)
        advice = (
            f"Pass at most {most} weights, or a smaller window" if most else "Use a smaller window"
        )
        raise ValueError(
            f"x is {sides} pixels, but {len(weights)} weights with window={options.window} need "
            f"sides of over {first.radius << len(weights)}. {advice}."
        )

    levels = [replace(first, padding="valid", reduction="plane")]
    for _ in weights[1:]:
        shape = tuple((n + 1) // 2 if axis in spatial else n for axis, n in enumerate(shape))
        pooled = dense(shape, first.real, first.layout.order(channels_last=False))
        levels.append(replace(levels[0], images=(pooled, pooled), scales=(1, 1), reads_range=False))
    # An infinite C1 leaves the second fraction of S.
    levels[:-1] = [replace(level, c1=inf) for level in levels[:-1]]
    return Problem(tuple(levels), weights, first.result)


def _check_weights(weights: object) -> tuple[float, ...]:
    values = weights.tolist() if hasattr(weights, "tolist") else weights
    if values is None:
        return WEIGHTS
    if not isinstance(values, tuple | list) or not 1 <= len(values) <= MOST_LEVELS:
        raise ValueError(f"weights={weights!r} must list from 1 to {MOST_LEVELS} numbers.")
    return tuple(checks.number("weights", value, 0, 1e3) for value in values)
