"""Fused, differentiable image operators for NVIDIA GPUs, on CuPy, NumPy and DLPack arrays."""

from cupyops.ops.resize import resize
from cupyops.ops.ssim import ssim
from cupyops.runtime.config import show_config
from cupyops.runtime.gradients import value_and_grad, vjp

__version__ = "0.1.0"

__all__ = ["resize", "show_config", "ssim", "value_and_grad", "vjp"]
