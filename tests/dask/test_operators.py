"""Tiled results against whole ones, for any chunks."""

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import cupyops as co
import cupyops.dask as cd
from cupyops.ops.resize import RESIZE
from cupyops.ops.resize.call import Options
from cupyops.runtime import dispatch
from cupyops.runtime.spec import dense
from tests.backends import cpu_and_gpu
from tests.images import noise, noise_pair

MODES = ["box", "bilinear", "hamming", "bicubic", "lanczos", "nearest"]


def chunked(data, backend, array):
    """With uneven chunks, of which some are one element long."""
    chunks = []
    for n in array.shape:
        cuts = data.draw(st.sets(st.integers(0, n), max_size=3 if n > 3 else 1)) | {0, n}
        chunks.append(tuple(np.diff(sorted(cuts)).tolist()))
    return da.from_array(backend.put(array), tuple(chunks), asarray=False)


def assert_equals_whole(data, backend, name, images, tolerance, *arguments, **options):
    tiled = [chunked(data, backend, image) for image in images]
    lazy = getattr(cd, name)(*tiled, *arguments, **options)
    expected = backend.get(getattr(co, name)(*map(backend.put, images), *arguments, **options))
    actual = backend.get(lazy.compute())
    assert (
        (lazy.shape, lazy.dtype) == (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@cpu_and_gpu
@settings(max_examples=40)
@given(st.data())
def test_ssim(backend, data):
    name = data.draw(st.sampled_from(["ssim", "l1_ssim_loss"]))
    padding = data.draw(st.sampled_from(["same", "valid", "reflect"]))
    sides = data.draw(st.tuples(*[st.integers(11 if padding == "valid" else 2, 30)] * 2))
    has_map = name == "ssim" or padding != "valid"
    reduction = data.draw(st.sampled_from(["image", "mean", *["none"] * has_map]))
    options = {"padding": padding, "reduction": reduction, "layout": "NHWC"}
    masks = [None, noise(sides) > 0.5, noise((2, sides[0], 1, 3)), np.zeros(sides, bool)]
    if (mask := masks[data.draw(st.integers(0, 3))]) is not None:
        options["mask"] = backend.put(mask)
    assert_equals_whole(data, backend, name, noise_pair((2, *sides, 3)), 1e-6, **options)


@cpu_and_gpu
@settings(max_examples=5)
@given(st.data())
def test_ssim_of_volumes(backend, data):
    options = {"padding": data.draw(st.sampled_from(["same", "valid", "reflect"])), "window": 5}
    assert_equals_whole(
        data, backend, "ssim", noise_pair((9, 12, 14)), 1e-6, layout="DHW", **options
    )


@cpu_and_gpu
@settings(max_examples=60)
@given(st.data())
def test_resize(backend, data):
    layout = data.draw(st.sampled_from(["HW", "HWC", "NCHW", "DHW", "W"]))
    most = 14 if layout == "DHW" else 60
    shape = [data.draw(st.integers(1, most if axis in "DHW" else 3)) for axis in layout]
    size = [data.draw(st.integers(1, most)) for axis in layout if axis in "DHW"]
    options = {"mode": data.draw(st.sampled_from(MODES)), "layout": layout, "size": size}
    options |= data.draw(
        st.sampled_from([{}, {}, {"align_corners": True}, {"size": None, "scale_factor": 1.7}])
    )
    if options["mode"] in ("bilinear", "bicubic"):
        options["antialias"] = data.draw(st.booleans())
    in_bytes = data.draw(st.booleans())
    image = (noise(shape) * 256).astype("uint8") if in_bytes else noise(shape)
    assert_equals_whole(data, backend, "resize", [image], 0 if in_bytes else 1e-6, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(23, 200), (130, 31), (2, 3)])
def test_the_kernels_resize_a_tile_to_the_same_bytes(backend, mode, size):
    image = (noise((70, 90, 3)) * 256).astype("uint8")
    specs, options = [dense(image.shape, "uint8")], Options(size, mode=mode, layout="HWC")
    part = (*[range(n // 2, n) for n in size], range(3))
    tile = image[np.ix_(*RESIZE.region(specs, options, part))]
    describe, tile_options, _ = RESIZE.on_tile(specs, options, part)
    arrays, _, place = dispatch.gather(RESIZE, [backend.put(tile)], options)
    (actual,) = dispatch.run(RESIZE, describe, arrays, tile_options, (), place)
    expected = co.resize(image, size, mode=mode, layout="HWC")[np.ix_(*part)]
    assert np.array_equal(backend.get(actual), expected)


@cpu_and_gpu
@settings(max_examples=12)
@given(st.data())
def test_bilateral(backend, data):
    x, guide = noise((2, 9, 17, 18)), noise((3, 9, 17, 18))
    name, images = data.draw(st.sampled_from([("bilateral", [x]), ("joint_bilateral", [x, guide])]))
    assert_equals_whole(data, backend, name, images, 1e-6, (0.9, 1, 0.8), 0.4, layout="CDHW")


def test_a_guide_with_fewer_channels_and_a_plain_array():
    x, guide = noise((4, 20, 20)), noise((1, 20, 20))
    lazy = cd.joint_bilateral(da.from_array(x, (1, 3, 8)), guide, np.array([1.5, 1]), 0.2)
    assert lazy.chunks[1:] == da.from_array(x, (1, 3, 8)).chunks[1:]
    np.testing.assert_allclose(lazy, co.joint_bilateral(x, guide, (1.5, 1), 0.2), atol=1e-6)


def test_the_mean_for_halves_is_not_that_of_a_rounded_map():
    x, y = np.full((2, 40, 40), [[[0.3]], [[0.6]]], "float16")
    lazy = cd.ssim(da.from_array(x, 15), da.from_array(y, 15), padding="valid")
    assert lazy.dtype == "float32"
    assert lazy.compute() == pytest.approx(co.ssim(x, y, padding="valid"), abs=1e-6)


def test_nothing_is_computed_until_asked_and_a_slice_reads_only_what_it_needs():
    read = []

    def make(block_id=None):
        read.append(block_id)
        return noise((10, 10))

    x = da.map_blocks(make, chunks=((10,) * 8,) * 2, meta=np.empty((0, 0), "float32"))
    results = cd.bilateral(x, 1, 1), cd.resize(x, (40, 40)), cd.ssim(x, x, reduction="none")
    assert read == []
    for result in results:
        read.clear()
        result[:3, :3].compute()
        assert sorted(read) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_the_chunks_of_a_resize_are_regular_and_no_larger():
    x = da.ones((100, 100), chunks=30)
    assert cd.resize(x, (50, 250)).chunks == ((15, 15, 15, 5), (*[30] * 8, 10))


def test_calls_that_differ_have_different_keys():
    x = da.from_array(noise((9, 9)), 4)
    calls = [cd.bilateral(x, 1, 1), cd.bilateral(x, 1, 0.5), cd.bilateral(x, 1, 1, radius=1)]
    assert len({each.name for each in calls}) == 3


def test_an_empty_batch():
    assert cd.resize(da.ones((0, 3, 9, 9)), (4, 5)).compute().shape == (0, 3, 4, 5)


X = da.ones((20, 20), chunks=7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cd.ssim(X, X[1:]), ValueError, "They must be equal"),
        (lambda: cd.resize(da.ones((9, 9, 3)), 4), ValueError, 'layout="HWC"'),
        (lambda: cd.resize(X[X[:, 0] > 0], 4), ValueError, "compute_chunk_sizes"),
        (lambda: cd.bilateral(X, 0, 1), ValueError, "sigma_spatial has the value 0"),
        (lambda: cd.bilateral(X.astype("int64"), 1, 1), TypeError, "Convert it to float32"),
    ],
)
def test_bad_input_is_refused_before_any_work(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
def test_host_and_gpu_chunks_do_not_mix(cupy):
    with pytest.raises(TypeError, match="x is on cpu and y is on a GPU"):
        cd.ssim(X, X.map_blocks(cupy.asarray))


@cpu_and_gpu
def test_a_cluster_of_two_processes(backend):
    from distributed import Client, LocalCluster

    x, y = noise_pair((2, 40, 50))
    photo = (x * 256).astype("uint8")
    a, b, c = (
        da.from_array(backend.put(each), (1, 9, 20), asarray=False) for each in (x, y, photo)
    )
    lazy = (
        cd.ssim(a, b),
        cd.joint_bilateral(a, b, 1, 0.3),
        cd.bilateral(a, 1, 0.3),
        cd.resize(c, 17),
    )
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 2}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        actual = dask.compute(*lazy)
        counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert [count > 0 for count in counts.values()] == [True, True]
    whole = (
        co.ssim(x, y),
        co.joint_bilateral(x, y, 1, 0.3),
        co.bilateral(x, 1, 0.3),
        co.resize(photo, 17),
    )
    for result, expected in zip(actual, whole, strict=True):
        np.testing.assert_allclose(backend.get(result), expected, rtol=0, atol=1e-6)


def test_a_sigma_counts_as_it_was_at_the_call():
    image, sigmas = noise((20, 30)), (np.array([1.0, 2.0]), np.array(0.3))
    expected, lazy = co.bilateral(image, *sigmas), cd.bilateral(image, *sigmas)
    for sigma in sigmas:
        sigma /= 4
    np.testing.assert_array_equal(lazy, expected)


def test_colour_pictures():
    x, y = (Image.fromarray(noise((20, 30, 3), "uint8", seed=seed)) for seed in (0, 1))
    np.testing.assert_allclose(cd.ssim(x, y), co.ssim(x, y), atol=1e-6)
    np.testing.assert_array_equal(cd.bilateral(x, 1, 20), co.bilateral(x, 1, 20))
    np.testing.assert_array_equal(cd.resize(x, 9), co.resize(x, 9))
