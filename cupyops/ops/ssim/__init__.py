"""SSIM: its description and its function in the array API."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cupyops.ops.ssim import cpu, cuda
from cupyops.ops.ssim.problem import Options, check
from cupyops.runtime.dispatch import call
from cupyops.runtime.operator import Operator, Pass, Region, Wrt, implements
from cupyops.runtime.spec import Spec


def _forward(images: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    problem = check(images, options)
    # The gradient of a mean is known but for one factor, so the forward pass computes it while the
    # moments are on the chip. That of a map depends on the upstream gradient, and has to wait.
    saved = () if problem.reduction == "none" else tuple(images[i].like() for i in wrt)
    outputs = (problem.result, *saved)
    launches = partial(cuda.forward, problem, wrt, outputs)
    return Pass(
        outputs, partial(cuda.scratch, problem), partial(cpu.forward, problem, wrt), launches
    )


def _backward(arrays: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    x, y, _, *saved = arrays
    problem = check((x, y), options)
    outputs = tuple(spec.like() for spec in saved or (arrays[i] for i in wrt))
    launches = partial(cuda.backward, problem, wrt, (*arrays, *outputs))
    return Pass(outputs, tuple, partial(cpu.backward, problem, wrt), launches)


def _region(images: Sequence[Spec], options: Options, part: Region) -> Region:
    """The pixels under the windows of a part of the map."""
    problem = check(images, options)
    needed = list(part)
    for axis in problem.layout.spatial:
        first = part[axis].start + problem.margin - problem.radius
        end = part[axis].stop + problem.margin + problem.radius
        needed[axis] = range(max(first, 0), min(end, images[0].shape[axis]))
    return tuple(needed)


SSIM = Operator("ssim", ("x", "y"), Options, _forward, _region, backward=_backward)


@implements(SSIM)
def ssim(
    x: Any,
    y: Any,
    *,
    data_range: float | None = None,
    window: int = 11,
    sigma: float | None = 1.5,
    padding: str = "same",
    k1: float = 0.01,
    k2: float = 0.03,
    sample_covariance: bool = False,
    reduction: str = "mean",
    layout: str | None = None,
) -> Any:
    """The structural similarity of two images, or of two batches of images.

    At each pixel of each channel, with means mx and my, variances vx and vy and covariance c under
    a window, and L the data range::

        S = (2 mx my + C1) (2 c + C2) / ((mx² + my² + C1) (vx + vy + C2))
        C1 = (k1 L)²,  C2 = (k2 L)²

    Equal images give 1, and nothing gives more.

    Parameters
    ----------
    x, y
        Images of one shape, on one device: CuPy, NumPy or DLPack arrays, or PIL images. Their types
        may differ.
    data_range
        L. With None, floats have range 1, uint8 255 and uint16 65535, each image by its own type.
        With a number, both images are taken as they are. int16 needs a number.
    window
        The window's width: odd, from 3 to 63.
    sigma
        The Gaussian window's standard deviation in pixels, or None for a box.
    padding
        "same" pads with zeros, "reflect" mirrors without repeating the edge, and "valid" scores
        whole windows only.
    k1, k2
        The positive constants that keep the fractions stable.
    sample_covariance
        Whether to scale vx, vy and c by n / (n - 1), for a window of n pixels.
    reduction
        "mean" gives one number, "image" one for each index of N, and "none" the map of S.
    layout
        The axes' names, such as "HWC" or "NHW". By default HW, CHW or NCHW.

    Returns
    -------
    array
        A CuPy array for images on a GPU, and otherwise a NumPy array.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> x = np.random.default_rng(0).random((3, 64, 64), dtype=np.float32)
    >>> float(co.ssim(x, x))
    1.0
    >>> co.ssim(x, x / 2, padding="valid", reduction="none").shape
    (3, 54, 54)
    """
    options = Options(
        data_range, window, sigma, padding, k1, k2, sample_covariance, reduction, layout
    )
    return call(SSIM, (x, y), options)
