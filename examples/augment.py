"""Save a sheet of random crops and flips of photographs of different sizes, made in one call."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from skimage import data

import cupyops as co

COPIES, SIDE = 7, 192


def random_boxes(random: np.random.Generator, sides: Any) -> Any:
    """A box for each (height, width), with 8% to all of the area and an aspect of up to 4 to 3."""
    area = sides.prod(1) * random.uniform(0.08, 1, len(sides))
    aspect = (4 / 3) ** random.uniform(-1, 1, len(sides))
    lengths = np.sqrt([area / aspect, area * aspect]).T.astype(int).clip(1, sides)
    return np.hstack([random.integers(0, sides - lengths + 1), lengths])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("augmented.png"), help="the picture")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()

    photographs = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    if arguments.device == "cuda":
        import cupy

        photographs = [cupy.asarray(each) for each in photographs]
    images = [each for each in photographs for _ in range(COPIES)]
    random = np.random.default_rng(0)
    boxes = random_boxes(random, np.array([each.shape[:2] for each in images]))
    flips = random.random(len(images)) < 0.5

    batch = co.crop_resize(images, SIDE, boxes=boxes, flip=flips, mode="bicubic", layout="HWC")

    sheet = batch.reshape(-1, COPIES, SIDE, SIDE, 3).swapaxes(1, 2).reshape(-1, COPIES * SIDE, 3)
    Image.fromarray(sheet.get() if arguments.device == "cuda" else sheet).save(arguments.out)
    print(f"Saved {arguments.out}.")


if __name__ == "__main__":
    main()
