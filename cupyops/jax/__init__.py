"""The operators on JAX arrays, with gradients."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "cupyops.jax needs JAX. Install cupyops with its extra jax."
    ) from error

import cupyops
from cupyops.jax._binding import adapt as _adapt
from cupyops.jax._graphs import linear_operator
from cupyops.jax._solver import solver_layer

backproject = _adapt(cupyops.backproject)
bilateral = _adapt(cupyops.bilateral)
bilateral_grid = _adapt(cupyops.bilateral_grid)
crop_resize = _adapt(cupyops.crop_resize)
fbp = _adapt(cupyops.fbp)
joint_bilateral = _adapt(cupyops.joint_bilateral)
l1_ssim_loss = _adapt(cupyops.l1_ssim_loss)
mode_seeking_loss = _adapt(cupyops.mode_seeking_loss)
ms_ssim = _adapt(cupyops.ms_ssim)
project = _adapt(cupyops.project)
psnr = _adapt(cupyops.psnr)
resize = _adapt(cupyops.resize)
ssim = _adapt(cupyops.ssim)

__all__ = [
    "backproject",
    "bilateral",
    "bilateral_grid",
    "crop_resize",
    "fbp",
    "joint_bilateral",
    "l1_ssim_loss",
    "linear_operator",
    "mode_seeking_loss",
    "ms_ssim",
    "project",
    "psnr",
    "resize",
    "solver_layer",
    "ssim",
]
