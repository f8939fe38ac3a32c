"""Every kernel compiles for every supported GPU, and fits it."""

import itertools

import numpy as np
import pytest

from cupyops.ops import (
    bilateral,
    crop_resize,
    mode_seeking,
    nlm,
    projection,
    simplex,
    warp,
    wavelet,
)
from cupyops.ops.bilateral_grid import BILATERAL_GRID
from cupyops.ops.ms_ssim import MS_SSIM
from cupyops.ops.psnr import PSNR
from cupyops.ops.resize import RESIZE
from cupyops.ops.resize.call import Options as ResizeOptions
from cupyops.ops.ssim import L1_SSIM_LOSS, SSIM
from cupyops.ops.ssim.call import MAX_WINDOW
from cupyops.ops.ssim.options import LossOptions, Options
from cupyops.runtime.batches import describe_folded
from cupyops.runtime.kernel import SOURCES
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.steps import UPLOAD, Upload
from tests import backends
from tests.emulator.device import Emulator
from tests.images import noise_pair
from tests.kernels import nvrtc
from tests.kernels.nvrtc import TARGETS
from tests.ops.projection.scans import random_scan
from tests.ops.ssim.oracle import assert_matches_definition

CHANNELS_LAST = (0, 2, 3, 1)

# The two types, the order of memory, wrt and the options. Together they take every branch.
CALLS = {
    "value": ("float32", "float32", None, (), Options()),
    "training": ("float32", "float32", None, (0,), Options()),
    "halves": ("float16", "bfloat16", CHANNELS_LAST, (0, 1), Options(reduction="image")),
    "map": ("bfloat16", "uint8", None, (0,), Options(reduction="none", padding="reflect")),
    "wide": ("float64", "int16", None, (0,), Options(1, window=33, padding="valid")),
}
RESIZE_TYPES = ["float32", "float64", "uint8", "int16", "bfloat16"]

# x's shape, the guide's channels (None if x guides itself), the two types and the radius.
BILATERAL_CALLS = {
    "volume": ((1, 1, 99, 99, 99), 1, "float32", "float32", 3),
    "colour": ((1, 3, 99, 99), None, "bfloat16", None, 32),
    "features": ((1, 9, 99, 99), 5, "float16", "float64", 2),
}
# The operator, the images' shape, the mask's type or None, and the options.
IMAGES, VOLUME = (2, 3, 300, 400), (2, 1, 200, 200, 200)
SSIM_FAMILY_CALLS = {
    "masked loss": (L1_SSIM_LOSS, IMAGES, "bool", LossOptions()),
    "masked volumes": (L1_SSIM_LOSS, VOLUME, "float16", LossOptions(reduction="none")),
    "signals": (SSIM, (9999,), None, Options(padding="reflect")),
    "levels": (MS_SSIM, VOLUME, None, MS_SSIM.options()),
    "zeroed loss": (L1_SSIM_LOSS, IMAGES, "bool", LossOptions(masking="zero", terms=True)),
    "thin volumes": (SSIM, (1, 3, 5, 99, 99), None, Options(window=(1, 7, 3), luma=True)),
    "psnr": (PSNR, IMAGES, None, PSNR.options()),
    "psnr of luma": (PSNR, IMAGES, "float16", PSNR.options(luma=True)),
}
MUST_NOT_SPILL = ("value", "training", "float32", "volume", "photographs", "slices", "cone")
MUST_NOT_SPILL += ("grid", "grid in runs")
# The shapes of x, the grid and any guide, and their type.
GRID_CALLS = {
    "grid": ([IMAGES, (2, 12, 8, 16, 16)], "float32"),
    "grid in runs": ([(1, 3, 1080, 1920), (1, 12, 8, 16, 16)], "float32"),
    "largest grid": ([(2, 4, 99, 99), (1, 20, 64, 64, 64), (2, 99, 99)], "float64"),
}
# x's shape and type, and the options.
RESIZE_CALLS = {
    "own weights": ((1, 3, 90, 70), "float32", ResizeOptions((40, 99), mode="lanczos")),
    "long windows": ((9, 3), "float64", ResizeOptions((9, 3), original=(9, 9999))),
    "labels": ((1, 9, 9, 9, 9), "int64", ResizeOptions((4, 20, 7), mode="nearest")),
    "plain": ((3, 90, 70), "uint8", ResizeOptions((9, 7), mode="bicubic", antialias=False)),
    "plain transposed": (
        (3, 3, 3),
        "float64",
        ResizeOptions(3, antialias=False, original=(3, 90, 70)),
    ),
}
# The first image's shape and type, and the options.
CropOptions = crop_resize.Options
CROP_CALLS = {
    "photographs": (
        (3, 500, 400),
        "uint8",
        CropOptions((224,), mean=(0.5,), listed=9, totals=(9 * 600_000, 9 * 903, 200_000)),
    ),
    "crops": ((9, 3, 90, 70), "float32", CropOptions((32,), mode="bicubic")),
    "wide crops": ((9, 7, 90, 70), "float64", CropOptions((32,), mode="lanczos")),
    "crops of labels": ((9, 1, 90, 70), "int64", CropOptions((32,), mode="nearest")),
    "crops of halves": ((9, 2, 90, 70), "bfloat16", CropOptions((32,), mode="nearest")),
}
# The operator, the scan, the array's shape and its type. Each is compiled with its transpose.
FAN, CONE = (random_scan(kind, 0) for kind in ("fan", "cone"))
TILTED = random_scan("tilted parallel", 0)
PROJECTION_CALLS = {
    "slices": (projection.PROJECT, FAN[0], (32, *FAN[1]), "float32"),
    "cone": (projection.PROJECT, CONE[0], CONE[1], "float32"),
    "tilted": (projection.PROJECT, TILTED[0], (3, *TILTED[1]), "bfloat16"),
    "fbp": (projection.FBP, FAN[0], (32, *FAN[2]), "float64"),
    "fdk": (projection.FBP, CONE[0], CONE[2], "float16"),
}
EVERY_CALL = [
    *PROJECTION_CALLS,
    *CROP_CALLS,
    *RESIZE_CALLS,
    "copy",
    "warp",
    "simplex",
    "wavelets",
    "long wavelets",
    "non-local means",
    *CALLS,
    *SSIM_FAMILY_CALLS,
    *GRID_CALLS,
    *RESIZE_TYPES,
    *BILATERAL_CALLS,
    "mode seeking",
]


def training_launches(operator, inputs, options, wrt, limits):
    passes = [operator.forward(inputs, options, wrt)]
    if wrt:
        result, saved = passes[0].outputs[0], passes[0].outputs[operator.results(options) :]
        arrays = [*inputs, result, *[result] * operator.keeps_result, *saved]
        passes.append(operator.backward(arrays, options, wrt))
    return [launch for step in passes for launch in step.cuda(limits)]


def ssim_launches(limits, x_type, y_type, order, wrt, options, shape=(2, 3, 300, 400)):
    images = [dense(shape, dtype, order) for dtype in (x_type, y_type)]
    return training_launches(SSIM, images, options, wrt, limits)


def bilateral_launches(limits, shape, guides, x_type, guide_type, radius):
    guide = [dense((shape[0], guides, *shape[2:]), guide_type)] if guides else []
    inputs = [dense(shape, x_type), *guide, *[dense((), "float32")] * 2]
    operator = bilateral.JOINT_BILATERAL if guides else bilateral.BILATERAL
    options = bilateral.Options((radius,), f"NC{'DHW'[2 - len(shape) :]}")
    return training_launches(operator, inputs, options, tuple(range(len(inputs))), limits)


def resize_launches(limits, dtype, shape=(2, 3, 900, 4000), size=(400, 1500), order=None):
    return RESIZE.forward(
        [dense(shape, dtype, order)], ResizeOptions(size, layout="NCHW"), ()
    ).cuda(limits)


def launches_of(call, limits):
    if call in CALLS:
        return ssim_launches(limits, *CALLS[call])
    if call in SSIM_FAMILY_CALLS:
        operator, shape, mask, options = SSIM_FAMILY_CALLS[call]
        mask = mask and dense(shape[2:], mask)
        operator, inputs = operator.on([dense(shape, "float32")] * 2, mask)
        return training_launches(operator, inputs, options, (0,), limits)
    if call in PROJECTION_CALLS:
        operator, scan, shape, dtype = PROJECTION_CALLS[call]
        options = operator.tidy(operator.options(scan))
        there = operator.forward([dense(shape, dtype)], options, ())
        back = operator.forward(there.outputs, operator.transpose(shape, options), ())
        steps = (*there.cuda(limits), *back.cuda(limits))
        return [step for step in steps if not isinstance(step, Upload)]
    if call in GRID_CALLS:
        x, grid, guide = [*[dense(s, GRID_CALLS[call][1]) for s in GRID_CALLS[call][0]], None][:3]
        operator, inputs = BILATERAL_GRID.on([x, grid], guide)
        return training_launches(operator, inputs, operator.options(), (0, 1), limits)
    if call in BILATERAL_CALLS:
        return bilateral_launches(limits, *BILATERAL_CALLS[call])
    if call in RESIZE_CALLS:
        shape, dtype, options = RESIZE_CALLS[call]
        return RESIZE.forward([dense(shape, dtype)], options, ()).cuda(limits)
    if call in CROP_CALLS:
        shape, dtype, options = CROP_CALLS[call]
        inputs, wrt = [dense(shape, dtype)], (0,) * ("float" in dtype)
        steps = training_launches(crop_resize.CROP_RESIZE, inputs, options, wrt, limits)
        return [UPLOAD if isinstance(step, Upload) else step for step in steps]
    if call == "warp":
        inputs = [dense((9, 9, 3), "float32"), dense((2, 3, 3), "float64")]
        options = [warp.Options((9, 9), (9, 9), each) for each in (False, True)]
        return [k for each in options for k in warp.WARP.forward(inputs, each, ()).cuda(limits)]
    if call.endswith("wavelets"):
        dtype, taps = ("float32", (8, 8, 8)) if call == "wavelets" else ("float64", (102, 102, 60))
        return [
            launch
            for axes, count in enumerate(taps, 1)
            for launch in wavelet.WAVELET.forward(
                [dense((*[256] * axes, 1), dtype)],
                wavelet.Options(((0.5,) * count,) * 2, 1, axes, is_inverse=axes == 2),
                (),
            ).cuda(limits)
        ]
    if call == "simplex":
        lines = [dense((9, n), "float32") for n in (3, 999)]
        return [
            simplex.SIMPLEX.forward([z], simplex.Options(-1), ()).cuda(limits)[0] for z in lines
        ]
    if call == "non-local means":
        image = [dense((99, 99, 3), "float32")]
        passes = (
            nlm.MEANS.forward(image, nlm.Options(3, 11), ()),
            nlm.EXTREMES.forward(image, None, ()),
        )
        return [launch for each in passes for launch in each.cuda(limits)]
    if call == "copy":
        clips, options = (
            dense((2, 3, 9, 9), "float16", (1, 0, 2, 3)),
            ResizeOptions(4, layout="NTHW"),
        )
        return describe_folded(RESIZE.forward, [clips], options, ()).cuda(limits)
    if call == "mode seeking":
        inputs = [dense((4, 999), dtype) for dtype in ("bfloat16", "uint8", "float32", "float32")]
        operator = mode_seeking.MODE_SEEKING_LOSS
        return training_launches(operator, inputs, operator.options(), (0,), limits)
    return resize_launches(limits, call)


def test_the_calls_reach_every_kernel():
    launched = {k.kernel.name for call in EVERY_CALL for k in launches_of(call, TARGETS[90])}
    assert launched == {path.stem for path in SOURCES.glob("*/*.cu")}


@pytest.mark.parametrize(
    "target", [t if t == 90 else pytest.param(t, marks=pytest.mark.sweep(1)) for t in TARGETS]
)
@pytest.mark.parametrize("call", EVERY_CALL)
def test_compiles_and_fits(compiler, call, target):
    limits = TARGETS[target]
    for launch in launches_of(call, limits):
        used = nvrtc.compile_kernel(compiler, launch.kernel, target)
        assert used.static_shared_bytes == 0  # the runtime offers it all as dynamic memory
        assert launch.shared_bytes <= limits.shared_per_block
        assert used.registers * launch.threads <= 64 * 1024
        if call in MUST_NOT_SPILL and target == 90:
            # A few words may spill. An array that has left its registers would be hundreds.
            assert used.spilled_bytes <= 64


@pytest.mark.parametrize("limits", TARGETS.values(), ids=map(str, TARGETS))
def test_every_plan_fits_shared_memory_and_its_scratch(limits):
    for window, dtype, channels, wrt, reduction in itertools.product(
        (3, 7, 11, 13, 21, 33, MAX_WINDOW, (3, MAX_WINDOW), (MAX_WINDOW, 3)),
        ("float32", "float64"),
        (1, 3, 5, 64),
        ((), (0,), (0, 1)),
        ("image", "none"),
    ):
        images = [dense((9, channels, 700, 2000), dtype, CHANNELS_LAST)] * 2
        options = Options(window=window, reduction=reduction, padding="reflect")
        launches = ssim_launches(limits, dtype, dtype, CHANNELS_LAST, wrt, options, images[0].shape)
        assert max(launch.shared_bytes for launch in launches) <= limits.shared_per_block
        if reduction == "image":
            planes = next(launch for launch in launches if launch.kernel.name == "ssim")
            assert planes.blocks <= SSIM.forward(images, options, wrt).scratch()[0].size


@pytest.mark.sweep(2)
@pytest.mark.parametrize("target", [75, 86])
@pytest.mark.parametrize(("dtype", "reduction"), [("float32", "mean"), ("float64", "none")])
def test_the_plans_for_small_gpus_are_right(emulator_cache, monkeypatch, target, dtype, reduction):
    emulator = Emulator(emulator_cache, TARGETS[target]._replace(multiprocessors=2))
    backend = backends.on_emulator(emulator, monkeypatch)
    for layout in ("CHW", "HWC"):
        x, y = (
            backend.put(np.einsum(f"CHW->{layout}", a)) for a in noise_pair((3, 30, 190), dtype)
        )
        assert_matches_definition(backend, x, y, reduction=reduction, layout=layout)


def test_a_new_size_needs_no_new_kernel():
    shapes = [(1, 3, 11, 11), (2, 1, 64, 3000), (70000, 2, 17, 5), (5, 5, 1080, 1920)]
    call = CALLS["training"]
    assert len({tuple(k.kernel for k in ssim_launches(TARGETS[90], *call, s)) for s in shapes}) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_resize_has_few_kernels_for_every_size_and_they_fit(dtype):
    sides = (1, 16, 300, 8000)
    launches = [
        launch
        for channels, height, width, *size in itertools.product((1, 3, 150, 200), *[sides] * 4)
        for order in (None, CHANNELS_LAST)
        for launch in resize_launches(TARGETS[75], dtype, (2, channels, height, width), size, order)
    ]
    # Beside these, one writes tables, and one for each index copies an image of the same size.
    settings = {each.kernel.settings for each in launches if each.kernel.name == "resample"}
    classes = [(dict(each)["Index"], dict(each)["OWN_WEIGHTS"]) for each in settings]
    assert len(classes) == len(set(classes)) <= 3
    assert len({launch.kernel for launch in launches}) <= len(classes) + 3
    assert max(launch.shared_bytes for launch in launches) <= TARGETS[75].shared_per_block


@pytest.mark.parametrize("limits", TARGETS.values(), ids=map(str, TARGETS))
def test_every_bilateral_plan_fits_shared_memory(limits):
    for (sides, radius), channels, guides, dtype in itertools.product(
        [((99,), 64), ((99, 99), 1), ((99, 99), 64), ((99, 99, 99), 2), ((99, 99, 99), 32)],
        (1, 3, 32),
        (None, 1, 16, 32),
        ("float32", "float64"),
    ):
        if dtype == "float32" or (guides or channels) <= 16:
            launches = bilateral_launches(
                limits, (2, channels, *sides), guides, dtype, dtype, radius
            )
            assert max(launch.shared_bytes for launch in launches) <= limits.shared_per_block


def test_a_new_size_needs_no_new_bilateral_kernel():
    shapes = [(1, 1, 2, 2, 2), (2, 1, 64, 3000, 5), (70000, 1, 17, 5, 9), (1, 1, 256, 256, 256)]
    call = BILATERAL_CALLS["volume"][1:]
    kernels = {tuple(k.kernel for k in bilateral_launches(TARGETS[90], s, *call)) for s in shapes}
    assert len(kernels) == 1


def test_the_stride_of_an_axis_of_length_one_is_ignored():
    crop = Spec((1, 3, 20, 30), (2**33, 600, 30, 1), "float32")
    (launch,) = RESIZE.forward([crop], ResizeOptions((9, 9)), ()).cuda(TARGETS[90])
    assert dict(launch.kernel.settings)["Index"] == "int32"
