"""The launches that losses share: finishing a sum, and scaling a saved gradient."""

import numpy as np

from cupyops.runtime.kernel import WARP, Kernel, Launch, ceil_div, struct
from cupyops.runtime.spec import Spec, item_size

_THREADS = 256
_PACKET_BYTES = 16


def finish_sum(
    result: Spec,
    count: int,
    factor: float,
    *,
    partials: int,
    out: int,
    inverts: bool = False,
    partial_type: str = "float64",
) -> Launch:
    """`out[g] = factor * sum(partials[g])`, for `count` partial sums a group.

    If it `inverts`, the result is 1 over that, or 0 where that is 0.
    """
    parameters = struct(count=np.int64(count), factor=np.float64(factor))
    threads = min(ceil_div(max(count, 1), WARP) * WARP, 1024)
    kernel = Kernel.of("finish_sum", Partial=partial_type, Out=result.dtype, INVERTS=inverts)
    return Launch(kernel, result.size, threads, WARP * 8, parameters, (partials, out))


def scale(
    saved: Spec, upstream: Spec, norms: Spec | None, factor: float, arrays: tuple[int | None, ...]
) -> Launch:
    """`out = saved * factor * upstream * norms[..., 1]`.

    `arrays` has the indices of upstream, norms, saved and out. `upstream` is one number, or one for
    each index of the first axis.
    """
    check_saved(saved, saved.like())
    per_image = upstream.size > 1 and (upstream.strides[0] != 0 or norms is not None)
    parameters = struct(
        size=np.int64(saved.size),
        images=np.int64(upstream.size),
        image_stride=np.int64(saved.strides[0]),
        upstream_stride=np.int64(upstream.strides[0] if per_image else 0),
        norms=np.array((norms.strides[0], norms.strides[-1]) if norms else (0, 0), np.int64),
        factor=np.array(factor, upstream.dtype),
    )
    blocks = ceil_div(saved.size * item_size(saved.dtype), _THREADS * _PACKET_BYTES)
    kernel = Kernel.of(
        "scale", Pixel=saved.dtype, Real=upstream.dtype, PER_IMAGE=per_image, NORMS=bool(norms)
    )
    return Launch(kernel, blocks, _THREADS, 0, parameters, arrays)


def check_saved(saved: Spec, expected: Spec) -> None:
    """A framework's hooks may hand a saved array back in other strides than a kernel assumes."""
    if any(n > 1 and a != b for n, a, b in zip(*saved[:2], expected.strides, strict=True)):
        raise ValueError(f"A saved gradient came back with gaps, at strides {saved.strides}.")
