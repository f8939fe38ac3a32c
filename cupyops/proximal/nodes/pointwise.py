"""Nodes whose element needs the inputs at its own pixel only."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from cupyops.proximal.codegen.builder import Builder, Point, broadcast
from cupyops.proximal.codegen.ir import ZERO, Value
from cupyops.proximal.data import Data
from cupyops.proximal.nodes.node import Node
from cupyops.runtime.gpu import working_on

_MOST_TERMS = 8  # of one node, so that the planner can store parts of a longer sum


@dataclass(frozen=True, eq=False, repr=False)
class Zero(Node):
    name = "zeros"

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return np.zeros(self.shape, dtype)

    def element(self, at: Builder, index: Point) -> Value:
        return ZERO


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Node):
    """Of constants only, so it needs no transpose."""

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return np.broadcast_to(inputs[0], self.shape)

    def element(self, at: Builder, index: Point) -> Value:
        return at.read(self.inputs[0], broadcast(index, self.inputs[0].shape))


@dataclass(frozen=True, eq=False, repr=False)
class Add(Node):
    name = "sum"
    is_elementwise = True

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return reduce(add, inputs)

    def element(self, at: Builder, index: Point) -> Value:
        return reduce(add, [at.read(source, index) for source in self.inputs])

    def transposed(self, u: Node) -> Sequence[Node]:
        return [u] * len(self.inputs)


@dataclass(frozen=True, eq=False, repr=False)
class Negate(Node):
    name = "negated"
    is_elementwise = True

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return -inputs[0]

    def element(self, at: Builder, index: Point) -> Value:
        return -at.read(self.inputs[0], index)

    def transposed(self, u: Node) -> Sequence[Node]:
        return [Negate((u,), u.shape)]


@dataclass(frozen=True, eq=False, repr=False)
class Multiply(Node):
    weight: Data  # which broadcasts

    name = "product"
    is_elementwise = True

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return self.weight.on(None, dtype) * inputs[0]  # type: ignore[no-any-return]

    def element(self, at: Builder, index: Point) -> Value:
        return at.coefficient(self.weight, index) * at.read(self.inputs[0], index)

    def transposed(self, u: Node) -> Sequence[Node]:
        return [Multiply((u,), u.shape, self.weight)]

    def gain(self) -> float:
        return max(map(abs, self.weight.extremes))


@dataclass(frozen=True, eq=False, repr=False)
class MatrixProduct(Node):
    """Each pixel's matrix, or its transpose, times the vector on the last axis."""

    matrices: Data  # whose pixels broadcast
    is_transposed: bool = False

    name = "mixed"

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        subscripts = "...ji,...j->...i" if self.is_transposed else "...ij,...j->...i"
        return np.einsum(subscripts, self.matrices.on(None, dtype), inputs[0])  # type: ignore[no-any-return]

    def element(self, at: Builder, index: Point) -> Value:
        *pixel, row = index

        def term(column: Point) -> Value:
            place = (*column, row) if self.is_transposed else (row, *column)
            entry = at.coefficient(self.matrices, (*pixel, *place))
            return entry * at.read(self.inputs[0], (*pixel, *column))

        return at.total(self.name, [self.calls], term)

    def transposed(self, u: Node) -> Sequence[Node]:
        return [MatrixProduct((u,), self.inputs[0].shape, self.matrices, is_transposed=True)]

    def gain(self) -> float:
        """The smaller of two bounds for each matrix: Frobenius's, and Schur's."""
        with working_on(self.matrices.device):
            sizes = abs(self.matrices.array.astype("float64"))
            schur = sizes.sum(-1).max(-1) * sizes.sum(-2).max(-1)
            squares = self.matrices.xp.minimum((sizes**2).sum((-2, -1)), schur)
            return float(squares.max() ** 0.5)

    @property
    def calls(self) -> int:
        return self.inputs[0].shape[-1]

    def reads(self, source: Node) -> float:
        return self.calls / (self.shape[-1] if self.shape[-1] <= 4 else 1)


def total(terms: Sequence[Node]) -> Node:
    """The sum of nodes of one shape. A repeated one is scaled, so that it is computed once."""
    shape = terms[0].shape
    nodes = [
        term if count == 1 else Multiply((term,), shape, Data("count", np.array(count)))
        for term, count in Counter(terms).items()
    ]
    while len(nodes) > 1:
        groups = [nodes[i : i + _MOST_TERMS] for i in range(0, len(nodes), _MOST_TERMS)]
        nodes = [Add((*group,), shape) if len(group) > 1 else group[0] for group in groups]
    return nodes[0]
