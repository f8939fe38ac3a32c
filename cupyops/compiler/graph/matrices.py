"""A matrix for each pixel."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cupyops.compiler.emit.builder import Builder, Point
from cupyops.compiler.emit.ir import Value
from cupyops.compiler.graph.known import Known
from cupyops.compiler.graph.node import Node, Operand
from cupyops.runtime.gpu import Gpu, working_on


@dataclass(eq=False, repr=False)
class MatrixProduct(Node):
    """The second input's matrices, or their transposes, times the vectors on the first's last axis.

    The matrices' pixels broadcast.
    """

    is_transposed: bool = False

    name = "mixed"

    def cpu(self, dtype: str, *inputs: Any) -> Any:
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
        return MatrixProduct((u, matrices), source.shape, not self.is_transposed)

    def gain(self, device: Gpu | None) -> float:
        """Return the smaller of two bounds for each matrix: Frobenius's, and Schur's."""
        matrices = self.inputs[1]
        assert isinstance(matrices, Known)
        with working_on(matrices.device):
            sizes = abs(matrices.array.astype("float64"))
            schur = sizes.sum(-1).max(-1) * sizes.sum(-2).max(-1)
            return float(np.minimum((sizes**2).sum((-2, -1)), schur).max() ** 0.5)

    @property
    def calls(self) -> int:
        return self.inputs[0].shape[-1]

    def reads(self, source: Node) -> float:
        return self.calls / (self.shape[-1] if self.shape[-1] <= 4 else 1)
