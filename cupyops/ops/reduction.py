"""What reductions share: the launch that finishes a sum, and the check of a saved gradient."""

from cupyops.runtime.kernel import WARP, Kernel, Launch, ceil_div
from cupyops.runtime.spec import Spec
from cupyops.runtime.structs import of_type, struct
from cupyops.runtime.symbols import least, most


def finish_sum(
    result: Spec, count: int, factor: float, partials: int, *outs: int, inverts: bool = False
) -> Launch:
    """Plan `out[g] = factor * sum(partials[g])`, for `count` partial sums a group.

    There may be up to three `outs` like `result`, whose groups follow each other. If it `inverts`,
    the result is 1 over the sum, or 0 where that is 0.
    """
    parameters = struct(
        **of_type("int64", count=count),
        **of_type("float64", factor=factor),
        **of_type("uint32", groups=result.size),
    )
    threads = threads_to_sum(count)
    kernel = Kernel.of("finish_sum", Out=result.dtype, INVERTS=inverts)
    arrays = (partials, *outs, None, None)[:4]
    return Launch(kernel, len(outs) * result.size, threads, WARP * 8, parameters, arrays)


def threads_to_sum(count: int) -> int:
    """Return the size of a block that adds up so many partial sums."""
    return least(ceil_div(most(count, 1), WARP) * WARP, 1024)


def team_size(at_least: int, at_most: int) -> int:
    """Return the threads that share a sum: the next power of two, up to `at_most`."""
    return least(1 << most(at_least - 1, 0).bit_length(), at_most)


def check_saved(saved: Spec, expected: Spec) -> None:
    """Refuse a saved array that a framework's hooks have handed back in other strides."""
    if not saved.lies_as(expected):
        raise ValueError(f"A saved gradient came back with gaps, at strides {saved.strides}.")
