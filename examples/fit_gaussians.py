"""Fit 2D Gaussians to views of a photograph that differ in exposure, under L1 + SSIM.

A bilateral grid for each view absorbs its exposure. The step is timed beside the same in plain
torch, and a third fit shows what happens with no grids.
"""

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

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of a render, its view's grid, and the view

# For each view: its gains of red, green and blue, and how much darker its corners are. The first is
# the photograph itself.
EXPOSURES = [((1, 1, 1), 0), ((0.5, 0.5, 0.55), 0.3), ((1, 0.8, 0.55), 0), ((0.6, 0.75, 0.95), 0.6)]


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


def views_of(photo: Tensor) -> list[Tensor]:
    squares = torch.linspace(-1, 1, len(photo)).square() / 2
    falloff = (squares[:, None] + squares)[..., None]
    exposed = (photo * torch.tensor(gains) * (1 - dark * falloff) for gains, dark in EXPOSURES)
    return [view.round().byte() for view in exposed]


def fused_loss(render: Tensor, grid: Tensor, view: Tensor) -> Tensor:
    """The images are read as they are: floats against bytes, with the channels last."""
    return loss_with_no_grid(cupyops.torch.bilateral_grid(render, grid, layout="HWC"), grid, view)


def loss_with_no_grid(render: Tensor, grid: Tensor, view: Tensor) -> Tensor:
    loss: Tensor = cupyops.torch.l1_ssim_loss(render, view, layout="HWC")
    return loss


def plain_grid(image: Tensor, grid: Tensor) -> Tensor:
    side = image.shape[-1]
    centres = (torch.arange(side, device=image.device) + 0.5) / side
    guide = 0.299 * image[0] + 0.587 * image[1] + 0.114 * image[2]
    places = 2 * torch.stack(torch.broadcast_tensors(centres, centres[:, None], guide), -1) - 1
    maps = functional.grid_sample(grid[None], places[None, None], "bilinear", "border", True)
    maps = maps.view(3, 4, side, side)
    return (maps[:, :3] * image).sum(1) + maps[:, 3]


def plain_loss(render: Tensor, grid: Tensor, view: Tensor) -> Tensor:
    x, y = plain_grid(render.permute(2, 0, 1), grid), view.permute(2, 0, 1) / 255
    taps = torch.softmax(-(torch.arange(-5.0, 6, device=x.device) ** 2) / 4.5, 0)
    window = torch.outer(taps, taps).expand(3, 1, 11, 11)
    mx, my, xx, yy, xy = (
        functional.conv2d(each, window, padding=5, groups=3) for each in (x, y, x * x, y * y, x * y)
    )
    luminance = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    structure = (2 * (xy - mx * my) + 0.03**2) / (xx + yy - mx**2 - my**2 + 0.03**2)
    return 0.8 * (x - y).abs().mean() + 0.2 * (1 - (luminance * structure).mean())


def fit(loss: Loss, views: list[Tensor], count: int, steps: int) -> tuple[Tensor, float]:
    """The render, and the seconds of a step in the second half, once all is compiled."""
    model = Gaussians(count, len(views[0])).to(views[0].device)
    identity = torch.eye(3, 4, device=views[0].device).reshape(12, 1, 1, 1).repeat(1, 2, 3, 3)
    # The first view keeps the identity, so the Gaussians take its exposure.
    grids = [identity, *[identity.clone().requires_grad_() for _ in views[1:]]]
    optimiser = torch.optim.Adam([*model.parameters(), *grids[1:]], 0.02, fused=True)
    for step in trange(steps, desc=loss.__name__):
        if step == steps // 2:
            model.colours.sum().item()  # waits for the GPU
            start = time.perf_counter()
        optimiser.zero_grad()
        loss(model(), grids[step % len(views)], views[step % len(views)]).backward()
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
    views = views_of(photo)
    pictures = {f"view {number}": view / 255 for number, view in enumerate(views, 1)}
    targets = [view.cuda() if on_gpu else view for view in views]
    losses = {"cupyops": fused_loss, "plain torch": plain_loss, "no grids": loss_with_no_grid}
    for name, loss in losses.items():
        render, seconds = fit(loss, targets, arguments.gaussians, arguments.steps)
        psnr = float(cupyops.torch.psnr(render, photo, layout="HWC"))
        title = f"{name}: {seconds * 1e3:.2f} ms a step, {psnr:.1f} dB"
        pictures[title] = render
        print(title)

    figure = Figure(figsize=(14, 7.6), layout="constrained")
    for place, (title, picture) in enumerate(pictures.items(), 1):
        panel = figure.add_subplot(2, len(views), place)
        panel.imshow(picture.clamp(0, 1).numpy())
        panel.set_title(title)
        panel.axis("off")
    figure.savefig(arguments.out)
    print(f"Saved {arguments.out}.")


if __name__ == "__main__":
    main()
