"""The launches that losses share: finishing a sum, and scaling a saved gradient."""

import numpy as np

from cupyops.runtime.kernel import WARP, Kernel, Launch, ceil_div, struct
from cupyops.runtime.spec import Spec, item_size

_THREADS = 256
_PACKET_BYTES = 16


def finish_sum(
    result: Spec, count: int, factor: float, offset: float, *, partials: int, out: int
) -> Launch:
    """`out[g] = offset + factor * sum(partials[g])`, for `count` float64 partial sums a group."""
    parameters = struct(count=np.int64(count), factor=np.float64(factor), offset=np.float64(offset))
    threads = min(ceil_div(max(count, 1), WARP) * WARP, 1024)
    kernel = Kernel.of("finish_sum", Out=result.dtype)
    return Launch(kernel, result.size, threads, WARP * 8, parameters, (partials, out))


def scale(saved: Spec, upstream: Spec, factor: float, arrays: tuple[int, int, int]) -> Launch:
    """`out = saved * factor * upstream`, with `arrays` the indices of upstream, saved and out.

    `upstream` is one number, or one for each index of the first axis.
    """
    if any(n > 1 and a != b for n, a, b in zip(*saved[:2], saved.like().strides, strict=True)):
        raise ValueError(f"A saved gradient came back with gaps, at strides {saved.strides}.")
    per_image = upstream.size > 1 and upstream.strides[0] != 0
    parameters = struct(
        size=np.int64(saved.size),
        images=np.int64(upstream.size),
        image_stride=np.int64(saved.strides[0]),
        upstream_stride=np.int64(upstream.strides[0] if per_image else 0),
        factor=np.array(factor, upstream.dtype),
    )
    blocks = ceil_div(saved.size * item_size(saved.dtype), _THREADS * _PACKET_BYTES)
    kernel = Kernel.of("scale", Pixel=saved.dtype, Real=upstream.dtype, PER_IMAGE=per_image)
    return Launch(kernel, blocks, _THREADS, 0, parameters, arrays)
