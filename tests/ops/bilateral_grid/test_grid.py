"""The bilateral grid against torch's `grid_sample` in float64."""

import numpy as np
import pytest

import cupyops as co
from cupyops.ops.bilateral_grid import BILATERAL_GRID
from cupyops.ops.bilateral_grid.call import MAX_SIDE, Options
from cupyops.runtime.dispatch import call
from tests import backends
from tests.images import VIEWS, noise, photograph_pair, relative_error
from tests.references import sampled_grid, with_gradients

TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def training(backend, arrays, wrt=None, **options):
    """Return the result and the gradients, and then the upstream gradient that gave those."""
    x, grid, guide = (*arrays, None)[:3]
    wrt = wrt or tuple(range(len(arrays)))
    result, pullback = co.vjp(co.bilateral_grid, x, grid, guide=guide, wrt=wrt, **options)
    upstream = (noise(result.shape, seed=9) - 0.3).astype(result.dtype)
    return [*map(backend.get, (result, *pullback(backend.put(upstream))))], upstream


def assert_matches(backend, arrays, wrt=None):
    """The arrays are on the backend."""
    wrt = wrt or tuple(range(len(arrays)))
    actual, upstream = training(backend, arrays, wrt, layout="NCHW")
    tops = [255 if each.dtype == "uint8" else 1 for each in arrays]
    exact = [backend.get(each).astype("f8") / top for each, top in zip(arrays, tops, strict=True)]
    value, *gradients = with_gradients(sampled_grid, exact, upstream.astype("f8"))
    assert [each.dtype for each in actual[1:]] == [arrays[i].dtype for i in wrt]
    for each, right in zip(actual, [value, *[gradients[i] for i in wrt]], strict=True):
        assert each.shape == right.shape
        assert np.linalg.norm(each - right) <= TOLERANCE[each.dtype.name] * np.linalg.norm(right)


# The images' shape and the grid's.
SHAPES = {
    "usual": ((2, 3, 45, 70), (2, 12, 8, 4, 5)),
    "shared": ((3, 3, 20, 31), (1, 12, 5, 3, 4)),
    "smaller than the grid": ((2, 3, 5, 3), (2, 12, 8, 16, 16)),
    "one pixel": ((1, 3, 1, 1), (1, 12, 3, 4, 3)),
    "pixels on the nodes": ((1, 3, 4, 6), (1, 12, 2, 9, 13)),
    "one level": ((2, 3, 20, 31), (2, 12, 1, 3, 4)),
    "one row": ((2, 3, 20, 31), (2, 12, 4, 1, 4)),
    "one column": ((2, 3, 20, 31), (2, 12, 4, 3, 1)),
    "one node": ((2, 3, 20, 31), (1, 12, 1, 1, 1)),
    "many levels": ((1, 3, 40, 50), (1, 12, 33, 2, 3)),
    "many shares": ((9, 3, 70, 67), (1, 12, 4, 2, 2)),
    "to grey": ((1, 3, 20, 31), (1, 4, 4, 3, 3)),
}


@pytest.mark.parametrize(("shape", "nodes"), SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("guided", [False, True])
def test_guides_that_leave_the_unit_range(backend, shape, nodes, guided):
    arrays = [2.4 * noise(shape, "float64") - 0.7, noise(nodes, "float64", 1) - 0.5]
    if guided:
        arrays.append(1.6 * noise((shape[0], *shape[2:]), "float64", 2) - 0.3)
    assert_matches(backend, list(map(backend.put, arrays)))


# Cells with enough pixels for runs on the emulator's small GPU. A real one takes 64 times the rows.
RUNS = {
    "ragged": ((1, 3, 131, 123), (1, 12, 8, 4, 3)),
    "shared": ((5, 3, 43, 111), (1, 12, 5, 7, 2)),
    "narrow": ((2, 3, 2001, 3), (2, 12, 3, 3, 1)),
    "one level": ((1, 3, 101, 157), (1, 12, 1, 1, 2)),
}


def assert_runs_match(backend, shape, nodes, by_columns):
    """The guide stays within a level for some rows, and crosses one between others."""
    ramp = np.linspace(-0.1, 1.1, shape[2])[:, None] * np.linspace(1, 0.5, shape[3])
    x = (ramp + 0.05 * noise(shape)).astype("float32")
    guide = x[:, 0].round(3) + np.float32(4e-4)  # clear of the levels, where a slope jumps
    arrays = map(backend.put, (x, noise(nodes, seed=1), guide))
    assert_matches(backend, [a.swapaxes(-1, -2) if by_columns else a for a in arrays])


@pytest.mark.parametrize(("shape", "nodes"), RUNS.values(), ids=RUNS)
@pytest.mark.parametrize("by_columns", [False, True])
def test_runs_down_a_column(emulator, monkeypatch, shape, nodes, by_columns):
    assert_runs_match(backends.on_emulator(emulator, monkeypatch), shape, nodes, by_columns)
    assert all(dict(each.kernel.settings)["TURN"] > 1 for each in emulator.launched[:2])


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "nodes"), RUNS.values(), ids=RUNS)
@pytest.mark.parametrize("by_columns", [False, True])
def test_runs_on_a_whole_gpu(cupy, shape, nodes, by_columns):
    assert_runs_match(backends.on_gpu(), (*shape[:2], 64 * shape[2], shape[3]), nodes, by_columns)


@pytest.mark.parametrize("columns", [4097, 9999])
@pytest.mark.parametrize("by_columns", [False, True])
def test_the_far_corner_of_the_longest_image(backend, columns, by_columns):
    """A tile, as Dask cuts it, where the cells' edges are most open to rounding."""
    x, grid = noise((3, 9000, 2), "float64"), noise((4, 2, 1, columns), "float64", 1)
    options = Options("CHW", (1, MAX_SIDE - 9000, 3, MAX_SIDE))
    expected = call(BILATERAL_GRID, (x.swapaxes(1, 2), grid), options)
    tile = backend.put(x).swapaxes(1, 2) if by_columns else backend.put(x.swapaxes(1, 2))
    actual = call(BILATERAL_GRID, (tile, backend.put(grid)), options)
    np.testing.assert_allclose(backend.get(actual), expected, atol=1e-9)


@pytest.mark.gpu
def test_the_largest_grid_on_a_frame(cupy):
    shapes = (1, 4, 540, 960), (1, 20, 32, 64, 64), (1, 540, 960)
    arrays = [cupy.asarray(noise(shape, "float64", i)) for i, shape in enumerate(shapes)]
    assert_matches(backends.on_gpu(), arrays)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("inputs", range(1, 5))
@pytest.mark.parametrize("outputs", range(1, 5))
def test_channels(backend, inputs, outputs):
    shapes = (2, inputs, 14, 25), (2, outputs * (inputs + 1), 64, 2, 3), (2, 14, 25)
    assert_matches(backend, [backend.put(noise(s, "float64", i)) for i, s in enumerate(shapes)])


@pytest.mark.parametrize("wrt", [(0,), (1,), (2,), (2, 1)], ids=str)
def test_each_gradient_alone(backend, wrt):
    shapes = (2, 3, 14, 25), (2, 12, 4, 2, 3), (2, 14, 25)
    arrays = [backend.put(noise(shape, "float64", i)) for i, shape in enumerate(shapes)]
    assert_matches(backend, arrays, wrt)


def test_a_guide_at_its_ends_has_no_gradient(backend):
    guide = np.resize([0, 1, 0.3, np.inf, -np.inf], (1, 5, 9))
    arrays = noise((1, 3, 5, 9), "float64"), noise((1, 12, 4, 2, 2), "float64"), guide
    (result, *_, gradient), _ = training(backend, list(map(backend.put, arrays)))
    np.testing.assert_array_equal(gradient != 0, guide == 0.3)
    clamped = co.bilateral_grid(*arrays[:2], guide=guide.clip(0, 1))
    np.testing.assert_allclose(result, clamped, atol=1e-14)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("image", "nodes", "result"),
    [
        ("float32", "float32", "float32"),
        ("float16", "float32", "float16"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float32", "float64", "float32"),
        ("uint8", "float16", "float32"),
    ],
)
def test_types_on_a_photograph(backend, image, nodes, result):
    x = 0.99 * photograph_pair("float64")[0]  # Rounding decides whether white has a slope.
    x = (255 * x).astype(image) if image == "uint8" else x.astype(noise(1, image).dtype)
    arrays = backend.put(x), backend.put(noise((1, 12, 8, 5, 6), nodes))
    assert co.bilateral_grid(*arrays).dtype.name == result
    assert_matches(backend, arrays, (1,) if image == "uint8" else None)


def test_a_guide_of_bytes(backend):
    arrays = noise((1, 1, 9, 14)), noise((1, 2, 4, 2, 2), seed=1), noise((1, 9, 14), "uint8", 2)
    assert_matches(backend, list(map(backend.put, arrays)), (0, 1))


@pytest.mark.sweep(4)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides(backend, view):
    x, other = (view(backend.put(noise((3, 3, 30, 41), seed=seed))) for seed in (0, 1))
    grid = backend.put(noise((5, 3, 2 * (x.shape[1] + 1), 8, len(x)))).transpose(4, 2, 0, 1, 3)
    assert_matches(backend, [x, grid[:, :, ::-1, :, ::2], other[:, 0]])


def test_a_render_with_its_channels_last_and_depth_beside_them(backend):
    render, grid = backend.put(noise((20, 31, 4))), backend.put(noise((12, 8, 3, 4), seed=1))
    result, pullback = co.vjp(co.bilateral_grid, render[..., :3], grid, wrt=(0, 1), layout="HWC")
    assert result.flags.c_contiguous
    arrays = backend.get(render)[..., :3], backend.get(grid)
    expected = with_gradients(
        lambda x, grid: sampled_grid(x.permute(2, 0, 1)[None], grid[None])[0].permute(1, 2, 0),
        arrays,
    )
    for actual, right in zip((result, *pullback(1)), expected, strict=True):
        assert relative_error(backend.get(actual), right) < 1e-5


def test_grey_images_and_a_guide_with_its_own_channel(backend):
    x, grid, guide = (
        backend.put(noise(s, seed=len(s))) for s in ((2, 9, 14), (2, 2, 4, 2, 3), (2, 1, 9, 14))
    )
    with_axis, _ = training(backend, [x[:, None], grid, guide], layout="NCHW")
    without, _ = training(backend, [x, grid, guide[:, 0]], layout="NHW")
    assert with_axis[3].shape == guide.shape
    for a, b in zip(with_axis, without, strict=True):
        np.testing.assert_array_equal(a.reshape(b.shape), b)


@pytest.mark.parametrize("batch", [(2, 3), (2, 1), (1, 1)], ids=str)
def test_clips_whose_frames_may_share_a_grid(backend, batch):
    x, grid = noise((2, 3, 3, 9, 14), "float64"), noise((*batch, 12, 4, 2, 3), "float64", 1)
    actual, upstream = training(backend, [backend.put(x), backend.put(grid)], layout="NTCHW")

    def formula(x, grid):
        grids = grid.expand(2, 3, *grid.shape[2:]).flatten(0, 1)
        return sampled_grid(x.flatten(0, 1), grids).unflatten(0, (2, 3))

    for each, right in zip(actual, with_gradients(formula, (x, grid), upstream), strict=True):
        assert relative_error(each, right) < 1e-12


def test_a_nan_spoils_its_pixel_and_the_nodes_of_its_cell(backend):
    x, grid = noise((1, 3, 20, 30)), noise((1, 12, 4, 5, 5), seed=1)
    x[0, 1, 7, 20] = np.nan
    (result, by_x, by_grid), _ = training(backend, [backend.put(x), backend.put(grid)])
    for image in (result, by_x):
        np.testing.assert_array_equal(
            np.isnan(image), np.isnan(x).any(1, keepdims=True).repeat(3, 1)
        )
    spoiled = np.zeros(grid.shape, bool)
    spoiled[..., :2, 1:3, 2:4] = True
    np.testing.assert_array_equal(np.isnan(by_grid), spoiled)


@pytest.mark.parametrize(
    ("shape", "grids"), [((0, 3, 8, 8), 0), ((0, 3, 8, 8), 1), ((2, 3, 0, 8), 2)]
)
def test_no_pixels(backend, shape, grids):
    x, grid = backend.put(noise(shape)), backend.put(noise((grids, 12, 2, 2, 2)))
    (result, by_x, by_grid), _ = training(backend, [x, grid])
    assert (result.shape, by_x.shape, by_grid.shape) == (shape, shape, grid.shape)
    assert not by_grid.any()
