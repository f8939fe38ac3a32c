"""The bilateral filters: their descriptions and their functions in the array API."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cupyops.ops.bilateral import cpu, cuda
from cupyops.ops.bilateral.call import Options, check, settle
from cupyops.runtime.dispatch import call
from cupyops.runtime.functions import frozen, implements
from cupyops.runtime.layout import layout_doubts
from cupyops.runtime.operator import Operator, Pass, Region, WithOptional, Wrt
from cupyops.runtime.spec import FLOAT_TYPES, Spec, dense


def _forward(masked: bool, inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    checked = check(inputs, options, masked)
    saving = bool(wrt) and checked.x.dtype in FLOAT_TYPES
    outputs = (checked.layout.like(checked.x), *(checked.saved if saving else ()))
    launches = partial(cuda.forward, checked, (*inputs, *outputs))
    doubts = layout_doubts(options.layout, checked.x.shape)
    definition = partial(cpu.forward, checked, saving)
    return Pass(
        outputs, tuple, definition, launches, doubts=doubts, batches=checked.batches(inputs)
    )


def _backward(masked: bool, count: int, arrays: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    checked = check(arrays[:count], options, masked)
    outputs = tuple(
        checked.layout.like(arrays[i])
        if i < count - 2
        else dense(arrays[i].shape, arrays[i].dtype)._replace(host=arrays[i].host)
        for i in wrt
    )
    return Pass(
        outputs,
        partial(cuda.scratch, checked, wrt),
        partial(cpu.backward, checked, wrt),
        partial(cuda.backward, checked, wrt, (*arrays, *outputs)),
        batches=checked.batches(arrays),
    )


def _region(masked: bool, inputs: Sequence[Spec], options: Options, part: Region) -> Region:
    """Return the pixels under the windows of a part of the result, in all the guide's channels."""
    checked = check(inputs, options, masked)
    needed = list(part)
    for axis, radius in zip(checked.layout.spatial, checked.radii, strict=True):
        end = min(part[axis].stop + radius, checked.x.shape[axis])
        needed[axis] = range(max(part[axis].start - radius, 0), end)
    if "C" in checked.layout.letters:
        channels = max(checked.channels, checked.guide_channels)
        needed[checked.layout.letters.index("C")] = range(channels)
    return tuple(needed)


def _mask_shape(inputs: Sequence[Spec], options: Options) -> tuple[int, ...]:
    mask = check(inputs, options, True).mask
    assert mask
    return mask.own_shape


def _describe(name: str, *images: str) -> Operator:
    inputs, masked = (*images, "sigma_spatial", "sigma_range"), "mask" in images
    return Operator(
        name,
        inputs,
        Options,
        partial(_forward, masked),
        partial(_region, masked),
        partial(_backward, masked, len(inputs)),
        keeps_result=True,
        parameters=2,
        settle=settle,
        optional=None if masked else WithOptional(_describe(name, *images, "mask"), _mask_shape),
    )


JOINT_BILATERAL = _describe("joint_bilateral", "x", "guide")
BILATERAL = _describe("bilateral", "x")


@implements(JOINT_BILATERAL)
def joint_bilateral(
    x: Any,
    guide: Any,
    sigma_spatial: Any,
    sigma_range: Any,
    *,
    radius: int | Sequence[int] | None = None,
    mask: Any = None,
    layout: str | None = None,
) -> Any:
    """Smooth an image or a volume, but not across the edges of a guide.

    Over the pixels q of a box around p that lie in the image, with g the guide::

        y_p = sum_q w_pq x_q / sum_q w_pq
        w_pq = exp(-sum_a (p_a - q_a)² / (2 sigma_a²) - |g_p - g_q|² / (2 sigma_range²))

    Parameters
    ----------
    x
        A CuPy, NumPy or DLPack array, or a PIL image. All its channels share the weights.
    guide
        On `x`'s device and of its shape, except that it may have another number of channels, up to
        32. Its type may differ.
    sigma_spatial
        In pixels: one value, or one for each spatial axis in the layout's order.
    sigma_range
        In the guide's own units. Sigmas are numbers, or arrays on the host or on `x`'s device.
        Their signs do not matter.
    radius
        The box's half-width: one value, or one for each spatial axis. It is at most 64, or 32 in
        3D. By default the width is ``max(ceil(5 |sigma|) | 1, 5)``, for which the call waits for
        the GPU if `sigma_spatial` is there.
    mask
        Booleans with x's axes but for C, or only the spatial ones. Pixels where it is false, such
        as a depth map's holes, add to no other pixel and keep their value.
    layout
        The axes' names, such as "HWC" or "DHW". By default W, HW, CHW, NCHW or NCDHW.

    Returns
    -------
    array
        Of `x`'s shape and type: a CuPy array for images on a GPU, and otherwise a NumPy array.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> step = np.array([0.0, 0, 0, 1, 1, 1])
    >>> co.joint_bilateral(np.array([1.0, 2, 3, 7, 8, 9]), step, 100, 0.1, radius=2).round(2)
    array([2., 2., 2., 8., 8., 8.])
    """
    inputs = (x, guide, sigma_spatial, sigma_range)
    return call(*JOINT_BILATERAL.on(inputs, mask), Options(frozen(radius), layout))


@implements(BILATERAL)
def bilateral(
    x: Any,
    sigma_spatial: Any,
    sigma_range: Any,
    *,
    radius: int | Sequence[int] | None = None,
    mask: Any = None,
    layout: str | None = None,
) -> Any:
    """Smooth an image or a volume, but not across its edges: `joint_bilateral` with x as the guide.

    The gradient for `x` is the total one, through the weights too.

    Parameters
    ----------
    x, sigma_spatial, sigma_range, radius, mask, layout
        As for `joint_bilateral`. `x` has at most 32 channels.

    Returns
    -------
    array
        Of `x`'s shape and type.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> co.bilateral(np.array([10, 12, 11, 200, 204, 202], np.uint8), 2, 20)
    array([ 11,  11,  11, 202, 202, 202], dtype=uint8)
    """
    return call(
        *BILATERAL.on((x, sigma_spatial, sigma_range), mask), Options(frozen(radius), layout)
    )
