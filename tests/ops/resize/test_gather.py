"""The modes that read few pixels: labels of any type, and plain interpolation that shrinks."""

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import cupyops as co
import cupyops.dask
import cupyops.jax
import cupyops.torch
from tests import backends
from tests.images import noise
from tests.ops.resize.test_options import assert_matches_definition
from tests.ops.resize.test_pillow import pillow

INTEGERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def random_bits(shape, dtype):
    size = np.dtype(dtype).itemsize
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (*shape, size), "u1")
    return bits.view(dtype)[..., 0]


def pillows_picks(shape, size):
    """The flat index of the pixel that Pillow's nearest takes for each output."""
    return pillow(np.arange(np.prod(shape), dtype="i4").reshape(shape), size, "nearest")


@pytest.mark.parametrize("dtype", [*INTEGERS, "float16", "float32", "float64", "complex64"])
def test_nearest_keeps_every_bit(backend, dtype):
    labels = random_bits((2, 23, 31, 3), dtype)
    for size in ((9, 50), (23, 7), (23, 31)):
        actual = backend.get(co.resize(backend.put(labels), size, mode="nearest", layout="NHWC"))
        expected = labels.reshape(2, -1, 3)[:, pillows_picks((23, 31), size)]
        assert (actual.dtype, actual.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "int64"])
def test_labels_in_torch(device, dtype):
    labels = torch.tensor(random_bits((1, 2, 23, 31), dtype), device=device)
    places = torch.arange(23.0 * 31).view(1, 1, 23, 31)
    for mode in ("nearest", "nearest-exact"):
        picks = torch.nn.functional.interpolate(places, (40, 9), mode=mode)[0, 0].long()
        actual = cupyops.torch.interpolate(labels, (40, 9), mode=mode)
        assert torch.equal(actual.cpu(), labels.cpu().flatten(2)[..., picks])


def test_labels_in_other_containers():
    labels = random_bits((23, 31), "int32")
    expected = labels.ravel()[pillows_picks((23, 31), (40, 9))]
    for resize in (cupyops.jax.resize, cupyops.dask.resize):
        np.testing.assert_array_equal(resize(labels, (40, 9), mode="nearest"), expected)
    np.testing.assert_array_equal(
        co.resize(labels.astype(">i4"), (40, 9), mode="nearest"), expected
    )
    eighths = noise((23, 31)).astype(ml_dtypes.float8_e4m3fn)
    assert co.resize(eighths, 46, mode="nearest").dtype == eighths.dtype


@pytest.mark.parametrize("mode", ["1", "P", "I"])
def test_labels_in_pictures(mode):
    image = Image.frombytes(mode, (31, 23), np.random.default_rng(0).bytes(4 * 31 * 23))
    for resize in (co.resize, cupyops.dask.resize):
        actual = resize(image, (40, 9), mode="nearest")
        np.testing.assert_array_equal(actual, image.resize((9, 40), Image.Resampling.NEAREST))


def test_what_nearest_does_not_take():
    with pytest.raises(TypeError, match=r'int64.* labels, which need mode="nearest"'):
        co.resize(np.ones((9, 9), "int64"), 4)
    with pytest.raises(TypeError, match="x has type complex128"):
        co.resize(np.ones((9, 9), "complex128"), 4, mode="nearest")
    with pytest.raises(TypeError, match="x has type bool, which has no gradient"):
        co.vjp(co.resize, np.ones((9, 9), bool), 4, mode="nearest")


@pytest.mark.parametrize(
    ("length", "size"),
    [(60_000, 7000), (40_000, 60_000), (65_536, 32_768), (7, 21_000), (99_991, 3)],
)
def test_pillows_sum_of_steps_along_a_long_axis(backend, length, size):
    """Its rounding decides the ties, of which these ratios have many."""
    actual = co.resize(backend.put(np.arange(length, dtype="int32")), size, mode="nearest")
    np.testing.assert_array_equal(backend.get(actual), pillows_picks((1, length), (1, size))[0])


@settings(max_examples=60)
@given(
    sides=st.tuples(*[st.integers(8, 70)] * 2, st.integers(4, 9)),
    size=st.tuples(*[st.integers(1, 9)] * 2, st.integers(1, 2)),
    layout=st.sampled_from(["NCW", "NWC", "CHW", "NHWC", "DHW"]),
    options=st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["bilinear", "bicubic"]),
            "align_corners": st.booleans(),
            "first_pass": st.sampled_from(["horizontal", "vertical"]),
        }
    ),
)
def test_plain_shrinking(backend, sides, size, layout, options):
    lengths, sizes = dict(zip("WHD", sides, strict=True)), dict(zip("WHD", size, strict=True))
    shape, size = [lengths.get(c, 3) for c in layout], [sizes[c] for c in layout if c in sizes]
    options |= {"antialias": False, "layout": layout}
    assert_matches_definition(backend, backend.put(noise(shape)), size, **options)
    image = noise(shape, "uint8")
    actual = co.resize(backend.put(image), size, **options)
    np.testing.assert_array_equal(backend.get(actual), co.resize(image, size, **options))


@pytest.mark.parametrize("factor", [0.3, 1.5, 2, 3, 4, 7.5, 8, 11])
def test_the_gradient_of_nearest(backend, factor):
    assert_matches_definition(
        backend, backend.put(noise((2, 11, 13))), scale_factor=factor, mode="nearest"
    )


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_nan_spoils_its_own_taps_only(backend, mode):
    """From 30 to 10, each output lies on an input, so its other taps have a weight of 0."""
    image, options = noise((30, 30)), {"mode": mode, "antialias": False}
    image[::4, ::5] = np.nan
    upstream = image[:10, :10]
    result, pullback = co.vjp(co.resize, backend.put(image), 10, **options)
    expected, expected_pullback = co.vjp(co.resize, image, 10, **options)
    np.testing.assert_allclose(backend.get(result), expected, atol=1e-6)
    gradient = backend.get(pullback(backend.put(upstream))[0])
    np.testing.assert_allclose(gradient, expected_pullback(upstream)[0], atol=1e-6)


@pytest.mark.parametrize("options", [{"mode": "nearest"}, {"antialias": False}])
def test_it_is_one_gather_each_way(emulator, monkeypatch, options):
    x = backends.on_emulator(emulator, monkeypatch).put(noise((3, 50, 60)))
    co.vjp(co.resize, x, (11, 12), **options)[1](1)
    assert [launch.kernel.name for launch in emulator.launched] == ["gather"] * 2


def test_a_size_may_be_any_array():
    x = noise((9, 9))
    for size in (jax.numpy.array([4, 5]), (jax.numpy.array(4), np.int8(5)), torch.tensor([4, 5])):
        for resize in (co.resize, cupyops.jax.resize, cupyops.dask.resize):
            assert resize(x, size).shape == (4, 5)
    assert cupyops.jax.resize(x, jax.numpy.array(4)).shape == (4, 4)
