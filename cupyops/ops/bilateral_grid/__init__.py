"""The bilateral grid: its description, and its function in the array API."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cupyops.ops.bilateral_grid import cpu, cuda
from cupyops.ops.bilateral_grid.call import Options, check
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.dispatch import call
from cupyops.runtime.functions import implements
from cupyops.runtime.operator import Describe, Operator, Pass, Region, WithOptional, Wrt
from cupyops.runtime.spec import Spec


def _forward(inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    checked = check(inputs, options)
    definition, launches = partial(cpu.forward, checked), partial(cuda.forward, checked)
    return Pass((checked.result,), tuple, definition, launches, batches=checked.batches())


def _backward(arrays: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    *inputs, upstream = arrays
    checked = check(inputs, options)
    layout = checked.layout
    outputs = tuple(
        inputs[i].like(outermost=layout.batch_axes) if i else layout.like(inputs[0]) for i in wrt
    )
    return Pass(
        outputs,
        partial(cuda.scratch, checked, wrt),
        partial(cpu.backward, checked, wrt),
        partial(cuda.backward, checked, wrt, upstream, outputs),
        batches=checked.batches(upstream),
    )


def _region(inputs: Sequence[Spec], options: Options, part: Region) -> Region:
    """Return the same pixels as the part's, with every channel."""
    checked = check(inputs, options)
    pairs = zip(checked.layout.letters, part, strict=True)
    return tuple(range(checked.inputs) if letter == "C" else each for letter, each in pairs)


def _tile(inputs: Sequence[Spec], options: Options, part: Region) -> tuple[Describe, Options]:
    checked = check(inputs, options)
    corner = [part[axis].start for axis in checked.layout.spatial]
    return _forward, options._replace(tile=(*corner, *checked.whole))


def _guide_shape(inputs: Sequence[Spec], options: Options) -> tuple[int, ...]:
    return check(inputs, options).layout.with_channels(inputs[0].shape, 1)


def _describe(*inputs: str, **more: Any) -> Operator:
    passes = _forward, _region, _backward
    return Operator("bilateral_grid", inputs, Options, *passes, tile=_tile, untiled=(1,), **more)


BILATERAL_GRID = _describe(
    "x", "grid", optional=WithOptional(_describe("x", "grid", "guide"), _guide_shape)
)


@implements(BILATERAL_GRID)
def bilateral_grid(
    x: ArrayLike, grid: ArrayLike, *, guide: ArrayLike = None, layout: str | None = None
) -> Array:
    """Give each pixel an affine map of its colours, which it reads from a coarse grid by its place
    and its brightness. That absorbs changes of exposure, white balance and vignetting.

    Pixel (i, j) of an H by W image with the guide g reads a grid of L by h by w trilinearly at::

        (clamp(g, 0, 1) (L - 1),  (i + ½) / H (h - 1),  (j + ½) / W (w - 1))

    Parameters
    ----------
    x
        Images with the axes H and W, and C from 1 to 4. uint8 and uint16 are scaled to run from 0
        to 1.
    grid
        Floats of shape (N, K (C + 1), L, h, w), where L is at most 64. A node holds a map from C
        channels to K, row by row with the offset last, and K is at most 4. N may be 1 for any
        batch, and is absent if x has none.
    guide
        x's shape without C. By default it is ``0.299 R + 0.587 G + 0.114 B``.
    layout
        The axes' names, such as "HWC" or "NHWC". By default HW, CHW or NCHW.

    Returns
    -------
    array
        x's shape with K channels, in x's type if that is a float and otherwise in float32.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> image = np.full((4, 6, 3), 0.25)
    >>> grid = np.tile(2 * np.eye(3, 4).reshape(12, 1, 1, 1), (1, 8, 16, 16))  # twice as bright
    >>> co.bilateral_grid(image, grid, layout="HWC")[0, 0].round(6)
    array([0.5, 0.5, 0.5])
    """
    return call(*BILATERAL_GRID.on((x, grid), guide), Options(layout))
