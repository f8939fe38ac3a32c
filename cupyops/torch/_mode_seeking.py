"""The mode-seeking loss in torch."""

from torch import Tensor

from cupyops.ops import mode_seeking as description
from cupyops.ops.mode_seeking.call import Options
from cupyops.torch._autograd import Binding
from cupyops.torch._module import OptionsModule

_loss = Binding[Tensor](description.MODE_SEEKING_LOSS)


def mode_seeking_loss(
    img1: Tensor, img2: Tensor, z1: Tensor, z2: Tensor, *, eps: float = 1e-5, form: str = "sample"
) -> Tensor:
    """`cupyops.mode_seeking_loss` on tensors, with first derivatives for all four.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> generator, (z1, z2) = torch.nn.Linear(8, 64), torch.randn(2, 4, 8)
    >>> cupyops.torch.mode_seeking_loss(generator(z1), generator(z2), z1, z2).backward()
    >>> generator.weight.grad.shape
    torch.Size([64, 8])
    """
    return _loss((img1, img2, z1, z2), Options(eps, form))


class ModeSeekingLoss(OptionsModule):
    """`mode_seeking_loss` as a module, called as ``loss(img1, img2, z1, z2)``.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> image, z = torch.zeros(2, 3, 8, 8), torch.zeros(2, 16)
    >>> cupyops.torch.ModeSeekingLoss(eps=0)(image, image + 0.25, z, z + 1)
    tensor(4.)
    """

    def __init__(self, eps: float = 1e-5, *, form: str = "sample") -> None:
        super().__init__(mode_seeking_loss, {"eps": eps, "form": form})

    def forward(self, img1: Tensor, img2: Tensor, z1: Tensor, z2: Tensor) -> Tensor:
        return mode_seeking_loss(img1, img2, z1, z2, **self._options)
