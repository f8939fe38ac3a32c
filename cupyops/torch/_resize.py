"""Resize in torch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cupyops.ops import resize as description
from cupyops.ops.resize import interpolate as torch_arguments
from cupyops.ops.resize.call import Options
from cupyops.ops.resize.modes import mode_name, resize_mode
from cupyops.runtime.functions import frozen
from cupyops.runtime.layout import count_spatial
from cupyops.torch._autograd import Binding
from cupyops.torch._module import OptionsModule

_resize = Binding[Tensor](description.RESIZE)
_interpolate = Binding[Tensor](description.INTERPOLATE)


def resize(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "bilinear",
    antialias: bool = True,
    align_corners: bool = False,
    border: str = "drop",
    first_pass: str | None = None,
    layout: str | None = None,
) -> Tensor:
    """`cupyops.resize` on a tensor, with derivatives of any order.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> x = torch.rand(2, 3, 64, 48, requires_grad=True)
    >>> cupyops.torch.resize(x, (16, 12), mode="bicubic").sum().backward()
    >>> x.grad.shape
    torch.Size([2, 3, 64, 48])
    """
    lengths, factors = _each(size, x, layout), _each(scale_factor, x, layout)
    how = resize_mode(mode), antialias, align_corners, first_pass
    return _resize((x,), Options(lengths, factors, *how, layout, None, border))


class Resize(OptionsModule):
    """`resize` as a module, called as ``module(x)``. It takes that function's options.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> cupyops.torch.Resize((16, 12), mode="lanczos")(torch.rand(3, 64, 48)).shape
    torch.Size([3, 16, 12])
    """

    def __init__(self, size: int | Sequence[int] | None = None, **options: Any) -> None:
        super().__init__(resize, {"size": size, **options})

    def forward(self, x: Tensor) -> Tensor:
        return resize(x, **self._options)


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`torch.nn.functional.interpolate`, with its arguments, defaults and results.

    The input is NCW, NCHW or NCDHW. The modes are "nearest", "nearest-exact", "area", "linear",
    "bilinear", "trilinear", "bicubic" and "lanczos". Antialiased uint8 has Pillow's bytes.

    Examples
    --------
    >>> import torch
    >>> from cupyops.torch import interpolate
    >>> interpolate(torch.tensor([[[1.0, 2.0]]]), scale_factor=2, mode="linear")
    tensor([[[1.0000, 1.2500, 1.7500, 2.0000]]])
    """
    layout = "NCW" if getattr(input, "ndim", 0) == 3 else None
    sizes = _each(size, input, layout), _each(scale_factor, input, layout)
    recompute = bool(recompute_scale_factor)
    options = torch_arguments.Options(
        *sizes, mode_name(mode), align_corners, recompute, False if antialias is None else antialias
    )
    return _interpolate((input,), options)


def _each(value: Any, x: Tensor, layout: str | None) -> Any:
    """Return a tuple with a number for each spatial axis, as a registered operator needs."""
    if value is None:
        return None
    # A compiler's changing number is one of these, and has no attributes to ask for.
    if not isinstance(value, (int, float, tuple, list)):
        value = frozen(value)
    if not isinstance(value, (tuple, list)):
        return (value,) * count_spatial(layout, getattr(x, "ndim", 0))
    return tuple([n if isinstance(n, (int, float)) else frozen(n) for n in value])
