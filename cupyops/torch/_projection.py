"""CT projection, its transpose and filtered backprojection in torch."""

from torch import Tensor

from cupyops.ops.projection import BACKPROJECT, FBP, PROJECT
from cupyops.ops.projection.call import Options
from cupyops.ops.projection.scan import Scan, text_of
from cupyops.torch._autograd import Binding

_project = Binding[Tensor](PROJECT)
_backproject = Binding[Tensor](BACKPROJECT)
_fbp = Binding[Tensor](FBP)


def project(x: Tensor, scan: Scan) -> Tensor:
    """`cupyops.project` on a tensor, with derivatives of any order.

    Examples
    --------
    >>> import torch, cupyops, cupyops.torch
    >>> scan = cupyops.Scan.fan((32, 32), torch.arange(60) * torch.pi / 30, 48, 100, 100, spacing=2)
    >>> cupyops.torch.project(torch.rand(4, 1, 32, 32), scan).shape
    torch.Size([4, 1, 60, 48])
    """
    return _project((x,), Options(text_of(scan)))


def backproject(y: Tensor, scan: Scan) -> Tensor:
    """`cupyops.backproject` on a tensor, with derivatives of any order."""
    return _backproject((y,), Options(text_of(scan)))


def fbp(y: Tensor, scan: Scan, *, filter: str = "ramp") -> Tensor:
    """`cupyops.fbp` on a tensor, with derivatives of any order."""
    return _fbp((y,), Options(text_of(scan), filter))
