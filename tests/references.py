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
