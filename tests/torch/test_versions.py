"""`torch.compile` and `torch.func` either work, or say which torch they need."""

from contextlib import nullcontext

import pytest
import torch

from cupyops import proximal as px
from cupyops.torch import bilateral, linear_operator, ssim
from cupyops.torch._versions import IS_RECENT
from tests.torch.tensors import pair

X, Y = pair((20, 30), "cpu")
DIFFERENCES = linear_operator(px.grad(px.Variable(X.shape)))

every_loss = pytest.mark.parametrize(
    "loss",
    [
        lambda x: ssim(x, Y),
        lambda x: bilateral(x, 1.0, 0.2, radius=1).square().sum(),
        lambda x: DIFFERENCES(x).square().sum(),
    ],
    ids=["ssim", "bilateral", "linear_operator"],
)


def gradient_of(loss):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(loss(x), x)[0]


@every_loss
def test_compile(loss):
    torch.compiler.reset()
    warns = pytest.warns(UserWarning, match=r"torch\.compile needs torch 2\.10")
    with nullcontext() if IS_RECENT else warns:
        compiled = gradient_of(torch.compile(loss, backend="aot_eager"))
    torch.testing.assert_close(compiled, gradient_of(loss))


@every_loss
def test_func(loss):
    raises = pytest.raises(RuntimeError, match=r"torch\.func needs torch 2\.10")
    with nullcontext() if IS_RECENT else raises:
        torch.testing.assert_close(torch.func.grad(loss)(X), gradient_of(loss))
