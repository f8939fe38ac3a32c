"""Gradients through an optimum, which is a fixed point z = T(z, θ) of the primal-dual iteration.

For a gradient g on the variables, w ← (∂T/∂z)ᵀ w + g converges as the iteration itself does, and
the gradient of θ is then (∂T/∂θ)ᵀ w. Both are generated from T's graph, at the one point z and with
the steps held. See Christianson, "Reverse accumulation and attractive fixed points" (1994).
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from cupyops.compiler.graph import derivatives
from cupyops.compiler.graph.formulas import root, square
from cupyops.compiler.graph.known import Given
from cupyops.compiler.graph.node import Argument, Leaf, Node
from cupyops.compiler.graph.rewriting import substituted
from cupyops.compiler.graph.sums import each_sum
from cupyops.compiler.program import Program
from cupyops.compiler.schedule.launches import Tiles
from cupyops.compiler.schedule.pixels import CannotTile
from cupyops.proximal.functions.coupled import patch_NLM
from cupyops.proximal.solvers.engine import repeat
from cupyops.proximal.solvers.items import Items
from cupyops.proximal.solvers.model import Model, Term
from cupyops.proximal.solvers.options import Stopping
from cupyops.proximal.solvers.pack import Key, Pack
from cupyops.proximal.solvers.primal_dual import PockChambolle
from cupyops.runtime import spec
from cupyops.runtime.aliases import Array

_ROUNDINGS = 4  # of w, within which its change cannot be expected to fall


def check_differentiable(model: Model) -> None:
    for term in model.terms:
        has_formula = term.is_builtin and not (isinstance(term.fn, patch_NLM) and term.fn.alpha)
        if term.variables and not has_formula:
            raise TypeError(
                f"The proximal step of {term.fn!r} has no derivative, so the solution has no "
                "gradient. Only the built-in functions have one, and patch_NLM does not."
            )


class Pullback:
    """The backward pass of a solve.

    It works at the state and the steps that the method holds, in the method's spare arrays.
    """

    def __init__(self, method: PockChambolle) -> None:
        self._method, self._machine, self._layout = method, method.machine, method.engine.layout
        self._z, self._w = (
            {key: Leaf((), shape) for key, shape in self._layout.shapes.items()} for _ in range(2)
        )
        following = method.iteration(self._z).state
        self._following = [following[key] for key in self._z]
        pulled = derivatives.backward(self._following, [*self._w.values()], [*self._z.values()])
        kept = derivatives.linearisation_point(pulled, self._z.values(), self._w.values())
        self._pulled = dict(zip(self._z, pulled, strict=True))

        # One array holds all that the iteration reads besides w: those nodes, and g.
        shapes, grid = {**method.unknowns.shapes, **{n: n.shape for n in kept}}, self._layout.grid
        grid = grid if all(shape[: len(grid)] == grid for shape in shapes.values()) else ()
        self._point = Pack("point", shapes, grid, has_gaps=not grid)
        parts = dict(zip(kept, self._at(kept, self._z, self._layout.nodes), strict=True))
        self._linearise = self._program(
            "linearise", [self._point.joined(parts | method.unknowns.nodes)], method.unknowns.leaf
        )
        self._iterate, self._excess = self._iteration(kept), self._residual()
        self._to_sources: dict[tuple[Given, ...], Program] = {}
        self._arrays: list[Array] = []  # the point and any scratch, which CUDA graphs name

    def __call__(
        self, upstream: Array, sources: Sequence[Given], stopping: Stopping
    ) -> tuple[list[Array], Items]:
        """Return each source's flat gradient, from the flat one of the unknowns."""
        machine, engine, steps = self._machine, self._method.engine, self._method.numbers.array
        self._arrays = self._arrays or self._allocated()
        point, *scratch = self._arrays
        machine.run(self._linearise, engine.state, steps, upstream, into=[point])
        w, other = engine.idle
        w.fill(0)
        items, ended = Items(machine), None
        for count in stopping.runs() if stopping.can_converge else [stopping.max_iters]:
            for length in (count - 1, 1) if stopping.can_converge else (count,):
                w, other = repeat(machine, self._iterate, length, w, other, [steps, point], scratch)
            if stopping.can_converge:
                tolerances = stopping.eps_abs, stopping.eps_rel
                (excess,) = machine.run(self._excess, w, steps, other, point, numbers=tolerances)
                if items.judge(excess):
                    break
                if items.just_ended:
                    ended = machine.empty(self._layout.size) if ended is None else ended
                    items.keep(ended, w)
        if ended is not None:
            items.restore(w, ended)
        return machine.run(self._program_for((*sources,)), engine.state, steps, w), items

    def release(self) -> None:
        self._arrays = []

    def _allocated(self) -> list[Array]:
        machine = self._machine
        arrays = [machine.empty(self._point.size)]
        if device := machine.device:
            size = self._iterate.on(device, machine.dtype, machine.batch).scratch_bytes
            arrays += [device.empty(spec.dense((size,), "uint8"))] if size else []
        return arrays

    def _program(
        self, name: str, roots: Sequence[Node], *leaves: Node, tiles: Tiles | None = None
    ) -> Program:
        """Return a program that takes an array like the state, the steps, and these leaves."""
        first = self._layout.leaf, self._method.numbers.leaf
        return self._machine.program(name, roots, *first, *leaves, tiles=tiles)

    @staticmethod
    def _at(roots: Sequence[Node], leaves: dict[Key, Leaf], parts: dict[Key, Node]) -> list[Node]:
        return substituted(roots, {leaf: parts[key] for key, leaf in leaves.items()})

    def _iteration(self, kept: Sequence[Node]) -> Program:
        machine, layout, point = self._machine, self._layout, self._point
        parts = {key: node + point.nodes.get(key, 0) for key, node in self._pulled.items()}
        roots = substituted([layout.joined(parts)], {node: point.nodes[node] for node in kept})
        roots = self._at(roots, self._w, layout.nodes)
        if machine.device and point.grid:
            with suppress(CannotTile):
                tiles = Tiles(point.grid, machine.device.limits, self._method.conv_check - 1)
                program = self._program("pull", roots, point.leaf, tiles=tiles)
                program.on(machine.device, machine.dtype, machine.batch)
                return program
        return self._program("pull", roots, point.leaf)

    def _residual(self) -> Program:
        """Return a program for the excess of w's last change, in the steps' norm."""
        layout, unknowns = self._layout, self._method.unknowns
        before = Leaf((), (layout.size,), "before")
        changes = {key: layout.nodes[key] - node for key, node in layout.parts(before).items()}
        groups = changes, layout.nodes, {v: self._point.nodes[v] for v in unknowns.shapes}
        totals = iter(each_sum([square(node) for group in groups for node in group.values()]))
        change, size, given = (
            root(sum(self._weight(key) * next(totals) for key in group)) for group in groups
        )
        each = root(sum(self._weight(v) * float(np.prod(s)) for v, s in unknowns.shapes.items()))
        allowed = Argument((), (), 0) * each + Argument((), (), 1) * given
        excess = change - allowed - _ROUNDINGS * self._machine.epsilon * size
        return self._program("excess", [excess], before, self._point.leaf)

    def _weight(self, key: Key) -> Node:
        """Return the weight of a multiplier, a variable, or a term's point, in the steps' norm."""
        numbers = self._method.numbers.nodes
        if isinstance(key, Term):
            return numbers["rho", key]
        return numbers["step", key[1] if isinstance(key, tuple) else key]

    def _program_for(self, sources: tuple[Given, ...]) -> Program:
        if sources not in self._to_sources:
            w = Leaf((), (self._layout.size,), "w")
            roots = derivatives.backward_to_sources(
                self._at(self._following, self._z, self._layout.nodes),
                [*self._layout.parts(w).values()],
                sources,
            )
            self._to_sources[sources] = self._program("gradients", roots, w)
        return self._to_sources[sources]
