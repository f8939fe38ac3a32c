"""The bilateral grid in torch."""

from torch import Tensor

from cupyops.ops.bilateral_grid import BILATERAL_GRID
from cupyops.ops.bilateral_grid.call import Options
from cupyops.torch._autograd import Binding

_bilateral_grid = Binding[Tensor](BILATERAL_GRID)


def bilateral_grid(
    x: Tensor, grid: Tensor, *, guide: Tensor | None = None, layout: str | None = None
) -> Tensor:
    """`cupyops.bilateral_grid` on tensors, with first derivatives for x, the grid and the guide.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> grids = torch.eye(3, 4).reshape(12, 1, 1, 1).repeat(5, 1, 8, 16, 16).requires_grad_()
    >>> render = torch.rand(32, 48, 3)
    >>> cupyops.torch.bilateral_grid(render, grids[2], layout="HWC").sum().backward()
    >>> grids.grad.flatten(1).any(1)
    tensor([False, False,  True, False, False])
    """
    return _bilateral_grid((x, grid), Options(layout), guide)
