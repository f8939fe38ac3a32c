"""Masks, the L1 term, volumes and signals: the definition against outside formulas, and the kernels
against the definition."""

import numpy as np
import pytest
import pytorch_msssim
import torch
from skimage.metrics import structural_similarity
from torch.nn import functional

import cupyops as co
from tests.images import noise, noise_pair, relative_error
from tests.ops.ssim.oracle import assert_matches_definition

PADDINGS = ["same", "valid", "reflect"]
SHAPES = {"NCW": (2, 3, 41), "NCHW": (2, 3, 19, 23), "NCDHW": (2, 2, 13, 12, 15)}


def plain_map(x, y, padding):
    """The textbook formula on channels-first tensors, from grouped convolutions."""
    axes, channels = x.ndim - 2, x.shape[1]
    taps = torch.exp(-(torch.arange(-5, 6, dtype=x.dtype) ** 2) / 4.5)
    window = taps = taps / taps.sum()
    for _ in range(axes - 1):
        window = window[..., None] * taps

    def blur(image):
        widths = [0 if padding == "valid" else 5] * 2 * axes
        image = functional.pad(image, widths, "reflect" if padding == "reflect" else "constant")
        weights = window.expand(channels, 1, *window.shape)
        return getattr(functional, f"conv{axes}d")(image, weights, groups=channels)

    mx, my = blur(x), blur(y)
    spread, covariance = blur(x * x + y * y) - mx**2 - my**2, blur(x * y) - mx * my
    return (2 * mx * my + 1e-4) * (2 * covariance + 9e-4) / (mx**2 + my**2 + 1e-4) / (spread + 9e-4)


def plain(x, y, mask, padding, reduction, weight):
    def reduced(values):
        margin = (x.shape[-1] - values.shape[-1]) // 2
        weights = mask.expand(x.shape)[(..., *[slice(margin, -margin or None)] * (x.ndim - 2))]
        if reduction == "none":
            return weights * values
        axes = tuple(range(reduction == "image", x.ndim))
        return (weights * values).sum(axes) / weights.sum(axes)

    scores = plain_map(x, y, padding)
    if weight is None:
        return reduced(scores)
    return (1 - weight) * reduced((x - y).abs()) + weight * reduced(1 - scores)


@pytest.mark.sweep(7)
@pytest.mark.parametrize("layout", SHAPES)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    ("weight", "reduction"),
    [(None, "mean"), (None, "image"), (None, "none"), (0.2, "mean"), (0.7, "image"), (0.3, "none")],
)
@pytest.mark.parametrize("masked", [False, True])
def test_the_definition_is_the_plain_formula(layout, padding, weight, reduction, masked):
    shape = SHAPES[layout]
    x, y = noise_pair(shape, "float64")
    mask = noise((2, 1, *shape[2:]), seed=5).astype("float64") if masked else None
    function, options = (
        (co.ssim, {}) if weight is None else (co.l1_ssim_loss, {"ssim_weight": weight})
    )
    options |= {"padding": padding, "reduction": reduction, "mask": mask, "layout": layout}
    if weight and reduction == "none" and padding == "valid":
        with pytest.raises(ValueError, match="the L1 term covers the whole image"):
            function(x, y, **options)
        return
    result, pullback = co.vjp(function, x, y, wrt=(0, 1), **options)
    upstream = np.asarray(noise(result.shape, seed=3), "float64")
    leaves = [torch.tensor(image, requires_grad=True) for image in (x, y)]
    expected = plain(*leaves, torch.tensor(mask if masked else 1.0), padding, reduction, weight)
    np.testing.assert_allclose(result, expected.detach(), atol=1e-12)
    gradients = torch.autograd.grad(expected, leaves, torch.tensor(upstream))
    for actual, right in zip(pullback(upstream), gradients, strict=True):
        assert relative_error(actual, right.numpy()) < 1e-11


@pytest.mark.parametrize("shape", [(14, 17, 19), (60,)])
def test_scikit_image(backend, shape):
    x, y = noise_pair(shape)
    options = {"window": 7, "sigma": None, "padding": "valid", "sample_covariance": True}
    actual = co.ssim(backend.put(x), backend.put(y), layout="DHW"[-len(shape) :], **options)
    expected = structural_similarity(x.astype("float64"), y.astype("float64"), data_range=1)
    assert backend.get(actual) == pytest.approx(expected, abs=1e-5)


def test_pytorch_msssim_on_volumes(backend):
    x, y = noise_pair((2, 2, 14, 17, 19))
    leaf = torch.tensor(x, requires_grad=True)
    expected = pytorch_msssim.ssim(leaf, torch.tensor(y), data_range=1)
    value, (gradient,) = co.value_and_grad(co.ssim, backend.put(x), backend.put(y), padding="valid")
    assert backend.get(value) == pytest.approx(expected.item(), abs=1e-5)
    assert (
        relative_error(backend.get(gradient), torch.autograd.grad(expected, leaf)[0].numpy()) < 1e-5
    )


# The shape, the layout, the mask's shape and type, wrt, and the options.
KERNEL_CASES = {
    "image": ((2, 3, 37, 101), "NCHW", None, (0,), {}),
    "bool mask": ((2, 3, 37, 101), "NCHW", ((37, 101), "bool"), (0,), {"reduction": "image"}),
    "valid": ((2, 2, 30, 300), "NCHW", ((2, 1, 30, 300), "float32"), (1,), {"padding": "valid"}),
    "last": ((2, 30, 70, 3), "NHWC", ((1, 30, 1, 3), "float16"), (0, 1), {"padding": "reflect"}),
    "map": ((3, 21, 50), "CHW", ((3, 1, 50), "uint8"), (0, 1), {"reduction": "none"}),
    "signal": ((2, 3, 700), "NCW", ((700,), "float64"), (0,), {"padding": "valid"}),
    "signal map": ((300, 2), "WC", None, (1,), {"padding": "reflect", "reduction": "none"}),
    "volume": ((2, 2, 45, 9, 21), "NCDHW", None, (0,), {"reduction": "image"}),
    "valid volume": ((47, 12, 14), "DHW", ((47, 12, 14), "bool"), (0, 1), {"padding": "valid"}),
    "mirrored volume": (
        (3, 7, 20, 2),
        "DHWC",
        ((3, 1, 20), "float32"),
        (1,),
        {"padding": "reflect"},
    ),
    "volume map": (
        (2, 25, 6, 7),
        "NDHW",
        ((25, 6, 7), "bool"),
        (0,),
        {"reduction": "none", "window": 3},
    ),
}


@pytest.mark.sweep(5)
@pytest.mark.parametrize("function", [co.ssim, co.l1_ssim_loss], ids=["ssim", "loss"])
@pytest.mark.parametrize("case", KERNEL_CASES)
def test_the_kernels(backend, function, case):
    shape, layout, mask, wrt, options = KERNEL_CASES[case]
    if mask:
        weights = noise(mask[0], seed=5)
        weights = weights > 0.4 if mask[1] in ("bool", "uint8") else weights
        options = options | {"mask": backend.put(weights.astype(mask[1]))}
    x, y = map(backend.put, noise_pair(shape))
    assert_matches_definition(backend, x, y, wrt, function, layout=layout, **options)


@pytest.mark.parametrize("layout", ["HW", "DHW", "W"])
def test_a_valid_map_under_a_mask(backend, layout):
    shape = (13, 14, 30)[-len(layout) :]
    x, y, mask = map(backend.put, (*noise_pair(shape), noise(shape, seed=5)))
    assert_matches_definition(
        backend, x, y, padding="valid", reduction="none", mask=mask, layout=layout
    )


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("types", "options"),
    [
        (("float64", "float64"), {"window": 5}),
        (("float16", "uint8"), {"sigma": None}),
        (("float32", "int16"), {"data_range": 255, "window": 21, "sigma": 3}),
    ],
)
@pytest.mark.parametrize("layout", ["HWC", "DHW"])
def test_types_and_strides(backend, types, options, layout):
    x, y = noise_pair((12, 40, 3) if layout == "HWC" else (7, 40, 9))
    x, y = x * options.get("data_range", 1), y * (1 if types[1] == "float64" else 255)
    x, y = backend.put(x.astype(types[0]))[:, ::2], backend.put(y.astype(types[1]))[::-1, 20:]
    assert_matches_definition(backend, x, y, function=co.l1_ssim_loss, layout=layout, **options)


@pytest.mark.parametrize("padding", ["valid", "reflect"])
def test_volumes_far_from_zero(backend, padding):
    x, y = (100 + 0.01 * image for image in noise_pair((2, 12, 13, 20)))
    x[1] -= 300
    y[1] -= 300
    options = {"layout": "NDHW", "padding": padding, "reduction": "image"}
    expected = co.ssim(x.astype("float64"), y.astype("float64"), **options)
    actual = co.ssim(backend.put(x), backend.put(y), **options)
    np.testing.assert_allclose(backend.get(actual), expected, atol=1e-5)


def test_zero_padding_of_a_volume_far_from_zero(backend):
    x, y = (backend.put(5 + image) for image in noise_pair((14, 13, 20), "float64"))
    assert_matches_definition(backend, x, y, layout="DHW")


def test_a_nan_in_a_volume_spoils_only_its_windows(backend):
    x, y = noise_pair((2, 9, 10, 11))
    x[0, 4, 5, 0] = np.nan
    scores = backend.get(
        co.ssim(*map(backend.put, (x, y)), window=3, reduction="none", layout="CDHW")
    )
    expected = np.zeros(x.shape, bool)
    expected[0, 3:6, 4:7, :2] = True
    assert np.array_equal(np.isnan(scores), expected)


@pytest.mark.parametrize("function", [co.ssim, co.l1_ssim_loss], ids=["ssim", "loss"])
def test_an_empty_mask_gives_zero(backend, function):
    x, y = map(backend.put, noise_pair((2, 3, 20, 30)))
    mask = backend.put(np.array([False, True]).reshape(2, 1, 1, 1))
    values, pullback = co.vjp(function, x, y, mask=mask, reduction="image")
    whole = backend.get(function(x, y, reduction="image"))
    assert backend.get(values).tolist() == [0, pytest.approx(whole[1], abs=1e-6)]
    gradient = backend.get(pullback(backend.put(np.ones(2, "float32")))[0])
    assert not gradient[0].any()
    assert gradient[1].all()


@pytest.mark.parametrize(
    "function", [co.ssim, co.l1_ssim_loss, co.ms_ssim], ids=lambda f: f.__name__
)
@pytest.mark.parametrize("shape", [(0, 1, 200, 200), (0, 1, 200, 200, 200)])
def test_an_empty_batch(backend, function, shape):
    x = backend.put(np.zeros(shape, "float32"))
    result, pullback = co.vjp(function, x, x, reduction="image")
    assert (result.shape, pullback(1)[0].shape) == ((0,), shape)


def test_a_mask_that_is_empty_only_where_the_scores_are(backend):
    x, y = noise_pair((20, 30))
    mask = np.zeros((20, 30), bool)
    mask[0] = True
    x, y, on_device = map(backend.put, (x, y, mask))
    loss = backend.get(co.l1_ssim_loss(x, y, mask=on_device, padding="valid"))
    assert loss == pytest.approx(0.8 * abs(backend.get(x) - backend.get(y))[0].mean())
    assert backend.get(co.ssim(x, y, mask=on_device, padding="valid")) == 0


@pytest.mark.parametrize(
    "divide", [lambda v: v / np.float32(255), lambda v: v * np.float32(1 / 255)]
)
def test_a_render_that_equals_its_photograph_has_no_l1_gradient(backend, divide):
    photo = np.arange(16 * 16 * 3).reshape(16, 16, 3).astype("uint8")
    images = backend.put(divide(photo)), backend.put(photo)
    loss, (gradient,) = co.value_and_grad(co.l1_ssim_loss, *images, ssim_weight=0, layout="HWC")
    assert backend.get(loss) < 1e-7
    assert not backend.get(gradient).any()


@pytest.mark.parametrize("layout", ["CHW", "DHW"])
def test_equal_pixels_far_from_zero_have_no_l1_gradient(backend, layout):
    x, y = (1000 + image for image in noise_pair((3, 20, 30)))
    y[:, 5:9, 10:20] = x[:, 5:9, 10:20]
    images = backend.put(x), backend.put(y)
    _, (gradient,) = co.value_and_grad(co.l1_ssim_loss, *images, ssim_weight=0, layout=layout)
    assert np.array_equal(np.sign(backend.get(gradient)), np.sign(x - y))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"mask": np.ones((30, 20))},
            ValueError,
            r"\(30, 20\), which does not .* \(2, 3, 20, 30\)",
        ),
        (
            {"mask": np.ones((3, 20, 30))},
            ValueError,
            r"as many axes as x, or all but C, or only .* \(20, 30\)",
        ),
        ({"mask": np.ones((20, 30), complex)}, TypeError, "mask has type complex128"),
        ({"ssim_weight": 1.5}, ValueError, "ssim_weight=1.5 must lie between 0 and 1"),
        ({"ssim_weight": -0.1}, ValueError, "ssim_weight=-0.1 must lie between 0 and 1"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        co.l1_ssim_loss(*noise_pair((2, 3, 20, 30)), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "layout"), [((1, 3, 1080, 1921), "NCHW"), ((2, 90, 130, 141), "NDHW")]
)
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_full_size(backend, shape, layout):
    x, y, mask = map(
        backend.put, (*noise_pair(shape), noise(shape[-len(layout) + 1 :])[None] > 0.3)
    )
    assert_matches_definition(backend, x, y, function=co.l1_ssim_loss, mask=mask, layout=layout)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("backend", "seed"),
    [("emulated", seed) for seed in range(8)]
    + [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(8, 68)],
    indirect=["backend"],
)
def test_random_calls(backend, seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    layout = pick("NCHW", "NHWC", "NCDHW", "NDHWC", "DHW", "NCW", "WC")
    window, padding = pick(3, 5, 7, 11), pick(*PADDINGS)
    least, most = window if padding == "valid" else 1, 30 if "D" in layout else 300
    lengths = {axis: pick(least, least + 1, random.integers(least, most)) for axis in "DHW"}
    shape = [lengths.get(axis) or pick(1, 2, 3, 6) for axis in layout]
    function, wrt = pick(co.ssim, co.l1_ssim_loss), pick((), (0,), (1,), (0, 1))
    has_map = function is co.ssim or padding != "valid"
    options = {"window": window, "padding": padding, "layout": layout}
    options["reduction"] = pick("mean", "image", *["none"] * has_map)
    if pick(False, True):
        options["mask"] = backend.put(0.1 + noise([pick(1, n, n) for n in shape], seed=5))
    x, y = map(backend.put, noise_pair(shape, "float64"))
    assert_matches_definition(backend, x, y, wrt, function, **options)
