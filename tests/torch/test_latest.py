"""What was found for some tensors serves for the next only if no plan could tell them apart."""

import weakref

import pytest
import torch

from cupyops.torch import _latest
from cupyops.torch._latest import remembered

CHANGES = {
    "shape": lambda x: x[:2],
    "axes": lambda x: x[None],
    "strides": lambda x: x.T,
    "broadcast": lambda x: x[0].expand(3, 3),
    "type": lambda x: x.int(),
    "requires_grad": lambda x: x.clone().requires_grad_(),
    "negation": torch._neg_view,
    "meta": lambda x: x.to("meta"),
    "gpu": pytest.param(lambda x: x.cuda(), marks=pytest.mark.gpu),
}


def anew(*_):
    return object()


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_each_change_of_a_tensor_is_seen(change, mode):
    x, y = torch.ones(3, 3), torch.zeros(3, 3)
    changed = change(y)
    with mode():
        first = remembered(anew, [x, y])
        assert remembered(anew, [y + 1, x + 1]) is first
        assert remembered(anew, [x, changed]) is not first


def test_a_tensor_that_is_changed_in_place():
    x = torch.ones(3, 3)
    first = remembered(anew, [x], "in place")
    x.data = x.data.double()
    assert remembered(anew, [x], "in place") is not first


def test_each_key_has_its_own_and_an_unhashable_one_has_none():
    tensors = [torch.ones(3)]
    one, two = (remembered(anew, tensors, key) for key in (1, 2))
    assert one is not two
    assert [remembered(anew, tensors, key) for key in (1, 2)] == [one, two]
    assert remembered(anew, tensors, []) is not remembered(anew, tensors, [])


def test_no_tensor_is_kept_and_few_keys_are():
    x = torch.ones(3)
    for key in range(3000):
        remembered(anew, [x], key)
    assert len(_latest._LATEST) <= 1024
    reference = weakref.ref(x)
    del x
    assert reference() is None
