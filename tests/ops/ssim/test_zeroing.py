"""The loss as splatting trainers write it: a mask that zeroes the images, and the two terms."""

import numpy as np
import pytest
import torch

import cupyops as co
from tests.images import noise, noise_pair, relative_error
from tests.ops.ssim.oracle import assert_matches_definition
from tests.references import sliced_ssim, with_gradients


def scores(x, y, padding="same"):
    return sliced_ssim(x, y, [5] * (x.ndim - 2), [1.5] * (x.ndim - 2), padding)


def test_the_loss_of_a_splatting_trainer(backend):
    render, photo = noise_pair((2, 24, 41, 3), "float64")
    mask = noise((2, 24, 41)) > 0.3
    kept = torch.tensor(mask)

    def terms(x, y):
        zeroed = ((image * kept[..., None]).permute(0, 3, 1, 2) for image in (x, y))
        l1, score = (x[kept] - y[kept]).abs().mean(), scores(*zeroed, "valid").mean()
        return torch.stack([0.8 * l1 + 0.2 * (1 - score), l1, score])

    options = {"masking": "zero", "padding": "valid", "window": 5, "terms": True, "layout": "NHWC"}
    images = map(backend.put, (render, photo))
    values, gradients = co.value_and_grad(
        co.l1_ssim_loss, *images, wrt=(0, 1), mask=backend.put(mask), **options
    )
    expected, *by_images = with_gradients(terms, (render, photo), [1.0, 0, 0])
    np.testing.assert_allclose(list(map(backend.get, values)), expected, rtol=1e-12)
    for actual, right in zip(gradients, by_images, strict=True):
        assert relative_error(backend.get(actual), right) < 1e-10


@pytest.mark.sweep(6)
@pytest.mark.parametrize("shape", [(2, 2, 19, 37), (1, 2, 7, 9, 21)], ids=["images", "volumes"])
@pytest.mark.parametrize("function", [co.ssim, co.l1_ssim_loss])
@pytest.mark.parametrize("reduction", ["image", "none"])
@pytest.mark.parametrize("padding", ["same", "reflect"])
def test_weights_that_multiply_the_images(backend, shape, function, reduction, padding):
    images, mask = noise_pair(shape, "float64"), (noise(shape, "float64", 2) - 0.2).clip(0)
    weights = torch.tensor(mask)

    def formula(x, y):
        score, l1 = scores(x * weights, y * weights, padding), weights * (x - y).abs()
        if reduction == "image":
            score, l1 = score.flatten(1).mean(1), l1.flatten(1).sum(1) / weights.flatten(1).sum(1)
        return score if function is co.ssim else 0.8 * l1 + 0.2 * (1 - score)

    options = {"masking": "zero", "window": 5, "reduction": reduction, "padding": padding}
    x, y, options["mask"] = map(backend.put, (*images, mask))
    result, pullback = co.vjp(function, x, y, wrt=(0, 1), **options)
    upstream = noise(result.shape, "float64", 3)
    expected = with_gradients(formula, images, upstream)
    actual = function(x, y, **options), result, *pullback(backend.put(upstream))
    for each, right in zip(actual, [expected[0], *expected], strict=True):
        assert relative_error(backend.get(each), right) < 1e-10


@pytest.mark.parametrize("layout", ["CHW", "DHW"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -9999])
def test_what_lies_under_the_mask_does_not_count(backend, layout, bad):
    x, y = noise_pair((3, 20, 30))
    mask = noise(x.shape, seed=2) > 0.4
    options = {"mask": backend.put(mask), "masking": "zero", "layout": layout, "data_range": 1}
    outcomes = []
    for images in ((x, y), [np.where(mask, image, np.float32(bad)) for image in (x, y)]):
        value, (gradient,) = co.value_and_grad(
            co.l1_ssim_loss, *map(backend.put, images), **options
        )
        outcomes.append([backend.get(each).tobytes() for each in (value, gradient)])
    assert outcomes[0] == outcomes[1]
    assert not backend.get(gradient)[~mask].any()


def test_data_far_from_zero_beside_a_hole(backend):
    x, y = (1000 + image for image in noise_pair((40, 60)))
    mask = np.arange(60) < np.full((40, 1), 35)
    options = {"masking": "zero", "data_range": 1, "padding": "valid", "reduction": "none"}
    actual = co.ssim(backend.put(x), backend.put(y), mask=backend.put(mask), **options)
    expected = co.ssim(x.astype("f8"), y.astype("f8"), mask=mask, **options)
    np.testing.assert_allclose(backend.get(actual), expected, atol=2e-4)


@pytest.mark.parametrize(("masking", "score"), [("zero", 1), ("weight", 0)])
def test_an_empty_mask(backend, masking, score):
    x, y, mask = map(backend.put, (*noise_pair((20, 30)), np.zeros((20, 30), bool)))
    options = {"mask": mask, "masking": masking}
    values, (gradient,) = co.value_and_grad(co.l1_ssim_loss, x, y, terms=True, **options)
    assert list(map(backend.get, values)) == [0, 0, score]
    assert backend.get(co.ssim(x, y, **options)) == score
    assert not backend.get(gradient).any()


def test_zeroing_with_no_mask_changes_nothing(backend):
    x, y = map(backend.put, noise_pair((20, 30)))
    assert backend.get(co.ssim(x, y, masking="zero")) == backend.get(co.ssim(x, y))


@pytest.mark.sweep(4)
@pytest.mark.parametrize("layout", ["NCHW", "NDHW"])
@pytest.mark.parametrize("reduction", ["mean", "image"])
@pytest.mark.parametrize("masking", [None, "weight", "zero"])
def test_the_terms_are_those_of_separate_calls(backend, layout, reduction, masking):
    x, y = backend.put(noise((2, 6, 20, 30))), backend.put(noise((2, 6, 20, 30), "uint8", 1))
    options = {"layout": layout, "reduction": reduction, "window": 5, "padding": "valid"}
    if masking:
        options |= {"masking": masking, "mask": backend.put(noise(x.shape, seed=2) > 0.3)}
    apart = [co.l1_ssim_loss(x, y, ssim_weight=w, **options) for w in (0.2, 0)]
    apart.append(co.ssim(x, y, **options))
    with_gradient, pullback = co.vjp(co.l1_ssim_loss, x, y, terms=True, **options)
    for together in (co.l1_ssim_loss(x, y, terms=True, **options), with_gradient):
        for actual, expected in zip(together, apart, strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(backend.get(actual), backend.get(expected), atol=3e-7)
    (expected,) = co.vjp(co.l1_ssim_loss, x, y, **options)[1](1)
    np.testing.assert_array_equal(backend.get(pullback(1)[0]), backend.get(expected))


def test_a_map_has_no_terms():
    with pytest.raises(ValueError, match='terms=True gives two means, so reduction must be "mean"'):
        co.l1_ssim_loss(*noise_pair((20, 30)), terms=True, reduction="none")


@pytest.mark.parametrize(("layout", "axis"), [("NCHW", 1), ("NHWC", 3), ("NTCHW", 2), ("NCW", 1)])
def test_a_mask_without_channels(backend, layout, axis):
    shape = [{"N": 2, "T": 2, "C": 3, "H": 13, "W": 17}[letter] for letter in layout]
    x, y = map(backend.put, noise_pair(shape))
    mask = noise(np.delete(shape, axis), seed=2) > 0.3
    without, kept = (
        backend.get(co.ssim(x, y, mask=backend.put(each), layout=layout, reduction="image"))
        for each in (mask, np.expand_dims(mask, axis))
    )
    np.testing.assert_array_equal(without, kept)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("mask_type", ["uint8", "float16"])
def test_other_types(backend, dtype, mask_type):
    x, y = backend.put(noise((30, 140, 3), dtype)), backend.put(noise((30, 140, 3), "uint8", 1))
    mask = backend.put((noise((30, 140), seed=2) > 0.3).astype(mask_type))
    options = {"mask": mask, "masking": "zero", "layout": "HWC"}
    assert_matches_definition(backend, x, y, function=co.l1_ssim_loss, **options)
