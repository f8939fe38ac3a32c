"""Nodes whose element is a weighted sum of its neighbours."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import pi, prod, sin
from types import ModuleType

import numpy as np

from cupyops.compiler.emit.builder import Builder, Point, replaced
from cupyops.compiler.emit.indices import Index
from cupyops.compiler.emit.ir import ZERO, Value, Within
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph import borders
from cupyops.compiler.graph.fourier import kernel_gradient, periodic_gain, with_all_axes
from cupyops.compiler.graph.known import Known, table
from cupyops.compiler.graph.node import Node, Operand
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu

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

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        image, kernel = inputs[0], inputs[1].reshape(self.kernel_shape)
        mode, pairs = "wrap" if self.periodic else "edge", zip(self.shape, self.taps, strict=False)
        sources = [borders.sources(n, (k - 1) // 2, k // 2, mode) for n, k in pairs]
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
            before = (self.taps[axis] - 1) // 2
            padded = borders.folded(padded, axis, source, self.shape[axis], before)
        return padded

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
        if position:
            return self._kernel_gradient(u) if position == 1 else 0
        inputs = u, kernel = u, self.inputs[1]
        if not (self.periodic or self.is_transposed):
            assert isinstance(kernel, Known)
            fold = partial(_folded_kernels, self.kernel_shape, self.shape[: self.dims])
            inputs += (table("folded", self._folded_shape, fold, kernel),)  # type: ignore[assignment]
        return replace(self, inputs=inputs, is_transposed=not self.is_transposed)

    def _kernel_gradient(self, u: Node) -> Node:
        x, kernel, *_ = self.inputs
        image, u = (u, x) if self.is_transposed else (x, u)
        if not self.periodic:
            widths = [((k - 1) // 2, k // 2) for k in with_all_axes(self.taps, self.shape)]
            image, u = borders.padded(image, widths, "edge"), borders.padded(u, widths)
        return kernel_gradient(image, u, kernel.shape, self.dims)

    def gain(self, device: Gpu | None) -> float:
        kernel = self.inputs[1]
        assert isinstance(kernel, Known)
        if self.periodic:
            return periodic_gain(kernel, device, self.shape, self.dims)
        return schur_bound(kernel, self.shape, self.dims, "edge")

    @property
    def calls(self) -> int:
        return prod(self.taps)

    def reads(self, source: Node) -> float:
        shared = [(k + _SHARING - 1) / _SHARING for k in self.taps[-2:]]
        return prod(self.taps[:-2]) * prod(shared)


@dataclass(eq=False, repr=False)
class Bordered(Node):
    """Marks a padded convolution with the second input, which lies `depth` nodes above its image.

    It is there for its gain from that image, which is far under the product of theirs.
    """

    depth: int
    dims: int
    mode: str

    work = 0

    @staticmethod
    def of(result: Node, image: Node, kernel: Known, dims: int, mode: str) -> "Bordered":
        depth, node = 0, result
        while node is not image:
            depth, node = depth + 1, node.inputs[0]
        return Bordered((result, kernel), result.shape, depth, dims, mode)

    @property
    def image(self) -> Node:
        return reduce(lambda node, _: node.inputs[0], range(self.depth), self.inputs[0])

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return inputs[0]

    def element(self, at: Builder, index: Point) -> Value:
        return at.read(self.inputs[0], index)

    def pulled(self, u: Node, position: int) -> Operand:
        return 0 if position else u

    def gain(self, device: Gpu | None) -> float:
        return schur_bound(self.inputs[1], self.shape, self.dims, self.mode)  # type: ignore[arg-type]


@dataclass(eq=False, repr=False)
class Gradient(Node):
    """Forward differences along some axes, on a new last axis. The last one on each is 0, or
    wraps around if `periodic`."""

    axes: Shape
    periodic: bool

    name = "difference"
    work = 1

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        x, result = inputs[0], np.zeros(self.shape, dtype)
        for component, axis in enumerate(self.axes):
            part, last = result[..., component], _along(axis, -1, None)
            part[_along(axis, None, -1)] = np.diff(x, axis=axis)
            if self.periodic:
                part[last] = x[_along(axis, 0, 1)] - x[last]
        return result

    def element(self, at: Builder, index: Point) -> Value:
        pixel, (source,) = index[:-1], self.inputs

        def difference(axis: int) -> Value:
            i, n = pixel[axis] + 1, self.shape[axis]
            after = replaced(pixel, [axis], [at.wrap(i, n) if self.periodic else i])
            exists = [] if self.periodic else [at.inside(i, 1, n - 1)]
            return at.when(exists, lambda: at.read(source, after) - at.read(source, pixel))

        def choose(component: int, later: Callable[[], Value]) -> Value:
            is_this = Within(index[-1], component, component)
            return at.when([is_this], partial(difference, self.axes[component]), later)

        chosen = partial(difference, self.axes[-1])
        for component in reversed(range(len(self.axes) - 1)):
            chosen = partial(choose, component, chosen)
        return chosen()

    def pulled(self, u: Node, position: int) -> Operand:
        return GradientTranspose((u,), self.inputs[0].shape, *self.fields)

    def gain(self, device: Gpu | None) -> float:
        lengths = [self.shape[axis] for axis in self.axes]
        turns = [(n // 2 if self.periodic else (n - 1) / 2) / n for n in lengths]
        return float(2 * sum(sin(pi * each) ** 2 for each in turns) ** 0.5)

    @property
    def calls(self) -> int:
        return 2 * self.shape[-1]

    def reads(self, source: Node) -> float:
        return 1 / self.shape[-1] + 1 / _SHARING


@dataclass(eq=False, repr=False)
class GradientTranspose(Node):
    axes: Shape
    periodic: bool

    name = "inflow"

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        result = np.zeros(self.shape, dtype)
        for component, axis in enumerate(self.axes):
            part = inputs[0][..., component]
            used = _along(axis, None, None if self.periodic else -1)
            result[_along(axis, 1, None)] += part[_along(axis, None, -1)]
            result[used] -= part[used]
            if self.periodic:
                result[_along(axis, 0, 1)] += part[_along(axis, -1, None)]
        return result

    def element(self, at: Builder, index: Point) -> Value:
        def flow(component: int, shift: int) -> Value:
            axis = self.axes[component]
            i, n = index[axis] + shift, self.shape[axis]
            place = replaced(index, [axis], [at.wrap(i, n) if self.periodic else i])
            exists = [] if self.periodic else [at.inside(i, 0, n - 2)]
            return at.when(exists, lambda: at.read(self.inputs[0], (*place, Index.of(component))))

        return sum((flow(each, -1) - flow(each, 0) for each in range(len(self.axes))), ZERO)

    def pulled(self, u: Node, position: int) -> Operand:
        return Gradient((u,), self.inputs[0].shape, *self.fields)

    @property
    def calls(self) -> int:
        return 2 * self.inputs[0].shape[-1]

    def reads(self, source: Node) -> float:
        return source.shape[-1] * (1 + 1 / _SHARING)


def _folded_kernels(shape: Shape, lengths: Shape, xp: ModuleType, kernel: Array) -> Array:
    """Return the kernels for the transpose of a convolution that clamps its indices.

    The transpose of clamping is a correlation with zeros outside, in which an edge's tap also
    counts all that lie beyond it. Each axis with several taps gives the result a leading axis: the
    kernel for the first element, for those between, and for the last.
    """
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


def schur_bound(kernel: Known, image: Shape, dims: int, mode: str) -> float:
    """Return a bound on a convolution's norm, from the largest sums of a row and of a column. Both
    factor into the axes: a tap's share of a column is the count of places that it reads there."""
    taps = kernel.host_array.astype("float64")
    columns = sizes = abs(taps).reshape(with_all_axes(kernel.shape, image))
    for n, k in zip(image[:dims], sizes.shape, strict=False):
        n = min(n, 2 * k)
        places = borders.sources(n, (k - 1) // 2, k // 2, mode)
        counts = np.stack([np.bincount(places[j : j + n], minlength=n) for j in reversed(range(k))])
        columns = np.moveaxis(np.tensordot(columns, counts, (0, 0)), -1, dims - 1)
    axes = tuple(range(dims))
    return float((sizes.sum(axes) * columns.max(axes)).max() ** 0.5)
