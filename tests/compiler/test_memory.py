"""The plan of a pass's memory."""

from hypothesis import given
from hypothesis import strategies as st

from cupyops import proximal as px
from cupyops.compiler.schedule.memory import SCRATCH, Use, plan


@given(st.data())
def test_arrays_that_live_together_lie_apart(data):
    count = data.draw(st.integers(1, 12))
    sizes = {i: data.draw(st.sampled_from([4, 256, 300, 1024, 5000])) for i in range(count)}
    outputs = {i: sizes[i] for i in sizes if i == count - 1 or data.draw(st.integers(0, 5)) == 0}
    uses = []
    for i in sizes:
        read = data.draw(st.lists(st.integers(0, i - 1), max_size=3)) if i else []
        uses.append(Use([*read, i], i, read[: data.draw(st.integers(0, 2))]))
    places, scratch = plan(uses, {i: n for i, n in sizes.items() if i not in outputs}, outputs)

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


def test_a_step_that_reads_only_where_it_writes_runs_in_place():
    x = px.Variable((64, 64))
    for last, scratch in ((lambda y: 2 * y, 0), (lambda y: px.transpose(y, (1, 0)), 4 * x.size)):
        step = px.CompGraph(last(px.warp(x, [[1, 0, 0.5], [0, 1, 0], [0, 0, 1]])))._forward
        assert sum(spec.size for spec in step.lowered("float32").step.scratch()) == scratch


def test_a_long_chain_needs_one_array_beside_its_output():
    y = x = px.Variable((64, 64))
    for _ in range(20):
        y = px.conv([[1] * 7] * 7, y)
    (scratch,) = px.CompGraph(y)._forward.lowered("float32").step.scratch()
    assert scratch.size == 4 * x.size
