"""Resize's functions and module in torch."""

import enum
import inspect
import pickle

import numpy as np
import pytest
import torch
import torch._dynamo.testing
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional

import cupyops as co
from cupyops.ops.resize.call import Options
from cupyops.torch import Resize, interpolate, resize
from tests.ops.resize.test_pillow import pillow
from tests.torch.tensors import pair

FILTERED = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}
HAS_LANCZOS = "lanczos" in functional.interpolate.__doc__


def value_and_gradient(function, x, **options):
    x = x.detach().requires_grad_()
    result = function(x, **options)
    upstream = torch.arange(result.numel()).reshape(result.shape).cos().to(result)
    return result.detach().cpu(), torch.autograd.grad(result, x, upstream)[0].cpu()


@st.composite
def calls(draw):
    axes = draw(st.sampled_from([1, 2, 2, 3]))
    side = st.integers(2, {1: 300, 2: 40, 3: 9}[axes])
    lengths = [draw(side) for _ in range(axes)]
    mode = draw(st.sampled_from(["nearest", "nearest-exact", "area", *FILTERED[axes] * 3]))
    options = {"mode": mode}
    if mode in FILTERED[axes]:
        options |= {"align_corners": draw(st.booleans())}
        options |= {"antialias": axes == 2 and draw(st.booleans())}
    if draw(st.booleans()):
        return lengths, {"size": [draw(side) for _ in lengths], **options}
    factors = [draw(st.integers(-(-2000 // n) + 1, 3000)) / 1000 for n in lengths]
    # torch is wrong for a factor that leaves an axis as long as it was.
    assume(all(int(n * f) != n for n, f in zip(lengths, factors, strict=True)))
    recompute = draw(st.sampled_from([None, False, True]))
    return lengths, {"scale_factor": factors, "recompute_scale_factor": recompute, **options}


@settings(max_examples=200)
@given(call=calls())
def test_interpolate_gives_torchs_results(device, call):
    lengths, options = call
    nearest = "nearest" in options["mode"]
    x, _ = pair((2, 2, *lengths), device)
    # torch's coordinates lose digits in float32, but its nearest modes are defined by just that.
    exact = x.cpu() if nearest else x.cpu().double()
    expected = value_and_gradient(functional.interpolate, exact, **options)
    actual = value_and_gradient(interpolate, x, **options)
    # The gradient of torch's nearest modes is not always the transpose of their result.
    for ours, torchs in list(zip(actual, expected, strict=True))[: 1 if nearest else 2]:
        torch.testing.assert_close(ours, torchs, atol=1e-5, rtol=1e-5, check_dtype=False)


@pytest.mark.parametrize("size", [(9, 13), (50, 31)])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("antialias", "corners"), [(True, False), (False, False), (False, True)])
def test_resize_gives_torchs_results(device, size, mode, antialias, corners):
    x, _ = pair((2, 3, 24, 37), device)
    options = {"size": size, "mode": mode, "antialias": antialias, "align_corners": corners}
    expected = value_and_gradient(functional.interpolate, x.cpu().double(), **options)
    actual = value_and_gradient(resize, x, **options)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0, check_dtype=False)


@pytest.mark.skipif(not HAS_LANCZOS, reason="this torch has no Lanczos mode")
def test_lanczos():
    x, _ = pair((1, 2, 24, 37), "cpu", torch.float64)
    options = {"size": (9, 50), "mode": "lanczos", "antialias": True}
    torch.testing.assert_close(interpolate(x, **options), functional.interpolate(x, **options))


def test_interpolate_has_torchs_signature():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(interpolate) == parameters(functional.interpolate)


@pytest.mark.parametrize("shape", [(2, 7, 9), (1, 7, 9, 3), (1, 2, 3, 4, 5)])
def test_interpolate_is_always_channels_first(shape):
    x, _ = pair(shape, "cpu")
    assert torch.equal(interpolate(x, 6), functional.interpolate(x, 6))
    assert torch.equal(interpolate(x, scale_factor=2), functional.interpolate(x, scale_factor=2))


def test_sizes_may_be_tensors_as_in_torch():
    x, _ = pair((1, 2, 7, 9), "cpu")
    size = (torch.tensor(5), torch.tensor(6))
    assert torch.equal(interpolate(x, size), functional.interpolate(x, size))
    assert resize(x, torch.tensor([5, 6])).shape == (1, 2, 5, 6)


def test_interpolate_on_bytes_gives_pillows(device):
    x = (pair((1, 1, 40, 50), device)[0] * 255).byte()
    actual = interpolate(x, (30, 21), mode="bicubic", antialias=True)
    np.testing.assert_array_equal(
        actual[0, 0].cpu(), pillow(x[0, 0].cpu().numpy(), (30, 21), "bicubic")
    )


@pytest.mark.parametrize(
    "function",
    [
        Resize((4, 9), mode="lanczos"),
        Resize(scale_factor=0.7, mode="bicubic", antialias=False),
        lambda x: interpolate(x, (9, 4)),
        lambda x: interpolate(x, (4, 5), mode="area"),
    ],
)
def test_gradcheck_and_gradgradcheck(device, function):
    x = pair((1, 2, 6, 7), device, torch.float64)[0].requires_grad_()
    assert torch.autograd.gradcheck(function, x, fast_mode=device.type == "cpu")
    assert torch.autograd.gradgradcheck(
        lambda x: function(x) ** 3, x, fast_mode=device.type == "cpu"
    )


def test_a_gradient_penalty(device):
    def penalty_gradient(function, x):
        x = x.detach().requires_grad_()
        score = function(x, (8, 9), mode="bilinear", antialias=True).sin().sum()
        (gradient,) = torch.autograd.grad(score, x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0].cpu()

    x, _ = pair((2, 3, 20, 30), device, torch.float64)
    expected = penalty_gradient(functional.interpolate, x.cpu())
    torch.testing.assert_close(penalty_gradient(interpolate, x), expected)


def test_channels_last_stays_channels_last(device):
    x = pair((2, 3, 20, 30), device)[0].to(memory_format=torch.channels_last).requires_grad_()
    result = resize(x, (9, 40))
    for tensor in (result, *torch.autograd.grad(result, x, result.detach())):
        assert tensor.stride() == tensor.clone(memory_format=torch.channels_last).stride()


def test_the_input_is_not_kept(device):
    x = pair((1, 3, 20, 30), device)[0].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        resize(x, 9).sum().backward()
    assert x.grad.sum().item() == pytest.approx(3 * 81)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int16, torch.uint8])
def test_types_and_options_reach_the_operator(device, dtype):
    x = (pair((20, 30, 3), device)[0] * 100).to(dtype)
    options = {"scale_factor": (0.6, 1.3), "mode": "hamming", "align_corners": True}
    options |= {"first_pass": "horizontal", "layout": "HWC"}
    expected = torch.from_numpy(co.resize(x.cpu(), **options).astype("f4")).to(dtype)
    atol = 1 if dtype == torch.int16 else 0  # a tie may round either way
    torch.testing.assert_close(
        resize(x, **options).cpu(), expected, atol=atol, rtol=2**-7 * dtype.is_floating_point
    )


@pytest.mark.sweep(1)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.recent_torch
def test_compiles_to_one_graph(device, dynamic):
    def function(x):
        return interpolate(resize(x, (x.shape[2] // 2, 11)), scale_factor=2, mode="bicubic")

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for shape in ((2, 3, 20, 30), (2, 3, 25, 17)):
        x, _ = pair(shape, device)
        torch.testing.assert_close(value_and_gradient(compiled, x), value_and_gradient(function, x))


@pytest.mark.recent_torch
def test_func_grad_and_vmap(device):
    def loss(x):
        return resize(x, (9, 40)).square().sum()

    x, _ = pair((3, 2, 20, 30), device)
    expected = torch.autograd.grad(loss(x.requires_grad_()), x)[0]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(x.detach()), expected)


def test_opcheck():
    arguments = ([pair((2, 3, 20, 30), "cpu")[0].requires_grad_()], 1, 0, *Options((9, 40)))
    assert set(torch.library.opcheck(torch.ops.cupyops.resize, arguments).values()) == {"SUCCESS"}


def test_a_pickled_module_names_only_its_public_class():
    stored = pickle.dumps(Resize((4, 9), mode="box"))
    assert b"cupyops.torch._" not in stored
    assert repr(pickle.loads(stored)) == "Resize(size=(4, 9), mode='box')"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 5, "mode": "linear"}, "mode='linear' needs 3 axes"),
        ({"size": 5, "mode": "box"}, "mode='box' is not one of 'nearest'"),
        ({"size": 5, "align_corners": False}, "align_corners must be None with mode='nearest'"),
        ({"size": 5, "mode": "area", "antialias": True}, "antialias=True needs mode"),
        ({"size": 5, "mode": "lanczos"}, "needs antialias=True"),
        ({"size": 5, "recompute_scale_factor": True}, "needs a scale_factor, not a size"),
        ({}, "Neither was given"),
    ],
)
def test_bad_arguments_of_interpolate(options, message):
    with pytest.raises(ValueError, match=message):
        interpolate(torch.zeros(1, 1, 9, 9), **options)


@pytest.mark.gpu
def test_a_captured_training_step():
    x, _ = pair((2, 3, 50, 60), "cuda")

    def step():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(resize(leaf, (21, 77)).square().sum(), leaf)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gradient = step()
    x *= 0.5
    graph.replay()
    assert torch.equal(gradient, step())


@pytest.mark.gpu
def test_an_output_too_large_for_memory():
    x, _ = pair((1, 1, 9, 9), "cuda")
    with pytest.raises(torch.OutOfMemoryError):
        resize(x, 2**21)
    assert torch.equal(resize(x, 9), x)


@pytest.mark.recent_torch
@pytest.mark.parametrize("function", [interpolate, resize])
def test_a_changing_size_or_factor_under_compile(function):
    x, _ = pair((1, 2, 20, 30), "cpu")
    for name, values in (("size", range(5, 17)), ("scale_factor", (0.5, 0.75, 1.3, 2.0))):
        torch.compiler.reset()
        counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")

        def call(x, value, name=name):
            return function(x, mode="bilinear", **{name: value})

        compiled = torch.compile(call, fullgraph=True, backend=counter)
        assert all(torch.equal(compiled(x, value), call(x, value)) for value in values)
        assert counter.frame_count <= 2 or name == "scale_factor"


class InterpolationMode(enum.Enum):
    """As torchvision defines it."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BICUBIC = "bicubic"


@pytest.mark.parametrize(
    ("mode", "in_resize", "in_interpolate"),
    [
        (InterpolationMode.BICUBIC, "bicubic", "bicubic"),
        (InterpolationMode.NEAREST, "nearest", "nearest"),
        (InterpolationMode.NEAREST_EXACT, "nearest", "nearest-exact"),
        (Image.Resampling.BILINEAR, "bilinear", "bilinear"),
        (Image.BICUBIC, "bicubic", "bicubic"),
    ],
)
def test_other_libraries_constants_for_a_mode(device, mode, in_resize, in_interpolate):
    x, _ = pair((1, 2, 20, 30), device)
    expected = resize(x, (7, 41), mode=in_resize)
    assert torch.equal(Resize((7, 41), mode=mode)(x), expected)
    np.testing.assert_allclose(co.resize(x.cpu(), (7, 41), mode=mode), expected.cpu(), atol=1e-6)
    actual = interpolate(x, (7, 41), mode=mode, antialias=None)
    assert torch.equal(actual, interpolate(x, (7, 41), mode=in_interpolate))


@pytest.mark.recent_torch
def test_forward_mode(device):
    x, tangent = pair((1, 2, 9, 12), device)
    with torch.autograd.forward_ad.dual_level():
        dual = interpolate(torch.autograd.forward_ad.make_dual(x, tangent), 5, mode="area")
        actual = torch.autograd.forward_ad.unpack_dual(dual).tangent
    assert torch.equal(actual, interpolate(tangent, 5, mode="area"))
    ours, torchs = (
        torch.func.hessian(lambda x, f=f: f(x, 5, mode="bicubic").square().sum())(x[:, :1, :4, :6])
        for f in (interpolate, functional.interpolate)
    )
    torch.testing.assert_close(ours, torchs)
