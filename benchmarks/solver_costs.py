"""What a solve costs on a GPU besides its arithmetic: memory, planning and launches.

Run it as a module.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import cupy
import numpy as np

from benchmarks import mri
from benchmarks.peak import peak_bytes
from cupyops import proximal as px
from examples.inverse_problems import CASES

Terms = Callable[[px.Variable], Any]

_RANDOM = np.random.default_rng(0)


def data(shape: tuple[int, ...]) -> Any:
    return cupy.random.default_rng(0).random(shape, "float32")


def blur(*taps: int) -> np.ndarray:
    kernel = _RANDOM.random(taps)
    return np.asarray(kernel / kernel.sum())


def denoising(x: px.Variable, weight: float = 0.1) -> Any:
    return px.sum_squares(x - data(x.shape)) + weight * px.tv(x)


def deblurring(kernel: np.ndarray, x: px.Variable, weight: float = 0.01) -> Any:
    return px.sum_squares(px.conv(kernel, x) - data(x.shape)) + weight * px.tv(x) + px.nonneg(x)


def frames(x: px.Variable) -> Any:
    """Eight warped, blurred and halved frames."""
    motions = np.eye(3) + _RANDOM.uniform(-1, 1, (8, 3, 3)) * [[0.01, 0.01, 3]] * [[1], [1], [0]]
    seen = [px.subsample(px.conv(blur(5, 5), px.warp(x, each)), 2) for each in motions]
    return [*[px.sum_squares(each - data(each.shape)) for each in seen], 0.01 * px.tv(x)]


def upscaling(x: px.Variable) -> Any:
    seen = px.resize(x, [n // 4 for n in x.shape], "bicubic")
    return px.sum_squares(seen - data(seen.shape)) + 0.01 * px.tv(x)


def milliseconds(job: Callable[[], object]) -> float:
    cupy.cuda.runtime.deviceSynchronize()
    start = time.perf_counter()
    job()
    return 1e3 * (time.perf_counter() - start)


def solve(terms: Any, solver: str = "pc", count: int = 100) -> None:
    px.Problem(terms).solve(solver, max_iters=count, eps_rel=0)


def report_memory(title: str, terms: Terms, shape: tuple[int, ...], solver: str = "pc") -> None:
    """The peak is all that a new pool takes from the card, with the data that the job makes."""
    start, elements = time.perf_counter(), np.prod(shape)
    peak = peak_bytes(cupy, lambda: solve(terms(px.Variable(shape)), solver, 200))
    print(f"{title}: {peak / 4 / elements:.2f} images, in {time.perf_counter() - start:.1f} s")


def report_coils(solver: str, prior: Terms) -> None:
    """The peak has the problem's copies of the maps and the data, but not the caller's own."""
    x, (maps, mask, y) = px.Variable((256,) * 3, complex=True), mri.scan((256,) * 3)
    peak = peak_bytes(cupy, lambda: solve(mri.misfit(x, maps, mask, y) + prior(x), solver, 200))
    print(f"8 coils of 256³ by {solver}: {peak / y.nbytes:.2f} arrays of the coils' size")


def report_gradient(count: int) -> None:
    """The peaks are in images, and have the results and all that is saved between the passes."""
    import torch

    import cupyops.torch
    from benchmarks.case import step
    from benchmarks.layer import denoiser

    x, image = px.Variable((1024, 1024)), data((1024, 1024))
    inputs = torch.as_tensor(image, device="cuda"), torch.tensor(0.1, device="cuda")

    def solve_once(has_gradient: bool) -> None:
        constants = b, weight = px.Constant(image), px.Constant(0.1)
        problem = px.Problem(px.sum_squares(x - b) + weight * px.tv(x))
        problem.solve(max_iters=count, eps_rel=0)
        if has_gradient:
            problem.pullback(image, constants)

    peaks = [peak_bytes(cupy, partial(solve_once, each)) for each in (False, True)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pooled = peak_bytes(
        cupy, step(denoiser(cupyops.torch, x.shape, count), inputs, (0, 1), inputs[0])
    )
    peaks.append(pooled + torch.cuda.max_memory_allocated() - before)
    solving, pulling, layer = (f"{peak / image.nbytes:.2f}" for peak in peaks)
    print(f"TV, {count} iterations: a solve {solving}, with pullback {pulling}, a layer {layer}")


def report_planning(title: str, terms: Callable[..., Any]) -> None:
    """Each time is that of making a `Problem` and of 100 iterations."""
    sizes = [tuple(map(int, each)) for each in _RANDOM.integers(480, 545, (21, 2))]
    times = [milliseconds(partial(solve, terms(px.Variable(size)))) for size in sizes]
    slow = [round(each) for each in times if each > 5 * median(times)]
    print(f"{title}, 21 new sizes: median {median(times):.1f} ms. Those that compiled: {slow} ms")
    x = px.Variable((512, 512))
    times = [milliseconds(partial(solve, terms(x, weight))) for weight in _RANDOM.random(21)]
    print(f"{title}, a new weight: {median(times):.1f} ms")


def report_iteration(title: str, terms: Any, solver: str) -> None:
    """The time is that of a solve of 200 iterations, with its checks, over 200."""
    problem = px.Problem(terms)
    job = partial(problem.solve, solver, max_iters=200, eps_rel=0, device="cuda")
    print(f"{title}, an iteration: {median(milliseconds(job) for _ in range(9)) / 200:.4f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="also 1024³, which takes 56 GiB")
    is_large = parser.parse_args().large

    report_memory("TV, 512³", denoising, (512,) * 3)
    report_memory(
        "deblurring, 128×512², 31³ taps", partial(deblurring, blur(31, 31, 31)), (128, 512, 512)
    )
    report_memory("TV by ADMM, 4096²", denoising, (4096, 4096), "admm")
    report_memory("eight frames, 2048²", frames, (2048, 2048))
    report_coils("pc", lambda x: 0.1 * px.tv(x))
    report_coils("fista", lambda x: 0.1 * px.norm1(px.wavelet(x)))
    for count in (100, 10_000):
        report_gradient(count)
    if is_large:
        report_memory("TV, 1024³", denoising, (1024,) * 3)
    report_planning("TV", denoising)
    report_planning("9×9 deblurring", partial(deblurring, blur(9, 9)))
    x = px.Variable((512, 512))
    report_iteration("9×9 deblurring by ADMM, 512²", deblurring(blur(9, 9), x), "admm")
    report_iteration("the deblurring example by ADMM, 512²", CASES["deblurring"](512).terms, "admm")
    report_iteration("super-resolution by 4, 512²", upscaling(x), "pc")


if __name__ == "__main__":
    main()
