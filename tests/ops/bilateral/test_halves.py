"""A volume's backward pass in two launches, between which the sigmas' gradients go to the host."""

import numpy as np
import pytest

import cupyops as co
from tests import backends
from tests.backends import with_kernels
from tests.images import noise, relative_error
from tests.ops.bilateral.oracle import assert_matches_definition

SHAPE = (2, 1, 11, 17, 18)
# x's channels, the guide's (None if x guides itself), the radius and the gradients.
CASES = {
    "all": (1, 1, 2, None),
    "own guide": (2, None, 1, None),
    "groups of channels": (5, 1, 1, None),
    "a window in stages": (1, 1, (9, 6, 1), None),
    "x and a sigma": (1, 1, 2, (3, 0)),
    "the guide and a sigma": (1, 1, 2, (1, 2)),
    "the sigmas alone": (1, 1, 2, (2, 3)),
}


@with_kernels
@pytest.mark.sweep(3)
@pytest.mark.parametrize(("channels", "guides", "radius", "wrt"), CASES.values(), ids=CASES)
def test_the_halves_add_up(backend, channels, guides, radius, wrt):
    images = [noise((2, n, *SHAPE[2:]), seed=i) for i, n in enumerate((channels, guides)) if n]
    images = [*map(backend.put, images)]
    assert_matches_definition(backend, images, (3, 2, 1), 0.3, wrt, radius=radius, layout="NCDHW")


@with_kernels
def test_a_plan_is_replayed_at_other_sizes(backend):
    for shape in ((1, 1, 4, 5, 6), (2, 1, 5, 7, 9), (3, 1, 9, 10, 12)):
        images = [backend.put(noise(shape, seed=seed)) for seed in range(2)]
        assert_matches_definition(backend, images, (3, 2, 1), 0.3, radius=2, layout="NCDHW")


@with_kernels
@pytest.mark.parametrize("on_host", [(), (0,), (0, 1)])
def test_each_sigmas_gradient_goes_to_where_it_is_and_holes_pass_theirs_once(backend, on_host):
    x, guide, upstream = (noise(SHAPE, seed=seed) for seed in range(3))
    mask, sigmas = noise(SHAPE[2:], seed=3) > 0.3, [np.float32([1, 2, 3]), np.float32([0.3])]
    options = {"radius": 1, "wrt": (0, 1, 2, 3)}
    exact = [each.astype("f8") for each in (x, guide, *sigmas)]
    expected = co.vjp(co.joint_bilateral, *exact, mask=mask, **options)[1](x + upstream)
    sigmas = [sigma if i in on_host else backend.put(sigma) for i, sigma in enumerate(sigmas)]
    inputs = backend.put(x), backend.put(guide), *sigmas
    _, pullback = co.vjp(co.joint_bilateral, *inputs, mask=backend.put(mask), **options)
    for i, actual in enumerate(pullback(backend.put(x + upstream))):
        assert type(actual) is type(inputs[i])
        actual = actual if i - 2 in on_host else backend.get(actual)
        assert relative_error(actual, expected[i]) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "is_on_host", "wrt", "planes"),
    [
        ("float32", True, (0, 1, 2, 3), [(0, 2), (-2, -1)]),
        ("float32", True, (2, 3), [(0, 2)]),
        ("float32", False, (0, 1, 2, 3), [(-2, 2)]),
        ("float16", True, (0, 1, 2, 3), [(-2, 2)]),  # in which a half's sum would lose digits
    ],
)
def test_the_planes_that_are_walked(emulator, monkeypatch, dtype, is_on_host, wrt, planes):
    x = backends.on_emulator(emulator, monkeypatch).put(noise((5, 6, 7), dtype))
    sigma = 1.0 if is_on_host else emulator.put(np.float32(1))
    co.vjp(co.joint_bilateral, x, x, sigma, sigma, radius=2, layout="DHW", wrt=wrt)[1](x)
    walks = [each.kernel for each in emulator.launched if each.kernel.name == "bilateral_backward"]
    assert [tuple(map(dict(walk.settings).get, ("FIRST_Z", "LAST_Z"))) for walk in walks] == planes
