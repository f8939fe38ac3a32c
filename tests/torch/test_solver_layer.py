import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from cupyops import proximal as px
from cupyops.torch import solver_layer
from tests import backends
from tests.proximal.learned import CASES

PLACES = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
FIXED = {"max_iters": 14, "conv_check": 10, "eps_rel": 0}


@pytest.fixture
def device(backend, request, monkeypatch):
    if backend.name == "emulated":
        backends.emulate_tensors(request.getfixturevalue("emulator"), monkeypatch)
    return "cuda" if backend.name == "cuda" else "cpu"


def noise(*shape, seed=0, device="cpu"):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(device)


def denoiser(shape=(6, 7), **options):
    x, b, weight = px.Variable(shape), px.Constant(np.zeros(shape)), px.Constant(0.0)
    problem = px.Problem(px.sum_squares(x - b) + weight * px.tv(x))
    return solver_layer(problem, [b, weight], **options)


def trained(layer, *inputs):
    """Return the result, and the gradients of a loss that treats each item alike."""
    leaves = [each.detach().clone().requires_grad_() for each in inputs]
    result = layer(*leaves)
    return result.detach(), *torch.autograd.grad((result - 1).abs().square().sum(), leaves)


def batch_of(name, constants, device):
    """Return two items of each input, but one H of a warp."""
    values = [torch.tensor(each.value, device=device) for each in constants]
    return [
        each if name == "motion" and i else torch.stack([each, each * (0.95 if i else -0.7)])
        for i, each in enumerate(values)
    ]


@pytest.mark.sweep(8)
@pytest.mark.parametrize("name", CASES)
def test_each_item_is_a_solve_and_its_pullback(name):
    x, terms, constants = CASES[name](np.random.default_rng(0))
    problem, options = px.Problem(terms), {"eps_rel": 1e-9, "max_iters": 20_000}
    inputs = batch_of(name, constants, "cpu")
    result, *gradients = trained(solver_layer(problem, constants, **options), *inputs)
    expected = []
    for item in range(2):
        for constant, tensor in zip(constants, inputs, strict=True):
            constant.value = tensor if tensor.shape == constant.shape else tensor[item]
        problem.solve(eps_abs=1e-10, eps_rel=0, max_iters=20_000)
        np.testing.assert_allclose(result[item], x.value, atol=1e-6)
        expected.append(problem.pullback(2 * (x.value - 1), constants))
    for gradient, each in zip(gradients, zip(*expected, strict=True), strict=True):
        each = np.array(each)
        np.testing.assert_allclose(
            gradient, each if each.ndim == gradient.ndim else each.sum(0), atol=1e-5
        )


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", CASES)
@backends.with_kernels
def test_the_kernels_follow_new_inputs(request, name, backend):
    _, terms, constants = CASES[name](np.random.default_rng(0))
    layer = solver_layer(px.Problem(terms), constants, **FIXED)
    expected = trained(layer, *batch_of(name, constants, "cpu"))
    inputs = batch_of(name, constants, request.getfixturevalue("device"))
    trained(layer, *[0.9 * each for each in inputs])
    for actual, right in zip(trained(layer, *inputs), expected, strict=True):
        torch.testing.assert_close(actual.cpu(), right, rtol=1e-6, atol=1e-7)


@PLACES
def test_gradcheck(place):
    layer = denoiser((3, 3), eps_rel=1e-11)
    inputs = noise(2, 3, 3, device=place), torch.tensor(0.3, dtype=torch.float64, device=place)
    assert torch.autograd.gradcheck(
        layer, [each.requires_grad_() for each in inputs], fast_mode=True
    )


@PLACES
def test_an_item_does_not_depend_on_its_neighbours(place):
    """They are in other units, and end at other iterations."""
    layer = denoiser((12, 13), eps_rel=1e-3, conv_check=10)
    images = (
        noise(3, 12, 13, device=place) * torch.tensor([1, 300, 0.01], device=place)[:, None, None]
    )
    weights = torch.tensor([3.0, 20, 0.005], dtype=torch.float64, device=place)
    together = trained(layer, images, weights)
    for i in range(3):
        for alone, each in zip(trained(layer, images[i], weights[i]), together, strict=True):
            torch.testing.assert_close(each[i], alone, rtol=1e-9, atol=1e-9 * alone.abs().max())


def test_a_shared_input_gets_the_sum_of_the_gradients(device):
    layer, images = denoiser(**FIXED), noise(3, 6, 7, device=device)
    weight = torch.tensor(0.3, dtype=torch.float64, device=device)
    shared, apart = (trained(layer, images, each) for each in (weight, weight.repeat(3)))
    torch.testing.assert_close(shared, (*apart[:2], apart[2].sum()))


def test_with_no_tolerance_nothing_waits_or_compiles_for_new_inputs(device, monkeypatch):
    x, b = px.Variable((6, 7)), px.Constant(np.zeros((6, 7)))
    weights, kernel = px.Constant(np.ones((6, 7, 1))), px.Constant(np.ones((3, 3)))
    terms = px.sum_squares(px.conv_nofft(kernel, x) - b) + px.group_norm1(px.grad(x) / weights, 2)
    layer = solver_layer(px.Problem(terms), [b, weights, kernel], **FIXED)
    inputs = [
        noise(*shape, device=device).abs() + 0.1 for shape in ((4, 6, 7), (4, 6, 7, 1), (3, 3))
    ]
    expected = [trained(layer, *inputs) for _ in range(2)][-1]
    (runner,) = layer._runners.values()
    for name in ("to_host", "wait", "compile") if runner._device else ():
        monkeypatch.setattr(type(runner._device), name, None)
    trained(layer, *[2 * each for each in inputs])
    torch.testing.assert_close(trained(layer, *inputs), expected, rtol=0, atol=0)
    assert runner._method.iterations == 14


@pytest.mark.gpu
def test_the_host_runs_ahead_of_the_gpu():
    layer, images = denoiser((64, 64), **FIXED), noise(4, 64, 64, device="cuda").float()
    weight = torch.tensor(0.3, device="cuda")
    for _ in range(3):
        trained(layer, images, weight)
    torch.cuda._sleep(4 * 10**9)
    (slept := torch.cuda.Event()).record()
    trained(layer, images, weight)
    assert not slept.query()


@PLACES
def test_calls_hold_their_own_state(place):
    layer, images = denoiser(**FIXED), noise(6, 2, 6, 7, device=place)
    weight = torch.tensor(0.3, dtype=torch.float64, device=place)
    twice = trained(lambda b, w: layer(layer(b, w), 2 * w), images[0], weight)
    other = denoiser(**FIXED)
    torch.testing.assert_close(
        twice, trained(lambda b, w: other(layer(b, w), 2 * w), images[0], weight)
    )

    def on_own_stream(i):
        with torch.cuda.stream(torch.cuda.Stream() if place == "cuda" and i % 2 else None):
            return [each.cpu() for each in trained(layer, images[i], weight)]

    expected = [[each.cpu() for each in trained(layer, batch, weight)] for batch in images]
    with ThreadPoolExecutor(3) as threads:
        torch.testing.assert_close([*threads.map(on_own_stream, range(6))], expected)


@PLACES
def test_inputs_as_users_hold_them(place):
    layer, images = denoiser(**FIXED), noise(7, 6, 2, device=place).float().permute(2, 1, 0)
    expected = layer(images.contiguous(), torch.tensor(0.25, device=place))
    assert expected.dtype == torch.float32
    weight = torch.tensor(0.25, requires_grad=True)
    for each in (0.25, weight, weight.to(place).expand(2)):
        torch.testing.assert_close(layer(images, each), expected)
    layer(images, weight)[0, 0, 0].backward()
    assert weight.grad.is_cpu
    torch.testing.assert_close(layer(images.half(), 0.25), expected, atol=5e-3, rtol=0)
    assert trained(layer, images[:0], weight)[0].shape == (0, 6, 7)
    assert layer(images[:1], 0.25).shape == (1, 6, 7)


def test_a_weight_that_was_0_counts():
    x, weight = px.Variable((2, 2)), px.Constant(0.0)
    problem = px.Problem(px.sum_squares(x - 3 * np.eye(2)) + weight * px.nuclear_norm(x))
    result = solver_layer(problem, [weight])(torch.tensor(2.0))
    torch.testing.assert_close(result, 2 * torch.eye(2), atol=1e-3, rtol=0)


def test_several_variables_other_constants_and_copies():
    x, w = px.Variable(3), px.Variable(2, complex=True)
    b, other = px.Constant(np.zeros(3)), px.Constant([1j, 2])
    problem = px.Problem(px.sum_squares(w - other) + px.sum_squares(2 * x - b))
    layer = solver_layer(problem, [b], x0=[np.ones(3), np.ones(2)])
    for other.value in ([1j, 2], [3, 4j]):
        for each in (layer, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
            expected = torch.full((3,), 2.0), torch.tensor(other.value.astype("complex64"))
            torch.testing.assert_close(each(torch.full((3,), 4.0)), expected)
    assert x.value is None
    assert not b.value.any()


@pytest.mark.recent_torch
def test_it_runs_between_compiled_graphs():
    layer, inputs = denoiser(**FIXED), (noise(6, 7), torch.tensor(0.3))
    compiled = torch.compile(lambda b, w: 2 * layer(b + 1, w), backend="aot_eager")
    torch.testing.assert_close(
        trained(compiled, *inputs), trained(lambda b, w: 2 * layer(b + 1, w), *inputs)
    )


def test_it_warns_of_the_items_that_fall_short():
    images = torch.stack([noise(6, 7), torch.zeros(6, 7), np.nan * noise(6, 7)])
    with pytest.warns(UserWarning, match="The layer's") as seen:
        trained(denoiser(max_iters=3), images, torch.tensor(0.5))
    assert [str(each.message).split(".")[0] for each in seen[:2]] == [
        "The layer's solve holds NaN or infinity, in 1 of 3 items",
        "The layer's solve reached max_iters short of its tolerance, in 1 of 3 items",
    ]
    assert "backward pass reached max_iters" in str(seen[-1].message)


def test_there_is_no_second_derivative():
    image = noise(6, 7).requires_grad_()
    (gradient,) = torch.autograd.grad(
        denoiser(**FIXED)(image, 0.3).square().sum(), image, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((torch.ones(6, 7),), TypeError, "each of its 2 inputs, but got 1"),
        ((np.ones((6, 7)), 1), TypeError, "Input 0 must be a torch.Tensor, not ndarray"),
        ((torch.ones(7, 6), 1), ValueError, r"Input 0 has shape \(7, 6\).*\(6, 7\)"),
        ((torch.ones(2, 6, 7), torch.ones(3)), ValueError, r"batches of \[2, 3\]"),
        ((torch.ones(6, 7), 1j), TypeError, "Input 1 is complex"),
        ((torch.ones(2, 6, 7), torch.tensor([1, -2.0])), ValueError, "alpha of group_norm1 -2"),
    ],
)
def test_bad_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        denoiser()(*inputs)


def test_what_cannot_be_a_layer():
    with pytest.raises(TypeError, match="no option device"):
        denoiser(device="cuda")
    with pytest.raises(ValueError, match='solves by "pc"'):
        denoiser(solver="admm")
    with pytest.raises(ValueError, match="max_iters=0"):
        denoiser(max_iters=0)
    x, b, matrix = px.Variable((3, 3)), px.Constant(np.eye(3)), px.Constant(np.eye(3))
    with pytest.raises(TypeError, match=r"patch_NLM.* has no derivative"):
        solver_layer(px.Problem(px.sum_squares(x - b) + px.patch_NLM(x)), [b])
    with pytest.raises(ValueError, match="all items must share it"):
        solver_layer(px.Problem(px.sum_squares(px.warp(x, matrix) - b)), [matrix])(
            torch.eye(3).expand(2, 3, 3)
        )
