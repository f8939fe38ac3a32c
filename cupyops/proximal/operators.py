"""The linear operators, under ProxImaL's names and in its order of arguments.

Each takes an expression, or an array as a constant, and returns an expression. Arrays may be on
the host or on a GPU, and are copied. A `Constant` may stand for any of them.
ProxImaL's `implem` is accepted and ignored.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod
from numbers import Integral, Real
from typing import Any

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.convolution import convolved
from cupyops.compiler.graph.fourier import with_all_axes
from cupyops.compiler.graph.gathers import gathered, index_type
from cupyops.compiler.graph.indexing import Subsample, Transpose, moved, sliced, stacked
from cupyops.compiler.graph.known import Derived, Known, dense, table
from cupyops.compiler.graph.matrices import MatrixProduct
from cupyops.compiler.graph.node import Node
from cupyops.compiler.graph.stencils import Gradient
from cupyops.compiler.graph.whole import Applied, Callback
from cupyops.ops.projection import PROJECT
from cupyops.ops.projection.call import Options as ProjectionOptions
from cupyops.ops.projection.norm import norm_bound
from cupyops.ops.projection.scan import Scan, text_of
from cupyops.ops.resize import RESIZE, problem
from cupyops.ops.resize.cpu import resize_matrix
from cupyops.proximal.arithmetic import added, in_one_field, multiplied
from cupyops.proximal.arrays import real_array
from cupyops.proximal.calls import call, changed
from cupyops.proximal.expression import (
    SUM,
    Coefficient,
    LinOp,
    as_expression,
    coefficients,
    holds_complex,
    node_of,
    pair_axis,
    weight_from,
)
from cupyops.proximal.shapes import broadcasts, chosen_axes, distinct_axes, whole_numbers
from cupyops.proximal.warping import warped
from cupyops.runtime import checks, spec
from cupyops.runtime.gpu import Gpu

# SciPy's names of a convolution's borders, and `numpy.pad`'s.
_BORDERS = {"wrap": "wrap", "constant": "constant", "nearest": "edge", "valid": "valid"}
_BORDERS |= {"reflect": "symmetric", "mirror": "reflect"}

_COLOURS = {
    "opp": [[1 / 3, 1 / 3, 1 / 3], [0.5, 0, -0.5], [0.25, -0.5, 0.25]],
    "yuv": [[0.299, 0.587, 0.114], [-0.168737, -0.331263, 0.5], [0.5, -0.418688, -0.081312]],
}


def conv(
    kernel: Any,
    x: Any,
    dims: int | None = None,
    *,
    axes: int | Sequence[int] | None = None,
    mode: str = "wrap",
    implem: Any = None,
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
        shape = with_all_axes(_shape_on_axes(given.shape, chosen), x.shape)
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
        leaf = leaf if axes is None else _on_axes(leaf, chosen)
        return convolved(node, leaf, count, _BORDERS[mode], is_fixed=not given.expression)

    node = given.applied(x, convolve)
    keywords = changed(axes=(None if axes is None else chosen, None), mode=(mode, "wrap"))
    return call("conv", node, given, x, *([] if dims is None else [int(dims)]), **keywords)


def conv_nofft(kernel: Any, x: Any, *, implem: Any = None) -> LinOp:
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
    x: Any,
    dims: int | None = None,
    *,
    axes: int | Sequence[int] | None = None,
    spacing: Any = 1,
    periodic: bool = False,
    implem: Any = None,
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


def subsample(x: Any, steps: int | Sequence[int], *, implem: Any = None) -> LinOp:
    """``x[::s]`` on each axis, with a step for each or one for all. The adjoint inserts zeros."""
    x, each = as_expression(x), whole_numbers("steps", steps, 1)
    each = each * len(x.shape) if isinstance(steps, Integral) else each
    if len(each) != len(x.shape):
        raise ValueError(f"steps={each} must have one number for each axis of shape {x.shape}.")
    shape = tuple(len(range(0, n, step)) for n, step in zip(x.shape, each, strict=True))
    strides = (*map(min, each, x.shape), *[1 for _ in pair_axis(x)])
    return call("subsample", Subsample((node_of(x),), shape + pair_axis(x), strides), x, each)


def uneven_subsample(x: Any, indices: Any, *, implem: Any = None) -> LinOp:
    """``y[p] = x[indices[:, p]]``, and 0 where an index is negative or too large.

    `indices` has shape (axes of x, ...). The adjoint adds each value to the place it came from.
    """
    x, places = as_expression(x), coefficients("indices", _as_one_array(indices))
    _check_integers(places.leaf)
    if places.shape[:1] != (len(x.shape),):
        raise ValueError(
            f"indices has shape {places.shape}, but its first axis must have one entry for each "
            f"axis of x's shape {x.shape}."
        )
    shape, size = places.shape[1:] + pair_axis(x), node_of(x).size
    flatten = partial(_flat_places, places.leaf, node_of(x).shape)
    flat = Derived("places", (prod(shape),), flatten, [places.leaf], index_type(size))
    node = sliced(gathered(sliced(node_of(x), (size,)), flat), shape)
    return call("uneven_subsample", node, x, places)


def pxwise_matrixmult(A: Any, x: Any, *, implem: Any = None) -> LinOp:
    """``y[..., i] = Σ A[..., i, j] x[..., j]``. A's leading axes broadcast. The adjoint has Aᵀ."""
    x, matrices = as_expression(x), coefficients("A", A, True)
    return call("pxwise_matrixmult", _matrix_product(matrices, x), matrices, x)


def mul_color(x: Any, mode: Any, *, implem: Any = None) -> LinOp:
    """A 3×3 matrix, or "opp" or "yuv", times the colours on the last axis."""
    if isinstance(mode, str):
        checks.choice("mode", mode, tuple(_COLOURS))
    x = as_expression(x)
    matrix = coefficients("mode", _COLOURS[mode] if isinstance(mode, str) else mode, True)
    _check_3x3(matrix)
    node = _matrix_product(matrix, x)
    return call("mul_color", node, x, mode if isinstance(mode, str) else matrix)


def mul_elemwise(w: Any, x: Any, *, implem: Any = None) -> LinOp:
    """``w * x``, where `w` broadcasts. The adjoint has w's conjugate."""
    return multiplied(weight_from(w), as_expression(x))


def scale(s: Any, x: Any, *, implem: Any = None) -> LinOp:
    """``s * x`` for a number `s`."""
    factor = coefficients("s", s, True)
    if prod(factor.shape) != 1:
        raise ValueError(f"s has shape {factor.shape}, but must be one number. Use mul_elemwise.")
    if factor.shape:
        factor = coefficients(
            "s", reshape(s, ()) if factor.expression else factor.stored.reshape(()), True
        )
    return multiplied(factor, as_expression(x))


def warp(x: Any, H: Any, target_shape: Sequence[int] | None = None, *, implem: Any = None) -> LinOp:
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
    return call("warp", warped(node_of(x), matrix.leaf, size[:2]), x, matrix, size[:2])


def resize(
    x: Any,
    size: Sequence[int],
    mode: str = "bilinear",
    *,
    axes: int | Sequence[int] | None = None,
    implem: Any = None,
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

    # The operator takes a batch, the resized axes side by side, and channels.
    order, new = zip(*sorted(zip(chosen, lengths, strict=True)), strict=True)
    places = range(order[0], order[0] + count)
    source = moved(node_of(x), order, places)
    before, after = source.shape[: places.start], source.shape[places.stop :]
    batch = [prod(before)] if before else []
    source = sliced(source, (*batch, *[x.shape[axis] for axis in order], prod(after)))
    layout = "N" * len(batch) + "DHWC"[3 - count :]
    options = problem.Options(new, mode=mode, layout=layout)
    checked = problem.check(spec.dense(source.shape, "float64"), options)
    bound = partial(_resize_gain, checked)
    resized = Applied((source,), checked.result.shape, RESIZE, options, bound)
    node = moved(sliced(resized, (*before, *new, *after)), places, order)
    keywords = changed(axes=(None if axes is None else chosen, None))
    return call("resize", node, x, lengths, mode, **keywords)


def project(x: Any, scan: Scan, *, implem: Any = None) -> LinOp:
    """`cupyops.project` of the last two or three axes. The adjoint is `cupyops.backproject`.

    >>> project(np.ones((5, 8, 8)), Scan.parallel((8, 8), [0, 1, 2], 12)).shape
    (5, 3, 12)
    """
    x, options = as_expression(x), ProjectionOptions(text_of(scan))
    shape = PROJECT.forward([spec.dense(x.shape, "float64")], options, ()).outputs[0].shape
    bound = partial(norm_bound, options)
    node = _on_each_part(
        node_of(x),
        holds_complex(x),
        lambda n: Applied((n,), pair_axis(x) + shape, PROJECT, options, bound),
    )
    return call("project", node, x, scan)


def transpose(x: Any, axes: Sequence[int], *, implem: Any = None) -> LinOp:
    """The axes in another order, as `numpy.transpose`. The adjoint puts them back."""
    x = as_expression(x)
    order = distinct_axes("axes", axes, x.shape)
    if len(order) != len(x.shape):
        raise ValueError(f"axes={order} must name every axis of shape {x.shape}.")
    whole = (*order, *range(len(order), len(node_of(x).shape)))
    node = Transpose((node_of(x),), tuple(node_of(x).shape[axis] for axis in whole), whole)
    return call("transpose", node, x, order)


def reshape(x: Any, shape: int | Sequence[int], *, implem: Any = None) -> LinOp:
    """The same elements in C order. One length may be -1. The adjoint reshapes them back."""
    x, given = as_expression(x), whole_numbers("shape", shape, -1)
    lengths = tuple(x.size // max(-prod(given), 1) if n == -1 else n for n in given)
    if prod(lengths) != x.size or given.count(-1) > 1:
        raise ValueError(f"An expression of shape {x.shape} cannot be reshaped to {given}.")
    return call("reshape", sliced(node_of(x), lengths + pair_axis(x)), x, lengths)


def sum(terms: Sequence[Any], *, implem: Any = None) -> LinOp:
    """The sum of a list of expressions. The adjoint gives each the same array."""
    return added(_listed("sum", terms))


def vstack(terms: Sequence[Any], *, implem: Any = None) -> LinOp:
    """A list of expressions, flattened and joined into one vector. The adjoint splits it."""
    parts = _listed("vstack", terms)
    flat, pair = stacked(in_one_field(parts)), max(pair_axis(part) for part in parts)
    return call("vstack", sliced(flat, (flat.size // prod(pair), *pair)), parts)


def hstack(terms: Sequence[Any], *, implem: Any = None) -> LinOp:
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
    forward: Callable[[Any, Any], object],
    adjoint: Callable[[Any, Any], object],
    norm_bound: float | None = None,
) -> Callable[[Any], LinOp]:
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

    def operator(x: Any) -> LinOp:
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


def _listed(name: str, terms: Any) -> list[LinOp]:
    if not isinstance(terms, list | tuple):
        raise TypeError(f"{name} takes a list of expressions, not {type(terms).__name__}.")
    if not terms:
        raise ValueError(f"{name} needs at least one expression.")
    return list(map(as_expression, terms))


def _as_one_array(indices: Any) -> Any:
    """A list with an array for each axis, as `meshgrid` gives, stacked where those are."""
    if isinstance(indices, list | tuple) and indices:
        return np.stack([real_array("indices", each) for each in indices])
    return indices


def _kernel_shape(kernel: Coefficient, x: LinOp) -> Shape:
    if len(kernel.shape) > len(x.shape) or not x.shape:
        raise ValueError(f"A kernel of shape {kernel.shape} cannot be applied to shape {x.shape}.")
    return with_all_axes(kernel.shape, x.shape)


def _shape_on_axes(kernel: Shape, axes: Shape) -> Shape:
    if len(kernel) != len(axes):
        raise ValueError(f"A kernel of shape {kernel} must have one axis for each of {axes}.")
    lengths = dict(zip(axes, kernel, strict=True))
    return tuple(lengths.get(axis, 1) for axis in range(max(axes) + 1))


def _on_axes(kernel: Known, axes: Shape) -> Known:
    """Return a kernel with its axes in the places of the image's, and one tap on those between."""
    if axes == tuple(range(len(axes))):
        return kernel
    shape, order = _shape_on_axes(kernel.shape, axes), np.argsort(axes).tolist()
    same = sliced(moved(kernel, order, range(len(order))), shape)
    return table(
        "kernel", shape, lambda xp, k: k.transpose(order).reshape(shape), kernel, definition=same
    )


def _check_integers(indices: Known) -> None:
    if indices.array.dtype.kind not in "iu":
        raise TypeError(f"indices has type {indices.array.dtype}, but it must hold integers.")


def _flat_places(indices: Known, shape: Shape, device: Gpu | None, dtype: str) -> Any:
    """Return the offsets of the indices in an array of that shape, with -1 for those outside.
    One more axis than they index is that of pairs."""
    _check_integers(indices)
    offsets: Any = 0
    for index, n in zip(dense(indices.array, device, "int64"), shape, strict=False):
        offsets = np.where((offsets >= 0) & (index >= 0) & (index < n), offsets * n + index, -1)
    if len(shape) > len(indices.array):
        offsets = np.stack([np.where(offsets < 0, -1, 2 * offsets + i) for i in (0, 1)], -1)
    return np.reshape(offsets, -1)


def _resize_gain(checked: problem.Problem, device: Gpu | None) -> float:
    """For each axis's matrix A, no eigenvalue of AᵀA exceeds its largest absolute row sum."""
    matrices = [resize_matrix(axis, fixed_point=False) for axis in checked.axes]
    return float(prod(abs(each.T @ each).sum(1).max() for each in matrices) ** 0.5)


def _matrix_product(matrices: Coefficient, x: LinOp) -> Node:
    shape: Shape = matrices.shape
    if len(shape) < 2 or shape[-1:] != x.shape[-1:] or not broadcasts(shape[:-2], x.shape[:-1]):
        raise ValueError(
            f"{matrices.name} has shape {shape}, which does not fit x's shape {x.shape}. For x of "
            "shape (..., n), it must be (..., m, n)."
        )

    def multiply(leaf: Known, node: Node) -> Node:
        return _on_each_part(
            node,
            node.shape != x.shape,
            lambda n: MatrixProduct((n, leaf), (*n.shape[:-1], shape[-2])),
        )

    return matrices.applied(x, multiply)


def _on_each_part(x: Node, is_complex: bool, operator: Callable[[Node], Node]) -> Node:
    """Apply a real operator of the last axes, for which the two parts of pairs are a batch."""
    if not is_complex:
        return operator(x)
    result = operator(moved(x, [len(x.shape) - 1], [0]))
    return moved(result, [0], [len(result.shape) - 1])


def _check_3x3(matrix: Coefficient) -> None:
    if matrix.shape != (3, 3):
        raise ValueError(f"{matrix.name} has shape {matrix.shape}, but it must have shape (3, 3).")
