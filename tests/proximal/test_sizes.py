"""A new size or a new number compiles nothing, and the kernels are right at each."""

import numpy as np
import pytest

from cupyops import proximal as px
from cupyops.compiler import structure
from cupyops.runtime import gpu
from tests.proximal.graphs import RandomGraph, assert_matches_cpu, launches_of
from tests.proximal.problems import LocalProblem, RandomProblem
from tests.proximal.test_solvers import ALL, assert_follows_the_cpu


@pytest.fixture
def loaded(kernels, monkeypatch):
    """The generated kernels that have been bound so far, or compiled ahead of their use."""
    found, kind = set(), type(gpu.current_gpu())
    bind, compile_ahead = kind.bind, kind.compile

    def watched(device, launches):
        found.update(launch.kernel for launch in launches if launch.kernel.text)
        return bind(device, launches)

    def watched_ahead(device, kernels):
        found.update(kernel for kernel in kernels if kernel.text)
        compile_ahead(device, kernels)

    monkeypatch.setattr(kind, "bind", watched)
    monkeypatch.setattr(kind, "compile", watched_ahead)
    return found


@pytest.mark.sweep(4)
@pytest.mark.parametrize("seed", range(60))
@pytest.mark.usefixtures("eager_patches")
def test_a_random_graph_at_two_sizes(kernels, loaded, seed):
    """The long sides differ by 48, so each keeps its alignment under any subsampling."""
    sets = []
    for sides in ((3, 144, 197), (3, 192, 245)):
        expression = RandomGraph(seed, sides, np.inf, most_axes=2).expression
        assert_matches_cpu(kernels, px.CompGraph(expression), "float64")
        sets.append({*loaded})
    assert sets[0] == sets[1]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("seed", range(24))
def test_a_random_problem_at_two_sizes(loaded, seed):
    sets, kind = [], [RandomProblem, LocalProblem][seed // 4 % 2]
    for shape in ((70, 64), (86, 80)):
        problem = kind(seed, shape, is_alike_at_any_size=True)
        assert_follows_the_cpu(problem.variables, problem.terms, ALL[seed % 4], "float64")
        sets.append({*loaded})
    assert sets[0] == sets[1]


def test_sizes_fall_into_few_classes(monkeypatch):
    traces, traced = [], structure._traced
    monkeypatch.setattr(structure, "_traced", lambda *a: traces.append(a) or traced(*a))
    random, kernels = np.random.default_rng(0), set()
    for rows, columns in [(512, 512), (500, 500), *random.integers(440, 600, (30, 2)).tolist()]:
        x = px.Variable((rows, columns))
        graph = px.CompGraph(
            px.vstack([px.grad(random.random() * x), px.conv(random.random((7, 7)), x)])
        )
        kernels |= {launch.kernel for launch in launches_of([graph._forward])}
    assert len(kernels) <= len(traces) <= 4
