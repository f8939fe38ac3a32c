import numpy as np
import pytest
import torch

import cupyops as co
from tests.images import VIEWS, noise, noise_pair, relative_error
from tests.references import plain_mode_seeking

TOLERANCE = {"float64": 1e-12, "float32": 1e-6, "float16": 1e-3, "bfloat16": 8e-3}
FORMS = ["sample", "batch"]


def assert_matches_torch(backend, inputs, wrt=(0, 1, 2, 3), **options):
    tensors = [torch.tensor(backend.get(a).astype(np.float64), requires_grad=True) for a in inputs]
    expected = plain_mode_seeking(*tensors, **options)
    (-300 * expected).backward()
    value, pullback = co.vjp(co.mode_seeking_loss, *inputs, wrt=wrt, **options)
    assert value.dtype == ("float64" if any(a.dtype == "float64" for a in inputs) else "float32")
    assert value == co.mode_seeking_loss(*inputs, **options)
    assert (
        relative_error(backend.get(value), expected.detach().numpy()) < TOLERANCE[value.dtype.name]
    )
    for i, gradient in zip(wrt, pullback(-300), strict=True):
        assert gradient.dtype == inputs[i].dtype
        error = relative_error(backend.get(gradient), tensors[i].grad.numpy())
        assert error < TOLERANCE[gradient.dtype.name]


def inputs_of(backend, image_shape, latent_shape, dtypes=("float32",) * 4):
    shapes = (image_shape, image_shape, latent_shape, latent_shape)
    return [
        backend.put(noise(*each, seed))
        for seed, each in enumerate(zip(shapes, dtypes, strict=True))
    ]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("images", "latents"),
    [
        ((4, 3, 33, 31), (4, 8)),
        ((1, 3, 200, 150), (1, 300)),
        ((1100, 5), (1100,)),
        ((3, 2, 3, 4, 5, 6), (3, 2, 1, 1)),
    ],
)
def test_agrees_with_torch(backend, images, latents, form):
    assert_matches_torch(backend, inputs_of(backend, images, latents), form=form, eps=0.1)


def test_teams_that_take_several_pieces(backend, monkeypatch):
    monkeypatch.setattr("cupyops.ops.walk._MOST_PARTIALS", 8)
    assert_matches_torch(backend, inputs_of(backend, (3, 2999), (3, 700)))


@pytest.mark.parametrize("wrt", [(0,), (1,), (3,), (2, 1)])
def test_some_gradients(backend, wrt):
    assert_matches_torch(backend, inputs_of(backend, (2, 3, 9, 9), (2, 4)), wrt)


@pytest.mark.parametrize(
    ("dtypes", "wrt"),
    [
        (("float16", "bfloat16", "float32", "float32"), (0, 1)),
        (("float32", "float32", "float64", "float64"), (0, 3)),
        (("uint8", "uint8", "float32", "float32"), (2,)),
    ],
)
def test_types(backend, dtypes, wrt):
    assert_matches_torch(backend, inputs_of(backend, (2, 3, 9, 9), (2, 4), dtypes), wrt)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(backend, view, form):
    a, b = (view(backend.put(image)) for image in noise_pair((3, 3, 30, 41)))
    latents = inputs_of(backend, (1,), (len(a), 4))[2:]
    assert_matches_torch(backend, [a, b, *latents], form=form)
    assert_matches_torch(backend, [a, backend.put(backend.get(b)), *latents], form=form)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("eps", [1e-5, 0])
def test_equal_latents_and_equal_images_give_zero(backend, form, eps):
    image, _, z, _ = inputs_of(backend, (2, 3, 9, 9), (2, 4))
    inputs, options = (image, image, z, z), {"eps": eps, "form": form}
    value, gradients = co.value_and_grad(co.mode_seeking_loss, *inputs, wrt=(0, 1, 2, 3), **options)
    assert value == 0
    assert not any(backend.get(gradient).any() for gradient in gradients)


@pytest.mark.parametrize("form", FORMS)
def test_a_collapsed_generator(backend, form):
    image, _, z1, z2 = inputs_of(backend, (2, 3, 9, 9), (2, 4))
    value, (gradient,) = co.value_and_grad(co.mode_seeking_loss, image, image, z1, z2, form=form)
    distance = 1 if form == "batch" else float(abs(z1 - z2).mean())
    assert float(value) == pytest.approx(distance / 1e-5)
    assert not backend.get(gradient).any()


def test_each_kind_of_difference_has_its_own_slope(backend):
    a, b = backend.put(np.zeros((1, 4), "f4")), backend.put(np.ones((1, 4), "f4"))
    z = backend.put(np.array([[-3, 0, 2, np.nan]], "f4"))
    _, (first, second) = co.value_and_grad(co.mode_seeking_loss, a, b, z, a, wrt=(2, 3), eps=0)
    np.testing.assert_array_equal(backend.get(first), [[-0.25, 0, 0.25, np.nan]])
    np.testing.assert_array_equal(backend.get(second), [[0.25, 0, -0.25, np.nan]])


@pytest.mark.parametrize("form", FORMS)
def test_nan_in_gives_nan_out(backend, form):
    a, b, z, _ = inputs_of(backend, (2, 3, 9, 9), (2, 4))
    a[1, 2, 8, 8] = np.nan
    assert np.isnan(float(co.mode_seeking_loss(a, b, z, z, form=form)))


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 5), (2, 6), (2, 3), (2, 3)], {}, r"img1 has shape \(2, 5\) and img2 .* be equal"),
        ([(2, 5), (2, 5), (2, 3), (2, 1)], {}, r"z1 has shape \(2, 3\) and z2 .* be equal"),
        ([(2, 5), (2, 5), (4, 3), (4, 3)], {}, r"z1 has shape \(4, 3\). Their batch sizes"),
        ([(0, 5), (0, 5), (0, 3), (0, 3)], {}, "a mean of nothing"),
        ([(), (), (), ()], {}, "from 1 to 6 axes, with the batch first"),
        ([(2,)] * 4, {"eps": -1}, "eps=-1 must lie between 0"),
        ([(2,)] * 4, {"form": "mean"}, "form='mean' is not one of 'sample', 'batch'"),
    ],
)
def test_bad_input(backend, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        co.mode_seeking_loss(*[backend.put(np.ones(shape)) for shape in shapes], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(1, 3, 2048, 2049), (16, 3, 299, 299), (70000, 3, 8, 8)])
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_large_batches_and_large_samples(backend, shape, form):
    assert_matches_torch(backend, inputs_of(backend, shape, (shape[0], 16)), form=form)


@pytest.mark.gpu
def test_over_two_to_the_31_elements(cupy, much_memory):
    much_memory(12)
    a = cupy.zeros((1, 2**31 + 2**20), "bfloat16")
    a[0, -3:] = 1
    b, z = cupy.broadcast_to(a[:, :1], a.shape), cupy.ones((1, 4), "float32")
    value, (gradient,) = co.value_and_grad(co.mode_seeking_loss, a, b, z, 2 * z, eps=0)
    assert float(value) == pytest.approx(a.size / 3)
    tail = gradient[0, -4:].get().astype(np.float64)
    np.testing.assert_allclose(tail, np.array([0, 1, 1, 1]) * -a.size / 9, rtol=8e-3)
