"""Types, memory, layouts and gradients, against `resize` on one image at a time."""

from functools import partial

import numpy as np
import pytest

import cupyops as co
from tests import backends
from tests.conftest import CUDA
from tests.images import VIEWS, noise
from tests.ops.crop_resize.oracle import by_resize, chain, random_images

FILTERS = [
    *[(mode, True) for mode in ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")],
    ("bilinear", False),
    ("bicubic", False),
]


def run(backend, images, size, **options):
    there = [*map(backend.put, images)] if isinstance(images, list) else backend.put(images)
    return backend.get(co.crop_resize(there, size, **options))


@pytest.mark.sweep(4)
@pytest.mark.parametrize(("mode", "antialias"), FILTERS)
def test_floats_and_their_gradients(backend, mode, antialias):
    random = np.random.default_rng(len(mode))
    images, boxes = random_images(random, 5, 150, 2, "float64")
    resized, flips, size = random.integers(1, 70, (5, 2)), random.random(5) < 0.5, (37, 42)
    options = {"boxes": boxes, "resized": resized, "flip": flips, "std": (2, 0.25), "mode": mode}
    there = [*map(backend.put, images)]
    result, pullback = co.vjp(
        co.crop_resize, there, size, mean=1, antialias=antialias, layout="HWC", **options
    )
    upstream = noise(result.shape, "float64")
    (gradients,) = pullback(backend.put(upstream))

    for i, image in enumerate(images):
        each = size, boxes[i], resized[i], flips[i], mode, partial(by_resize, antialias=antialias)
        expected = (chain(image, *each) - 1) / (2, 0.25)
        np.testing.assert_allclose(backend.get(result)[i], expected, atol=1e-12)
        step = noise(image.shape, "float64", 7) - 0.5
        slope = np.vdot(chain(step, *each) / (2, 0.25), upstream[i])
        assert np.vdot(backend.get(gradients[i]), step) == pytest.approx(slope, abs=1e-10)


def test_a_lists_gradients_have_the_same_bits_every_time(backend):
    images, boxes = random_images(np.random.default_rng(0), 4, 120, 3, "float32")
    there = [*map(backend.put, images)]
    result, pullback = co.vjp(co.crop_resize, there, 50, boxes=boxes, layout="HWC")
    outcomes = {tuple(backend.get(g).tobytes() for g in pullback(result)[0]) for _ in range(3)}
    assert len(outcomes) == 1


def test_pixels_outside_the_box_are_not_read(backend):
    image = np.full((1, 2, 40, 50), np.nan, "float32")
    image[..., 5:25, 10:40] = 1
    result, pullback = co.vjp(
        co.crop_resize, backend.put(image), (9, 70), boxes=[(5, 10, 20, 30)], mode="lanczos"
    )
    np.testing.assert_allclose(backend.get(result), 1, 1e-6)
    assert not backend.get(pullback(1)[0])[np.isnan(image)].any()


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("given", "dtype", "made", "top"),
    [
        ("uint16", None, "uint16", 1),
        ("int16", "float32", "float32", 32767),
        ("uint16", np.float64, "float64", 65535),
        ("uint8", "float16", "float16", 255),
        ("uint8", "bfloat16", "bfloat16", 255),
        ("float16", "float32", "float32", 1),
        ("float64", np.dtype("float32"), "float32", 1),
    ],
)
def test_types(backend, given, dtype, made, top):
    images, boxes = random_images(np.random.default_rng(0), 3, 60, 3, given)
    actual = run(backend, images, 20, boxes=boxes, dtype=dtype, layout="HWC")
    assert actual.dtype.name == made
    exact = [a.astype("f8") if given == "float16" else a for a in images]
    expected = [chain(a, (20, 20), box) / top for a, box in zip(exact, boxes, strict=True)]
    # A sum that lies within rounding of a half may go to either integer.
    step = {"uint16": 1 / top, "int16": 1 / top}.get(given, 0)
    rounding = {"float16": 2**-11, "bfloat16": 2**-8}.get(made, 1e-6)
    np.testing.assert_allclose(actual.astype("f8"), expected, rounding, step)


@pytest.mark.parametrize("dtype", ["int64", "bool"])
def test_nearest_moves_labels(backend, dtype):
    labels = [(noise((n, 30, 1), "float64") * 2**62 * (n > 30)).astype(dtype) for n in (20, 41)]
    actual = run(backend, labels, 25, resized=20, flip=True, mode="nearest", layout="HWC")
    expected = [chain(each, (25, 25), None, 20, True, "nearest") for each in labels]
    np.testing.assert_array_equal(actual, np.stack(expected), strict=True)


def test_nearest_keeps_the_bits_of_floats(backend):
    floats = np.array([[[[1e-42, -0.0, np.inf, 0.1]]]], "float32")
    assert run(backend, floats, (1, 8), mode="nearest").tobytes() == floats.repeat(2).tobytes()


def test_a_list_of_views(backend):
    def views(array):
        return [view(array)[1, :2] for view in VIEWS.values()] + [array[0, :2]] * 2

    array = noise((3, 3, 30, 41), "uint8")
    actual = backend.get(co.crop_resize(views(backend.put(array)), 13))
    np.testing.assert_array_equal(actual, [co.resize(each, 13) for each in views(array)])


@pytest.mark.parametrize(
    ("layout", "out_layout", "made"),
    [("HWC", "NCHW", "NCHW"), ("CHW", "nhwc", "NHWC"), ("HW", None, "NHW"), ("HW", "NCHW", "NCHW")],
)
def test_layouts(backend, layout, out_layout, made):
    planes = [noise((3 if "C" in layout else 1, n, 20), "uint8") for n in (9, 31)]
    images = [np.einsum(f"CHW->{layout}", each) for each in planes]
    actual = run(backend, images, (7, 12), layout=layout, out_layout=out_layout)
    expected = np.stack([co.resize(each, (7, 12)) for each in planes])
    np.testing.assert_array_equal(actual, np.einsum(f"NCHW->{made}", expected), strict=True)


def test_a_clips_frames_share_its_box_or_have_their_own(backend):
    clips, boxes = noise((2, 3, 1, 20, 30), "uint8"), np.array([(1, 2, 9, 20), (5, 0, 15, 7)])
    frames = co.crop_resize(clips.reshape(6, 1, 20, 30), 8, boxes=boxes.repeat(3, 0))
    for given in (boxes, backend.put(boxes), boxes[:, None].repeat(3, 1)):
        actual = run(backend, clips, 8, boxes=given, layout="NTCHW")
        np.testing.assert_array_equal(actual, frames.reshape(2, 3, 1, 8, 8))


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint16", "int8"])
def test_boxes_sizes_and_flips_on_the_device(backend, dtype):
    images, boxes = random_images(np.random.default_rng(0), 4, 100)
    given = {"boxes": boxes, "resized": boxes[::-1, 2:], "flip": np.arange(4) % 2}
    there = {name: backend.put(each.T.astype(dtype)).T for name, each in given.items()}
    expected = co.crop_resize(images, 30, layout="HWC", **given)
    np.testing.assert_array_equal(run(backend, images, 30, layout="HWC", **there), expected)


@pytest.mark.parametrize("backend", ["emulated", CUDA], indirect=True)
def test_boxes_on_a_gpu_are_clipped(backend):
    image, far = noise((1, 20, 30), "uint8"), 2**63 - 1
    boxes = [(-5, 25, 10, 10), (3, 4, 0, -2), (40, -9, 5, 3), (2, -far, far, far), (far,) * 4]
    clipped = [(0, 25, 5, 5), (3, 4, 1, 1), (19, 0, 1, 1), (2, 0, 18, 1), (19, 29, 1, 1)]
    actual = run(backend, [image] * 5, 6, boxes=backend.put(np.array(boxes)))
    np.testing.assert_array_equal(actual, co.crop_resize([image] * 5, 6, boxes=clipped))


def test_an_empty_batch(backend):
    assert run(backend, noise((0, 3, 9, 9)), 4, boxes=np.zeros((0, 4), int)).shape == (0, 3, 4, 4)


def test_the_launches_do_not_grow_with_the_list(emulator, monkeypatch):
    backend, counts = backends.on_emulator(emulator, monkeypatch), []
    for count in (60, 200):
        images, boxes = random_images(np.random.default_rng(count), count, 9)
        emulator.launched.clear()
        actual = run(backend, images, 4, boxes=boxes, layout="HWC")
        counts.append(len(emulator.launched))
        np.testing.assert_array_equal(actual, co.crop_resize(images, 4, boxes=boxes, layout="HWC"))
    assert counts == [2, 2]


@pytest.fixture
def made(emulator, monkeypatch):
    """Every array that the emulator allocates. A graph's memory pool would keep them too."""
    arrays, empty = [], emulator.empty
    monkeypatch.setattr(emulator, "empty", lambda spec: arrays.append(empty(spec)) or arrays[-1])
    return arrays


def test_a_graph_keeps_a_long_lists_numbers(emulator, monkeypatch, made):
    backend = backends.on_emulator(emulator, monkeypatch)
    images, boxes = random_images(np.random.default_rng(0), 100, 9)
    there, results = [*map(backend.put, images)], []
    replay = emulator.record(
        lambda _: results.append(co.crop_resize(there, 4, boxes=boxes, layout="HWC"))
    )
    expected = co.crop_resize(images, 4, boxes=boxes, layout="HWC")
    boxes[:] = 0
    replay()
    np.testing.assert_array_equal(results[0], expected)


def test_a_large_image_gets_more_blocks(emulator, monkeypatch, made):
    """It has fifty times the pixels of the others, and all results have one size."""
    images = [noise((1, side, side), "uint8") for side in (181, 1280, 181)]
    run(backends.on_emulator(emulator, monkeypatch), images, 32)
    memory = next(each for each in made if each.dtype == "uint8" and each.ndim == 1)
    jobs = memory[3 * 136 :][: 12 * emulator.launched[-1].blocks].view("int32")[::3]
    small, large, _ = np.bincount(jobs[jobs >= 0])
    assert large >= 25 * small
