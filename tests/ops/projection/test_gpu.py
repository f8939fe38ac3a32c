"""The projections at sizes that only a GPU can take."""

import gc
import sys

import numpy as np
import pytest

import cupyops as co
from tests.images import noise, relative_error
from tests.ops.projection.scans import cone_vectors

pytestmark = pytest.mark.gpu

ANGLES = np.arange(8) * np.pi / 4 + 0.1


@pytest.mark.parametrize("function", [co.project, co.backproject, co.fbp])
def test_a_batch_of_over_two_to_the_31_elements(cupy, much_memory, function):
    much_memory(40)
    scan = co.Scan.fan((64, 64), np.arange(64) * np.pi / 32, 64, 200, 100)
    part = cupy.asarray(noise((16, 64, 64), "float16"))
    whole = cupy.tile(part, (33_000, 1, 1))
    assert whole.size > 2**31
    np.testing.assert_array_equal(function(whole, scan)[-16:].get(), function(part, scan).get())


def test_one_volume_of_over_two_to_the_31_elements(cupy, much_memory):
    """Level rays through its last slices see what they see of those slices alone."""
    much_memory(40)
    slab = cupy.asarray(noise((4, 1024, 1024), "float16"))
    vectors = cone_vectors(ANGLES, 1, 0)
    small = co.Scan.from_vectors(slab.shape, vectors, (4, 700), beam="parallel")
    vectors[:, 5] = 1048
    large = co.Scan.from_vectors((2100, 1024, 1024), vectors, (4, 700), beam="parallel")
    y = co.project(cupy.tile(slab, (525, 1, 1)), large)
    assert relative_error(y.get(), co.project(slab, small).get()) < 1e-3
    assert (
        relative_error(co.backproject(y, large)[-4:].get(), co.backproject(y, small).get()) < 1e-3
    )


@pytest.mark.parametrize("axes", [2, 3])
def test_a_dot_test_at_full_size(cupy, axes):
    angles, shape = np.arange(360) * np.pi / 180, (256,) * axes
    make, detector = (co.Scan.fan, 384) if axes == 2 else (co.Scan.cone, (256, 384))
    scan, random = make(shape, angles, detector, 512, 512, spacing=2), cupy.random.default_rng(0)
    x = random.random(shape, "float32")
    there = co.project(x, scan)
    y = random.random(there.shape, "float32")
    back = float((x * co.backproject(y, scan)).sum(dtype="float64"))
    assert float((there * y).sum(dtype="float64")) == pytest.approx(back, 1e-5)


def test_nothing_piles_up_over_many_scans(cupy):
    x, scan = cupy.ones((9, 9), "float32"), co.Scan.parallel((9, 9), np.arange(3000) / 100, 13)
    pool, held = cupy.cuda.MemoryPool(), []
    with cupy.cuda.using_allocator(pool.malloc):
        for i in range(2560):
            co.project(x, scan[i : i + 5])
            if i in (1279, 2559):
                gc.collect()
                held.append((sys.getallocatedblocks(), pool.used_bytes()))
    assert held[1][0] - held[0][0] < 640  # which one object for each call would exceed
    assert held[1][1] == 0
