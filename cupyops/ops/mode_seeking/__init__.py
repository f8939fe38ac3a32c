"""The mode-seeking loss: its description and its function in the array API."""

from collections.abc import Sequence
from functools import partial

from cupyops.ops.mode_seeking import cpu, cuda
from cupyops.ops.mode_seeking.call import INPUTS, Options, check
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.dispatch import call
from cupyops.runtime.functions import implements
from cupyops.runtime.operator import Operator, Pass, Wrt
from cupyops.runtime.spec import Spec


def _forward(inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    checked = check(inputs, options)
    outputs, launches = (checked.result, *checked.saved(wrt)), partial(cuda.forward, checked, wrt)
    scratch, definition = partial(cuda.scratch, checked), partial(cpu.forward, checked, wrt)
    return Pass(outputs, scratch, definition, launches, batches=checked.batches())


def _backward(arrays: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    checked = check(arrays[: len(INPUTS)], options)
    outputs = tuple(map(checked.like, wrt))
    launches = partial(cuda.backward, checked, wrt, (*arrays, *outputs))
    batches = checked.batches(arrays[len(INPUTS)])
    return Pass(outputs, tuple, partial(cpu.backward, checked, wrt), launches, batches=batches)


MODE_SEEKING_LOSS = Operator("mode_seeking_loss", INPUTS, Options, _forward, None, _backward)


@implements(MODE_SEEKING_LOSS)
def mode_seeking_loss(
    img1: ArrayLike,
    img2: ArrayLike,
    z1: ArrayLike,
    z2: ArrayLike,
    *,
    eps: float = 1e-5,
    form: str = "sample",
) -> Array:
    """A loss that is large when a generator maps different latents to similar images.

    With dI and dz the mean absolute differences of the images and of the latents::

        form="sample":  the mean over the samples of  dz / (dI + eps)
        form="batch":   1 / (dI / dz + eps),  with dI and dz over the whole batch

    Both are 0 where dz is 0.

    Parameters
    ----------
    img1, img2
        Two batches of one shape, with the batch on the first axis: CuPy, NumPy or DLPack arrays.
    z1, z2
        Their latents: two arrays of one shape, with the same batch size, on the same device.
    eps
        Keeps the ratio finite.
    form
        "sample" or "batch".

    Returns
    -------
    array
        0-d: a CuPy array for inputs on a GPU, and otherwise a NumPy array.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> image, z = np.zeros((2, 3, 8, 8)), np.zeros((2, 16))
    >>> float(co.mode_seeking_loss(image, image + 0.25, z, z + 1, eps=0))
    4.0
    """
    return call(MODE_SEEKING_LOSS, (img1, img2, z1, z2), Options(eps, form))
