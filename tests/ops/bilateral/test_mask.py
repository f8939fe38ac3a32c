"""The bilateral filters on images with holes."""

import numpy as np
import pytest
import torch

import cupyops as co
import cupyops.torch
from tests.images import noise, relative_error
from tests.references import all_pairs_bilateral, with_gradients

SIGMAS = np.array(1.3), np.array(0.4)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("shape", [(2, 6, 9, 37), (1, 1, 4, 5, 9)], ids=["images", "volume"])
@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("bad", [0.5, np.nan, np.inf])
def test_holes_add_nothing_and_keep_their_value(backend, shape, joint, bad):
    mask = noise((shape[0], *shape[2:]), seed=2) > 0.3
    known = torch.tensor(mask)[:, None]
    images = [noise(shape, "float64", seed) for seed in range(1 + joint)]

    def formula(x, *others):
        """A guide that is far from all others takes a pixel out of their windows."""
        *guide, spatial, range_ = others
        apart = torch.where(known, (guide or [x])[0], 1e3)
        return torch.where(
            known, all_pairs_bilateral(x, apart, spatial, range_, [2] * (x.ndim - 2)), x
        )

    upstream = noise(shape, "float64", 3)
    value, *gradients = with_gradients(formula, [*images, *SIGMAS], upstream)
    holed = [backend.put(np.where(known, image, bad)) for image in images]
    function, wrt = co.joint_bilateral if joint else co.bilateral, tuple(range(3 + joint))
    options = {
        "mask": backend.put(mask),
        "radius": 2,
        "wrt": wrt,
        "layout": f"NC{'DHW'[2 - len(shape) :]}",
    }
    result, pullback = co.vjp(function, *holed, *map(backend.put, SIGMAS), **options)
    np.testing.assert_allclose(backend.get(result), np.where(known, value, bad), atol=1e-12)
    for actual, right in zip(pullback(backend.put(upstream)), gradients, strict=True):
        assert relative_error(backend.get(actual), right) < 1e-10


@pytest.mark.parametrize("dtype", ["uint16", "float32", "float16"])
def test_a_depth_map_under_a_photograph(backend, dtype):
    depth, photo = noise((30, 45, 1), dtype), noise((30, 45, 3), "uint8", 1)
    depth[5:20, 10:25] = 0
    mask, options = depth[..., 0] > 0, {"sigma_spatial": 1.5, "sigma_range": 90, "layout": "HWC"}
    arrays = map(backend.put, (depth, photo))
    actual = backend.get(co.joint_bilateral(*arrays, mask=backend.put(mask), **options))
    expected = co.joint_bilateral(depth.astype("f8"), photo, mask=mask, **options)
    assert actual.dtype == dtype
    assert not actual[~mask].any()
    np.testing.assert_allclose(
        actual, expected, atol={"uint16": 0.53, "float16": 5e-4}.get(dtype, 1e-6)
    )


def test_the_layers_take_a_mask():
    x = torch.tensor(noise((2, 1, 9, 14)))
    layer, mask = cupyops.torch.JointBilateralFilter2d(1, 1, 0.5), x > 0.3
    expected = cupyops.torch.bilateral(x, 1, 0.5, mask=mask)
    torch.testing.assert_close(layer(x, x, mask), expected)
    torch.testing.assert_close(cupyops.torch.BilateralFilter2d(1, 1, 0.5)(x, mask=mask), expected)
    assert not torch.allclose(layer(x, x), expected)


def test_bad_masks(backend):
    x = backend.put(noise((3, 20, 30)))
    with pytest.raises(TypeError, match=r"mask has type float32.* Pass booleans"):
        co.bilateral(x, 1, 1, mask=x[0])
    with pytest.raises(ValueError, match=r"does not broadcast to one channel of x, \(1, 20, 30\)"):
        co.bilateral(x, 1, 1, mask=backend.put(np.ones(x.shape, bool)))
