"""Shrink fine rings and a photograph, with and without the antialiasing filter."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from skimage import data

import cupyops as co

SIDE = 96


def rings(side: int = 512) -> Any:
    """A zone plate: its rings get finer towards the edge."""
    rows, columns = np.indices((side, side)) - side / 2
    return 0.5 + 0.5 * np.cos((rows**2 + columns**2) * np.pi / (2 * side))


def shrink(image: Any, antialias: bool) -> Any:
    """This runs on the CPU. Given a CuPy array, the same call runs on its GPU."""
    return co.resize(image, (SIDE, SIDE), mode="bicubic", antialias=antialias)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("aliasing.png"), help="the picture")
    out = parser.parse_args().out

    figure = Figure(figsize=(15.5, 11), layout="constrained")
    for row, image in zip(figure.subplots(2, 3), (rings(), data.brick() / 255), strict=True):
        panels = {
            "original": image,
            "antialias=False": shrink(image, False),
            "antialias=True": shrink(image, True),
        }
        for axes, (title, panel) in zip(row, panels.items(), strict=True):
            axes.imshow(panel, cmap="gray", vmin=0, vmax=1)
            axes.set_title(title, fontsize=18)
            axes.set_axis_off()
    figure.savefig(out)
    print(f"Saved {out}.")


if __name__ == "__main__":
    main()
