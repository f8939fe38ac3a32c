"""The peak memory of a whole job, on the host or in CuPy's pool."""

import tracemalloc
from collections.abc import Callable
from types import ModuleType

import numpy as np


def peak_bytes(xp: ModuleType, job: Callable[[], object]) -> int:
    if xp is not np:
        allocator, pool = xp.cuda.get_allocator(), xp.cuda.MemoryPool()
        xp.cuda.set_allocator(pool.malloc)  # for all threads, which `using_allocator` is not
        job()
        xp.cuda.set_allocator(allocator)
        total = int(pool.total_bytes())
        pool.free_all_blocks()  # One array that lives on would keep them all.
        return total
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
