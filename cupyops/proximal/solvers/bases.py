"""Finds a transform in which a symmetric operator is diagonal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from math import prod, sqrt
from typing import Literal, NamedTuple

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph import fourier
from cupyops.compiler.graph.formulas import spread, square
from cupyops.compiler.graph.indexing import Subsample, Upsample, stacked
from cupyops.compiler.graph.node import Leaf, Node
from cupyops.compiler.graph.sums import sums
from cupyops.proximal.expression import Variable
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Unknowns
from cupyops.proximal.solvers.pack import Pack

_ROUNDINGS = 30  # by which the test's two sides may differ


class Basis(NamedTuple):
    """A transform of the first `dims` axes of arrays of this shape. A periodic `conv` is diagonal
    in Fourier's, and the square of `grad` in the cosine's."""

    shape: Shape
    kind: Literal["space", "Fourier", "cosine"] = "space"
    dims: int = 0

    def forward(self, x: Node) -> Node:
        if self.kind == "Fourier":
            return fourier.rfft(x, self.dims)
        return reduce(fourier.dct, reversed(range(self.dims)), x)

    def inverse(self, y: Node) -> Node:
        if self.kind == "Fourier":
            return fourier.irfft(1 / self.pixels * y, self.shape[: self.dims])
        return reduce(fourier.idct, range(self.dims), y)

    @property
    def pixels(self) -> int:
        return prod(self.shape[: self.dims])

    def impulse(self) -> Node:
        """Return the array whose transform is all ones."""
        if self.kind != "Fourier":
            return self.inverse(spread(1, self.shape))
        *pixels, _ = self.forward(Leaf((), self.shape)).shape
        ones = spread(1, (*pixels, 1))
        return self.inverse(Upsample((ones,), (*pixels, 2), (*[1] * len(pixels), 2)))

    def real(self, y: Node) -> Node:
        """Return the real part of a transform, which broadcasts to it."""
        if self.kind != "Fourier":
            return y
        return Subsample((y,), (*y.shape[:-1], 1), (*[1] * len(self.shape), 2))

    def times(self, a: Node, b: Node) -> Node:
        return fourier.ComplexProduct((a, b), a.shape, False) if self.kind == "Fourier" else a * b

    def __str__(self) -> str:
        return f"the {self.kind} transform of axes {(*range(self.dims),)}" if self.dims else "space"


def find(
    machine: Machine, layout: Pack, operator: Callable[[Unknowns], Unknowns]
) -> dict[Variable, Basis] | None:
    """Return a basis for each variable, if there is one. A diagonal H has (Ha) b = (Hb) a element
    by element, and for random a and b no other H has. So it holds for a user's operators too."""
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

    found = passing([(v, Basis(v.shape)) for v in layout.shapes])
    if trials := [(v, each) for v in layout.shapes if v not in found for each in _transforms(v)]:
        found |= passing(trials)
    return {v: found[v] for v in layout.shapes} if len(found) == len(layout.shapes) else None


def _transforms(v: Variable) -> Iterator[Basis]:
    for dims in range(1, len(v.shape) + 1):
        yield from (Basis(v.shape, "Fourier", dims), Basis(v.shape, "cosine", dims))
