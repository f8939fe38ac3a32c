"""What a TV solve in chunks costs. Run it as a module.

On the CPU: the time and the workers' memory from one volume to ten, and the scheduler's time. On a
GPU: eight chunks against the whole solve.
"""

import argparse
import importlib
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

import cupyops.dask
from benchmarks.peak import peak_bytes
from cupyops import proximal as px

WORKERS = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "700 MB"}


def noise(xp: Any, counts: tuple[int, ...], side: int) -> Any:
    def chunk(block_id: tuple[int, ...] = ()) -> Any:
        seed = np.ravel_multi_index(block_id, counts)
        return xp.random.default_rng(seed).random((side,) * 3, "float32")

    chunks = [(side,) * n for n in counts]
    return da.map_blocks(chunk, chunks=chunks, meta=xp.empty((0,) * 3, "float32"))


def report(
    title: str,
    data: Callable[[], Any],
    solve: Callable[..., float] = cupyops.dask.solve,
    clock: Callable[[], float] = time.perf_counter,
    **options: Any,
) -> None:
    """An iteration's time counts from the first check on."""
    start, times = clock(), list[float]()
    x = px.Variable((b := data()).shape)
    problem = px.Problem(px.sum_squares(x - b) + 0.1 * px.tv(x))
    del b  # of which the problem has a copy
    solve(problem, dtype="float32", eps_rel=0, callback=lambda x: times.append(clock()), **options)
    assert problem.result
    checked = problem.result.history["iteration"]
    each = (times[-1] - times[0]) / (checked[-1] - checked[0])
    print(f"{title}: {1e3 * each:.1f} ms for an iteration, and {clock() - start:.1f} s in all.")
    if solve is cupyops.dask.solve:
        print(f"    {problem.explain().splitlines()[1]}")


def peak_megabytes() -> float:
    """Return this process's, on Linux. That of `getrusage` would count its parent's too."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def on_cluster(job: Callable[[], None]) -> None:
    from distributed import Client, LocalCluster

    with (
        LocalCluster(dashboard_address="127.0.0.1:0", **WORKERS) as cluster,
        Client(cluster) as client,
    ):
        job()
        peaks = client.run(peak_megabytes)
    print(f"    A worker's peak is {max(peaks.values()):.0f} MB.")


def on_cpu() -> None:
    report("128³, whole", noise(np, (2, 2, 2), 64).compute, px.Problem.solve, max_iters=100)
    for layers in (2, 20):
        data = partial(noise, np, (layers, 2, 2), 64)
        on_cluster(partial(report, f"{64 * layers}×128²", data, max_iters=100))
    # This process is the client and the scheduler. An iteration is one round, which has a check.
    title, tiny = "Scheduling 64 tiny chunks", partial(noise, np, (4, 4, 4), 4)
    on_cluster(partial(report, title, tiny, clock=time.process_time, max_iters=21, conv_check=1))


def on_gpu(side: int) -> None:
    cupy = importlib.import_module("cupy")
    b = noise(cupy, (2, 2, 2), side // 2)
    for job in (("Whole", b.compute, px.Problem.solve), ("Eight chunks", b.copy)):
        peak = peak_bytes(cupy, partial(report, *job, max_iters=250))
        print(f"    The pool's peak is {peak / b.nbytes:.1f} volumes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, nargs="?", const=1024, help="the volume's side")
    if side := parser.parse_args().gpu:
        on_gpu(side)
    else:
        on_cpu()


if __name__ == "__main__":
    main()
