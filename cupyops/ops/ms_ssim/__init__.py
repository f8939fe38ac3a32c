"""MS-SSIM: its description and its function in the array API."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cupyops.ops.ms_ssim import cpu, cuda
from cupyops.ops.ms_ssim.call import Options, check
from cupyops.ops.ssim import doubts
from cupyops.ops.ssim.numbers import with_numbers
from cupyops.ops.ssim.options import tidied
from cupyops.runtime.dispatch import call
from cupyops.runtime.functions import frozen, implements
from cupyops.runtime.operator import Operator, Pass, Wrt
from cupyops.runtime.spec import Spec


def _forward(
    images: Sequence[Spec], options: Options, wrt: Wrt, numbers: Spec | None = None
) -> Pass:
    checked = check(images, options, numbers)
    outputs = (checked.result, *checked.saved(wrt))
    return Pass(
        outputs,
        lambda: tuple(cuda.scratch(checked, wrt).values()),
        doubts.watching_range(options, partial(cpu.forward, checked, wrt)),
        partial(cuda.forward, checked, wrt, outputs),
        doubts=doubts.of_arguments(images, options),
        batches=checked.levels[0].batches(),
    )


def _backward(
    arrays: Sequence[Spec], options: Options, wrt: Wrt, numbers: Spec | None = None
) -> Pass:
    checked = check(arrays[:2], options, numbers)
    first = checked.levels[0]
    outputs = tuple(first.layout.like(arrays[i]) for i in wrt)
    launches = partial(cuda.backward, checked, wrt, (*arrays[2:], *outputs))
    definition = partial(cpu.backward, checked, wrt)
    return Pass(outputs, tuple, definition, launches, batches=first.batches(arrays[2]))


MS_SSIM = with_numbers(
    Operator("ms_ssim", ("x", "y"), Options, _forward, None, _backward, tidy=tidied)
)


@implements(MS_SSIM)
def ms_ssim(
    x: Any,
    y: Any,
    *,
    data_range: float | Sequence[float] | None = None,
    weights: Sequence[float] | None = None,
    window: int | Sequence[int] = 11,
    sigma: float | Sequence[float | None] | None = 1.5,
    k1: float = 0.01,
    k2: float = 0.03,
    luma: bool = False,
    reduction: str = "mean",
    layout: str | None = None,
) -> Any:
    """Multi-scale SSIM of signals, images or volumes, as pytorch-msssim computes it.

    Each level halves the one before by averaging, and scores whole windows only. With m the mean of
    the second fraction of `ssim`'s S, or at the last level of all of S, a channel's score is::

        the product over the levels of  max(m, 0) ** weight

    Parameters
    ----------
    x, y, data_range, window, sigma, k1, k2, luma, layout
        As for `ssim`. An axis whose window is 1 is not halved.
    weights
        One for each level. By default 0.0448, 0.2856, 0.3001, 0.2363 and 0.1333, which with the
        default window need sides of over 160.
    reduction
        "mean" over all channels and images, or "image" for a mean over each image's channels.

    Returns
    -------
    array
        A CuPy array for images on a GPU, and otherwise a NumPy array.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> x = np.random.default_rng(0).random((3, 64, 64))
    >>> float(co.ms_ssim(x, x, weights=(0.2, 0.3, 0.5)))
    1.0
    """
    options: Any = data_range, frozen(weights), window, sigma, k1, k2, reduction, layout, luma
    return call(MS_SSIM, (x, y), tidied(Options(*options)))
