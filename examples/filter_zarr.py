"""Denoise a Zarr volume on workers that together have too little memory for the job.

It takes a bilateral filter, or with --tv solves for the least total variation.
"""

import argparse
import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import dask
import dask.array as da
from distributed import Client, LocalCluster

import cupyops.dask
from cupyops.proximal import Problem, Variable, sum_squares, tv

WORKERS = 2
NOISE = 0.1


def phantom(shape: tuple[int, ...], chunk: int) -> Any:
    """Blocks of two intensities, whose edges are not those of the chunks."""
    z, y, x = (da.arange(n, chunks=chunk, dtype="int32") // 23 for n in shape)
    return ((z[:, None, None] + y[:, None] + x) % 2).astype("float32")


def solved(volume: Any, folder: Path) -> Any:
    print(f"The solver's state has {4 * volume.nbytes / 1e6:.0f} MB.")
    x = Variable(volume.shape)
    problem = Problem(sum_squares(x - volume) + NOISE * tv(x))
    cupyops.dask.solve(
        problem, checkpoint_dir=folder, dtype="float32", eps_rel=1e-3, conv_check=20, verbose=1
    )
    print(problem.explain())
    return x.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3)
    parser.add_argument("--tv", action="store_true", help="solve in place of filtering")
    parser.add_argument("--chunk", type=int, default=64, help="the side of a chunk")
    parser.add_argument("--memory", type=int, help="MB for each local worker")
    parser.add_argument("--scheduler", help="the address of a cluster, in place of a local one")
    parser.add_argument("--gpu", action="store_true", help="work on each chunk on a GPU")
    parser.add_argument(
        "--out", type=Path, help="a folder that all workers see, to keep the result"
    )
    arguments = parser.parse_args()
    depth, memory = (1536, 700) if arguments.tv else (4096, 400)
    shape, memory = arguments.shape or (depth, 256, 256), arguments.memory or memory

    with ExitStack() as stack:
        folder = arguments.out or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = arguments.scheduler or stack.enter_context(
            LocalCluster(
                n_workers=WORKERS,
                threads_per_worker=1,
                memory_limit=f"{memory} MB",
                dashboard_address="127.0.0.1:0",
            )
        )
        client = stack.enter_context(Client(cluster))
        limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
        size = 4 * math.prod(shape)
        print(
            f"The volume has {size / 1e6:.0f} MB, the workers {sum(limits.values()) / 1e6:.0f} MB."
        )

        clean = phantom(shape, arguments.chunk)
        noise = da.random.default_rng(0).standard_normal(clean.shape, clean.chunks, dtype="float32")
        (clean + NOISE * noise).to_zarr(folder / "noisy.zarr")

        volume = da.from_zarr(folder / "noisy.zarr")
        if arguments.gpu:
            volume = volume.to_backend("cupy")
        if arguments.tv:
            smooth = solved(volume, folder)
        else:
            smooth = cupyops.dask.bilateral(volume, 1.5, 3 * NOISE, radius=1, layout="DHW")
        smooth.to_backend("numpy").to_zarr(folder / "smooth.zarr")

        errors = [da.from_zarr(folder / f"{name}.zarr") - clean for name in ("noisy", "smooth")]
        before, after = dask.compute(*[(error**2).mean() for error in errors])
    print(
        f"PSNR: {-10 * math.log10(before):.1f} dB before, {-10 * math.log10(after):.1f} dB after."
    )


if __name__ == "__main__":
    main()
