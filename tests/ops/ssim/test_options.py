"""Every option, type, layout and stride gives the numbers of the definition in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyops as co
from cupyops.ops.ssim import SSIM
from cupyops.ops.ssim.call import Options
from cupyops.runtime.spec import dense
from tests.images import VIEWS, noise, noise_pair, relative_error
from tests.ops.ssim.oracle import assert_matches_definition

PADDINGS = ["same", "valid", "reflect"]
REDUCTIONS = ["mean", "image", "none"]


@pytest.mark.sweep(12)
@pytest.mark.parametrize("wrt", [(0,), (1,), (1, 0)])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("padding", PADDINGS)
def test_paddings_reductions_and_gradients(backend, padding, reduction, wrt):
    x, y = map(backend.put, noise_pair((2, 2, 43, 141)))
    assert_matches_definition(backend, x, y, wrt, padding=padding, reduction=reduction)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("window", "sigma", "padding", "dtype"),
    [
        (3, 0.8, "reflect", "float32"),
        (3, None, "valid", "float32"),
        (5, 1, "same", "float32"),
        (15, 2, "valid", "float32"),
        (33, 5, "same", "float32"),
        (33, None, "reflect", "float64"),
        (63, 9, "reflect", "float32"),
    ],
)
def test_windows(backend, window, sigma, padding, dtype):
    x, y = map(backend.put, noise_pair((3, 50, 91), dtype))
    assert_matches_definition(backend, x, y, (0, 1), window=window, sigma=sigma, padding=padding)


@pytest.mark.sweep(5)
@pytest.mark.parametrize("reduction", ["image", "none"])
@pytest.mark.parametrize(
    ("types", "data_range", "map_type"),
    [
        (("float16", "float16"), None, "float16"),
        (("bfloat16", "bfloat16"), None, "bfloat16"),
        (("float16", "float32"), None, "float32"),
        (("float32", "float64"), None, "float64"),
        (("float32", "uint8"), None, "float32"),
        (("uint8", "uint16"), None, "float32"),
        (("uint8", "uint8"), 300, "float32"),
        (("int16", "int16"), 4095, "float32"),
    ],
)
def test_types(backend, types, data_range, map_type, reduction):
    x, y = (backend.put(noise((2, 1, 25, 31), dtype, seed)) for seed, dtype in enumerate(types))
    options = {"data_range": data_range, "reduction": reduction}
    wrt = tuple(i for i, dtype in enumerate(types) if "float" in dtype)
    assert_matches_definition(backend, x, y, wrt, **options)
    scalar_type = "float64" if "float64" in types else "float32"
    assert co.ssim(x, y, **options).dtype.name == (map_type if reduction == "none" else scalar_type)


@pytest.mark.parametrize("data_range", [1e-12, 255, 1e12])
def test_scale_does_not_matter(backend, data_range):
    x, y = (backend.put(image * np.float32(data_range)) for image in noise_pair((24, 31)))
    assert_matches_definition(backend, x, y, data_range=data_range)


@pytest.mark.parametrize("layout", ["HW", "CHW", "HWC", "NHW", "NCHW", "nhwc"])
def test_layouts(backend, layout):
    sizes = {"N": 2, "C": 3, "H": 20, "W": 33}
    planar = noise_pair([n if letter in layout.upper() else 1 for letter, n in sizes.items()])
    expected = co.ssim(*planar, reduction="none")

    def arranged(array):
        return np.einsum(f"NCHW->{layout.upper()}", array)

    x, y = (backend.put(arranged(image)) for image in planar)
    scores = backend.get(co.ssim(x, y, layout=layout, reduction="none"))
    np.testing.assert_allclose(scores, arranged(expected), atol=1e-5)
    each = backend.get(co.ssim(x, y, layout=layout, reduction="image"))
    assert each.shape == ((2,) if "N" in layout.upper() else ())
    np.testing.assert_allclose(each.ravel(), expected.mean((1, 2, 3)), atol=1e-6)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("channels", "padding"), [(2, "same"), (3, "reflect"), (4, "valid"), (5, "same"), (7, "same")]
)
def test_channels_last(backend, channels, padding):
    x, y = map(backend.put, noise_pair((2, 27, 131, channels)))
    assert_matches_definition(backend, x, y, layout="NHWC", padding=padding, reduction="image")


@pytest.mark.parametrize("reduction", ["image", "none"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_gives_the_result_of_its_copy(backend, view, reduction):
    whole = noise_pair((3, 3, 30, 41))
    outcomes = []
    for images in ([view(backend.put(a)) for a in whole], [backend.put(view(a)) for a in whole]):
        result, pullback = co.vjp(co.ssim, *images, wrt=(0, 1), reduction=reduction)
        gradients = pullback(backend.put(noise(result.shape))[::-1])
        outcomes.append([backend.get(array) for array in (result, *gradients)])
    for actual, expected in zip(*outcomes, strict=True):
        assert relative_error(actual, expected) < 1e-6


def test_a_broadcast_image(backend):
    x = backend.put(noise((2, 3, 20, 25)))
    row = backend.put(noise(25, seed=1))
    assert_matches_definition(backend, x, np.broadcast_to(row, x.shape), (0, 1))


def test_outputs_keep_the_order_of_memory(backend):
    x, y = (backend.put(a).transpose(0, 3, 1, 2) for a in noise_pair((2, 14, 15, 3)))
    assert co.ssim(x, y, reduction="none").strides == x.strides
    assert co.value_and_grad(co.ssim, x, y)[1][0].strides == x.strides


def test_inputs_are_not_written(backend):
    images = noise_pair((2, 20, 20))
    x, y = map(backend.put, images)
    co.value_and_grad(co.ssim, x, y, wrt=(0, 1))
    np.testing.assert_array_equal([backend.get(x), backend.get(y)], images)


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 70), st.integers(1, 300)),
    padding=st.sampled_from(PADDINGS),
    reduction=st.sampled_from(REDUCTIONS),
    channels_last=st.booleans(),
    step=st.sampled_from([1, -1]),
)
def test_any_size(backend, shape, padding, reduction, channels_last, step):
    n, c, h, w = shape
    if padding == "valid":
        h, w = h + 4, w + 4
    shape, layout = ((n, h, w, c), "NHWC") if channels_last else ((n, c, h, w), "NCHW")
    x, y = (backend.put(a)[(slice(None, None, step),) * 4] for a in noise_pair(shape, "float64"))
    options = {"padding": padding, "reduction": reduction, "layout": layout}
    assert_matches_definition(backend, x, y, window=5, **options)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_blocks_that_march_down_several_strips(backend, reduction):
    levels = 10 * np.arange(14, dtype="f4").reshape(2, 7, 1, 1)
    x, y = (backend.put(levels + image) for image in noise_pair((2, 7, 19, 333)))
    assert_matches_definition(backend, x, y, padding="valid", reduction=reduction)


@pytest.mark.parametrize("padding", ["same", "reflect"])
@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 3), (6, 5), (11, 1)])
def test_many_planes_smaller_than_the_window(backend, size, padding):
    x, y = map(backend.put, noise_pair((20, 2, *size), "float64"))
    assert_matches_definition(backend, x, y, padding=padding)


@pytest.mark.parametrize(("reduction", "shape"), [("image", (0,)), ("none", (0, 3, 12, 12))])
def test_an_empty_batch(backend, reduction, shape):
    x = backend.put(np.zeros((0, 3, 12, 12), np.float32))
    result, pullback = co.vjp(co.ssim, x, x, reduction=reduction)
    assert result.shape == shape
    assert pullback(1)[0].shape == x.shape


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("rows", [range(4), range(12, 20), range(27, 30)])
def test_a_part_of_the_map_needs_only_its_region(padding, rows):
    x, y = noise_pair((40, 16), "float64")
    whole = co.ssim(x, y, padding=padding, reduction="none")
    specs = [dense(x.shape, "float64")] * 2
    needed, _ = SSIM.region(specs, Options(padding=padding), (rows, range(whole.shape[1])))
    assert len(needed) <= len(rows) + 10
    part = co.ssim(x[needed], y[needed], padding=padding, reduction="none")
    np.testing.assert_allclose(part[np.array(rows) - needed.start], whole[rows], atol=1e-14)
