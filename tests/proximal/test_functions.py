"""Proximal functions against ProxImaL's arrays and against their definition as a minimum."""

from pathlib import Path

import numpy as np
import pytest

from cupyops import proximal as px
from tests.proximal.graphs import assert_close

GOLDEN = dict(np.load(Path(__file__).parents[1] / "data/prox.npz"))
V, RHO = GOLDEN["v"], float(GOLDEN["rho"])
FULL = {key: GOLDEN[key][()] for key in ("alpha", "beta", "b", "c", "gamma", "d")}

# Each function, and its arguments after the expression. A string names an array of the file.
RECORDED = {
    "norm1": (px.norm1,),
    "sum_squares": (px.sum_squares,),
    "nonneg": (px.nonneg,),
    "zero": (px.zero_prox,),
    "sum_entries": (px.sum_entries,),
    "group_norm1_23": (px.group_norm1, [2, 3]),
    "group_norm1_3": (px.group_norm1, [3]),
    "group_norm1_02": (px.group_norm1, [0, 2]),
    "poisson_norm": (px.poisson_norm, "bp"),
    "masked_nonneg": (px.masked_nonneg, "mask"),
    "weighted_norm1": (px.weighted_norm1, "weight"),
    "weighted_sum_squares": (px.weighted_sum_squares, "weight"),
    "weighted_nonneg": (px.weighted_nonneg, "weight"),
    "weighted_poisson_norm": (px.weighted_poisson_norm, "bp", "weight"),
    "weighted_group_norm1_23": (px.weighted_group_norm1, [2, 3], "group_weight"),
}
FUNCTIONS = RECORDED | {"huber": (px.huber, 0.4), "box": (px.box, -0.3, "bp")}


def function(name, put=np.asarray, **terms):
    kind, *arguments = FUNCTIONS[name]
    arguments = [put(GOLDEN[each]) if isinstance(each, str) else each for each in arguments]
    return kind(px.Variable(V.shape), *arguments, **terms)


@pytest.mark.parametrize("key", [key[:-5] for key in GOLDEN if key.endswith(".prox")])
def test_proximals_arrays(backend, key):
    name, form = key.split(".")
    f = function(name, backend.put, **(FULL if form == "full" else {}))
    v = backend.put(V)
    result = f.prox(RHO, v)
    assert np.allclose(backend.get(result), GOLDEN[f"{key}.prox"], 0, 1e-12)
    assert np.array_equal(backend.get(v), V)
    if f"{key}.value" in GOLDEN and name != "weighted_poisson_norm":
        assert f.eval(result) == pytest.approx(GOLDEN[f"{key}.value"], rel=1e-12, abs=1e-12)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_step_is_the_minimum(name):
    f, random = function(name, **FULL), np.random.default_rng(0)
    best = f.prox(RHO, V)

    def objective(x):
        return f.eval(x) + RHO / 2 * ((x - V) ** 2).sum()

    assert np.isfinite(objective(best))
    # Other steps are feasible, and so is the line to them. Strong convexity gives the margin.
    for length in (1, 0.1, 1e-3):
        for _ in range(10):
            move = length * (f.prox(1, 3 * random.standard_normal(V.shape)) - best)
            assert objective(best + move) >= objective(best) + RHO / 2 * (move**2).sum() - 1e-10


@pytest.mark.sweep(6)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.usefixtures("eager_patches")
def test_one_kernel_in_float32_with_a_rho_for_each_group(kernels, name):
    f, v = function(name, **FULL), V.astype("float32")
    v[1, 1, 1, 1] = np.nan
    rho = np.linspace(0.5, 3, 4).reshape(4, 1, 1)
    expected = f.prox(rho, v.astype("float64"))
    actual = kernels.get(f.prox(kernels.put(rho), kernels.put(v)))
    assert actual.dtype == "float32"
    np.testing.assert_allclose(actual, expected, 0, 1e-5)
    assert f.cuda_code.count("__global__") == 1


def test_an_array_rho_is_the_numbers_side_by_side():
    f, rho = function("weighted_poisson_norm", **FULL), np.array([0.5, 1, 4])
    for i in range(3):
        assert_close(f.prox(rho, V)[..., i], f.prox(rho[i], V)[..., i], 1e-15)


def test_proximals_check_of_the_group_step(kernels):
    f, random = px.group_norm1(px.Variable((10, 10, 2, 3)), [2, 3]), np.random.default_rng(0)
    uniform, counting = random.random((10, 10, 2, 3), "float32"), np.arange(600)
    for v, tolerance in (
        (uniform, 1e-5),
        (counting.reshape(uniform.shape), 1e-4),
        (counting, 1e-4),
    ):
        for rho in (1, 0.7, random.random(1) + 0.5):
            assert np.abs(f.prox(rho, v) - kernels.get(f.prox_cuda(rho, v))).max() <= tolerance
    assert f.b.shape == f.c.shape == uniform.shape
    assert "prox_group_norm1" in f.cuda_code
    ignored = {"alpha": 2, "beta": 3, "gamma": 4, "b": uniform, "c": uniform}
    with pytest.warns(UserWarning, match="constructor") as caught:
        results = f.prox(2, uniform, **ignored), kernels.get(f.prox_cuda(2, uniform, **ignored))
    assert [each.filename for each in caught] == [__file__] * 2
    for result in results:
        assert_close(result, f.prox(2, uniform), 1e-6)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((70, 90), [0, 1]), ((5, 300), [-1]), ((70, 3, 5), [0]), ((9, 30, 4), [2, 1]), ((6, 25), [1])],
)
@pytest.mark.parametrize("many_threads", [False, True])
def test_large_groups(kernels, request, shape, axes, many_threads):
    if many_threads:
        request.getfixturevalue("eager_patches")
    random = np.random.default_rng(0)
    v, b = random.standard_normal((2, *shape))
    weight = v.sum(tuple(axes), keepdims=True).clip(0, 2) + (len(axes) == len(shape))
    f = px.weighted_group_norm1(px.Variable(shape), axes, weight, b=b, alpha=3)
    assert_close(kernels.get(f.prox_cuda(1.5, v)), f.prox(1.5, v), 1e-13)


@pytest.mark.gpu
@pytest.mark.parametrize("axes", [[2], [0], [1, 2], [0, 1, 2]])
def test_groups_of_a_large_image(cupy, axes):
    v = np.random.default_rng(0).standard_normal((1001, 1200, 2), "float32")
    f = px.group_norm1(px.Variable(v.shape), axes)
    assert_close(f.prox_cuda(2, v).get(), f.prox(2, v.astype("float64")), 1e-5)


def test_known_steps(backend):
    def step(f, rho, v):
        return backend.get(f.prox(rho, backend.put(np.array(v)))).tolist()

    x = px.Variable(3)
    assert step(px.norm1(px.Variable(1)), 2, [3]) == [2.5]
    assert step(px.huber(x, 1), 1, [1, -2, 5]) == [0.5, -1, 4]
    assert step(px.box(x, [0, 1, -np.inf], 2), 1, [3, 0, -9]) == [2, 1, -9]
    assert step(px.nonneg(x, alpha=0, c=1), 1, [0, -1, 3]) == [-1, -2, 2]
    assert step(-px.sum_entries(x), 2, [0, 1, 2]) == [0.5, 1.5, 2.5]
    assert step(px.weighted_norm1(x, [0, 1, 1], b=[np.nan, 0, 0]), 1, [5, 5, 0]) == [5, 4, 0]
    # Far below 0 the usual formula cancels to 0, where the function is infinite.
    tiny = step(px.poisson_norm(x, 2), 1, np.full(3, -1e6, "float32"))
    assert tiny == pytest.approx([2e-6] * 3, rel=1e-5)


def test_values():
    x = px.Variable(2)
    assert px.huber(x, 1).eval([0.5, -3]) == 0.125 + 2.5
    assert px.nonneg(x).eval([1e3, -1e-4]) == 0
    assert px.nonneg(x).eval([1e3, -1e-2]) == px.nonneg(x).eval([1e-9, -1e-9]) == np.inf
    assert px.nonneg(x, b=0.1).eval([np.nextafter(0.1, 0)] * 2) == 0
    assert px.nonneg(x, alpha=0, d=2).eval([-1, -1]) == 2
    assert px.masked_nonneg(x, [True, False]).eval([1, 1]) == np.inf
    assert px.box(x, 0, 1).eval([0.5, 1.1]) == np.inf
    assert px.poisson_norm(x, [0, 1]).eval([0, 1]) == 1
    assert px.poisson_norm(x, [1, 1]).eval([0, 1]) == px.poisson_norm(x, 0).eval([-1, 1]) == np.inf
    assert px.weighted_poisson_norm(x, 1, [0, 1]).eval([-5, 1]) == 1
    assert np.isnan(px.nonneg(x).eval([np.nan, 1]))


def test_the_algebra_holds():
    x = px.Variable(V.shape)
    f, g = px.norm1(2 * x - 1, **FULL), px.sum_squares(x)
    assert (f + g).value is None
    x.value = V
    assert f.value == pytest.approx(f.eval(2 * V - 1))
    assert (0.5 * (f + g)).value == pytest.approx((f.value + g.value) / 2)
    assert (np.float64(3) * f + [g, g] + 1).value == pytest.approx(3 * f.value + 2 * g.value + 1)
    assert (sum([f, g, f]) / 2).value == pytest.approx(f.value + g.value / 2)
    assert list([f] + g * 1 + f)[::2] == [f, f]
    assert_close((3 * f).prox(3 * RHO, V), f.prox(RHO, V), 1e-14)
    assert f.alpha == FULL["alpha"]
    assert repr(2 * g) == "<sum_squares(x0, alpha=2), where x0 = Variable((3, 4, 2, 3))>"


class doubled_norm1(px.ProxFn):
    def _prox(self, rho, v):
        v -= v.clip(-2 / rho, 2 / rho)
        return v

    def _eval(self, v):
        return 2 * abs(v).sum()


class overriding_norm1(px.norm1):
    _prox = doubled_norm1._prox


@pytest.mark.parametrize("kind", [doubled_norm1, overriding_norm1])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_users_function(kind, place):
    x = px.Variable(V.shape)
    own, twin = kind(x, **FULL), px.norm1(x, **FULL | {"alpha": 2 * FULL["alpha"]})
    for rho in (RHO, np.array([1, 2, 3])):
        result = own.prox(rho, V) if place == "cpu" else own.prox_cuda(rho, V).get()
        assert_close(result, twin.prox(rho, V), 1e-14)
    assert doubled_norm1(x, **FULL).eval(V) == pytest.approx(twin.eval(V))
    assert "__global__" not in own.cuda_code


def test_a_users_function_may_name_its_own_attributes():
    class own(doubled_norm1):
        def __init__(self, x):
            super().__init__(x)
            self._device = self._parameters = self._graph = self._kept = self._sources = "mine"

    x = px.Variable(1)
    assert px.Problem(px.sum_squares(x - 5) + 2 * own(x)).solve() == pytest.approx(16, rel=1e-3)


def test_a_negative_rho_on_the_device(backend):
    with pytest.raises(ValueError, match="rho must be positive and finite, but it holds -2"):
        px.norm1(px.Variable(2)).prox(backend.put(np.array([1.0, -2])), backend.put(np.ones(2)))


X = px.Variable((2, 3))
ONES = np.ones((2, 3))
REFUSED = [
    (lambda: px.norm1(X).prox(-1, ONES), ValueError, "rho must be positive.* -1"),
    (lambda: px.norm1(X).prox(0.0, ONES), ValueError, "rho must be positive.* 0"),
    (lambda: px.norm1(X).prox([1, np.nan, 1], ONES), ValueError, "rho must be positive.* nan"),
    (lambda: px.norm1(X).prox([1, 2], ONES), ValueError, r"rho has shape \(2,\).*\(2, 3\)"),
    (lambda: px.norm1(X).prox(1, ONES.T), ValueError, r"\(3, 2\).*\(2, 3\)"),
    (lambda: px.norm1(X).prox(1, ONES, step=2), TypeError, "step"),
    (lambda: px.norm1(X, alpha=-1), ValueError, "alpha=-1"),
    (lambda: px.norm1(X, gamma=-1), ValueError, "gamma=-1"),
    (lambda: px.norm1(X, beta=0), ValueError, "beta=0"),
    (lambda: px.norm1(X, b=[1, 2]), ValueError, r"b has shape \(2,\).*\(2, 3\)"),
    (lambda: -2 * px.norm1(X), ValueError, "negative weight"),
    (lambda: ONES * px.norm1(X), TypeError, "must be a Python or NumPy number"),
    (lambda: px.norm1(X) + X, TypeError, "not Variable"),
    (lambda: px.group_norm1(X, [2]), ValueError, r"group_dims=\[2\].*\(2, 3\)"),
    (lambda: px.group_norm1(X, [1]).prox([1, 1, 2], ONES), ValueError, "rho varies inside a group"),
    (lambda: px.weighted_group_norm1(X, 0, [[1], [2]]), ValueError, "weight varies inside a group"),
    (lambda: px.poisson_norm(X, -1), ValueError, "bp must hold counts"),
    (lambda: px.huber(X, 0), ValueError, "delta must be positive"),
    (lambda: px.box(X, [0, 2, 0], 1), ValueError, "box is empty"),
    (lambda: px.ProxFn(X).prox(1, ONES), NotImplementedError, "must define _prox"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
