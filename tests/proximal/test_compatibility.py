"""ProxImaL's remaining public names."""

import copy
import pickle

import numpy as np
import pytest
from scipy import optimize

from cupyops import proximal as px
from tests.proximal.graphs import assert_close, matrix_of

B = np.arange(-3.0, 9).reshape(3, 4)
SHRUNK = np.sign(B) * (abs(B) - 0.5).clip(0)


@pytest.mark.parametrize(
    ("module", "steps", "names"),
    [
        (px.admm, (2.0,), ["rho"]),
        (px.pc, (0.5, 1.0, 1.0), ["tau", "sigma", "theta"]),
        (px.hqs, (1.0, 2.0, 1e5), ["rho_0", "rho_scale", "rho_max"]),
        (px.ladmm, (1.0, 0.5), ["lmb", "mu"]),
    ],
)
def test_a_solvers_module(module, steps, names):
    x = px.Variable(B.shape)
    terms = [px.norm1(x.T), px.sum_squares(x, b=B)]
    split, others = module.partition(terms, try_diagonalize=False)
    assert (split, others) == (terms[:1], terms[1:])
    ignored = {"lin_solver_options": px.cg_options(tol=1e-3), "implem": px.Impl["halide"]}
    objective = module.solve(split, others, *steps, max_iters=-1, **ignored)
    assert_close(x.value, SHRUNK, 1e-2)
    named = dict(zip(names, steps, strict=True))
    assert objective == px.Problem(terms).solve(module.__name__, **named)
    with pytest.raises(TypeError, match=f"only {', '.join(names)} by position"):
        module.solve(terms, [], *steps, 1000)


def test_get_offset_leaves_the_values(backend):
    x = px.Variable(B.shape)
    expression = px.vstack([2 * (x - backend.put(B)), px.grad(x)])
    assert backend.get(expression.get_offset()).tolist() == [*-2 * B.ravel(), *[0] * 24]
    assert not backend.get((backend.put(B) * x).get_offset()).any()
    assert x.value is None


@pytest.mark.parametrize(
    "build",
    [
        lambda u: px.sum_squares(u, alpha=0.1, beta=2, b=1, c=B, gamma=3, d=4),
        lambda u: px.weighted_norm1(u, B, beta=px.Constant(-2.0)),
        lambda u: px.diff_fn(u, lambda z: (z**4).sum(), lambda z: 4 * z**3, c=1),
    ],
)
def test_absorb_offset_gives_an_equal_function(build):
    x = px.Variable(B.shape)
    x.value = np.cos(B)
    fn = build(px.conv([1, 2], x - B) + 1)
    moved = px.absorb_offset(fn)
    assert type(moved) is type(fn)
    assert not moved.lin_op.get_offset().any()
    assert moved.value == pytest.approx(fn.value, rel=1e-12)
    assert copy.deepcopy(moved).value == moved.value
    solves = [px.Problem([each, px.sum_squares(x)]).solve("admm") for each in (fn, moved)]
    assert solves[0] == pytest.approx(solves[1], rel=1e-3)


def test_an_expressions_forward_and_adjoint_fill_lists(backend):
    x, y = px.Variable(B.shape), px.Variable(4)
    expression = 2 * x + px.broadcast_to(y, B.shape) - 7
    out, *back = (backend.put(np.zeros(shape)) for shape in (B.shape, B.shape, 4))
    expression.forward([backend.put(B), backend.put(B[0])], [out])
    assert (backend.get(out) == 2 * B + B[0]).all()
    expression.adjoint([backend.put(B)], back)
    assert [backend.get(each).tolist() for each in back] == [(2 * B).tolist(), B.sum(0).tolist()]
    with pytest.raises(ValueError, match=r"inputs must be a list .* \[\(3, 4\), \(4,\)\]"):
        expression.forward([B], [out])


def test_a_graphs_shape_and_norm():
    graph = px.CompGraph(px.grad(px.conv([1, 2], px.Variable((20, 9)))), implem=px.Impl["numpy"])
    assert graph.shape == (20, 9, 2)
    assert px.est_CompGraph_norm(graph) == graph.norm_bound
    norm = np.linalg.norm(matrix_of(graph), 2)
    assert px.est_CompGraph_norm(graph, try_fast_norm=False) == pytest.approx(norm, rel=1e-3)
    assert px.est_CompGraph_norm(px.CompGraph(0 * px.Variable(3)), try_fast_norm=False) == 0


def test_a_problems_settings():
    x = px.Variable(B.shape)
    problem = px.Problem(px.norm1(x) + px.sum_squares(x - B))
    for name in ("absorb", "merge", "automatic_frequency_split", "implementation", "lin_solver"):
        getattr(problem, f"set_{name}")(False)
    problem.set_solver("admm")
    options = {"test_norm": True, "show_graph": True, "lin_solver_options": px.lsqr_options()}
    problem.solve(test_adjoints=True, **options)
    assert problem.explain().startswith("Solver: ADMM")
    assert problem.variables() == [x]
    assert_close(x.value, SHRUNK, 1e-2)
    with pytest.raises(ValueError, match="is not one of"):
        problem.set_solver("newton")


def test_a_wrong_adjoint_fails_its_test(place):
    def roll(source, target):
        target[...] = np.roll(source, 1)

    x = px.Variable(5)
    with pytest.raises(ValueError, match=r"roll\(x0\).* fails the dot test"):
        px.Problem(px.norm1(px.LinOpFactory(5, 5, roll, roll)(x))).solve(
            test_adjoints=True, device=place
        )
    assert x.value is None


def test_diff_fn_keeps_its_bounds(backend):
    bounds, v = [(0, 1), (None, -2), (3, None), (None, None)], np.array([5.0, 1, -2, 2])
    x = px.Variable(4)
    fn = px.diff_fn(x, lambda z: z.sum() ** 4, lambda z: 4 * z.sum() ** 3 + 0 * z, bounds, factr=10)
    expected = optimize.minimize(
        lambda z: z.sum() ** 4 + ((z - v) ** 2).sum(), [0, -2, 3, 0], bounds=bounds, tol=1e-14
    )
    assert_close(
        pickle.loads(pickle.dumps(px.diff_fn(x, np.sum, np.ones_like, bounds))).prox(1, v),
        np.array([1.0, -2, 3, 1]),
        1e-12,
    )
    assert_close(fn.prox(2, v), expected.x, 1e-6)
    assert fn.eval(backend.put(v)) == np.inf
    objective = px.Problem(fn + px.sum_squares(x - v)).solve()
    assert objective == pytest.approx(expected.fun, rel=1e-3)
    with pytest.raises(ValueError, match="for each of the 4 elements"):
        px.diff_fn(x, np.sum, np.ones_like, bounds[:2])
