"""Fit 2D Gaussians to a photograph under L1 + SSIM, and time the step beside a plain torch loss."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from skimage import data
from torch import Tensor
from torch.nn import functional
from tqdm import trange

import cupyops.torch

Loss = Callable[[Tensor, Tensor], Tensor]


class Gaussians(torch.nn.Module):
    """A blend of coloured Gaussians along the axes. Those factor, so a render is one product."""

    def __init__(self, count: int, side: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.side = side
        self.spacing = side / count**0.5  # in pixels: the unit of centres and widths
        self.centres = torch.nn.Parameter(torch.rand(2, count, generator=generator) * count**0.5)
        self.log_widths = torch.nn.Parameter(torch.full((2, count), -0.5))
        self.colours = torch.nn.Parameter(torch.full((count, 3), 0.5))

    def forward(self) -> Tensor:
        """An HWC image."""
        places = torch.arange(self.side, device=self.centres.device) / self.spacing
        distances = (places - self.centres[..., None]) / self.log_widths[..., None].exp()
        down, across = torch.exp(-distances.square().clamp(max=60) / 2)
        values = functional.pad(self.colours, (0, 1), value=1)
        sums = torch.einsum("nh,nwc->hwc", down, across[..., None] * values[:, None])
        return sums[..., :3] / (sums[..., 3:] + 1e-3)


def fused_loss(render: Tensor, photo: Tensor) -> Tensor:
    """Both images are read as they are: float against bytes, with the channels last."""
    return cupyops.torch.l1_ssim_loss(render, photo, layout="HWC")


def plain_loss(render: Tensor, photo: Tensor) -> Tensor:
    x, y = render.permute(2, 0, 1), photo.permute(2, 0, 1) / 255
    taps = torch.softmax(-(torch.arange(-5.0, 6, device=x.device) ** 2) / 4.5, 0)
    window = torch.outer(taps, taps).expand(3, 1, 11, 11)
    mx, my, xx, yy, xy = (
        functional.conv2d(each, window, padding=5, groups=3) for each in (x, y, x * x, y * y, x * y)
    )
    luminance = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    structure = (2 * (xy - mx * my) + 0.03**2) / (xx + yy - mx**2 - my**2 + 0.03**2)
    return 0.8 * (x - y).abs().mean() + 0.2 * (1 - (luminance * structure).mean())


def fit(loss: Loss, photo: Tensor, count: int, steps: int) -> tuple[Tensor, float]:
    """The render, and the seconds of a step in the second half, once all is compiled."""
    model = Gaussians(count, len(photo)).to(photo.device)
    optimiser = torch.optim.Adam(model.parameters(), 0.02, fused=True)
    for step in trange(steps, desc=loss.__name__):
        if step == steps // 2:
            model.colours.sum().item()  # waits for the GPU
            start = time.perf_counter()
        optimiser.zero_grad()
        loss(model(), photo).backward()
        optimiser.step()
    render = model().detach().cpu()
    return render, (time.perf_counter() - start) / (steps - steps // 2)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512 if on_gpu else 96)
    parser.add_argument("--gaussians", type=int, default=4000 if on_gpu else 1000)
    parser.add_argument("--steps", type=int, default=1000 if on_gpu else 200)
    parser.add_argument("--out", type=Path, default=Path("gaussians.png"))
    arguments = parser.parse_args()

    photo = torch.tensor(cupyops.resize(data.astronaut(), arguments.side, layout="HWC"))
    pictures = {"the photograph": photo / 255}
    for name, loss in (("cupyops", fused_loss), ("plain torch", plain_loss)):
        target = photo.cuda() if on_gpu else photo
        render, seconds = fit(loss, target, arguments.gaussians, arguments.steps)
        psnr = -10 * float((render - photo / 255).square().mean().log10())
        title = f"{name}: {seconds * 1e3:.2f} ms a step, {psnr:.1f} dB"
        pictures[title] = render
        print(title)

    figure = Figure(figsize=(12, 4.4), layout="constrained")
    for panel, (title, picture) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        panel.imshow(picture.clamp(0, 1).numpy())
        panel.set_title(title)
        panel.axis("off")
    figure.savefig(arguments.out)
    print(f"Saved {arguments.out}.")


if __name__ == "__main__":
    main()
