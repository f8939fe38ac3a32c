"""SSIM in torch."""

from typing import Any

import torch
from torch import Tensor

from cupyops.ops import ssim as description
from cupyops.ops.ssim.problem import Options
from cupyops.torch._autograd import Binding
from cupyops.torch._module import OptionsModule

_ssim = Binding(description.SSIM)


def ssim(
    x: Tensor,
    y: Tensor,
    *,
    data_range: float | None = None,
    window: int = 11,
    sigma: float | None = 1.5,
    padding: str = "same",
    k1: float = 0.01,
    k2: float = 0.03,
    sample_covariance: bool = False,
    reduction: str = "mean",
    layout: str | None = None,
) -> Tensor:
    """`cupyops.ssim` on tensors, with first derivatives for both.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> x = torch.rand(2, 3, 32, 32, requires_grad=True)
    >>> (1 - cupyops.torch.ssim(x, torch.rand(2, 3, 32, 32))).backward()
    >>> x.grad.shape
    torch.Size([2, 3, 32, 32])
    """
    options = Options(
        data_range, window, sigma, padding, k1, k2, sample_covariance, reduction, layout
    )
    return _ssim((x, y), options)


class SSIM(OptionsModule):
    """`ssim` as a module, called as ``module(x, y)``. It takes that function's options.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> x = torch.rand(2, 3, 32, 32)
    >>> cupyops.torch.SSIM(padding="valid", reduction="image")(x, x)
    tensor([1., 1.])
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(ssim, options)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return ssim(x, y, **self._options)


def fused_ssim(img1: Tensor, img2: Tensor, padding: str = "same", train: bool = True) -> Tensor:
    """The function of the fused-ssim package: the mean SSIM of channels-first images of range 1.

    Parameters
    ----------
    img1, img2
        NCHW or CHW images. Unlike in fused-ssim, `img2` gets a gradient too if it requires one.
    padding
        As for `ssim`.
    train
        With False, no gradient is computed and the result does not require one.

    Examples
    --------
    >>> import torch
    >>> from cupyops.torch import fused_ssim
    >>> x = torch.rand(1, 3, 32, 32)
    >>> fused_ssim(x, x, train=False)
    tensor(1.)
    """
    layout = {3: "CHW", 4: "NCHW"}.get(getattr(img1, "ndim", 0))
    options = Options(padding=padding, layout=layout)
    with torch.set_grad_enabled(train and torch.is_grad_enabled()):
        return _ssim((img1, img2), options)
