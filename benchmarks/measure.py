"""Times a call on the GPU, and finds its peak memory."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import torch

_ROUNDS = 9
_SLOW_ROUNDS = 3  # of a call that takes over five times a round's usual time
_ROUND_SECONDS = 0.02
_MOST_CALLS = 100  # a round, which keeps its launches within the driver's queue
_CYCLES_PER_SECOND = 2e9


class Measurement(NamedTuple):
    """Medians over rounds of back-to-back calls, in milliseconds for one call."""

    wall_ms: float
    device_ms: float | None
    spread: float  # of the wall times: the interquartile range over the median
    peak_bytes: int


def measure(
    call: Callable[[], Sequence[Any]], repeats: int = 1, queued: bool = True
) -> Measurement:
    """`call` does its job `repeats` times. Unless all its launches can be `queued` at once, the
    device's time cannot be told from the host's."""
    once = _wall(call, 1)
    if not (is_slow := once > 5 * _ROUND_SECONDS and _wall(call, 1) > 5 * _ROUND_SECONDS):
        _wall(call, 1)
        once = _wall(call, 2)
    calls = min(max(round(_ROUND_SECONDS / once), 1), _MOST_CALLS)
    rounds = _SLOW_ROUNDS if is_slow else _ROUNDS
    low, wall, high = statistics.quantiles(_wall(call, calls) for _ in range(rounds))
    to_ms = 1e3 / repeats
    device = (
        statistics.median(_device(call, calls, wall) for _ in range(3)) * to_ms if queued else None
    )
    return Measurement(wall * to_ms, device, (high - low) / wall, _peak_bytes(call))


def copy_rate() -> float:
    """Bytes read and written a second by a large copy: the limit of any pass over memory."""
    source = torch.rand(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / measure(lambda: [target.copy_(source)]).wall_ms * 1e3


def _wall(call: Callable[[], Sequence[Any]], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    for result in call():
        if hasattr(result, "block_until_ready"):  # JAX may not have queued its work yet
            result.block_until_ready()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def _device(call: Callable[[], object], calls: int, wall: float) -> float:
    """The GPU is kept busy until every call is queued, so the host's time does not count."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(1.5 * calls * wall * _CYCLES_PER_SECOND))
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def _peak_bytes(call: Callable[[], object]) -> int:
    """What one call allocates, its outputs included, from torch and from CuPy."""
    pool = cupy.cuda.MemoryPool()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with cupy.cuda.using_allocator(pool.malloc):
        call()
    torch.cuda.synchronize()
    return int(torch.cuda.max_memory_allocated() - before + pool.total_bytes())
