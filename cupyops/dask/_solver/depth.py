"""Chooses how many iterations a round runs: wider halos cost work, and save exchanges."""

from math import prod
from typing import NamedTuple

from cupyops.dask._solver.grid import Extent, Grid
from cupyops.runtime import checks
from cupyops.runtime.kernel import ceil_div


class Costs(NamedTuple):
    """Those of a round on one chunk, beyond its iterations."""

    copies: float  # of its state into the window and back, in iterations
    tasks: float  # of its tasks, in elements of one iteration


ON_CPU, ON_GPU, THROUGH_HOST = Costs(1, 2**17), Costs(4, 2**28), Costs(100, 2**28)

_MOST_GROWTH = 2  # of a window over its chunk, unless it is small or the halo is the narrowest
_WASTEFUL = 8
_SMALL = 2**-3  # of `Costs.tasks`


class Depth(NamedTuple):
    """The halos last for so many `turns`. A check's sums take one, and any other round `spare`."""

    turns: int
    spare: int

    def rounds(self, iterations: int) -> list[int]:
        """Return the iterations of each round, of which the last ends in a check."""
        last, most = min(iterations, self.turns - 1), self.turns - self.spare
        before = iterations - last
        return [min(most, before - done) for done in range(0, before, most)] + [last]


def chosen(grid: Grid, extent: Extent, run: int, spare: int, costs: Costs, workers: int) -> Depth:
    """Return the fastest depth for `run` iterations from check to check, on such a variable.

    One scheduler hands out all the tasks, so each costs every worker its time.
    """
    chunk, times = _largest(grid, extent), dict[Depth, float]()
    for turns in sorted({ceil_div(run, count) + 1 for count in range(1, run + 1)}):
        window, depth = _largest(grid.with_halos(turns), extent), Depth(turns, spare)
        if times and window > max(_MOST_GROWTH * chunk, _SMALL * costs.tasks):
            break
        times[depth] = run * window + len(depth.rounds(run)) * (
            costs.copies * window + workers * costs.tasks
        )
    best = min(times, key=times.__getitem__)
    window = _largest(grid.with_halos(best.turns), extent)
    if window > max(_WASTEFUL * chunk, costs.tasks):
        checks.warn(
            f"The operators reach so far that a chunk with its halo is {window / chunk:.0f} times "
            "as large as without, and as slow. Use larger chunks."
        )
    return best


def _largest(grid: Grid, extent: Extent) -> int:
    """Return the elements of an array in the largest window."""
    position = tuple(
        max(range(cut.count), key=lambda i: sum(map(len, cut.points[i]))) for cut in grid.cuts
    )
    return prod(grid.shape(position, extent))
