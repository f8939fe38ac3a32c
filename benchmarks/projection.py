"""CT projection there and back, filtered backprojection, and an iteration of TV."""

from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

import cupyops as co
from benchmarks.case import Case
from benchmarks.report import OURS
from cupyops import proximal as px

TURN = np.arange(720) * np.pi / 360
ITERATIONS = 6

SCANS = {
    "parallel, 512²": ((512, 512), co.Scan.parallel((512, 512), TURN / 2, 768)),
    "parallel, 32×512²": ((32, 512, 512), co.Scan.parallel((512, 512), TURN / 2, 768)),
    "fan, 32×512²": ((32, 512, 512), co.Scan.fan((512, 512), TURN, 768, 1024, 1024, spacing=2)),
    "cone, 256³": (
        (256,) * 3,
        co.Scan.cone((256,) * 3, TURN[::2], (256, 384), 512, 512, spacing=2),
    ),
    "cone, 512³": ((512,) * 3, co.Scan.cone((512,) * 3, TURN, (512, 768), 1024, 1024, spacing=2)),
}


def cases() -> Iterator[Case]:
    for name, (shape, scan) in SCANS.items():
        x = cupy.random.default_rng(0).random(shape, "float32")
        y = co.project(x, scan)
        for function, source in ((co.project, x), (co.backproject, y), (co.fbp, y)):
            yield _case(f"{name}, {function.__name__}", function, source, scan, x.nbytes, y.nbytes)
    yield _tv_case(y, shape, scan)


def _case(
    name: str, function: Callable[..., Any], source: Any, scan: co.Scan, volume: int, sinogram: int
) -> Case:
    return Case(
        name,
        {OURS: lambda: [function(source, scan)]},
        lambda: [function(source.astype("float64"), scan)],
        1e-4,
        volume,
        volume + sinogram,
    )


def _tv_case(y: Any, shape: tuple[int, ...], scan: co.Scan) -> Case:
    """The time includes making the problem, and the solve's start, check and end."""

    def solve(dtype: str) -> list[Any]:
        x = px.Variable(shape)
        problem = px.Problem(px.sum_squares(px.project(x, scan) - y) + px.tv(x))
        problem.solve(max_iters=ITERATIONS, eps_rel=0, dtype=dtype)
        return [x.value]

    return Case(
        "cone, 512³, an iteration of TV",
        {OURS: lambda: solve("float32")},
        lambda: solve("float64"),
        1e-4,
        4 * int(np.prod(shape)),
        y.nbytes,
        repeats=ITERATIONS,
        queued=False,
    )
