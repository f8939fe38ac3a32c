"""Nodes that cannot be fused: each maps a whole array to a new one, on the CPU or a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any, ClassVar

import numpy as np

from cupyops.ops.resize import RESIZE, problem
from cupyops.ops.resize.cpu import resize_matrix
from cupyops.proximal.data import Data
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.shapes import Shape
from cupyops.runtime import dispatch
from cupyops.runtime.gpu import Gpu, namespace, working_on
from cupyops.runtime.kernel import ceil_div
from cupyops.runtime.spec import dense


@dataclass(frozen=True, eq=False, repr=False)
class Whole(Node):
    title: ClassVar[str]  # what `Problem.explain` calls it

    def apply(self, array: Any, device: Gpu | None) -> Any:
        """A new array. `device` holds the input, and is current."""
        raise NotImplementedError

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return np.asarray(self.apply(inputs[0], None), dtype)


@dataclass(frozen=True, eq=False, repr=False)
class FourierFilter(Whole):
    """A product with `response` in the real Fourier transform of the first `dims` axes."""

    response: Data
    dims: int

    name = "filtered"
    title = "a Fourier filter"

    @staticmethod
    def of(source: Node, kernel: Data, dims: int) -> "FourierFilter":
        """A periodic convolution."""
        with working_on(kernel.device):
            response = kernel.derived(spectrum(kernel, source.shape[:dims]))
        return FourierFilter((source,), source.shape, response, dims)

    def apply(self, array: Any, device: Gpu | None) -> Any:
        fft, axes = namespace(device).fft, tuple(range(self.dims))
        response = self.response.on(device, f"complex{16 * array.itemsize}")
        transformed = fft.rfftn(array, axes=axes)
        transformed *= response
        return fft.irfftn(transformed, self.shape[: self.dims], axes)

    def transposed(self, u: Node) -> Sequence[Node]:
        with working_on(self.response.device):
            response = self.response.derived(self.response.array.conj())
        return [replace(self, inputs=(u,), response=response)]

    def gain(self) -> float:
        with working_on(self.response.device):
            return float(abs(self.response.array).max())


@dataclass(frozen=True, eq=False, repr=False)
class Resize(Whole):
    """Of an input with one axis of channels, which comes last."""

    options: problem.Options

    name = "resized"
    title = "a resize"

    def apply(self, array: Any, device: Gpu | None) -> Any:
        return dispatch.run(RESIZE.forward, [array], self.options, (), (device, ()))[0]

    def transposed(self, u: Node) -> Sequence[Node]:
        shape = self.inputs[0].shape
        return [Resize((u,), shape, self.options._replace(original=shape))]

    def gain(self) -> float:
        """For each axis's matrix A, no eigenvalue of AᵀA exceeds its largest absolute row sum."""
        axes = problem.check(dense(self.inputs[0].shape, "float64"), self.options).axes
        matrices = [resize_matrix(axis, fixed_point=False) for axis in axes]
        return float(prod(abs(each.T @ each).sum(1).max() for each in matrices) ** 0.5)


@dataclass(frozen=True, eq=False, repr=False)
class Callback(Whole):
    """A user's operator."""

    forward: Callable[[Any, Any], object]
    adjoint: Callable[[Any, Any], object]
    norm_bound: float | None

    name = "applied"
    title = "an operator of your own"

    def apply(self, array: Any, device: Gpu | None) -> Any:
        output = namespace(device).zeros(self.shape, array.dtype)
        # A copy, because other nodes may read the array, and a callback may write to its input.
        returned = self.forward(array.copy(), output)
        apart = returned is not None and returned is not output
        if apart and not output.any() and np.any(returned):  # type: ignore[call-overload]
            raise TypeError(
                "A LinOpFactory callback returned its result and left its second argument empty. "
                "Write the result there, as in output[...] = result."
            )
        return output

    def transposed(self, u: Node) -> Sequence[Node]:
        return [Callback((u,), self.inputs[0].shape, self.adjoint, self.forward, self.norm_bound)]

    def gain(self) -> float:
        return inf if self.norm_bound is None else self.norm_bound


@dataclass(frozen=True, eq=False, repr=False)
class Call(Whole):
    """A part of a solver's iteration that runs in Python. It does not write to its argument."""

    function: Callable[[Any], Any]

    name = "returned"
    title = "a proximal or least-squares step"

    def apply(self, array: Any, device: Gpu | None) -> Any:
        return self.function(array)


def spectrum(kernel: Data, lengths: Shape) -> Any:
    """The response of a periodic convolution on leading axes of these lengths, in complex128."""
    xp, folded = kernel.xp, kernel.array.astype("float64")
    for axis, n in enumerate(lengths):
        lines = xp.moveaxis(folded, axis, 0)
        padded = xp.zeros((ceil_div(len(lines), n) * n, *lines.shape[1:]))
        padded[: len(lines)] = lines
        wrapped = padded.reshape(-1, n, *lines.shape[1:]).sum(0)
        folded = xp.moveaxis(xp.roll(wrapped, -(len(lines) // 2), 0), 0, axis)
    return xp.fft.rfftn(folded, axes=tuple(range(len(lengths))))
