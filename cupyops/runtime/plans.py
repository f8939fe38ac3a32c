"""The cache that spares a repeated call its checks and planning."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

from cupyops.runtime import checks
from cupyops.runtime.operator import Pass

_MOST_PLANS = 1024

_Plan = TypeVar("_Plan")
_Result = TypeVar("_Result")


def cached_plans(build: Callable[..., _Plan]) -> Callable[..., _Plan]:
    """Keep a front end's checked and compiled plans in a bounded cache.

    The key is `build`'s arguments, which hold the arrays' shapes, strides and types just as the
    front end has them, and the options.
    """
    cached = lru_cache(maxsize=_MOST_PLANS)(build)

    @wraps(build)
    def plan(*key: Any) -> _Plan:
        try:
            return cached(*key)
        except TypeError:
            pass  # Perhaps an option cannot be hashed. The checks have the better message for that.
        return build(*key)

    plan.cache_clear = cached.cache_clear  # type: ignore[attr-defined]
    return plan


def with_warnings(step: Pass, run: Callable[..., _Result]) -> Callable[..., _Result]:
    """Make a plan warn of its pass's doubts at each call. A plan with none costs nothing more."""

    def warn_and_run(*arguments: Any) -> _Result:
        checks.warn(*step.doubts)
        return run(*arguments)

    return warn_and_run if step.doubts else run
