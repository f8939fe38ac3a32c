"""Nodes whose element is a weighted sum of its neighbours."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import pi, prod, sin
from typing import Any

import numpy as np

from cupyops.compiler.emit.builder import Builder, Point, replaced
from cupyops.compiler.emit.indices import Index
from cupyops.compiler.emit.ir import ZERO, Value, Within
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.fourier import periodic_gain, with_all_axes
from cupyops.compiler.graph.known import Known, table
from cupyops.compiler.graph.node import Node, Operand
from cupyops.runtime.gpu import Gpu, namespace, working_on

_SHARING = 4  # neighbours on an axis whose reads a thread shares


@dataclass(eq=False, repr=False)
class Convolve(Node):
    """`y[i] = Σ k[j] x[i + K//2 − j]` on the first `dims` axes, or its transpose.

    The second input is the kernel, which gains last axes and broadcasts over those that are not
    convolved. Indices outside the image wrap if `periodic`, and are clamped if not. The transpose
    of clamping has a third input; see `_folded_kernels`.
    """

    dims: int
    periodic: bool
    is_transposed: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return "correlated" if self.is_transposed else "convolved"

    @property
    def kernel_shape(self) -> Shape:
        """The taps are plain numbers, since they are part of the code."""
        shape = with_all_axes(self.inputs[1].shape, self.shape)
        return (*map(int, shape[: self.dims]), *shape[self.dims :])

    @property
    def taps(self) -> Shape:
        return self.kernel_shape[: self.dims]

    @property
    def _folded_shape(self) -> Shape:
        return (*[3 for k in self.taps if k > 1], *self.kernel_shape)

    def cpu(self, dtype: str, *inputs: Any) -> Any:
        image, kernel = inputs[0], inputs[1].reshape(self.kernel_shape)
        sources = list(map(self._sources, self.shape, self.taps))
        if not self.is_transposed:
            padded: np.ndarray = image[np.ix_(*sources)]
            result = np.zeros(self.shape, dtype)
            for tap, window in self._windows():
                result += kernel[tap] * padded[window]
            return result
        padded = np.zeros((*map(len, sources), *self.shape[self.dims :]), dtype)
        for tap, window in self._windows():
            padded[window] += kernel[tap] * image
        for axis, source in enumerate(sources):
            padded = _folded(padded, axis, source, self.shape[axis], (self.taps[axis] - 1) // 2)
        return padded

    def _sources(self, n: int, taps: int) -> np.ndarray:
        """Along one axis, the index of the element at each place of the padded image."""
        places = np.arange(n + taps - 1) - (taps - 1) // 2
        return places % n if self.periodic else places.clip(0, n - 1)

    def _windows(self) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
        for tap in np.ndindex(self.taps):
            firsts = [k - 1 - j for k, j in zip(self.taps, tap, strict=True)]
            yield tap, tuple(slice(i, i + n) for i, n in zip(firsts, self.shape, strict=False))

    def element(self, at: Builder, index: Point) -> Value:
        axes = [axis for axis, k in enumerate(self.taps) if k > 1]
        image, kernel, *folded = self.inputs
        sides = [at.side(index[axis], self.shape[axis]) for axis in axes] if folded else []

        def term(tap: Point) -> Value:
            place = (*tap, *index[self.dims :])
            if set(sides) - {Index.of(1)}:
                weight = at.coefficient(folded[0], self._folded_shape, (*sides, *place))
            else:
                weight = at.coefficient(kernel, self.kernel_shape, place)
            sign = -1 if self.is_transposed else 1
            reached = [index[a] + (Index.of(self.taps[a] // 2) - tap[a]) * sign for a in axes]
            lengths = [self.shape[axis] for axis in axes]
            conditions = []
            if folded:
                conditions = [at.inside(i, 0, n - 1) for i, n in zip(reached, lengths, strict=True)]
            else:
                reached = list(map(at.wrap if self.periodic else at.clamp, reached, lengths))
            source = replaced(index, axes, reached)
            return at.when(conditions, lambda: weight * at.read(image, source))

        return at.total(self.name, self.taps, term)

    def pulled(self, u: Node, position: int) -> Operand:
        inputs = u, kernel = u, self.inputs[1]
        if not (self.periodic or self.is_transposed):
            assert isinstance(kernel, Known)
            fold = partial(_folded_kernels, self.kernel_shape, self.shape[: self.dims])
            inputs += (table("folded", self._folded_shape, fold, kernel),)  # type: ignore[assignment]
        return replace(self, inputs=inputs, is_transposed=not self.is_transposed)

    def gain(self, device: Gpu | None) -> float:
        kernel = self.inputs[1]
        assert isinstance(kernel, Known)
        if self.periodic:
            return periodic_gain(kernel, device, self.shape, self.dims)
        with working_on(kernel.device):
            # Schur's bound, from the largest sums of a row and of a column. Both factor into
            # the axes: a tap's share of a column is the count of places that it clamps there.
            xp = namespace(kernel.device)
            columns = sizes = abs(kernel.array.astype("float64")).reshape(self.kernel_shape)
            for n, k in zip(self.shape, self.taps, strict=False):
                n = min(n, 2 * k)
                reached = (np.arange(n)[:, None] + k // 2 - np.arange(k)).clip(0, n - 1)
                counts = np.stack([np.bincount(tap, minlength=n) for tap in reached.T])
                columns = xp.moveaxis(
                    xp.tensordot(columns, xp.asarray(counts), (0, 0)), -1, self.dims - 1
                )
            axes = tuple(range(self.dims))
            return float((sizes.sum(axes) * columns.max(axes)).max() ** 0.5)

    @property
    def calls(self) -> int:
        return prod(self.taps)

    def reads(self, source: Node) -> float:
        shared = [(k + _SHARING - 1) / _SHARING for k in self.taps[-2:]]
        return prod(self.taps[:-2]) * prod(shared)


@dataclass(eq=False, repr=False)
class Gradient(Node):
    """Forward differences along the first axes, on a new last axis. The last one on each is 0."""

    name = "difference"
    work = 1

    def cpu(self, dtype: str, *inputs: Any) -> Any:
        result = np.zeros(self.shape, dtype)
        for axis in range(self.shape[-1]):
            result[..., axis][_along(axis, None, -1)] = np.diff(inputs[0], axis=axis)
        return result

    def element(self, at: Builder, index: Point) -> Value:
        pixel, component, (source,) = index[:-1], index[-1], self.inputs

        def difference(axis: int) -> Value:
            after = replaced(pixel, [axis], [pixel[axis] + 1])
            exists = at.inside(after[axis], 1, self.shape[axis] - 1)
            return at.when([exists], lambda: at.read(source, after) - at.read(source, pixel))

        def choose(axis: int, later: Callable[[], Value]) -> Value:
            return at.when([Within(component, axis, axis)], partial(difference, axis), later)

        chosen = partial(difference, self.shape[-1] - 1)
        for axis in reversed(range(self.shape[-1] - 1)):
            chosen = partial(choose, axis, chosen)
        return chosen()

    def pulled(self, u: Node, position: int) -> Operand:
        return GradientTranspose((u,), self.inputs[0].shape)

    def gain(self, device: Gpu | None) -> float:
        lengths = self.shape[: self.shape[-1]]
        return float(2 * sum(sin(pi * (n - 1) / (2 * n)) ** 2 for n in lengths) ** 0.5)

    @property
    def calls(self) -> int:
        return 2 * self.shape[-1]

    def reads(self, source: Node) -> float:
        return 1 / self.shape[-1] + 1 / _SHARING


@dataclass(eq=False, repr=False)
class GradientTranspose(Node):
    name = "inflow"

    def cpu(self, dtype: str, *inputs: Any) -> Any:
        result = np.zeros(self.shape, dtype)
        for axis in range(inputs[0].shape[-1]):
            used = inputs[0][..., axis][_along(axis, None, -1)]
            result[_along(axis, 1, None)] += used
            result[_along(axis, None, -1)] -= used
        return result

    def element(self, at: Builder, index: Point) -> Value:
        def flow(axis: int, shift: int) -> Value:
            place = (*replaced(index, [axis], [index[axis] + shift]), Index.of(axis))
            exists = at.inside(place[axis], 0, self.shape[axis] - 2)
            return at.when([exists], lambda: at.read(self.inputs[0], place))

        axes = range(self.inputs[0].shape[-1])
        return sum((flow(axis, -1) - flow(axis, 0) for axis in axes), ZERO)

    def pulled(self, u: Node, position: int) -> Operand:
        return Gradient((u,), self.inputs[0].shape)

    @property
    def calls(self) -> int:
        return 2 * self.inputs[0].shape[-1]

    def reads(self, source: Node) -> float:
        return source.shape[-1] * (1 + 1 / _SHARING)


def _folded_kernels(shape: Shape, lengths: Shape, xp: Any, kernel: Any) -> Any:
    """The transpose of clamping is a correlation with zeros outside, in which an edge's tap also
    counts all that lie beyond it. Each axis with several taps gives the result a leading axis: the
    kernel for the first element, for those between, and for the last."""
    result = kernel.reshape(shape)
    for axis in reversed(range(len(lengths))):
        along = axis - len(shape)
        if shape[axis] > 1:
            first, last = xp.flip(xp.flip(result, along).cumsum(along), along), result.cumsum(along)
            first = first + last - result if lengths[axis] == 1 else first
            result = xp.stack([first, result, last])
    return result


def _along(axis: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def _folded(padded: np.ndarray, axis: int, sources: np.ndarray, n: int, before: int) -> np.ndarray:
    """The transpose of padding one axis: each place of the margins is added to its source."""
    lines = np.moveaxis(padded, axis, 0)
    result = lines[before : before + n].copy(order="K")
    for place in (*range(before), *range(before + n, len(lines))):
        result[sources[place]] += lines[place]
    return np.moveaxis(result, 0, axis)
