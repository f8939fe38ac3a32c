"""Lists and boxes in torch and JAX: eager, compiled, mapped and captured."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image

import cupyops as co
import cupyops.jax
import cupyops.torch
from tests.conformance.cases import assert_same
from tests.images import noise
from tests.ops.crop_resize.oracle import random_boxes, random_images

OPTIONS = {"size": (9, 14), "mode": "bicubic", "mean": 0.5, "std": (1, 2, 4), "layout": "HWC"}
UPSTREAM = noise((3, 9, 14, 3))


def job(seed=0):
    """No two sides are equal, which a compiler would take for a rule."""
    random = np.random.default_rng(seed)
    sides = random.choice(np.arange(15, 50), (3, 2), replace=False)
    images, boxes = [noise((*each, 3)) for each in sides], random_boxes(random, sides)
    return images, boxes, np.arange(3) % 2 == seed % 2


def expected(images, boxes, flips):
    result, pullback = co.vjp(co.crop_resize, images, boxes=boxes, flip=flips, **OPTIONS)
    return [result, *pullback(UPSTREAM)[0]]


def in_torch(images, boxes, flips):
    return cupyops.torch.crop_resize(images, boxes=boxes, flip=flips, **OPTIONS)


def in_jax(images, boxes, flips):
    return cupyops.jax.crop_resize(images, boxes=boxes, flip=flips, **OPTIONS)


def trained(function, device, images, *rest):
    leaves = [torch.tensor(each, device=device, requires_grad=True) for each in images]
    result = function(leaves, *rest)
    result.backward(torch.tensor(UPSTREAM, device=device))
    return [each.detach().cpu().numpy() for each in (result, *[leaf.grad for leaf in leaves])]


HELD = {
    "lists": lambda array, device: array.tolist(),
    "NumPy": lambda array, device: array,
    "host tensors": lambda array, device: torch.tensor(array),
    "tensors": lambda array, device: torch.tensor(array, device=device),
    "lists of tensors": lambda array, device: [*torch.tensor(array, device=device)],
}


@pytest.mark.parametrize("held", HELD)
def test_the_module(device, held):
    images, *rest = job()
    module = cupyops.torch.CropResize(**OPTIONS)
    actual = trained(module, device, images, *[HELD[held](each, device) for each in rest])
    assert_same(actual, expected(images, *rest))


def test_only_some_images_need_gradients(device):
    images, *rest = job()
    tensors = [torch.tensor(a, device=device, requires_grad=i == 1) for i, a in enumerate(images)]
    in_torch(tensors, *rest).backward(torch.tensor(UPSTREAM, device=device))
    assert_same([tensors[1].grad.cpu().numpy()], [expected(images, *rest)[2]])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor(device):
    images, *rest = job()
    actual = trained(
        lambda leaves, *rest: in_torch(torch.nested.as_nested_tensor(leaves), *rest),
        device,
        images,
        *rest,
    )
    assert_same(actual, expected(images, *rest))


def test_the_module_takes_pil_images():
    arrays = [noise((n, 40, 3), "uint8") for n in (30, 55)]
    module = cupyops.torch.CropResize(16, resized=20, dtype=torch.float16, out_layout="NCHW")
    actual = module([*map(Image.fromarray, arrays)], flip=[True, False])
    planes = [each.transpose(2, 0, 1) for each in arrays]
    right = co.crop_resize(planes, 16, resized=20, dtype="float16", flip=[1, 0])
    np.testing.assert_array_equal(actual.numpy(), right, strict=True)


@pytest.mark.parametrize("held", ["tensors", "host tensors"])
def test_torch_compiles_one_graph_for_any_sizes(device, held):
    torch.compiler.reset()
    compiled = torch.compile(in_torch, fullgraph=True, dynamic=True, backend="aot_eager")
    for seed in (0, 1):
        images, *rest = job(seed)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            actual = trained(compiled, device, images, *[HELD[held](a, device) for a in rest])
        assert_same(actual, expected(images, *rest))


def test_meta_tensors():
    images, *rest = job()
    result = in_torch([torch.tensor(each, device="meta") for each in images], *rest)
    assert (result.shape, result.device.type) == (UPSTREAM.shape, "meta")


def views_and_copies():
    """Two calls in which the boxes and the second image differ."""
    (a, b, c), boxes, flips = job()
    calls = [([a, b, c], boxes, flips), ([a, 1 - b, c], np.tile([0, 0, 2, 3], (3, 1)), flips)]
    stacked = [a, np.stack([b, 1 - b]), c], np.stack([call[1] for call in calls]), flips
    return stacked, [*map(np.stack, zip(*[expected(*call) for call in calls], strict=True))]


def test_torch_vmap(device):
    def with_gradients(images, boxes, flips):
        result, pullback = torch.func.vjp(lambda images: in_torch(images, boxes, flips), images)
        return result, *pullback(torch.tensor(UPSTREAM, device=device))[0]

    inputs, right = views_and_copies()
    tensors = jax.tree.map(lambda array: torch.tensor(array, device=device), inputs)
    actual = torch.vmap(with_gradients, ([None, 0, None], 0, None))(*tensors)
    assert_same([each.cpu().numpy() for each in actual], right)


def jax_gradients(images, boxes, flips):
    result, pullback = jax.vjp(lambda images: in_jax(images, boxes, flips), images)
    return result, *pullback(jnp.asarray(UPSTREAM))[0]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_jax(jax_device, transform):
    actual = transform(jax_gradients)(*jax.device_put(job(), jax_device))
    assert_same([*map(np.asarray, actual)], expected(*job()))


def test_jax_vmap(jax_device):
    inputs, right = views_and_copies()
    mapped = jax.vmap(jax_gradients, ([None, 0, None], 0, None))
    assert_same([*map(np.asarray, mapped(*jax.device_put(inputs, jax_device)))], right)


def test_jax_clips_traced_boxes(jax_device):
    images = jax.device_put(noise((1, 1, 20, 30)), jax_device)
    actual = jax.jit(lambda b: cupyops.jax.crop_resize(images, 5, boxes=b))(np.array([[-4, 9] * 2]))
    assert_same(
        [np.asarray(actual)], [co.crop_resize(noise((1, 1, 20, 30)), 5, boxes=[[0, 9, 1, 9]])]
    )


def test_jax_refuses_float64_without_x64():
    with pytest.raises(TypeError, match="jax_enable_x64"):
        cupyops.jax.crop_resize(jnp.zeros((1, 1, 9, 9)), 5, dtype="float64")


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 300])
def test_a_captured_step_follows_its_boxes(count):
    images, boxes = random_images(np.random.default_rng(0), count, 60, 3, "float32")
    leaves = [torch.tensor(each, device="cuda", requires_grad=True) for each in images]
    there, flips = (torch.zeros(n, dtype=int, device="cuda") for n in ((count, 4), count))

    def step():
        result = in_torch(leaves, there, flips)
        return result.detach(), *torch.autograd.grad(result, leaves, result)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = step()
    there.copy_(torch.tensor(boxes))
    flips[::2] = 1
    graph.replay()
    assert all(map(torch.equal, outputs, step()))


@pytest.mark.gpu
def test_a_long_list_does_not_wait(cupy):
    images, boxes = random_images(np.random.default_rng(0), 4096, 12)
    there = [*map(cupy.asarray, images)]
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as slow:
        co.crop_resize(there, 5, boxes=boxes, layout="HWC")
        with torch.cuda.stream(torch.cuda.ExternalStream(slow.ptr)):
            torch.cuda._sleep(2_000_000_000)
        actual = co.crop_resize(there, 5, boxes=boxes, layout="HWC")
        assert not slow.done
        np.testing.assert_array_equal(
            actual.get(), co.crop_resize(images, 5, boxes=boxes, layout="HWC")
        )
