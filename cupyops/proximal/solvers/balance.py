"""Learns, from check to check, how far each unknown and each multiplier has to go."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from cupyops.proximal.solvers.residuals import Residual

_WEIGHT = 0.6  # of the latest moves, against all that came before
_WIDEST = 100  # the most by which one set of moves can tell two blocks apart
_RANGE = 1e12  # the same for all of them together
_LEAN = 10  # the most by which one kind of residual can exceed the other and not count
_PUSH = 20  # towards longer steps for the variables, once the primal residuals are small enough

# Updates become rare, so that the steps stand still for ever longer and the method converges.
_FEWEST_ITERATIONS = 10
_LEAST_SHARE = 0.15  # of the iterations so far


class Hints(NamedTuple):
    """What the estimate of a solve's error shows about its steps."""

    wants_longer_steps: bool = False  # only the slopes' imbalance is left
    is_at_rounding: bool = False


def is_due(iterations: int, since_last: int) -> bool:
    """Whether it is time for an update."""
    return since_last >= max(_FEWEST_ITERATIONS, _LEAST_SHARE * iterations)


class Balance:
    """The error bounds of these methods are least if each block's step is in proportion to its
    distance from the optimum. That is not known, so its latest move stands in for it. Only the
    ratios between the `distances` count."""

    def __init__(self, distances: Mapping[Hashable, float]) -> None:
        self.distances = dict(distances)
        self._first = dict(distances)

    def update(self, moves: Mapping[Hashable, float]) -> None:
        """`moves` has how far each block went since the last update."""
        ratios = {key: moves[key] / distance for key, distance in self.distances.items()}
        if not (largest := max(ratios.values(), default=0)):
            return
        for key, ratio in ratios.items():
            self.distances[key] *= max(ratio / largest, 1 / _WIDEST) ** _WEIGHT
        top = max(self.distances[key] / first for key, first in self._first.items())
        for key, first in self._first.items():
            self.distances[key] = max(self.distances[key] / top, first / _RANGE)


def lean(primal: Sequence[Residual], dual: Sequence[Residual], only_dual_is_left: bool) -> float:
    """A factor for the multipliers' moves, which is 1 unless one kind of residual is far ahead.

    Where the iterates circle, as in a linear programme, a longer step makes a longer move. By the
    moves alone, the steps would then run apart.
    """
    first, second = (
        max((r.norm / r.operands for r in each if r.operands), default=0) for each in (primal, dual)
    )
    ratio = first / second if first and second else 1
    factor = ratio / min(max(ratio, 1 / _LEAN), _LEAN)
    return factor / _PUSH if only_dual_is_left else factor
