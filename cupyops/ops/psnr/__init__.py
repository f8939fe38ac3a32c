"""PSNR: its description, and its function in the array API."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cupyops.ops.psnr import cpu, cuda
from cupyops.ops.psnr.call import Options, check, tidied
from cupyops.ops.ssim import doubts
from cupyops.ops.ssim.numbers import with_numbers
from cupyops.ops.ssim.pair import mask_shape
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.dispatch import call
from cupyops.runtime.functions import implements
from cupyops.runtime.operator import Mean, Operator, Pass, Region, WithOptional, Wrt
from cupyops.runtime.spec import Spec


def _forward(
    inputs: Sequence[Spec], options: Options, wrt: Wrt, numbers: Spec | None = None
) -> Pass:
    checked = check(inputs, options, numbers)
    return Pass(
        (checked.result, checked.slopes) if wrt else (checked.result,),
        partial(cuda.scratch, checked),
        doubts.watching_range(options, partial(cpu.forward, checked, wrt)),
        partial(cuda.forward, checked, wrt),
        doubts=doubts.of_arguments(inputs, options),
        batches=checked.batches(),
    )


def _backward(
    arrays: Sequence[Spec], options: Options, wrt: Wrt, numbers: Spec | None = None
) -> Pass:
    *inputs, upstream, slopes = arrays
    checked = check(inputs, options, numbers)
    outputs = tuple(checked.layout.like(inputs[i]) for i in wrt)
    launches = partial(cuda.backward, checked, wrt, (upstream, slopes, *outputs))
    definition = partial(cpu.backward, checked, wrt)
    return Pass(outputs, tuple, definition, launches, batches=checked.batches(upstream))


def _region(inputs: Sequence[Spec], options: Options, part: Region) -> Region:
    return check(inputs, options).channels_for(part)


def _means(options: Options) -> list[list[Mean]]:
    return [[Mean(psnr, options._replace(squares=True), factor=-10, logarithmic=True)]]


def _describe(*inputs: str, **more: Any) -> Operator:
    passes = _forward, _region, _backward
    return with_numbers(
        Operator("psnr", inputs, Options, *passes, means=_means, tidy=tidied, **more)
    )


PSNR = _describe("x", "y", optional=WithOptional(_describe("x", "y", "mask"), mask_shape))


@implements(PSNR)
def psnr(
    x: ArrayLike,
    y: ArrayLike,
    *,
    data_range: float | Sequence[float] | None = None,
    mask: ArrayLike = None,
    luma: bool = False,
    reduction: str = "mean",
    layout: str | None = None,
) -> Array:
    """The peak signal-to-noise ratio of two images, or of two batches of them, in decibels.

    For each image, with L the data range and a mean over all its channels::

        10 log10(L² / mean((x - y)²))

    Equal images give infinity, and a gradient of 0.

    Parameters
    ----------
    x, y, data_range, luma, layout
        As for `ssim`.
    mask
        As for `ssim`. It weights the mean, and an image whose mask is empty scores 0.
    reduction
        "image" gives a score for each index of N (and T), and "mean" the mean of those scores.

    Returns
    -------
    array
        A CuPy array for images on a GPU, and otherwise a NumPy array.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> x = np.zeros((2, 3, 8, 8))
    >>> co.psnr(x, x + np.reshape([0.1, 0.01], (2, 1, 1, 1)), reduction="image").round(6)
    array([20., 40.])
    """
    options: Any = data_range, luma, reduction, layout
    return call(*PSNR.on((x, y), mask), tidied(Options(*options)))
