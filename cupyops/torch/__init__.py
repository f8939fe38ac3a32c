"""The operators on PyTorch tensors, with gradients."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "cupyops.torch needs PyTorch. Install cupyops with its extra torch."
    ) from error

from cupyops.torch._bilateral import (
    BilateralFilter2d,
    BilateralFilter3d,
    JointBilateralFilter2d,
    JointBilateralFilter3d,
    JointBilateralFilterFunction3dCPU,
    JointBilateralFilterFunction3dGPU,
    bilateral,
    joint_bilateral,
)
from cupyops.torch._bilateral_grid import bilateral_grid
from cupyops.torch._crop_resize import CropResize, crop_resize
from cupyops.torch._graphs import linear_operator
from cupyops.torch._mode_seeking import ModeSeekingLoss, mode_seeking_loss
from cupyops.torch._projection import backproject, fbp, project
from cupyops.torch._psnr import psnr
from cupyops.torch._resize import Resize, interpolate, resize
from cupyops.torch._solver import solver_layer
from cupyops.torch._ssim import (
    MSSSIM,
    SSIM,
    L1SSIMLoss,
    fused_ssim,
    fused_ssim3d,
    l1_ssim_loss,
    ms_ssim,
    ssim,
)

__all__ = [
    "MSSSIM",
    "SSIM",
    "BilateralFilter2d",
    "BilateralFilter3d",
    "CropResize",
    "JointBilateralFilter2d",
    "JointBilateralFilter3d",
    "JointBilateralFilterFunction3dCPU",
    "JointBilateralFilterFunction3dGPU",
    "L1SSIMLoss",
    "ModeSeekingLoss",
    "Resize",
    "backproject",
    "bilateral",
    "bilateral_grid",
    "crop_resize",
    "fbp",
    "fused_ssim",
    "fused_ssim3d",
    "interpolate",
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
