"""The operators and solvers that can run in chunks, on Dask arrays of NumPy or CuPy chunks."""

try:
    import dask.array  # noqa: F401
except ImportError as error:
    raise ModuleNotFoundError(
        "cupyops.dask needs dask.array. Install cupyops with its extra dask."
    ) from error

from collections.abc import Callable
from functools import partial
from typing import Any

import cupyops
from cupyops.dask import _blocks, _tiles
from cupyops.dask._solver.problem import solve
from cupyops.runtime.aliases import PublicFunction
from cupyops.runtime.functions import OPERATORS, adapted

__all__ = [
    "backproject",
    "bilateral",
    "bilateral_grid",
    "fbp",
    "joint_bilateral",
    "l1_ssim_loss",
    "project",
    "psnr",
    "resize",
    "solve",
    "ssim",
]


def _adapt(function: PublicFunction) -> Callable[..., Any]:
    call = _blocks.call if OPERATORS[function].block else _tiles.call
    return adapted(function, partial(call, function), __name__, "on Dask arrays, lazily")


backproject = _adapt(cupyops.backproject)
bilateral = _adapt(cupyops.bilateral)
bilateral_grid = _adapt(cupyops.bilateral_grid)
fbp = _adapt(cupyops.fbp)
joint_bilateral = _adapt(cupyops.joint_bilateral)
l1_ssim_loss = _adapt(cupyops.l1_ssim_loss)
project = _adapt(cupyops.project)
psnr = _adapt(cupyops.psnr)
resize = _adapt(cupyops.resize)
ssim = _adapt(cupyops.ssim)
