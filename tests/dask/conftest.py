import pytest

from cupyops.dask._solver import depth


@pytest.fixture
def narrow_halos(monkeypatch):
    """Call it with the iterations that halos are to last for. On arrays as small as the tests',
    the halos that are chosen would cover everything."""

    def force(turns):
        monkeypatch.setattr(depth, "chosen", lambda *given: depth.Depth(turns, given[3]))

    return force
