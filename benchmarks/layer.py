"""A TV solve as a layer, forward and backward, against JAX's gradient of the unrolled loop."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

import cupyops.jax
import cupyops.torch
from benchmarks import iterations_in_jax
from benchmarks.case import Case, step
from benchmarks.report import JAX, OURS
from cupyops import proximal as px

SHAPE = (16, 256, 256)
ITERATIONS = 200


def denoiser(adapter: Any, shape: tuple[int, ...], count: int) -> Callable[..., Any]:
    x, b, weight = px.Variable(shape), px.Constant(torch.zeros(shape)), px.Constant(0.1)
    problem = px.Problem(px.sum_squares(x - b) + weight * px.tv(x))
    return adapter.solver_layer(problem, [b, weight], max_iters=count, eps_rel=0)  # type: ignore[no-any-return]


def cases() -> Iterator[Case]:
    """The peer has fixed steps, so it ends near our result, but not at it."""
    torch.manual_seed(0)
    images, upstream = torch.rand(2, *SHAPE, device="cuda")
    weight, layer = torch.tensor(0.1, device="cuda"), denoiser(cupyops.torch, SHAPE[1:], ITERATIONS)
    arrays = [jnp.asarray(each.cpu().numpy()) for each in (images, weight, upstream)]

    def in_jax(function: Callable[..., Any]) -> Callable[[], Any]:
        def train(images: Any, weight: Any, upstream: Any) -> Any:
            result, pullback = jax.vjp(function, images, weight)
            return result, *pullback(upstream)

        return partial(jax.jit(train), *arrays)

    unrolled = in_jax(partial(iterations_in_jax.denoised, ITERATIONS))
    for name, ours in {
        "torch": step(layer, (images, weight), (0, 1), upstream),
        "jax.jit": in_jax(denoiser(cupyops.jax, SHAPE[1:], ITERATIONS)),
    }.items():
        yield Case(
            f"TV of 16×256², {ITERATIONS} iterations each way, from {name}",
            {OURS: ours, JAX: unrolled},
            step(layer, (images.double(), weight.double()), (0, 1), upstream.double()),
            1e-2,  # since rounding moves some pixels to the other side of a kink
            images.nbytes,
            0,
            queued=False,
            checks_peers=False,
        )
