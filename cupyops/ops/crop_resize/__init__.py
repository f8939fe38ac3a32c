"""Crop, resize, flip and normalise in one pass: the description, and the array API's function."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cupyops.ops.crop_resize import arguments, cpu, cuda
from cupyops.ops.crop_resize.call import Options, check
from cupyops.ops.crop_resize.stage import stage
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.dispatch import call
from cupyops.runtime.functions import implements
from cupyops.runtime.operator import Operator, Pass, Wrt
from cupyops.runtime.spec import Spec


def _forward(inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    checked = check(inputs, options)
    return Pass(
        (checked.result,),
        partial(cuda.scratch, checked, False),
        partial(cpu.forward, checked),
        partial(cuda.launches, checked, None),
        doubts=checked.doubts,
        batches=checked.batches(),
    )


def _backward(inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    checked, upstream = check(inputs, options), inputs[-1]
    return Pass(
        (checked.gradient,),
        partial(cuda.scratch, checked, True),
        partial(cpu.backward, checked),
        partial(cuda.launches, checked, upstream),
        batches=checked.batches(upstream),
    )


CROP_RESIZE = Operator(
    "crop_resize",
    ("images",),
    Options,
    _forward,
    region=None,
    backward=_backward,
    split=arguments.crop_resize,
    stage=stage,
)


@implements(CROP_RESIZE)
def crop_resize(
    images: ArrayLike,
    size: int | Sequence[int],
    *,
    boxes: ArrayLike = None,
    resized: ArrayLike = None,
    flip: ArrayLike = None,
    mode: str = "bilinear",
    antialias: bool = True,
    first_pass: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    dtype: Any = None,
    layout: str | None = None,
    out_layout: str | None = None,
) -> Array:
    """Crop, resize, flip and normalise images of any sizes into one batch.

    Each image is cropped to its box, resized, cut or padded to `size` about its centre, flipped,
    and turned into ``(v / largest - mean) / std``. That is torchvision's chain on PIL images, and
    uint8 has Pillow's bytes until the last step.

    Parameters
    ----------
    images
        A batch, or a list of images that share a type, a device and their channels. On the host
        the list may hold PIL images.
    size
        The result's (height, width), or one number for both.
    boxes
        Integers (top, left, height, width) for each image. On the host, a box must lie within its
        image. On the GPU, it is clipped to its image and to at least one pixel.
    resized
        The size to resize each crop to, if that is not `size`: one (height, width), one for each
        image, or one number for the shorter side. Zeros fill what it lacks of `size`.
    flip
        Whether to flip left and right: for all the images, or for each.
    mode, antialias, first_pass
        As for `resize`.
    mean, std
        One number, or one for each channel. Either makes integer images float32 by default.
    dtype
        A float type for the result. Integers are then divided by their type's largest value.
    layout
        The axes of the batch, or of one image in a list, such as "HWC". By default NCHW or CHW.
    out_layout
        The axes of the result, such as "NCHW". By default those of the input, with N.

    Returns
    -------
    array
        One batch: a CuPy array for images on a GPU, and otherwise a NumPy array.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> photos = [np.zeros((480, 640, 3), np.uint8), np.zeros((333, 200, 3), np.uint8)]
    >>> boxes = [(10, 20, 300, 400), (0, 0, 150, 150)]
    >>> batch = co.crop_resize(
    ...     photos, 224, boxes=boxes, flip=[True, False], mean=0.5, std=0.5,
    ...     layout="HWC", out_layout="NCHW",
    ... )
    >>> batch.shape, batch.dtype.name
    ((2, 3, 224, 224), 'float32')
    """
    return call(CROP_RESIZE, *arguments.crop_resize(**locals()))
