"""Deconvolve a microscope stack whose edges do not wrap, by MLEM and with TV, and save a picture.

Light from outside the field of view reaches the sensor too. So the unknown is larger than the
stack, by the size of the point spread function, and a "valid" convolution crops it to the sensor.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from cupyops import proximal as px

BACKGROUND = 2.0  # photons in a voxel
BRIGHTNESS = 200.0
VOXEL = (2.0, 1.0, 1.0)  # its depth, height and width


def point_spread_function() -> np.ndarray:
    """A beam that widens away from its focus. It is not separable."""
    z, y, x = np.ogrid[-4:5, -5:6, -5:6]
    variance = 1.2 + 0.5 * z**2
    beam = np.exp(-(y**2 + x**2) / (2 * variance) - z**2 / 12) / variance
    return np.asarray(beam / beam.sum())


def specimen(shape: tuple[int, ...]) -> np.ndarray:
    """Balls of random sizes and brightness, some of which cross the edges."""
    random, volume = np.random.default_rng(0), np.zeros(shape)
    places = np.ogrid[tuple(map(slice, shape))]
    for _ in range(volume.size // 1000):
        centre, radius = random.uniform(0, shape), random.uniform(2.5, 6)
        squares = sum((h * (i - c)) ** 2 for i, c, h in zip(places, centre, VOXEL, strict=True))
        volume[squares < radius**2] = BRIGHTNESS * random.uniform(0.3, 1)
    return volume


def draw(volumes: dict[str, np.ndarray], out: Path) -> None:
    """Each column has a volume's middle plane, and a cut through its depth."""
    figure = Figure(figsize=(14, 6), layout="constrained")
    depth, height, _ = next(iter(volumes.values())).shape
    grid = figure.subplots(2, len(volumes), height_ratios=(height, VOXEL[0] * depth))
    for (top, side), (title, volume) in zip(grid.T, volumes.items(), strict=True):
        top.imshow(volume[depth // 2], cmap="magma", vmin=0, vmax=BRIGHTNESS)
        side.imshow(volume[:, height // 2], cmap="magma", vmin=0, vmax=BRIGHTNESS, aspect=VOXEL[0])
        top.set_title(title)
        top.set_axis_off()
        side.set_axis_off()
    figure.savefig(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(24, 96, 96), help="of the stack")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--out", type=Path, default=Path("stack.png"), help="the picture")
    arguments = parser.parse_args()

    psf = point_spread_function()
    x = px.Variable([n + k - 1 for n, k in zip(arguments.shape, psf.shape, strict=True)])
    in_view = tuple(slice(k // 2, -(k // 2)) for k in psf.shape)
    expected = px.conv(psf, x, mode="valid") + BACKGROUND
    x.value = truth = specimen(x.shape)
    counts = np.random.default_rng(1).poisson(expected.value)
    volumes = {"observed": counts - BACKGROUND}

    # With no prior, the number of iterations is what holds the noise down.
    terms = px.poisson_norm(expected, counts) + px.nonneg(x)
    px.Problem(terms).solve("mlem", max_iters=30, eps_rel=0, device=arguments.device)
    volumes["MLEM"] = x.value[in_view]

    smoothed = px.Problem(terms + 0.003 * px.tv(x, spacing=VOXEL))
    smoothed.solve(x0=x.value, max_iters=300, eps_rel=0, device=arguments.device)
    volumes["with TV"] = x.value[in_view]

    panels = {"specimen": truth[in_view]}
    for name, volume in volumes.items():
        error = np.mean((volume - truth[in_view]) ** 2)
        print(title := f"{name}, {10 * np.log10(BRIGHTNESS**2 / error):.1f} dB")
        panels[title] = volume
    draw(panels, arguments.out)
    print(f"Saved {arguments.out}.")


if __name__ == "__main__":
    main()
