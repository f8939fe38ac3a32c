"""The options of SSIM and of its loss with an L1 term."""

from math import inf
from typing import Any, NamedTuple, TypeVar

from cupyops.ops.ssim.pair import low_and_span
from cupyops.runtime.functions import frozen

BOX = inf  # stands for None among several sigmas, which torch can pass only as floats

_Options = TypeVar("_Options", bound=Any)
_PLAIN_TYPES = frozenset((int, float, type(None)))


class Options(NamedTuple):
    data_range: float | None = None
    window: int | tuple[int, ...] = 11
    sigma: float | tuple[float, ...] | None = 1.5
    padding: str = "same"
    k1: float = 0.01
    k2: float = 0.03
    sample_covariance: bool = False
    reduction: str = "mean"
    layout: str | None = None
    masking: str = "weight"
    luma: bool = False
    low: float = 0.0  # of a pair that was given as data_range


class LossOptions(NamedTuple):
    ssim_weight: float = 0.2
    data_range: float | None = None
    window: int | tuple[int, ...] = 11
    sigma: float | tuple[float, ...] | None = 1.5
    padding: str = "same"
    k1: float = 0.01
    k2: float = 0.03
    sample_covariance: bool = False
    reduction: str = "mean"
    layout: str | None = None
    masking: str = "weight"
    luma: bool = False
    terms: bool = False
    low: float = 0.0


def tidied(options: _Options) -> _Options:
    """Return SSIM's or MS-SSIM's options with sequences as tuples, and a pair as `low` and L."""
    window, sigma = options.window, options.sigma
    if type(window) is int and type(sigma) is float and type(options.data_range) in _PLAIN_TYPES:
        return options
    low, span = low_and_span(options.data_range)
    if isinstance(sigma := frozen(sigma), tuple):
        sigma = tuple([BOX if each is None else each for each in sigma])
    # Only luma depends on the low end. Leaving it out otherwise spares a compiler a new program.
    low = low if options.luma else 0.0
    return options._replace(data_range=span, low=low, window=frozen(window), sigma=sigma)  # type: ignore[no-any-return]
