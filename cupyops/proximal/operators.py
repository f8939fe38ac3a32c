"""The linear operators, under ProxImaL's names and in its order of arguments.

Each takes an expression, or an array as a constant, and returns an expression. Arrays may be on
the host or on a GPU, and are copied. A `Constant` may stand for any of them.
ProxImaL's `implem` is accepted and ignored.
"""

from collections.abc import Callable, Sequence
from math import inf, prod
from numbers import Integral, Real

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph import pairs
from cupyops.compiler.graph.convolution import convolved, on_axes, shape_on_axes
from cupyops.compiler.graph.fourier import with_all_axes
from cupyops.compiler.graph.indexing import Subsample, Transpose, moved, sliced, stacked
from cupyops.compiler.graph.known import Known
from cupyops.compiler.graph.matrices import MatrixProduct
from cupyops.compiler.graph.node import Node
from cupyops.compiler.graph.stencils import Gradient
from cupyops.compiler.graph.whole import Callback
from cupyops.ops.projection.scan import Scan
from cupyops.proximal import sampling
from cupyops.proximal.arithmetic import added, in_one_field, multiplied
from cupyops.proximal.arrays import real_array
from cupyops.proximal.calls import call, changed
from cupyops.proximal.expression import (
    SUM,
    Coefficient,
    ExpressionLike,
    LinOp,
    as_expression,
    coefficients,
    holds_complex,
    node_of,
    pair_axis,
    weight_from,
)
from cupyops.proximal.shapes import broadcasts, chosen_axes, distinct_axes, whole_numbers
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array

# SciPy's names of a convolution's borders, and `numpy.pad`'s.
_BORDERS = {"wrap": "wrap", "constant": "constant", "nearest": "edge", "valid": "valid"}
_BORDERS |= {"reflect": "symmetric", "mirror": "reflect"}

_COLOURS = {
    "opp": [[1 / 3, 1 / 3, 1 / 3], [0.5, 0, -0.5], [0.25, -0.5, 0.25]],
    "yuv": [[0.299, 0.587, 0.114], [-0.168737, -0.331263, 0.5], [0.5, -0.418688, -0.081312]],
}


def conv(
    kernel: ExpressionLike,
    x: ExpressionLike,
    dims: int | None = None,
    *,
    axes: int | Sequence[int] | None = None,
    mode: str = "wrap",
    implem: object = None,
) -> LinOp:
    """Convolution: ``y[i] = Σ k[j] x[i + K//2 − j]``. The adjoint is a correlation.

    `mode` says what lies outside x, as in `scipy.ndimage.convolve`: "wrap", "constant" (zeros),
    "nearest", "reflect" or "mirror". With "valid", y has only the elements that need none of that.

    With `axes`, the kernel has an axis for each. Otherwise one with too few axes gains trailing
    ones. With `dims`, only the first `dims` axes are convolved, and the kernel's other axes hold
    one slice for each channel, or one for all.

    >>> conv([1, 2, 3], [1, 0, 0, 0]).value
    array([2., 3., 0., 1.])
    >>> conv([1, 2, 3], [1, 0, 0, 0], mode="valid").value
    array([3., 0.])
    """
    checks.choice("mode", mode, tuple(_BORDERS))
    x, given = as_expression(x), coefficients("kernel", kernel, True)
    shape = _kernel_shape(given, x)
    chosen = chosen_axes(dims, axes, x.shape)
    count = max(chosen) + 1
    if axes is not None:
        shape = with_all_axes(shape_on_axes(given.shape, chosen), x.shape)
    if not broadcasts(shape[count:], x.shape[count:]):
        raise ValueError(
            f"A kernel of shape {given.shape} does not fit shape {x.shape} with dims={dims}. On "
            "the other axes it needs one slice for each channel, or one for all."
        )
    if mode == "valid" and any(k > n for k, n in zip(shape, x.shape, strict=True)):
        raise ValueError(
            f'A kernel of shape {given.shape} is longer than shape {x.shape}, so mode="valid" '
            "leaves nothing."
        )

    def convolve(leaf: Known, node: Node) -> Node:
        leaf = leaf if axes is None else on_axes(leaf, chosen)
        return convolved(node, leaf, count, _BORDERS[mode], is_fixed=not given.expression)

    node = given.applied(x, convolve)
    keywords = changed(axes=(None if axes is None else chosen, None), mode=(mode, "wrap"))
    return call("conv", node, given, x, *([] if dims is None else [int(dims)]), **keywords)


def conv_nofft(kernel: ExpressionLike, x: ExpressionLike, *, implem: object = None) -> LinOp:
    """`conv` with ``mode="nearest"``, and with no Fourier transform for any size of kernel.

    The adjoint correlates, and folds what falls outside back onto the edge.

    >>> conv_nofft([1, 2, 3], [1, 0, 0, 0]).value
    array([5., 3., 0., 0.])
    """
    x, given = as_expression(x), coefficients("kernel", kernel, True)
    options = len(_kernel_shape(given, x)), "edge", not given.expression
    node = given.applied(x, lambda leaf, node: convolved(node, leaf, *options, may_transform=False))
    return call("conv_nofft", node, given, x)


def grad(
    x: ExpressionLike,
    dims: int | None = None,
    *,
    axes: int | Sequence[int] | None = None,
    spacing: ExpressionLike = 1,
    periodic: bool = False,
    implem: object = None,
) -> LinOp:
    """Forward differences along `axes`, or the first `dims`, or all, on a new last axis.

    Each is divided by `spacing`, which is a number or has one for each of those axes. The last
    difference on an axis is 0, or wraps around if `periodic`. The adjoint is the negative
    divergence.

    >>> grad([1, 4, 9]).value.ravel()
    array([3., 5., 0.])
    >>> grad([1, 4, 9], spacing=2, periodic=True).value.ravel()
    array([ 1.5,  2.5, -4. ])
    """
    x, periodic = as_expression(x), checks.flag("periodic", periodic)
    chosen = chosen_axes(dims, axes, x.shape)
    differences = Gradient((node_of(x),), (*node_of(x).shape, len(chosen)), chosen, periodic)
    node = moved(differences, [len(node_of(x).shape)], [len(x.shape)])  # Pairs stay last.
    if chosen == tuple(range(len(chosen))):
        result = call("grad", node, x, len(chosen), **changed(periodic=(periodic, False)))
    else:
        result = call("grad", node, x, axes=chosen, **changed(periodic=(periodic, False)))
    if isinstance(spacing, Real) and spacing == 1:
        return result
    steps = coefficients("spacing", spacing)
    lowest, highest = steps.leaf.extremes
    if steps.shape not in ((), (len(chosen),)) or not 0 < lowest <= highest < inf:
        raise ValueError(
            f"spacing={spacing!r} must be a positive number, or one for each of the axes {chosen}."
        )
    return result / steps.stored  # type: ignore[no-any-return]


def subsample(x: ExpressionLike, steps: int | Sequence[int], *, implem: object = None) -> LinOp:
    """``x[::s]`` on each axis, with a step for each or one for all. The adjoint inserts zeros."""
    x, each = as_expression(x), whole_numbers("steps", steps, 1)
    each = each * len(x.shape) if isinstance(steps, Integral) else each
    if len(each) != len(x.shape):
        raise ValueError(f"steps={each} must have one number for each axis of shape {x.shape}.")
    shape = tuple(len(range(0, n, step)) for n, step in zip(x.shape, each, strict=True))
    strides = (*map(min, each, x.shape), *[1 for _ in pair_axis(x)])
    return call("subsample", Subsample((node_of(x),), shape + pair_axis(x), strides), x, each)


def uneven_subsample(x: ExpressionLike, indices: ExpressionLike, *, implem: object = None) -> LinOp:
    """``y[p] = x[indices[:, p]]``, and 0 where an index is negative or too large.

    `indices` has shape (axes of x, ...). The adjoint adds each value to the place it came from.
    """
    x, places = as_expression(x), coefficients("indices", _as_one_array(indices))
    sampling.check_integers(places.leaf)
    if places.shape[:1] != (len(x.shape),):
        raise ValueError(
            f"indices has shape {places.shape}, but its first axis must have one entry for each "
            f"axis of x's shape {x.shape}."
        )
    node = sampling.picked(node_of(x), places.leaf)
    return call("uneven_subsample", node, x, places)


def pxwise_matrixmult(A: ExpressionLike, x: ExpressionLike, *, implem: object = None) -> LinOp:
    """``y[..., i] = Σ A[..., i, j] x[..., j]``. A's leading axes broadcast. The adjoint has Aᵀ."""
    x, matrices = as_expression(x), coefficients("A", A, True)
    return call("pxwise_matrixmult", _matrix_product(matrices, x), matrices, x)


def mul_color(x: ExpressionLike, mode: ExpressionLike, *, implem: object = None) -> LinOp:
    """A 3×3 matrix, or "opp" or "yuv", times the colours on the last axis."""
    if isinstance(mode, str):
        checks.choice("mode", mode, tuple(_COLOURS))
    x = as_expression(x)
    matrix = coefficients("mode", _COLOURS[mode] if isinstance(mode, str) else mode, True)
    _check_3x3(matrix)
    node = _matrix_product(matrix, x)
    return call("mul_color", node, x, mode if isinstance(mode, str) else matrix)


def mul_elemwise(w: ExpressionLike, x: ExpressionLike, *, implem: object = None) -> LinOp:
    """``w * x``, where `w` broadcasts. The adjoint has w's conjugate."""
    return multiplied(weight_from(w), as_expression(x))


def scale(s: ExpressionLike, x: ExpressionLike, *, implem: object = None) -> LinOp:
    """``s * x`` for a number `s`."""
    factor = coefficients("s", s, True)
    if prod(factor.shape) != 1:
        raise ValueError(f"s has shape {factor.shape}, but must be one number. Use mul_elemwise.")
    if factor.shape:
        factor = coefficients(
            "s", reshape(s, ()) if factor.expression else factor.stored.reshape(()), True
        )
    return multiplied(factor, as_expression(x))


def warp(
    x: ExpressionLike,
    H: ExpressionLike,
    target_shape: Sequence[int] | None = None,
    *,
    implem: object = None,
) -> LinOp:
    """Bilinear samples of the first two axes at ``H @ (row, column, 1)``, over its last coordinate.

    Taps outside the image are 0. The adjoint spreads each value by the same weights.
    """
    x, matrix = as_expression(x), coefficients("H", H)
    _check_3x3(matrix)
    size = x.shape if target_shape is None else whole_numbers("target_shape", target_shape, 1)
    if min(len(x.shape), len(size)) < 2 or size[2:] not in ((), x.shape[2:]):
        raise ValueError(
            f"An image of shape {x.shape} cannot be warped to shape {size}. Both need rows and "
            "columns first, and further axes stay as they are."
        )
    return call("warp", sampling.warped(node_of(x), matrix.leaf, size[:2]), x, matrix, size[:2])


def resize(
    x: ExpressionLike,
    size: Sequence[int],
    mode: str = "bilinear",
    *,
    axes: int | Sequence[int] | None = None,
    implem: object = None,
) -> LinOp:
    """`cupyops.resize` of one to three `axes`, or the first ones, to the lengths in `size`.

    >>> resize(np.ones((8, 6, 3)), (4, 2), mode="bicubic").shape
    (4, 2, 3)
    """
    x, lengths = as_expression(x), whole_numbers("size", size, 1)
    count = len(lengths)
    chosen = tuple(range(count)) if axes is None else distinct_axes("axes", axes, x.shape)
    is_ambiguous = axes is None and isinstance(size, Integral) and len(x.shape) > 1
    if not 1 <= count <= min(len(x.shape), 3) or count != len(chosen) or is_ambiguous:
        named = "the first one to three axes" if axes is None else f"one to three axes, {chosen},"
        raise ValueError(f"size={size} must list the new lengths of {named} of shape {x.shape}.")

    node = sampling.resized(node_of(x), chosen, lengths, mode)
    keywords = changed(axes=(None if axes is None else chosen, None))
    return call("resize", node, x, lengths, mode, **keywords)


def project(x: ExpressionLike, scan: Scan, *, implem: object = None) -> LinOp:
    """`cupyops.project` of the last two or three axes. The adjoint is `cupyops.backproject`.

    >>> project(np.ones((5, 8, 8)), Scan.parallel((8, 8), [0, 1, 2], 12)).shape
    (5, 3, 12)
    """
    x = as_expression(x)
    return call("project", sampling.projected(node_of(x), holds_complex(x), scan), x, scan)


def transpose(x: ExpressionLike, axes: Sequence[int], *, implem: object = None) -> LinOp:
    """The axes in another order, as `numpy.transpose`. The adjoint puts them back."""
    x = as_expression(x)
    order = distinct_axes("axes", axes, x.shape)
    if len(order) != len(x.shape):
        raise ValueError(f"axes={order} must name every axis of shape {x.shape}.")
    whole = (*order, *range(len(order), len(node_of(x).shape)))
    node = Transpose((node_of(x),), tuple(node_of(x).shape[axis] for axis in whole), whole)
    return call("transpose", node, x, order)


def reshape(x: ExpressionLike, shape: int | Sequence[int], *, implem: object = None) -> LinOp:
    """The same elements in C order. One length may be -1. The adjoint reshapes them back."""
    x, given = as_expression(x), whole_numbers("shape", shape, -1)
    lengths = tuple(x.size // max(-prod(given), 1) if n == -1 else n for n in given)
    if prod(lengths) != x.size or given.count(-1) > 1:
        raise ValueError(f"An expression of shape {x.shape} cannot be reshaped to {given}.")
    return call("reshape", sliced(node_of(x), lengths + pair_axis(x)), x, lengths)


def sum(terms: Sequence[ExpressionLike], *, implem: object = None) -> LinOp:
    """The sum of a list of expressions. The adjoint gives each the same array."""
    return added(_listed("sum", terms))


def vstack(terms: Sequence[ExpressionLike], *, implem: object = None) -> LinOp:
    """A list of expressions, flattened and joined into one vector. The adjoint splits it."""
    parts = _listed("vstack", terms)
    flat, pair = stacked(in_one_field(parts)), max(pair_axis(part) for part in parts)
    return call("vstack", sliced(flat, (flat.size // prod(pair), *pair)), parts)


def hstack(terms: Sequence[ExpressionLike], *, implem: object = None) -> LinOp:
    """A list of expressions of one size, flattened into the columns of a matrix."""
    parts = _listed("hstack", terms)
    for part in parts:
        if part.size != parts[0].size:
            raise ValueError(
                f"hstack needs terms of one size, not of shapes {parts[0].shape} and {part.shape}."
            )
    pair = max(pair_axis(part) for part in parts)
    rows = sliced(stacked(in_one_field(parts)), (len(parts), parts[0].size, *pair))
    return call("hstack", moved(rows, [0], [1]), parts)


def LinOpFactory(
    in_shape: int | Sequence[int],
    out_shape: int | Sequence[int],
    forward: Callable[[Array, Array], object],
    adjoint: Callable[[Array, Array], object],
    norm_bound: float | None = None,
) -> Callable[[Array], LinOp]:
    """An operator of your own, to apply to expressions of `in_shape`.

    `forward` and `adjoint` are called as ``f(input, output)``, and fill `output`. Both arrays have
    their shapes, and are NumPy or CuPy arrays as the graph's vector is. Both are complex if the
    expression is, so apply an operator with complex results to ``x + 0j`` if x is real. Without
    `norm_bound`, that of a graph is infinite. Check the pair with `dot_test`.

    >>> def flip(x, out):
    ...     out[...] = x[::-1]
    >>> LinOpFactory(3, 3, flip, flip, norm_bound=1)([1, 2, 3]).value
    array([3., 2., 1.])
    """
    source = whole_numbers("in_shape", in_shape, 1)
    target = whole_numbers("out_shape", out_shape, 1)
    for name, function in (("forward", forward), ("adjoint", adjoint)):
        if not callable(function):
            raise TypeError(f"{name} must be a function of (input, output), not {function!r}.")
    bound = None if norm_bound is None else checks.number("norm_bound", norm_bound, 0, inf)

    def operator(x: ExpressionLike) -> LinOp:
        operand = as_expression(x)
        if operand.shape != source:
            raise ValueError(f"x has shape {operand.shape}, but the operator takes shape {source}.")
        node = Callback(
            (node_of(operand),),
            target + pair_axis(operand),
            forward,
            adjoint,
            bound,
            holds_complex(operand),
        )
        record = "LinOpFactory", operand, target, forward, adjoint, bound
        name = getattr(forward, "__name__", "operator")
        return LinOp(node, record, [f"{name}(", (operand, SUM), ")"])

    return operator


def _listed(name: str, terms: ExpressionLike) -> list[LinOp]:
    if not isinstance(terms, list | tuple):
        raise TypeError(f"{name} takes a list of expressions, not {type(terms).__name__}.")
    if not terms:
        raise ValueError(f"{name} needs at least one expression.")
    return list(map(as_expression, terms))


def _as_one_array(indices: ExpressionLike) -> ExpressionLike:
    """Stack a list with an array for each axis, as `meshgrid` gives, where those are."""
    if isinstance(indices, list | tuple) and indices:
        return np.stack([real_array("indices", each) for each in indices])
    return indices


def _kernel_shape(kernel: Coefficient, x: LinOp) -> Shape:
    if len(kernel.shape) > len(x.shape) or not x.shape:
        raise ValueError(f"A kernel of shape {kernel.shape} cannot be applied to shape {x.shape}.")
    return with_all_axes(kernel.shape, x.shape)


def _matrix_product(matrices: Coefficient, x: LinOp) -> Node:
    shape: Shape = matrices.shape
    if len(shape) < 2 or shape[-1:] != x.shape[-1:] or not broadcasts(shape[:-2], x.shape[:-1]):
        raise ValueError(
            f"{matrices.name} has shape {shape}, which does not fit x's shape {x.shape}. For x of "
            "shape (..., n), it must be (..., m, n)."
        )

    def multiply(leaf: Known, node: Node) -> Node:
        return pairs.on_each_part(
            node,
            node.shape != x.shape,
            lambda n: MatrixProduct((n, leaf), (*n.shape[:-1], shape[-2])),
        )

    return matrices.applied(x, multiply)


def _check_3x3(matrix: Coefficient) -> None:
    if matrix.shape != (3, 3):
        raise ValueError(f"{matrix.name} has shape {matrix.shape}, but it must have shape (3, 3).")
