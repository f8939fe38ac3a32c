"""The nodes and the norm bounds of the operators that sample an image: at given indices, at a
homography, on a new grid, or along rays. operators.py checks their arguments."""

from functools import partial
from math import prod

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.borders import padded
from cupyops.compiler.graph.gathers import gathered, index_type
from cupyops.compiler.graph.indexing import moved, sliced, stacked
from cupyops.compiler.graph.known import Derived, Known, dense
from cupyops.compiler.graph.node import Literal, Node, Operand
from cupyops.compiler.graph.pairs import on_each_part
from cupyops.compiler.graph.whole import Applied, Host
from cupyops.compiler.program import Program
from cupyops.ops import warp as warping
from cupyops.ops.projection import PROJECT
from cupyops.ops.projection.call import Options as ProjectionOptions
from cupyops.ops.projection.norm import norm_bound
from cupyops.ops.projection.scan import Scan, text_of
from cupyops.ops.resize import RESIZE
from cupyops.ops.resize.call import Options as ResizeOptions
from cupyops.ops.resize.call import ResizeCall
from cupyops.ops.resize.call import check as check_resize
from cupyops.ops.resize.cpu import resize_matrix
from cupyops.runtime import spec
from cupyops.runtime.aliases import Array
from cupyops.runtime.arrays import device_of
from cupyops.runtime.gpu import Gpu, namespace, working_on

# A sum of weights up to this size has few enough terms that float32 rounds it by less than that.
_MOST_IN_FLOAT32, _SUM_ROUNDING = 4, 1e-6


def picked(x: Node, indices: Known) -> Node:
    """Return ``x[indices]``, and 0 outside. One more axis than they index is that of pairs."""
    shape = indices.shape[1:] + x.shape[indices.shape[0] :]
    flatten = partial(_flat_places, indices, x.shape)
    places = Derived("places", (prod(shape),), flatten, [indices], index_type(x.size))
    return sliced(gathered(sliced(x, (x.size,)), places), shape)


def resized(x: Node, axes: Shape, lengths: Shape, mode: str) -> Node:
    # The operator takes a batch, the resized axes side by side, and channels.
    order, new = zip(*sorted(zip(axes, lengths, strict=True)), strict=True)
    places = range(order[0], order[0] + len(axes))
    source = moved(x, order, places)
    before, after = source.shape[: places.start], source.shape[places.stop :]
    batch = [prod(before)] if before else []
    source = sliced(source, (*batch, *[x.shape[axis] for axis in order], prod(after)))
    layout = ("N" if batch else "") + "DHWC"[3 - len(axes) :]
    options = ResizeOptions(new, mode=mode, layout=layout)
    checked = check_resize(spec.dense(source.shape, "float64"), options)
    result = Applied(
        (source,), checked.result.shape, RESIZE, options, partial(_resize_gain, checked)
    )
    return moved(sliced(result, (*before, *new, *after)), places, order)


def projected(x: Node, is_complex: bool, scan: Scan) -> Node:
    options = ProjectionOptions(text_of(scan))
    volume, pair = (x.shape[:-1], (2,)) if is_complex else (x.shape, ())
    shape = PROJECT.forward([spec.dense(volume, "float64")], options, ()).outputs[0].shape
    bound = partial(norm_bound, options)
    return on_each_part(
        x, is_complex, lambda n: Applied((n,), pair + shape, PROJECT, options, bound)
    )


def warped(x: Node, matrix: Known, size: Shape) -> Node:
    maps = Derived("maps", (2, 3, 3), partial(_maps, matrix), [matrix], "float64")
    maps.on(maps.device, "float64")  # which checks H
    maps.definition = padded(sliced(matrix, (1, 3, 3)), [(0, 1), (0, 0), (0, 0)])
    options = warping.Options(x.shape[:2], size)
    bound = partial(_warp_gain, maps, options)
    return _Warped((x, maps), (*size, *x.shape[2:]), warping.WARP, options, bound)


class _Warped(Applied):
    """The inverse of H only guides the transpose's search, so it has no gradient."""

    def pulled(self, u: Node, position: int) -> Operand:
        if position == 0:
            return super().pulled(u, 0)
        x, maps = self.inputs
        image, u = (u, x) if self.options.is_transposed else (x, u)
        (size, seen), ends = self.options[:2], [image.size, image.size + u.size]

        def gradient(flat: Array) -> Array:
            xp = namespace(device_of(flat))
            pixels, upstream, matrices = xp.split(flat, ends)
            arrays = (
                matrices[:9].reshape(3, 3),
                pixels.reshape(*size, -1),
                upstream.reshape(*seen, -1),
            )
            found = warping.matrix_gradient(xp, *arrays)
            return xp.stack([found, 0 * found])

        return Host((stacked([image, u, maps]),), maps.shape, gradient)


def _maps(matrix: Known, device: Gpu | None, dtype: str) -> Array:
    return warping.with_inverse(matrix.host_array.astype("float64"))


def _warp_gain(maps: Known, options: warping.Options, device: Gpu | None) -> float:
    """Return Schur's bound. No weight is negative, and a sample's sum to 1 at most."""
    ones, transposed = Literal((), options.warped, 1), options._replace(is_transposed=True)
    sums = Applied((ones, maps), options.image, warping.WARP, transposed)
    program = Program("prepare", [sums])
    with working_on(device):
        # A solve's arrays do not fit the blocks that this frees, so it takes as little as it can.
        most = float(program(device, "float32", ())[0].max())
        if most > _MOST_IN_FLOAT32:
            return float(program(device, "float64", ())[0].max() ** 0.5)
    return float((most * (1 + _SUM_ROUNDING)) ** 0.5)


def check_integers(indices: Known) -> None:
    if indices.array.dtype.kind not in "iu":
        raise TypeError(f"indices has type {indices.array.dtype}, but it must hold integers.")


def _flat_places(indices: Known, shape: Shape, device: Gpu | None, dtype: str) -> Array:
    """Return the offsets of the indices in an array of that shape, with -1 for those outside."""
    check_integers(indices)
    offsets: Array = 0
    for index, n in zip(dense(indices.array, device, "int64"), shape, strict=False):
        offsets = np.where((offsets >= 0) & (index >= 0) & (index < n), offsets * n + index, -1)
    if len(shape) > len(indices.array):
        offsets = np.stack([np.where(offsets < 0, -1, 2 * offsets + i) for i in (0, 1)], -1)
    return np.reshape(offsets, -1)


def _resize_gain(checked: ResizeCall, device: Gpu | None) -> float:
    """Return a bound on the norm of a resize.

    For each axis's matrix A, no eigenvalue of AᵀA exceeds its largest absolute row sum.
    """
    matrices = [resize_matrix(axis, fixed_point=False) for axis in checked.axes]
    return float(prod(abs(each.T @ each).sum(1).max() for each in matrices) ** 0.5)
