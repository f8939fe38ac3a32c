import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cupyops.torch as ct
from cupyops.torch import bilateral, joint_bilateral
from tests.references import all_pairs_bilateral
from tests.torch.tensors import pair

SHAPE = (2, 1, 12, 14)
NAMES = ["sigma_x", "sigma_y", "sigma_z", "color_sigma"]
FULL = (2, 1, 10, 10, 10)


def gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*inputs), inputs)


def all_inputs(device):
    return *pair(SHAPE, device), torch.tensor([0.8, 1.0], device=device), torch.tensor(0.3)


def loss(*inputs, radius=2):
    return joint_bilateral(*inputs, radius=radius).square().sum()


def original_gradcheck(function, device, shape, which):
    """A check that the original package makes of itself, with its tolerances."""
    generator = torch.Generator().manual_seed(0)
    dtype = torch.float64 if which < 2 else torch.float32
    inputs = [torch.randn(shape, generator=generator, dtype=dtype).to(device) for _ in range(2)]
    inputs += map(torch.tensor, (1.1, 1.1, 1.1, 0.5))
    inputs[which] = inputs[which].double().requires_grad_()
    eps, atol = (1e-6, 1e-5) if which < 2 else (1e-3 if which == 5 else 1e-2, 1e-3)
    assert torch.autograd.gradcheck(function.apply, inputs, eps=eps, atol=atol)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("which", range(6))
def test_the_original_gradchecks_small(device, which):
    kind = "GPU" if device.type == "cuda" else "CPU"
    function = getattr(ct, f"JointBilateralFilterFunction3d{kind}")
    original_gradcheck(function, device, (1, 1, 2, 2, 3), which)


@pytest.mark.gpu
@pytest.mark.parametrize("which", range(6))
def test_the_original_gradchecks(which):
    original_gradcheck(ct.JointBilateralFilterFunction3dGPU, "cuda", FULL, which)


@pytest.mark.slow
@pytest.mark.parametrize("which", range(6))
def test_the_original_gradchecks_on_the_cpu(which):
    original_gradcheck(ct.JointBilateralFilterFunction3dCPU, "cpu", FULL, which)


def test_the_gradient_of_a_sum_with_a_guide_of_other_strides(device):
    x, guide, *sigmas = all_inputs(device)
    inputs = x, guide.mT.contiguous().mT, *sigmas
    actual = gradients(lambda *a: joint_bilateral(*a).sum(), *inputs)
    expected = gradients(lambda *a: all_pairs_bilateral(*a, (2, 2)).sum(), *inputs)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_rgb_two_sigmas_and_an_int_sigma(device):
    x, _ = pair((1, 3, 12, 14), device)
    expected = all_pairs_bilateral(x, x, torch.tensor([1.0, 2.0], device=device), 1, (2, 5))
    for spatial in ((1, 2), [torch.tensor(1), 2.0], torch.tensor([1, 2], device=device)):
        torch.testing.assert_close(bilateral(x, spatial, 1), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_a_sigmas_gradient_has_its_device_and_type(device, dtype):
    x, guide = pair(SHAPE, device)
    sigmas = [torch.tensor(0.75, dtype=dtype), torch.ones(1, device=device)]
    sigmas.append(torch.tensor(0.25, dtype=dtype, device=device))
    actual = gradients(lambda a, b, c: loss(x, guide, (a, b), c), *sigmas)
    spatial, range_ = gradients(loss, x, guide, torch.tensor([0.75, 1]), torch.tensor(0.25))[2:]
    for gradient, sigma, right in zip(actual, sigmas, (*spatial, range_), strict=True):
        torch.testing.assert_close(gradient, right.to(sigma).view_as(sigma), rtol=1e-3, atol=0)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("axes", [2, 3])
def test_modules(device, joint, axes):
    kind = getattr(ct, f"{'Joint' * joint}BilateralFilter{axes}d")
    values = [*(0.5, 1, 2)[:axes], 0.25]
    # A last axis of at most 4 is not taken for channels here.
    images = pair((1, 5, 6, 5, 3)[: 2 + axes], device)[: 1 + joint]
    spatial, range_ = torch.tensor(values[:-1], device=device), torch.tensor(0.25)

    def reference(spatial, range_):
        return all_pairs_bilateral(images[0], images[-1], spatial, range_, (2, 2, 5)[:axes])

    right = gradients(lambda *a: reference(*a).square().sum(), spatial, range_)
    for layer in (kind(*values, False), kind(*values).to(device)):
        assert list(layer.state_dict()) == [*NAMES[:axes], "color_sigma"]
        result = layer(*images)
        torch.testing.assert_close(result, reference(spatial, range_))
        result.square().sum().backward()
        actual = [parameter.grad.item() for parameter in layer.parameters()]
        assert actual == pytest.approx([*right[0].tolist(), right[1].item()], rel=1e-4)


def test_the_originals_checkpoint_loads_and_modules_can_be_stored():
    layer = ct.JointBilateralFilter3d(1, 1, 1, 1, use_gpu=False, radius=(1, 2, 1))
    layer.load_state_dict(dict(zip(NAMES, torch.tensor([0.5, -1.5, 2.5, 0.125]), strict=True)))
    assert repr(layer) == (
        "JointBilateralFilter3d(sigma_x=0.5, sigma_y=-1.5, sigma_z=2.5, color_sigma=0.125, "
        "radius=(1, 2, 1))"
    )
    torch.save(layer, file := io.BytesIO())
    assert b"_bilateral" not in file.getvalue()
    images = pair((1, 1, 4, 5, 6), "cpu")
    expected = joint_bilateral(*images, (0.5, 1.5, 2.5), 0.125, radius=(1, 2, 1))
    for same in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(same(*images), expected)


def test_a_layer_filters_integers(device):
    x = (255 * pair(SHAPE, device)[0]).byte()
    assert torch.equal(ct.BilateralFilter2d(1, 1, 40)(x), bilateral(x, 1, 40))


def test_bad_input(device):
    x, guide = pair(SHAPE, device)
    with pytest.raises(ValueError, match=r"needs the axes \(B, C, X, Y, Z\)"):
        ct.JointBilateralFilter3d(1, 1, 1, 1)(x, guide)
    with pytest.raises(ValueError, match="sigma_y=0 must be one number, finite and not 0"):
        ct.BilateralFilter2d(1, 0, 1)
    with pytest.raises(ValueError, match="sigma_spatial has the value nan"):
        bilateral(x, torch.tensor(torch.nan, device=device), 1)
    with pytest.raises(ValueError, match="sigma_range has the value 0"):
        bilateral(x, 1, torch.tensor(0.0), radius=2)
    with pytest.raises(TypeError, match="sigma_range must be a number or a tensor, not str"):
        bilateral(x, 1, "1")
    with pytest.raises(TypeError, match=r"guide must be a torch\.Tensor"):
        joint_bilateral(x, None, 1, 1)


def test_a_result_changed_before_backward_raises(device):
    result = bilateral(pair(SHAPE, device)[0].requires_grad_(), 1, 0.3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.mul_(2).sum().backward()


def test_checkpointing_and_a_second_derivative(device):
    inputs = all_inputs(device)
    actual = gradients(lambda *a: checkpoint(loss, *a, use_reentrant=False), *inputs)
    torch.testing.assert_close(actual, gradients(loss, *inputs), atol=0, rtol=0)
    (first,) = torch.autograd.grad(
        loss(inputs[0].requires_grad_(), *inputs[1:]), inputs[0], create_graph=True
    )
    with pytest.raises(NotImplementedError, match="no second derivative"):
        first.sum().backward()


@pytest.mark.recent_torch
def test_func_grad_and_vmap(device):
    inputs = all_inputs(device)
    actual = torch.func.grad(lambda *a: loss(*a, radius=None), (0, 1, 2, 3))(*inputs)
    torch.testing.assert_close(actual, gradients(loss, *inputs))
    ranges = torch.tensor([0.2, 0.4])
    each = torch.stack([gradients(loss, *inputs[:3], sigma)[3] for sigma in ranges])
    slope = torch.func.grad(lambda sigma: loss(*inputs[:3], sigma))
    torch.testing.assert_close(torch.vmap(slope)(ranges), each)
    outer = gradients(lambda r: torch.vmap(lambda s: loss(*inputs[:3], s))(r).sum(), ranges)
    torch.testing.assert_close(outer[0], each)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.recent_torch
def test_compiles_to_one_graph(device, dynamic):
    torch.compiler.reset()
    layer = ct.JointBilateralFilter2d(0.8, 1, 0.3, radius=2)

    def model(x, guide, sigma):
        return bilateral(layer(x, guide), (0.9, 1), sigma).square().sum()

    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for shape in (SHAPE, (3, 1, 17, 9)):
        inputs = *pair(shape, device), torch.tensor(0.4, device=device)
        torch.testing.assert_close(gradients(compiled, *inputs), gradients(model, *inputs))
    slopes = [torch.autograd.grad(f(*inputs), layer.parameters()) for f in (compiled, model)]
    torch.testing.assert_close(*slopes)


@pytest.mark.recent_torch
def test_compiling_with_the_default_window_of_a_tensor_asks_for_a_radius():
    torch.compiler.reset()
    compiled = torch.compile(ct.BilateralFilter2d(1, 1, 1), fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match="Pass radius"):
        compiled(pair(SHAPE, "cpu")[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_opcheck(device):
    arguments = ([t.requires_grad_() for t in all_inputs(device)], 15, 0, (2,), None)
    outcomes = torch.library.opcheck(torch.ops.cupyops.joint_bilateral, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_layer_on_the_gpu_filters_an_image_on_the_cpu():
    layer, (x, _) = ct.BilateralFilter2d(1, 1, 0.25).cuda(), pair(SHAPE, "cpu")
    result = layer(x)
    assert torch.equal(result, bilateral(x, 1, 0.25))
    result.square().sum().backward()
    assert all(parameter.grad.is_cuda for parameter in layer.parameters())


@pytest.mark.gpu
def test_a_captured_training_step():
    x, guide, spatial, range_ = (tensor.cuda() for tensor in all_inputs("cuda"))

    def step():
        return gradients(
            lambda x, a, r: loss(bilateral(x, 1, 0.5), guide, (a, 1), r), x, spatial[0], range_
        )

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(ValueError, match="Pass radius"):
            bilateral(x, spatial, range_)
        actual = step()
    spatial *= 2
    range_ *= 2
    graph.replay()
    assert all(map(torch.equal, actual, step()))


@pytest.mark.gpu
def test_a_cupy_array_as_a_sigma(cupy):
    x = torch.rand(1, 1, 20, 30, device="cuda")
    assert torch.equal(bilateral(x, cupy.array([1.0, 2.0]), 0.5), bilateral(x, (1.0, 2.0), 0.5))
