"""The mode-seeking loss against the limit of memory, and against torch.compile."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

import cupyops.torch
from benchmarks.case import Case, step
from benchmarks.report import OURS

SHAPES = ((16, 3, 1024, 1024), (1, 3, 4096, 4096), (4096, 3, 64, 64))
LATENT = 128


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    for shape, train in product(SHAPES, (False, True)):
        yield _case(shape, train, "sample", torch.float32)
    yield _case(SHAPES[0], False, "batch", torch.float32)
    yield _case(SHAPES[0], False, "sample", torch.float16)


def _case(shape: tuple[int, ...], train: bool, form: str, dtype: torch.dtype) -> Case:
    images = [torch.rand(shape, device="cuda", dtype=dtype) for _ in range(2)]
    inputs = [*images, *torch.randn(2, shape[0], LATENT, device="cuda")]
    losses: dict[str, Callable[..., Tensor]] = {
        OURS: partial(cupyops.torch.mode_seeking_loss, form=form)
    }
    if form == "sample" and dtype == torch.float32:
        losses["torch.compile"] = torch.compile(_plain, dynamic=False)
    wrt = range(4 if train else 0)
    notes = ["train" if train else "value", *[f'"{form}"'] * (form == "batch")]
    notes += ["float16"] * (dtype == torch.float16)
    return Case(
        name=", ".join(["×".join(map(str, shape)), *notes]),
        contenders={name: step(loss, inputs, wrt) for name, loss in losses.items()},
        reference=lambda: step(partial(_plain, form=form), [t.double() for t in inputs], wrt)(),
        tolerance=1e-5,
        image_bytes=images[0].nbytes,
        least_bytes=images[0].nbytes * (4 if train else 2),
    )


def _plain(img1: Tensor, img2: Tensor, z1: Tensor, z2: Tensor, form: str = "sample") -> Tensor:
    images, latents = (img1 - img2).abs().mean((1, 2, 3)), (z1 - z2).abs().mean(1)
    if form == "batch":
        return 1 / (images.mean() / latents.mean() + 1e-5)
    return (latents / (images + 1e-5)).mean()
