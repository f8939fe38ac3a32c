"""Every option, type, layout and stride gives the numbers of the definition, and its transpose."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyops as co
from cupyops.ops.resize import RESIZE
from cupyops.ops.resize.call import Options
from cupyops.ops.resize.weights import FILTERS, Axis
from cupyops.runtime.spec import dense
from tests.images import VIEWS, noise

MODES = [*FILTERS, "nearest"]
TOLERANCE = {"float64": 1e-12, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}


def assert_matches_definition(backend, x, size=None, **options):
    """`x` is a float image on the backend. Checks the result, the gradient and the dot test."""
    exact = backend.get(x).astype("f8")
    expected, expected_pullback = co.vjp(co.resize, exact, size, **options)
    result, pullback = co.vjp(co.resize, x, size, **options)
    upstream = noise(result.shape, x.dtype.name, seed=1)
    (gradient,) = pullback(backend.put(upstream))
    tolerance = TOLERANCE[x.dtype.name]
    for actual, right in ((result, expected), (gradient, expected_pullback(upstream)[0])):
        assert (actual.shape, actual.dtype) == (right.shape, x.dtype)
        assert np.abs(backend.get(actual).astype("f8") - right).max() <= tolerance * right.max()
    forward = np.vdot(backend.get(result).astype("f8"), upstream.astype("f8"))
    assert forward == pytest.approx(np.vdot(exact, backend.get(gradient).astype("f8")), tolerance)


@st.composite
def calls(draw):
    spatial = draw(st.sampled_from(["W", "HW", "HW", "HW", "DHW"]))
    layout = draw(st.sampled_from(["{}", "C{}", "{}C", "N{}", "NC{}", "N{}C"])).format(spatial)
    side = st.integers(1, {1: 700, 2: 70, 3: 14}[len(spatial)])
    shape = [draw(side if letter in spatial else st.integers(1, 5)) for letter in layout]
    mode = draw(st.sampled_from(MODES))
    options = {"layout": layout, "mode": mode, "align_corners": draw(st.booleans())}
    options["antialias"] = mode in ("box", "hamming", "lanczos") or draw(st.booleans())
    if draw(st.booleans()):
        return shape, {"size": [draw(side) for _ in spatial], **options}
    lengths = [n for n, letter in zip(shape, layout, strict=True) if letter in spatial]
    return shape, {"scale_factor": [draw(st.floats(1.001 / n, 3)) for n in lengths], **options}


@settings(max_examples=150)
@given(call=calls(), dtype=st.sampled_from(["float32", "float64"]), step=st.sampled_from([1, -1]))
def test_any_call(backend, call, dtype, step):
    shape, options = call
    x = backend.put(noise(shape, dtype))[(slice(None, None, step),) * len(shape)]
    assert_matches_definition(backend, x, **options)


@pytest.mark.sweep(10)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "size", "layout"),
    [
        ((3, 70, 2500), (31, 1100), "CHW"),
        ((40, 900, 3), (90, 1500), "HWC"),
        ((2, 30, 33, 70), (17, 50), "NHWC"),
        ((2, 900, 600), (20, 11), "NHW"),
        ((20, 2000, 40), (9, 40), "HWC"),
        ((40, 50_000), (7,), "NW"),
        ((2, 12, 40, 300), (20, 18, 77), "CDHW"),
        ((3, 37, 7, 7), (14, 14), "NCHW"),
        ((41, 2, 9, 8), (4, 3), "NCHW"),
        ((2, 9, 30, 150), (36, 120), "NHWC"),
        ((1, 20, 40, 300), (33, 70), "NHWC"),
        ((9000, 3), (2, 5), "HW"),
    ],
)
def test_large_tiles_tiny_planes_many_channels_and_long_windows(
    backend, shape, size, layout, dtype
):
    x = backend.put(noise(shape, dtype))
    assert_matches_definition(backend, x, size, mode="bicubic", layout=layout)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("size", "layout"), [((13, 50), "CHW"), ((5, 13, 50), "DHW")])
def test_half_precision(backend, dtype, size, layout):
    assert_matches_definition(backend, backend.put(noise((3, 30, 31), dtype)), size, layout=layout)


@pytest.mark.parametrize("dtype", ["uint16", "int16"])
@pytest.mark.parametrize(("size", "layout"), [((45, 50), "CHW"), ((5, 45, 50), "DHW")])
def test_16_bit_integers_are_rounded_and_clipped_once(backend, dtype, size, layout):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).choice([limits.min, 1234, limits.max], (3, 30, 31)).astype(dtype)
    exact = co.resize(x.astype("f8"), size, mode="lanczos", layout=layout)
    assert exact.min() < limits.min < limits.max < exact.max()
    actual = backend.get(co.resize(backend.put(x), size, mode="lanczos", layout=layout))
    assert actual.dtype == dtype
    # Half a level, and float32's own error at this size.
    assert np.abs(actual - exact.clip(limits.min, limits.max)).max() <= 0.5 + 0.03


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_gives_the_bits_of_its_copy(backend, view, dtype):
    whole = noise((3, 3, 30, 41), dtype)
    images = view(backend.put(whole)), backend.put(view(whole))
    actual, expected = (backend.get(co.resize(x, (19, 50), mode="bicubic")) for x in images)
    np.testing.assert_array_equal(actual, expected)


def test_a_broadcast_image(backend):
    x = np.broadcast_to(backend.put(noise(25)), (2, 3, 20, 25))
    assert_matches_definition(backend, x, (9, 31))


@pytest.mark.parametrize("height", [1, 14])
def test_channels_last_memory_stays_channels_last(backend, height):
    x = backend.put(noise((2, height, 15, 3))).transpose(0, 3, 1, 2)
    assert co.resize(x, (9, 20)).transpose(0, 2, 3, 1).flags.c_contiguous


def test_the_same_size_gives_a_copy(backend):
    image = noise((3, 20, 30))
    x = backend.put(image)
    result = co.resize(x, (20, 30), mode="lanczos")
    x[...] = 0
    np.testing.assert_array_equal(backend.get(result), image)


def test_an_empty_batch(backend):
    result, pullback = co.vjp(co.resize, backend.put(np.zeros((0, 3, 9, 9), "f4")), 5)
    assert (result.shape, pullback(1)[0].shape) == ((0, 3, 5, 5), (0, 3, 9, 9))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("size", [(20, 17), (90, 100), (3, 2)])
def test_a_nan_spoils_its_own_windows_only(backend, size, bad):
    image, marker = noise((2, 41, 300)), np.zeros((2, 41, 300))
    image[1, 18, 299], marker[1, 18, 299] = bad, 1
    result = backend.get(co.resize(backend.put(image), size))
    np.testing.assert_array_equal(~np.isfinite(result), co.resize(marker, size) != 0)


def test_an_output_one_pixel_wide(backend):
    result = backend.get(co.resize(backend.put(np.arange(8.0).reshape(4, 2)), (2, 1)))
    np.testing.assert_allclose(result, [[27 / 14], [71 / 14]], atol=1e-14)


@pytest.mark.parametrize("mode", ["box", "bilinear", "lanczos"])
@pytest.mark.parametrize(("side", "small"), [(941, 10), (8000, 16)])
def test_ones_at_extreme_factors(backend, side, small, mode):
    # Off the GPU, a square of 8000 is a strip each way.
    shapes = [(side, side)] if side < 1000 or backend.name == "cuda" else [(side, 40), (40, side)]
    for shape in shapes:
        ones = backend.put(np.ones(shape, "f4"))
        result, pullback = co.vjp(co.resize, ones, small, mode=mode)
        np.testing.assert_allclose(backend.get(result), 1, atol=2e-6)
        np.testing.assert_allclose(backend.get(co.resize(result, shape, mode=mode)), 1, atol=4e-6)
        assert backend.get(pullback(1)[0]).sum(dtype="f8") == pytest.approx(small**2, 1e-6)


@settings(max_examples=400)
@given(
    length=st.integers(1, 300),
    factor=st.floats(0.004, 40),
    mode=st.sampled_from([*MODES, "area", "floor", "floor-centre"]),
    flags=st.tuples(*[st.booleans()] * 5),
    outputs=st.sampled_from([1, 2, 8, 33]),
)
def test_the_bound_on_a_tile_holds(length, factor, mode, flags, outputs):
    antialias, aligned, corners, transposed, by_factor = flags
    resized = max(int(length * factor), 1)
    step = 1 / factor if by_factor and length * factor >= 1 and mode != "area" else length / resized
    aligned &= mode in MODES
    if aligned:
        step = (length - 1) / (resized - 1) if resized > 1 else 0
    antialias |= mode in ("box", "hamming", "lanczos")
    axis = Axis(length, resized, step, mode, antialias, aligned and corners, transposed)
    first, end, _ = axis.band()
    first = np.minimum(first, axis.inputs - 1)
    last = np.minimum(np.arange(axis.outputs) + outputs - 1, axis.outputs - 1)
    assert (np.diff(first) >= 0).all()
    assert (np.maximum(end, first + 1)[last] - first).max() <= axis.span(outputs)
    if transposed and axis.is_plain:
        assert (end - axis.band().first).max() <= axis.most_windows


def test_a_part_of_the_result_needs_only_its_region():
    x, part = noise((60, 50), "float64"), (range(5, 9), range(30, 70))
    rows, columns = RESIZE.region([dense(x.shape, "float64")], Options((20, 70)), part)
    assert (rows, columns) == (range(14, 29), range(21, 50))
    hidden = np.full_like(x, np.nan)
    hidden[np.ix_(rows, columns)] = x[np.ix_(rows, columns)]
    np.testing.assert_array_equal(
        co.resize(hidden, (20, 70))[5:9, 30:], co.resize(x, (20, 70))[5:9, 30:]
    )


def test_own_weights_and_tables_give_the_same_bits(backend):
    """A small image's blocks compute their own, and a batch of them reads tables."""
    side = 60 if backend.name == "emulated" else 600
    x = backend.put(noise((64, side, side)))
    for size in ((side // 3, side // 2 + 1), (side + 7, side // 4)):
        one, batch = (co.resize(each, size, mode="lanczos", layout="NHW") for each in (x[:1], x))
        np.testing.assert_array_equal(backend.get(one), backend.get(batch)[:1])
