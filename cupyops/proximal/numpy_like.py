"""The operators that mean what they do in NumPy: indexing, padding, sums and matrix products."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from cupyops.compiler.graph import borders
from cupyops.compiler.graph.indexing import Broadcast, Flip, Subsample, sliced
from cupyops.compiler.graph.known import Known
from cupyops.compiler.graph.matrices import MatMul, SparseMatMul, SparseMatrix
from cupyops.compiler.graph.node import Node
from cupyops.compiler.graph.sums import summed
from cupyops.proximal.arrays import number_array
from cupyops.proximal.calls import call
from cupyops.proximal.expression import (
    ATOM,
    PRODUCT,
    ExpressionLike,
    LinOp,
    Words,
    as_expression,
    coefficients,
    holds_complex,
    node_of,
    pair_axis,
)
from cupyops.proximal.shapes import Axes, broadcasts, distinct_axes, whole_numbers
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array, ArrayLike


def pad(x: ExpressionLike, width: ArrayLike, mode: str = "constant") -> LinOp:
    """`numpy.pad`, with the `mode` "constant" (zeros), "edge", "wrap", "reflect" or "symmetric".

    `width` is a number, a pair (before, after), or a pair for each axis. The adjoint adds each
    element of the margins to the one that it repeats.

    >>> pad([1, 2, 3], (1, 2), "reflect").value
    array([2., 1., 2., 3., 2., 1.])
    """
    checks.choice("mode", mode, borders.MODES)
    x, given = as_expression(x), interchange.as_array("width", width)
    if not broadcasts(given.shape, (len(x.shape), 2)):
        raise ValueError(
            f"width={width!r} must be a number, a pair (before, after), or a pair for each axis of "
            f"shape {x.shape}."
        )
    flat = np.reshape(whole_numbers("width", given.ravel().tolist(), 0), given.shape)
    widths = tuple(map(tuple, np.broadcast_to(flat, (len(x.shape), 2)).tolist()))
    node = borders.padded(node_of(x), (*widths, (0, 0)) if holds_complex(x) else widths, mode)
    return call("pad", node, x, widths, mode)


def broadcast_to(x: ExpressionLike, shape: int | Sequence[int]) -> LinOp:
    """`numpy.broadcast_to`. The adjoint sums over the repeats."""
    x, target = as_expression(x), whole_numbers("shape", shape, 1)
    if not broadcasts(x.shape, target):
        raise ValueError(f"An expression of shape {x.shape} cannot be broadcast to {target}.")
    return call("broadcast_to", Broadcast((node_of(x),), target + pair_axis(x)), x, target)


def indexed(x: LinOp, key: Any) -> LinOp:
    """Return ``x[key]``, for whole numbers, slices, None and an ellipsis."""
    parts = tuple(map(_basic, key if isinstance(key, tuple) else (key,)))
    runs: list[range] = []
    shape = []
    for part in expanded_index(parts, x.shape):
        if part is not None:
            runs.append(_run(part, x.shape[len(runs)]))
        if not isinstance(part, int):
            shape.append(1 if part is None else len(runs[-1]))
    if not prod(shape):
        raise ValueError(f"The index [{_text_of(parts)}] takes no element of shape {x.shape}.")
    node = sliced(
        _along_runs(node_of(x), [*runs, *map(range, pair_axis(x))]), (*shape, *pair_axis(x))
    )
    return LinOp(node, ("indexed", x, parts), [(x, ATOM), f"[{_text_of(parts)}]"])


def expanded_index(parts: tuple[Any, ...], shape: Sequence[int]) -> tuple[Any, ...]:
    """Return an index with a part for each axis, and no ellipsis."""
    taken = [part for part in parts if part is not None and part is not ...]
    if len(taken) > len(shape) or parts.count(...) > 1:
        raise IndexError(f"The index [{_text_of(parts)}] has too many parts for shape {shape}.")
    gap = parts.index(...) if ... in parts else len(parts)
    return (*parts[:gap], *[slice(None)] * (len(shape) - len(taken)), *parts[gap + 1 :])


def sum_along(x: LinOp, axis: Axes, keepdims: bool) -> LinOp:
    """Return ``x.sum(axis, keepdims=keepdims)``."""
    axes = distinct_axes("axis", range(len(x.shape)) if axis is None else axis, x.shape)
    node, keeps = summed(node_of(x), axes), checks.flag("keepdims", keepdims)
    if not keeps:
        node = sliced(node, tuple(n for a, n in enumerate(node_of(x).shape) if a not in axes))
    text = f".sum({axes}{', keepdims=True' if keeps else ''})"
    return LinOp(node, ("sum_along", x, axes, keeps), [(x, ATOM), text])


def matmul(left: ExpressionLike, right: ExpressionLike) -> LinOp:
    """Return ``left @ right``, of which one is a matrix or a vector that holds no variable."""
    if isinstance(left, LinOp) and (left.variables() or _is_sparse(right)):
        return _matrix_times(_as_matrix(right).T, left.T).T
    return _matrix_times(_as_matrix(left), as_expression(right))


def sparse_product(
    entries: ExpressionLike, columns: np.ndarray, starts: np.ndarray, x: LinOp
) -> LinOp:
    """Return ``A @ x`` for the three arrays of a matrix in the CSR format."""
    from scipy.sparse import csr_array

    given, shape = coefficients("A", entries, True), (len(starts) - 1, x.shape[0])

    def multiply(leaf: Known, node: Node) -> Node:
        matrix = csr_array((leaf.host_array.astype("float64"), columns, starts), shape)
        return SparseMatMul.of(node, matrix, leaf)

    node = given.applied(x, partial(_by_columns, shape[0], multiply))
    words: Words = [f"sparse[{shape[0]}×{shape[1]}] @ ", (x, ATOM)]
    return LinOp(
        node,
        ("sparse_product", given, columns, starts, x),
        words,
        PRODUCT,
        given.is_complex or holds_complex(x),
    )


def _is_sparse(matrix: object) -> bool:
    return hasattr(matrix, "tocsr")


def _as_matrix(value: ExpressionLike | SparseMatrix) -> ExpressionLike | SparseMatrix:
    return value if _is_sparse(value) or isinstance(value, LinOp) else number_array("A", value)


def _matrix_times(matrix: ExpressionLike | SparseMatrix, x: LinOp) -> LinOp:
    given = None if _is_sparse(matrix) else coefficients("A", matrix, True)
    if not (0 < len(matrix.shape) < 3 and 0 < len(x.shape) < 3 and matrix.shape[-1] == x.shape[0]):
        raise ValueError(
            f"A matrix of shape {matrix.shape} cannot multiply shape {x.shape}. An expression "
            "needs one axis or two, the first as long as a row. Write x.ravel() for an image, or "
            "pxwise_matrixmult for a matrix at each pixel."
        )
    if len(matrix.shape) == 1:
        return _matrix_times(matrix.reshape(1, -1), x)[0]
    if not given:
        return sparse_product(*_csr_arrays(matrix), x)
    rows = matrix.shape[0]
    multiply = partial(_by_columns, rows, lambda leaf, n: MatMul((n, leaf), (rows, n.shape[1])))
    node = given.applied(x, multiply)
    return LinOp(node, ("matmul", given, x), [given, " @ ", (x, ATOM)], PRODUCT)


def _by_columns(rows: int, product: Callable[[Known, Node], Node], matrix: Known, x: Node) -> Node:
    """Return a matrix's product with x, all of whose axes after the first are columns."""
    return sliced(product(matrix, sliced(x, (x.shape[0], prod(x.shape[1:])))), (rows, *x.shape[1:]))


def _csr_arrays(matrix: SparseMatrix) -> tuple[Array, np.ndarray, np.ndarray]:
    """Return copies of a SciPy or CuPy matrix's entries, which stay where they are, of their
    columns, and of the rows' starts."""
    from scipy.sparse import csr_array

    if not matrix.shape[0]:
        raise ValueError(f"A has shape {matrix.shape}, so it is empty.")
    device = interchange.device_of(number_array("A", (matrix := matrix.tocsr()).data))
    dtype = "complex128" if matrix.dtype.kind == "c" else "float64"
    on_host = csr_array(matrix.get() if device else matrix, dtype=dtype, copy=True)
    on_host.sum_duplicates()
    if not on_host.nnz:  # No array of a kernel's may be empty.
        on_host = csr_array(([0.0], ([0], [0])), matrix.shape, dtype)
    on_host.check_format()  # since a kernel trusts the indices
    entries = device.put(on_host.data, dtype) if device else on_host.data
    return entries, on_host.indices, on_host.indptr


def _basic(part: Any) -> Any:
    """Return a part of an index with plain integers."""
    if part is None or part is ...:
        return part
    if isinstance(part, slice):
        ends = part.start, part.stop, part.step
        return slice(*[None if each is None else operator.index(each) for each in ends])
    if isinstance(part, Integral) and not isinstance(part, bool):
        return int(part)
    raise TypeError(
        f"An expression takes whole numbers, slices, None and ... as an index, not "
        f"{type(part).__name__}. To pick elements by an array of indices, write "
        "uneven_subsample(x, indices). For a mask, write mask * x, or "
        "uneven_subsample(x, mask.nonzero())."
    )


def _run(part: int | slice, n: int) -> range:
    """Return the indices that one part takes of an axis."""
    if isinstance(part, slice):
        return range(n)[part]
    if not -n <= part < n:
        raise IndexError(f"The index {part} lies outside an axis of length {n}.")
    return range(part % n, part % n + 1)


def _along_runs(x: Node, runs: Sequence[range]) -> Node:
    spans = [abs(run[-1] - run[0]) + 1 for run in runs]
    x = borders.cropped(x, [min(run[0], run[-1]) for run in runs], spans)
    if backwards := tuple(axis for axis, run in enumerate(runs) if run[-1] < run[0]):
        x = Flip((x,), x.shape, backwards)
    steps = tuple(abs(run.step) if len(run) > 1 else 1 for run in runs)
    return Subsample((x,), tuple(map(len, runs)), steps) if prod(steps) > 1 else x


def _text_of(parts: Sequence[Any]) -> str:
    def text(part: Any) -> str:
        if not isinstance(part, slice):
            return "..." if part is ... else str(part)
        ends = (part.start, part.stop, part.step)[: 2 if part.step is None else 3]
        return ":".join("" if each is None else str(each) for each in ends)

    return ", ".join(map(text, parts)) or "()"
