"""The functions f that come with the package, under ProxImaL's names.

Each has its definition in NumPy calls, and names its twin in kernels_cu/compiler/prox.cuh. All take
`ProxFn`'s six keywords.
"""

from collections.abc import Sequence
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from cupyops.proximal import data
from cupyops.proximal.functions.base import ProxFn
from cupyops.proximal.functions.kernel import Formula
from cupyops.proximal.shapes import distinct_axes
from cupyops.runtime import checks
from cupyops.runtime.gpu import working_on


class zero_prox(ProxFn):
    """``f(z) = 0``, which leaves the linear and the quadratic term."""

    _formula = Formula("prox_zero", takes_step=False)
    _lowest_alpha = -checks.LARGEST

    def _prox(self, rho: Any, v: Any) -> Any:
        return v

    def _eval(self, v: Any) -> Any:
        return 0.0


class sum_entries(ProxFn):
    """``f(z) = Σ z``. It is linear, so its weight may be negative."""

    _formula = Formula("prox_sum_entries", value="value_sum_entries")
    _lowest_alpha = -checks.LARGEST

    def _prox(self, rho: Any, v: Any) -> Any:
        return v - 1 / rho

    def _eval(self, v: Any) -> Any:
        return v.sum()


class sum_squares(ProxFn):
    """``f(z) = Σ z²``, with no ½."""

    _formula = Formula("prox_sum_squares", value="value_sum_squares")

    def _prox(self, rho: Any, v: Any) -> Any:
        return v / (1 + 2 / rho)

    def _eval(self, v: Any) -> Any:
        return (v * v).sum()


class norm1(ProxFn):
    """``f(z) = Σ |z|``.

    >>> from cupyops.proximal import Variable
    >>> norm1(Variable(2)).prox(2, [3, 0.25])
    array([2.5, 0. ])
    """

    _formula = Formula("prox_norm1", value="value_norm1")

    def _prox(self, rho: Any, v: Any) -> Any:
        return v - v.clip(-1 / rho, 1 / rho)

    def _eval(self, v: Any) -> Any:
        return abs(v).sum()


class group_norm1(ProxFn):
    """The sum of the Euclidean norms over the axes `group_dims`."""

    def __init__(self, lin_op: Any, group_dims: int | Sequence[int], **terms: Any) -> None:
        super().__init__(lin_op, **terms)
        self._groups = distinct_axes("group_dims", group_dims, self.lin_op.shape)

    @property
    def _formula(self) -> Formula:  # type: ignore[override]
        return Formula("prox_group_norm1", group=self._groups, value="value_group_norm1")

    def _norms(self, v: Any) -> Any:
        return np.sqrt((v * v).sum(self._groups, keepdims=True))

    def _prox(self, rho: Any, v: Any) -> Any:
        norms = self._norms(v)
        return v * (np.maximum(norms - 1 / rho, 0) / np.where(norms == 0, 1, norms))

    def _eval(self, v: Any) -> Any:
        return self._norms(v).sum()


class huber(ProxFn):
    """``f(z) = Σ z²/2`` where ``|z| ≤ delta``, and ``delta (|z| − delta/2)`` beyond.

    `delta` is a positive number, or an array of them.
    """

    def __init__(self, lin_op: Any, delta: Any, **terms: Any) -> None:
        super().__init__(lin_op, **terms)
        self._delta = self._array("delta", delta)
        if not (lowest := self._delta.extremes[0]) > 0:
            raise ValueError(f"delta must be positive, but it holds {lowest:g}.")

    @property
    def _formula(self) -> Formula:  # type: ignore[override]
        return Formula("prox_huber", arrays=(self._delta,), value="value_huber")

    def _prox(self, rho: Any, v: Any) -> Any:
        delta, step = self._delta.like(v), 1 / rho
        linear = v - v.clip(-step * delta, step * delta)
        return np.where(abs(v) <= delta * (1 + step), v / (1 + step), linear)

    def _eval(self, v: Any) -> Any:
        slope = np.minimum(abs(v), self._delta.like(v))
        return (slope * (abs(v) - slope / 2)).sum()


class poisson_norm(ProxFn):
    """``f(z) = Σ z − bp log z`` for ``z ≥ 0``: the likelihood of the counts `bp`. 0 log 0 is 0."""

    def __init__(self, lin_op: Any, bp: Any, **terms: Any) -> None:
        super().__init__(lin_op, **terms)
        self._counts = self._array("bp", bp)
        if not (lowest := self._counts.extremes[0]) >= 0:
            raise ValueError(
                f"bp must hold counts, which are not negative, but it holds {lowest:g}."
            )

    @property
    def _formula(self) -> Formula:  # type: ignore[override]
        return Formula("prox_poisson", arrays=(self._counts,), value="value_poisson")

    def _prox(self, rho: Any, v: Any) -> Any:
        half, product = (v - 1 / rho) / 2, self._counts.like(v) / rho
        larger = abs(half) + np.sqrt(half * half + product)
        return np.where(half < 0, product / np.where(half < 0, larger, 1), larger)

    def _violation(self, v: Any) -> Any:
        return -v.min()

    def _eval(self, v: Any) -> Any:
        return self._above_least(v) + self._least

    @cached_property
    def _least(self) -> float:
        device = data.first_gpu(self._devices)
        with working_on(device):
            counts = self._counted(self._counts.on(device, "float64"))
            each = counts * (1 - np.log(counts + (counts == 0)))
            return float(each.mean()) * self.lin_op.size

    def _above_least(self, v: Any) -> Any:
        counts = self._counted(self._counts.like(v))
        if ((counts > 0) & (v <= 0)).any():
            return inf
        ratio = np.where(counts > 0, v, 1) / np.where(counts > 0, counts, 1)
        return np.where(counts > 0, counts * (ratio - 1 - np.log(ratio)), np.maximum(v, 0)).sum()

    def _counted(self, counts: Any) -> Any:
        return np.where(self._weight.like(counts) == 0, 0, counts) if self._weight else counts


class _Constraint(ProxFn):
    """0 on a convex set and infinite outside, so its step is the projection."""

    def _violation(self, v: Any) -> Any:
        return abs(v - self._prox(1.0, v)).max()

    def _eval(self, v: Any) -> Any:
        return 0.0


class nonneg(_Constraint):
    """The constraint ``z ≥ 0``."""

    _formula = Formula("prox_nonneg", takes_step=False)

    def _prox(self, rho: Any, v: Any) -> Any:
        return np.maximum(v, 0)


class masked_nonneg(_Constraint):
    """The constraint ``z ≥ 0`` where `mask` is not 0, and ``z = 0`` elsewhere."""

    def __init__(self, lin_op: Any, mask: Any, **terms: Any) -> None:
        super().__init__(lin_op, **terms)
        self._mask = self._array("mask", mask)

    @property
    def _formula(self) -> Formula:  # type: ignore[override]
        return Formula("prox_masked_nonneg", takes_step=False, arrays=(self._mask,))

    def _prox(self, rho: Any, v: Any) -> Any:
        return np.where(self._mask.like(v) == 0, 0, np.maximum(v, 0))


class box(_Constraint):
    """The constraint ``lower ≤ z ≤ upper``. Each is a number or an array, and may be infinite."""

    def __init__(self, lin_op: Any, lower: Any, upper: Any, **terms: Any) -> None:
        super().__init__(lin_op, **terms)
        self._lower, self._upper = self._array("lower", lower), self._array("upper", upper)
        device = data.first_gpu(self._devices)
        low, high = (each.on(device, "float64") for each in (self._lower, self._upper))
        with working_on(device):
            if not ((low <= high) & (low < inf) & (high > -inf)).all():
                raise ValueError("The box is empty: somewhere, no number lies from lower to upper.")

    @property
    def _formula(self) -> Formula:  # type: ignore[override]
        return Formula("prox_box", takes_step=False, arrays=(self._lower, self._upper))

    def _prox(self, rho: Any, v: Any) -> Any:
        return np.minimum(np.maximum(v, self._lower.like(v)), self._upper.like(v))


class weighted_sum_squares(sum_squares):
    """`sum_squares` of ``weight * z``. A weight of 0 drops its element."""

    def __init__(self, lin_op: Any, weight: Any, **terms: Any) -> None:
        super().__init__(lin_op, **terms)
        self._weight = self._array("weight", weight)


class weighted_norm1(norm1):
    """`norm1` of ``weight * z``. A weight of 0 drops its element."""

    def __init__(self, lin_op: Any, weight: Any, **terms: Any) -> None:
        super().__init__(lin_op, **terms)
        self._weight = self._array("weight", weight)


class weighted_nonneg(nonneg):
    """`nonneg` of ``weight * z``. A weight of 0 drops its element."""

    def __init__(self, lin_op: Any, weight: Any, **terms: Any) -> None:
        super().__init__(lin_op, **terms)
        self._weight = self._array("weight", weight)


class weighted_group_norm1(group_norm1):
    """`group_norm1` of ``weight * z``, with one weight in each group."""

    def __init__(
        self, lin_op: Any, group_dims: int | Sequence[int], weight: Any, **terms: Any
    ) -> None:
        super().__init__(lin_op, group_dims, **terms)
        self._weight = self._array("weight", weight)
        with working_on(self._weight.device):
            self._check_constant_in_groups("weight", self._weight.array)


class weighted_poisson_norm(poisson_norm):
    """`poisson_norm` of ``weight * z``. A weight of 0 drops its element."""

    def __init__(self, lin_op: Any, bp: Any, weight: Any, **terms: Any) -> None:
        super().__init__(lin_op, bp, **terms)
        self._weight = self._array("weight", weight)
