"""Outside formulations that the operators must agree with."""

import torch
from torch.nn.functional import conv2d, pad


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
