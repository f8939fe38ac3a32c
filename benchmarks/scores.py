"""PSNR and the scores of luma, against the formulas in plain torch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

import cupyops.torch as ct
from benchmarks import ssim
from benchmarks.case import Case, step
from benchmarks.report import OURS

FRAMES = (16, 3, 1080, 1920)

Score = Callable[[Tensor, Tensor], Tensor]


def cases() -> Iterator[Case]:
    images = ssim.images(FRAMES)
    yield _case("PSNR", ct.psnr, psnr, psnr, images)
    yield _case("PSNR, train", ct.psnr, psnr, psnr, images, (0,))
    of_luma = partial(_of_luma, psnr)
    yield _case("PSNR of luma", partial(ct.psnr, luma=True), of_luma, of_luma, images)
    score, exact = (partial(each, padding="valid") for each in (ct.ssim, ssim.plain))
    scores = partial(score, luma=True), partial(_of_luma, score), partial(_of_luma, exact)
    yield _case("SSIM of luma", *scores, images)


def psnr(x: Tensor, y: Tensor) -> Tensor:
    return -10 * (x - y).square().mean((1, 2, 3)).log10().mean()


def _of_luma(score: Score, x: Tensor, y: Tensor) -> Tensor:
    def luma(image: Tensor) -> Tensor:
        red, green, blue = image.unbind(1)
        weighted = (
            (65.481 / 255 * red).add(green, alpha=128.553 / 255).add(blue, alpha=24.966 / 255)
        )
        return weighted[:, None] + 16 / 255

    return score(luma(x), luma(y))


def _case(
    name: str,
    ours: Score,
    peer: Score,
    reference: Score,
    images: Sequence[Tensor],
    wrt: Sequence[int] = (),
) -> Case:
    x, y = images
    return Case(
        name=f"16×3×1080×1920, {name}",
        contenders={OURS: step(ours, images, wrt), "torch": step(peer, images, wrt)},
        reference=lambda: step(reference, (x.double(), y.double()), wrt)(),
        tolerance=1e-5,
        image_bytes=x.nbytes,
        least_bytes=x.nbytes * (2 + len(wrt)),
    )
