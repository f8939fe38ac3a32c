"""SSIM and its loss with an L1 term: their descriptions, and their functions in the array API."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cupyops.ops.ssim import cpu, cuda, doubts
from cupyops.ops.ssim.call import check
from cupyops.ops.ssim.numbers import with_numbers
from cupyops.ops.ssim.options import LossOptions, Options, tidied
from cupyops.ops.ssim.pair import mask_shape
from cupyops.runtime.dispatch import call
from cupyops.runtime.functions import implements
from cupyops.runtime.operator import Mean, Operator, Pass, Region, WithOptional, Wrt
from cupyops.runtime.spec import Spec


def _forward(inputs: Sequence[Spec], options: Any, wrt: Wrt, numbers: Spec | None = None) -> Pass:
    checked = check(inputs, options, numbers)
    # The gradient of a mean is known but for one factor, so the forward pass computes it while the
    # moments are on the chip. That of a map depends on the upstream gradient, and has to wait.
    saved = [checked.layout.like(inputs[i]) for i in wrt]
    if checked.has_norms:
        saved.append(checked.norms)
    results = (checked.result,) * checked.results
    outputs = results if checked.reduction == "none" else (*results, *saved)
    return Pass(
        outputs,
        lambda: tuple(cuda.forward_scratch(checked, wrt).values()),
        doubts.watching_range(options, partial(cpu.forward, checked, wrt)),
        partial(cuda.forward, checked, wrt, outputs),
        saves_gradients=bool(wrt) and checked.reduction != "none",
        doubts=doubts.of_arguments(inputs, options),
        batches=checked.batches(),
    )


def _backward(
    count: int, arrays: Sequence[Spec], options: Any, wrt: Wrt, numbers: Spec | None = None
) -> Pass:
    checked, saved = check(arrays[:count], options, numbers), arrays[count + 1 :][: len(wrt)]
    outputs = tuple(checked.layout.like(spec) for spec in saved or (arrays[i] for i in wrt))
    return Pass(
        outputs,
        lambda: tuple(cuda.backward_scratch(checked, wrt).values()),
        partial(cpu.backward, checked, wrt),
        partial(cuda.backward, checked, wrt, (*arrays[count:], *outputs)),
        batches=checked.batches(arrays[count]),
    )


def _region(inputs: Sequence[Spec], options: Any, part: Region) -> Region:
    """The pixels under the windows of a part of the map."""
    checked = check(inputs, options)
    needed = list(checked.channels_for(part))
    radii, margins = checked.on_axes(checked.radii), checked.on_axes(checked.margins)
    for axis in checked.layout.spatial:
        first = part[axis].start + margins[axis] - radii[axis]
        end = part[axis].stop + margins[axis] + radii[axis]
        needed[axis] = range(max(first, 0), min(end, inputs[0].shape[axis]))
    return tuple(needed)


def _score_means(options: Options) -> list[list[Mean]]:
    if options.reduction == "none":
        return []
    return [[Mean(ssim, options._replace(reduction="none"), weighted=options.masking == "weight")]]


def _loss_means(options: LossOptions) -> list[list[Mean]]:
    if options.reduction == "none":
        return []
    maps = options._replace(reduction="none", terms=False)
    if options.masking == "weight" and options.padding != "valid" and not options.terms:
        return [[Mean(l1_ssim_loss, maps)]]  # in which both terms have the same weights
    [[scores]] = _score_means(Options(*[getattr(options, name) for name in Options._fields]))
    distances = Mean(l1_ssim_loss, maps._replace(ssim_weight=0, padding="same"))
    weight = options.ssim_weight
    loss = [scores._replace(factor=-weight, offset=weight), distances._replace(factor=1 - weight)]
    return [loss, [distances], [scores]] if options.terms else [loss]


def _terms(options: LossOptions) -> int:
    return 2 if options.terms else 0


def _describe(name: str, options: type, **shared: Any) -> Operator:
    def on(*inputs: str, **more: Any) -> Operator:
        backward = partial(_backward, len(inputs))
        return with_numbers(
            Operator(
                name, inputs, options, _forward, _region, backward, tidy=tidied, **shared, **more
            )
        )

    return on("x", "y", optional=WithOptional(on("x", "y", "mask"), mask_shape))


SSIM = _describe("ssim", Options, means=_score_means)
L1_SSIM_LOSS = _describe("l1_ssim_loss", LossOptions, means=_loss_means, extras=_terms)


@implements(SSIM)
def ssim(
    x: Any,
    y: Any,
    *,
    data_range: float | Sequence[float] | None = None,
    window: int | Sequence[int] = 11,
    sigma: float | Sequence[float | None] | None = 1.5,
    padding: str = "same",
    k1: float = 0.01,
    k2: float = 0.03,
    sample_covariance: bool = False,
    mask: Any = None,
    masking: str = "weight",
    luma: bool = False,
    reduction: str = "mean",
    layout: str | None = None,
) -> Any:
    """The structural similarity of two signals, images or volumes, or of two batches of them.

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
        With a number, or a pair (low, high) for L = high - low, both images are taken as they are.
        int16 needs one of those.
    window
        The window's width: odd, from 3 to 63. With one for each spatial axis, 1 leaves an axis out.
    sigma
        The Gaussian window's standard deviation in pixels, or None for a box; or one for each axis.
    padding
        "same" pads with zeros, "reflect" mirrors without repeating the edge, and "valid" scores
        whole windows only.
    k1, k2
        The positive constants that keep the fractions stable.
    sample_covariance
        Whether to scale vx, vy and c by n / (n - 1), for a window of n pixels.
    mask
        Booleans or weights that broadcast. It has all the images' axes, all but C, or only the
        spatial ones. It has no gradient.
    masking
        With "weight", a mean is ``sum(mask * S) / sum(mask)``, or 0 if the mask is empty, and the
        map is multiplied by the mask. With "zero", both images are multiplied by it instead.
    luma
        Whether to score ``(65.481 R + 128.553 G + 24.966 B + 16) / 255`` of the images scaled to a
        range of 1, in place of their three channels.
    reduction
        "mean" gives one number, "image" one for each index of N (and T), and "none" the map of S.
    layout
        The axes' names, such as "HWC" or "DHW". By default W, HW, CHW, NCHW or NCDHW.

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
    constants = window, sigma, padding, k1, k2, sample_covariance
    options: Any = data_range, *constants, reduction, layout, masking, luma
    return call(*SSIM.on((x, y), mask), tidied(Options(*options)))


@implements(L1_SSIM_LOSS)
def l1_ssim_loss(
    x: Any,
    y: Any,
    *,
    ssim_weight: float = 0.2,
    data_range: float | Sequence[float] | None = None,
    window: int | Sequence[int] = 11,
    sigma: float | Sequence[float | None] | None = 1.5,
    padding: str = "same",
    k1: float = 0.01,
    k2: float = 0.03,
    sample_covariance: bool = False,
    mask: Any = None,
    masking: str = "weight",
    luma: bool = False,
    terms: bool = False,
    reduction: str = "mean",
    layout: str | None = None,
) -> Any:
    """The loss of Gaussian splatting. With w the `ssim_weight` and L the data range, it is::

        (1 - w) mean(|x - y|) / L + w mean(1 - S)

    Parameters
    ----------
    ssim_weight
        From 0 to 1.
    terms
        Whether to give the two means as well, which have no gradient.
    x, y, data_range, window, sigma, padding, k1, k2, sample_covariance, luma, reduction, layout
        As for `ssim`. The L1 term covers the whole image under any padding, so "valid" has no map.
    mask, masking
        As for `ssim`, but the L1 term is always the mean that the mask weights.

    Returns
    -------
    array
        A CuPy array for images on a GPU, and otherwise a NumPy array. With `terms`, a tuple of the
        loss, ``mean(|x - y|) / L`` and ``mean(S)``.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> render, photo = np.full((32, 32, 3), 0.5, np.float32), np.zeros((32, 32, 3), np.uint8)
    >>> float(co.l1_ssim_loss(render, photo, ssim_weight=0, layout="HWC"))
    0.5
    >>> loss, l1, score = co.l1_ssim_loss(render, render, terms=True, layout="HWC")
    >>> float(loss), float(l1), float(score)
    (0.0, 0.0, 1.0)
    """
    constants = window, sigma, padding, k1, k2, sample_covariance
    options: Any = ssim_weight, data_range, *constants, reduction, layout, masking, luma, terms
    return call(*L1_SSIM_LOSS.on((x, y), mask), tidied(LossOptions(*options)))
