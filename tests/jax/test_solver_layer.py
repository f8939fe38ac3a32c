import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from cupyops import proximal as px
from cupyops.jax import solver_layer
from tests.backends import cpu_and_gpu
from tests.images import noise
from tests.proximal.learned import CASES

FIXED = {"max_iters": 14, "conv_check": 10, "eps_rel": 0}


def denoiser(**options):
    x, b, weight = px.Variable((4, 5)), px.Constant(np.zeros((4, 5))), px.Constant(1.0)
    problem = px.Problem(px.sum_squares(x - b) + weight * px.tv(x))
    return solver_layer(problem, [b, weight], **options)


@pytest.mark.parametrize("name", ["deblurring", "coils"])
@cpu_and_gpu
def test_check_grads(jax_device, name):
    _, terms, constants = CASES[name](np.random.default_rng(0))
    layer = solver_layer(px.Problem(terms), constants, eps_rel=1e-11)
    with jax.enable_x64():
        check_grads(
            layer, [jax.device_put(c.value, jax_device) for c in constants], 1, ["rev"], eps=1e-5
        )


def test_a_batch_vmap_and_a_loop_agree(jax_device):
    layer, (images, weights) = (
        denoiser(**FIXED),
        jax.device_put((noise((2, 3, 4, 5)), noise((3,)) / 4), jax_device),
    )

    def train(function, *inputs):
        return jax.jit(jax.value_and_grad(lambda *a: (function(*a) ** 2).sum(), (0, 1)))(*inputs)

    def loop(images, weights):
        return jnp.stack(
            [layer(b, w) for each in images for b, w in zip(each, weights, strict=True)]
        )

    expected = jax.tree.leaves(train(loop, images, weights))
    for function in (jax.vmap(layer, (0, None)), jax.vmap(jax.vmap(layer), (0, None))):
        for pair in zip(jax.tree.leaves(train(function, images, weights)), expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-5)
    jacobian = jax.jacrev(layer)(images[0, 0], weights[0])
    gradient = jax.grad(lambda b: layer(b, weights[0])[1, 2])(images[0, 0])
    np.testing.assert_allclose(jacobian[1, 2], gradient, atol=1e-5)


def test_inputs_as_users_hold_them_and_a_copy():
    layer, image = denoiser(**FIXED), noise((4, 5))
    expected = layer(jnp.asarray(image), jnp.float32(0.25))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(image, 0.25), expected)
    assert layer(jnp.asarray(image, "bfloat16"), 1).dtype == "float32"
    assert layer(image[None][:0], 0.25).shape == (0, 4, 5)
    with pytest.raises(ValueError, match=r"Input 0 has shape \(5, 4\)"):
        layer(image.T, 0.25)


def test_there_is_one_derivative_in_reverse_mode():
    def loss(weight):
        return (denoiser(**FIXED)(noise((4, 5)), weight) ** 2).sum()

    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.grad(jax.grad(loss))(0.25)
    with pytest.raises(TypeError, match="Use reverse mode"):
        jax.jvp(loss, (0.25,), (1.0,))
