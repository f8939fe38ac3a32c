"""Masks, the L1 term, volumes and MS-SSIM in torch."""

from functools import partial

import pytest
import torch

from cupyops.torch import MSSSIM, SSIM, L1SSIMLoss, fused_ssim3d, l1_ssim_loss, ms_ssim, ssim
from tests.torch.tensors import pair

FUNCTIONS = {
    "masked": lambda x, y: ssim(x, y, window=3, mask=y.detach().new_ones(x.shape[2:]).tril()),
    "loss": partial(l1_ssim_loss, window=3, padding="valid", reduction="image"),
    "multiscale": partial(ms_ssim, window=3, weights=(0.4, 0.6)),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(2, 1, 7, 8), (1, 2, 5, 6, 7)], ids=["image", "volume"])
def test_gradcheck(device, name, shape):
    x, y = pair(shape, device, torch.float64)
    leaves = [x.requires_grad_(), ((3 * x + y) / 4).detach().requires_grad_()]
    assert torch.autograd.gradcheck(FUNCTIONS[name], leaves, fast_mode=device.type == "cpu")


def test_the_modules(device):
    x, y = pair((2, 3, 30, 40), device)
    mask = y[0, 0] > 0.5
    assert L1SSIMLoss(ssim_weight=0.5)(x, y, mask) == l1_ssim_loss(x, y, ssim_weight=0.5, mask=mask)
    own = SSIM(mask=mask.cpu()).to(device)
    assert own(x, y) == ssim(x, y, mask=mask) != own(x, y, ~mask)
    assert own.state_dict() == {}
    weights = torch.tensor([0.5, 0.5])
    assert MSSSIM(weights=weights)(x, x + y / 9) == ms_ssim(x, x + y / 9, weights=[0.5, 0.5])


def test_a_mask_has_no_gradient(device):
    x, mask = (tensor.requires_grad_() for tensor in pair((1, 1, 20, 20), device))
    l1_ssim_loss(x, x.detach() / 2, mask=mask).backward()
    assert mask.grad is None
    assert x.grad.any()


def test_fused_ssim3d(device):
    x, y = pair((1, 6, 12, 13, 3), device)
    x.requires_grad_()
    assert fused_ssim3d(x, y) == fused_ssim3d(x[0], y[0]) == ssim(x, y, layout="NCDHW")
    assert not fused_ssim3d(x, y, train=False).requires_grad
    with pytest.raises(ValueError, match="12 by 13 by 3 pixels"):
        fused_ssim3d(x, y, "valid")
