"""The same graphs in plain JAX, each in the ways that one might write it."""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.graphs import ACROSS, BLUR, DOWN, MATRICES, SHAPE_T, SIDE

Linear = Callable[[Any], Any]


def transposed(forward: Linear, size: int) -> Linear:
    vector = jax.ShapeDtypeStruct((size,), jnp.float32)
    return lambda u: jax.linear_transpose(forward, vector)(u)[0]


def _padded(x: Any, taps: tuple[int, ...]) -> Any:
    return jnp.pad(x, [(k // 2, k // 2) for k in taps], "edge")


def _blur_by_slices(x: Any, kernel: np.ndarray, steps: tuple[int, ...]) -> Any:
    padded, flipped = _padded(x, kernel.shape), np.flip(kernel)
    return sum(
        flipped[tap] * lax.slice(padded, tap, np.add(tap, x.shape).tolist(), steps)
        for tap in np.ndindex(kernel.shape)
    )


def _blur_by_convolution(x: Any, kernel: np.ndarray, steps: tuple[int, ...]) -> Any:
    padded, flipped = _padded(x, kernel.shape)[None, None], np.flip(kernel)[None, None]
    return lax.conv(padded, flipped, steps, "VALID", precision="highest")[0, 0]


def _grad(x: Any) -> Any:
    ends = x[-1:], x[:, -1:]
    return jnp.stack([jnp.diff(x, axis=axis, append=ends[axis]) for axis in (0, 1)], -1)


def _graph_p(blur: Callable[..., Any]) -> Linear:
    def forward(x: Any) -> Any:
        return jnp.concatenate([5 * blur(x.reshape(SIDE, SIDE), BLUR, (2, 4)).ravel(), 10 * x])

    return forward


def _graph_p_adjoint(u: Any) -> Any:
    """As a gather from the upsampled image, with the margins then folded onto the edges."""
    small = u[: -SIDE * SIDE].reshape(SIDE // 2, SIDE // 4)
    spread = lax.pad(5 * small, 0.0, [(8, 9, 1), (8, 11, 3)])
    wide: Any = sum(
        BLUR[s, t] * spread[s : s + SIDE + 8, t : t + SIDE + 8] for s, t in np.ndindex(9, 9)
    )
    for _ in range(2):
        edges = wide[:5].sum(0, keepdims=True), wide[-5:].sum(0, keepdims=True)
        wide = jnp.concatenate([edges[0], wide[5:-5], edges[1]]).T
    return wide.ravel() + 10 * u[-SIDE * SIDE :]


def _graph_t(vector: Any) -> Any:
    x, w = vector[: prod(SHAPE_T)].reshape(SHAPE_T), vector[prod(SHAPE_T) :].reshape(*SHAPE_T, 2)
    small = _blur_by_slices(x, DOWN[:, None, None], (5, 1, 1))
    small = _blur_by_slices(small, ACROSS[None, :, None], (1, 5, 1))
    mixed, g = (MATRICES * _grad(x)[..., None, :]).sum(-1), _grad(w)
    return jnp.concatenate([each.ravel() for each in (small, mixed - w, g + g.swapaxes(3, 4))])


_FORWARD_P = [_graph_p(_blur_by_slices), _graph_p(_blur_by_convolution)]

# By the name of a case.
FORMS: dict[str, list[Linear]] = {
    "graph P, forward": _FORWARD_P,
    "graph P, adjoint": [_graph_p_adjoint, *[transposed(f, SIDE * SIDE) for f in _FORWARD_P]],
    "graph T, forward": [_graph_t],
    "graph T, adjoint": [transposed(_graph_t, 3 * prod(SHAPE_T))],
}
