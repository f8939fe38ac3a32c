"""The rules that hold for every operator, and that only a GPU can show."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupyops as co
from cupyops import proximal as px
from cupyops.runtime.functions import OPERATORS
from cupyops.runtime.gpu import gpu
from tests.conformance.cases import CASES
from tests.images import noise, noise_pair, relative_error

PLAIN = list({case.function: case for case in reversed(CASES)}.values())

every_case = pytest.mark.parametrize("case", CASES, ids=str)
# A scan has one size, so the projections have tests of their own for these.
ANY_SIZE = [case for case in CASES if "scan" not in case.options]
on_gpu = pytest.mark.gpu


def trainer(case, inputs, wrt=None):
    """A function that gives the result and the gradients."""
    options, wrt = case.options_for(inputs[0]), wrt or tuple(range(len(inputs)))

    def train():
        result, pullback = co.vjp(case.function, *inputs, wrt=wrt, **options)
        return [result, *pullback(result)]

    return train


def bits(arrays):
    return tuple(array.get().tobytes() for array in arrays)


def assert_repeats_its_part(cupy, case, part, copies, tolerance):
    """A batch of many copies of `part` gives that part's result and gradient, at its very end."""
    count = case.operator.images
    whole = [*[cupy.tile(a, (copies, *[1] * (a.ndim - 1))) for a in part[:count]], *part[count:]]
    outcomes = []
    for inputs in (part, whole):
        result, pullback = co.vjp(case.function, *inputs, **case.options_for(inputs[0]))
        (gradient,) = pullback(
            inputs[0].size / (result.size if result.ndim < 2 else inputs[0].size)
        )
        ends = [a[-len(part[0]) :] if a.ndim else a for a in (result, gradient)]
        outcomes.append([a.get() for a in ends])
    for expected, actual in zip(*outcomes, strict=True):
        assert relative_error(actual, expected) < tolerance


@on_gpu
@pytest.mark.parametrize("case", ANY_SIZE, ids=str)
def test_over_two_to_the_31_elements(cupy, much_memory, case):
    much_memory(40)
    inputs = case.inputs(shape=(2, 3, 512, 700))
    part = [cupy.asarray(a, "float16" if a.ndim else a.dtype) for a in inputs]
    assert 1000 * part[0].size > 2**31
    assert_repeats_its_part(cupy, case, part, 1000, 1e-3)


@on_gpu
@pytest.mark.parametrize(
    ("function", "depth", "trains", "options"),
    [
        (co.bilateral, 2100, True, {"sigma_spatial": 1, "sigma_range": 0.3}),
        (co.resize, 2100, True, {"scale_factor": 0.5}),
        (co.ssim, 2100, False, {"reduction": "none"}),
        (co.ssim, 720, True, {"reduction": "none"}),  # whose moments and slopes have that many
    ],
    ids=["bilateral", "resize", "ssim", "ssim's gradient"],
)
def test_one_volume_of_over_two_to_the_31_elements(
    cupy, much_memory, function, depth, trains, options
):
    much_memory(48)
    slab = [*map(cupy.asarray, noise_pair((30, 1024, 1024), "float16"))]
    ends = []
    for copies in (2, depth // 30):
        images = [cupy.tile(a, (copies, 1, 1)) for a in slab[: OPERATORS[function].images]]
        ends.append([function(*images, layout="DHW", **options)[-10:].get()])
        if trains:
            gradient = co.vjp(function, *images, layout="DHW", **options)[1](1)[0]
            ends[-1].append(gradient[-10:].get())
    for expected, actual in zip(*ends, strict=True):
        assert relative_error(actual, expected) < 1e-3


@on_gpu
@every_case
def test_over_65535_images(cupy, case):
    part = [*map(cupy.asarray, case.inputs(shape=(2, 3, 11, 12)))]
    assert_repeats_its_part(cupy, case, part, 33_000, 1e-5)


@on_gpu
@every_case
def test_the_same_bits_in_100_runs(cupy, case):
    train = trainer(case, [*map(cupy.asarray, case.inputs(shape=(2, 3, 150, 333)))])
    assert len({bits(train()) for _ in range(100)}) == 1


@on_gpu
@every_case
def test_eight_threads_on_their_own_streams(cupy, case):
    def run(seed):
        inputs = case.inputs(seed, (2, 3, 100 + seed, 130))
        train = trainer(case, [*map(cupy.asarray, inputs)])
        return {bits(train()) for _ in range(10)}

    def on_own_stream(seed):
        with cupy.cuda.Stream(non_blocking=True):
            return run(seed)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(on_own_stream, range(8))) == list(map(run, range(8)))


@on_gpu
@pytest.mark.filterwarnings("ignore:.*max_iters")
def test_eight_solves_and_their_pullbacks_on_their_own_streams(cupy):
    def run(seed):
        x, b = px.Variable((90, 130)), px.Constant(cupy.asarray(noise((90, 130), seed=seed)))
        seen = px.subsample(x, 2) - b[::2, ::2] if seed % 2 else x - b
        problem = px.Problem(px.sum_squares(seen) + 0.2 * px.tv(x))
        return {
            (problem.solve(max_iters=120), *bits([x.value, *problem.pullback(x.value, [b])]))
            for _ in range(3)
        }

    def on_own_stream(seed):
        with cupy.cuda.Stream(non_blocking=True):
            return run(seed)

    expected = list(map(run, range(8)))
    assert {len(each) for each in expected} == {1}
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(on_own_stream, range(8))) == expected


@on_gpu
@every_case
def test_a_captured_graph_replays_on_new_data(cupy, case):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = [*map(cupy.asarray, case.inputs())]
        train = trainer(case, inputs)
        train()
        stream.begin_capture()
        try:
            outcome = train()
        finally:
            graph = stream.end_capture()
        for array, new in zip(inputs, case.inputs(seed=1), strict=True):
            array[...] = cupy.asarray(new)
        expected = bits(train())
        graph.launch()
        assert bits(outcome) == expected


@every_case
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_is_not_finite_spoils_what_it_does_in_the_definition(backend, case, bad):
    inputs = case.inputs()
    inputs[0][1, :, 9, 10] = 0.9, 0.9, bad  # where no case's mask has a hole
    function = case.in_front_end(co)
    options = case.options_for(inputs[0])
    options |= {"mask": backend.put(options["mask"])} if "mask" in options else {}
    actual = backend.get(case.function(*map(backend.put, inputs), **options))
    clean = backend.get(case.function(*map(backend.put, case.inputs()), **options))
    expected = function(*inputs)
    np.testing.assert_array_equal(np.isfinite(actual), np.isfinite(expected))
    if np.isnan(bad):
        assert np.isnan(actual).any()
    if actual.ndim:
        np.testing.assert_allclose(actual[0], clean[0], atol=1e-5)
    if actual.ndim > 1:
        assert np.isfinite(actual[1]).mean() > (0.6 if case.function is co.fbp else 0.8)


@on_gpu
@every_case
def test_a_call_works_after_memory_ran_out(cupy, case):
    train = trainer(case, [*map(cupy.asarray, case.inputs(shape=(2, 3, 61, 67)))])
    pool, failures, outcome = cupy.cuda.MemoryPool(), 0, None
    with cupy.cuda.using_allocator(pool.malloc):
        while outcome is None:  # with ever more room, so that each allocation fails in its turn
            pool.set_limit(1 + 512 * failures**2)
            try:
                outcome = bits(train())
            except cupy.cuda.memory.OutOfMemoryError:
                failures += 1
    gc.collect()
    assert failures > 1
    assert pool.used_bytes() == 0
    assert outcome == bits(train())


UNWRITABLE = """
import os, shutil, cupy, cupyops as co, pytest
from tests.conformance.test_rules import PLAIN

calls = [(case.in_front_end(co), [*map(cupy.asarray, case.inputs())]) for case in PLAIN]
shutil.rmtree(os.environ["CUPY_CACHE_DIR"])
open(os.environ["CUPY_CACHE_DIR"], "w").close()  # which not even root can put a file in
for function, inputs in calls:
    with pytest.raises(OSError, match="CUPY_CACHE_DIR"):
        function(*inputs)
os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
for function, inputs in calls:
    assert abs(function(*inputs).get() - function(*[a.get() for a in inputs])).max() < 1e-4
"""


@on_gpu
def test_an_unwritable_cache_of_kernels_says_what_to_do(tmp_path):
    settings = {"CUPY_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", UNWRITABLE], env=os.environ | settings, check=True)


@on_gpu
@pytest.mark.parametrize("case", [case for case in PLAIN if case in ANY_SIZE], ids=str)
def test_nothing_piles_up_over_10000_shapes(cupy, case):
    inputs, count = [*map(cupy.asarray, case.inputs(shape=(1, 3, 120, 120)))], case.operator.images
    pool, held = cupy.cuda.MemoryPool(), []
    with cupy.cuda.using_allocator(pool.malloc):
        for i in range(10_000):
            crops = [a[..., : 16 + i % 103, : 16 + i % 101] for a in inputs[:count]]
            trainer(case, [*crops, *inputs[count:]], wrt=(0,))()
            if i % 5000 == 4999:
                gc.collect()
                held.append((sys.getallocatedblocks(), pool.used_bytes(), len(gpu(0)._functions)))
    (objects, used, kernels), (objects_later, used_later, kernels_later) = held
    assert objects_later - objects < 2500  # which one object for each call would exceed
    assert (used, used_later, kernels_later) == (0, 0, kernels)
