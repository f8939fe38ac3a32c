"""Run the benchmarks: a table on the screen, and a JSON file for each."""

import argparse
import importlib
import json
import os
from datetime import date
from pathlib import Path

from benchmarks.report import table

NAMES = (
    "ssim",
    "ssim_losses",
    "scores",
    "splatting",
    "resize",
    "interpolate",
    "changing",
    "crop_resize",
    "projection",
    "bilateral",
    "mode_seeking",
    "proximal",
    "restoration",
    "mri",
    "layer",
    "iterations",
    "adapters",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", nargs="?", choices=NAMES, help="one benchmark; by default, all")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="a folder")
    arguments = parser.parse_args()

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU
    import torch

    if not torch.cuda.is_available():
        parser.error("the benchmarks need an NVIDIA GPU, and a CUDA build of PyTorch")

    import cupy

    from benchmarks.case import run
    from benchmarks.measure import copy_rate

    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in [arguments.name] if arguments.name else NAMES:
        rate = copy_rate()
        results = {
            "date": date.today().isoformat(),
            "gpu": torch.cuda.get_device_name(),
            "versions": {"torch": torch.__version__, "CuPy": cupy.__version__},
            "copy_bytes_per_second": rate,
            "cases": [run(c, rate) for c in importlib.import_module(f"benchmarks.{name}").cases()],
        }
        path = arguments.out / f"{name}.json"
        path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        print(f"{table(results)}\n\nWrote {path}")


if __name__ == "__main__":
    main()
