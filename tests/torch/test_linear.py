import gc
import pickle

import numpy as np
import pytest
import torch

from cupyops import proximal as px
from cupyops.compiler.operator import _PAIRS
from cupyops.runtime import gpu
from cupyops.torch import linear_operator
from tests import backends
from tests.images import noise

PLACES = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def blur():
    x = px.Variable((5, 3))
    return px.conv(noise((16, 16)) / 100, px.grad(x))


@PLACES
def test_with_and_without_a_batch_and_in_any_strides(place):
    expression = blur()
    operator, x = linear_operator(expression), torch.rand(3, 5, 4, device=place).permute(2, 1, 0)
    expression.variables()[0].value = x[1].cpu()
    np.testing.assert_allclose(operator(x[1]).cpu(), expression.value, atol=1e-6)
    assert torch.equal(operator(x)[1], operator(x[1]))
    assert operator(x[:0]).shape == (0, 5, 3, 2)
    assert operator(x.bfloat16()).dtype == torch.bfloat16
    assert operator(x.int()).dtype == torch.float32


@PLACES
@pytest.mark.recent_torch
def test_derivatives_of_any_order_in_both_modes(place):
    operator = linear_operator(blur())
    x = torch.rand(2, 5, 3, dtype=torch.float64, device=place, requires_grad=True)
    assert torch.autograd.gradcheck(operator, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: operator(x) ** 2, x, fast_mode=True)
    torch.testing.assert_close(torch.func.jvp(operator, (x,), (2 * x,))[1], operator(2 * x))


def test_a_graph_lives_as_long_as_a_result_needs_it_and_no_longer():
    gc.collect()
    before, x = len(_PAIRS), torch.ones(3, requires_grad=True)
    result = linear_operator(2 * px.Variable(3))(x)
    gc.collect()
    result.sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    del result
    gc.collect()
    assert len(_PAIRS) == before


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([torch.ones(3)], TypeError, "each of its 2 variables, but got 1"),
        ([torch.ones(3), torch.ones(3)], ValueError, r"\[\(3,\), \(3,\)\].*\[\(3,\), \(2,\)\]"),
        ([torch.ones(4, 3), torch.ones(2)], ValueError, "the same batch axis"),
        ([np.ones(3), torch.ones(2)], TypeError, "must be a torch.Tensor, not ndarray"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        linear_operator(px.vstack([px.Variable(3), px.Variable(2)]))(*arguments)


@pytest.mark.recent_torch
def test_a_batch_takes_the_launches_of_one_image(emulator, monkeypatch):
    backends.emulate_tensors(emulator, monkeypatch)
    monkeypatch.setattr(gpu, "current_gpu", lambda: emulator)
    x = px.Variable((5, 3))
    expression = px.resize(px.conv(noise((16, 16)), px.warp(x, np.eye(3) + 0.01)), (3, 3))
    operator, graph, counts = linear_operator(expression), px.CompGraph(expression), set()
    for batch in (torch.rand(3, 5, 3)[1:], torch.rand(7, 5, 3), torch.rand(2, 3, 5, 3)):
        emulator.launched.clear()
        result = (operator if batch.ndim == 3 else torch.vmap(operator))(batch)
        counts.add(len(emulator.launched))
        expected = [graph.forward(row) for row in batch.numpy().reshape(-1, 15)]
        np.testing.assert_allclose(result.reshape(-1, 9), expected, rtol=1e-5)
    assert len(counts) == 1


@PLACES
@pytest.mark.recent_torch
def test_a_copy_and_a_compiled_one_follow_their_constant(place):
    kernel, x = px.Constant([1.0, 0, 0]), torch.arange(4.0, device=place)
    stored = pickle.dumps((kernel, linear_operator(px.conv(kernel, px.Variable(4)))))
    assert b"_Layer" not in stored
    kernel, operator = pickle.loads(stored)
    compiled = torch.compile(lambda x: operator(x) + 1, fullgraph=True, backend="aot_eager")
    for kernel.value, expected in (([1, 0, 0], [1, 2, 3, 0]), ([0, 2, 0], [0, 2, 4, 6])):
        assert operator(x).tolist() == (compiled(x) - 1).tolist() == expected


@PLACES
@pytest.mark.recent_torch
@pytest.mark.parametrize("outer", [px.conj, px.real], ids=["to complex", "to real"])
def test_the_gradients_of_a_complex_layer(place, outer):
    z, x = px.Variable((3, 4), complex=True), px.Variable((3, 4))
    operator = linear_operator(outer(px.fft(np.exp(1j * np.arange(4)) * z + 2j * x, centered=True)))
    inputs = [
        torch.randn(2, 3, 4, dtype=dtype, device=place, requires_grad=True)
        for dtype in (torch.complex128, torch.float64)
    ]
    assert torch.autograd.gradcheck(operator, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(operator, inputs, fast_mode=True)


@PLACES
def test_a_complex_layer_is_torchs_own_formula(place):
    operator = linear_operator(px.fft(px.Variable((3, 5), complex=True)))
    z = torch.randn(5, 3, dtype=torch.complex64, device=place, requires_grad=True)
    upstream = torch.randn(3, 5, dtype=torch.complex64, device=place).conj()
    for view in (z.T, z.mH, z.real.T):
        results = operator(view), torch.fft.fft2(view, norm="ortho")
        torch.testing.assert_close(*results)
        gradients = [torch.autograd.grad(r, z, upstream, retain_graph=True) for r in results]
        torch.testing.assert_close(*gradients)
    with pytest.raises(TypeError, match="complex=True"):
        linear_operator(px.fft(px.Variable((5, 3))))(z)
