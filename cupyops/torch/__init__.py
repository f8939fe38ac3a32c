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
from cupyops.torch._linear import linear_operator
from cupyops.torch._mode_seeking import ModeSeekingLoss, mode_seeking_loss
from cupyops.torch._resize import Resize, interpolate, resize
from cupyops.torch._ssim import SSIM, fused_ssim, ssim

__all__ = [
    "SSIM",
    "BilateralFilter2d",
    "BilateralFilter3d",
    "JointBilateralFilter2d",
    "JointBilateralFilter3d",
    "JointBilateralFilterFunction3dCPU",
    "JointBilateralFilterFunction3dGPU",
    "ModeSeekingLoss",
    "Resize",
    "bilateral",
    "fused_ssim",
    "interpolate",
    "joint_bilateral",
    "linear_operator",
    "mode_seeking_loss",
    "resize",
    "ssim",
]
