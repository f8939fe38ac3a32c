"""The functions whose step couples many elements: a ball, a simplex, the nuclear norm, and NLM."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.borders import padded
from cupyops.compiler.graph.formulas import either, exp, log, root, square, where
from cupyops.compiler.graph.indexing import sliced
from cupyops.compiler.graph.known import Given
from cupyops.compiler.graph.node import Node, Operand
from cupyops.compiler.graph.singular import singular_shrunk, singular_sums
from cupyops.compiler.graph.sums import summed
from cupyops.compiler.graph.whole import Applied
from cupyops.compiler.program import evaluated
from cupyops.ops import nlm
from cupyops.ops.simplex import SIMPLEX, Options
from cupyops.proximal.expression import ExpressionLike
from cupyops.proximal.functions.algebra import Formulas
from cupyops.proximal.functions.builtin import Builtin, Constraint
from cupyops.proximal.shapes import distinct_axes
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks


class ball(Constraint):
    """The constraint ``|z| ≤ radius``, in the Euclidean norm of the whole array.

    >>> from cupyops.proximal import Variable
    >>> ball(Variable(2), 1).prox(1, [3, 4])
    array([0.6, 0.8])
    """

    _needs_order = False

    def __init__(
        self, lin_op: ExpressionLike, radius: ExpressionLike, **terms: ExpressionLike
    ) -> None:
        super().__init__(lin_op, **terms)
        self._groups = tuple(range(len(self.lin_op.shape)))
        self._take(radius=radius)

    @staticmethod
    def _projected(groups: Shape, z: Operand, *own: Operand) -> Operand:
        (radius,), norm = own, root(summed(square(z), groups))
        return where(norm <= radius, 1, radius / norm) * z

    def _check_arrays(self) -> None:
        if shape := self._terms.array("radius").shape:
            raise ValueError(f"radius has shape {shape}, but it must be one number.")
        if not (radius := self._terms.lowest("radius")) >= 0:
            raise ValueError(f"radius={radius:g} must not be negative.")


class _OntoSimplex(Applied):
    def pulled(self, u: Node, position: int) -> Operand:
        """Return the gradient of the projection's argument.

        The positive elements move with their arguments, less the mean of those moves.
        """
        axis, is_positive = (len(self.shape) + self.options.axis,), self > 0
        mean = summed(where(is_positive, u, 0), axis) / summed(is_positive * 1.0, axis)
        return where(is_positive, u - mean, 0)


class simplex(Constraint):
    """The constraint ``z ≥ 0``, with a sum of 1 along `axis`.

    >>> from cupyops.proximal import Variable
    >>> simplex(Variable(3), 0).prox(1, [2, 1.5, -1])
    array([0.75, 0.25, 0.  ])
    """

    def __init__(self, lin_op: ExpressionLike, axis: int, **terms: ExpressionLike) -> None:
        super().__init__(lin_op, **terms)
        self._groups = distinct_axes("axis", axis, self.lin_op.shape)
        if len(self._groups) != 1:
            raise ValueError(f"axis={axis!r} must be one axis. For several, reshape them into one.")

    @staticmethod
    def _projected(groups: Shape, z: Operand, *own: Operand) -> Operand:
        options = Options(groups[0] - len(z.shape))
        return _on_nodes(lambda node: _OntoSimplex((node,), node.shape, SIMPLEX, options), z)


class nuclear_norm(Builtin):
    """The sum of the singular values of each matrix on two `axes`.

    Matrices of up to 3×32, either way round, are decomposed in the generated kernels. Larger ones,
    and complex ones, take NumPy's or CuPy's SVD, which waits for the GPU.

    >>> nuclear_norm([[3, 0], [0, -4]]).value
    7.0
    """

    def __init__(
        self, lin_op: ExpressionLike, axes: Sequence[int] = (-2, -1), **terms: ExpressionLike
    ) -> None:
        super().__init__(lin_op, **terms)
        if len(self.lin_op.shape) < 2:
            raise ValueError(f"nuclear_norm needs matrices, not shape {self.lin_op.shape}.")
        self._groups = distinct_axes("axes", axes, self.lin_op.shape)
        if len(self._groups) != 2:
            raise ValueError(f"axes={axes!r} must be two: those of a matrix's rows and columns.")

    @property
    def _formula(self) -> Formulas:  # type: ignore[override]
        moved, shares = (
            partial(_on_nodes, partial(each, axes=self._node_groups))  # type: ignore[arg-type]
            for each in (singular_shrunk, singular_sums)
        )
        return Formulas(moved, shares)


class patch_NLM(Builtin):
    """Non-local means as a plug-and-play prior, on an image (H, W) or (H, W, C). Its value is 0.

    The step scales the image to [0, 1] by its extremes, raises it to `gamma_trans`, takes the
    means, and undoes both. A pixel of the search window weighs ``exp(−d²/h²)``, where d² is the
    mean squared difference over the patch and the channels. Borders are mirrored.

    h is ``sigma_fixed * sigma_scale / 30``, or ``rho ** -0.5`` if `sigma_fixed` is 0. The sides of
    the patch and the window are odd, and the first is at most 31. `prior` is ignored.
    """

    _needs_order = True

    def __init__(
        self,
        lin_op: ExpressionLike,
        sigma_fixed: float = 0.6,
        sigma_scale: float = 6.0,
        templateWindowSizeNLM: int = 3,
        searchWindowSizeNLM: int = 11,
        gamma_trans: float = 1.0,
        prior: int = 1,
        **terms: ExpressionLike,
    ) -> None:
        super().__init__(lin_op, **terms)
        if len(shape := self.lin_op.shape) not in (2, 3):
            raise ValueError(f"patch_NLM needs an image (H, W) or (H, W, C), not shape {shape}.")
        self._groups = tuple(range(len(shape)))
        self._patch = _odd("templateWindowSizeNLM", templateWindowSizeNLM, nlm.LARGEST_PATCH)
        self._search = _odd("searchWindowSizeNLM", searchWindowSizeNLM, checks.LARGEST)
        self._take(sigma_fixed=sigma_fixed, sigma_scale=sigma_scale, gamma_trans=gamma_trans)

    def _check_arrays(self) -> None:
        for name in ("sigma_fixed", "sigma_scale", "gamma_trans"):
            if shape := self._terms.array(name).shape:
                raise ValueError(f"{name} has shape {shape}, but it must be one number.")
            value = checks.number(name, self._terms.lowest(name), 0, checks.LARGEST)
            if not value and name != "sigma_fixed":
                raise ValueError(f"{name}=0 must be positive.")

    @property
    def _formula(self) -> Formulas:  # type: ignore[override]
        options = nlm.Options(self._patch, self._search)
        return Formulas(partial(_on_nodes, partial(_denoised, options)))


def _denoised(
    options: nlm.Options, step: Operand, z: Node, fixed: Operand, scale: Operand, power: Operand
) -> Node:
    """Return the step of `patch_NLM`.

    The means are taken of the image over h, so their kernel needs no numbers.
    """
    extremes = Applied((z,), (2,), nlm.EXTREMES, None)
    low, high = (sliced(extremes, (), i) for i in (0, 1))
    span, h = either(high - low, 1), where(fixed, fixed * scale / 30, root(step))
    image = sliced(_raised((z - low) / span, power) / h, (*z.shape, 1)[:3])
    wide = padded(image, [(options.margin,) * 2] * 2 + [(0, 0)], "reflect")
    means = sliced(Applied((wide,), image.shape, nlm.MEANS, options), z.shape)
    return low + span * _raised(h * means, 1 / power)  # type: ignore[no-any-return]


def _raised(x: Node, power: Operand) -> Node:
    return x if isinstance(power, float) and power == 1 else exp(power * log(x))  # type: ignore[no-any-return]


def _odd(name: str, side: Any, most: float) -> int:
    if not isinstance(side, Integral) or int(side) % 2 == 0:
        raise ValueError(f"{name}={side!r} must be an odd whole number.")
    return int(checks.number(name, side, 1, most))


def _on_nodes(formula: Callable[..., Node], *operands: Operand) -> Operand:
    """Apply a formula that only builds nodes. Given arrays, it computes where the largest is."""
    if any(isinstance(each, Node) for each in operands):
        return formula(*operands)
    arrays = [each for each in operands if getattr(each, "ndim", 0)]
    z = max(arrays, key=lambda array: array.size)
    leaves = [each if isinstance(each, int | float) else Given("z", each[...]) for each in operands]
    return evaluated(formula(*leaves)).on(interchange.device_of(z), z.dtype.name)
