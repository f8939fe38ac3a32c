"""The parts of complex numbers, and the orthogonal transforms: Fourier's, and wavelets."""

from collections.abc import Sequence
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph import fourier, pairs
from cupyops.compiler.graph.indexing import moved, sliced
from cupyops.compiler.graph.known import fixed
from cupyops.compiler.graph.node import Node
from cupyops.compiler.graph.whole import Applied
from cupyops.ops.wavelet import WAVELET, filters
from cupyops.proximal.calls import call, changed
from cupyops.proximal.expression import (
    ExpressionLike,
    LinOp,
    as_expression,
    holds_complex,
    node_of,
    pairs_of,
)
from cupyops.proximal.shapes import Axes, chosen_axes
from cupyops.runtime import checks

_MOST_CHANNELS = 8  # that the wavelet's kernel reads in place. More become a batch.


def real(x: ExpressionLike, *, implem: object = None) -> LinOp:
    """The real part. The adjoint gives its argument an imaginary part of 0.

    >>> real([1 + 2j]).value, imag([1 + 2j]).value, conj([1 + 2j]).value
    (array([1.]), array([2.]), array([1.-2.j]))
    """
    x = as_expression(x)
    return call("real", pairs.part(node_of(x), 0), x, is_complex=False) if holds_complex(x) else x


def imag(x: ExpressionLike, *, implem: object = None) -> LinOp:
    """The imaginary part, which is real. The adjoint multiplies its argument by i."""
    x = as_expression(x)
    return call("imag", pairs.part(pairs_of(x), 1), x, is_complex=False)


def conj(x: ExpressionLike, *, implem: object = None) -> LinOp:
    """The complex conjugate. It is its own adjoint."""
    x = as_expression(x)
    return call("conj", pairs.conjugated(node_of(x)), x) if holds_complex(x) else x


def fft(
    x: ExpressionLike,
    axes: int | Sequence[int] | None = None,
    *,
    centered: bool = False,
    implem: object = None,
) -> LinOp:
    """`numpy.fft.fftn` of some `axes`, or all, with ``norm="ortho"``. The adjoint is `ifft`.

    If `centered`, it is ``fftshift(fftn(ifftshift(x)))``, so that the origin of both arrays is at
    index n // 2. The result is complex.

    >>> fft([0, 0, 2, 0], centered=True).value.real
    array([1., 1., 1., 1.])
    """
    return _fourier("fft", as_expression(x), axes, centered)


def ifft(
    x: ExpressionLike,
    axes: int | Sequence[int] | None = None,
    *,
    centered: bool = False,
    implem: object = None,
) -> LinOp:
    """The inverse of `fft`, which is also its adjoint."""
    return _fourier("ifft", as_expression(x), axes, centered)


def wavelet(
    x: ExpressionLike,
    name: str = "db4",
    levels: int = 3,
    axes: int | Sequence[int] | None = None,
    *,
    implem: object = None,
) -> LinOp:
    """An orthogonal wavelet transform of one to three `axes`, or all, with periodic borders.

    It is PyWavelets' ``coeffs_to_array(wavedecn(x, name, "periodization", levels, axes))``, so it
    has x's shape, with the coarsest band in the first corner. `name` is "haar", or is of the family
    db, sym or coif. ``2 ** levels`` must divide each length. The adjoint is the inverse.

    >>> wavelet([1, 1, 5, 3], "haar", 2).value.round(3)
    array([ 5.   , -3.   ,  0.   ,  1.414])
    """
    x, taps = as_expression(x), filters.filters_of(name)
    chosen = _sorted_axes(axes, x)
    _check_wavelet(x.shape, chosen, levels, len(taps[0]))

    # The operator takes a batch, the transformed axes side by side, and a few channels.
    shape, count = node_of(x).shape, len(chosen)
    rest = [axis for axis in range(chosen[0], len(shape)) if axis not in chosen]
    is_in_place = chosen[-1] - chosen[0] < count and prod(shape[a] for a in rest) <= _MOST_CHANNELS
    stop = chosen[-1] + 1 if is_in_place else len(x.shape)
    source = moved(node_of(x), chosen, range(stop - count, stop))
    folded = sliced(source, (*source.shape[:stop], prod(source.shape[stop:])))
    options = filters.Options(taps, int(levels), count)
    node = Applied((folded,), folded.shape, WAVELET, options, lambda device: 1.0)
    result = moved(sliced(node, source.shape), range(stop - count, stop), chosen)
    return call("wavelet", result, x, name, int(levels), chosen)


def _sorted_axes(axes: Axes, x: LinOp) -> Shape:
    if not x.shape:
        raise ValueError(f"{x!r} is one number, so it has no axis to transform.")
    return tuple(sorted(chosen_axes(None, axes, x.shape)))


def _fourier(name: str, x: LinOp, axes: Axes, centered: bool) -> LinOp:
    chosen, centered = _sorted_axes(axes, x), checks.flag("centered", centered)
    sign, node = 1 if name == "fft" else -1, pairs_of(x)
    lengths = {axis: x.shape[axis] for axis in chosen if x.shape[axis] > 1}
    for axis, n in lengths.items() if centered else ():
        node = _modulated(node, axis, sign * (n // 2) * np.arange(n))
    node = prod(lengths.values()) ** -0.5 * fourier.fft(node, (*lengths,), name == "ifft")
    for axis, n in lengths.items() if centered else ():
        node = _modulated(node, axis, sign * (n // 2) * (np.arange(n) - n // 2))
    keywords = changed(centered=(centered, False))
    return call(name, node, x, chosen, is_complex=True, **keywords)


def _modulated(z: Node, axis: int, steps: np.ndarray) -> Node:
    """Turn the elements along an axis of n by so many nths of a circle. That shifts the other side
    of a transform, and unlike a shift it leaves each element in its place."""
    n = len(steps)
    angles = 2 * np.pi * (steps % n / n).reshape(n, *[1] * (len(z.shape) - axis - 2))
    if n % 2:
        return pairs.turned(z, np.exp(1j * angles))
    return fixed("signs", np.cos(angles)[..., None]) * z


def _check_wavelet(shape: Shape, axes: Shape, levels: Any, taps: int) -> None:
    if not isinstance(levels, Integral) or not 1 <= int(levels) < 64:
        raise ValueError(f"levels={levels!r} must be a whole number from 1 to 63.")
    if len(axes) > 3:
        raise ValueError(f"wavelet takes one to three axes, not {axes}. Name them with axes.")
    if len(axes) == 3 and taps > filters.MOST_TAPS_IN_3D:
        raise ValueError(
            f"The wavelet has {taps} taps, but one on three axes may have at most "
            f'{filters.MOST_TAPS_IN_3D}, as "db30" and "coif10" do.'
        )
    widths = [(0, -n % 2 ** int(levels) if axis in axes else 0) for axis, n in enumerate(shape)]
    if any(after for _, after in widths):
        raise ValueError(
            f"With levels={levels}, {2 ** int(levels)} must divide the lengths of the axes {axes}, "
            f"but the shape is {shape}. Write wavelet(pad(x, {widths})), or take fewer levels, or "
            "leave out an axis of channels with axes."
        )
