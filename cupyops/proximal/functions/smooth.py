"""A smooth function of the user's, whose proximal step is found by descent."""

from collections.abc import Callable
from math import isfinite
from typing import Any

import numpy as np

from cupyops.compiler.graph.known import dense
from cupyops.proximal.arrays import number_array
from cupyops.proximal.expression import ExpressionLike, holds_complex
from cupyops.proximal.functions.base import ProxFn
from cupyops.runtime import arrays as interchange
from cupyops.runtime.aliases import Array

_MOST_TRIALS = 1000
_ROUNDINGS = 4  # a move of this many units in the last place is the last


class diff_fn(ProxFn):
    """A smooth convex f, given by its value ``func(z)`` and its gradient ``fprime(z)``.

    Both get a NumPy or CuPy array of the expression's shape, and must leave it as it is. The
    proximal step descends from its argument, where they must be finite. It calls them several
    times, and on a GPU it waits for each call. The gradient at a complex z is
    ``∂f/∂Re z + i ∂f/∂Im z``.

    `bounds` has a pair (lower, upper) for each element, in C order, with None for no bound. Outside
    them f is infinite. `factr` is ignored: the descent goes on to the type's rounding.

    >>> from cupyops.proximal import Variable
    >>> f = diff_fn(Variable(1), lambda z: (z**4).sum(), lambda z: 4 * z**3)
    >>> f.prox(4, [2.0]).round(6)
    array([1.])
    """

    def __init__(
        self,
        lin_op: ExpressionLike,
        func: Callable[[Array], float],
        fprime: Callable[[Array], Array],
        bounds: Any = None,
        factr: float = 1e7,
        **terms: ExpressionLike,
    ) -> None:
        super().__init__(lin_op, **terms)
        for name, function in (("func", func), ("fprime", fprime)):
            if not callable(function):
                raise TypeError(f"{name} must be a function of one array, not {function!r}.")
        self._func, self._fprime = func, fprime
        if bounds is not None and holds_complex(self.lin_op):
            raise TypeError(
                "bounds need real numbers. Write diff_fn(real(...)), or leave them out."
            )
        self._bounds = None if bounds is None else _checked_bounds(bounds, self.lin_op.size)

    def _eval(self, v: Array) -> Array:
        return self._func(v)

    def _violation(self, v: Array) -> Array:
        return 0.0 if self._bounds is None else abs(v - self._clipper(v)(v)).max()

    def _clipper(self, v: Array) -> Callable[[Array], Array]:
        """Return the projection onto the bounds, for arrays like `v`."""
        if self._bounds is None:
            return lambda z: z
        ends = self._bounds.T.reshape(2, *v.shape)
        lower, upper = dense(ends, interchange.device_of(v), v.dtype.name)
        return lambda z: np.clip(z, lower, upper)

    def _prox(self, rho: Array, v: Array) -> Array:
        """Gradient descent with Barzilai and Borwein's steps, halved while they overshoot.

        It compares slopes, since near the minimum the values differ by less than their rounding.
        """
        if not np.isfinite(v).all():
            return v
        start, clip, length = v.copy(), self._clipper(v), 1.0
        v[...] = clip(v)
        slope = self._gradient(v)
        if not isfinite(float(self._func(v)) + _dot(slope, slope)):
            raise ValueError("func or fprime is not finite where diff_fn's proximal step starts.")
        slope = slope / rho + (v - start)
        rounding = _ROUNDINGS * float(np.finfo(v.dtype).eps)
        for _ in range(_MOST_TRIALS):
            trial = clip(v - length * slope)
            move = v - trial
            if _dot(move, move) <= rounding**2 * _dot(v, v):
                break
            descent = _dot(slope, rho * move)
            with np.errstate(all="ignore"):
                following = self._gradient(trial) / rho + (trial - start)
                remaining = _dot(following, rho * move)
                usable = isfinite(float(self._func(trial)) + remaining) and remaining > -descent
            if not usable:
                length /= 2
                continue
            # The curvature is at least rho's, which bounds the step.
            least = _dot(move, rho * move)
            length = least / max(descent - remaining, least) if least else 1.0
            v[...], slope = trial, following
        return v

    def _gradient(self, z: Array) -> Array:
        gradient = number_array("The result of fprime", self._fprime(z), z.dtype.kind == "c")
        if gradient.size != z.size:
            raise ValueError(f"fprime returned shape {gradient.shape} for shape {z.shape}.")
        return dense(gradient, interchange.device_of(z), z.dtype.name).reshape(z.shape)


def _dot(a: Array, b: Array) -> float:
    return float((a.conj() * b).real.sum(dtype="float64"))


def _checked_bounds(bounds: Any, size: int) -> np.ndarray:
    """Return the pairs as an array, with infinities for None."""
    pairs = np.array(bounds, object)
    if pairs.shape != (size, 2):
        raise ValueError(
            f"bounds has shape {pairs.shape}, but it must hold a pair (lower, upper) for each of "
            f"the {size} elements."
        )
    ends = np.where(np.equal(pairs, None), [-np.inf, np.inf], pairs).astype("float64")  # type: ignore[call-overload]
    if not (ends[:, 0] <= ends[:, 1]).all():
        raise ValueError("bounds are empty: somewhere, no number lies from lower to upper.")
    return ends
