"""What losses share: the launch that finishes a sum, and the check of a saved gradient."""

from cupyops.runtime.kernel import WARP, Kernel, Launch, ceil_div
from cupyops.runtime.spec import Spec
from cupyops.runtime.structs import of_type, struct
from cupyops.runtime.symbols import least, most


def finish_sum(
    result: Spec,
    count: int,
    factor: float,
    *,
    partials: int,
    out: int,
    inverts: bool = False,
) -> Launch:
    """`out[g] = factor * sum(partials[g])`, for `count` partial sums a group.

    If it `inverts`, the result is 1 over that, or 0 where that is 0.
    """
    parameters = struct(**of_type("int64", count=count), **of_type("float64", factor=factor))
    threads = least(ceil_div(most(count, 1), WARP) * WARP, 1024)
    kernel = Kernel.of("finish_sum", Out=result.dtype, INVERTS=inverts)
    return Launch(kernel, result.size, threads, WARP * 8, parameters, (partials, out))


def check_saved(saved: Spec, expected: Spec) -> None:
    """A framework's hooks may hand a saved array back in other strides than a kernel assumes."""
    if not saved.lies_as(expected):
        raise ValueError(f"A saved gradient came back with gaps, at strides {saved.strides}.")
