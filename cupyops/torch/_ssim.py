"""SSIM, its loss with an L1 term, and MS-SSIM in torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cupyops.ops import ms_ssim as multiscale
from cupyops.ops import ssim as description
from cupyops.ops.ms_ssim.call import Options as MultiscaleOptions
from cupyops.ops.ssim.options import LossOptions, Options, tidied
from cupyops.runtime.functions import frozen
from cupyops.torch._autograd import Binding
from cupyops.torch._module import OptionsModule

_ssim = Binding[Tensor](description.SSIM)
_l1_ssim_loss = Binding[Any](description.L1_SSIM_LOSS)
_ms_ssim = Binding[Tensor](multiscale.MS_SSIM)


def ssim(
    x: Tensor,
    y: Tensor,
    *,
    data_range: float | Sequence[float] | None = None,
    window: int | Sequence[int] = 11,
    sigma: float | Sequence[float | None] | None = 1.5,
    padding: str = "same",
    k1: float = 0.01,
    k2: float = 0.03,
    sample_covariance: bool = False,
    mask: Tensor | None = None,
    masking: str = "weight",
    luma: bool = False,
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
    constants = window, sigma, padding, k1, k2, sample_covariance
    options: Any = data_range, *constants, reduction, layout, masking, luma
    return _ssim((x, y), tidied(Options(*options)), mask)


def l1_ssim_loss(
    x: Tensor,
    y: Tensor,
    *,
    ssim_weight: float = 0.2,
    data_range: float | Sequence[float] | None = None,
    window: int | Sequence[int] = 11,
    sigma: float | Sequence[float | None] | None = 1.5,
    padding: str = "same",
    k1: float = 0.01,
    k2: float = 0.03,
    sample_covariance: bool = False,
    mask: Tensor | None = None,
    masking: str = "weight",
    luma: bool = False,
    terms: bool = False,
    reduction: str = "mean",
    layout: str | None = None,
) -> Any:
    """`cupyops.l1_ssim_loss` on tensors, with first derivatives for both. It returns a tensor, or
    with `terms` a tuple of three.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> render = torch.rand(32, 32, 3, requires_grad=True)
    >>> photo = torch.zeros(32, 32, 3, dtype=torch.uint8)
    >>> cupyops.torch.l1_ssim_loss(render, photo, layout="HWC").backward()
    """
    constants = window, sigma, padding, k1, k2, sample_covariance
    options: Any = ssim_weight, data_range, *constants, reduction, layout, masking, luma, terms
    return _l1_ssim_loss((x, y), tidied(LossOptions(*options)), mask)


def ms_ssim(
    x: Tensor,
    y: Tensor,
    *,
    data_range: float | Sequence[float] | None = None,
    weights: Sequence[float] | None = None,
    window: int | Sequence[int] = 11,
    sigma: float | Sequence[float | None] | None = 1.5,
    k1: float = 0.01,
    k2: float = 0.03,
    luma: bool = False,
    reduction: str = "mean",
    layout: str | None = None,
) -> Tensor:
    """`cupyops.ms_ssim` on tensors, with first derivatives for both.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> x = torch.rand(1, 3, 200, 200)
    >>> cupyops.torch.ms_ssim(x, x)
    tensor(1.)
    """
    options: Any = data_range, frozen(weights), window, sigma, k1, k2, reduction, layout, luma
    return _ms_ssim((x, y), tidied(MultiscaleOptions(*options)))


class SSIM(OptionsModule):
    """`ssim` as a module, called as ``module(x, y, mask=None)``. It takes that function's options.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> x = torch.rand(2, 3, 32, 32)
    >>> cupyops.torch.SSIM(padding="valid", reduction="image")(x, x)
    tensor([1., 1.])
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(ssim, options)

    def forward(self, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        return ssim(x, y, **self._with_mask(mask))


class L1SSIMLoss(OptionsModule):
    """`l1_ssim_loss` as a module, called as ``loss(x, y, mask=None)``, with its options."""

    def __init__(self, **options: Any) -> None:
        super().__init__(l1_ssim_loss, options)

    def forward(self, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Any:
        return l1_ssim_loss(x, y, **self._with_mask(mask))


class MSSSIM(OptionsModule):
    """`ms_ssim` as a module, called as ``module(x, y)``. It takes that function's options."""

    def __init__(self, **options: Any) -> None:
        super().__init__(ms_ssim, options)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return ms_ssim(x, y, **self._options)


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
    return _fused(img1, img2, padding, train, "NCHW")


def fused_ssim3d(img1: Tensor, img2: Tensor, padding: str = "same", train: bool = True) -> Tensor:
    """`fused_ssim` for NCDHW or CDHW volumes."""
    return _fused(img1, img2, padding, train, "NCDHW")


def _fused(img1: Tensor, img2: Tensor, padding: str, train: bool, axes: str) -> Tensor:
    missing = min(max(len(axes) - getattr(img1, "ndim", 0), 0), 2)  # N, and then C
    layout = axes[missing:]
    options = Options(padding=padding, layout=layout)
    with torch.set_grad_enabled(train and torch.is_grad_enabled()):
        return _ssim((img1, img2), options)
