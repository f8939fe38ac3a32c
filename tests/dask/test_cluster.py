"""A solve on a local cluster of two processes, which these tests start."""

import gc
import os
import signal

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import cupyops.dask as cd
import cupyops.proximal as px
from cupyops.dask._solver import chunks
from tests.backends import cpu_and_gpu
from tests.images import noise

OPTIONS = {"max_iters": 70, "conv_check": 10, "eps_rel": 0}


@pytest.fixture(scope="module")
def cluster():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


def denoising(b):
    x = px.Variable(b.shape)
    return x, px.Problem(px.sum_squares(x - b) + 0.1 * px.tv(x, periodic=True))


@cpu_and_gpu
def test_a_killed_worker_changes_nothing(backend, client, narrow_halos, tmp_path):
    narrow_halos(6)
    b = da.from_array(backend.put(noise((60, 10))), (20, 10), asarray=False)
    (x, problem), (y, undisturbed), counts, killed = denoising(b), denoising(b), [], []

    def watch(iterate):
        counts.append(client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
        if len(counts) == 4:  # between two checkpoints
            assert [*tmp_path.glob("*/chunk-*")]
            held = client.has_what()
            address = max(held, key=lambda each: sum("part-" in str(key) for key in held[each]))
            killed.append(client.run(os.getpid, workers=[address])[address])
            os.kill(killed[0], signal.SIGKILL)

    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 3, **OPTIONS}
    objective = cd.solve(problem, callback=watch, **options)
    assert killed[0] not in client.run(os.getpid).values()
    with dask.config.set(scheduler="sync"):
        assert objective == cd.solve(undisturbed, **OPTIONS)
        expected = y.value.compute()
    np.testing.assert_array_equal(backend.get(x.value.compute()), backend.get(expected))

    # Dask forgets the rounds before a checkpoint, and the files go with the last array.
    assert max(counts[4:]) < 1.3 * max(counts[:3])
    del x, problem
    gc.collect()
    assert not [*tmp_path.iterdir()]


def test_a_folder_that_workers_do_not_see_is_refused(client, monkeypatch, tmp_path):
    monkeypatch.setattr(chunks.tempfile, "mkdtemp", lambda **_: tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match=r"A worker does not see .* as checkpoint_dir"):
        cd.solve(denoising(da.ones(8, chunks=4))[1])
