"""Shapes, channels, windows, types, layouts, strides and the forms of a sigma."""

import numpy as np
import pytest
from PIL import Image

import cupyops as co
from cupyops.ops.bilateral import BILATERAL
from cupyops.ops.bilateral.call import Options
from cupyops.runtime.spec import dense
from tests import backends
from tests.images import VIEWS, noise, noise_pair, relative_error
from tests.ops.bilateral.oracle import assert_matches_definition

# x's shape, the guide's channels (None if x guides itself), sigma_spatial and radius.
CASES = {
    "volume": ((2, 1, 17, 18, 35), 1, (1.1, 1.2, 1.3), None),
    "own volume": ((1, 1, 9, 17, 33), None, 1.1, None),
    "thin volume": ((1, 1, 20, 35, 3), 1, (0.6, 1.5, 2.5), None),
    "slice": ((2, 1, 40, 37, 1), 1, 1.1, None),
    "rgb": ((2, 3, 35, 67), None, (2.0, 1.0), None),
    "many under few": ((1, 7, 19, 34), 2, 1.0, None),
    "few under many": ((1, 1, 10, 34), 7, 1.0, 2),
    "spectrum": ((1, 32, 10, 34), None, 1.0, 1),
    "signal": ((3, 2, 300), 1, 3.0, None),
    "radius 32": ((1, 1, 45, 70), 1, 12.0, 32),
    "radius 12": ((1, 1, 5, 14, 16), 1, 5.0, 12),
    "no neighbours in x": ((1, 1, 20, 20), 1, 1.0, (2, 0)),
}


@pytest.mark.sweep(5)
@pytest.mark.parametrize(("shape", "guides", "spatial", "radius"), CASES.values(), ids=CASES)
def test_shapes_channels_and_windows(backend, shape, guides, spatial, radius):
    images = [noise(shape), *([noise((shape[0], guides, *shape[2:]), seed=1)] if guides else [])]
    range_ = 0.25 * (guides or shape[1]) ** 0.5
    options = {"radius": radius, "layout": f"NC{'DHW'[2 - len(shape) :]}"}
    assert_matches_definition(backend, [*map(backend.put, images)], spatial, range_, **options)


@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 2, 33), (2, 31, 32), (1, 65, 17), (1, 32, 64)])
def test_sizes_around_a_tile(backend, shape):
    images = [*map(backend.put, noise_pair(shape))]
    assert_matches_definition(backend, images, 1.0, 0.3, layout="NHW")


@pytest.mark.parametrize("wrt", [(0,), (1,), (2,), (3,), (3, 0)])
def test_each_gradient_alone(backend, wrt):
    assert_matches_definition(backend, [*map(backend.put, noise_pair((20, 40)))], 1.0, 0.3, wrt)


@pytest.mark.parametrize(("radius", "dtype"), [(3, "float32"), (32, "float32"), (32, "float64")])
def test_the_sigmas_alone_along_one_axis(backend, radius, dtype):
    """Only in float64 is the row too long to unroll."""
    images = [backend.put(each.astype(dtype)) for each in noise_pair((2, 3, 300))]
    assert_matches_definition(backend, images, radius / 2, 0.3, (2, 3), radius=radius, layout="NCW")


def test_only_the_wanted_gradients_are_computed(emulator, monkeypatch):
    x, guide = map(backends.on_emulator(emulator, monkeypatch).put, noise_pair((20, 40)))
    co.vjp(co.joint_bilateral, x, guide, 1.0, 0.3)[1](x)
    assert [launch.kernel.name for launch in emulator.launched] == [
        "bilateral",
        "bilateral_backward",
    ]
    settings = emulator.launched[1].kernel.settings
    assert [key for key, value in settings if key.startswith("FOR_") and value] == ["FOR_X"]


@pytest.mark.parametrize(
    ("x_type", "guide_type", "wrt"),
    [
        ("float16", "bfloat16", None),
        ("bfloat16", None, None),
        ("float32", "float64", None),
        ("float32", "uint8", (0, 2, 3)),
    ],
)
def test_types(backend, x_type, guide_type, wrt):
    images = [noise((20, 40), x_type), *([noise((20, 40), guide_type, 1)] if guide_type else [])]
    range_ = 60 if guide_type == "uint8" else 0.3
    assert_matches_definition(backend, [*map(backend.put, images)], 1.0, range_, wrt)


@pytest.mark.parametrize(
    ("dtype", "guide_type"), [("uint8", None), ("uint16", "float64"), ("int16", None)]
)
def test_integers_are_rounded_back(backend, dtype, guide_type):
    x = noise((20, 40), dtype) - np.array(1024 * (dtype == "int16"), dtype)
    images = [x, *([x.astype(guide_type)] if guide_type else [])]
    function, range_ = co.joint_bilateral if guide_type else co.bilateral, int(x.max()) // 4
    result = backend.get(function(*map(backend.put, images), 1, range_))
    assert result.dtype == dtype
    assert np.abs(result - co.bilateral(x.astype(np.float64), 1, range_)).max() < 0.501


@pytest.mark.parametrize("layout", ["NHWC", "HWC", "CHW"])
def test_layouts(backend, layout):
    x, guide = noise((1, 3, 20, 35)), noise((1, 2, 20, 35), seed=1)
    expected = np.einsum(f"NCHW->{layout}", co.joint_bilateral(x, guide, (0.7, 1), 0.3))
    images = [backend.put(np.einsum(f"NCHW->{layout}", image)) for image in (x, guide)]
    result = co.joint_bilateral(*images, (0.7, 1), 0.3, layout=layout)
    assert relative_error(backend.get(result), expected) < 1e-6


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_gives_the_bits_of_its_copy(backend, view):
    """Each of x, the guide and the upstream gradient in turn has other strides than the rest."""
    views = [view(backend.put(noise((3, 3, 30, 41), seed=i)))[:2, :2] for i in range(3)]
    copies = [backend.put(backend.get(each)) for each in views]

    def run(x, guide, upstream):
        result, pullback = co.vjp(co.joint_bilateral, x, guide, 1, 0.4, wrt=(0, 1), layout="NCHW")
        return [backend.get(each) for each in (result, *pullback(upstream))]

    expected = run(*copies)
    for i in range(3):
        np.testing.assert_array_equal(run(*copies[:i], views[i], *copies[i + 1 :]), expected)


def test_a_part_needs_only_its_region(backend):
    x = noise((1, 1, 40, 80))
    part = (range(1), range(1), range(2, 21), range(37, 50))
    specs = [dense(x.shape, "float32"), *[dense((), "float64")] * 2]
    region = BILATERAL.region(specs, Options((3,)), part)
    assert region[2:] == (range(24), range(34, 53))
    whole = backend.get(co.bilateral(backend.put(x), 1.2, 0.3))
    tile = backend.get(co.bilateral(backend.put(x[np.ix_(*region)]), 1.2, 0.3))
    np.testing.assert_array_equal(tile[..., 2:21, 3:16], whole[np.ix_(*part)])


def test_the_forms_of_a_sigma(backend):
    x, guide = map(backend.put, noise_pair((20, 40)))

    def run(spatial, range_):
        result, pullback = co.vjp(co.joint_bilateral, x, guide, spatial, range_, wrt=(2, 3))
        return backend.get(result), *pullback(x)

    expected, *right = run((0.75, 1), 0.5)
    spatial, range_ = np.float32([0.75, 1]), np.float32([0.5])
    on_device = backend.put(spatial)
    for sigmas, signs in [
        ((spatial, range_), 1),
        (([np.float32(-0.75), -1], -0.5), -1),
        ((on_device, backend.put(range_)), 1),
        ((backend.put(np.float32([1, 7, 0.75]))[::-2], 0.5), 1),
        (((on_device[:1], 1), range_), 1),
    ]:
        result, *gradients = run(*sigmas)
        np.testing.assert_array_equal(result, expected)
        for sigma, gradient, value in zip(sigmas, gradients, right, strict=True):
            if hasattr(sigma, "shape"):
                assert (type(gradient), gradient.dtype) == (type(sigma), sigma.dtype)
                assert gradient.shape == sigma.shape
            np.testing.assert_allclose(gradient.tolist(), signs * value, rtol=1e-6)


def test_a_new_value_compiles_only_for_a_new_window(emulator, monkeypatch):
    x = backends.on_emulator(emulator, monkeypatch).put(noise((20, 40)))
    for sigma in (0.5, 0.9, 1, 1.1, 1.2, 1.39):
        for range_ in (sigma, emulator.put(np.float32(sigma))):
            co.bilateral(x, sigma, range_)
    assert len({launch.kernel for launch in emulator.launched}) == 2


def test_the_result_may_be_changed_before_its_pullback(backend):
    x = backend.put(noise((20, 40)))
    result, pullback = co.vjp(co.bilateral, x, 1, 0.3, wrt=(0, 1, 2))
    before = backend.get(pullback(1)[0])
    result *= 0
    np.testing.assert_array_equal(backend.get(pullback(1)[0]), before)


def test_an_empty_batch(backend):
    x = backend.put(np.zeros((0, 1, 8, 8), np.float32))
    result, pullback = co.vjp(co.bilateral, x, (1, 1), 0.3, wrt=(0, 1, 2))
    gradient, spatial, range_ = pullback(result)
    assert result.shape == gradient.shape == x.shape
    assert (spatial.tolist(), range_.tolist()) == ([0, 0], 0)


def test_a_colour_picture():
    pixels = noise((20, 30, 3), "uint8")
    expected = co.bilateral(pixels, 1, 40, layout="HWC")
    np.testing.assert_array_equal(co.bilateral(Image.fromarray(pixels), 1, 40), expected)
