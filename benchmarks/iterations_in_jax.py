"""Chambolle and Pock's iteration in plain JAX, written by hand for each problem.

Each component is an array of its own, which XLA fuses best. Colours lie first.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Arrays = Sequence[Any]

# From the step (tau and sigma alike), the data and a state to the next state.
Iteration = Callable[[float, Arrays, Arrays], Arrays]


def forms(name: str, step: float, count: int, kernel: np.ndarray) -> Iterator[Callable[..., Any]]:
    """Jitted functions from the data to the image. Unrolling can spare XLA copies of the state."""
    ways: dict[str, list[tuple[Iteration, int]]] = {
        "tv": [(_tv, 3)],
        "volume": [(_tv, 4)],
        "inpainting": [(_inpainting, 3)],
        "tgv": [(_tgv, 8)],
        "deblurring": [
            (partial(_deblurring, partial(blur, kernel), partial(blur, kernel[::-1, ::-1])), 4)
            for blur in (_blur_by_slices, _blur_by_fourier)
        ],
    }

    def solve(iteration: Iteration, arrays: int, unroll: int, *data: Any) -> Any:
        data = tuple(jnp.moveaxis(a, -1, 0) if name == "inpainting" else a for a in data)
        start = [jnp.zeros_like(data[0])] * arrays
        x, *_ = lax.fori_loop(0, count, lambda _, s: iteration(step, data, s), start, unroll=unroll)
        return jnp.moveaxis(x, 0, -1) if name == "inpainting" else x

    for iteration, arrays in ways[name]:
        yield from (jax.jit(partial(solve, iteration, arrays, unroll)) for unroll in (1, 2))


def denoised(count: int, b: Any, weight: Any) -> Any:
    """TV denoising of the last two axes, in a form that JAX can differentiate."""

    def iteration(_: int, state: Arrays) -> Arrays:
        x, *p = state
        new = (x - 0.25 * _grad_adjoint(p) + 0.5 * b) * (1 / 1.5)
        p = [*_ascended(0.25, p, _grad(2 * new - x))]
        share = weight * lax.rsqrt(jnp.maximum(p[0] ** 2 + p[1] ** 2, weight**2))
        return [new, *[share * each for each in p]]

    return lax.fori_loop(0, count, iteration, [jnp.zeros_like(b)] * 3)[0]


def _padded(x: Any, axis: int, before: int, after: int) -> Any:
    return jnp.pad(x, [(before, after) if a == axis % x.ndim else (0, 0) for a in range(x.ndim)])


def _grad(x: Any, dims: int = 2) -> Arrays:
    return [_padded(jnp.diff(x, axis=axis), axis, 0, 1) for axis in range(-dims, 0)]


def _grad_adjoint(p: Arrays) -> Any:
    used = {a: lax.slice_in_dim(p[a], 0, -1, axis=a % p[a].ndim) for a in range(-len(p), 0)}
    return sum(_padded(each, a, 1, 0) - _padded(each, a, 0, 1) for a, each in used.items())


def _ascended(step: float, p: Arrays, slopes: Arrays) -> Arrays:
    return [each + step * slope for each, slope in zip(p, slopes, strict=True)]


def _in_ball(radius: float, p: Arrays, squares: Any = None) -> Arrays:
    squares = sum(each * each for each in p) if squares is None else squares
    return [each * jnp.minimum(1, radius * lax.rsqrt(squares)) for each in p]


def _tv(step: float, data: Arrays, state: Arrays) -> Arrays:
    (b,), (x, *p) = data, state
    new = (x - step * _grad_adjoint(p) + 2 * step * b) * (1 / (1 + 2 * step))
    return [new, *_in_ball(0.2, _ascended(step, p, _grad(2 * new - x, len(p))))]


def _inpainting(step: float, data: Arrays, state: Arrays) -> Arrays:
    (b, kept), (x, *p) = data, state
    new = (x - step * _grad_adjoint(p) + 2 * step * kept * b) / (1 + 2 * step * kept)
    p = list(_ascended(step, p, _grad(2 * new - x)))
    return [new, *_in_ball(0.02, p, sum(each[c] ** 2 for each in p for c in range(3)))]


def _tgv(step: float, data: Arrays, state: Arrays) -> Arrays:
    (b,), (x, w0, w1, p0, p1, q00, q01, q11) = data, state
    new = (x - step * _grad_adjoint([p0, p1]) + 2 * step * b) * (1 / (1 + 2 * step))
    v0 = w0 - step * (_grad_adjoint([q00, q01]) - p0)
    v1 = w1 - step * (_grad_adjoint([q01, q11]) - p1)
    (g0, g1), u0, u1 = _grad(2 * new - x), 2 * v0 - w0, 2 * v1 - w1
    (e00, e01), (e10, e11) = _grad(u0), _grad(u1)
    p = _in_ball(0.1, _ascended(step, [p0, p1], [g0 - u0, g1 - u1]))
    q = _ascended(step, [q00, q01, q11], [e00, (e01 + e10) / 2, e11])
    return [new, v0, v1, *p, *_in_ball(0.2, q, q[0] ** 2 + 2 * q[1] ** 2 + q[2] ** 2)]


def _deblurring(blur: Any, adjoint: Any, step: float, data: Arrays, state: Arrays) -> Arrays:
    (b,), (x, r, *p) = data, state
    new = jnp.maximum(x - step * (adjoint(r) + _grad_adjoint(p)), 0)
    r = (r + step * (blur(2 * new - x) - b)) * (1 / (1 + step / 2))
    return [new, r, *_in_ball(0.002, _ascended(step, p, _grad(2 * new - x)))]


def _blur_by_slices(kernel: np.ndarray, x: Any) -> Any:
    padded, flipped = jnp.pad(x, len(kernel) // 2, "wrap"), np.flip(kernel)
    return sum(
        flipped[tap] * lax.slice(padded, tap, np.add(tap, x.shape).tolist())
        for tap in np.ndindex(kernel.shape)
    )


def _blur_by_fourier(kernel: np.ndarray, x: Any) -> Any:
    padded = np.pad(kernel, [(0, n - len(kernel)) for n in x.shape])
    response = np.fft.rfft2(np.roll(padded, -(len(kernel) // 2), (0, 1))).astype("complex64")
    return jnp.fft.irfft2(jnp.fft.rfft2(x) * response, x.shape)
