"""Resize: its descriptions and its function in the array API."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from cupyops.ops.resize import cpu, cuda, interpolate, pictures
from cupyops.ops.resize.call import Options, ResizeCall, TileOptions, check, check_tile
from cupyops.ops.resize.weights import whole_band
from cupyops.runtime.aliases import AnyOptions, Array, ArrayLike
from cupyops.runtime.arrays import is_picture
from cupyops.runtime.dispatch import call
from cupyops.runtime.functions import frozen, implements
from cupyops.runtime.operator import Batch, Describe, Operator, Pass, Region, Wrt
from cupyops.runtime.spec import Spec


def _describe(
    name: str, options: type, checker: Callable[[Spec, AnyOptions], ResizeCall]
) -> Operator:
    def forward(images: Sequence[Spec], options: AnyOptions, wrt: Wrt) -> Pass:
        checked = checker(images[0], options)
        scratch, launches = partial(cuda.scratch, checked), partial(cuda.forward, checked)
        on_cpu = partial(cpu.forward, checked)
        batches = [Batch(images[0], checked.layout.batch_axes)]
        return Pass(
            (checked.result,), scratch, on_cpu, launches, doubts=checked.doubts, batches=batches
        )

    def region(images: Sequence[Spec], options: AnyOptions, part: Region) -> Region:
        checked = checker(images[0], options)
        needed = list(part)
        for index, axis in zip(checked.layout.spatial, checked.axes, strict=True):
            if not axis.is_identity:
                band = whole_band(axis, False)
                needed[index] = range(band.first[part[index][0]], band.end[part[index][-1]])
        return tuple(needed)

    def transpose(shape: tuple[int, ...], options: AnyOptions) -> AnyOptions:
        return options._replace(original=shape if options.original is None else None)

    return Operator(name, ("x",), options, forward, region, transpose=transpose)


def _tile(images: Sequence[Spec], options: Options, part: Region) -> tuple[Describe, TileOptions]:
    assert RESIZE.region
    region = RESIZE.region(images, options, part)
    ends = [
        tuple((int(each.start), int(each.stop)) for each in ranges) for ranges in (part, region)
    ]
    return _TILE.forward, TileOptions(options, images[0].shape, *ends)


_TILE = _describe("resize", TileOptions, check_tile)
RESIZE: Operator = replace(_describe("resize", Options, check), tile=_tile)
INTERPOLATE = _describe("interpolate", interpolate.Options, interpolate.check)


@implements(RESIZE)
def resize(
    x: ArrayLike,
    size: int | Sequence[int] | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "bilinear",
    antialias: bool = True,
    align_corners: bool = False,
    border: str = "drop",
    first_pass: str | None = None,
    layout: str | None = None,
) -> Array:
    """Resize signals, images or volumes. In uint8 the result is Pillow's, bit for bit.

    On each axis, with s the old length over the new, t = max(s, 1) and the filter k, output i is::

        sum_j w_j x_j / sum_j w_j,    w_j = k((j + ½ - (i + ½) s) / t)

    Parameters
    ----------
    x
        A CuPy, NumPy or DLPack array, whose channels are resized each by itself; or a PIL image,
        whose colours are weighted by its alpha.
    size
        The new lengths of the spatial axes in the layout's order, such as (H, W), or one for all.
    scale_factor
        Sets s to its inverse. Without `size`, each length becomes ``floor(length * scale_factor)``.
    mode
        "box", "bilinear", "hamming", "bicubic", "lanczos" or "nearest", or one of torchvision's
        or Pillow's constants. "nearest" takes any type of up to 8 bytes, so labels stay exact.
    antialias
        With False, t is 1, which is torch's plain "bilinear" or "bicubic" interpolation.
    align_corners
        Whether the first and last samples keep their places.
    border
        Taps outside the image "drop" out, or read its "symmetric" mirror image, as MATLAB's do.
    first_pass
        "horizontal" or "vertical": the order of the passes in uint8, which is rounded between them.
        The default is Pillow 13's choice. Earlier Pillows go "horizontal", but 12.2 and 12.3 not
        on an image that gets shorter and is over 100 times as tall as wide.
    layout
        The axes' names, such as "HWC" or "DHW". By default W, HW, CHW, NCHW or NCDHW.

    Returns
    -------
    array
        Of `x`'s type: a CuPy array for an image on a GPU, and otherwise a NumPy array.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> co.resize(np.arange(8.0).reshape(4, 2), (2, 1)).round(2)
    array([[1.93],
           [5.07]])
    >>> co.resize(np.zeros((480, 640, 3), np.uint8), (224, 224), mode="lanczos", layout="HWC").shape
    (224, 224, 3)
    """
    sizes = frozen(size), frozen(scale_factor)
    options = Options(*sizes, mode, antialias, align_corners, first_pass, layout, None, border)
    if is_picture(x):
        return pictures.resized(x, options, lambda image, how: call(RESIZE, (image,), how))
    return call(RESIZE, (x,), options)
