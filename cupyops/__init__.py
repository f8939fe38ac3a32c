"""Fused, differentiable image operators for NVIDIA GPUs, on CuPy, NumPy and DLPack arrays."""

from cupyops.ops.bilateral import bilateral, joint_bilateral
from cupyops.ops.bilateral_grid import bilateral_grid
from cupyops.ops.crop_resize import crop_resize
from cupyops.ops.mode_seeking import mode_seeking_loss
from cupyops.ops.ms_ssim import ms_ssim
from cupyops.ops.projection import backproject, fbp, project
from cupyops.ops.projection.scan import Scan
from cupyops.ops.psnr import psnr
from cupyops.ops.resize import resize
from cupyops.ops.ssim import l1_ssim_loss, ssim
from cupyops.runtime.config import show_config
from cupyops.runtime.gradients import value_and_grad, vjp

__version__ = "0.1.0"

__all__ = [
    "Scan",
    "backproject",
    "bilateral",
    "bilateral_grid",
    "crop_resize",
    "fbp",
    "joint_bilateral",
    "l1_ssim_loss",
    "mode_seeking_loss",
    "ms_ssim",
    "project",
    "psnr",
    "resize",
    "show_config",
    "ssim",
    "value_and_grad",
    "vjp",
]
