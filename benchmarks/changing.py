"""Loops that change the size at every step, and batches that are written with vmap."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import cupy
import numpy as np
import torch
from skimage import data
from torch import Tensor
from torch.nn import functional

import cupyops as co
import cupyops.torch as ct
from benchmarks import ssim
from benchmarks.case import Case, Contender, import_peer, step
from benchmarks.report import OURS
from benchmarks.resize import TORCH_ERROR, pillow

# More sizes than the cache of plans holds, so that each is new whenever it comes round.
SIZES = 1500
STEPS = 100  # in one call of a contender
BATCH = (256, 3, 256, 256)

SEEN, BATCHED = "sizes seen before", "a batch axis"


def cases() -> Iterator[Case]:
    yield from _new_sizes()
    yield _new_weights()
    yield _photographs()
    yield _new_targets()
    yield from _vmap()
    yield from _vjp()


def _sides(low: int, high: int) -> list[tuple[int, int]]:
    """Return heights and widths, no two alike."""
    picks = np.random.default_rng(0).choice((high - low + 1) ** 2, SIZES, replace=False)
    return [(low + n // (high - low + 1), low + n % (high - low + 1)) for n in picks.tolist()]


def _loop(function: Callable[[Any], Sequence[Any]], items: Sequence[Any]) -> Contender:
    """Return a contender that takes the next `STEPS` items. The first gives its results."""
    others = cycle(items[1:])

    def steps() -> Sequence[Any]:
        for item in islice(others, STEPS - 1):
            function(item)
        return function(items[0])

    # The first items meet each class of size, as the first steps of a long loop do.
    for item in items:
        function(item)
    return steps


def _changing(
    name: str, contenders: dict[str, Contender], reference: Contender, tolerance: float
) -> Case:
    return Case(name, contenders, reference, tolerance, 1, 0, repeats=STEPS, queued=False)


def _new_sizes() -> Iterator[Case]:
    whole = ssim.images((3 * 420**2,))
    pairs = [[a[: 3 * h * w].view(1, 3, h, w) for a in whole] for h, w in _sides(170, 420)]

    def train(pair: Sequence[Tensor]) -> Sequence[Tensor]:
        return step(ct.l1_ssim_loss, pair, (0,))()

    jobs: dict[str, Callable[[Any], Sequence[Any]]] = {
        "resize": lambda pair: [co.resize(pair[0], (224, 224))],
        "ssim": lambda pair: [co.ssim(*pair)],
        "ms_ssim": lambda pair: [co.ms_ssim(*pair)],
        "bilateral": lambda pair: [co.bilateral(pair[0], 1.5, 0.1)],
    }
    arrays = [[cupy.from_dlpack(image) for image in pair] for pair in pairs]
    for name, function in jobs.items():
        contenders = {OURS: _loop(function, arrays), SEEN: _loop(function, arrays[:STEPS])}
        reference = partial(function, [array.get() for array in arrays[0]])
        yield _changing(f"{name}, CuPy arrays, each size new", contenders, reference, 1e-5)
    contenders = {OURS: _loop(train, pairs), SEEN: _loop(train, pairs[:STEPS])}
    reference = partial(train, [image.cpu().double() for image in pairs[0]])
    yield _changing("L1 + SSIM training, each size new", contenders, reference, 1e-4)


def _new_weights() -> Case:
    x, y = ssim.images((1, 3, 300, 300))

    def train(weight: float, images: Sequence[Tensor] = (x, y)) -> Sequence[Tensor]:
        return step(partial(ct.l1_ssim_loss, ssim_weight=weight), images, (0,))()

    weights = np.linspace(0.2, 0.8, SIZES).tolist()
    contenders = {OURS: _loop(train, weights), "one weight": _loop(train, weights[:1] * 2)}
    reference = partial(train, weights[0], (x.cpu().double(), y.cpu().double()))
    return _changing("L1 + SSIM training, each ssim_weight new", contenders, reference, 1e-4)


def _photographs() -> Case:
    mosaic = torch.from_numpy(np.tile(data.astronaut(), (3, 3, 1))).cuda()
    photographs = [mosaic[:h, :w].contiguous() for h, w in _sides(300, 1300)]

    def ours(x: Tensor) -> list[Tensor]:
        return [ct.resize(x, (224, 224), mode="bicubic", layout="HWC")]

    def in_float(x: Tensor) -> list[Tensor]:
        planes = x.permute(2, 0, 1)[None].float()
        resized = functional.interpolate(planes, (224, 224), mode="bicubic", antialias=True)
        return [resized[0].permute(1, 2, 0).round().clamp(0, 255).byte()]

    return _changing(
        "a uint8 photograph to 224×224, bicubic, each size new",
        {OURS: _loop(ours, photographs), "torch in float": _loop(in_float, photographs)},
        lambda: [pillow(photographs[:1], (224, 224), "bicubic")[0][0]],
        0.01,  # torch does not round between the passes
    )


def _new_targets() -> Case:
    x, sizes = torch.rand(12, 3, 400, 400, device="cuda"), _sides(200, 600)

    def resizer(interpolate: Callable[..., Tensor], x: Tensor) -> Callable[[Any], list[Tensor]]:
        return lambda size: [interpolate(x, size, mode="bicubic")]

    functions = {OURS: ct.interpolate, "torch": functional.interpolate}
    return _changing(
        "12×3×400×400 to a new size, bicubic interpolate",
        {name: _loop(resizer(function, x), sizes) for name, function in functions.items()},
        partial(resizer(functional.interpolate, x.double()), sizes[0]),
        TORCH_ERROR,
    )


def _vmap() -> Iterator[Case]:
    x, y = ssim.images(BATCH)
    name, mapped = "×".join(map(str, BATCH)), torch.vmap(ct.ssim)
    batched = partial(ct.ssim, reduction="image")
    contenders: dict[str, Contender] = {
        OURS: lambda: [mapped(x, y)],
        BATCHED: lambda: [batched(x, y)],
    }

    def scores(x: Tensor, y: Tensor) -> Tensor:
        return torch.stack([ssim.plain(a[None], b[None]) for a, b in zip(x, y, strict=True)])

    reference = step(scores, (x.double(), y.double()), ())
    yield Case(f"torch.vmap(ssim), {name}", contenders, reference, 1e-5, x.nbytes, 0, queued=False)

    jax, cj = import_peer("jax"), import_peer("cupyops.jax")
    if cj:
        images = [jax.dlpack.from_dlpack(image) for image in (x, y)]
        mapped = jax.jit(jax.vmap(jax.grad(cj.ssim)))
        batched = jax.jit(jax.grad(lambda x, y: cj.ssim(x, y, reduction="image").sum()))
        contenders = {OURS: lambda: [mapped(*images)], BATCHED: lambda: [batched(*images)]}
        training = step(lambda x, y: len(x) * ssim.plain(x, y), (x.double(), y.double()), (0,))
        name = f"jax.vmap(jax.grad(ssim)), {name}"
        yield Case(name, contenders, lambda: training()[1:], 1e-5, x.nbytes, 0, queued=False)


def _vjp() -> Iterator[Case]:
    images = ssim.images(ssim.TINY)
    x, y = map(cupy.from_dlpack, images)
    reference = step(ssim.plain, [image.double() for image in images], (0,))

    def value_and_grad() -> list[Any]:
        value, (gradient,) = co.value_and_grad(co.ssim, x, y)
        return [value, gradient]

    vjp: dict[str, Contender] = {OURS: lambda: [co.vjp(co.ssim, x, y)[0]]}
    yield Case("16×16, co.vjp of ssim", vjp, lambda: reference()[:1], 1e-5, 1, 0, queued=False)
    for name, call in (
        ("co.value_and_grad", value_and_grad),
        ("a step in torch", step(ct.ssim, images, (0,))),
    ):
        yield Case(f"16×16, {name} of ssim", {OURS: call}, reference, 1e-5, 1, 0, queued=False)
