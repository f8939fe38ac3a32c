import pickle

import pytest
import torch

from cupyops.torch import ModeSeekingLoss, mode_seeking_loss
from tests.references import plain_mode_seeking
from tests.torch.tensors import pair


def inputs_on(device, dtype=torch.float32):
    tensors = *pair((3, 2, 4, 5), device, dtype), *pair((3, 4), device, dtype)
    return [tensor.requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("form", ["sample", "batch"])
def test_the_module_agrees_with_the_formula(device, form):
    inputs = inputs_on(device)
    loss = pickle.loads(pickle.dumps(ModeSeekingLoss(0.01, form=form)))
    values = loss(*inputs), plain_mode_seeking(*inputs, 0.01, form)
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*[torch.autograd.grad(3 * value, inputs) for value in values])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["sample", "batch"])
def test_gradcheck(device, form):
    assert torch.autograd.gradcheck(
        ModeSeekingLoss(0.1, form=form), inputs_on(device, torch.float64)
    )


@pytest.mark.recent_torch
def test_compile_and_vmap(device):
    torch.compiler.reset()
    inputs = inputs_on(device)
    expected = torch.autograd.grad(mode_seeking_loss(*inputs), inputs)
    compiled = torch.compile(mode_seeking_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(*inputs), inputs), expected)
    each = torch.vmap(mode_seeking_loss)(*[tensor[:, None] for tensor in inputs])
    torch.testing.assert_close(torch.autograd.grad(each.mean(), inputs), expected)
