"""Dask's time and peak memory from one volume to ten. Run it as a module."""

import argparse
import importlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

import cupyops.dask
from benchmarks.peak import peak_bytes

JOBS: dict[str, Callable[[Any], Any]] = {
    "bilateral": lambda x: cupyops.dask.bilateral(x, 1, 0.2, radius=1, layout="DHW").sum(),
    "resize": lambda x: cupyops.dask.resize(x, scale_factor=0.6, layout="DHW").sum(),
    "ssim of slices": lambda x: cupyops.dask.ssim(x, x * x, layout="NHW"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="use CuPy chunks, 8 times as large")
    gpu = parser.parse_args().gpu
    side = 256 if gpu else 128
    xp = importlib.import_module("cupy" if gpu else "numpy")

    def noise(block_id: tuple[int, ...] = ()) -> Any:
        return xp.random.default_rng(np.ravel_multi_index(block_id, (999,) * 3)).random(
            (side,) * 3, "float32"
        )

    def run(job: Callable[[Any], Any], slabs: int) -> float:
        """Seconds for a volume of `slabs` times 2×2 chunks, building the graph included."""
        start = time.perf_counter()
        chunks = [(side,) * n for n in (slabs, 2, 2)]
        float(
            job(da.map_blocks(noise, chunks=chunks, meta=xp.empty((0,) * 3, "float32"))).compute(
                num_workers=2
            )
        )
        return time.perf_counter() - start

    for name, job in JOBS.items():
        run(job, 1)
        for slabs in (5, 50):
            volume, call = slabs * 4 * side**3 * 4 / 1e6, partial(run, job, slabs)
            seconds, peak = call(), peak_bytes(xp, call) / 1e6
            print(f"{name}, {volume:.0f} MB: {seconds:.2f} s, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
