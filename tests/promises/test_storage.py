"""What any release stored opens whole, and what this one stores names nothing private."""

import copy
import io
import os
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cupyops.torch
from cupyops import proximal as px
from cupyops.runtime import formats
from tests.promises import models
from tests.proximal.graphs import ComplexGraph, RandomGraph

DATA = Path(__file__).parents[1] / "data"
B = np.random.default_rng(0).random((16, 16))

every_format = pytest.mark.parametrize("folder", [DATA / "format1", DATA / "format2"], ids=[1, 2])


def pickled(value):
    return pickle.loads(pickle.dumps(value))


every_copy = pytest.mark.parametrize("copied", [pickled, copy.deepcopy], ids=["pickle", "deepcopy"])


def assert_whole(opened, facts):
    for name, values in models.facts_of(opened).items():
        np.testing.assert_allclose(values, facts[name], rtol=1e-9, atol=1e-12, err_msg=name)
    x, fresh = opened["x"], models.inverse_problems()
    assert (x.label, opened["w"].value.dtype) == ("the image", "float32")
    assert opened["expressions"]["grad"].variables() == [x, opened["w"]]
    for kind in ("expressions", "graphs", "functions"):
        for name in fresh[kind].keys() - {"warp"}:
            assert repr(opened[kind][name]) == repr(fresh[kind][name])
    assert repr(opened["objective"]) == repr(fresh["objective"])

    # All still share their variables and constants, and the field of tgv is still hidden.
    for each in (opened, fresh):
        each["data"].value = 2 * each["data"].value
        each["problems"]["objective"] = px.Problem(each["objective"])
    for name, problem in opened["problems"].items():
        twin = fresh["problems"][name]
        assert problem.solve(x0=x.value, eps_rel=1e-3) == pytest.approx(twin.solve(), rel=1e-2)
        assert problem.explain().splitlines()[:2] == twin.explain().splitlines()[:2]
    np.testing.assert_allclose(x.value, fresh["x"].value, atol=1e-2)


@every_format
@pytest.mark.parametrize("then", [lambda opened: opened, pickled], ids=["opened", "stored again"])
def test_stored_inverse_problems(folder, then):
    opened = pickle.loads((folder / "inverse_problems.pickle").read_bytes())
    assert_whole(then(opened), np.load(folder / "facts.npz"))


@pytest.mark.parametrize(
    ("file", "make"), [("language", models.language), ("complex", models.complex_data)]
)
def test_the_stored_language(file, make):
    opened = pickle.loads((DATA / f"format2/{file}.pickle").read_bytes())
    for name, fresh in make().items():
        assert repr(opened[name]) == repr(fresh)
        np.testing.assert_allclose(opened[name].value, fresh.value, rtol=1e-12)
        if isinstance(fresh, px.ProxFn):
            v = np.cos(np.arange(fresh.lin_op.size))
            np.testing.assert_allclose(opened[name].prox(2, v), fresh.prox(2, v), rtol=1e-9)


@every_format
def test_stored_modules_and_state_dicts(folder):
    facts = np.load(folder / "facts.npz")
    opened = torch.load(folder / "modules.pt", weights_only=False)
    state_dicts = torch.load(folder / "state_dicts.pt", weights_only=True)
    for name, fresh in models.modules().items():
        for parameter in fresh.parameters():
            parameter.data.fill_(9)
        fresh.load_state_dict(state_dicts[name])
        assert repr(opened[name]) == repr(fresh)
        for module in (opened[name], pickled(opened[name]), fresh):
            np.testing.assert_allclose(models.output_of(name, module), facts[name], rtol=1e-9)


def test_the_stored_scans():
    opened = pickle.loads((DATA / "format2/scans.pickle").read_bytes())
    for (scan, expression), (fresh, expected) in zip(opened, models.scans(), strict=True):
        assert scan == fresh
        assert expected.value.any()
        np.testing.assert_allclose(expression.value, expected.value, rtol=1e-12)


def test_the_stored_later_modules():
    opened = torch.load(DATA / "format2/later_modules.pt", weights_only=False)
    for name, fresh in models.later_modules().items():
        assert repr(opened[name]) == repr(fresh)
        assert models.output_of(name, opened[name]) == models.output_of(name, fresh)


def test_the_stored_models_hold_every_public_class_and_operator():
    source = Path(models.__file__).read_text("utf-8")
    classes = [n for n in cupyops.torch.__all__ if "Function" not in n and n[0].isupper()]
    unstored = {"LinOp", "ProxFn", "dot_test", "est_CompGraph_norm", "admm", "pc", "hqs", "ladmm"}
    unstored |= {"Impl", "cg_options", "lsqr_options"}
    names = [f"px.{name}(" for name in set(px.__all__) - unstored]
    assert [n for n in (*names, *[f"ct.{name}(" for name in classes]) if n not in source] == []


@every_copy
def test_a_copy_is_whole(copied):
    original = models.inverse_problems()
    assert_whole(copied(original), models.facts_of(original))


def test_a_pickle_names_nothing_private():
    made = models.inverse_problems()
    made["problems"]["tgv"].solve()
    stored = pickle.dumps(
        (made, models.language(), models.complex_data(), models.modules(), models.later_modules())
    )
    words = {each for _, each, _ in pickletools.genops(stored) if isinstance(each, str)}
    ours = {word for word in words if word.startswith("cupyops.")}
    assert ours == {"cupyops.proximal", "cupyops.torch"}

    class PublicOnly(pickle.Unpickler):
        def find_class(self, module, name):
            assert module not in ours or name in sys.modules[module].__all__
            return super().find_class(module, name)

    PublicOnly(io.BytesIO(stored)).load()
    others = {*vars(torch.nn.Module()), "_weight_of_tilt"}
    others |= {word for word in words if word.startswith(("_rebuild", "_load", "_reconstruct"))}
    assert {word for word in words if word[:1] == "_"} - others <= {"_operator", "_frombuffer"}


@pytest.mark.parametrize("value", [px.Variable(2), px.norm1([1]), cupyops.torch.SSIM()], ids=type)
def test_a_later_format_is_refused(value, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(formats, "FORMAT", 3)
        stored = pickle.dumps(value)
    with pytest.raises(ValueError, match=r"format 3.* Upgrade cupyops"):
        pickle.loads(stored)


@every_copy
def test_a_solved_problem_is_copied_without_its_compiled_state(backend, copied):
    x, b = px.Variable(B.shape), px.Constant(B)
    problem = px.Problem(px.sum_squares(x - b) + 0.1 * px.tv(x))
    options = {"device": "cpu" if backend.name == "cpu" else "cuda"}
    first = problem.solve(**options)
    x2, b2, twin = copied((x, b, problem))
    assert twin.result.iterations == problem.result.iterations
    np.testing.assert_array_equal(x2.value, x.value)
    assert len(pickle.dumps(problem)) < 4 * B.nbytes
    b2.value = 2 * B
    assert twin.solve(**options) == pytest.approx(24.616, rel=1e-4)
    assert problem.solve(**options) == first


@pytest.mark.gpu
@every_copy
def test_arrays_on_a_gpu_stay_there(cupy, copied):
    x = px.Variable(B.shape)
    blurred = px.conv(cupy.ones((3, 3)) / 9, x)
    problem = px.Problem(px.sum_squares(blurred - cupy.asarray(B)) + 0.1 * px.tv(x))
    first = problem.solve()
    x2, twin = copied((x, problem))
    assert isinstance(x2.value, cupy.ndarray)
    assert twin.solve() == first


@every_copy
def test_a_deep_expression(copied):
    x = px.Variable(3)
    x.value = [1.0, 2, 3]
    total = sum(i * x for i in range(3000))
    np.testing.assert_array_equal(copied(total).value, total.value)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("kind", [RandomGraph, ComplexGraph])
def test_a_random_graph(kind, seed):
    graph = px.CompGraph(kind(seed, (1, 2, 3, 7, 18), 500).expression)
    twin, vector = copy.deepcopy(graph), np.cos(np.arange(graph.input_size))
    assert repr(twin) == repr(graph)
    np.testing.assert_array_equal(twin.forward(vector), graph.forward(vector))


@every_copy
def test_copies_keep_the_order_of_creation(copied):
    first, second = px.Variable(1), px.Variable(2)
    variables = [first, copied(first), copied(first), second, px.Variable(3)]
    again = copied(variables[::-1])[::-1]
    for each in (variables, again):
        assert px.vstack(each[::-1]).variables() == each


def test_a_variable_from_another_process_comes_before_new_ones():
    old = [px.Variable(2) for _ in range(9)][-1]
    code = "import pickle, sys; from cupyops.proximal import Variable, vstack\n"
    code += "before, old, after = Variable(1), pickle.load(sys.stdin.buffer), Variable(3)\n"
    code += "assert vstack([after, before, old]).variables() == [old, before, after]"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(old), env=environment, check=True
    )
