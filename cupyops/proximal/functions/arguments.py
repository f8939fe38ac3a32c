"""The checks of what a proximal function's `prox` and `eval` are given."""

from collections.abc import Collection
from math import isfinite

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.known import check_reaches
from cupyops.proximal.arrays import number_array, real_array
from cupyops.proximal.expression import LinOp, holds_complex
from cupyops.proximal.shapes import check_broadcasts
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.gpu import Gpu, working_on


def checked_point(v: ArrayLike, x: LinOp) -> Array:
    """Return the array `v`, which stands for the whole expression x."""
    array = number_array("v", v, holds_complex(x))
    if array.shape != x.shape and (array.ndim > 1 or array.size != x.size):
        raise ValueError(
            f"v has shape {array.shape}, but it must have the expression's shape {x.shape}, or "
            f"be flat with {x.size} elements."
        )
    return array


def checked_rho(rho: ArrayLike, v: Array, device: Gpu | None, x: LinOp, groups: Shape) -> Array:
    """Return `rho` as a float, or as an array that broadcasts to the expression x."""
    if type(rho) is float:
        return _positive(rho)
    array = real_array("rho", rho)
    place = interchange.device_of(array)
    check_reaches("rho", place, device)
    if array.size == 1 and not place:
        return _positive(float(array.item()))
    if array.size == 1 or array.shape == v.shape:
        array = array.reshape(x.shape if array.size > 1 else ())
    check_broadcasts("rho", array.shape, x.shape)
    if not (place and place.capturing()):
        with working_on(place):
            for extreme in (array.min(), array.max()):
                _positive(float(extreme))
            check_constant_in_groups("rho", array, x, groups)
    return array


def check_constant_in_groups(name: str, array: Array, x: LinOp, groups: Shape) -> None:
    """Refuse an array that broadcasts to the expression x, and varies along the axes `groups`."""
    axes = [axis + array.ndim - len(x.shape) for axis in groups]
    axes = [axis for axis in axes if axis >= 0 and array.shape[axis] > 1]
    if axes and (array.min(tuple(axes)) != array.max(tuple(axes))).any():
        raise ValueError(f"{name} varies inside a group, along the axes {groups}.")


def warn_of_ignored(keywords: Collection[str]) -> None:
    """Warn of the keywords that ProxImaL's `prox` takes, and refuse any other."""
    if unknown := set(keywords) - {"alpha", "beta", "gamma", "b", "c"}:
        raise TypeError(f"prox got unexpected keyword arguments: {', '.join(sorted(unknown))}.")
    checks.warn(f"prox ignores {', '.join(keywords)}: they belong in the function's constructor.")


def _positive(rho: float) -> float:
    if not (rho > 0 and isfinite(rho)):
        raise ValueError(f"rho must be positive and finite, but it holds {rho:g}.")
    return rho
