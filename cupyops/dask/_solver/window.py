"""The problem on one chunk's window, which is all that a worker ever sees."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from math import inf
from typing import NamedTuple

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.gains import gain_of
from cupyops.compiler.graph.formulas import spread, square
from cupyops.compiler.graph.node import Node, Operand
from cupyops.compiler.program import Program
from cupyops.dask._solver import survey
from cupyops.dask._solver.grid import Extent, Grid, Position
from cupyops.dask._solver.recipe import Recipe
from cupyops.proximal.expression import Variable
from cupyops.proximal.functions.builtin import least_shares_of
from cupyops.proximal.solvers import admission, norms, objective, options, scales
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.mlem import Mlem, sensitivity_of
from cupyops.proximal.solvers.model import Model, Term
from cupyops.proximal.solvers.pack import Pack
from cupyops.runtime import arrays as interchange
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.spec import Spec

# Parts of arrays. A key has the number of a block, and then the part's first index along each cut.
Pieces = dict[tuple[int, ...], Array]

# A chunk's share of some numbers. The first part of a key says how the shares are merged.
Shares = dict[tuple[Hashable, ...], float]

Block = Variable | Term


class Plan(NamedTuple):
    recipe: Recipe
    grid: Grid
    solver: str
    dtype: str
    works_on_gpu: bool
    stays_on_gpu: bool  # whether the state does so between rounds


class Window:
    """The problem on one chunk and its halo.

    Its methods that take the unknowns' pieces only measure, and work in float64.
    """

    def __init__(
        self, plan: Plan, position: Position, data: Sequence[Array], device: Gpu | None
    ) -> None:
        self.plan, self.position, self.machine = plan, position, Machine(device, plan.dtype)
        functions, self.constants = plan.recipe.built(partial(plan.grid.shape, position), data)
        self.model = model = Model(functions)
        self.blocks: list[Block] = [*model.variables, *model.terms]
        self.unknowns = Pack("x", model.shapes, dtype=plan.dtype)

    def paste(self, pieces: Pieces, layout: Pack, flat: Array) -> None:
        """Write pieces to their places in a flat array."""
        views = {block: layout.view(flat, block) for block in layout.shapes}
        for (number, *corner), piece in pieces.items():
            if (view := views.get(self.blocks[number])) is None:
                continue
            box = [slice(None)] * piece.ndim
            cuts = self.plan.grid.along(self.position, self.plan.recipe.blocks[number])
            for (cut, i, line), first in zip(cuts, corner, strict=True):
                start = cut.offset(i, line, first)
                box[line.axis] = slice(start, start + piece.shape[line.axis])
            is_here = interchange.device_of(piece) is self.machine.device
            _assign(view[(*box, ...)], piece if is_here else self.machine.put(piece))

    def cropped(self, layout: Pack, flat: Array) -> Pieces:
        """Return copies of the chunk's own parts of a flat array."""
        views = {self.blocks.index(block): layout.view(flat, block) for block in layout.shapes}
        return owned(self.plan, self.position, views, self._kept)

    def survey(self) -> Shares:
        """Refuse bad data, and return what `Survey` needs of it."""
        model, machine = self.model, self.machine
        admission.check(model, machine.device, machine.dtype)
        found: Shares = {}
        if options.SOLVERS[self.plan.solver] is Mlem:
            if obstacle := Mlem.obstacle(model, machine):
                raise ValueError(f'The solver {self.plan.solver!r} {obstacle}. Use "pc".')
            array = self._owned(model.variables[0], sensitivity_of(model), machine=machine)
            found["min", "least sensitivity"] = float(array.min()) if array.size else inf
            found["max", "most sensitivity"] = _largest(array)
        for t, term in enumerate(model.terms):
            found["sum", "least", t] = self._total(term, least_shares_of(term.fn))
            for i, array in enumerate(scales.data_of(term)):
                if isinstance(array, Node):
                    found["sum", "squares", t, i] = self._total(term, square(array))
            for v, variable in enumerate(term.variables):
                for i, node in enumerate(survey.weighted(term, variable)[1]):
                    weakest, strongest = norms.gains_of(machine, node)
                    found["max", "gain", t, v, i] = gain_of(node, machine.device)[1]
                    found["min", "weakest", t, v, i] = weakest if strongest else inf
                    found["max", "strongest", t, v, i] = strongest
        return found

    def norm(self, split: Sequence[int]) -> Shares:
        """Estimate the norm of the stacked operators of the terms with these numbers."""
        terms = [self.model.terms[t] for t in split]
        return {("max",): norms.estimate(terms, self.model.variables, self.machine)}

    def projected(self, x: Pieces) -> Pieces:
        """Return the result that an iterate stands for."""
        layout, machine = self.unknowns, self.machine
        result = layout.joined(objective.projected(self.model, layout.nodes))
        program = machine.program("project", [result], layout.leaf)
        return self.cropped(layout, machine.run(program, self._flat(x))[0])

    def objective(self, x: Pieces) -> Shares:
        values, flat = objective.values(self.model, self.unknowns.nodes), self._flat(x)
        return {("sum",): sum(self._total(t, node, flat, node.shape) for t, node in values.items())}

    def violations(self, x: Pieces) -> Shares:
        excesses, flat = objective.excesses(self.model, self.unknowns.nodes), self._flat(x)
        return {
            ("max", self.model.terms.index(term)): _largest(
                self._owned(term, excess, flat, self.machine)
            )
            for term, excess in excesses.items()
        }

    def descent(self, t: int, rhos: Sequence[float], x: Pieces) -> Shares:
        """Return a term's value, and that after a proximal step with each rho."""
        term, flat = self.model.terms[t], self._flat(x)
        values = objective.descent(term, self.unknowns.nodes, rhos)
        return {("sum", i): self._total(term, v, flat, v.shape) for i, v in enumerate(values)}

    def extent(self, block: Block) -> Extent:
        return self.plan.recipe.blocks[self.blocks.index(block)]

    def is_counted(self, block: Block) -> bool:
        """Return whether its sums are this chunk's. What several share belongs to the first."""
        lines = self.extent(block).lines
        return all(line or not i for line, i in zip(lines, self.position, strict=True))

    def box(self, block: Block) -> tuple[slice, ...]:
        return self.plan.grid.box(self.position, self.extent(block))

    @cached_property
    def _exact(self) -> Machine:
        return Machine(self.machine.device, "float64")

    def _kept(self, array: Array) -> Array:
        if (device := self.machine.device) and not self.plan.stays_on_gpu:
            return device.to_host(array)
        return copy_of(array)

    def _flat(self, x: Pieces) -> Array:
        flat = self.machine.packed(self.unknowns, {})
        self.paste(x, self.unknowns, flat)
        return flat

    def _owned(
        self, block: Block, node: Node, flat: Array = None, machine: Machine | None = None
    ) -> Array:
        """Return the chunk's own elements of a graph on the unknowns, or on the data alone."""
        machine, arrays = machine or self._exact, [] if flat is None else [flat]
        program = Program("measure", [node], [self.unknowns.leaf for _ in arrays])
        array = machine.run(program, *arrays)[0]
        return array.reshape(node.shape)[self.box(block)] if self.is_counted(block) else array[:0]

    def _total(
        self, term: Term, operand: Operand, flat: Array = None, shape: Shape | None = None
    ) -> float:
        if not operand:
            return 0.0
        node = spread(operand, term.shape if shape is None else shape)
        return float(self._owned(term, node, flat).sum())


def owned(
    plan: Plan, position: Position, windows: Mapping[int, Array], copy: Callable[[Array], Array]
) -> Pieces:
    """Return a chunk's own pieces, given some blocks' arrays in its window."""
    pieces = {}
    for number, array in windows.items():
        extent = plan.recipe.blocks[number]
        corner = [cut.owned(i, line).start for cut, i, line in plan.grid.along(position, extent)]
        if (part := array[(*plan.grid.box(position, extent), ...)]).size:
            pieces[(number, *corner)] = copy(part)
    return pieces


def copy_of(array: Array) -> Array:
    """Return a dense copy whose axes lie in memory in the same order."""
    axes = _outermost_first(array)
    return array.transpose(axes).copy().transpose(np.argsort(axes).tolist())


def _assign(target: Array, source: Array) -> None:
    axes = _outermost_first(target)
    target.transpose(axes)[...] = source.transpose(axes)


def _outermost_first(array: Array) -> list[int]:
    """Return the axes in their order in memory. CuPy copies along the last axis whatever its
    stride, and that of a planar state's channels is the largest."""
    return Spec(array.shape, array.strides, "uint8").memory_order()


def _largest(array: Array) -> float:
    return float(array.max()) if array.size else -inf
