"""The projections on Dask arrays."""

import dask.array as da
import numpy as np
import pytest

import cupyops as co
import cupyops.dask
from tests.backends import cpu_and_gpu
from tests.images import noise, relative_error
from tests.ops.projection.scans import CIRCULAR, KINDS, random_scan

CALLS = [(name, kind) for name in ("project", "backproject") for kind in KINDS]
CALLS += [("fbp", kind) for kind in CIRCULAR]


@cpu_and_gpu
@pytest.mark.parametrize(("name", "kind"), CALLS)
def test_chunks_of_slices_views_and_slabs(backend, name, kind):
    scan, volume, sinogram = random_scan(kind, 2)
    source = noise((3, *(volume if name == "project" else sinogram)), "float64")
    lazy = da.from_array(backend.put(source), (2, 5, 4, 7)[: source.ndim], asarray=False)
    result = getattr(cupyops.dask, name)(lazy, scan)
    assert result.chunks[0] == (2, 1)
    assert result.numblocks[1] == min(lazy.numblocks[1], result.shape[1]) > 1
    assert relative_error(backend.get(result.compute()), getattr(co, name)(source, scan)) < 1e-12


@pytest.mark.filterwarnings("ignore:This scan covers")
def test_a_short_scan_in_half_precision():
    scan = co.Scan.cone((8, 9, 9), np.linspace(0, 4, 40), (9, 15), 30, 10)
    y = noise((40, 9, 15), "float16")
    actual = cupyops.dask.fbp(
        da.from_array(y, ((0, 1, 30, 9), 9, 15)), scan, filter="hann"
    ).compute()
    assert actual.dtype == "float16"
    assert relative_error(actual, co.fbp(y.astype("f8"), scan, filter="hann")) < 5e-4


def test_it_is_checked_at_once_and_reads_nothing():
    never = da.zeros((4, 9, 9), chunks=2).map_blocks(
        lambda _: pytest.fail("read"), meta=np.zeros(())
    )
    assert cupyops.dask.project(never, co.Scan.parallel((9, 9), [0, 1], 5)).shape == (4, 2, 5)
    with pytest.raises(ValueError, match="does not fit the scan"):
        cupyops.dask.project(never, co.Scan.parallel((9, 8), [0, 1], 5))
