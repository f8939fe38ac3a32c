import shutil

import pytest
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

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not backends.has_gpu():
        pytest.skip("needs an NVIDIA GPU and CuPy")


@pytest.fixture(scope="session")
def emulator_cache(pytestconfig):
    if not shutil.which("g++"):
        backends.missing("g++ 12 or later to build the emulator")
    return pytestconfig.cache.mkdir("emulator")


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
    import torch

    from cupyops.torch import _execute

    if request.param == "emulated":
        emulator = request.getfixturevalue("emulator")
        plain_empty = _execute.empty

        def empty(spec, device):
            # A compiler's fake tensors have no memory to guard.
            if torch._C._len_torch_dispatch_stack() or device.type == "meta" or spec.size == 0:
                return plain_empty(spec, device)
            dtype = getattr(torch, spec.dtype)
            memory = emulator.allocate(spec.size * dtype.itemsize).bytes
            storage = torch.from_numpy(memory).untyped_storage()
            return torch.empty(0, dtype=dtype).set_(storage, 0, spec.shape, spec.strides)

        monkeypatch.setattr(_execute, "empty", empty)
        monkeypatch.setattr(_execute, "gpu_of", lambda device: emulator)
        monkeypatch.setattr(_execute, "stream_of", lambda device: 0)
    return torch.device("cuda" if request.param == "cuda" else "cpu")
