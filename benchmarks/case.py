"""A benchmark case: one job, done by us and by the peers."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from benchmarks.measure import measure
from benchmarks.report import OURS

# Does the job, and returns its results as DLPack arrays.
Contender = Callable[[], Sequence[Any]]


class Case(NamedTuple):
    name: str
    contenders: dict[str, Contender]
    reference: Contender  # what every contender must agree with before it is timed
    tolerance: float  # relative to the norm of each result
    image_bytes: int
    least_bytes: int  # that any implementation must read and write
    series: str = ""  # the cases of a series are summed up by their geometric mean
    repeats: int = 1  # of the job, in one call of a contender
    queued: bool = True  # False if a call makes too many launches to queue them all
    checks_peers: bool = True  # False where a peer is known to compute something else
    column: str = ""  # if given, the cases of one name share a row of speed-ups


def import_peer(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"Leaving out {name}: {error}")
        return None


def fastest(contenders: Iterable[Contender]) -> Contender:
    return min(contenders, key=lambda call: measure(call).wall_ms)


def step(
    function: Callable[..., Tensor],
    inputs: Sequence[Any],
    wrt: Sequence[int],
    upstream: Tensor | None = None,
) -> Contender:
    """The function's result, and through autograd the gradients of the inputs in `wrt`."""
    if not wrt:
        return torch.no_grad()(lambda: [function(*inputs)])
    inputs = [each.detach().requires_grad_() if i in wrt else each for i, each in enumerate(inputs)]
    leaves = [inputs[i] for i in wrt]

    def train() -> list[Any]:
        result = function(*inputs)
        result.backward(upstream)
        results = [result.detach(), *[leaf.grad for leaf in leaves]]
        for leaf in leaves:
            leaf.grad = None
        return results

    return train


def run(case: Case, copy_rate: float) -> dict[str, Any]:
    expected = [from_dlpack(array).double() for array in case.reference()]
    for name in case.contenders if case.checks_peers else [OURS]:
        for array, right in zip(case.contenders[name](), expected, strict=True):
            error = float((from_dlpack(array).to(right.device) - right).norm() / right.norm())
            if not error <= case.tolerance:
                raise AssertionError(f"{case.name}: {name} is off by {error:.2g} of the norm")
    del expected
    return {
        "name": case.name,
        "series": case.series,
        **({"column": case.column} if case.column else {}),
        "image_bytes": case.image_bytes,
        "limit_ms": case.least_bytes / copy_rate * 1e3,
        "contenders": {
            name: measure(call, case.repeats, case.queued)._asdict()
            for name, call in case.contenders.items()
        },
    }
