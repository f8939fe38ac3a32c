"""SSIM and its loss with an L1 term: their descriptions, and their functions in the array API."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cupyops.ops.ssim import cpu, cuda, doubts
from cupyops.ops.ssim.numbers import with_numbers
from cupyops.ops.ssim.problem import LossOptions, Options, check, mask_shape
from cupyops.runtime.dispatch import call
from cupyops.runtime.operator import Masked, Mean, Operator, Pass, Region, Wrt, implements
from cupyops.runtime.spec import Spec


def _forward(inputs: Sequence[Spec], options: Any, wrt: Wrt, numbers: Spec | None = None) -> Pass:
    problem = check(inputs, options, numbers)
    # The gradient of a mean is known but for one factor, so the forward pass computes it while the
    # moments are on the chip. That of a map depends on the upstream gradient, and has to wait.
    saved = [problem.layout.like(inputs[i]) for i in wrt]
    if problem.mask:
        saved.append(problem.norms)
    outputs = (problem.result, *(() if problem.reduction == "none" else saved))
    return Pass(
        outputs,
        lambda: tuple(cuda.forward_scratch(problem, wrt).values()),
        doubts.watching_range(options, partial(cpu.forward, problem, wrt)),
        partial(cuda.forward, problem, wrt, outputs),
        saves_gradients=bool(wrt) and problem.reduction != "none",
        doubts=doubts.of_arguments(inputs, options),
        batches=problem.batches(),
    )


def _backward(
    count: int, arrays: Sequence[Spec], options: Any, wrt: Wrt, numbers: Spec | None = None
) -> Pass:
    problem, saved = check(arrays[:count], options, numbers), arrays[count + 1 :][: len(wrt)]
    outputs = tuple(problem.layout.like(spec) for spec in saved or (arrays[i] for i in wrt))
    return Pass(
        outputs,
        lambda: tuple(cuda.backward_scratch(problem, wrt).values()),
        partial(cpu.backward, problem, wrt),
        partial(cuda.backward, problem, wrt, (*arrays[count:], *outputs)),
        batches=problem.batches(arrays[count]),
    )


def _region(inputs: Sequence[Spec], options: Any, part: Region) -> Region:
    """The pixels under the windows of a part of the map."""
    problem = check(inputs, options)
    needed = list(part)
    for axis in problem.layout.spatial:
        first = part[axis].start + problem.margin - problem.radius
        end = part[axis].stop + problem.margin + problem.radius
        needed[axis] = range(max(first, 0), min(end, inputs[0].shape[axis]))
    return tuple(needed)


def _mask_shape(inputs: Sequence[Spec], options: Any) -> tuple[int, ...]:
    return mask_shape(inputs[2], inputs[0], check(inputs, options).layout)


def _means(options: Any) -> list[Mean]:
    if options.reduction == "none":
        return []
    function = ssim if isinstance(options, Options) else l1_ssim_loss
    if function is ssim or options.padding != "valid":
        return [Mean(function, options._replace(reduction="none"))]
    # The two terms cover different pixels.
    weight, scores = options.ssim_weight, Options(*options[1:])._replace(reduction="none")
    distances = options._replace(ssim_weight=0, padding="same", reduction="none")
    return [Mean(ssim, scores, -weight, weight), Mean(l1_ssim_loss, distances, 1 - weight)]


def _describe(name: str, options: type) -> Operator:
    def on(*inputs: str, **more: Any) -> Operator:
        backward = partial(_backward, len(inputs))
        plain = Operator(name, inputs, options, _forward, _region, backward, means=_means, **more)
        return with_numbers(plain)

    return on("x", "y", masked=Masked(on("x", "y", "mask"), _mask_shape))


SSIM = _describe("ssim", Options)
L1_SSIM_LOSS = _describe("l1_ssim_loss", LossOptions)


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
    mask: Any = None,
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
    mask
        Booleans or weights, with the images' number of axes or only their spatial axes, which
        broadcast. A mean is then ``sum(mask * S) / sum(mask)``, or 0 if the mask is empty, and the
        map is multiplied by it. It has no gradient.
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
    options = Options(
        data_range, window, sigma, padding, k1, k2, sample_covariance, reduction, layout
    )
    return call(*SSIM.on((x, y), mask), options)


@implements(L1_SSIM_LOSS)
def l1_ssim_loss(
    x: Any,
    y: Any,
    *,
    ssim_weight: float = 0.2,
    data_range: float | None = None,
    window: int = 11,
    sigma: float | None = 1.5,
    padding: str = "same",
    k1: float = 0.01,
    k2: float = 0.03,
    sample_covariance: bool = False,
    mask: Any = None,
    reduction: str = "mean",
    layout: str | None = None,
) -> Any:
    """The loss of Gaussian splatting. With w the `ssim_weight` and L the data range, it is::

        (1 - w) mean(|x - y|) / L + w mean(1 - S)

    Parameters
    ----------
    ssim_weight
        From 0 to 1.
    x, y, data_range, window, sigma, padding, k1, k2, sample_covariance, mask, reduction, layout
        As for `ssim`. A mask weights both terms. The L1 term covers the whole image under every
        padding, so "valid" has no map.

    Returns
    -------
    array
        A CuPy array for images on a GPU, and otherwise a NumPy array.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> render, photo = np.full((32, 32, 3), 0.5, np.float32), np.zeros((32, 32, 3), np.uint8)
    >>> float(co.l1_ssim_loss(render, photo, ssim_weight=0, layout="HWC"))
    0.5
    """
    options = LossOptions(
        ssim_weight,
        data_range,
        window,
        sigma,
        padding,
        k1,
        k2,
        sample_covariance,
        reduction,
        layout,
    )
    return call(*L1_SSIM_LOSS.on((x, y), mask), options)
