"""Finds a transform in which a symmetric operator is diagonal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from math import prod, sqrt
from typing import Literal, NamedTuple

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph import fourier
from cupyops.compiler.graph.formulas import spread, square
from cupyops.compiler.graph.indexing import sliced, stacked
from cupyops.compiler.graph.node import Leaf, Node
from cupyops.compiler.graph.pairs import ComplexProduct, part, promoted
from cupyops.compiler.graph.sums import sums
from cupyops.proximal.expression import Variable, holds_complex, node_of
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Unknowns
from cupyops.proximal.solvers.pack import Pack

_ROUNDINGS = 30  # by which the test's two sides may differ


class Basis(NamedTuple):
    """A transform of some axes of arrays of this shape. A periodic `conv` is diagonal in Fourier's,
    and the square of `grad` in the cosine's. Those take the first axes. A mask on an `fft` is
    diagonal in the complex one, which takes any axes of pairs."""

    shape: Shape
    kind: Literal["space", "Fourier", "complex Fourier", "cosine"] = "space"
    axes: Shape = ()

    def forward(self, x: Node) -> Node:
        if self.kind == "Fourier":
            return fourier.rfft(x, len(self.axes))
        if self.kind == "complex Fourier":
            return fourier.fft(x, self.axes)
        return reduce(fourier.dct, reversed(self.axes), x)

    def inverse(self, y: Node) -> Node:
        if self.kind == "Fourier":
            return fourier.irfft(1 / self.pixels * y, self.shape[: len(self.axes)])
        if self.kind == "complex Fourier":
            return fourier.fft(1 / self.pixels * y, self.axes, is_inverse=True)
        return reduce(fourier.idct, self.axes, y)

    @property
    def pixels(self) -> int:
        return prod(self.shape[axis] for axis in self.axes)

    @property
    def _gives_pairs(self) -> bool:
        return self.kind.endswith("Fourier")

    def impulse(self) -> Node:
        """Return the array whose transform is all ones."""
        shape = self.forward(Leaf((), self.shape)).shape
        return self.inverse(
            promoted(spread(1, shape[:-1])) if self._gives_pairs else spread(1, shape)
        )

    def real(self, y: Node) -> Node:
        """Return the real part of a transform, which broadcasts to it."""
        return sliced(part(y, 0), (*y.shape[:-1], 1)) if self._gives_pairs else y

    def times(self, a: Node, b: Node) -> Node:
        return ComplexProduct((a, b), a.shape) if self._gives_pairs else a * b

    def __str__(self) -> str:
        return f"the {self.kind} transform of axes {self.axes}" if self.axes else "space"


def find(
    machine: Machine, layout: Pack, operator: Callable[[Unknowns], Unknowns], hints: Sequence[Shape]
) -> dict[Variable, Basis] | None:
    """Return a basis for each variable, if there is one. A diagonal H has (Ha) b = (Hb) a element
    by element, and for random a and b no other H has. So it holds for a user's operators too.

    `hints` has axes on which the complex transform is worth a try.
    """
    leaves = [Leaf((), (layout.size,), "probe") for _ in range(2)]
    random = np.random.default_rng(0)
    noise = [machine.noise(layout.size * (machine.batch or 1), random) for _ in leaves]
    noise = [each.reshape(machine.batch, -1) if machine.batch else each for each in noise]
    probes = [layout.parts(leaf) for leaf in leaves]
    arrays: list[Mapping[Variable, Node]] = [*probes, *map(operator, probes)]

    def passing(trials: Sequence[tuple[Variable, Basis]]) -> dict[Variable, Basis]:
        """Return the first basis that passes for each variable."""
        sides = []
        for v, basis in trials:
            a, b, ha, hb = (basis.forward(each[v]) for each in arrays)
            first, second = (1 / basis.pixels * basis.times(*pair) for pair in ((ha, b), (hb, a)))
            sides.append(sums([square(first - second), square(first)]))
        program = machine.program("probe", [stacked(sides)], *leaves)
        totals = machine.read(machine.run(program, *noise)[0])
        pairs = zip(trials, totals[::2], totals[1::2], strict=True)
        tolerance = _ROUNDINGS * machine.epsilon
        return dict(
            [trial for trial, error, size in pairs if sqrt(error) <= tolerance * sqrt(size)][::-1]
        )

    found = passing([(v, Basis(node_of(v).shape)) for v in layout.shapes])
    if trials := [
        (v, each) for v in layout.shapes if v not in found for each in _transforms(v, hints)
    ]:
        found |= passing(trials)
    return {v: found[v] for v in layout.shapes} if len(found) == len(layout.shapes) else None


def _transforms(v: Variable, hints: Sequence[Shape]) -> Iterator[Basis]:
    firsts = [tuple(range(dims)) for dims in range(1, len(v.shape) + 1)]
    if holds_complex(v):
        for axes in dict.fromkeys([*[each for each in hints if each[-1] < len(v.shape)], *firsts]):
            yield Basis(node_of(v).shape, "complex Fourier", axes)
    for axes in firsts:
        if not holds_complex(v):
            yield Basis(v.shape, "Fourier", axes)
        yield Basis(node_of(v).shape, "cosine", axes)
