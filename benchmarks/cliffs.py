"""Each operator's cost on awkward inputs, over its cost on a tuned one. Run it as a module."""

import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import cupy

import cupyops as co
from benchmarks.peak import peak_bytes
from cupyops.runtime.spec import numpy_dtype

CLIFF = 2
FUNCTIONS = (
    co.joint_bilateral,
    co.bilateral,
    co.mode_seeking_loss,
    co.ssim,
    co.l1_ssim_loss,
    co.ms_ssim,
    co.resize,
)


class Input(NamedTuple):
    shape: tuple[int, ...] = (8, 3, 1024, 1024)
    dtype: str = "float32"
    layout: str = "NCHW"
    offset: int = 0  # in elements, from aligned memory
    window: int = 11

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[2:] if self.layout == "NCHW" else self.shape[1:-1]


TUNED, LARGE = Input(), Input((8, 3, 3200, 3277))
INPUTS = {
    "odd width": Input((8, 3, 1024, 1021)),
    "unaligned": Input(offset=1),
    **{f"NHWC, C = {c}": Input((24 // c, 1024, 1024, c), layout="NHWC") for c in range(1, 6)},
    "planes of 32²": Input((8192, 3, 32, 32)),
    "planes of 16²": Input((32768, 3, 16, 16)),
    "planes of 8²": Input((131072, 3, 8, 8)),
    **{name: Input(dtype=name) for name in ("float64", "float16", "bfloat16", "uint8", "int16")},
    **{f"window {n}": Input(window=n) for n in (3, 5, 7, 21, 33, 35, 45, 63)},
    "ten times the pixels": LARGE,
}


def arguments(function: Callable[..., Any], case: Input) -> tuple[list[Any], dict[str, Any], float]:
    """Also the work: taps for a filter, and otherwise bytes. It is 0 if the case does not apply."""
    size, top = prod(case.shape), 1 if "float" in case.dtype else 255
    flat = [top * cupy.random.random(case.offset + size, "float32") for _ in range(2)]
    x, y = (a.astype(numpy_dtype(case.dtype))[case.offset :].reshape(case.shape) for a in flat)
    options: dict[str, Any] = {"layout": case.layout}
    nbytes = x.nbytes if case.window == TUNED.window else 0
    if function is co.resize:
        return [x], options | {"scale_factor": 0.5, "mode": "bicubic"}, nbytes
    if function is co.mode_seeking_loss:
        return [x, y, *cupy.random.random((2, len(x), 8), "float32")], {}, nbytes
    if function in (co.bilateral, co.joint_bilateral):
        images = [x, y] if function is co.joint_bilateral else [x]
        options["radius"] = case.window // 2
        return [*images, 2.0, 0.3 * top], options, size * case.window**2
    options |= {"window": case.window, "data_range": top}
    fits = function is not co.ms_ssim or min(case.sides) > 16 * (case.window - 1)
    return [x, y], options, size * case.window if fits else 0


def jobs(function: Callable[..., Any], case: Input) -> tuple[list[Callable[[], object]], float]:
    """The forward pass, and for floats that with the first image's gradient."""
    inputs, options, work = arguments(function, case)

    def train() -> object:
        result, pullback = co.vjp(function, *inputs, **options)
        return pullback(result)

    calls: list[Callable[[], object]] = [partial(function, *inputs, **options)]
    if "float" in case.dtype:
        calls.append(train)
    return calls if work else [], work


def compile_for(pair: tuple[Callable[..., Any], Input]) -> None:
    for job in jobs(*pair)[0]:
        job()


def seconds(job: Callable[[], object]) -> float:
    def five_times() -> None:
        for _ in range(5):
            job()
        cupy.cuda.runtime.deviceSynchronize()

    return min(timeit.repeat(five_times, number=1, repeat=3))


def costs(function: Callable[..., Any], case: Input) -> list[float]:
    calls, work = jobs(function, case)
    return [seconds(job) / work for job in calls]


def cell(values: list[float], tuned: list[float]) -> str:
    ratios = [a / b for a, b in zip(values, tuned, strict=False)]
    return "; ".join(f"**{r:.1f}**" if r > CLIFF else f"{r:.1f}" for r in ratios)


def main() -> None:
    with ThreadPoolExecutor(16) as compilers:
        cases = [case for case in (TUNED, *INPUTS.values()) if case != LARGE]
        list(compilers.map(compile_for, product(FUNCTIONS, cases)))
    print(f"| input | {' | '.join(f'`{f.__name__}`' for f in FUNCTIONS)} |")
    print("|" + "---|" * (1 + len(FUNCTIONS)))
    tuned = {function: costs(function, TUNED) for function in FUNCTIONS}
    for title, case in INPUTS.items():
        cells = [cell(costs(function, case), tuned[function]) for function in FUNCTIONS]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)

    def peak(function: Callable[..., Any], case: Input) -> list[float]:
        (_, train), work = jobs(function, case)
        return [peak_bytes(cupy, train) / work]

    cells = [cell(peak(function, LARGE), peak(function, TUNED)) for function in FUNCTIONS]
    print(f"| the same, memory of training | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
