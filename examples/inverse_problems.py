"""Restore photographs by solving inverse problems. Each saves a picture and a convergence plot."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from skimage import data

import cupyops as co
from cupyops import proximal as px


class Case(NamedTuple):
    clean: np.ndarray
    observed: np.ndarray
    x: px.Variable
    terms: list[px.ProxFn]


def deblurring(side: int) -> Case:
    clean = square(data.camera(), side)
    kernel = gaussian(1.5)
    b = noisy(px.conv(kernel, clean).value, 0.01)
    x = px.Variable(b.shape)
    return Case(
        clean, b, x, [px.sum_squares(px.conv(kernel, x) - b), 0.002 * px.tv(x), px.nonneg(x)]
    )


def poisson(side: int) -> Case:
    """Deconvolution of counts: at most 100 photons a pixel, and one of background."""
    clean = square(data.hubble_deep_field()[:512, :512, 1], side)
    kernel = 100 * gaussian(1.2)
    counts = np.random.default_rng(0).poisson(px.conv(kernel, clean).value + 1)
    x = px.Variable(counts.shape)
    perfect = px.poisson_norm(counts, counts).eval(counts)  # less this, a perfect fit counts 0
    likelihood = px.poisson_norm(px.conv(kernel, x) + 1, counts, d=-perfect)
    return Case(clean, counts / 100, x, [likelihood, 3 * px.tv(x), px.nonneg(x)])


def inpainting(side: int) -> Case:
    """Seven pixels in ten are lost. The prior's groups hold the colours, so they share edges."""
    clean = square(data.astronaut(), side)
    kept = np.random.default_rng(0).random((side, side, 1)) < 0.3
    x = px.Variable(clean.shape)
    prior = px.group_norm1(px.grad(x, 2), [2, 3])
    return Case(clean, kept * clean, x, [px.sum_squares(kept * (x - clean)), 0.02 * prior])


def super_resolution(side: int) -> Case:
    clean = square(data.camera(), side)
    half = (side // 2, side // 2)
    b = noisy(px.resize(clean, half, "bicubic").value, 0.005)
    x = px.Variable(clean.shape)
    fit = px.sum_squares(px.resize(x, half, "bicubic") - b)
    return Case(clean, b, x, [fit, 0.0005 * px.tv(x), px.box(x, 0, 1)])


def tgv_denoising(side: int) -> Case:
    clean = square(data.coffee()[..., 1], side)
    b = noisy(clean, 0.08)
    x = px.Variable(b.shape)
    return Case(clean, b, x, [px.sum_squares(x - b), *px.tgv(x, 0.1, 0.2)])


CASES: dict[str, Callable[[int], Case]] = {
    case.__name__: case
    for case in (deblurring, poisson, inpainting, super_resolution, tgv_denoising)
}


def square(photograph: np.ndarray, side: int) -> np.ndarray:
    """Its top left square at that size, from 0 to 1."""
    shortest = min(photograph.shape[:2])
    corner = photograph[:shortest, :shortest]
    return np.asarray(co.resize(corner, (side, side), layout="HWC"[: corner.ndim]) / 255)


def gaussian(sigma: float) -> np.ndarray:
    row = np.exp(-0.5 * (np.arange(-4, 5) / sigma) ** 2)
    return np.asarray(np.outer(row, row) / row.sum() ** 2)


def noisy(image: np.ndarray, sigma: float) -> np.ndarray:
    return np.random.default_rng(0).normal(image, sigma)


def psnr(image: np.ndarray, clean: np.ndarray) -> float:
    """A smaller image is enlarged first."""
    image = co.resize(image, clean.shape[:2], mode="bicubic", layout="HWC"[: clean.ndim])
    return float(-10 * np.log10(np.mean((image - clean) ** 2)))


def draw(panels: dict[str, np.ndarray], history: dict[str, np.ndarray], out: Path) -> None:
    figure = Figure(figsize=(16, 4.2), layout="constrained")
    *pictures, plot = figure.subplots(1, 4)
    for axes, (title, image) in zip(pictures, panels.items(), strict=True):
        axes.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    for name in ("primal_residual", "dual_residual"):
        plot.semilogy(history["iteration"], history[name], ".-", label=name.replace("_", " "))
    plot.set(title="convergence", xlabel="iteration")
    plot.legend()
    figure.savefig(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", default=CASES, help="these problems")
    parser.add_argument("--solver", choices=("pc", "admm", "ladmm", "hqs"), default="pc")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--side", type=int, default=256, help="of the photographs")
    parser.add_argument("--out", type=Path, default=Path("restored"), help="the pictures' folder")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    for name in arguments.only:
        clean, observed, x, terms = CASES[name](arguments.side)
        problem = px.Problem(terms)
        problem.solve(arguments.solver, device=arguments.device, verbose=1)
        result = problem.result
        assert result
        before, after = psnr(observed, clean), psnr(x.value, clean)
        panels = {
            "clean": clean,
            f"observed, {before:.1f} dB": observed,
            f"restored, {after:.1f} dB": x.value,
        }
        draw(panels, result.history, picture := arguments.out / f"{name}.png")
        print(
            f"{name}: {result.status} after {result.iterations} iterations, from {before:.1f} dB "
            f"to {after:.1f} dB. Saved {picture}."
        )


if __name__ == "__main__":
    main()
