"""The bilateral filters against the original extension, where it imports, and against torch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import cupy
import torch
from torch import Tensor
from torch.nn.functional import unfold

import cupyops as co
import cupyops.torch
from benchmarks.case import Case, Contender, import_peer, step
from benchmarks.report import OURS

VOLUME = (1, 1, 256, 256, 256)
FRAME = (1, 3, 1080, 1920)
TINY = (1, 1, 16, 16)
SIGMA_RANGE = 0.5


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    original = import_peer("joint_bilateral_filter_layer")
    functions = {OURS: cupyops.torch.JointBilateralFilterFunction3dGPU.apply}
    if original:
        functions["original"] = original.JointBilateralFilterFunction3dGPU.apply
    for (sigma, radius), train in product(((1.1, 3), (2.0, 5)), (False, True)):
        yield _volume_case(functions, sigma, radius, train, "cpu")
    yield _volume_case({OURS: functions[OURS]}, 1.1, 3, True, "cuda")
    for train in (False, True):
        yield _colour_case(train)
    yield from _host_cases()


def _volume_case(
    functions: dict[str, Any], sigma: float, radius: int, train: bool, sigmas_on: str
) -> Case:
    x, guide, upstream = torch.randn(3, *VOLUME, device="cuda")
    sigmas = [torch.tensor(value, device=sigmas_on) for value in (*[sigma] * 3, SIGMA_RANGE)]
    inputs = (x, guide, *sigmas)
    wrt = range(len(inputs) if train else 0)
    note = ", sigmas on the GPU" if sigmas_on == "cuda" else ""
    return Case(
        name=f"256³, σ = {sigma:g}, {'train' if train else 'forward'}{note}",
        contenders={name: step(each, inputs, wrt, upstream) for name, each in functions.items()},
        reference=lambda: _exact(x, guide, sigmas, radius, upstream if train else None),
        # The original sums a sigma's gradient in float32.
        tolerance=1e-3 if train else 1e-5,
        image_bytes=x.nbytes,
        least_bytes=x.nbytes * (6 if train else 3),
        queued=not train,
    )


def _colour_case(train: bool) -> Case:
    x, upstream = torch.rand(2, *FRAME, device="cuda")
    functions: dict[str, Callable[..., Tensor]] = {
        OURS: partial(cupyops.torch.bilateral, radius=5),
        "unfold": partial(_unfolded, radius=5),
    }

    def contender(name: str, x: Tensor, upstream: Tensor) -> Contender:
        return step(functions[name], (x, 2.0, SIGMA_RANGE), (0,) if train else (), upstream)

    return Case(
        name=f"3×1080×1920, radius 5, {'train' if train else 'forward'}",
        contenders={name: contender(name, x, upstream) for name in functions},
        reference=lambda: contender("unfold", x.double(), upstream.double())(),
        tolerance=1e-5,
        image_bytes=x.nbytes,
        least_bytes=x.nbytes * (4 if train else 2),
    )


def _host_cases() -> Iterator[Case]:
    """An image so small that the wall time is the host's."""
    x = torch.rand(TINY, device="cuda")
    array, leaf = cupy.from_dlpack(x), x.detach().requires_grad_()
    calls: dict[str, Contender] = {
        "CuPy arrays": lambda: [co.bilateral(array, 1, 0.5)],
        "torch, no_grad": torch.no_grad()(lambda: [cupyops.torch.bilateral(leaf, 1, 0.5)]),
        "torch, recording": lambda: [cupyops.torch.bilateral(leaf, 1, 0.5).detach()],
    }
    for name, call in calls.items():
        yield Case(
            f"16×16, {name}", {OURS: call}, lambda: [_unfolded(x, 1, 0.5, 2)], 1e-5, x.nbytes, 0
        )


def _unfolded(x: Tensor, spatial: float, range_: float, radius: int) -> Tensor:
    """`bilateral` on NCHW, as it is usually written in torch."""

    def windows(image: Tensor) -> Tensor:
        columns = unfold(image, 2 * radius + 1, padding=radius)
        return columns.view(*image.shape[:2], -1, *image.shape[2:])

    offsets = (torch.arange(-radius, radius + 1, dtype=x.dtype, device=x.device) / spatial) ** 2
    near = torch.exp(-(offsets[:, None] + offsets) / 2).view(-1, 1, 1)
    pixels = windows(x)
    squared = (pixels - x[:, :, None]).square().sum(1, keepdim=True)
    weights = torch.exp(squared * (-0.5 / range_**2)) * near * windows(torch.ones_like(x[:, :1]))
    return (weights * pixels).sum(2) / weights.sum(2)


def _exact(
    x: Tensor, guide: Tensor, sigmas: list[Tensor], radius: int, upstream: Tensor | None
) -> list[Tensor]:
    """The result on a volume in float64, and with `upstream` its six gradients by autograd. Both go
    one offset at a time, since a graph of the whole window would not fit."""
    leaves = [each.cuda().double().requires_grad_() for each in (x, guide, *sigmas)]
    x, guide, *spatial, range_ = leaves

    def taps() -> Iterator[tuple[Any, Tensor, Tensor]]:
        for offset in product(range(-radius, radius + 1), repeat=3):
            pairs = list(zip(offset, x.shape[2:], strict=True))
            p: Any = (..., *[slice(max(-d, 0), n - max(d, 0)) for d, n in pairs])
            q: Any = (..., *[slice(max(d, 0), n - max(-d, 0)) for d, n in pairs])
            far = sum((d / sigma) ** 2 for d, sigma in zip(offset, spatial, strict=True))
            yield p, x[q], torch.exp(-(far + ((guide[q] - guide[p]) / range_) ** 2) / 2)

    y, total = torch.zeros(2, *x.shape, dtype=x.dtype, device=x.device)
    with torch.no_grad():
        for p, values, weight in taps():
            y[p] += weight * values
            total[p] += weight
        y /= total
    if upstream is None:
        return [y]
    scaled = upstream / total
    for p, values, weight in taps():
        (scaled[p] * weight * (values - y[p])).sum().backward()
    return [y, *[leaf.grad for leaf in leaves if leaf.grad is not None]]
