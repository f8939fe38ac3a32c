"""Products with matrices: one for each pixel, a dense one, or a sparse one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cupyops.compiler.emit.builder import Builder, Point
from cupyops.compiler.emit.indices import Index
from cupyops.compiler.emit.ir import Value
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.gathers import index_type
from cupyops.compiler.graph.indexing import moved, sliced
from cupyops.compiler.graph.known import Known, fixed, table
from cupyops.compiler.graph.node import Node, Operand
from cupyops.compiler.graph.sums import Reduce, summed
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu, working_on

SparseMatrix = Any  # of SciPy's, which is imported only when one is needed, or of CuPy's

MOST_DECOMPOSED = 2**18  # elements of a matrix whose singular values are worked out


@dataclass(eq=False, repr=False)
class MatrixProduct(Node):
    """The second input's matrices, or their transposes, times the vectors on the first's last axis.

    The matrices' pixels broadcast.
    """

    is_transposed: bool = False

    name = "mixed"

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        subscripts = "...j,...ji->...i" if self.is_transposed else "...j,...ij->...i"
        return np.einsum(subscripts, *inputs)

    def element(self, at: Builder, index: Point) -> Value:
        (*pixel, row), (source, matrices) = index, self.inputs

        def term(column: Point) -> Value:
            place = (*column, row) if self.is_transposed else (row, *column)
            entry = at.coefficient(matrices, matrices.shape, (*pixel, *place))
            return entry * at.read(source, (*pixel, *column))

        return at.total(self.name, [self.calls], term)

    def pulled(self, u: Node, position: int) -> Operand:
        source, matrices = self.inputs
        if position:
            return _outer(source, u) if self.is_transposed else _outer(u, source)
        return MatrixProduct((u, matrices), source.shape, not self.is_transposed)

    def gain(self, device: Gpu | None) -> float:
        return _dense_gain(self.inputs[1])

    @property
    def calls(self) -> int:
        return self.inputs[0].shape[-1]

    def reads(self, source: Node) -> float:
        return self.calls / (self.shape[-1] if self.shape[-1] <= 4 else 1)


@dataclass(eq=False, repr=False)
class MatMul(Reduce):
    """`A @ x` for the inputs x and A, which both have two axes. `axes` names A's summed one."""

    axes: Shape = (1,)

    name = "multiplied"
    is_elementwise = False  # type: ignore[assignment]

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return inputs[1] @ inputs[0]

    def element(self, at: Builder, index: Point) -> Value:
        (row, column), (x, matrix) = index, self.inputs

        def term(inner: Point) -> Value:
            entry = at.coefficient(matrix, matrix.shape, (row, *inner))
            return entry * at.read(x, (*inner, column))

        return at.group_total(self.name, [self.calls], term)

    def pulled(self, u: Node, position: int) -> Operand:
        """Return the gradient of x or of A. A transposed copy keeps the reads along rows."""
        x, matrix = self.inputs
        assert isinstance(matrix, Known)
        if position:
            products = _outer(moved(u, [0], [1]), moved(x, [0], [1]))
            return sliced(summed(products, (0,)), matrix.shape)
        turned = moved(matrix, [0], [1])
        transposed = table("matrix", turned.shape, lambda xp, a: a.T, matrix, definition=turned)
        return MatMul((u, transposed), x.shape)

    def gain(self, device: Gpu | None) -> float:
        matrix = self.inputs[1]
        assert isinstance(matrix, Known)
        if matrix.size > MOST_DECOMPOSED or not np.isfinite(matrix.extremes).all():
            return _dense_gain(matrix)
        return float(np.linalg.norm(matrix.host_array.astype("float64"), 2))

    @property
    def calls(self) -> int:
        return self.inputs[0].shape[0]


@dataclass(eq=False, repr=False)
class SparseMatMul(Node):
    """`A @ x`, where x has two axes. The inputs are x, and A's arrays in the CSR format: its
    entries, their columns, and where each row starts."""

    name = "multiplied"

    @staticmethod
    def of(x: Node, matrix: SparseMatrix, follows: Known) -> "SparseMatMul":
        """Return the product with SciPy's `matrix`, which counts as lying where `follows` does."""
        kind = index_type(max(matrix.nnz, *matrix.shape))
        entries = fixed("entries", matrix.data, follows=[follows])
        tables = fixed("columns", matrix.indices, kind), fixed("starts", matrix.indptr, kind)
        return SparseMatMul((x, entries, *tables), (matrix.shape[0], x.shape[1]))

    def matrix(self, *arrays: Array) -> SparseMatrix:
        """Return A for SciPy, from these three arrays or else the node's own."""
        from scipy.sparse import csr_array

        arrays = arrays or tuple(each.host_array for each in self.inputs[1:])  # type: ignore[attr-defined]
        return csr_array(arrays, (self.shape[0], self.inputs[0].shape[0]))

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return self.matrix(*inputs[1:]) @ inputs[0]

    def element(self, at: Builder, index: Point) -> Value:
        (row, column), (x, entries, columns, starts) = index, self.inputs

        def term(entry: Index) -> Value:
            inner = at.entry(columns, entry, 0, x.shape[0] - 1)
            return at.coefficient(entries, entries.shape, [entry]) * at.read(x, (inner, column))

        start, stop = (at.entry(starts, row + i, 0, entries.size) for i in (0, 1))
        return at.run_total(self.name, start, stop, term)

    def pulled(self, u: Node, position: int) -> Operand:
        return SparseMatMul.of(u, self.matrix().T.tocsr(), self.inputs[1])  # type: ignore[arg-type]

    def gain(self, device: Gpu | None) -> float:
        sizes = abs(self.matrix())
        schur = sizes.sum(0).max() * sizes.sum(1).max()
        return float(np.minimum(sizes.data @ sizes.data, schur) ** 0.5)

    def reads(self, source: Node) -> float:
        return self.inputs[1].size / self.shape[0]


def _outer(a: Node, b: Node) -> Node:
    """Return the outer products of the vectors on their last axes."""
    return sliced(a, (*a.shape, 1)) * sliced(b, (*b.shape[:-1], 1, b.shape[-1]))


def _dense_gain(matrices: Node) -> float:
    """Return the smaller of two bounds for each matrix: Frobenius's, and Schur's."""
    assert isinstance(matrices, Known)
    with working_on(matrices.device):
        sizes = abs(matrices.array.astype("float64"))
        schur = sizes.sum(-1).max(-1) * sizes.sum(-2).max(-1)
        return float(np.minimum((sizes**2).sum((-2, -1)), schur).max() ** 0.5)
