"""What a TV solve in chunks costs. Run it as a module.

On the CPU: the time and the workers' memory from one volume to ten, and the cost of Dask's own
tasks. On a GPU: eight chunks against the whole solve.
"""

import argparse
import importlib
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

import cupyops.dask
from benchmarks.peak import peak_bytes
from cupyops import proximal as px


def noise(xp: Any, counts: tuple[int, ...], side: int) -> Any:
    def chunk(block_id: tuple[int, ...] = ()) -> Any:
        seed = np.ravel_multi_index(block_id, counts)
        return xp.random.default_rng(seed).random((side,) * 3, "float32")

    chunks = [(side,) * n for n in counts]
    return da.map_blocks(chunk, chunks=chunks, meta=xp.empty((0,) * 3, "float32"))


def timed(solve: Callable[..., float], b: Any, **options: Any) -> tuple[float, float, px.Problem]:
    """Return the seconds for an iteration after the first check, and those for the whole solve."""
    x, times = px.Variable(b.shape), [time.perf_counter()]
    problem = px.Problem(px.sum_squares(x - b) + 0.1 * px.tv(x))
    del b  # of which the problem has a copy

    def note(iterate: Any) -> None:
        times.append(time.perf_counter())

    solve(problem, dtype="float32", eps_rel=0, callback=note, **options)
    assert problem.result
    checked = problem.result.history["iteration"]
    each = (times[-1] - times[1]) / (checked[-1] - checked[0])
    return each, time.perf_counter() - times[0], problem


def rounds_of(problem: px.Problem) -> str:
    return problem.explain().splitlines()[1]


def on_cluster(title: str, b: Any, **options: Any) -> None:
    from distributed import Client, LocalCluster

    limits = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "700 MB"}
    with (
        LocalCluster(dashboard_address="127.0.0.1:0", **limits) as cluster,
        Client(cluster) as client,
    ):
        each, whole, problem = timed(cupyops.dask.solve, b, **options)
        peaks = client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
        print(
            f"{title}: {1e3 * each:.0f} ms for an iteration, {whole:.1f} s in all, and at most "
            f"{max(peaks.values()):.0f} MB in a worker. {rounds_of(problem)}"
        )


def on_gpu(side: int) -> None:
    cupy = importlib.import_module("cupy")

    def report(title: str, solve: Callable[..., float], data: Callable[[], Any]) -> None:
        each, whole, problem = timed(solve, data(), max_iters=250)
        print(f"{title}: {1e3 * each:.1f} ms for an iteration, {whole:.1f} s in all.")
        print(rounds_of(problem) if solve is cupyops.dask.solve else "", end=" ")

    b = noise(cupy, (2, 2, 2), side // 2)
    for job in (
        ("Whole", px.Problem.solve, b.compute),
        ("Eight chunks", cupyops.dask.solve, b.copy),
    ):
        print(
            f"The pool's peak is {peak_bytes(cupy, partial(report, *job)) / b.nbytes:.1f} volumes."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, nargs="?", const=1024, help="the volume's side")
    if side := parser.parse_args().gpu:
        return on_gpu(side)
    for layers in (2, 20):
        on_cluster(f"{64 * layers}×128×128", noise(np, (layers, 2, 2), 64), max_iters=100)
    on_cluster(
        "64 chunks of 4³, a check each time", noise(np, (4, 4, 4), 4), max_iters=11, conv_check=1
    )


if __name__ == "__main__":
    main()
