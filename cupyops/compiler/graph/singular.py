"""The singular values of the matrices on two axes: their sum, and their shrinking."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from cupyops.compiler.emit import ir
from cupyops.compiler.emit.builder import Builder, Point, broadcast, replaced
from cupyops.compiler.emit.indices import Index, flatten
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.formulas import ratio
from cupyops.compiler.graph.indexing import sliced, stacked
from cupyops.compiler.graph.node import Node, Operand, as_node
from cupyops.compiler.graph.pairs import on_pairs, unpaired
from cupyops.compiler.graph.sums import short_axes
from cupyops.compiler.graph.whole import Host
from cupyops.runtime.aliases import Array

# The sides of the largest matrix that one thread decomposes.
_MOST_ROWS, _MOST_COLUMNS = 3, 32

_ROTATIONS = 6  # for each row, in a usual decomposition


@dataclass(eq=False, repr=False)
class Singular(Node):
    """Each matrix with its singular values lowered by the second input, but not below 0. With no
    such input, the sum of those values. Rows lie along the first of `axes`, which is the shorter.

    A third input is a gradient of the lowered matrices, and the result is then that of the first.
    """

    axes: Shape

    name = "singular"

    @property
    def is_elementwise(self) -> bool:  # type: ignore[override]
        return set(self.axes) <= set(short_axes(self.inputs[0].shape))

    @property
    def _sides(self) -> list[int]:
        return [int(self.inputs[0].shape[axis]) for axis in self.axes]

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return (_pulled_by_library if len(inputs) > 2 else _by_library)(self.axes, *inputs)

    def element(self, at: Builder, index: Point) -> ir.Value:
        step, (rows, columns) = self.inputs[1:2], self._sides
        corner = replaced(index, self.axes, [Index(), Index()])

        def call() -> ir.Value:
            places = [*product(*[map(Index.of, range(n)) for n in (rows, columns)])]
            operands = [at.read(each, broadcast(corner, each.shape)) for each in step]
            for matrix in self.inputs[::2]:
                operands += [at.read(matrix, replaced(index, self.axes, p)) for p in places]
            function = ("singular_sum", "singular_shrunk", "singular_pulled")[len(self.inputs) - 1]
            return ir.Call("singular.cuh", f"{function}<{rows}, {columns}>", (*operands,))

        result = at.once(self, corner, call)
        offset = flatten([index[axis] for axis in self.axes], (rows, columns))
        return ir.Entry(result, offset) if step else result

    def pulled(self, u: Node, position: int) -> Operand:
        """Return the gradient of the matrices, or of the step.

        Scaling a matrix and its step scales the result, which gives the step's gradient.
        """
        z, step = self.inputs
        pulled = Singular((z, step, u), z.shape, self.axes)
        return ratio(u * self - pulled * z, step) if position else pulled

    @property
    def calls(self) -> int:
        return self._sides[0] * self._sides[1]

    @property
    def work(self) -> float:
        return _ROTATIONS * self._sides[0] * 10

    def reads(self, source: Node) -> float:
        return source.size / self.size


@dataclass(eq=False, repr=False)
class _Decomposed(Host):
    title = "a singular value decomposition"


@dataclass(eq=False, repr=False)
class _Shrunk(_Decomposed):
    """`Singular` with a step of 1, by the library."""

    axes: Shape

    def pulled(self, u: Node, position: int) -> Operand:
        def pull(both: Array) -> Array:
            return _pulled_by_library(self.axes[:2], both[0], 1, both[1])

        both = sliced(stacked([self.inputs[0], u]), (2, *self.shape))
        return _Decomposed((both,), self.shape, on_pairs(pull) if _is_complex(self.axes) else pull)


def singular_sums(z: Node, axes: Shape) -> Node:
    """Return each matrix's sum of singular values. Its axes keep a length of 1.

    A third of `axes` is that of pairs, and makes the matrices complex.
    """
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(z.shape))
    if small := _if_small(z, axes):
        return Singular((z,), shape, small)
    sums = partial(_by_library, axes[:2])
    return _Decomposed(
        (z,), shape, (lambda a: sums(unpaired(a))[..., None]) if _is_complex(axes) else sums
    )


def singular_shrunk(step: Operand, z: Node, axes: Shape) -> Node:
    """Return the matrices with `step` taken off each singular value, as far as that goes."""
    if small := _if_small(z, axes):
        return Singular((z, as_node(step)), z.shape, small)
    shrink = partial(_by_library, axes[:2], step=1)
    shrunk = _Shrunk((z / step,), z.shape, on_pairs(shrink) if _is_complex(axes) else shrink, axes)
    return step * shrunk  # type: ignore[no-any-return]


def _is_complex(axes: Shape) -> bool:
    """Return whether the axes of some matrices have a third, which is that of pairs."""
    return len(axes) > 2


def _if_small(z: Node, axes: Shape) -> Shape:
    """Return the axes with the shorter first, or none if the matrices cannot be fused."""
    short, long = sorted(axes[:2], key=z.shape.__getitem__)
    return (
        (short, long)
        if not _is_complex(axes) and z.shape[short] <= _MOST_ROWS and z.shape[long] <= _MOST_COLUMNS
        else ()
    )


def _by_library(axes: Shape, z: Array, step: Array = None) -> Array:
    """Compute `Singular` on a NumPy or CuPy array. A matrix that is not finite gives NaN."""
    is_finite = np.isfinite(z).all(axes, keepdims=True)
    matrices = np.moveaxis(np.where(is_finite, z, 0), axes, (-2, -1))
    if step is None:
        result = np.linalg.svd(matrices, compute_uv=False).sum(-1)[..., None, None]
    else:
        left, values, right = np.linalg.svd(matrices, full_matrices=False)
        if np.ndim(step):
            step = np.moveaxis(np.broadcast_to(step, z.shape), axes, (-2, -1))[..., 0, :1]
        result = (left * np.maximum(values - step, 0)[..., None, :]) @ right
    return np.where(is_finite, np.moveaxis(result, (-2, -1), axes), np.nan)


def _pulled_by_library(axes: Shape, z: Array, step: Array, u: Array) -> Array:
    """Compute `Singular` of three inputs. kernels_cu/compiler/singular.cuh explains the formula."""
    axes = tuple(sorted(axes, key=z.shape.__getitem__))
    is_finite = np.isfinite(z).all(axes, keepdims=True)
    a, u = (np.moveaxis(each, axes, (-2, -1)) for each in (np.where(is_finite, z, 0), u))
    if np.ndim(step):
        step = np.moveaxis(np.broadcast_to(step, z.shape), axes, (-2, -1))[..., :1, :1]
    left, values, _ = np.linalg.svd(a, full_matrices=False)
    a, u = (left.conj().swapaxes(-2, -1) @ each for each in (a, u))
    own, other = values[..., :, None], values[..., None, :]
    high, low = np.maximum(own, other), np.minimum(own, other)
    slopes = np.where(low > step, step / low, (high - step) / (high - low)) / (high * (high + low))
    mixed = u @ a.conj().swapaxes(-2, -1)
    change = np.where(high > step, slopes, 0) * (mixed + mixed.conj().swapaxes(-2, -1))
    result = left @ (np.where(own > step, 1 - step / own, 0) * u + change @ a)
    return np.where(is_finite, np.moveaxis(result, (-2, -1), axes), np.nan)
