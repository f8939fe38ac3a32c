"""Fourier and cosine transforms, and a periodic convolution through the first."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from types import ModuleType

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.borders import cropped, padded
from cupyops.compiler.graph.gathers import gathered, index_type
from cupyops.compiler.graph.indexing import moved, sliced
from cupyops.compiler.graph.known import Derived, Known, fixed, for_each_item
from cupyops.compiler.graph.node import Literal, Node, Operand
from cupyops.compiler.graph.pairs import COMPLEX, ComplexProduct
from cupyops.compiler.graph.sums import summed
from cupyops.compiler.graph.whole import Whole
from cupyops.runtime import gpu
from cupyops.runtime.aliases import Array
from cupyops.runtime.fourier import Transform
from cupyops.runtime.gpu import Gpu, namespace, working_on
from cupyops.runtime.kernel import ceil_div
from cupyops.runtime.operator import Pass
from cupyops.runtime.spec import dense
from cupyops.runtime.steps import Fft

_MOST_AXES = 3  # of one transform
_SLAB = 2**20  # pixels whose spectrum is worked out at once, so that it takes little memory


@dataclass(eq=False, repr=False)
class Fourier(Whole):
    """A `Transform` of the last axes, which have these lengths."""

    lengths: Shape
    is_real: bool
    is_inverse: bool

    name = "transformed"
    title = "a Fourier transform"

    @property
    def may_overwrite(self) -> bool:  # type: ignore[override]
        return not self.is_real

    def _transform(self, dtype: str, batch: int) -> Transform:
        *others, last = self.lengths
        signal = self if self.is_inverse else self.inputs[0]
        count = signal.size * (batch or 1) // prod(self.lengths) // (1 if self.is_real else 2)
        lengths = (*[n for n in others if n > 1], last)
        return Transform(lengths, count, self.is_real, self.is_inverse, dtype)

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return self._transform(dtype, 0).cpu(inputs[0]).reshape(self.shape)

    def describe(self, dtype: str, batch: int) -> Pass:
        transform, work_bytes = self._transform(dtype, batch), 0
        with suppress(ImportError, RuntimeError):  # JAX asks for the scratch even with no GPU.
            work_bytes = gpu.current_gpu().fourier(transform).work_bytes
        work = (dense((work_bytes,), "uint8"),)
        return Pass((), lambda: work, tuple, lambda limits: [Fft(transform, (0, 1, 2))])

    def pulled(self, u: Node, position: int) -> Operand:
        assert not self.is_real
        return replace(self, inputs=(u,), is_inverse=not self.is_inverse)

    def gain(self, device: Gpu | None) -> float:
        return float(prod(self.lengths) ** 0.5)


@dataclass(eq=False, repr=False)
class FourierFilter(Node):
    """A periodic convolution of the first `dims` axes. The other inputs are its response, and the
    kernel that this follows."""

    dims: int
    is_transposed: bool = False

    @staticmethod
    def of(x: Node, kernel: Known, dims: int) -> "FourierFilter":
        taps, lengths = with_all_axes(kernel.shape, x.shape), x.shape[:dims]
        shape = (*lengths[:-1], lengths[-1] // 2 + 1, *taps[dims:], 2)

        def response(device: Gpu | None, dtype: str) -> Array:
            def of_one(array: Array) -> Array:
                result = namespace(device).empty(shape[:-1], COMPLEX[dtype])
                for part, slab in spectrum(namespace(device), array, x_shape, dims):
                    result[part] = slab / prod(lengths)
                return result[..., None].view(dtype)

            return for_each_item(of_one, kernel, kernel.on(device, "float64"))

        x_shape = x.shape  # so that the response does not hold the graph
        leaf = Derived("response", shape, response, [kernel])
        return FourierFilter((x, leaf, kernel), x.shape, dims)

    @property
    def kernel(self) -> Known:
        return self.inputs[2]  # type: ignore[return-value]

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        from scipy import fft

        x, axes = inputs[0], range(self.dims)
        response = inputs[1].view(f"c{2 * x.itemsize}")[..., 0]
        product = fft.rfftn(x, axes=axes) * (response.conj() if self.is_transposed else response)
        return fft.irfftn(product, self.shape[: self.dims], axes, "forward")

    def expanded(self, x: Node) -> Node:
        """Return the filter as transforms and a product, which is how a GPU computes it."""
        response = self.inputs[1]
        transformed = rfft(x, self.dims)
        product = ComplexProduct((transformed, response), transformed.shape, self.is_transposed)
        return irfft(product, self.shape[: self.dims])

    def pulled(self, u: Node, position: int) -> Operand:
        x, *coefficients = self.inputs
        if position == 0:
            return replace(self, inputs=(u, *coefficients), is_transposed=not self.is_transposed)
        pair = (u, x) if self.is_transposed else (x, u)
        return kernel_gradient(*pair, self.kernel.shape, self.dims) if position == 2 else 0

    def gain(self, device: Gpu | None) -> float:
        return periodic_gain(self.kernel, device, self.shape, self.dims)


def fft(z: Node, axes: Shape, is_inverse: bool = False) -> Node:
    """Return the transform of pairs along some axes in rising order, with no normalisation."""
    for group in _groups(len(axes)):
        some = axes[group.start : group.stop]
        z = _along(z, some, tuple(z.shape[axis] for axis in some), False, is_inverse)
    return z


def rfft(x: Node, dims: int) -> Node:
    """Return the transform of the first `dims` axes, with half of the last one."""
    for axes in _groups(dims):
        x = _along(x, axes, x.shape[axes.start : axes.stop], axes.stop == dims, False)
    return x


def irfft(x: Node, lengths: Shape) -> Node:
    """Return the inverse of `rfft`, times the product of the lengths."""
    for axes in reversed(_groups(len(lengths))):
        x = _along(x, axes, lengths[axes.start : axes.stop], axes.stop == len(lengths), True)
    return x


def _groups(dims: int) -> list[range]:
    return [range(max(stop - _MOST_AXES, 0), stop) for stop in range(dims, 0, -_MOST_AXES)]


def _along(x: Node, axes: Sequence[int], lengths: Shape, is_real: bool, is_inverse: bool) -> Node:
    rank = len(x.shape) if is_real and not is_inverse else len(x.shape) - 1  # without the pairs
    last = range(rank - len(axes), rank)
    x = moved(x, axes, last)
    shape = (*x.shape[: last.start], *lengths)
    if is_real and is_inverse:
        x = x + Literal((), ())  # a copy of its own, which the transform may spoil
    else:
        shape = (*shape[:-1], shape[-1] // 2 + 1 if is_real else shape[-1], 2)
    return moved(Fourier((x,), shape, lengths, is_real, is_inverse), last, axes)


def dct(x: Node, axis: int) -> Node:
    """Return `y[k] = Σ x[i] cos(π k (2i + 1) / 2n)` along an axis, by one real transform of length
    n. See Makhoul, "A fast cosine transform in one and two dimensions" (1980)."""
    n, last = x.shape[axis], len(x.shape) - 1
    k = np.arange(n)
    shuffled = _taken(moved(x, [axis], [last]), _evens_then_odds(n))
    transformed = _along(shuffled, range(last, last + 1), (n,), True, False)
    flat, mirrored = (
        sliced(transformed, (*shuffled.shape[:-1], n // 2 * 2 + 2)),
        np.minimum(k, n - k),
    )
    angles, signs = np.pi * k / (2 * n), np.where(k == mirrored, 1, -1)
    real = fixed("table", np.cos(angles)) * _taken(flat, 2 * mirrored)
    imaginary = fixed("table", signs * np.sin(angles)) * _taken(flat, 2 * mirrored + 1)
    return moved(real + imaginary, [last], [axis])


def idct(y: Node, axis: int) -> Node:
    n, last = y.shape[axis], len(y.shape) - 1
    k, is_imaginary = np.divmod(np.arange(n // 2 * 2 + 2), 2)
    lines, angles = moved(y, [axis], [last]), np.pi * (k / n - is_imaginary) / 2
    flat = fixed("table", np.cos(angles) / n) * _taken(lines, k)
    flat += fixed("table", np.sin(angles) / n) * _taken(lines, np.where(k, n - k, -1))
    transformed = sliced(flat, (*flat.shape[:-1], n // 2 + 1, 2))
    shuffled = _along(transformed, range(last, last + 1), (n,), True, True)
    return moved(_taken(shuffled, np.argsort(_evens_then_odds(n))), [last], [axis])


def _evens_then_odds(n: int) -> np.ndarray:
    return np.concatenate([np.arange(0, n, 2), np.arange(1, n, 2)[::-1]])


def _taken(x: Node, places: np.ndarray) -> Node:
    return gathered(x, fixed("table", places, index_type(x.shape[-1])))


def with_all_axes(kernel: Shape, image: Shape) -> Shape:
    return (*kernel, *[1] * (len(image) - len(kernel)))


def kernel_gradient(image: Node, u: Node, kernel: Shape, dims: int) -> Node:
    """Return the gradient of a periodic convolution's kernel, given that of its result. It is their
    correlation, which transforms find for all taps at once."""
    taps, lengths = with_all_axes(kernel, image.shape), image.shape[:dims]
    spectra = rfft(u, dims), rfft(image, dims)
    shared = tuple(axis for axis in range(dims, len(taps)) if taps[axis] == 1)
    product = summed(ComplexProduct(spectra, spectra[0].shape, True), shared)
    shifts = irfft(1 / prod(lengths) * product, lengths)
    widths = [(k // 2, max(k - k // 2 - n, 0)) for k, n in zip(taps[:dims], lengths, strict=True)]
    wide = padded(shifts, widths + [(0, 0)] * (len(taps) - dims), "wrap")
    return sliced(cropped(wide, [0] * len(taps), taps), kernel)


def periodic_gain(kernel: Known, device: Gpu | None, image: Shape, dims: int) -> float:
    """Return the norm of a periodic convolution of an image's first `dims` axes."""
    lowest, highest = kernel.extremes
    if lowest >= 0 or highest <= 0:  # Then the largest response is that to a constant.
        with working_on(kernel.device):
            taps = kernel.array.reshape(with_all_axes(kernel.shape, image))
            return float(abs(taps.astype("float64").sum(tuple(range(dims)))).max())
    with working_on(device):
        slabs = spectrum(namespace(device), kernel.on(device, "float64"), image, dims)
        return float(np.max([float(abs(slab).max()) for _, slab in slabs]))


def spectrum(
    xp: ModuleType, kernel: Array, image: Shape, dims: int
) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """Yield that convolution's response in complex128, as slabs that come with their slices."""
    taps, last = kernel.reshape(with_all_axes(kernel.shape, image)), dims - 1
    half = xp.fft.rfft(_wrapped(xp, taps, last, image[last]), axis=last)
    step = ceil_div(_SLAB, prod(image[:last]))
    for start in range(0, half.shape[last], step):
        part = (*[slice(None)] * last, slice(start, start + step))
        slab = half[part]
        for axis in range(last):
            slab = xp.fft.fft(_wrapped(xp, slab, axis, image[axis]), axis=axis)
        yield part, slab


def _wrapped(xp: ModuleType, taps: Array, axis: int, n: int) -> Array:
    """Return the taps along an axis as a period of length n, with their centre first."""
    lines = xp.moveaxis(taps, axis, 0)
    padded = xp.zeros((ceil_div(len(lines), n) * n, *lines.shape[1:]), taps.dtype)
    padded[: len(lines)] = lines
    period = padded.reshape(-1, n, *lines.shape[1:]).sum(0)
    return xp.moveaxis(xp.roll(period, -(len(lines) // 2), 0), 0, axis)
