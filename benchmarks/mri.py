"""An iteration of MRI with TV, against its two Fourier transforms, and the wavelet transform."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import pywt

from benchmarks.case import Case
from benchmarks.report import OURS
from cupyops import proximal as px

COILS = 8
ITERATIONS = 100

Shape = tuple[int, ...]


def cases() -> Iterator[Case]:
    for shape in ((320, 320), (128,) * 3, (256,) * 3):
        yield _iteration(shape)
    yield from _wavelets((48, 1024, 1024), (1, 2), "float32")
    yield from _wavelets((256, 256, 256), (0, 1, 2), "complex64")


def noise(shape: Shape, dtype: str = "complex64", seed: int = 0) -> Any:
    pairs = cupy.random.default_rng(seed).standard_normal((*shape, 2), "float32")
    return pairs.view(dtype)[..., 0].copy()


def scan(shape: Shape) -> tuple[Any, Any, Any]:
    """Return the coils' maps, a mask that keeps a quarter of the lines, and the data."""
    maps = noise((COILS, *shape))
    maps /= cupy.linalg.norm(maps, axis=0)
    mask = cupy.random.default_rng(1).random((*shape[:-1], 1)) < 0.25
    return maps, mask, mask * noise(maps.shape, seed=2)


def misfit(x: px.Variable, maps: Any, mask: Any, y: Any) -> px.ProxFn:
    coils = maps * px.broadcast_to(x, maps.shape)
    return px.sum_squares(mask * px.fft(coils, range(1, maps.ndim), centered=True) - y)


def _iteration(shape: Shape) -> Case:
    """Our time includes the solve's start, checks and end."""
    x, (maps, mask, y) = px.Variable(shape, complex=True), scan(shape)
    terms, axes = misfit(x, maps, mask, y) + 0.1 * px.tv(x), tuple(range(1, y.ndim))

    def solve(problem: px.Problem, dtype: str) -> list[Any]:
        problem.solve(max_iters=ITERATIONS, eps_rel=0, dtype=dtype)
        return [x.value[..., None].view(dtype)]

    def transforms() -> list[Any]:
        for _ in range(ITERATIONS):
            back = cupy.fft.ifftn(cupy.fft.fftn(y, axes=axes), axes=axes, norm="forward")
        return [back]

    return Case(
        f"a TV iteration, {COILS} coils of {'×'.join(map(str, shape))}",
        {OURS: partial(solve, px.Problem(terms), "float32"), "its two FFTs": transforms},
        lambda: solve(px.Problem(terms), "float64"),
        1e-4,
        y.nbytes,
        0,
        repeats=ITERATIONS,
        queued=False,
        checks_peers=False,
    )


def _wavelets(shape: Shape, axes: Shape, dtype: str) -> Iterator[Case]:
    x = noise(shape, dtype)
    graph = px.CompGraph(px.wavelet(px.Variable(shape, complex=x.dtype.kind == "c"), axes=axes))
    bands = pywt.wavedecn(x.get(), "db4", "periodization", 3, axes)
    y = cupy.asarray(pywt.coeffs_to_array(bands, axes=axes)[0])
    for name, method, source, expected in (
        ("", graph.forward, x, y),
        (", back", graph.adjoint, y, x),
    ):
        yield Case(
            f"three levels of db4, {'×'.join(map(str, shape))}, {dtype}, {len(axes)} axes{name}",
            {OURS: partial(_as_reals, method, source)},
            partial(_as_reals, cupy.ravel, expected),
            1e-6,
            x.nbytes,
            2 * x.nbytes,
        )


def _as_reals(function: Any, array: Any) -> list[Any]:
    return [function(array).view("float32")]
