import fcntl
import gc
import os
import random
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import backends
from tests.emulator.device import Emulator

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# JAX must leave the GPU's memory to the other tests, and has two CPU devices to shard over.
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_NUM_CPU_DEVICES": "2"}

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="run every case of the sweeps")


def pytest_collection_modifyitems(config, items):
    """Keep a seeded sample of each sweep's cases on each backend. A GPU runs them all."""
    sweeps = defaultdict(list)
    for item in [] if config.getoption("sweeps") else items:
        if (mark := item.get_closest_marker("sweep")) and not item.get_closest_marker("gpu"):
            sweeps[id(mark), "emulated" in item.callspec.id, mark.args[0]].append(item)
    left_out = set()
    for (*_, kept), cases in sweeps.items():
        left_out.update(random.Random(cases[0].nodeid).sample(cases, max(len(cases) - kept, 0)))
    config.hook.pytest_deselected(items=[*left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Keep the garbage collector off the millions of objects that the imports made, and run it
    less often. Not on a GPU, where garbage holds the device's memory."""
    if not backends.has_gpu():
        gc.freeze()
        gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not backends.has_gpu():
        pytest.skip("needs an NVIDIA GPU and CuPy")


@pytest.fixture(scope="session")
def emulator_cache(pytestconfig):
    if not shutil.which("g++"):
        backends.missing("g++ 12 or later to build the emulator")
    return pytestconfig.cache.mkdir("emulator")


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def much_memory(cupy, pytestconfig):
    """Call it with the GiB that the test needs. Of pytest's workers, one at a time gets them."""

    def reserve(gib):
        if cupy.cuda.Device().mem_info[1] < gib * 2**30:
            pytest.skip(f"needs a GPU with {gib} GiB")
        fcntl.flock(lock, fcntl.LOCK_EX)

    with (pytestconfig.cache.mkdir("locks") / "memory").open("w") as lock:
        yield reserve
        cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def emulator(emulator_cache):
    return Emulator(emulator_cache)


@pytest.fixture(params=["cpu", "emulated", CUDA])
def backend(request, monkeypatch):
    if request.param == "emulated":
        return backends.on_emulator(request.getfixturevalue("emulator"), monkeypatch)
    return backends.on_gpu() if request.param == "cuda" else backends.on_cpu()


@pytest.fixture(params=["cpu", "emulated", CUDA])
def device(request, monkeypatch):
    """A torch device. Under "emulated" it is the CPU, whose tensors then run the kernels."""
    if request.param == "emulated":
        backends.emulate_tensors(request.getfixturevalue("emulator"), monkeypatch)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def jax_device(backend, request, monkeypatch):
    """The JAX device that goes with `backend`. Under "emulated", CPU arrays run the kernels."""
    import jax

    from cupyops.jax import _callback

    if backend.name == "emulated":
        place = request.getfixturevalue("emulator"), 0, np.asarray
        monkeypatch.setattr(_callback, "place_of", lambda context, buffer: place)
    yield jax.devices("gpu" if backend.name == "cuda" else "cpu")[0]
    jax.effects_barrier()
