"""A graph as the adapters' `linear_operator` needs it: on shaped variables, and on a batch."""

from collections.abc import Sequence
from typing import Any

from cupyops.proximal.expression import LinOp
from cupyops.proximal.graph import CompGraph
from cupyops.proximal.shapes import Shape


class Layer:
    def __init__(self, expr: LinOp) -> None:
        self._graph = CompGraph(expr)
        self._shapes = [variable.shape for variable in expr.variables()]
        self.sizes = [variable.size for variable in expr.variables()]
        self.shape = expr.shape

    def batch_shape(self, shapes: Sequence[Sequence[int]]) -> Shape:
        """The batch axis that the arrays for the variables share: one length, or none."""
        if len(shapes) != len(self._shapes):
            raise TypeError(
                f"The operator takes an array for each of its {len(self._shapes)} variables, but "
                f"got {len(shapes)}."
            )
        batch = (shapes[0][0],) if len(shapes[0]) == len(self._shapes[0]) + 1 else ()
        for given, wanted in zip(shapes, self._shapes, strict=True):
            if tuple(given) != (*batch, *wanted):
                raise ValueError(
                    f"The arrays have shapes {[tuple(each) for each in shapes]}, but the variables "
                    f"have shapes {self._shapes}. Each may also have the same batch axis first."
                )
        return batch

    def size(self, transposed: bool) -> int:
        """Of a row of the result."""
        return self._graph.input_size if transposed else self._graph.output_size

    def fill(self, transposed: bool, vectors: Any, results: Any) -> None:
        """Apply the graph to each row of a NumPy or CuPy matrix."""
        apply = self._graph.adjoint if transposed else self._graph.forward
        for i in range(len(vectors)):
            apply(vectors[i], results[i])
