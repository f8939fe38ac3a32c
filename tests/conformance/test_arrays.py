"""Every operator in the array API from streams and threads, and in Dask if it can be tiled."""

from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import pytest
import torch

import cupyops as co
import cupyops.dask
from cupyops.runtime.functions import OPERATORS
from tests import backends
from tests.backends import cpu_and_gpu
from tests.conformance.cases import CASES, assert_same

IN_CHUNKS = [each for each in OPERATORS.values() if each.region or each.block]

every_case = pytest.mark.parametrize("case", CASES, ids=str)


def test_dask_has_the_operators_that_can_be_tiled():
    assert set(cupyops.dask.__all__) == {"solve", *[each.name for each in IN_CHUNKS]}


@pytest.mark.parametrize("case", [case for case in CASES if case.operator in IN_CHUNKS], ids=str)
@cpu_and_gpu
def test_dask(backend, case):
    inputs, count = case.inputs(), case.operator.images
    images = [
        da.from_array(backend.put(each), (1, 2, 7, 10, 2)[: each.ndim], asarray=False)
        for each in inputs[:count]
    ]
    result = case.in_front_end(cupyops.dask)(*images, *inputs[count:]).compute()
    assert_same([backend.get(result)], case.expected(backend, inputs)[1][:1])


@every_case
@cpu_and_gpu
def test_threads_that_plan_and_run_at_once(backend, case):
    def run(seed):
        return case.expected(backend, case.inputs(seed, (2, 3, 30 + seed % 3, 37)))[1]

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(run, range(24)))
    for seed, actual in enumerate(results):
        assert [a.tobytes() for a in actual] == [e.tobytes() for e in run(seed)]


@pytest.mark.gpu
@every_case
def test_a_side_stream_behind_a_long_kernel(cupy, case):
    inputs = case.inputs()
    upstream, expected = case.expected(backends.on_gpu(), inputs)
    *sources, upstream = map(cupy.asarray, (*inputs, upstream))
    late = list(map(cupy.ones_like, sources))
    cupy.cuda.runtime.deviceSynchronize()

    def step():
        for target, source in zip(late, sources, strict=True):
            target[...] = source
        wrt = tuple(range(len(late)))
        result, pullback = co.vjp(case.function, *late, wrt=wrt, **case.options_for(late[0]))
        return result, *pullback(upstream)

    side = torch.cuda.Stream()
    with torch.cuda.stream(side), cupy.cuda.Stream.from_external(side):
        step()
        for array in late:
            array.fill(1)
        torch.cuda._sleep(1_000_000_000)
        actual = step()
        assert not side.query()
    side.synchronize()
    assert_same([array.get() for array in actual], expected)
