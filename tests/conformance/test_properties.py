"""Every operator equals its float64 definition, over random shapes, memory, types and options."""

import numpy as np
import pytest

import cupyops as co
from cupyops.runtime.functions import OPERATORS
from tests import backends
from tests.images import noise
from tests.ops.crop_resize.oracle import random_boxes
from tests.ops.projection.scans import CIRCULAR, KINDS, random_scan

FLOATS = ["float32", "float32", "float64", "float16", "bfloat16"]
TOPS = {"uint8": 255, "uint16": 65535, "int16": 4095}
# Relative to the norm. An image of a few pixels cannot average float32's cancellation away.
TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
RESIZING = co.resize, co.crop_resize
PROJECTING = co.project, co.backproject, co.fbp
LONGEST = {1: 600, 2: 60, 3: 14}


class Calls:
    """A seed fixes what selects kernels: types, axes and windows. Each call draws the rest."""

    def __init__(self, function, seed):
        self.function, self._random = function, np.random.default_rng(seed)
        self._spatial = self._pick(["W", "HW", "HW", "HW", "DHW"])
        if function is co.bilateral_grid or (function is co.ms_ssim and self._spatial == "W"):
            self._spatial = "HW"
        order = self._pick(["{}", "C{}", "{}C", "N{}", "NC{}", "N{}C"])
        if function is co.crop_resize:
            self._spatial, order = "HW", "N" + order.lstrip("N")
        self._layout = order.format(self._spatial)
        self._types = [self._pick(FLOATS if seed % 4 else list(TOPS))] * 2
        if seed % 4 == 1:
            self._types[1] = self._pick(FLOATS)
        self._order = np.arange(len(self._layout))
        if seed % 3 == 2:
            self._random.shuffle(self._order)
        self._channels = self._pick([1, 2, 3, 3, 4, 5])
        self._window = self._pick([3, 5, 7, 11][: 2 if self._spatial == "DHW" else None])
        self._reduction = self._pick(
            ["mean", "image", "none"][: 2 if function in (co.ms_ssim, co.psnr) else 3]
        )
        self._padding = self._pick(["same", "valid", "reflect"])
        if function is co.l1_ssim_loss and (self._reduction, self._padding) == ("none", "valid"):
            self._padding = "same"
        self._is_masked = self._pick([False, True])
        self._masking = self._pick(["weight", "zero"])
        self._is_luma = "C" in self._layout and self._channels == 3 and self._pick([False, True])
        self._windows = [self._window, *[self._pick([1, 3, 5]) for _ in self._spatial[1:]]]
        self._random.shuffle(self._windows)
        if self._pick([False, True]):
            self._windows = self._window
        kinds = CIRCULAR if function is co.fbp else KINDS
        self._scan_kind = kinds[seed % len(kinds)]
        self._outputs = self._pick([1, 2, 3, 4]) if "C" in self._layout else 1

    def _pick(self, options):
        return options[self._random.integers(len(options))]

    def _shape(self, shortest):
        sides = {"N": self._random.integers(1, 4), "C": self._channels}
        longest = LONGEST[len(self._spatial)]
        return [sides.get(a) or shortest + self._random.integers(longest) for a in self._layout]

    def draw(self):
        """The images, the other positional arguments, and the options."""
        options, shortest, numbers = {"layout": self._layout}, 1, []
        if self.function is co.mode_seeking_loss:
            # A sample of one pixel could have slopes beyond float16.
            shape = [self._random.integers(1, 6), *self._shape(8)]
            latents = [noise((shape[0], 7), "float32", self._seed()) for _ in range(2)]
            images = [noise(shape, dtype, self._seed()) for dtype in self._types]
            return [*images, *latents], [], {"form": self._pick(["sample", "batch"])}
        if self.function in PROJECTING:
            return self._projection_call()
        if self.function is co.bilateral_grid:
            return self._grid_call()
        if self.function in RESIZING:
            options |= self._resize_options()
        elif self.function in (co.bilateral, co.joint_bilateral):
            guide = self._types[self.function is co.joint_bilateral]
            numbers = [
                self._random.uniform(0.6, 2),
                TOPS.get(guide, 1) * self._random.uniform(0.2, 1),
            ]
            options["radius"] = self._window // 2
        else:
            options |= {"luma": self._is_luma, "reduction": self._reduction}
            options["data_range"] = TOPS.get(self._types[0], 1)
        if self.function in (co.ssim, co.l1_ssim_loss, co.ms_ssim):
            options["window"] = self._windows
            widest = np.max(self._windows)
            if self.function is co.ms_ssim:
                options["weights"], shortest = (0.4, 0.6), 2 * widest
            else:
                options |= {"padding": self._padding, "masking": self._masking}
                shortest = widest if self._padding == "valid" else 1
        shape = self._shape(shortest)
        x, other = (noise(shape, dtype, self._seed()) for dtype in self._types)
        if OPERATORS[self.function].optional and self._is_masked:
            is_grey = self._is_luma or "radius" in options
            pairs = zip(self._layout, shape, strict=True)
            lengths = [1 if is_grey and axis == "C" else self._pick([1, n]) for axis, n in pairs]
            options["mask"] = noise(lengths, seed=self._seed()) > 0.2
        if self.function is co.crop_resize:
            sides = [[shape[self._layout.index(axis)] for axis in "HW"]] * shape[0]
            options["boxes"] = random_boxes(self._random, sides)
            options["flip"] = self._random.random(shape[0]) < 0.5
        related = ((2 * x.astype("f8") + other.astype("f8")) / 3).astype(other.dtype)
        return [x, related][: OPERATORS[self.function].images], numbers, options

    def _projection_call(self):
        scan, volume, sinogram = random_scan(self._scan_kind, self._seed(), is_near=False)
        batch = self._pick([(), (2,), (2, 7)][: 3 if len(volume) == 2 else 2])
        shape = (*batch, *(volume if self.function is co.project else sinogram))
        return [noise(shape, self._types[0], self._seed())], [scan], {}

    def _grid_call(self):
        """The guide is the default one, or stands among the options."""
        self._channels = min(self._channels, 4)
        sides = dict(zip(self._layout, self._shape(1), strict=True))
        channels, batch = sides.get("C", 1), [self._pick([1, sides["N"]])] if "N" in sides else []
        nodes = [self._pick([1, 2, 8, 11]), *self._random.integers(1, 20, 2)]
        image, other = (dtype if dtype in FLOATS else "float32" for dtype in self._types)
        x = noise(list(sides.values()), image, self._seed())
        grid = noise((*batch, self._outputs * (channels + 1), *nodes), other, self._seed())
        options = {"layout": self._layout}
        if channels != 3:
            shape = [n for axis, n in sides.items() if axis != "C"]
            options["guide"] = noise(shape, "float32", self._seed())
        return [x, grid], [], options

    def _resize_options(self):
        mode = self._pick(["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"])
        antialias = mode in ("box", "hamming", "lanczos") or self._pick([False, True])
        size = 1 + self._random.integers(LONGEST[len(self._spatial)], size=len(self._spatial))
        return {"size": size.tolist(), "mode": mode, "antialias": antialias}

    def _seed(self):
        return self._random.integers(2**31)

    def scattered(self, backend, array):
        """A view on the backend, with gaps, flips and an offset. NaN lies around it, if it can."""
        order = self._order if array.ndim == len(self._order) else np.arange(array.ndim)
        stored = array.transpose(order)
        is_dense = self._pick([False, True])
        steps = [1 if is_dense else self._pick([1, 1, 1, 2, -1]) for _ in order]
        starts = [0 if is_dense else self._pick([0, 1, 3]) for _ in order]
        shape = [i + n * abs(step) for i, n, step in zip(starts, stored.shape, steps, strict=True)]
        offset = self._pick([0, 0, 1, 2])

        def view(flat):
            inner = flat[offset:].reshape(shape)[tuple(slice(i, None) for i in starts)]
            return inner[tuple(slice(None, None, step) for step in steps)]

        base = np.full(offset + np.prod(shape), TOPS.get(array.dtype.name, np.nan), array.dtype)
        view(base)[...] = stored
        return view(backend.put(base)).transpose(*np.argsort(order).tolist())


def assert_near(actual, expected, scale):
    assert actual.shape == expected.shape
    error = actual.astype("f8") - expected
    if actual.dtype.name in TOPS:
        assert np.abs(error).max() <= (actual.dtype != "uint8" or expected.dtype != "uint8")
    else:
        allowed = TOLERANCE[actual.dtype.name] * max(np.linalg.norm(expected.ravel()), scale)
        assert np.linalg.norm(error.ravel()) <= allowed


def assert_matches(backend, calls):
    images, numbers, options = calls.draw()
    print([(a.shape, a.dtype.name) for a in images], numbers, options | {"mask": ..., "guide": ...})
    wrt = tuple(i for i, a in enumerate(images) if a.dtype.name not in TOPS)
    there = [calls.scattered(backend, a) for a in images]
    mask = {name: backend.put(options[name]) for name in ("mask", "guide") if name in options}
    # Resized integers are defined by their own rounding, and uint8 is Pillow's.
    is_own = calls.function in RESIZING and not wrt
    exact = [a if is_own else a.astype("f8") for a in images]
    result = backend.get(calls.function(*there, *numbers, **options | mask))
    assert_near(result, calls.function(*exact, *numbers, **options), 0.1)
    if not wrt or result.dtype.name in TOPS:
        return
    _, pullback = co.vjp(calls.function, *there, *numbers, wrt=wrt, **options | mask)
    _, exact_pullback = co.vjp(calls.function, *exact, *numbers, wrt=wrt, **options)
    # So large that a mean's gradients are about 1, and clear of float16's smallest numbers.
    gain = images[0].size / result.size if result.size < images[0].size / 4 else 1
    gain = (
        1
        if calls.function in (*RESIZING, *PROJECTING, co.bilateral_grid)
        or result.dtype.itemsize == 2
        else gain
    )
    upstream = np.asarray((0.5 + noise(result.shape, seed=2)) * gain).astype(result.dtype)
    gradients = pullback(backend.put(upstream))
    for i, actual, right in zip(wrt, gradients, exact_pullback(upstream.astype("f8")), strict=True):
        assert actual.dtype == images[i].dtype
        assert_near(backend.get(actual), right, 0.1)


every_operator = pytest.mark.parametrize("function", OPERATORS, ids=lambda f: f.__name__)


@pytest.mark.sweep(7)
@every_operator
@pytest.mark.parametrize("seed", range(3))
def test_a_few_calls_on_the_emulator(emulator, monkeypatch, function, seed):
    backend, calls = backends.on_emulator(emulator, monkeypatch), Calls(function, seed)
    for _ in range(3):
        assert_matches(backend, calls)


@pytest.mark.gpu
@every_operator
@pytest.mark.parametrize("seed", range(3, 12))
def test_eighty_calls(function, seed):
    backend, calls = backends.on_gpu(), Calls(function, seed)
    for _ in range(80):
        assert_matches(backend, calls)
