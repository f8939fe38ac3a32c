"""The plan of a pass's memory."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupyops import proximal as px
from cupyops.compiler.graph.sums import sum_of
from cupyops.compiler.program import Program
from cupyops.compiler.schedule.memory import SCRATCH, Use, plan
from tests.backends import on_emulator


@given(st.data())
def test_arrays_that_live_together_lie_apart(data):
    count = data.draw(st.integers(1, 12))
    sizes = {i: data.draw(st.sampled_from([4, 256, 300, 1024, 5000])) for i in range(count)}
    outputs = {i: sizes[i] for i in sizes if i == count - 1 or data.draw(st.integers(0, 5)) == 0}
    uses = []
    for i in sizes:
        read = data.draw(st.lists(st.integers(0, i - 1), max_size=3)) if i else []
        uses.append(Use([*read, i], i, read[: data.draw(st.integers(0, 2))]))
    temporaries = {i: n for i, n in sizes.items() if i not in outputs}
    order, places, scratch = plan(uses, temporaries, outputs)
    assert order == [*sizes]

    last = {i: step for step, use in enumerate(uses) for i in use.arrays} | dict.fromkeys(
        outputs, count
    )
    for a, (host, start) in places.items():
        assert start % 256 == 0
        assert start + sizes[a] <= (scratch if host == SCRATCH else sizes[host])
        for b in range(a + 1, min(last[a] + 1, count)):
            overlap = places[b][0] == host and -sizes[b] < places[b][1] - start < sizes[a]
            is_in_place = last[a] == b and a in uses[b].in_place and places[a] == places[b]
            assert is_in_place or not overlap


def test_the_pieces_of_an_array_run_early_only_if_that_saves_memory():
    uses = [Use("a", "a"), Use("b", "b"), Use("az", "z"), Use("bz", "z")]
    assert plan(uses, {"a": 256, "b": 256}, {"z": 4})[::2] == ([0, 2, 1, 3], 256)
    # Here c lies in the output, which an early piece would spoil.
    uses[1:2] = Use("c", "c"), Use("cb", "b")
    assert plan(uses, {"a": 256, "b": 256, "c": 1024}, {"z": 1024})[::2] == ([0, 1, 2, 3, 4], 512)


def test_a_step_that_reads_only_where_it_writes_runs_in_place():
    x = px.Variable((64, 64))
    for last, scratch in ((lambda y: 2 * y, 0), (lambda y: px.transpose(y, (1, 0)), 4 * x.size)):
        graph = px.CompGraph(last(px.warp(x, [[1, 0, 0.5], [0, 1, 0], [0, 0, 1]])))
        assert scratch_of(graph._forward) == scratch


def shifted(x, count):
    return [px.warp(x, [[1, 0, i / 7], [0, 1, -i / 5], [0, 0, 1]]) for i in range(count)]


def scratch_of(program):
    return sum(spec.size for spec in program.lowered("float32").step.scratch())


def test_many_frames_do_not_all_wait_for_the_last(emulator, monkeypatch):
    backend, x = on_emulator(emulator, monkeypatch), px.Variable((16, 16))
    graph = px.CompGraph(px.vstack([frame[::4, ::4] for frame in shifted(x, 16)]))
    assert scratch_of(graph._forward) == 8 * 4 * x.size
    vector = np.random.default_rng(0).random(x.size, "float32")
    actual = backend.get(graph.forward(backend.put(vector)))
    np.testing.assert_allclose(actual, graph.forward(vector), atol=1e-6)


@pytest.mark.parametrize(("side", "arrays"), [(1024, 12), (2048, 6)])
def test_a_sum_joins_large_frames_as_they_come(side, arrays):
    x = px.Variable((side, side))
    program = Program("sum", [sum_of(px.sum(shifted(x, 12))._node)], [x._node])
    assert round(scratch_of(program) / (4 * x.size)) == arrays


def test_a_long_chain_needs_one_array_beside_its_output():
    y = x = px.Variable((64, 64))
    for _ in range(20):
        y = px.conv([[1] * 7] * 7, y)
    (scratch,) = px.CompGraph(y)._forward.lowered("float32").step.scratch()
    assert scratch.size == 4 * x.size
