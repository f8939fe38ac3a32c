"""The operators on PyTorch tensors, with gradients."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "cupyops.torch needs PyTorch. Install cupyops with its extra torch."
    ) from error

from cupyops.torch._resize import Resize, interpolate, resize
from cupyops.torch._ssim import SSIM, fused_ssim, ssim

__all__ = ["SSIM", "Resize", "fused_ssim", "interpolate", "resize", "ssim"]
