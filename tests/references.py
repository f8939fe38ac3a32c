"""Outside formulations that the operators must agree with."""

import numpy as np
import torch
from torch.nn.functional import conv2d, grid_sample, pad


def gaussian(dtype, window=11, sigma=1.5):
    offsets = torch.arange(window, dtype=torch.float64) - window // 2
    weights = torch.exp(-(offsets**2) / (2 * sigma**2))
    return weights.to(dtype) / weights.sum().to(dtype)


def conv2d_ssim(x, y, padding="same", window=11, sigma=1.5):
    """The map of SSIM for NCHW tensors, from five grouped convolutions."""
    channels = x.shape[1]
    taps = gaussian(x.dtype, window, sigma).to(x.device)
    kernel = torch.outer(taps, taps).expand(channels, 1, window, window).contiguous()

    def blur(image):
        if padding == "reflect":
            image = pad(image, [window // 2] * 4, "reflect")
        return conv2d(image, kernel, padding=window // 2 * (padding == "same"), groups=channels)

    return _scores(blur, x, y)


def _scores(blur, x, y):
    mx, my = blur(x), blur(y)
    vx, vy, c = blur(x * x) - mx**2, blur(y * y) - my**2, blur(x * y) - mx * my
    c1, c2 = 0.01**2, 0.03**2
    return (2 * mx * my + c1) * (2 * c + c2) / ((mx**2 + my**2 + c1) * (vx + vy + c2))


def all_pairs_bilateral(x, guide, spatial, range_, radii):
    """The joint bilateral filter of channels-first tensors, from a weight for every two pixels."""
    axes = [torch.arange(n, dtype=x.dtype, device=x.device) for n in x.shape[2:]]
    points = torch.cartesian_prod(*axes).reshape(-1, len(axes))
    offsets = points[:, None] - points[None]
    inside = (offsets.abs() <= torch.tensor(radii, device=x.device)).all(-1)
    colours = guide.flatten(2)
    distances = (colours[..., None] - colours[..., None, :]).square().sum(1) / range_**2
    weights = inside * torch.exp(-((offsets / spatial).square().sum(-1) + distances) / 2)
    return (x.flatten(2) @ (weights / weights.sum(1, keepdim=True))).reshape(x.shape)


def plain_mode_seeking(img1, img2, z1, z2, eps=1e-5, form="sample"):
    images, latents = ((a - b).abs().reshape(len(a), -1) for a, b in ((img1, img2), (z1, z2)))
    if form == "batch":
        return 1 / (images.mean() / latents.mean() + eps)
    return (latents.mean(1) / (images.mean(1) + eps)).mean()


def sliced_ssim(x, y, windows, sigmas, padding="same"):
    """The map of SSIM over the last axes, with a window and a sigma (None for a box) for each."""

    def blur(image):
        for axis, (window, sigma) in enumerate(zip(windows, sigmas, strict=True), -len(windows)):
            taps = gaussian(x.dtype, window, sigma or 1e99)
            n, radius = image.shape[axis], window // 2
            if padding == "reflect":
                image = image.index_select(axis, torch.tensor(np.pad(range(n), radius, "reflect")))
            elif padding == "same":
                image = pad(image, [0, 0] * (-1 - axis) + [radius, radius])
            image = image.unfold(axis, window, 1) @ taps
        return image

    return _scores(blur, x, y)


def luma(image, low=0, high=1):
    """Of an image whose channels are on axis 1."""
    red, green, blue = ((image - low) / (high - low)).split(1, 1)
    return (65.481 * red + 128.553 * green + 24.966 * blue + 16) / 255


def sampled_grid(x, grid, guide=None):
    """A bilateral grid on NCHW images, through `grid_sample`."""
    if guide is None:
        guide = 0.299 * x[:, 0] + 0.587 * x[:, 1] + 0.114 * x[:, 2]
    down, across = ((torch.arange(n).to(x) + 0.5) / n for n in x.shape[2:])
    places = torch.stack(torch.broadcast_tensors(across, down[:, None], guide), -1)
    grids = grid.expand(len(x), *grid.shape[1:])
    maps = grid_sample(grids, 2 * places[:, None] - 1, padding_mode="border", align_corners=True)
    maps = maps[:, :, 0].unflatten(1, (-1, x.shape[1] + 1))
    return (maps[:, :, :-1] * x[:, None]).sum(2) + maps[:, :, -1]


def with_gradients(formula, arrays, upstream=None):
    """A torch formula's value in float64, and its gradients for each NumPy array."""
    leaves = [torch.tensor(np.array(each, "float64"), requires_grad=True) for each in arrays]
    value = formula(*leaves)
    upstream = torch.ones_like(value) if upstream is None else torch.tensor(upstream).double()
    return [t.detach().numpy() for t in (value, *torch.autograd.grad(value, leaves, upstream))]
