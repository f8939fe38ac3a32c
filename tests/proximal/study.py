"""A seeded study of whether "converged" can be believed, against CVXPY. Run it as a module."""

import argparse
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from cupyops import proximal as px
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.options import SOLVERS as METHODS
from tests.proximal.judge import Judge
from tests.proximal.problems import ComplexProblem, SpecialProblem, WildProblem

SOLVERS = ("pc", "ladmm", "admm", "hqs", "cg", "fista", "mlem")
TYPES = ("float32", "float64")
PROBLEMS = {"wild": WildProblem, "special": SpecialProblem, "complex": ComplexProblem}


class Outcome(NamedTuple):
    seed: int
    solver: str
    dtype: str
    is_moderate: bool
    status: str
    iterations: int
    excess: float  # the larger of the error and the violation, each over what is promised

    @property
    def is_false(self):
        return self.status == "converged" and not self.excess <= 1


def outcomes_of(seed, solvers=SOLVERS, types=TYPES, device="cpu", problems="wild"):
    """A method that does not fit the problem is left out."""
    case = PROBLEMS[problems](seed)
    judge, problem, ends = Judge(case.terms, case.twins), px.Problem(case.terms), []
    for solver, dtype in product(solvers, types):
        if METHODS[solver].obstacle(problem._driver.model, Machine(None, dtype)):
            continue
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The solver")
            problem.solve(solver, dtype=dtype, device=device)
        ends.append((solver, dtype, problem.result, judge.assess()))
    # Judged last, since any feasible point may prove CVXPY's optimum too high.
    return [
        Outcome(seed, solver, dtype, case.is_moderate, r.status, r.iterations, judge.excess(point))
        for solver, dtype, r, point in ends
    ]


def report(outcomes):
    print("| solver | type | converged | stalled | max_iters | moderate | worst error |")
    print("|---|---|---|---|---|---|---|")
    for key in product(SOLVERS, TYPES):
        if not (these := [each for each in outcomes if (each.solver, each.dtype) == key]):
            continue
        counts = Counter(each.status for each in these)
        worst = max((each.excess for each in these if each.status == "converged"), default=0)
        cells = [*key, *[counts[status] for status in ("converged", "stalled", "max_iters")]]
        print(f"| {' | '.join(map(str, cells))} | {converged_share(these):.1%} | {worst:.2f} |")
    for each in outcomes:
        if each.is_false or each.status == "diverged":
            print("WRONG:", each)


def converged_share(outcomes):
    return np.mean([each.status == "converged" for each in outcomes if each.is_moderate])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seeds", type=int, nargs=2, default=(0, 300), help="the first and the end"
    )
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=SOLVERS)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--problems", choices=PROBLEMS, default="wild")
    options = vars(parser.parse_args())
    seeds = range(*options.pop("seeds"))
    with ProcessPoolExecutor() as workers:
        outcomes = [o for each in workers.map(partial(outcomes_of, **options), seeds) for o in each]
    report(outcomes)
    by_default = [each for each in outcomes if each.solver == SOLVERS[0]]
    is_wrong = any(each.is_false or each.status == "diverged" for each in outcomes)
    raise SystemExit(is_wrong or bool(by_default and converged_share(by_default) < 0.95))


if __name__ == "__main__":
    main()
