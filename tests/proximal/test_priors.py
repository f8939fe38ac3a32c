"""The priors are their formulas, and the user's own functions and operators work in a solve."""

import numpy as np
import pytest
import scipy.optimize
import torch

import cupyops as co
from cupyops import proximal as px
from examples.inverse_problems import deblurring, psnr
from tests.proximal.graphs import assert_close
from tests.proximal.optimum import minimum_of

IMAGE = np.random.default_rng(0).random((5, 6, 3))


def differences(array, dims):
    """On a new first axis."""
    return np.stack([np.diff(array, axis=a, append=array.take([-1], a)) for a in range(dims)])


@pytest.mark.parametrize("dims", [1, 2, None])
def test_tv(dims):
    slopes = differences(IMAGE, dims or 3)
    assert px.tv(IMAGE, dims).value == pytest.approx(np.linalg.norm(slopes, axis=0).sum())
    assert px.tv(IMAGE, dims, isotropic=False).value == pytest.approx(np.abs(slopes).sum())


@pytest.mark.parametrize("dims", [1, 2, None])
def test_tgv(dims):
    x = px.Variable(IMAGE.shape)
    first, second = px.tgv(x, 0.3, 0.7, dims)
    _, hidden = first.variables()
    x.value, hidden.value = IMAGE, np.random.default_rng(1).random(hidden.shape)
    w = np.moveaxis(hidden.value, -1, 0)
    jacobian = np.stack([differences(part, len(w)) for part in w])
    symmetric = (jacobian + jacobian.swapaxes(0, 1)) / 2
    misfit = differences(IMAGE, len(w)) - w
    assert first.value == pytest.approx(0.3 * np.linalg.norm(misfit, axis=0).sum())
    assert second.value == pytest.approx(0.7 * np.linalg.norm(symmetric, axis=(0, 1)).sum())


def test_the_field_of_tgv_is_hidden():
    x, seen = px.Variable(IMAGE.shape), []
    problem = px.Problem(px.sum_squares(x - IMAGE) + px.tgv(x, 0.1, 0.2, 2))
    problem.solve(x0=IMAGE, callback=seen.append, max_iters=1)
    np.testing.assert_array_equal(seen, [x.value])


@pytest.mark.parametrize("solver", ["pc", "admm", "ladmm", "hqs"])
def test_a_smooth_term(place, solver):
    b = 4 * IMAGE[0, :, 0]
    x = px.Variable(b.shape)
    fit = px.diff_fn(2 * x - b, lambda z: np.cosh(z).sum(), np.sinh)
    problem = px.Problem(3 * fit + px.sum_squares(px.grad(x)))

    def objective(v):
        return 3 * np.cosh(2 * v - b).sum() + (np.diff(v) ** 2).sum()

    expected = scipy.optimize.minimize(objective, b, tol=1e-10)
    assert problem.solve(solver, device=place) == pytest.approx(expected.fun, rel=1e-4)
    assert_close(x.value, expected.x, 5e-3)


def test_the_step_of_a_smooth_term_stays_in_its_domain():
    entropy = px.diff_fn(px.Variable(3), lambda z: (z * np.log(z)).sum(), lambda z: np.log(z) + 1)
    v = np.array([0.01, 1, 30])
    point = entropy.prox(0.05, v)
    np.testing.assert_allclose(np.log(point) + 1, 0.05 * (v - point), atol=1e-10)


@pytest.mark.parametrize("solver", ["pc", "admm", "ladmm", "hqs"])
def test_a_denoiser_that_is_a_proximal_step_gives_that_functions_answer(place, solver):
    x = px.Variable(IMAGE.shape)
    shrink = px.denoiser(x, lambda v, sigma: v - v.clip(-(sigma**2), sigma**2))
    objective = px.Problem(px.sum_squares(x - IMAGE) + 0.6 * shrink).solve(solver, device=place)
    assert_close(x.value, np.maximum(IMAGE - 0.3, 0), 5e-3)
    assert objective == pytest.approx(((x.value - IMAGE) ** 2).sum(), rel=1e-5)


def test_the_bilateral_filter_as_a_denoiser(place):
    clean, observed, x, (fit, *_) = deblurring(48)
    prior = px.denoiser(x, lambda v, sigma: co.bilateral(v, 1.0, sigma, layout="HW"))
    px.Problem(fit + 1e-4 * prior).solve("admm", device=place, max_iters=30, rho=0.05)
    assert psnr(x.value, clean) > psnr(observed, clean) + 3


def test_a_torch_network_as_a_denoiser(place):
    network = torch.nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular", bias=False).to(place)
    kernel = np.outer([1, 2, 1], [1, 2, 1]) / 16
    network.weight.data[...] = torch.from_numpy(kernel)

    @torch.no_grad()
    def denoise(v, sigma):
        tensor = torch.from_dlpack(v)
        assert tensor.device.type == place
        return network(tensor[None])[0]

    b, x = IMAGE[..., 0], px.Variable(IMAGE.shape[:2])
    problem = px.Problem(px.sum_squares(x - b) + px.denoiser(x, denoise))
    problem.solve("admm", device=place, dtype="float32", rho=2)
    # At that rho, the fixed point is x = D(x − (x − b)).
    assert_close(x.value, px.conv(kernel, b).value, 2e-3)


def test_a_denoiser_between_kernels(kernels):
    x, b = px.Variable(IMAGE.shape), IMAGE.astype("float32")

    def denoise(v, sigma):
        return co.bilateral(v, 1.0, sigma, radius=1, layout="HWC")

    results = []
    for put, get in ((np.asarray, np.asarray), (kernels.put, kernels.get)):
        px.Problem(px.sum_squares(x - put(b)) + px.denoiser(x, denoise)).solve(max_iters=4)
        results.append(get(x.value))
    assert_close(*results, 1e-5)


class ball(px.ProxFn):
    def _prox(self, rho, v):
        return v / max(float(np.linalg.norm(v)), 1)

    def _eval(self, v):
        return 0 if np.linalg.norm(v) <= 1 + 1e-6 else np.inf


@pytest.mark.parametrize("solver", ["pc", "admm", "ladmm", "hqs"])
def test_a_constraint_of_the_users(place, solver):
    x = px.Variable(2)
    problem = px.Problem(px.sum_squares(x - [3, 4]) + ball(x))
    assert problem.solve(solver, device=place) == pytest.approx(16, rel=1e-3)
    np.testing.assert_allclose(x.value, [0.6, 0.8], atol=1e-3)
    assert problem.result.infeasibility < 1e-6


@pytest.mark.parametrize("solver", ["pc", "admm"])
@pytest.mark.parametrize("norm_bound", [None, 10])
def test_an_operator_of_the_users(place, solver, norm_bound):
    def running_sum(x, out):
        out[...] = x.cumsum()

    def its_adjoint(u, out):
        out[...] = u[::-1].cumsum()[::-1]

    x = px.Variable(10)
    integral = px.LinOpFactory(10, 10, running_sum, its_adjoint, norm_bound)(x)
    terms = [px.sum_squares(integral - IMAGE.ravel()[:10]), 0.1 * px.norm1(x)]
    assert px.Problem(terms).solve(solver, device=place) == pytest.approx(minimum_of(terms), 1e-3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: px.tgv(x, -1, 1), ValueError, "alpha1"),
        (lambda x: px.tgv(x, 1, np.nan), ValueError, "alpha0"),
        (lambda x: px.tv(x, 2), ValueError, "dims"),
        (lambda x: px.tv(x, isotropic="yes"), ValueError, "isotropic"),
        (lambda x: px.denoiser(x, 3), TypeError, "fn must be a function"),
        (lambda x: px.diff_fn(x, np.sum, None), TypeError, "fprime must be a function"),
        (lambda x: px.diff_fn(x, np.sum, np.sum).prox(1, [1, 2]), ValueError, "fprime returned"),
        (lambda x: px.denoiser(x, lambda v, _: v[:1]).prox(1, [1, 2]), ValueError, "shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(px.Variable(2))
