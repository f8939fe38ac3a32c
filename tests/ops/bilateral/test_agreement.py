"""The filter against other implementations."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

import cupyops as co
from cupyops.ops.bilateral.call import default_radius
from tests.images import noise, relative_error
from tests.references import all_pairs_bilateral

DATA = Path(__file__).parents[2] / "data"


@pytest.mark.parametrize(
    ("name", "tolerance"), [("pow2", 1e-12), ("aniso", 1e-6), ("self_guided", 1e-6)]
)
def test_the_original_filter(backend, name, tolerance):
    data = np.load(DATA / f"jbf_{name}.npz")
    names = [key for key in ("input", "guide") if key in data]
    function = co.joint_bilateral if "guide" in data else co.bilateral
    sigmas = data["sigmas"]
    inputs = [*(backend.put(data[key]) for key in names), sigmas[:3], sigmas[3]]
    result, pullback = co.vjp(function, *inputs, wrt=tuple(range(len(inputs))), layout="NCDHW")
    *gradients, spatial, range_ = pullback(backend.put(data["grad_output"]))

    assert [2 * default_radius(sigma) + 1 for sigma in sigmas[:3]] == data["window"].tolist()
    assert relative_error(backend.get(result), data["output"]) < tolerance
    for key, gradient in zip(names, gradients, strict=True):
        assert relative_error(backend.get(gradient), data[f"grad_{key}"]) < tolerance
    np.testing.assert_allclose([*spatial, range_], data["grad_sigmas"], rtol=tolerance)


@pytest.mark.parametrize(
    ("shape", "guides", "spatial", "radii"),
    [
        ((2, 2, 30), 1, [1.5], (4,)),
        ((2, 3, 9, 12), 2, [0.8, -2.0], (2, 5)),
        ((1, 1, 3, 4), 3, [3.0], (6, 6)),
        ((2, 2, 5, 6, 7), 3, [1.0, 0.7, 2.0], (2, 0, 3)),
    ],
)
@pytest.mark.parametrize("joint", [True, False])
def test_the_definition_against_autograd(shape, guides, spatial, radii, joint):
    images = [noise(shape, "float64"), noise((shape[0], guides, *shape[2:]), "float64", 1)]
    inputs = [*images[: 1 + joint], np.array(spatial), np.array(-0.4)]
    upstream = noise(shape, "float64", 2) - 0.5
    tensors = [torch.tensor(array, requires_grad=True) for array in inputs]
    expected = all_pairs_bilateral(tensors[0], *tensors[-3:], radii)
    expected.backward(torch.tensor(upstream))

    function = co.joint_bilateral if joint else co.bilateral
    options = {"radius": radii, "layout": f"NC{'DHW'[-len(radii) :]}"}
    result, pullback = co.vjp(function, *inputs, wrt=tuple(range(len(inputs))), **options)
    assert relative_error(result, expected.detach().numpy()) < 1e-13
    for gradient, tensor in zip(pullback(upstream), tensors, strict=True):
        assert relative_error(gradient, tensor.grad.numpy()) < 1e-12


@pytest.mark.parametrize("sigma_range", [1e6, 1e30])
def test_a_wide_range_gives_a_gaussian_blur(backend, sigma_range):
    x = noise((1, 1, 20, 40))

    def blur(image):
        return ndimage.gaussian_filter(image, 1.2, mode="constant", radius=3, axes=(2, 3))

    result = co.bilateral(backend.put(x), 1.2, sigma_range)
    np.testing.assert_allclose(backend.get(result), blur(x) / blur(np.ones_like(x)), atol=1e-6)


def test_the_default_window_follows_the_product_in_float32():
    steps = np.arange(1, 130, dtype=np.float32) / np.float32(5)
    near = [np.nextafter(steps, side) for side in (np.float32(0), np.float32(99))]
    sigmas = [*np.concatenate([steps, *near]).tolist(), *(np.arange(1, 130) / 5), -2.0, 1e-9]
    for sigma in sigmas:
        width = max(int(np.ceil(np.float32(5) * np.float32(abs(sigma)))) | 1, 5)
        assert 2 * default_radius(sigma) + 1 == width
