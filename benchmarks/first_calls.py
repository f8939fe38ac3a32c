"""What a first solve, and a graph's first call, cost, with empty caches. Run it as a module."""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import graphs
from cupyops import proximal as px


def main() -> None:
    os.environ |= {"CUPY_CACHE_IN_MEMORY": "1", "CUDA_CACHE_DISABLE": "1"}
    import cupy

    def seconds(apply: Callable[[Any], Any], vector: Any, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            apply(vector)
        cupy.cuda.runtime.deviceSynchronize()
        return time.perf_counter() - start

    from benchmarks import iterations

    for title, (name, shape) in iterations.ROWS.items():
        solve = iterations.solver(name, iterations.arrays_of(name, shape))
        print(f"{title}, the first solve: {seconds(lambda job: job(), solve, 1):.2f} s")

    random = np.random.default_rng(0)
    chain = doubled = +px.Variable((2000, 2000))
    for _ in range(50):
        kernel = random.random(random.integers(2, 6, 2))
        chain = px.conv_nofft(kernel / kernel.sum(), chain)
    for _ in range(30):
        doubled = doubled + doubled
    for name, expression, calls in (
        ("graph P", graphs.graph_p(), 10),
        ("50 stencils of random sizes", chain, 1),
        ("30 levels of y = y + y", doubled, 1),
    ):
        graph = px.CompGraph(expression)
        for direction, size in (("forward", graph.input_size), ("adjoint", graph.output_size)):
            apply, vector = getattr(graph, direction), random.random(size, "float32")
            line = f"{seconds(apply, cupy.asarray(vector), calls):.2f} s on the GPU"
            line += f", {seconds(apply, vector, calls):.2f} s on the CPU" if calls > 1 else ""
            print(f"{name}, {direction}, the first {calls}: {line}")


if __name__ == "__main__":
    main()
