"""MLEM and non-local means, against the loops that one would write in CuPy."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np
from skimage import data

import cupyops as co
from benchmarks.case import Case, Contender
from benchmarks.report import OURS
from cupyops import proximal as px

LOOP = "a CuPy loop"
ITERATIONS = 100


def cases() -> Iterator[Case]:
    yield _mlem()
    yield _means()


def _mlem() -> Case:
    """The kernel is not separable. Our time includes the solve's start, checks and end."""
    shape, kernel = (128, 512, 512), np.random.default_rng(0).random((31, 31, 31))
    kernel /= kernel.sum()
    counts = cupy.random.default_rng(0).poisson(50, shape).astype("float32")
    x = px.Variable(shape)
    problem = px.Problem(px.poisson_norm(px.conv(kernel, x), counts) + px.nonneg(x))

    def ours() -> list[Any]:
        problem.solve("mlem", max_iters=ITERATIONS, eps_rel=0)
        return [x.value]

    def loop(dtype: str) -> Contender:
        wide = cupy.zeros(shape, dtype)
        wide[:31, :31, :31] = cupy.asarray(kernel)
        response = cupy.fft.rfftn(cupy.roll(wide, (-15,) * 3, (0, 1, 2)))
        return partial(_richardson_lucy, counts.astype(dtype), response, response.conj())

    return Case(
        "an MLEM iteration, 128×512², 31³ taps",
        {OURS: ours, LOOP: loop("float32")},
        loop("float64"),
        1e-4,
        counts.nbytes,
        0,
        repeats=ITERATIONS,
        queued=False,
    )


def _richardson_lucy(counts: Any, response: Any, conjugate: Any) -> list[Any]:
    x, fft = cupy.ones_like(counts), cupy.fft
    for _ in range(ITERATIONS):
        expected = fft.irfftn(fft.rfftn(x) * response, x.shape)
        x *= fft.irfftn(fft.rfftn(counts / expected) * conjugate, x.shape)
    return [x]


def _means() -> Case:
    clean = co.resize(cupy.asarray(data.astronaut() / 255, "float32"), (1080, 1920), layout="HWC")
    image = clean + 0.05 * cupy.random.default_rng(0).standard_normal(clean.shape, "float32")
    prior = px.patch_NLM(px.Variable(image.shape))
    return Case(
        "patch_NLM, 1080×1920×3",
        {OURS: lambda: [prior.prox(1.0, image)], LOOP: partial(_non_local_means, image)},
        partial(_non_local_means, image.astype("float64")),
        1e-5,
        image.nbytes,
        2 * image.nbytes,
        queued=False,
    )


def _non_local_means(image: Any, h: float = 0.12) -> list[Any]:
    """With patches of 3×3, in a window of 11×11."""
    (rows, columns, _), low, span = image.shape, image.min(), cupy.ptp(image)
    wide = cupy.pad((image - low) / span, ((6, 6), (6, 6), (0, 0)), "reflect")
    own = wide[5:-5, 5:-5]
    sums, weights = cupy.zeros_like(image), cupy.zeros_like(image[..., :1])
    for i, j in np.ndindex(11, 11):
        shifted = wide[i : i + rows + 2, j : j + columns + 2]
        each = cupy.square(own - shifted)
        squares = each[..., :1] + each[..., 1:2] + each[..., 2:]
        down = squares[:-2] + squares[1:-1] + squares[2:]
        weight = cupy.exp((down[:, :-2] + down[:, 1:-1] + down[:, 2:]) * (-1 / (27 * h**2)))
        sums += weight * shifted[1:-1, 1:-1]
        weights += weight
    return [low + span * sums / weights]
