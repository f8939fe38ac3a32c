"""Train a stack of three bilateral filters, twelve numbers in all, to denoise a phantom volume."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

from cupyops.torch import BilateralFilter3d

NOISE = 0.1

# Each adds its density inside an ellipsoid: the centre, the half-axes and the density.
ELLIPSOIDS = (
    ((0, 0, 0), (0.9, 0.92, 0.75), 1.0),
    ((0, 0, 0), (0.8, 0.8, 0.63), -0.7),
    ((0, -0.05, -0.25), (0.45, 0.42, 0.16), -0.3),
    ((0, -0.05, 0.25), (0.35, 0.3, 0.13), -0.3),
    ((0.05, -0.52, 0), (0.4, 0.2, 0.22), 0.3),
    ((0, 0.55, 0), (0.15, 0.12, 0.15), 0.45),
)


def phantom(side: int, device: str) -> Tensor:
    """A head-like volume of shape (1, 1, side, side, side), with values from 0 to 1."""
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * 3)
    volume = torch.zeros(side**3)
    for centre, axes, density in ELLIPSOIDS:
        volume += density * (((points - torch.tensor(centre)) / torch.tensor(axes)).norm(dim=1) < 1)
    return volume.view(1, 1, side, side, side).to(device)


def psnr(volume: Tensor, clean: Tensor) -> float:
    return -10 * float((volume - clean).square().mean().log10())


def draw(volumes: dict[str, Tensor], history: dict[str, list[float]], out: Path) -> None:
    figure = Figure(figsize=(13, 8.5), layout="constrained")
    top, bottom = figure.subplots(2, 3)
    for axes, (title, volume) in zip(top, volumes.items(), strict=True):
        axes.imshow(volume[0, 0, volume.shape[2] // 2].cpu().numpy(), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    for name, values in history.items():
        layer, sigma = name.split(".")
        axes = bottom[int(layer)]
        axes.plot(values, label=f"{sigma} = {values[-1]:.3f}")
        axes.set(title=f"filter {int(layer) + 1}", xlabel="step")
        axes.legend()
    figure.savefig(out)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_gpu = device == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128 if on_gpu else 32, help="of the volume")
    parser.add_argument("--steps", type=int, default=200 if on_gpu else 40)
    parser.add_argument("--out", type=Path, default=Path("bilateral.png"), help="the picture")
    arguments = parser.parse_args()
    print(f"Running on the {'GPU' if on_gpu else 'CPU'}.")

    torch.manual_seed(0)
    clean = phantom(arguments.side, device)
    noisy, unseen = (clean + NOISE * torch.randn_like(clean) for _ in range(2))
    model = torch.nn.Sequential(*[BilateralFilter3d(0.5, 0.5, 0.5, 0.02) for _ in range(3)])
    sigmas = dict(model.to(device).named_parameters())
    # The spatial sigmas count pixels and the range sigmas intensity, so their steps differ.
    optimiser = torch.optim.Adam(
        {"params": sigma, "lr": 0.005 if "color" in name else 0.02}
        for name, sigma in sigmas.items()
    )
    with torch.no_grad():
        untrained = psnr(model(unseen), clean)

    history: dict[str, list[float]] = {name: [] for name in sigmas}
    for _ in trange(arguments.steps):
        optimiser.zero_grad()
        (model(noisy) - clean).square().mean().backward()
        optimiser.step()
        for name, sigma in sigmas.items():
            history[name].append(abs(sigma.item()))

    with torch.no_grad():
        denoised = model(unseen)
    before, after = psnr(unseen, clean), psnr(denoised, clean)
    panels = {
        "clean": clean,
        f"noisy, {before:.1f} dB": unseen,
        f"filtered, {after:.1f} dB": denoised,
    }
    draw(panels, history, arguments.out)
    print(model)
    print(
        f"PSNR under fresh noise: {before:.1f} dB unfiltered, {untrained:.1f} dB before training,"
    )
    print(f"and {after:.1f} dB after. Saved {arguments.out}.")


if __name__ == "__main__":
    main()
