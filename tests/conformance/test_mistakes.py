"""In every operator and front end, a likely mistake gets an error or a warning that names it."""

import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import cupyops as co
import cupyops.dask
import cupyops.jax
import cupyops.torch
from cupyops import proximal as px
from tests.conformance.cases import CASES
from tests.images import noise, noise_pair

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PLAIN = list({case.function: case for case in reversed(CASES)}.values())
FRONT_ENDS = {
    "arrays": (co, np.asarray),
    "torch": (cupyops.torch, torch.from_numpy),
    "jax": (cupyops.jax, jnp.asarray),
    "dask": (cupyops.dask, da.from_array),
}
SCORES = {"ssim": {}, "l1_ssim_loss": {}, "psnr": {}, "ms_ssim": {"weights": (1,)}}


def with_hole(array):
    holed = np.array(array)
    holed.flat[0] = -9999
    return np.ma.masked_equal(holed, -9999)


def calls(names):
    pairs = [(n, f) for n in names for f, (module, _) in FRONT_ENDS.items() if hasattr(module, n)]
    return pytest.mark.parametrize(("name", "front_end"), pairs)


def call(name, front_end, *images, **options):
    module, convert = FRONT_ENDS[front_end]
    return np.asarray(getattr(module, name)(*map(convert, images), **options))


@pytest.mark.parametrize("module", [co, cupyops.jax, cupyops.dask], ids=lambda m: m.__name__)
@pytest.mark.parametrize("case", PLAIN, ids=str)
def test_a_masked_array(case, module):
    module = module if hasattr(module, case.operator.name) else co
    function, inputs = case.in_front_end(module), case.inputs()
    for i, name in enumerate(case.operator.inputs):
        with pytest.raises(ValueError, match=rf"{name} is a masked array.* {name}\.filled"):
            function(*inputs[:i], with_hole(inputs[i]), *inputs[i + 1 :])
    np.testing.assert_array_equal(function(*map(np.ma.array, inputs)), function(*inputs))


@pytest.mark.parametrize("name", ["x", "y", "mask"])
def test_a_masked_chunk(name):
    arrays = {each: da.from_array(noise((20, 30)), 10) for each in ("x", "y", "mask")}
    arrays[name] = da.ma.masked_less(arrays[name], 0.01)
    with pytest.raises(ValueError, match=f"{name} is a masked array"):
        cupyops.dask.ssim(**arrays).compute()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, a: x - a,
        lambda x, a: a - x,
        lambda x, a: a * x,
        lambda x, a: px.conv(a, x),
        lambda x, a: px.sum_squares(x, b=a),
        lambda x, a: px.weighted_norm1(x, a),
        lambda x, a: px.CompGraph(x).forward(a),
        lambda x, a: px.Problem(px.norm1(x)).solve(x0=a),
        lambda x, a: setattr(x, "value", a),
        lambda x, a: px.Constant(list(a)),
        lambda x, a: co.ssim([a, a], [a, a]),
        lambda x, a: cupyops.torch.bilateral(torch.ones(9, 9), a[0, :2], 1),
    ],
)
def test_a_masked_array_elsewhere(use):
    with pytest.raises(ValueError, match="is a masked array"):
        use(px.Variable((3, 4)), with_hole(noise((3, 4))))


@calls(SCORES)
def test_floats_that_run_to_255(name, front_end):
    x, y = noise_pair((20, 30))
    with pytest.warns(UserWarning, match="y holds floats beyond .* data_range"):
        call(name, front_end, x, 255 * y, **SCORES[name])
    expected = call(name, front_end, x, y, **SCORES[name])
    actual = call(name, front_end, 255 * x, 255 * y, data_range=255, **SCORES[name])
    assert actual == pytest.approx(expected, abs=1e-5)


@calls(SCORES)
def test_bytes_against_floats_of_range_one(name, front_end):
    x, y = noise((20, 30)), noise((20, 30), "uint8")
    with pytest.warns(UserWarning, match="type float32 and y has type uint8.* data_range"):
        call(name, front_end, x, y, data_range=1, **SCORES[name])
    expected = call(name, front_end, x, y, **SCORES[name])
    actual = call(name, front_end, 255 * x, y, data_range=255, **SCORES[name])
    assert actual == pytest.approx(expected, abs=1e-5)


def test_a_warning_of_arguments_comes_at_each_call_and_names_the_users_line(backend):
    device = "cuda" if backend.name == "cuda" else "cpu"
    images = noise((20, 30)), noise((20, 30), "uint8")
    with pytest.warns(UserWarning, match="data_range") as caught:  # noqa: PT031
        for _ in range(2):
            co.ssim(*map(backend.put, images), data_range=1)
            cupyops.torch.ssim(*[torch.from_numpy(a).to(device) for a in images], data_range=1)
    assert [warning.filename for warning in caught] == [__file__] * 4


@calls(["resize", "ssim", "bilateral"])
def test_clips_that_would_be_taken_for_volumes(name, front_end):
    images = noise_pair((2, 8, 3, 16, 16))[: 2 if name == "ssim" else 1]
    options = {"resize": {"size": 8}, "bilateral": {"sigma_spatial": 1, "sigma_range": 1}}
    with pytest.warns(UserWarning, match='volumes of depth 3.* layout="NTCHW".* layout="NCDHW"'):
        result = call(name, front_end, *images, **options.get(name, {}))
    meant = call(name, front_end, *images, layout="NCDHW", **options.get(name, {}))
    np.testing.assert_array_equal(result, meant)


@pytest.mark.parametrize("value", ["1", max], ids=["string", "callable"])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_what_is_no_number(front_end, value):
    with pytest.raises(TypeError, match=r"data_range must be a .* Pass one between") as caught:
        call("ssim", front_end, *noise_pair((20, 30)), data_range=value)
    assert "float()" not in str(caught.value)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_callable_for_a_sigma(front_end):
    with pytest.raises(TypeError, match="sigma_range must be a number or"):
        call("bilateral", front_end, noise((20, 30)), sigma_spatial=1, sigma_range=max)


def test_a_list_of_images(backend):
    small, large = backend.put(noise((9, 9))), backend.put(noise((9, 12)))
    advice = "separate calls" if backend.name == "cpu" else "cupy.stack"
    with pytest.raises(TypeError, match=f"x must be one array, but is a list .*{advice}"):
        co.resize([small, large], 4)


@pytest.mark.parametrize("front_end", ["torch", "jax"])
def test_a_list_of_images_in_an_adapter(front_end):
    module, convert = FRONT_ENDS[front_end]
    with pytest.raises(TypeError, match=r"not list\. Stack images"):
        module.resize([convert(noise((9, 9)))] * 2, (4, 4))


@pytest.mark.parametrize("sigma", [1e-50, np.array(1e-50)], ids=["number", "array"])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_sigma_under_float32s_range_does_not_become_zero(front_end, sigma):
    x = noise((20, 30))
    result = call("bilateral", front_end, x, sigma_spatial=1, sigma_range=sigma)
    np.testing.assert_array_equal(result, x)
