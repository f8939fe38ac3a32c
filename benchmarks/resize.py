"""Antialiased resize against the limit of memory, and against torch's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import cupy
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

import cupyops as co
import cupyops.torch
from benchmarks.case import Case, Contender
from benchmarks.report import OURS

LARGE = (
    ((32, 3, 1080, 1920), (224, 224)),
    ((32, 3, 1080, 1920), (540, 960)),
    ((256, 3, 512, 512), (299, 299)),
    ((8, 3, 540, 960), (2160, 3840)),
)
SMALL = (1, 3, 906, 438)
SMALL_SIZES = ((320, 196), (460, 220), (120, 96), (1200, 196), (120, 1200))
MODES = ("bilinear", "bicubic")
DIRECTIONS = ("forward", "backward")

TORCH_ERROR = 3e-4  # of its float32 coordinates
_REPLAYS = 20

Resizer = Callable[[Tensor], Tensor]
Size = tuple[int, int]


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    for (shape, size), mode in product(LARGE, MODES):
        for channels_last, direction in product((False, True), DIRECTIONS):
            yield _large_case(shape, size, mode, direction, channels_last)
        yield _bytes_case(shape, size, mode)
    for direction, size, mode in product(DIRECTIONS, SMALL_SIZES, MODES):
        yield _small_case(size, mode, direction)
    yield from _host_cases()


def case_name(shape: tuple[int, ...], size: tuple[int, ...], *notes: str) -> str:
    return ", ".join([f"{'×'.join(map(str, shape))} to {'×'.join(map(str, size))}", *notes])


def _resizers(size: Size, mode: str) -> dict[str, Resizer]:
    return {
        OURS: partial(cupyops.torch.resize, size=size, mode=mode),
        "torch": partial(interpolate, size=size, mode=mode, antialias=True),
    }


def job(resizer: Resizer, x: Tensor, upstream: Tensor, direction: str) -> Contender:
    if direction == "forward":
        return lambda: [resizer(x)]
    leaf = x.detach().requires_grad_()
    result = resizer(leaf)
    return lambda: torch.autograd.grad(result, leaf, upstream, retain_graph=True)


def _tensors(shape: tuple[int, ...], size: Size, memory: torch.memory_format) -> list[Tensor]:
    return [
        torch.rand(s, device="cuda").to(memory_format=memory) for s in (shape, shape[:2] + size)
    ]


def _large_case(
    shape: tuple[int, ...], size: Size, mode: str, direction: str, channels_last: bool
) -> Case:
    memory = torch.channels_last if channels_last else torch.contiguous_format
    x, upstream = _tensors(shape, size, memory)
    resizers = _resizers(size, mode)
    timed = [OURS] if channels_last else resizers  # torch is slower still on channels-last
    return Case(
        name=case_name(shape, size, mode, direction, *["channels last"] * channels_last),
        contenders={name: job(resizers[name], x, upstream, direction) for name in timed},
        reference=lambda: job(resizers["torch"], x.double(), upstream.double(), direction)(),
        tolerance=TORCH_ERROR,
        image_bytes=(upstream if direction == "forward" else x).nbytes,
        least_bytes=x.nbytes + upstream.nbytes,
    )


def pillow(images: Any, size: Size, mode: str) -> list[Tensor]:
    method = Image.Resampling[mode.upper()]
    resized = [Image.fromarray(image.cpu().numpy()).resize(size[::-1], method) for image in images]
    return [torch.from_numpy(np.array(resized)).cuda()]


def _bytes_case(shape: tuple[int, ...], size: Size, mode: str) -> Case:
    x = torch.randint(256, (shape[0], *shape[2:], 3), dtype=torch.uint8, device="cuda")
    result_bytes = shape[0] * size[0] * size[1] * 3
    return Case(
        name=case_name(shape, size, mode, "forward", "uint8 NHWC"),
        contenders={OURS: lambda: [cupyops.torch.resize(x, size, mode=mode, layout="NHWC")]},
        reference=lambda: pillow(x, size, mode),
        tolerance=0,
        image_bytes=result_bytes,
        least_bytes=x.nbytes + result_bytes,
    )


def _small_case(size: Size, mode: str, direction: str) -> Case:
    x, upstream = _tensors(SMALL, size, torch.contiguous_format)
    resizers = _resizers(size, mode)

    def replayed(resizer: Resizer) -> Contender:
        torch.cuda.synchronize()
        # A backward pass runs on the stream of its forward pass.
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            call = job(resizer, x, upstream, direction)
            for _ in range(2):
                call()
                stream.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            for _ in range(_REPLAYS):
                results = call()

        def replay() -> Any:
            graph.replay()
            return results

        return replay

    return Case(
        name=case_name(SMALL, size, mode, direction),
        contenders={name: replayed(resizer) for name, resizer in resizers.items()},
        reference=lambda: job(resizers["torch"], x.double(), upstream.double(), direction)(),
        tolerance=TORCH_ERROR,
        image_bytes=x.nbytes,
        least_bytes=0,
        series=f"small images in a graph, {direction}",
        repeats=_REPLAYS,
    )


def _host_cases() -> Iterator[Case]:
    x = torch.rand(1, 1, 16, 16, device="cuda")
    array, leaf = cupy.from_dlpack(x), x.detach().requires_grad_()
    calls: dict[str, Contender] = {
        "CuPy arrays": lambda: [co.resize(array, (8, 8))],
        "torch, no_grad": torch.no_grad()(lambda: [cupyops.torch.resize(leaf, (8, 8))]),
        "torch, recording": lambda: [cupyops.torch.resize(leaf, (8, 8)).detach()],
    }
    reference = job(_resizers((8, 8), "bilinear")["torch"], x, x, "forward")
    for name, call in calls.items():
        yield Case(f"16×16 to 8×8, {name}", {OURS: call}, reference, 1e-5, x.nbytes, 0)
