"""Complex variables, coefficients and functions, in graphs and in solves."""

import copy

import numpy as np
import pytest
from scipy import ndimage, sparse

import cupyops as co
from cupyops import proximal as px
from cupyops.proximal.solvers import coils
from tests.proximal import study
from tests.proximal.graphs import assert_matches_cpu

SHAPE = (4, 6)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, 2)) @ [1, 1j]


Z, W, KERNEL, MATRIX = noise(*SHAPE), noise(6, seed=1), noise(3, 3, seed=2), noise(5, 4, seed=3)
SCAN = co.Scan.parallel(SHAPE, [0.3, 1.4], 7)
SHIFT = [[1, 0, 0.5], [0, 1, 0], [0, 0, 1]]


def by_parts(operator):
    return lambda z: operator(z.real).value + 1j * operator(z.imag).value


OPERATORS = {
    "weights": (lambda x: W * x + W.real * x - 2j, lambda z: W * z + W.real * z - 2j),
    "constants": (lambda x: px.Constant(W) * x / px.Constant(1j), lambda z: W * z / 1j),
    "quotient": (lambda x: px.scale(1j, x / W) + 3, lambda z: 1j * z / W + 3),
    "parts": (lambda x: px.real(W * x) + 2 * px.imag(x), lambda z: (W * z).real + 2 * z.imag),
    "conj": (lambda x: px.conj(1j * x), lambda z: -1j * z.conj()),
    "conv": (lambda x: px.conv(KERNEL, x), lambda z: _convolved(z, "wrap")),
    "conv_nofft": (lambda x: px.conv_nofft(KERNEL, x), lambda z: _convolved(z, "nearest")),
    "matrix": (lambda x: MATRIX @ x @ W, lambda z: MATRIX @ z @ W),
    "sparse": (lambda x: sparse.csr_array(MATRIX) @ x, lambda z: MATRIX @ z),
    "pixels": (lambda x: px.pxwise_matrixmult(MATRIX, x.T), lambda z: (MATRIX @ z).T),
    "indexing": (lambda x: (1j * x)[::-2, None].sum(2), lambda z: 1j * z[::-2, None].sum(2)),
    "stacks": (
        lambda x: px.vstack([px.hstack([x, Z]), [1, 2]]),
        lambda z: np.append(np.stack([z, Z], -1), [1, 2]),
    ),
    **{
        name: (lambda x, f=f: f(x + 0j), by_parts(f))
        for name, f in {
            "grad": lambda x: px.grad(x, spacing=(1, 2)),
            "pad": lambda x: px.subsample(px.pad(x, (1, 2), "reflect"), 2),
            "uneven_subsample": lambda x: px.uneven_subsample(x, [[0, 3, 9], [5, 1, 1]]),
            "resize": lambda x: px.resize(px.warp(x, SHIFT), (3, 8)),
            "project": lambda x: px.project(x, SCAN),
        }.items()
    },
}


def _convolved(z, mode):
    return ndimage.convolve(z, KERNEL.real, mode=mode) + 1j * ndimage.convolve(
        z, KERNEL.imag, mode=mode
    )


@pytest.mark.parametrize("is_complex", [True, False], ids=["complex", "real"])
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_means_what_it_does_in_numpy(name, is_complex):
    (build, definition), x = OPERATORS[name], px.Variable(SHAPE, complex=is_complex)
    x.value = Z if is_complex else Z.real
    expression = build(x)
    assert np.iscomplexobj(expression.value) == (name != "parts")
    np.testing.assert_allclose(expression.value, definition(x.value), atol=1e-13)
    np.testing.assert_array_equal(copy.deepcopy(expression).value, expression.value)
    assert px.dot_test(expression) < 1e-13
    assert np.iscomplexobj(px.CompGraph(expression).adjoint(expression.value)) == is_complex


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", OPERATORS)
def test_the_kernels_of_an_operator(kernels, name):
    graph = px.CompGraph(OPERATORS[name][0](px.Variable(SHAPE, complex=True)))
    assert_matches_cpu(kernels, graph, "float32")


def test_vectors_as_users_hold_them(backend):
    graph, expected = px.CompGraph(W * px.Variable(SHAPE, complex=True)), (W * Z).ravel()
    for z in (backend.put(Z.T.copy()).T, backend.put(np.repeat(Z, 2, 1))[:, ::2], Z.astype(">c16")):
        result = graph.forward(z)
        np.testing.assert_allclose(
            result if type(z) is np.ndarray else backend.get(result), expected
        )
    target = backend.put(np.zeros(SHAPE, "complex64"))
    assert graph.forward(backend.put(Z.astype("complex64")), target) is target
    np.testing.assert_allclose(backend.get(target).ravel(), expected, 1e-6)
    np.testing.assert_allclose(
        backend.get(graph.forward(backend.put(Z.real))), (W * Z.real).ravel()
    )


def test_a_complex_vector_is_read_in_place(kernels, monkeypatch):
    graph, z = px.CompGraph(1j * px.Variable(8, complex=True)), kernels.put(noise(8))
    graph.forward(z)
    monkeypatch.setattr(type(px.graph.interchange.device_of(z)), "put", None)
    np.testing.assert_array_equal(kernels.get(graph.forward(z)), 1j * noise(8))


def test_real_and_complex_variables_in_one_vector():
    a, b = px.Variable(2), px.Variable(2, complex=True)
    graph = px.CompGraph(1j * a + b)
    np.testing.assert_array_equal(graph.forward([1, 2, 3j, 4]), [4j, 4 + 2j])
    np.testing.assert_array_equal(graph.adjoint([1 + 2j, 3j]), [2, 3, 1 + 2j, 3j])
    outputs = [np.zeros(2), np.zeros(2, complex)]
    (1j * a + b).adjoint([[1 + 2j, 3j]], outputs)
    np.testing.assert_array_equal(outputs, [[2, 3], [1 + 2j, 3j]])
    with pytest.raises(ValueError, match="imaginary part in the elements of a real variable"):
        graph.forward([1j, 2, 3, 4])


def test_scipys_solvers_take_a_complex_graph():
    operator = px.CompGraph(MATRIX @ px.Variable(4, complex=True)).as_linear_operator()
    assert operator.dtype == "complex128"
    np.testing.assert_allclose(sparse.linalg.lsqr(operator, MATRIX @ W[:4])[0], W[:4], 1e-6)


def shrunk(z, lengths, step):
    return z * np.maximum(1 - step / lengths, 0)


def singular(z, step):
    left, values, right = np.linalg.svd(z, full_matrices=False)
    return left * np.maximum(values - step, 0) @ right


ROWS, SIZES = np.linalg.norm(Z, axis=1, keepdims=True), abs(W)

# Each function, its value at Z, and its proximal point there for a step of 1/2.
FUNCTIONS = {
    "sum_squares": (px.sum_squares, (abs(Z) ** 2).sum(), Z / 2),
    "norm1": (px.norm1, abs(Z).sum(), shrunk(Z, abs(Z), 0.5)),
    "weighted": (
        lambda x: px.weighted_norm1(x, SIZES),
        (SIZES * abs(Z)).sum(),
        shrunk(Z, abs(Z), SIZES / 2),
    ),
    "group_norm1": (lambda x: px.group_norm1(x, -1), ROWS.sum(), shrunk(Z, ROWS, 0.5)),
    "huber": (
        lambda x: px.huber(x, 1),
        np.where(abs(Z) < 1, abs(Z) ** 2 / 2, abs(Z) - 0.5).sum(),
        np.where(abs(Z) < 1.5, Z / 1.5, shrunk(Z, abs(Z), 0.5)),
    ),
    "ball": (lambda x: px.ball(x, 2), np.inf, 2 * Z / np.linalg.norm(Z)),
    "nuclear_norm": (px.nuclear_norm, np.linalg.norm(Z, "nuc"), singular(Z, 0.5)),
    "complex terms": (
        lambda x: 2 * px.norm1(x, b=W, c=1j, alpha=0.5),
        abs(Z - W).sum() + 2 * Z.imag.sum(),
        W + shrunk(Z - 1j - W, abs(Z - 1j - W), 0.5),
    ),
    "real terms": (
        lambda x: px.sum_squares(x, b=3, c=SIZES, gamma=1),
        (abs(Z - 3) ** 2 + SIZES * Z.real + abs(Z) ** 2).sum(),
        (Z + 3 - SIZES / 2) / 3,
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_the_modulus(backend, name):
    (build, value, point), z = FUNCTIONS[name], backend.put(Z)
    fn = build(px.Variable(SHAPE, complex=True))
    assert fn.eval(z) == pytest.approx(value, 1e-12)
    np.testing.assert_allclose(backend.get(fn.prox(2, z)), point, atol=1e-13)
    narrow = fn.prox(np.full(Z.size, 2.0), backend.put(Z.astype("complex64").ravel()))
    assert narrow.dtype == "complex64"
    np.testing.assert_allclose(backend.get(narrow), point.ravel(), atol=3e-6)


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_the_users_functions_see_complex_arrays(backend):
    x, z = px.Variable(SHAPE, complex=True), backend.put(Z)
    smooth = px.diff_fn(x, lambda z: (abs(z) ** 2).sum(), lambda z: 2 * z)
    assert smooth.eval(z) == pytest.approx((abs(Z) ** 2).sum())
    np.testing.assert_allclose(backend.get(smooth.prox(np.full(6, 2.0), z)), Z / 2)
    denoiser = px.denoiser(x, lambda v, sigma: 1j * sigma**2 * v)
    np.testing.assert_allclose(backend.get(denoiser.prox(2, z)), 0.5j * Z)


def test_total_variation_takes_the_modulus():
    steps = np.stack([np.diff(Z, axis=a, append=Z.take([-1], a)) for a in (0, 1)], -1)
    assert px.tv(Z).value == pytest.approx(np.linalg.norm(steps, axis=-1).sum())
    assert px.tv(Z, isotropic=False).value == pytest.approx(abs(steps).sum())


def test_a_subclass_sees_complex_arrays():
    class Doubled(px.norm1):
        def _prox(self, rho, v):
            return super()._prox(rho / 2, v)

        def _eval(self, v):
            return 2 * super()._eval(v)

    x = px.Variable(SHAPE, complex=True)
    px.Problem(px.sum_squares(x - Z) + Doubled(x)).solve(eps_rel=1e-8)
    np.testing.assert_allclose(x.value, shrunk(Z, abs(Z), 1), atol=1e-4)


def test_the_offset_moves_into_the_parameters():
    x = px.Variable(SHAPE, complex=True)
    x.value, fn = Z, px.norm1(1j * x - W, c=W, gamma=2)
    assert px.absorb_offset(fn).value == pytest.approx(fn.value)
    np.testing.assert_array_equal(px.absorb_offset(fn).b, np.broadcast_to(W, SHAPE))


@pytest.mark.parametrize(
    "build",
    [
        px.nonneg,
        px.sum_entries,
        px.patch_NLM,
        lambda x: px.box(x, 0, 1),
        lambda x: px.simplex(x, 0),
        lambda x: px.masked_nonneg(x, 1),
        lambda x: px.weighted_nonneg(x, 1),
        lambda x: px.poisson_norm(x, 1),
        lambda x: px.nonneg(px.real(x), b=1j),
        lambda x: px.diff_fn(x, sum, abs, [(0, 1)] * x.size),
    ],
)
def test_a_function_that_needs_an_order_points_to_real(build):
    with pytest.raises(TypeError, match=r"needs? real numbers.*Write \w+\(real\(\.\.\.\)\)"):
        build(px.Variable(SHAPE, complex=True))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: setattr(x, "value", Z),
        lambda x: setattr(px.Constant(Z.real), "value", Z),
        lambda x: px.CompGraph(1j * x).forward(Z),
        lambda x: px.CompGraph(1j * x).forward(Z.real, np.zeros(SHAPE)),
        lambda x: px.CompGraph(2 * x).adjoint(Z),
        lambda x: px.norm1(x).prox(1, Z),
        lambda x: px.weighted_norm1(x + 0j, W),
        lambda x: px.huber(x + 0j, px.Constant(1j)),
        lambda x: px.denoiser(x, lambda v, sigma: 1j * v).prox(1, Z.real),
        lambda x: px.Problem(px.sum_squares(x - Z)).solve(x0=Z),
    ],
)
def test_nothing_is_cut_to_its_real_part(call):
    with pytest.raises(TypeError, match="complex"):
        call(px.Variable(SHAPE))


def test_complex_data_counts_in_full_under_a_real_variable():
    x = px.Variable(SHAPE)
    for fn in (px.sum_squares(x - Z), px.sum_squares(x, b=Z)):
        assert px.Problem(fn).solve("cg") == pytest.approx((Z.imag**2).sum())
        np.testing.assert_allclose(x.value, Z.real)
        assert x.value.dtype == "float64"


def test_starts_callbacks_and_new_constants(place):
    odd, x = px.Variable(3), px.Variable(SHAPE, complex=True)
    data, weight, seen = px.Constant(Z), px.Constant(W), []
    problem = px.Problem(px.sum_squares(weight * x - data) + px.sum_squares(odd - 1))
    x.initval = 1j
    problem.solve(max_iters=0, eps_rel=0, device=place, dtype="complex64")
    np.testing.assert_array_equal(x.value, np.full(SHAPE, 1j, "complex64"), strict=True)
    data.value, weight.value = Z.real, 1j * W
    problem.solve("cg", x0=[np.ones(3), Z.real], callback=seen.append, device=place)
    np.testing.assert_allclose(x.value, Z.real / (1j * W), 1e-4)
    np.testing.assert_array_equal(seen[-1][1], x.value)
    assert repr(x) == "Variable((4, 6), complex=True)"


@pytest.mark.sweep(4)
@pytest.mark.parametrize("seed", range(16))
def test_converged_can_be_believed(place, seed):
    pytest.importorskip("cvxpy")
    outcomes = study.outcomes_of(seed, ("pc", "admm", "fista", "cg"), study.TYPES, place, "complex")
    assert [each for each in outcomes if each.is_false or each.status == "diverged"] == []
    assert any(each.status == "converged" for each in outcomes)


def mri(count, is_complex=True):
    """Return the variable and its misfit."""
    x, maps = px.Variable((16, 12), complex=is_complex), noise(count, 16, 12)
    mask = np.arange(16)[:, None] % 3 < 2
    seen = maps * px.broadcast_to(x, maps.shape) if count > 1 else x[None]
    return x, px.sum_squares(
        mask * px.fft(seen, (1, 2), centered=True) - noise(count, 16, 12, seed=1)
    )


@pytest.mark.parametrize("solver", ["pc", "ladmm", "fista"])
@pytest.mark.parametrize("name", ["wavelet", "fft"])
def test_a_prior_through_an_orthogonal_transform_is_a_direct_step(place, solver, name):
    x, b = px.Variable((8, 12), complex=True), noise(8, 12)
    transform = px.wavelet(x, "sym4", 2) if name == "wavelet" else px.fft(x, centered=True)
    problem, graph = (
        px.Problem(px.sum_squares(x - b) + px.norm1(2 * transform)),
        px.CompGraph(transform),
    )
    problem.solve(solver, device=place, dtype="float64", eps_rel=0, max_iters=60)
    assert "Split off" not in problem.explain()
    bands = graph.forward(b)
    np.testing.assert_allclose(
        x.value.ravel(), graph.adjoint(shrunk(bands, abs(bands), 1)), atol=1e-5
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_complex", [True, False], ids=["complex", "real"])
def test_the_least_squares_of_one_coil_are_direct(place, is_complex, dtype):
    x, misfit = mri(1, is_complex)
    for prior in (px.norm1(px.wavelet(x, "sym4", 2)), px.tv(x, periodic=True)):
        problem = px.Problem(misfit + 0.3 * prior)
        objective = problem.solve("admm", device=place, dtype=dtype)
        assert "Fourier transform of axes" in problem.explain()
        assert objective == pytest.approx(problem.solve("pc", device=place), 1e-3)


def test_the_state_holds_no_array_of_the_coils_size(monkeypatch):
    """From a point whose slope is 0, it is the textbook's iteration."""
    x, maps = px.Variable((16, 12), complex=True), noise(8, 16, 12)
    seen = px.fft(maps * px.broadcast_to(x, maps.shape), (1, 2))
    x.value = start = noise(16, 12, seed=1)
    terms, results = px.sum_squares(seen - seen.value) + 30 * px.tv(x), []
    for excess, arrays in ((2, 1 + 2 + 1), (99, 1 + 2 + 8)):
        monkeypatch.setattr(coils, "_LEAST_EXCESS", excess)
        problem = px.Problem(terms)
        problem.solve(x0=start, max_iters=120, eps_rel=0)
        assert problem._driver.last.engine.layout.size == arrays * 2 * x.size
        results.append(x.value)
    assert abs(results[0] - start).mean() > 0.1
    np.testing.assert_allclose(*results, atol=1e-11)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("solver", "prior"),
    [
        ("pc", px.tv),
        ("pc", lambda x: px.tgv(x, 1, 2)),
        ("admm", px.tv),
        ("fista", lambda x: px.norm1(px.wavelet(x, "db2", 2))),
        ("cg", px.sum_squares),
    ],
)
@pytest.mark.parametrize("count", [0, 4], ids=["denoising", "coils"])
def test_the_kernels_of_a_solve(kernels, count, solver, prior):
    x, misfit = mri(count or 1)
    misfit = misfit if count else px.sum_squares(x - noise(*x.shape))
    problem, results = px.Problem(misfit + 0.3 * prior(x)), []
    for device in ("cpu", "cuda"):
        problem.solve(solver, device=device, dtype="float64", max_iters=7, conv_check=4, eps_rel=0)
        results.append(x.value)
    np.testing.assert_allclose(*results, atol=1e-9)
