"""SSIM against fused-ssim and pytorch-msssim, where those import."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import cupyops.torch
from benchmarks.case import Case, Contender, import_peer, step
from benchmarks.report import OURS

LARGE = (5, 5, 1080, 1920)
FRAME = (1, 3, 1080, 1920)
TINY = (1, 1, 16, 16)

Loss = Callable[[Tensor, Tensor], Tensor]


def cases() -> Iterator[Case]:
    fused, msssim = import_peer("fused_ssim"), import_peer("pytorch_msssim")
    for shape in (LARGE, FRAME):
        for train in (False, True):
            peers = {"fused-ssim": partial(fused.fused_ssim, train=train)} if fused else {}
            yield _case("", shape, train, peers)
    with torch.autograd.set_multithreading_enabled(False):  # which holds while the case is run
        yield _case(", one thread", FRAME, True, {"fused-ssim": fused.fused_ssim} if fused else {})
    for train in (False, True):
        yield _case(", channels last", LARGE, train, {}, memory=torch.channels_last)
        yield _case(", float16", LARGE, train, {}, dtype=torch.float16)
    peers = {"pytorch-msssim": partial(msssim.ssim, data_range=1)} if msssim else {}
    yield _case(', "valid"', LARGE, True, peers, padding="valid")


def images(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Related noise. Unrelated noise scores near 0, where a relative check says little."""
    torch.manual_seed(0)
    x = torch.rand(shape, device="cuda")
    return x, (x + torch.rand_like(x)) / 2


def _case(
    note: str,
    shape: tuple[int, ...],
    train: bool,
    peers: dict[str, Any],
    *,
    dtype: torch.dtype = torch.float32,
    memory: torch.memory_format = torch.contiguous_format,
    padding: str = "same",
) -> Case:
    x, y = (image.to(dtype, memory_format=memory) for image in images(shape))
    # A loss in float16 is scaled, or its gradient underflows.
    upstream = torch.tensor(65536.0, device="cuda") if dtype == torch.float16 else None

    def contender(loss: Loss, x: Tensor, y: Tensor) -> Contender:
        return step(loss, (x, y), (0,) if train else (), upstream)

    losses = {OURS: partial(cupyops.torch.ssim, padding=padding, layout="NCHW"), **peers}
    return Case(
        name=f"{'×'.join(map(str, shape))}, {'train' if train else 'value'}{note}",
        contenders={name: contender(loss, x, y) for name, loss in losses.items()},
        reference=lambda: contender(partial(plain, padding=padding), x.double(), y.double())(),
        tolerance=1e-3 if dtype == torch.float16 else 1e-5,
        image_bytes=x.nbytes,
        least_bytes=x.nbytes * (3 if train else 2),
    )


def plain(x: Tensor, y: Tensor, padding: str = "same", weights: Tensor | int = 1) -> Tensor:
    """The textbook formula, from sums of shifted slices."""
    taps = torch.exp(-(torch.arange(-5, 6, dtype=torch.float64) ** 2) / (2 * 1.5**2))
    window = (taps / taps.sum()).tolist()

    def blur(image: Any) -> Any:
        image = pad(image, [5 if padding == "same" else 0] * 2 * (image.ndim - 2))
        for axis in range(2, image.ndim):
            length = image.shape[axis] - 10
            image = sum(w * image.narrow(axis, k, length) for k, w in enumerate(window))
        return image

    return torch.mean(weights * scores(blur, x, y))


def scores(blur: Callable[[Any], Any], x: Any, y: Any) -> Any:
    mx, my = blur(x), blur(y)
    spread, covariance = blur(x * x + y * y) - mx**2 - my**2, blur(x * y) - mx * my
    luminance = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    return luminance * (2 * covariance + 0.03**2) / (spread + 0.03**2)
