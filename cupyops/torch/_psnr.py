"""PSNR in torch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cupyops.ops.psnr import PSNR
from cupyops.ops.psnr.call import Options, tidied
from cupyops.torch._autograd import Binding

_psnr = Binding[Tensor](PSNR)


def psnr(
    x: Tensor,
    y: Tensor,
    *,
    data_range: float | Sequence[float] | None = None,
    mask: Tensor | None = None,
    luma: bool = False,
    reduction: str = "mean",
    layout: str | None = None,
) -> Tensor:
    """`cupyops.psnr` on tensors, with first derivatives for both.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> x = torch.zeros(2, 3, 8, 8)
    >>> cupyops.torch.psnr(x, x + 0.1)
    tensor(20.)
    """
    options: Any = data_range, luma, reduction, layout
    return _psnr((x, y), tidied(Options(*options)), mask)
