"""Priors on images: total variation, its second-order form, and a denoiser."""

from collections.abc import Callable, Sequence

from cupyops.proximal.expression import ExpressionLike, Hidden, holds_complex
from cupyops.proximal.functions import parameters
from cupyops.proximal.functions.base import ProxFn, ProxSum
from cupyops.proximal.functions.builtin import group_norm1, norm1
from cupyops.proximal.operators import grad, transpose
from cupyops.proximal.shapes import chosen_axes
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array, ArrayLike


def tv(
    x: ExpressionLike,
    dims: int | None = None,
    isotropic: bool = True,
    *,
    axes: int | Sequence[int] | None = None,
    spacing: ExpressionLike = 1,
    periodic: bool = False,
    implem: object = None,
) -> ProxFn:
    """Total variation: the sum, over pixels, of the norm of the gradient.

    The gradient is `grad`'s, with its options, and each channel counts alone. The norm is Euclidean
    if `isotropic`, and otherwise the sum of the magnitudes.

    >>> tv([[0, 3], [4, 4]]).value, tv([[0, 3], [4, 4]], isotropic=False).value
    (6.0, 8.0)
    """
    gradient = grad(x, dims, axes=axes, spacing=spacing, periodic=periodic)
    return group_norm1(gradient, -1) if checks.flag("isotropic", isotropic) else norm1(gradient)


def tgv(
    x: ExpressionLike,
    alpha1: ExpressionLike,
    alpha0: ExpressionLike,
    dims: int | None = None,
    *,
    axes: int | Sequence[int] | None = None,
    implem: object = None,
) -> ProxSum:
    """Total generalised variation: ``alpha1 |∇x − w| + alpha0 |(∇w + ∇wᵀ)/2|``.

    Each norm is Euclidean at a pixel, and summed over pixels and channels. A solver also finds the
    field w, which is hidden from `x0` and the callback. Unlike `tv`, this prior keeps ramps smooth.

    >>> from cupyops.proximal import Problem, Variable, sum_squares
    >>> x = Variable(5)
    >>> _ = Problem(sum_squares(x - [0, 0, 9, 0, 0]) + tgv(x, 1, 2)).solve()
    >>> float(x.value.max().round(2))
    8.0
    """
    for name, weight in (("alpha1", alpha1), ("alpha0", alpha0)):
        checks.number(
            name, parameters.extremes(parameters.number(name, weight))[0], 0, checks.LARGEST
        )
    gradient = grad(x, dims, axes=axes)
    w = Hidden(gradient.shape, complex=holds_complex(gradient))
    change, last = grad(w, axes=chosen_axes(dims, axes, w.shape[:-1])), len(w.shape)
    symmetric = 0.5 * (change + transpose(change, [*range(last - 1), last, last - 1]))
    return ProxSum(
        [alpha1 * group_norm1(gradient - w, -1), alpha0 * group_norm1(symmetric, [-2, -1])]
    )


class denoiser(ProxFn):
    """A plug-and-play prior: its proximal step is ``fn(v, sigma)``, and its value is 0.

    `sigma` is the float ``rho ** -0.5``, so a weight on the prior multiplies its square. `v` is a
    NumPy or CuPy array of the expression's shape, which `fn` may overwrite. It returns any array on
    the same device, such as a tensor.

    >>> from cupyops.proximal import Variable
    >>> denoiser(Variable(2), lambda v, sigma: v * sigma).prox(4, [2, 6])
    array([1., 3.])
    """

    def __init__(
        self,
        lin_op: ExpressionLike,
        fn: Callable[[Array, float], ArrayLike],
        **terms: ExpressionLike,
    ) -> None:
        super().__init__(lin_op, **terms)
        if not callable(fn):
            raise TypeError(f"fn must be a function of (v, sigma), not {fn!r}.")
        self._fn = fn

    def _prox(self, rho: Array, v: Array) -> Array:
        return self._fn(v, rho**-0.5)

    def _eval(self, v: Array) -> Array:
        return 0.0
