"""Fit a photograph by gradient ascent on SSIM, starting from noise, with no framework."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from skimage import data
from tqdm import trange

import cupyops as co

STEPS = 100
CPU_SHRINK = 4


def choose_device() -> tuple[Any, str]:
    """CuPy if there is a GPU to use, and otherwise NumPy, with a line that says which."""
    try:
        import cupy

        name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    except (ImportError, RuntimeError) as error:
        return np, f"No usable GPU ({error}).\nRunning on the CPU, with a smaller image."
    return cupy, f"Running on the GPU: {name}."


def fit(xp: Any, start: Any, target: Any) -> Any:
    """Adam, on the pixels themselves."""
    image = start.copy()
    mean, square = xp.zeros_like(image), xp.zeros_like(image)
    progress = trange(1, STEPS + 1, unit="step")
    for step in progress:
        score, (gradient,) = co.value_and_grad(co.ssim, image, target, layout="HWC")
        gradient *= image.size  # the gradient of a mean shrinks as the image grows
        mean += 0.1 * (gradient - mean)
        square += 0.01 * (gradient**2 - square)
        rate = 0.05 * (1 - step / STEPS)
        image = xp.clip(image + rate * mean / (xp.sqrt(square) + 1e-6), 0, 1)
        if step % 10 == 0:  # reading the score waits for the GPU
            progress.set_postfix_str(f"SSIM {float(score):.4f}")
    return image


def save(panels: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(14, 3.7), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        shown = axes.imshow(image if isinstance(image, np.ndarray) else image.get(), vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    figure.colorbar(shown, shrink=0.9)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("quickstart.png"), help="the picture")
    out = parser.parse_args().out
    xp, message = choose_device()
    print(message)

    photograph = data.astronaut()  # uint8, which ssim reads as it is
    target = xp.asarray(photograph[::CPU_SHRINK, ::CPU_SHRINK] if xp is np else photograph)
    start = xp.asarray(np.random.default_rng(0).random(target.shape, dtype=np.float32))
    result = fit(xp, start, target)

    before, after = (float(co.ssim(image, target, layout="HWC")) for image in (start, result))
    scores = co.ssim(result, target, layout="HWC", reduction="none").mean(axis=2)
    panels = {
        "target": target,
        f"start: SSIM {before:.4f}": start,
        f"result: SSIM {after:.4f}": result,
        "SSIM map of the result": scores,
    }
    save(panels, out)
    print(f"SSIM went from {before:.4f} to {after:.4f}. Saved {out}.")


if __name__ == "__main__":
    main()
