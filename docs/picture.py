"""Draw the README's picture from scikit-image's sample data. It needs no GPU."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from skimage import data

import cupyops as co
from cupyops import proximal as px

Panels = dict[str, np.ndarray]  # what goes in and what comes out, under their titles


def shrunk(photograph: np.ndarray, side: int) -> np.ndarray:
    return co.resize(photograph, side, layout="HWC"[: photograph.ndim]) / 255


def noisy(image: np.ndarray, sigma: float) -> np.ndarray:
    return np.random.default_rng(0).normal(image, sigma)


def similarity(side: int) -> Panels:
    clean = shrunk(data.astronaut(), side)
    damaged = noisy(clean, np.linspace(0, 0.15, side)[:, None])
    scores = co.ssim(damaged, clean, padding="reflect", reduction="none", layout="HWC")
    return {"noise that grows to the right": damaged, "its SSIM map": scores.mean(axis=2)}


def antialiasing(side: int) -> Panels:
    wall = np.tile(data.brick(), (2, 2)) / 200
    return {
        "plain interpolation": co.resize(wall, side * 2 // 3, antialias=False),
        "antialiased resize": co.resize(wall, side * 2 // 3),
    }


def filtering(side: int) -> Panels:
    image = noisy(shrunk(data.coffee()[:, 100:500], side), 0.08)
    return {"noisy": image, "bilateral filter": co.bilateral(image, 1.5, 0.2, layout="HWC")}


def deblurring(side: int) -> Panels:
    shake = np.eye(9) / 9
    blurred = noisy(px.conv(shake, shrunk(data.camera(), side)).value, 0.005)
    x = px.Variable(blurred.shape)
    px.Problem(px.sum_squares(px.conv(shake, x) - blurred) + 0.001 * px.tv(x)).solve()
    return {"camera shake": blurred, "deblurred with TV": x.value}


def tomography(side: int) -> Panels:
    phantom = 2 * co.resize(data.shepp_logan_phantom(), side)
    scan = co.Scan.parallel(phantom.shape, np.arange(24) * np.pi / 24, side * 3 // 2)
    sinogram, x = co.project(phantom, scan), px.Variable(phantom.shape)
    px.Problem(px.sum_squares(px.project(x, scan) - sinogram) + px.tv(x) + px.nonneg(x)).solve()
    return {"CT from 24 views, by FBP": co.fbp(sinogram, scan), "the same views, with TV": x.value}


def draw(path: Path, side: int = 192) -> None:
    jobs = similarity, antialiasing, filtering, deblurring, tomography
    figure = Figure(figsize=(10.5, 4.7), layout="constrained")
    for column, job in zip(figure.subplots(2, len(jobs)).T, jobs, strict=True):
        for axes, (title, image) in zip(column, job(side).items(), strict=True):
            axes.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set_title(title, fontsize=10)
            axes.set_axis_off()
    figure.savefig(path, dpi=100, pil_kwargs={"quality": 85})


if __name__ == "__main__":
    draw(Path(__file__).with_suffix(".jpg"))
