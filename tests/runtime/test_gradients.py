import numpy as np
import pytest

import cupyops as co
from tests.images import noise_pair


def test_gradients_come_in_the_order_of_wrt(backend):
    x, y = map(backend.put, noise_pair((20, 30)))
    _, (gx, gy) = co.value_and_grad(co.ssim, x, y, wrt=(0, 1))
    _, swapped = co.value_and_grad(co.ssim, x, y, wrt=[1, 0])
    np.testing.assert_array_equal([backend.get(g) for g in swapped], [*map(backend.get, (gy, gx))])
    assert not np.allclose(backend.get(gx), backend.get(gy))


@pytest.mark.parametrize("reduction", ["mean", "image", "none"])
def test_a_pullback_is_linear_and_reusable(backend, reduction):
    x, y = map(backend.put, noise_pair((2, 1, 20, 30)))
    result, pullback = co.vjp(co.ssim, x, y=y, reduction=reduction)
    (once,) = pullback(1)
    (scaled,) = pullback(backend.put(np.full(result.shape, -4, np.int64)))
    np.testing.assert_array_equal(backend.get(scaled), -4 * backend.get(once))
    np.testing.assert_array_equal(backend.get(pullback(1.0)[0]), backend.get(once))


@pytest.mark.parametrize("wrt", [(2,), (), (-1,), 0, ("x",)])
def test_bad_wrt(wrt):
    with pytest.raises(ValueError, match=r"must be a tuple of one or more of \[0, 1\]"):
        co.vjp(co.ssim, *noise_pair((20, 30)), wrt=wrt)


def test_integers_have_no_gradient():
    with pytest.raises(TypeError, match="y has type uint8, which has no gradient"):
        co.vjp(co.ssim, *noise_pair((20, 30), "uint8"), wrt=(1,))


def test_only_our_operators():
    with pytest.raises(TypeError, match=r"function must be one of .*cupyops\.ssim"):
        co.vjp(np.add, 1, 2)


def test_value_and_grad_needs_one_number():
    with pytest.raises(ValueError, match=r"shape \(20, 30\). Use vjp"):
        co.value_and_grad(co.ssim, *noise_pair((20, 30)), reduction="none")


def test_bad_upstream_gradients(backend):
    _, pullback = co.vjp(co.ssim, *map(backend.put, noise_pair((20, 30))), reduction="none")
    with pytest.raises(ValueError, match=r"g has shape \(30,\), but the result has shape \(20, 30"):
        pullback(backend.put(np.ones(30)))
    with pytest.raises(TypeError, match="g has type complex128"):
        pullback(backend.put(np.ones((20, 30), complex)))
    if backend.name != "cpu":
        with pytest.raises(TypeError, match="g is on cpu and the result is on"):
            pullback(np.ones((20, 30)))
