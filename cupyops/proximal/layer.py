"""A graph as the adapters' `linear_operator` needs it: on shaped variables, and on a batch."""

import sys
from collections.abc import Sequence
from typing import Any

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.operator import Pair
from cupyops.compiler.program import Program
from cupyops.proximal.expression import LinOp, holds_complex
from cupyops.proximal.graph import CompGraph, programs_of
from cupyops.proximal.spelling import spelled


class Layer:
    """The part of `linear_operator` that the adapters share.

    An adapter's subclass joins the variables' arrays into rows, and runs `GRAPH` on those.

    The rows are complex if any variable is.
    """

    def __init__(self, expr: LinOp) -> None:
        programs, self._expr = programs_of(CompGraph(expr)), expr
        self._shapes = [variable.shape for variable in expr.variables()]
        self._sizes = [variable.size for variable in expr.variables()]
        self._shape = expr.shape
        self._complex = [holds_complex(variable) for variable in expr.variables()]
        self._gives_complex = holds_complex(expr)
        self._pair = self._pair_of(*programs)

    def _pair_of(self, forward: Program, adjoint: Program) -> Pair:
        """Return a graph's programs on real numbers, so complex rows must be viewed as pairs."""
        return Pair(forward, adjoint)

    def __reduce__(self) -> tuple[Any, ...]:
        adapter = sys.modules[type(self).__module__.rpartition(".")[0]]
        return adapter.linear_operator, (self._expr,)  # since this class is private

    def __repr__(self) -> str:
        return f"<linear_operator of {spelled(self._expr)}>"

    def _check_complex(self, are_complex: Sequence[bool]) -> None:
        for i, (given, wanted) in enumerate(zip(are_complex, self._complex, strict=True)):
            if given and not wanted:
                raise TypeError(
                    f"Array {i} is complex, but its variable must hold real numbers. Or write "
                    "Variable(shape, complex=True)."
                )

    def _batch_shape(self, shapes: Sequence[Sequence[int]]) -> Shape:
        """Return the batch axis that the arrays for the variables share: one length, or none."""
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
