"""Learns, from check to check, how far each unknown and each multiplier has to go.

The error bounds of these methods are least if each block's step is in proportion to its distance
from the optimum. That is not known, so its latest move stands in for it. Only the ratios between
the distances count. The formulas are graphs, so that the steps adapt on the device.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from cupyops.compiler.graph.formulas import clipped, either, exp, larger, largest, log, ratio, where
from cupyops.compiler.graph.node import Operand
from cupyops.proximal.solvers.residuals import Residual

Distances = Mapping[Hashable, Operand]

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
    """Return whether it is time for an update."""
    return since_last >= max(_FEWEST_ITERATIONS, _LEAST_SHARE * iterations)


def updated(distances: Distances, first: Distances, moves: Distances) -> Distances:
    """Return the next distances, given the first ones and how far each block has gone since."""
    ratios = {key: moves[key] / distance for key, distance in distances.items()}
    most = largest(ratios.values())
    shares = {key: where(most, larger(each / most, 1 / _WIDEST), 1) for key, each in ratios.items()}
    moved = {key: distances[key] * exp(_WEIGHT * log(share)) for key, share in shares.items()}
    top = largest(moved[key] / first[key] for key in first)
    return {key: larger(moved[key] / top, first[key] / _RANGE) for key in first}


def lean(
    primal: Sequence[Residual], dual: Sequence[Residual], only_dual_is_left: Operand
) -> Operand:
    """Return a factor for the multipliers' moves, which is 1 unless one kind of residual leads.

    Where the iterates circle, as in a linear programme, a longer step makes a longer move. By the
    moves alone, the steps would then run apart.
    """
    first, second = (largest(ratio(r.norm, r.operands) for r in each) for each in (primal, dual))
    quotient = either(ratio(first, second), 1)
    return quotient / clipped(quotient, 1 / _LEAN, _LEAN) / where(only_dual_is_left, _PUSH, 1)
