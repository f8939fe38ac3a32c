"""The node of `warp`, with its norm bound and the gradient of its matrix."""

from functools import partial
from typing import Any

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.borders import padded
from cupyops.compiler.graph.indexing import sliced, stacked
from cupyops.compiler.graph.known import Derived, Known
from cupyops.compiler.graph.node import Literal, Node, Operand
from cupyops.compiler.graph.whole import Applied, Host
from cupyops.compiler.program import Program
from cupyops.ops import warp as warping
from cupyops.runtime.arrays import device_of
from cupyops.runtime.gpu import Gpu, namespace, working_on

# A sum of weights up to this size has few enough terms that float32 rounds it by less than that.
_MOST_IN_FLOAT32, _SUM_ROUNDING = 4, 1e-6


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

        def gradient(flat: Any) -> Any:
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


def _maps(matrix: Known, device: Gpu | None, dtype: str) -> Any:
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
