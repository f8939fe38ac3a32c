"""Finds a transform in which a symmetric operator is diagonal."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np

from cupyops.proximal.expression import Variable
from cupyops.proximal.shapes import Shape
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.pack import Pack

_ROUNDINGS = 30  # by which the test's two sides may differ


class Basis(NamedTuple):
    """A transform of an array's first `dims` axes. A periodic `conv` is diagonal in Fourier's, and
    the square of `grad` in the cosine's."""

    kind: Literal["space", "Fourier", "cosine"]
    dims: int = 0

    def forward(self, array: Any) -> Any:
        if self.kind == "space":
            return array
        fft = _fft(array)
        return (fft.rfftn if self.kind == "Fourier" else fft.dctn)(array, axes=self._axes)

    def inverse(self, array: Any, shape: Shape) -> Any:
        if self.kind == "space":
            return array
        fft = _fft(array)
        transform = fft.irfftn if self.kind == "Fourier" else fft.idctn
        return transform(array, s=shape[: self.dims], axes=self._axes)

    @property
    def _axes(self) -> Shape:
        return tuple(range(self.dims))

    def __str__(self) -> str:
        return f"the {self.kind} transform of axes {self._axes}" if self.dims else "space"


def find(
    machine: Machine, layout: Pack, operator: Callable[[Any], Any]
) -> dict[Variable, Basis] | None:
    """A basis for each variable, if there is one. A diagonal H has (Ha) b = (Hb) a element by
    element, and for random a and b no other H has. So the test holds for a user's operators too."""
    random = np.random.default_rng(0)
    probes = [machine.noise(layout.size, random) for _ in range(2)]
    arrays = [*probes, *map(operator, probes)]
    tolerance = _ROUNDINGS * machine.epsilon

    def diagonalises(basis: Basis, v: Variable) -> bool:
        a, b, ha, hb = (basis.forward(machine.put(layout.view(each, v))) for each in arrays)
        return _norm(ha * b - hb * a) <= tolerance * _norm(ha * b)

    found = {}
    for v in layout.shapes:
        if not (basis := next((each for each in _candidates(v) if diagonalises(each, v)), None)):
            return None
        found[v] = basis
    return found


def _candidates(v: Variable) -> Iterator[Basis]:
    yield Basis("space")
    for dims in range(1, len(v.shape) + 1):
        yield from (Basis("Fourier", dims), Basis("cosine", dims))


def _norm(array: Any) -> float:
    return float(np.linalg.norm(abs(array).astype("float64").ravel()))


def _fft(array: Any) -> Any:
    return import_module("scipy.fft" if isinstance(array, np.ndarray) else "cupyx.scipy.fft")
