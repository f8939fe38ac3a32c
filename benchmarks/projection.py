"""CT projection there and back, filtered backprojection, and an iteration of TV."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np

import cupyops as co
from benchmarks.case import Case, Contender, import_peer
from benchmarks.report import OURS
from cupyops import proximal as px

TURN = np.arange(720) * np.pi / 360
ITERATIONS = 6

astra = import_peer("astra")


def cases() -> Iterator[Case]:
    parallel = co.Scan.parallel((512, 512), TURN / 2, 768)
    fan = co.Scan.fan((512, 512), TURN, 768, 1024, 1024, spacing=2)
    yield from _cases("parallel, 512²", (512, 512), parallel, {})
    yield from _cases("parallel, 32×512²", (32, 512, 512), parallel, {})
    yield from _cases("fan, 32×512²", (32, 512, 512), fan, {})
    for side, angles in ((256, TURN[::2]), (512, TURN)):
        shape, detector, distance = (side,) * 3, (side, side * 3 // 2), 2 * side
        scan = co.Scan.cone(shape, angles, detector, distance, distance, spacing=2)
        peers = _astra(shape, angles, detector, distance) if astra else {}
        yield from _cases(f"cone, {side}³", shape, scan, peers)
    yield _tv_case(co.project(_noise(shape), scan), shape, scan)


def _noise(shape: tuple[int, ...]) -> Any:
    return cupy.random.default_rng(0).random(shape, "float32")


def _cases(
    name: str, shape: tuple[int, ...], scan: co.Scan, peers: dict[Any, Contender]
) -> Iterator[Case]:
    def call(function: Any, source: Any, dtype: str) -> list[Any]:
        return [function(source.astype(dtype, copy=False), scan)]

    x = _noise(shape)
    y = co.project(x, scan)
    for function, source in ((co.project, x), (co.backproject, y), (co.fbp, y)):
        contenders: dict[str, Contender] = {OURS: partial(call, function, source, "float32")}
        if function in peers:
            contenders["ASTRA"] = peers[function]
        yield Case(
            f"{name}, {function.__name__}",
            contenders,
            partial(call, function, source, "float64"),
            1e-4,
            x.nbytes,
            x.nbytes + y.nbytes,
            checks_peers=False,  # ASTRA's weights have 9 bits, and it goes back by another method.
        )


def _astra(
    shape: tuple[int, ...], angles: Any, detector: tuple[int, int], distance: float
) -> dict[Any, Contender]:
    """ASTRA on arrays that are already on the GPU, in its own order of axes."""
    geometry = astra.create_proj_geom("cone", 2, 2, *detector, angles, distance, distance)
    projector = astra.create_projector("cuda3d", geometry, astra.create_vol_geom(*shape))
    x, y = _noise(shape), _noise((detector[0], len(angles), detector[1]))
    there, back = cupy.empty_like(y), cupy.empty_like(x)
    return {
        co.project: lambda: [astra.projector3d.direct_FP(projector, x, out=there)],
        co.backproject: lambda: [astra.projector3d.direct_BP(projector, y, out=back)],
    }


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
