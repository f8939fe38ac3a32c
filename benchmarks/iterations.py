"""Whole solves of 100 primal-dual iterations, against the same iteration written by hand in JAX."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np
from skimage import data

import cupyops as co
from benchmarks.case import Case, fastest, import_peer
from benchmarks.report import JAX, OURS
from cupyops import proximal as px

ITERATIONS = 100
STEP = 0.25  # tau and sigma, which meet the method's condition in each problem

_TAPS = np.random.default_rng(0).random((9, 9), "float32")
BLUR = _TAPS / _TAPS.sum()

# The terms, from the variable and the data.
PROBLEMS: dict[str, Callable[..., Any]] = {
    "tv": lambda x, b: px.sum_squares(x - b) + 0.2 * px.tv(x),
    "inpainting": lambda x, b, kept: (
        px.sum_squares(kept * (x - b)) + 0.02 * px.group_norm1(px.grad(x, 2), [2, 3])
    ),
    "tgv": lambda x, b: px.sum_squares(x - b) + px.tgv(x, 0.1, 0.2),
    "deblurring": lambda x, b: (
        px.sum_squares(px.conv(BLUR, x) - b) + 0.002 * px.tv(x) + px.nonneg(x)
    ),
}
PROBLEMS["volume"] = PROBLEMS["tv"]

ROWS = {
    "TV, 4096²": ("tv", (4096, 4096)),
    "TV, 512²": ("tv", (512, 512)),
    "colour inpainting, 2048²": ("inpainting", (2048, 2048, 3)),
    "TGV, 2048²": ("tgv", (2048, 2048)),
    "9×9 deblurring, 2048²": ("deblurring", (2048, 2048)),
    "TV, 256³": ("volume", (256, 256, 256)),
}


def arrays_of(name: str, shape: tuple[int, ...]) -> list[Any]:
    """A noisy photograph, and for inpainting the pixels that are kept."""
    random = cupy.random.default_rng(0)
    colour = co.resize(cupy.asarray(data.astronaut() / 255, "float32"), shape[:2], layout="HWC")
    clean = colour if name == "inpainting" else colour[..., 1]
    clean = clean[..., None] if name == "volume" else clean
    arrays = [clean + 0.1 * random.standard_normal(shape, "float32")]
    if name == "inpainting":
        arrays.append((random.random((*shape[:2], 1)) < 0.3).astype("float32"))
    return arrays


def solver(name: str, arrays: list[Any]) -> Callable[..., list[Any]]:
    x = px.Variable(arrays[0].shape)
    problem = px.Problem(PROBLEMS[name](x, *arrays))

    def solve(**options: Any) -> list[Any]:
        problem.solve(max_iters=ITERATIONS, eps_abs=0, eps_rel=0, **options)
        return [x.value]

    return solve


def cases() -> Iterator[Case]:
    peer = import_peer("benchmarks.iterations_in_jax")
    for title, (name, shape) in ROWS.items():
        arrays = arrays_of(name, shape)
        solve = solver(name, arrays)
        case = _case(title, partial(solve, tau=STEP, sigma=STEP), arrays[0].nbytes)
        if peer:
            on_jax = list(map(peer.jnp.from_dlpack, arrays))
            forms = peer.forms(name, STEP, ITERATIONS, BLUR)
            case.contenders[JAX] = fastest(partial(_listed, form, on_jax) for form in forms)
        yield case
        if name == "tv":
            yield _case(f"{title}, with its own steps", solve, arrays[0].nbytes)


def _listed(form: Callable[..., Any], arrays: list[Any]) -> list[Any]:
    return [form(*arrays)]


def _case(title: str, solve: Callable[..., list[Any]], image_bytes: int) -> Case:
    reference = partial(solve, dtype="float64")
    return Case(title, {OURS: solve}, reference, 1e-4, image_bytes, 0, queued=False)
