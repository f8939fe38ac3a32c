"""The peak memory of the bilateral filter's NumPy definition, as its window grows. Needs no GPU."""

import tracemalloc

import numpy as np

import cupyops as co


def main() -> None:
    x, guide = np.random.default_rng(0).random((2, 1, 1, 64, 64, 64), np.float32)
    tracemalloc.start()
    for radius in (2, 5, 12):
        tracemalloc.reset_peak()
        co.joint_bilateral(x, guide, 1.0, 0.3, radius=radius)
        forward = tracemalloc.get_traced_memory()[1] / x.nbytes
        co.vjp(co.joint_bilateral, x, guide, 1.0, 0.3, radius=radius, wrt=(0, 1, 2, 3))[1](x)
        train = tracemalloc.get_traced_memory()[1] / x.nbytes
        print(f"64³, radius {radius}: {forward:.1f} volumes forward, {train:.1f} with gradients")


if __name__ == "__main__":
    main()
