"""What each front end adds to a call, and SSIM training under jax.jit against plain JAX."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np
import torch

import cupyops as co
import cupyops.torch
from benchmarks import ssim
from benchmarks.case import Case, Contender, fastest, import_peer, step
from benchmarks.report import JAX, OURS


def cases() -> Iterator[Case]:
    jax, adapter = import_peer("jax"), import_peer("cupyops.jax")
    x, y = ssim.images(ssim.TINY)
    arrays, leaf = [cupy.from_dlpack(image) for image in (x, y)], x.detach().requires_grad_()
    compiled = torch.compile(cupyops.torch.ssim, fullgraph=True)
    calls: dict[str, Contender] = {
        "CuPy arrays": lambda: [co.ssim(*arrays)],
        "torch, no_grad": torch.no_grad()(lambda: [cupyops.torch.ssim(leaf, y)]),
        "torch, recording": lambda: [cupyops.torch.ssim(leaf, y).detach()],
        "torch.compile": lambda: [compiled(x, y)],
    }
    if adapter:
        jitted, in_jax = jax.jit(adapter.ssim), [jax.dlpack.from_dlpack(each) for each in (x, y)]
        calls["JAX, outside jit"] = lambda: [adapter.ssim(*in_jax)]
        calls["JAX, under jit"] = lambda: [jitted(*in_jax)]
    for name, call in calls.items():
        reference = step(ssim.plain, (x, y), ())
        yield Case(f"16×16, {name}", {OURS: call}, reference, 1e-5, x.nbytes, 0, queued=False)
    if adapter:
        yield _training_in_jax(jax, adapter.ssim)


def _training_in_jax(jax: Any, ours: Callable[..., Any]) -> Case:
    x, y = ssim.images(ssim.LARGE)
    in_jax = [jax.dlpack.from_dlpack(each) for each in (x, y)]

    def training(loss: Callable[..., Any]) -> Contender:
        compiled = jax.jit(jax.value_and_grad(loss))
        return lambda: list(compiled(*in_jax))

    peers = [
        training(partial(_plain, partial(blur, jax))) for blur in (_by_slices, _by_convolution)
    ]
    return Case(
        name=f"{'×'.join(map(str, ssim.LARGE))}, train under jit",
        contenders={OURS: training(ours), JAX: fastest(peers)},
        reference=step(ssim.plain, (x.double(), y.double()), (0,)),
        tolerance=1e-5,
        image_bytes=x.nbytes,
        least_bytes=0,
        queued=False,
    )


_TAPS = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
_TAPS = (_TAPS / _TAPS.sum()).astype("float32")


def _by_slices(jax: Any, image: Any) -> Any:
    image = jax.numpy.pad(image, [(0, 0), (0, 0), (5, 5), (5, 5)])
    for axis in (2, 3):
        n = image.shape[axis] - 10
        image = sum(w * jax.lax.slice_in_dim(image, k, k + n, 1, axis) for k, w in enumerate(_TAPS))
    return image


def _by_convolution(jax: Any, image: Any) -> Any:
    planes = image.reshape(-1, 1, *image.shape[2:])
    for shape in ((1, 1, 11, 1), (1, 1, 1, 11)):
        planes = jax.lax.conv(planes, _TAPS.reshape(shape), (1, 1), "SAME", precision="highest")
    return planes.reshape(image.shape)


def _plain(blur: Callable[[Any], Any], x: Any, y: Any) -> Any:
    return ssim.scores(blur, x, y).mean()
