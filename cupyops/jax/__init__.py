"""The operators on JAX arrays, with gradients."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "cupyops.jax needs JAX. Install cupyops with its extra jax."
    ) from error

from cupyops.jax._binding import adapt as _adapt
from cupyops.jax._graphs import linear_operator
from cupyops.jax._solver import solver_layer
from cupyops.ops import bilateral as _bilateral
from cupyops.ops import bilateral_grid as _bilateral_grid
from cupyops.ops import crop_resize as _crop_resize
from cupyops.ops import mode_seeking as _mode_seeking
from cupyops.ops import ms_ssim as _ms_ssim
from cupyops.ops import projection as _projection
from cupyops.ops import psnr as _psnr
from cupyops.ops import resize as _resize
from cupyops.ops import ssim as _ssim

backproject = _adapt(_projection.backproject)
bilateral = _adapt(_bilateral.bilateral)
bilateral_grid = _adapt(_bilateral_grid.bilateral_grid)
crop_resize = _adapt(_crop_resize.crop_resize)
fbp = _adapt(_projection.fbp)
joint_bilateral = _adapt(_bilateral.joint_bilateral)
l1_ssim_loss = _adapt(_ssim.l1_ssim_loss)
mode_seeking_loss = _adapt(_mode_seeking.mode_seeking_loss)
ms_ssim = _adapt(_ms_ssim.ms_ssim)
project = _adapt(_projection.project)
psnr = _adapt(_psnr.psnr)
resize = _adapt(_resize.resize)
ssim = _adapt(_ssim.ssim)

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
