"""A bound on the norm of a scan's projection, for the solvers."""

from functools import lru_cache

from cupyops.ops.projection import BACKPROJECT, PROJECT
from cupyops.ops.projection.call import Options
from cupyops.ops.projection.geometry import geometry_of
from cupyops.runtime.dispatch import call
from cupyops.runtime.gpu import Gpu, namespace, working_on

_MOST_ROUNDS = 30
_TIGHT = 1.02  # the bound's square over that of a lower one
_ROUNDING = 1 + 1e-3  # which covers that of float32
_LEAST = 1e-12  # of the largest, so that no voxel's value underflows


@lru_cache(maxsize=64)
def norm_bound(options: Options, device: Gpu | None) -> float:
    """Return Collatz and Wielandt's bound, which power iteration brings down to the norm.

    No entry of AᵀA is negative. So for any positive v, no eigenvalue exceeds the largest ratio of
    AᵀA v to v.
    """
    xp, geometry = namespace(device), geometry_of(options.scan)
    unit = max(geometry.voxel)  # Dividing by it keeps the numbers within float32.
    with working_on(device):
        v = xp.ones(geometry.shape, "float32")
        for _ in range(_MOST_ROUNDS):
            image = call(BACKPROJECT, [call(PROJECT, [v], options) / unit], options) / unit
            upper = float((image / v).max())
            lower = float((image * v).sum(dtype="float64") / (v * v).sum(dtype="float64"))
            if upper <= _TIGHT * lower:
                break
            v = xp.maximum(image / image.max(), _LEAST)
    return float(unit * (upper * _ROUNDING) ** 0.5)
