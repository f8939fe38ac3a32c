"""A new `ssim_weight` or `data_range` compiles nothing, in torch or in JAX."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import cupyops as co
import cupyops.jax
import cupyops.torch
from tests.images import noise, noise_pair

IMAGES = noise_pair((2, 3, 19, 22))
SCHEDULE = [(0.1, 1.5), (0.2, 1.0), (0.35, 2.5), (1.0, 7.0), (0.0, 0.5)]

CALLS = {
    "loss": ("l1_ssim_loss", {}),
    "masked": ("l1_ssim_loss", {"padding": "valid", "reduction": "image", "mask": noise((19, 22))}),
    "map": ("l1_ssim_loss", {"reduction": "none"}),
    "volume": ("l1_ssim_loss", {"layout": "NDHW", "window": 3}),
    "ssim": ("ssim", {}),
    "ms_ssim": ("ms_ssim", {"window": 5, "weights": (0.4, 0.6)}),
}
every_call = pytest.mark.parametrize(("name", "options"), CALLS.values(), ids=CALLS)


def scheduled(module, name, options, x, y, weight, data_range):
    numbers = {"ssim_weight": weight} if name == "l1_ssim_loss" else {}
    return getattr(module, name)(x, y, data_range=data_range, **numbers, **options)


def assert_as_by_value(actual, expected):
    """`expected` had the numbers in its launches' structs."""
    for a, right in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, right, atol=1e-5 * np.abs(right).max())


def in_torch(function, x, y, numbers):
    result = function(x.requires_grad_(), y, *numbers)
    return [t.cpu().numpy() for t in (result.detach(), *torch.autograd.grad(result.sum(), x))]


@pytest.mark.sweep(3)
@every_call
def test_a_schedule_under_torch_compile(device, name, options):
    torch.compiler.reset()
    x, y = (torch.tensor(image, device=device) for image in IMAGES)
    given = {k: torch.tensor(v, device=device) if k == "mask" else v for k, v in options.items()}
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    function = partial(scheduled, cupyops.torch, name, given)
    compiled = torch.compile(lambda *a: function(*a), fullgraph=True, backend=counter)
    for numbers in SCHEDULE:
        assert_as_by_value(*[in_torch(f, x, y, numbers) for f in (compiled, function)])
    assert counter.frame_count <= 2


@pytest.mark.gpu
def test_a_schedule_under_reduce_overhead():
    torch.compiler.reset()
    x, y = (torch.tensor(image, device="cuda") for image in IMAGES)
    function = partial(scheduled, cupyops.torch, "l1_ssim_loss", {})
    compiled = torch.compile(lambda *a: function(*a), fullgraph=True, mode="reduce-overhead")
    for numbers in SCHEDULE * 2:
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_by_value(*[in_torch(f, x, y, numbers) for f in (compiled, function)])


def test_a_schedule_that_leaves_its_range_is_refused():
    torch.compiler.reset()
    x, y = map(torch.tensor, IMAGES)
    compiled = torch.compile(
        lambda w: cupyops.torch.l1_ssim_loss(x, y, ssim_weight=w), backend="aot_eager"
    )
    for weight in (0.5, 0.7):
        compiled(weight)
    with pytest.raises(Exception, match=r"ssim_weight=1\.5 must lie between 0 and 1"):
        compiled(1.5)


@pytest.mark.sweep(3)
@every_call
def test_traced_and_mapped_numbers_in_jax(backend, jax_device, name, options):
    x, y = jax.device_put(IMAGES, jax_device)

    def step(*numbers):
        function = partial(scheduled, cupyops.jax, name, options)
        result, pullback = jax.vjp(lambda x: function(x, y, *numbers), x)
        return result, *pullback(jax.numpy.ones_like(result))

    mapped, jitted = jax.vmap(step)(*np.float32(SCHEDULE).T), jax.jit(step)
    for i, numbers in enumerate(SCHEDULE):
        given = {"data_range": numbers[1]} | {
            k: backend.put(v) if k == "mask" else v for k, v in options.items()
        }
        given |= {"ssim_weight": numbers[0]} if name == "l1_ssim_loss" else {}
        result, pullback = co.vjp(getattr(co, name), *map(backend.put, IMAGES), **given)
        expected = [backend.get(array) for array in (result, *pullback(1))]
        assert_as_by_value(jitted(*numbers), expected)
        assert_as_by_value([each[i] for each in mapped], expected)


def test_a_new_number_compiles_nothing_outside_jit(caplog):
    cupyops.jax.l1_ssim_loss(*IMAGES, ssim_weight=0.5, data_range=2)
    with jax.log_compiles():
        result = cupyops.jax.l1_ssim_loss(*IMAGES, ssim_weight=0.6, data_range=3.5)
    assert "Compiling" not in caplog.text
    assert float(result) == pytest.approx(
        co.l1_ssim_loss(*IMAGES, ssim_weight=0.6, data_range=3.5), 1e-5
    )


def test_bad_numbers_in_jax():
    with pytest.raises(ValueError, match="ssim_weight=2 must lie between 0 and 1"):
        cupyops.jax.l1_ssim_loss(*IMAGES, ssim_weight=2)
    with pytest.raises(TypeError, match="data_range must be a Python or NumPy number"):
        cupyops.jax.ssim(*IMAGES, data_range=jax.numpy.ones(2))
    with pytest.raises(TypeError, match=r"no gradient.*stop_gradient"):
        jax.grad(lambda weight: cupyops.jax.l1_ssim_loss(*IMAGES, ssim_weight=weight))(0.5)
