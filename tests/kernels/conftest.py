import pytest

from tests import backends
from tests.kernels import nvrtc


@pytest.fixture(scope="module")
def compiler():
    try:
        return nvrtc.load()
    except (ImportError, RuntimeError):
        return backends.missing("NVRTC")
