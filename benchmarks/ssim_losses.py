"""L1 + SSIM and volumes against fused-ssim, and MS-SSIM against pytorch-msssim."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cupyops.torch as ct
from benchmarks import ssim
from benchmarks.case import Case, import_peer, step
from benchmarks.report import OURS

FRAME = (1, 3, 2160, 3840)
VOLUME = (1, 1, 256, 256, 256)

Loss = Callable[..., Tensor]


def cases() -> Iterator[Case]:
    fused, msssim = import_peer("fused_ssim"), import_peer("pytorch_msssim")
    frames = ssim.images(FRAME)
    peers = {"fused-ssim": partial(_with_l1, fused.fused_ssim)} if fused else {}
    plain = partial(_with_l1, ssim.plain)
    yield _case("1×3×2160×3840, L1 + SSIM, train", ct.l1_ssim_loss, peers, plain, frames, (0,))

    yield _masked_case(*frames)

    volumes = ssim.images(VOLUME)
    for name, wrt in (("value", ()), ("train", (0,))):
        peers = {"fused-ssim": partial(fused.fused_ssim3d, train=bool(wrt))} if fused else {}
        yield _case(f"1×1×256³, {name}", ct.fused_ssim3d, peers, ssim.plain, volumes, wrt)

    if msssim:
        theirs = partial(msssim.ms_ssim, data_range=1)
        name, images = "5×5×1080×1920, MS-SSIM, train", ssim.images(ssim.LARGE)
        case = _case(name, ct.ms_ssim, {"pytorch-msssim": theirs}, theirs, images, (0,))
        yield case._replace(tolerance=1e-4)  # the coarse levels of noise are nearly flat


def _masked_case(x: Tensor, y: Tensor) -> Case:
    render, photo = (frame[0].permute(1, 2, 0).contiguous() for frame in (x, y))
    # Between the photograph's levels, since the sign of a tie differs between float32 and float64.
    images = ((render * 255).floor() + 0.5) / 255, (photo * 255).to(torch.uint8)
    mask = torch.rand(FRAME[2:], device="cuda") > 0.2

    def plain(render: Tensor, photo: Tensor) -> Tensor:
        x, y = (image.permute(2, 0, 1)[None] for image in (render, photo / 255))
        weights = mask.double() / mask.double().mean()
        return 0.8 * (weights * (x - y).abs()).mean() + 0.2 * (
            1 - ssim.plain(x, y, weights=weights)
        )

    ours = partial(ct.l1_ssim_loss, mask=mask, layout="HWC")
    return _case("the same, HWC, masked, against uint8", ours, {}, plain, images, (0,))


def _with_l1(score: Loss, x: Tensor, y: Tensor) -> Tensor:
    return 0.8 * torch.nn.functional.l1_loss(x, y) + 0.2 * (1 - score(x, y))


def _case(
    name: str,
    ours: Loss,
    peers: dict[str, Any],
    reference: Loss,
    images: Sequence[Tensor],
    wrt: Sequence[int],
) -> Case:
    x, y = images
    return Case(
        name=name,
        contenders={name: step(loss, images, wrt) for name, loss in {OURS: ours, **peers}.items()},
        reference=lambda: step(reference, (x.double(), y.double()), wrt)(),
        tolerance=1e-5,
        image_bytes=x.nbytes,
        least_bytes=x.nbytes * (1 + len(wrt)) + y.nbytes,
    )
