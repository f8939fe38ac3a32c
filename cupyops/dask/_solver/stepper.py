"""Iterates on a window with the compiled pass, and sums over the chunk's own elements."""

from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from cupyops.compiler.graph.formulas import where
from cupyops.compiler.graph.known import Given
from cupyops.compiler.graph.node import Node, Operand
from cupyops.dask._solver.grid import Position
from cupyops.dask._solver.window import Block, Pieces, Plan, Shares, Window
from cupyops.proximal.arrays import inward
from cupyops.proximal.expression import Variable, holds_complex, node_of
from cupyops.proximal.solvers import options
from cupyops.proximal.solvers.method import Method
from cupyops.proximal.solvers.mlem import Mlem
from cupyops.proximal.solvers.model import Term, Unknowns
from cupyops.proximal.solvers.primal_dual import PockChambolle
from cupyops.proximal.solvers.residuals import Iterate
from cupyops.runtime.gpu import Gpu


class Round(NamedTuple):
    """What every chunk does next, and what it must know of the whole problem for that."""

    iterations: int
    numbers: np.ndarray  # the steps
    bounds: list[dict[int, float]]  # for each term, by the number of the variable
    sensitivity: tuple[float, float] | None


class Stepper:
    """It serves all the chunks whose windows have its shape, so nothing is planned again."""

    def __init__(
        self, plan: Plan, position: Position, data: Sequence[Any], device: Gpu | None, order: Round
    ) -> None:
        self._window = window = Window(plan, position, data, device)
        for constant in window.constants:
            leaf = node_of(constant)
            leaf.go_live(window.machine.put(leaf.array))
        self._masks = _Masks(window)
        kind = _Mlem if options.SOLVERS[plan.solver] is Mlem else _PockChambolle
        self._method = kind(window, self._masks, order)

    def move_to(self, position: Position, data: Sequence[Any]) -> None:
        window, machine = self._window, self._window.machine
        if position != window.position:
            window.position = position
            for constant, array in zip(window.constants, data, strict=True):
                array = inward(array, holds_complex(constant), machine.device, machine.dtype)
                node_of(constant).overwrite(array)
            self._masks.refresh()

    def release(self) -> None:
        """Free its states. It keeps a window of the data."""
        self._method.engine.release()

    def advance(self, order: Round, state: Pieces) -> Pieces:
        engine = self._method.engine
        self._run(order.numbers, state, order.iterations)
        return self._window.cropped(engine.layout, engine.state)

    def check(self, order: Round, anchor: Pieces, state: Pieces) -> tuple[Pieces, Pieces, Shares]:
        """Return the next state, the result, and the sums of the last iteration."""
        window, engine = self._window, self._method.engine
        self._run(order.numbers, state, order.iterations - 1)
        engine.anchor = window.machine.packed(engine.layout, {}, engine.spare)
        window.paste(anchor, engine.layout, engine.anchor)
        checked = engine.check()
        return (
            window.cropped(engine.layout, checked.state),
            window.cropped(window.unknowns, checked.result),
            {("sum", i): total for i, total in enumerate(checked.totals.values())},
        )

    def _run(self, numbers: np.ndarray, state: Pieces, count: int) -> None:
        engine = self._method.engine
        engine.start({}, Given("numbers", numbers), [])
        self._window.paste(state, engine.layout, engine.state)
        for _ in engine.advance(count):
            pass


class _Masks:
    """For each cut of each block, an array that is 1 on the chunk's own elements. They stay apart,
    since their product would be as large as the window."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._leaves: dict[Block, list[Given]] = {}
        for block in window.blocks:
            arrays = [*map(window.machine.put, self._arrays(block))]
            self._leaves[block] = [Given("owned", array) for array in arrays]
            for leaf, array in zip(self._leaves[block], arrays, strict=True):
                leaf.go_live(array)

    def applied(self, block: Block, node: Node) -> Node:
        return reduce(lambda kept, mask: where(mask, kept, 0), self._leaves[block], node)

    def refresh(self) -> None:
        for block, leaves in self._leaves.items():
            for leaf, array in zip(leaves, self._arrays(block), strict=True):
                leaf.overwrite(array)

    def _arrays(self, block: Block) -> list[np.ndarray]:
        window = self._window
        extent, box = window.extent(block), window.box(block)
        shape, arrays = window.plan.grid.shape(window.position, extent), []
        for line in filter(None, extent.lines):
            array = np.zeros((shape[line.axis], *[1] * len(shape[line.axis + 1 :])))
            array[box[line.axis]] = 1
            arrays.append(array)
        if not all(extent.lines):
            arrays.append(np.array(window.is_counted(block)))
        return [array.astype(window.machine.dtype) for array in arrays]


class _OnWindow(Method):
    def __init__(self, window: Window, masks: _Masks, order: Round) -> None:
        self._masks, self._order = masks, order
        super().__init__(window.model, window.machine)

    def _bounds_of(self, term: Term) -> dict[Variable, Operand]:
        bounds = self._order.bounds[self.model.terms.index(term)]
        return {self.model.variables[v]: bound for v, bound in bounds.items()}

    def _checked(
        self, iterate: Iterate, before: Mapping[Any, Node]
    ) -> tuple[Unknowns, dict[Hashable, Node]]:
        result, summands = super()._checked(iterate, before)
        return result, {key: self._masks.applied(key[1], n) for key, n in summands.items()}  # type: ignore[index]


class _PockChambolle(_OnWindow, PockChambolle):
    pass


class _Mlem(_OnWindow, Mlem):
    def _extremes_of(self, sensitivity: Node) -> tuple[float, float]:
        assert self._order.sensitivity
        return self._order.sensitivity
