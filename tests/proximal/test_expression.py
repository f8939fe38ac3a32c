"""The algebra of expressions, their values and their text."""

import numpy as np
import pytest

from cupyops import proximal as px
from tests.proximal.graphs import assert_close

ALGEBRA = {
    "1 + x": lambda x, y, a: 1 + x,
    "array - x": lambda x, y, a: a - x,
    "x - array": lambda x, y, a: x - a,
    "array * x": lambda x, y, a: a * x + x * a,
    "scalars": lambda x, y, a: np.float64(2) * -x - y * 3 + (+x) / 4 - 0.5,
    "division": lambda x, y, a: (x - y) / a,
    "a row": lambda x, y, a: a[0] * (x - a[1]) + [1, 2, 3],
    "builtin sum": lambda x, y, a: sum([x, y] * 10 + [2 * x for _ in range(10)]),
    "alone": lambda x, y, a: x + 0,
}


@pytest.mark.parametrize("formula", ALGEBRA.values(), ids=ALGEBRA)
def test_the_algebra_is_numpys(backend, formula):
    values = 1 + np.random.default_rng(0).random((3, 2, 3))
    x, y = px.Variable((2, 3)), px.Variable([2, 3])
    expression = formula(x, y, backend.put(values[2]))
    assert isinstance(expression, px.LinOp)
    assert expression.shape == (2, 3)
    assert expression.value is None
    x.value, y.value = backend.put(values[0]), values[1]
    assert_close(backend.get(expression.value), formula(*values), 1e-14)


def test_the_value_keeps_constants_and_the_graph_drops_them():
    x = px.Variable(2)
    expression = px.vstack([px.grad(x + np.array([0, 10])), [7], 2 * (x - 1)])
    x.value = [1, 4]
    assert expression.value.tolist() == [13, 0, 7, 0, 6]
    assert px.CompGraph(expression).forward([1, 4]).tolist() == [3, 0, 0, 2, 8]
    assert px.CompGraph(expression).adjoint([1, 1, 1, 1, 1]).tolist() == [1, 3]


def test_the_value_has_the_variables_type():
    x = px.Variable(2)
    x.value = np.ones(2, "float32")
    assert (np.ones(2) * x + np.ones(2) + 0.1).value.dtype == "float32"


def test_host_values_go_to_the_gpu_that_holds_a_kernel(kernels):
    x = px.Variable(3)
    x.value = [1, 2, 3]
    assert kernels.get(px.conv(kernels.put(np.array([0, 0, 2])), x).value).tolist() == [6, 2, 4]


def test_a_scalar_variable(backend):
    x = px.Variable(())
    x.value = backend.put(np.array(3.0))
    assert backend.get((2 * x + 1).value).tolist() == 7
    graph = px.CompGraph(px.vstack([x, -3 * x]))
    assert backend.get(graph.adjoint(backend.put(np.ones(2)))).tolist() == [-2]


def test_arrays_are_copied_and_a_constant_can_be_replaced(backend):
    array = backend.put(np.array([1.0, 2.0]))
    constant, x = px.Constant(array), px.Variable(2)
    expression = array * x + constant
    x.value = [1, 1]
    array[...] = 0
    assert backend.get(expression.value).tolist() == [2, 4]
    constant.value = backend.put(np.array([10, 20]))
    assert backend.get(expression.value).tolist() == [11, 22]


@pytest.mark.parametrize("leaf", [px.Variable((2, 3)), px.Constant(np.ones((2, 3)))], ids=repr)
def test_a_value_of_another_shape_is_refused(leaf):
    with pytest.raises(ValueError, match=r"\(3, 2\).*\(2, 3\)"):
        leaf.value = np.ones((3, 2))


def test_variables_come_in_the_order_of_their_creation():
    first, second = px.Variable(1), px.Variable(2)
    expression = px.vstack([second, 10 * first])
    assert expression.variables() == [first, second]
    assert px.CompGraph(expression).forward([1, 2, 3]).tolist() == [2, 3, 10]


def test_the_text_reads_as_it_was_written():
    x, w = px.Variable((4, 4)), px.Variable((4, 4, 2))
    g = px.grad(px.conv(np.ones((3, 3)), x))
    assert repr(px.vstack([2 * (g - w), 1 - (g + w), px.subsample(-x, 2)])) == (
        "<LinOp of shape (68,): vstack([2 * (t0 - x1), 1 - (t0 + x1), subsample(-x0, (2, 2))]), "
        "where x0 = Variable((4, 4)); x1 = Variable((4, 4, 2)); t0 = grad(conv(array[3×3], x0), 2)>"
    )


def test_the_text_grows_with_the_graph_and_not_with_its_paths():
    y = px.Variable(3)
    for _ in range(60):
        y = y + y
    assert len(repr(y)) < 60 * 20


def test_a_graph_may_be_deeper_than_pythons_stack():
    y = x = px.Variable(3)
    for _ in range(1500):
        y = x - y
    x.value = [1, 2, 3]
    assert y.value.tolist() == [1, 2, 3]
    graph = px.CompGraph(y)
    assert graph.adjoint([1, 2, 3]).tolist() == [1, 2, 3]
    assert "__global__" in graph.cuda_code
