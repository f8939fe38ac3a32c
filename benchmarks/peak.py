"""The peak memory of a whole job, on the host or in CuPy's pool."""

import tracemalloc
from collections.abc import Callable
from types import ModuleType

import numpy as np


def peak_bytes(xp: ModuleType, job: Callable[[], object]) -> int:
    if xp is not np:
        xp.cuda.set_allocator((pool := xp.cuda.MemoryPool()).malloc)
        job()
        return int(pool.total_bytes())
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
