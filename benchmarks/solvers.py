"""Each solver's iterations and time to come within 1e-3 of the optimum. Run it as a module."""

import argparse
import importlib
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from statistics import median
from types import ModuleType
from typing import Any

from skimage import data

from benchmarks.case import import_peer
from benchmarks.peak import peak_bytes
from cupyops import proximal as px
from examples.inverse_problems import CASES, noisy, square

SOLVERS = ("pc", "ladmm", "admm", "hqs")
WITHIN = 1e-3
TV_WEIGHT = 0.2

# The peer does not choose its steps, so it gets the best of these, and that search is not timed.
PEER_TAUS = (0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.3)
PEER_ITERATIONS = 400


def milliseconds(job: Callable[[], object]) -> float:
    """The job ends by reading from the device."""
    return 1e3 * median(timeit.repeat(job, number=1, repeat=5))


def report(name: str, terms: Any, device: str) -> float:
    """Print a row of the table, and return the optimum."""
    problem = px.Problem(terms)
    optimum = problem.solve(device=device, dtype="float64", eps_rel=1e-6)
    cells = []
    for solver in SOLVERS:
        problem.solve(solver, device=device)
        assert problem.result
        history = problem.result.history
        errors = abs(history["objective"] / optimum - 1)
        if not (near := history["iteration"][errors <= WITHIN]).size:
            cells.append(f"only {errors.min():.0e}")
            continue
        solve = partial(problem.solve, solver, device=device)
        first, whole = milliseconds(partial(solve, max_iters=int(near[0]))), milliseconds(solve)
        end = f"{history['iteration'][-1]} in {whole:,.1f} ms, {errors[-1]:.0e}"
        cells.append(f"{near[0]} in {first:,.1f} ms; {end}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return optimum


def report_peer(xp: ModuleType, image: Any, optimum: float) -> None:
    if not (pyproximal := import_peer("pyproximal")):
        return
    pylops, x = importlib.import_module("pylops"), px.Variable(image.shape)
    ours = px.sum_squares(x - image) + TV_WEIGHT * px.tv(x)
    parts = (
        pyproximal.L2(b=image.ravel(), sigma=2),
        pyproximal.L21(2, sigma=TV_WEIGHT),
        pylops.Gradient(image.shape, kind="forward", dtype=image.dtype),
    )

    def solve(tau: float, count: int, callback: Any = None) -> float:
        start = xp.zeros(image.size, image.dtype)
        result = pyproximal.optimization.primaldual.PrimalDual(
            *parts, start, tau, 1 / (8 * tau), niter=count, callback=callback
        )
        return float(result[0])

    def iterations_with(tau: float) -> int:
        errors: list[float] = []

        def record(iterate: Any) -> None:
            if not errors or errors[-1] > WITHIN:
                x.value = iterate.reshape(image.shape)
                errors.append(abs(sum(term.value for term in ours) / optimum - 1))

        solve(tau, PEER_ITERATIONS, record)
        return len(errors)

    count, tau = min((iterations_with(tau), tau) for tau in PEER_TAUS)
    if count == PEER_ITERATIONS:
        raise RuntimeError(f"PyProximal did not reach the optimum in {count} iterations.")
    elapsed = milliseconds(partial(solve, tau, count))
    print(f"PyProximal on TV denoising, at its best tau of {tau}: {count} in {elapsed:,.1f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="in float32, at 512², not 128²")
    warnings.filterwarnings("ignore", "The solver")  # of the solves that are cut short
    gpu = parser.parse_args().gpu
    device, side, dtype = ("cuda", 512, "float32") if gpu else ("cpu", 128, "float64")
    xp = importlib.import_module("cupy" if gpu else "numpy")

    print(f"| problem | {' | '.join(SOLVERS)} |\n|{'---|' * (1 + len(SOLVERS))}")
    for name, case in CASES.items():
        report(name, case(side).terms, device)
    image = xp.asarray(noisy(square(data.camera(), side), 0.1), dtype)
    x = px.Variable(image.shape)
    terms = px.sum_squares(x - image) + TV_WEIGHT * px.tv(x)
    report_peer(xp, image, report("tv_denoising", terms, device))

    def peak(solver: str, count: int, eps_rel: float = 0) -> float:
        def solve_anew() -> None:
            px.Problem(terms).solve(solver, max_iters=count, eps_rel=eps_rel)

        return float(round(peak_bytes(xp, solve_anew) / image.nbytes, 1))

    for solver in SOLVERS:
        counts = (2, 20) if solver == "hqs" else (500, 5000)
        peak(solver, counts[0])
        peaks = tuple(peak(solver, count) for count in counts)
        print(
            f"{solver} on TV denoising: peaks of {peaks} images in {counts} iterations, and of "
            f"{peak(solver, counts[1] // 5, eps_rel=1e-12)} with a tolerance that it cannot reach."
        )


if __name__ == "__main__":
    main()
