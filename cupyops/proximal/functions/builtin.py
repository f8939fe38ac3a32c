"""The functions f that come with the package, under ProxImaL's names.

Each is a few formulas on operands; see algebra.py. All take `ProxFn`'s six keywords.
"""

from collections.abc import Sequence
from functools import partial
from math import inf

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.formulas import (
    clipped,
    either,
    inverse_root,
    larger,
    log,
    root,
    smaller,
    spread,
    square,
    where,
)
from cupyops.compiler.graph.node import Operand
from cupyops.compiler.graph.sums import sum_of, summed
from cupyops.compiler.program import evaluated
from cupyops.proximal.arrays import as_pairs, outward
from cupyops.proximal.expression import ExpressionLike, holds_complex
from cupyops.proximal.functions.algebra import Form, Formulas, Quadratic
from cupyops.proximal.functions.arguments import check_constant_in_groups
from cupyops.proximal.functions.base import PUBLIC_MODULE, ProxFn, parameters_of
from cupyops.proximal.shapes import distinct_axes
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import working_on


class Builtin(ProxFn):
    """A function whose `_formula` serve NumPy, CuPy and the generated kernels alike."""

    @property
    def _is_generated(self) -> bool:
        return type(self)._prox is Builtin._prox

    def _prox(self, rho: Array, v: Array) -> Array:
        (form, z), is_complex = self._form_at(v), holds_complex(self._lin_op)
        rho = rho[..., None] if is_complex and np.ndim(rho) else rho
        with np.errstate(all="ignore"):
            return outward(form.f.moved(1 / rho, z, *form.own), is_complex)

    def _eval(self, v: Array) -> Array:
        form, z = self._form_at(v)
        with np.errstate(all="ignore"):
            return np.sum(form.shares(z)) + least_of(self)

    def _violation(self, v: Array) -> Array:
        form, z = self._form_at(v)
        return np.max(form.f.excess(z, *form.own)) if form.f.excess else 0.0

    def _take(self, **arrays: ExpressionLike) -> None:
        self._set(**self._arrays(**arrays))
        if not self._terms.is_lazy:
            self._check_arrays()

    def _form_at(self, v: Array) -> tuple[Form, Array]:
        """Return its form for that array, and the array as the formulas take it."""
        z = as_pairs(v) if holds_complex(self._lin_op) else v
        return self._definition(interchange.device_of(v), z.dtype.name), z

    def _least_shares(self) -> Operand:
        """Return each element's share of f's minimum, where that is finite."""
        return 0


def is_builtin(fn: ProxFn) -> bool:
    """Return whether a function's formulas describe it. A subclass may have changed anything."""
    return isinstance(fn, Builtin) and type(fn).__module__ == PUBLIC_MODULE


def least_shares_of(fn: ProxFn) -> Operand:
    """Return each element's share of the minimum of a built-in f, or 0 if that is not finite."""
    assert isinstance(fn, Builtin)
    return fn._least_shares()


def least_of(fn: ProxFn) -> float:
    """Return the minimum of a built-in f, or 0 if that is not finite."""

    def find() -> float:
        if not (shares := least_shares_of(fn)):
            return 0.0
        return float(evaluated(sum_of(spread(shares, fn.lin_op.shape))).array)

    return parameters_of(fn).keep("least", find)


class zero_prox(Builtin):
    """``f(z) = 0``, which leaves the linear and the quadratic term."""

    _formula = Formulas(lambda step, z: z, quadratic=Quadratic())
    _lowest_alpha = -checks.LARGEST


class sum_entries(Builtin):
    """``f(z) = Σ z``. It is linear, so its weight may be negative."""

    _formula = Formulas(lambda step, z: z - step, lambda z: z, quadratic=Quadratic(slope=1))
    _lowest_alpha = -checks.LARGEST
    _needs_order = True


class sum_squares(Builtin):
    """``f(z) = Σ |z|²``, with no ½."""

    _formula = Formulas(lambda step, z: z / (1 + 2 * step), square, quadratic=Quadratic(2))


def _shrunk(step: Operand, z: Operand) -> Operand:
    return z - clipped(z, -step, step)


def _length(groups: Shape, z: Operand) -> Operand:
    return root(summed(square(z), groups))


def _of_lengths(groups: Shape) -> Formulas:
    """Return the formulas of the sum of the groups' Euclidean norms."""

    def moved(step: Operand, z: Operand) -> Operand:
        squares = summed(square(z), groups)
        return where(squares <= step * step, 0, 1 - step * inverse_root(squares)) * z

    return Formulas(moved, partial(_length, groups))


class norm1(Builtin):
    """``f(z) = Σ |z|``.

    >>> from cupyops.proximal import Variable
    >>> norm1(Variable(2)).prox(2, [3, 0.25])
    array([2.5, 0. ])
    """

    @property
    def _formula(self) -> Formulas:  # type: ignore[override]
        return _of_lengths(self._node_groups) if self._node_groups else Formulas(_shrunk, abs)


class group_norm1(Builtin):
    """The sum of the Euclidean norms over the axes `group_dims`."""

    def __init__(
        self, lin_op: ExpressionLike, group_dims: int | Sequence[int], **terms: ExpressionLike
    ) -> None:
        super().__init__(lin_op, **terms)
        self._groups = distinct_axes("group_dims", group_dims, self.lin_op.shape)

    @property
    def _formula(self) -> Formulas:  # type: ignore[override]
        return _of_lengths(self._node_groups)


def _huber_moved(step: Operand, z: Operand, delta: Operand) -> Operand:
    share = 1 / (1 + step)  # whose division many elements can share
    return where(abs(z) <= delta * (1 + step), share * z, _shrunk(step * delta, z))


def _huber_shares(z: Operand, delta: Operand) -> Operand:
    slope = smaller(abs(z), delta)
    return slope * (abs(z) - 0.5 * slope)


def _huber_of_lengths(groups: Shape) -> Formulas:
    def moved(step: Operand, z: Operand, delta: Operand) -> Operand:
        length = _length(groups, z)
        return where(length <= delta * (1 + step), 1 / (1 + step), 1 - step * delta / length) * z

    def slope(z: Operand, delta: Operand) -> Operand:
        length = _length(groups, z)
        return where(length <= delta, 1, delta / length) * z

    return Formulas(moved, lambda z, delta: _huber_shares(_length(groups, z), delta), slope=slope)


class huber(Builtin):
    """``f(z) = Σ |z|²/2`` where ``|z| ≤ delta``, and ``delta (|z| − delta/2)`` beyond.

    `delta` is a positive number, or an array of them.
    """

    def __init__(
        self, lin_op: ExpressionLike, delta: ExpressionLike, **terms: ExpressionLike
    ) -> None:
        super().__init__(lin_op, **terms)
        self._take(delta=delta)

    @property
    def _formula(self) -> Formulas:  # type: ignore[override]
        if self._node_groups:
            return _huber_of_lengths(self._node_groups)
        return Formulas(_huber_moved, _huber_shares, slope=lambda z, d: clipped(z, -d, d))

    def _check_arrays(self) -> None:
        if not (lowest := self._terms.lowest("delta")) > 0:
            raise ValueError(f"delta must be positive, but it holds {lowest:g}.")


def _poisson_moved(step: Operand, z: Operand, counts: Operand) -> Operand:
    """Return the positive root of x² − (z − step) x − step counts, with no cancellation."""
    half, product = 0.5 * (z - step), step * counts
    radical = root(square(half) + product)
    return where(half < 0, product / (radical - half), half + radical)


def _poisson_shares(z: Operand, counts: Operand) -> Operand:
    ratio = larger(z, 0) / counts
    return where(counts, counts * (ratio - 1 - log(ratio)), larger(z, 0))


class poisson_norm(Builtin):
    """``f(z) = Σ z − bp log z`` for ``z ≥ 0``: the likelihood of the counts `bp`. 0 log 0 is 0."""

    _formula = Formulas(_poisson_moved, _poisson_shares, lambda z, counts: -z)
    _needs_order = True

    def __init__(self, lin_op: ExpressionLike, bp: ExpressionLike, **terms: ExpressionLike) -> None:
        super().__init__(lin_op, **terms)
        self._take(bp=bp)

    def _check_arrays(self) -> None:
        if not (lowest := self._terms.lowest("bp")) >= 0:
            raise ValueError(
                f"bp must hold counts, which are not negative, but it holds {lowest:g}."
            )

    def _least_shares(self) -> Operand:
        counts = self._definition().kept(*self._definition().own)
        return counts * (1 - log(either(counts, 1)))


class Constraint(Builtin):
    """0 on a convex set and infinite outside, so its step is the projection."""

    _needs_order = True

    @staticmethod
    def _projected(groups: Shape, z: Operand, *own: Operand) -> Operand:
        raise NotImplementedError

    @property
    def _formula(self) -> Formulas:  # type: ignore[override]
        project = partial(self._projected, self._node_groups)
        return Formulas(
            lambda step, z, *own: project(z, *own), None, lambda z, *own: abs(z - project(z, *own))
        )


class nonneg(Constraint):
    """The constraint ``z ≥ 0``."""

    @staticmethod
    def _projected(groups: Shape, z: Operand, *own: Operand) -> Operand:
        return larger(z, 0)


class masked_nonneg(Constraint):
    """The constraint ``z ≥ 0`` where `mask` is not 0, and ``z = 0`` elsewhere."""

    def __init__(
        self, lin_op: ExpressionLike, mask: ExpressionLike, **terms: ExpressionLike
    ) -> None:
        super().__init__(lin_op, **terms)
        self._take(mask=mask)

    @staticmethod
    def _projected(groups: Shape, z: Operand, *own: Operand) -> Operand:
        return clipped(z, 0, where(own[0], inf, 0))


class box(Constraint):
    """The constraint ``lower ≤ z ≤ upper``. Each is a number or an array, and may be infinite."""

    def __init__(
        self,
        lin_op: ExpressionLike,
        lower: ExpressionLike,
        upper: ExpressionLike,
        **terms: ExpressionLike,
    ) -> None:
        super().__init__(lin_op, **terms)
        self._take(lower=lower, upper=upper)

    @staticmethod
    def _projected(groups: Shape, z: Operand, *own: Operand) -> Operand:
        return clipped(z, *own)

    def _check_arrays(self) -> None:
        operands = self._terms.operands(self._terms.device, "float64")
        low, high = operands["lower"], operands["upper"]
        with working_on(self._terms.device):
            if not np.all((low <= high) & (low < inf) & (high > -inf)):
                raise ValueError("The box is empty: somewhere, no number lies from lower to upper.")


class weighted_sum_squares(sum_squares):
    """`sum_squares` of ``weight * z``. A weight of 0 drops its element."""

    def __init__(
        self, lin_op: ExpressionLike, weight: ExpressionLike, **terms: ExpressionLike
    ) -> None:
        super().__init__(lin_op, **terms)
        self._take(weight=weight)


class weighted_norm1(norm1):
    """`norm1` of ``weight * z``. A weight of 0 drops its element."""

    def __init__(
        self, lin_op: ExpressionLike, weight: ExpressionLike, **terms: ExpressionLike
    ) -> None:
        super().__init__(lin_op, **terms)
        self._take(weight=weight)


class weighted_nonneg(nonneg):
    """`nonneg` of ``weight * z``. A weight of 0 drops its element."""

    def __init__(
        self, lin_op: ExpressionLike, weight: ExpressionLike, **terms: ExpressionLike
    ) -> None:
        super().__init__(lin_op, **terms)
        self._take(weight=weight)


class weighted_group_norm1(group_norm1):
    """`group_norm1` of ``weight * z``, with one weight in each group."""

    def __init__(
        self,
        lin_op: ExpressionLike,
        group_dims: int | Sequence[int],
        weight: ExpressionLike,
        **terms: ExpressionLike,
    ) -> None:
        super().__init__(lin_op, group_dims, **terms)
        self._take(weight=weight)

    def _check_arrays(self) -> None:
        with working_on(self._terms.device):
            check_constant_in_groups(
                "weight", self._terms.array("weight"), self.lin_op, self._groups
            )


class weighted_poisson_norm(poisson_norm):
    """`poisson_norm` of ``weight * z``. A weight of 0 drops its element."""

    def __init__(
        self,
        lin_op: ExpressionLike,
        bp: ExpressionLike,
        weight: ExpressionLike,
        **terms: ExpressionLike,
    ) -> None:
        super().__init__(lin_op, bp, **terms)
        self._take(weight=weight)
