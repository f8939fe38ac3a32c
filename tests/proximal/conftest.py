import pytest

from cupyops.compiler.schedule import regions
from tests import backends
from tests.proximal.graphs import forget_schedules


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    """The backends that run generated kernels."""
    if request.param == "cuda":
        return backends.on_gpu()
    return backends.on_emulator(request.getfixturevalue("emulator"), monkeypatch)


@pytest.fixture
def eager_patches(monkeypatch):
    """Small arrays get the patches and borders that only large ones would."""
    monkeypatch.setattr(regions, "FEWEST_THREADS", 2)
    monkeypatch.setattr(regions, "FLAT_ROW", 8)
    forget_schedules(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The `device` of a whole solve, which would take the emulator too long."""
    return request.param
