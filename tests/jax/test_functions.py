"""What is particular to the JAX adapter: types, parameters, tracing and errors."""

import gc
import inspect
import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.test_util import check_grads

import cupyops as co
import cupyops.jax as cj
from cupyops import proximal as px
from tests.backends import cpu_and_gpu
from tests.images import noise, noise_pair

X, Y = noise_pair((2, 3, 14, 17))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.uint8, np.float64])
def test_every_type_is_read_as_it_is(backend, jax_device, dtype):
    x, y = ((each * (255 if dtype is np.uint8 else 1)).astype(dtype) for each in (X, Y))
    with jax.enable_x64(dtype is np.float64):
        a, b = jax.device_put((x, y), jax_device)
        actual = [cj.ssim(a, b), cj.resize(a, (5, 30)), cj.bilateral(a, 1, 0.25)]
        actual = list(map(np.asarray, actual))
    a, b = backend.put(x), backend.put(y)
    expected = [co.ssim(a, b), co.resize(a, (5, 30)), co.bilateral(a, 1, 0.25)]
    for result, right in zip(actual, map(backend.get, expected), strict=True):
        assert (result.dtype, result.tobytes()) == (right.dtype, right.tobytes())


@pytest.mark.parametrize("layout", ["NHWC", "NCDHW", "NDHWC", "HWC", "NWC", "CW"])
@pytest.mark.parametrize("ones", range(5))
def test_any_layout_with_an_axis_of_length_one(layout, ones):
    x = noise([1 if axis == ones else 3 + axis for axis in range(len(layout))])
    assert np.array_equal(
        cj.resize(x, 2, layout=layout).shape, co.resize(x, 2, layout=layout).shape
    )
    with jax.default_device(jax.devices("cpu")[0]):
        assert np.array_equal(cj.resize(x, 2, layout=layout), co.resize(x, 2, layout=layout))


def test_a_float_render_against_a_photograph_in_bytes(backend, jax_device):
    photo = (Y * 255).astype("uint8")
    actual = jax.grad(cj.ssim)(*jax.device_put((X, photo), jax_device))
    _, (expected,) = co.value_and_grad(co.ssim, backend.put(X), backend.put(photo))
    assert np.array_equal(actual, backend.get(expected))


@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
def test_only_the_gradients_that_are_asked_for_are_computed(jax_device, emulator):
    x, y = jax.device_put((X, Y), jax_device)
    for function in (cj.ssim, jax.grad(cj.ssim), jax.jit(jax.grad(cj.ssim, (0, 1)))):
        jax.block_until_ready(function(x, y))
    launches = [each for each in emulator.launched if each.kernel.name == "ssim"]
    assert [dict(each.kernel.settings)["GRADIENTS"] for each in launches] == [0, 1, 2]


def test_a_pass_with_arrays_of_no_elements(backend, jax_device):
    """With one level, MS-SSIM has no coarser ones to save."""
    gradient = jax.grad(cj.ms_ssim)(*jax.device_put((X, X * Y), jax_device), weights=[1])
    images = backend.put(X), backend.put(X * Y)
    assert np.array_equal(
        gradient, backend.get(co.value_and_grad(co.ms_ssim, *images, weights=[1])[1][0])
    )


def test_an_empty_batch(jax_device):
    empty = jax.device_put(X[:0], jax_device)
    assert cj.resize(empty, (4, 5)).block_until_ready().shape == (0, 3, 4, 5)


def test_gradients_reach_sigmas_in_a_tuple():
    def filtered(x, down, across, range_):
        return cj.bilateral(x, (down, across), range_, radius=2)

    with jax.enable_x64():
        check_grads(filtered, (X[0, 0].astype("float64"), 0.9, 1.2, 0.3), 1, ["rev"])


def test_the_default_window_needs_sigmas_that_are_not_traced(backend, jax_device):
    x, sigma = jax.device_put((X, np.float32(1.5)), jax_device)
    expected = backend.get(co.bilateral(backend.put(X), 1.5, 0.25))
    for spatial in (1.5, (1.5, sigma), sigma):
        actual = jax.jit(lambda x, r, s=spatial: cj.bilateral(x, s, r))(x, 0.25)
        np.testing.assert_allclose(actual, expected, 1e-6)
    with pytest.raises(ValueError, match=r"sigma_spatial.* traced.* Pass radius"):
        jax.jit(cj.bilateral)(x, 1.5, 0.25)
    with pytest.raises(ValueError, match="Pass radius"):
        jax.grad(lambda s: cj.bilateral(x, s, 0.25).sum())(1.5)


def test_a_new_sigma_and_a_repeated_call_compile_nothing(caplog):
    def step(sigma):
        return jax.grad(lambda x: cj.bilateral(x, sigma, sigma, radius=1).sum())(X)

    step(1.0)
    with jax.log_compiles():
        step(1.25)
    assert "Compiling" not in caplog.text


def test_the_functions_have_the_array_apis_signatures():
    for name in set(cj.__all__) - {"linear_operator", "solver_layer"}:
        assert inspect.signature(getattr(cj, name)) == inspect.signature(getattr(co, name))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cj.ssim(X, Y[:1]), ValueError, "They must be equal"),
        (lambda: cj.ssim(X, [1.0]), TypeError, "y must be a JAX or NumPy array, not list"),
        (lambda: cj.resize(np.ones((9, 9, 3)), 4), ValueError, 'layout="HWC"'),
        (lambda: cj.resize(jnp.ones((9, 9), int), 4), TypeError, "int32. Convert it to float32"),
        (lambda: jax.jit(cj.resize)(X, 4), TypeError, "size"),
        (lambda: cj.bilateral(X, 0, 1), ValueError, "sigma_spatial has the value 0"),
        (lambda: cj.bilateral(X, (1, np.ones(2)), 1), ValueError, "each must be one number"),
        (lambda: cj.bilateral(X, "1", 1), TypeError, "must be a number"),
    ],
)
def test_bad_input_is_refused_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_linear_operator_with_and_without_a_batch():
    variable = px.Variable((4, 5))
    expression = px.conv(noise((3, 2)), px.grad(variable))
    operator, x = cj.linear_operator(expression), noise((3, 4, 5))
    variable.value = x[1]
    np.testing.assert_allclose(operator(x[1]), expression.value, atol=1e-6)
    assert np.array_equal(operator(x)[1], operator(x[1]))
    assert operator(x[:0]).shape == (0, 4, 5, 2)
    assert operator(jnp.asarray(x, "bfloat16")).dtype == "bfloat16"
    assert operator(jnp.ones((4, 5), int)).dtype == "float32"
    with jax.enable_x64():
        check_grads(lambda x: operator(x) ** 2, (x.astype("float64"),), 2, ["rev"])
    with pytest.raises(ValueError, match=r"\(5, 4\).*\(4, 5\)"):
        operator(x[0].T)


@cpu_and_gpu
def test_forward_mode_through_linear_operators(jax_device):
    x, blur = (
        jax.device_put(X[0, 0, :5, :6], jax_device),
        px.conv(noise((2, 3)), px.Variable((5, 6))),
    )
    for function in (lambda x: cj.resize(x, (3, 8), mode="bicubic"), cj.linear_operator(blur)):
        np.testing.assert_allclose(jax.jacfwd(function)(x), jax.jacrev(function)(x), atol=1e-6)
        (transposed,) = jax.linear_transpose(function, x)(function(x))
        np.testing.assert_allclose(
            transposed, jax.grad(lambda x, f=function: (f(x) ** 2).sum() / 2)(x), atol=1e-5
        )


@cpu_and_gpu
def test_the_gradients_of_a_complex_operator(jax_device):
    """Not emulated: that runs a launch twice, and cannot undo one in place on JAX's memory."""
    z, x = px.Variable((3, 4), complex=True), px.Variable((3, 4))
    operator = cj.linear_operator(px.fft(1j * px.conj(z) + (2 + 1j) * x))

    def formula(z, x):
        return jnp.fft.fft2(1j * z.conj() + (2 + 1j) * x, norm="ortho")

    with jax.enable_x64():
        real, imaginary = noise((2, 2, 3, 4), "float64")
        inputs = jax.device_put((real + 1j * imaginary, imaginary), jax_device)
        check_grads(operator, inputs, 2)
        ours, theirs = (jax.vjp(each, *inputs) for each in (operator, formula))
        np.testing.assert_allclose(ours[0], theirs[0], atol=1e-12)
        for pair in zip(ours[1](inputs[0]), theirs[1](inputs[0]), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-12, strict=True)
        check_grads(cj.linear_operator(px.imag(px.fft(z))), inputs[:1], 2)
        check_grads(cj.linear_operator(px.fft(x)), inputs[1:], 2)
    ones = jax.device_put(np.ones((2, 3, 4), "complex64"), jax_device)
    assert jax.vmap(cj.linear_operator(px.imag(z)))(ones).dtype == "float32"
    assert cj.linear_operator(px.fft(z))(ones[:0]).shape == (0, 3, 4)
    with pytest.raises(TypeError, match="complex=True"):
        cj.linear_operator(px.fft(x))(jnp.ones((3, 4), "complex64"))


def test_a_stored_linear_operator_follows_its_constant_and_outlives_its_name(jax_device):
    kernel = px.Constant([1.0, 0, 0])
    stored = pickle.dumps((kernel, cj.linear_operator(px.conv(kernel, px.Variable(4)))))
    (kernel, operator), x = pickle.loads(stored), jax.device_put(np.arange(4.0), jax_device)
    compiled = jax.jit(operator).lower(x).compile()
    del operator
    gc.collect()
    for kernel.value, expected in (([1, 0, 0], [1, 2, 3, 0]), ([0, 2, 0], [0, 2, 4, 6])):
        assert compiled(x).tolist() == expected
