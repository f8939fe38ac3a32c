"""`interpolate` against torch's, on large images: each mode, type and memory order, both ways."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import cupyops.torch
from benchmarks.case import Case
from benchmarks.report import OURS
from benchmarks.resize import DIRECTIONS, Resizer, case_name, job

Job = tuple[tuple[int, ...], tuple[int, ...]]

# Down and up: of colour images, and of a network's features.
IMAGES: tuple[Job, ...] = (
    ((32, 3, 1080, 1920), (224, 224)),
    ((16, 3, 540, 960), (2160, 3840)),
    ((48, 256, 128, 128), (64, 64)),
    ((8, 150, 128, 128), (512, 512)),
)
SIGNALS: tuple[Job, ...] = (((96, 64, 48000), (16000,)), ((96, 64, 16000), (44100,)))
VOLUMES: tuple[Job, ...] = (
    ((6, 4, 256, 256, 256), (96, 96, 96)),
    ((4, 32, 64, 64, 64), (128, 128, 128)),
)

PLAIN = [(mode, False) for mode in ("nearest", "nearest-exact", "area")]
MODES = (
    (IMAGES, [*PLAIN, *product(("bilinear", "bicubic"), (False, True))]),
    (SIGNALS, [*PLAIN, ("linear", False)]),
    (VOLUMES, [*PLAIN, ("trilinear", False)]),
)
TYPES = {"float32": 3e-3, "bfloat16": 3e-2}  # with torch's error: it sums gradients in the type


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    for jobs, modes in MODES:
        for each in product(jobs, modes, ("planar", "channels last"), TYPES, DIRECTIONS):
            yield _case(*each)


def _case(sizes: Job, filter_: tuple[str, bool], memory: str, dtype: str, direction: str) -> Case:
    (shape, size), (mode, antialias) = sizes, filter_

    def noise(shape: tuple[int, ...]) -> Tensor:
        if memory == "planar":
            return torch.rand(shape, device="cuda", dtype=getattr(torch, dtype))
        last = (shape[0], *shape[2:], shape[1])
        return torch.rand(last, device="cuda", dtype=getattr(torch, dtype)).movedim(-1, 1)

    x, upstream = noise(shape), noise(shape[:2] + size)
    options: dict[str, Any] = {"size": size, "mode": mode, "antialias": antialias}
    ours, torchs = (
        partial(f, **options) for f in (cupyops.torch.interpolate, functional.interpolate)
    )
    contenders = {
        OURS: job(ours, x, upstream, direction),
        "torch": job(torchs, x, upstream, direction),
    }
    # On channels-last signals, the backward pass of torch's "area" fails an assertion.
    if (mode, len(size), memory, direction) == ("area", 1, "channels last", "backward"):
        del contenders["torch"]
    # That of its nearest modes is not always the transpose of their result.
    is_inexact = "nearest" in mode and direction == "backward"
    exact = partial(_picked, torchs) if is_inexact else torchs
    return Case(
        name=case_name(shape, size, f"{mode}, antialias" if antialias else mode),
        contenders=contenders,
        reference=lambda: job(
            exact, x.float().contiguous(), upstream.float().contiguous(), direction
        )(),
        tolerance=TYPES[dtype],
        image_bytes=(upstream if direction == "forward" else x).nbytes,
        least_bytes=x.nbytes + upstream.nbytes,
        queued=False,
        checks_peers=not is_inexact,
        column=f"{dtype}, {memory}",
    )


def _picked(nearest: Resizer, x: Tensor) -> Tensor:
    """Return `nearest(x)` by indexing, whose gradient is exact."""
    places = torch.arange(x[0, 0].numel(), device=x.device, dtype=torch.float32)
    picks = nearest(places.view(1, 1, *x.shape[2:]))[0, 0].long()
    return x.flatten(2).index_select(2, picks.flatten()).view(*x.shape[:2], *picks.shape)
