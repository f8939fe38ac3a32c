"""The mean of a solve's latest states, from which it may restart.

With little curvature the iterates circle the optimum, and in float32 they jitter around it. Their
mean lies nearer in both cases. See Applegate et al., "Faster first-order primal-dual methods for
linear programming using restarts and sharpness" (2023).
"""

from collections.abc import Callable, Mapping

import numpy as np

from cupyops.proximal.solvers.engine import Checked
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.numbers import Numbers
from cupyops.proximal.solvers.pack import Key
from cupyops.runtime.aliases import Array

_FEWEST_STATES = 3
# Shares of the iterations so far: before a mean is tried, and before it is given up.
_SHORTEST, _LONGEST = 0.1, 0.35


class Restarts:
    """Keeps the mean of the states at checks. What circles faster than that dies out by itself."""

    def __init__(self, machine: Machine, numbers: Numbers) -> None:
        self._machine, self._numbers = machine, numbers
        self._total: Array = None
        self._count = self._first = 0

    def better_of(
        self, checked: Checked, check_from: Callable[[Array], Checked], iterations: int
    ) -> Checked:
        """Return `checked`, or the same iteration from the mean if that ends nearer rest."""
        try:
            return self._tried(checked, check_from, iterations)
        except MemoryError:  # They only save time, so a solve that fills the GPU goes on without.
            self._total, self._count = None, 0
            return checked

    def _tried(
        self, checked: Checked, check_from: Callable[[Array], Checked], iterations: int
    ) -> Checked:
        self._add(checked.state)
        if not self._count:
            self._first = iterations
        self._count += 1
        age = iterations - self._first
        if self._count < _FEWEST_STATES or age < _SHORTEST * iterations:
            return checked
        trial = check_from(self._mean())
        is_better = self._unrest(trial) < self._unrest(checked)
        if is_better or age >= _LONGEST * iterations:
            self._total, self._count = None, 0
        return trial if is_better else checked

    def _add(self, state: Array) -> None:
        if self._count:
            self._total += state
        else:
            self._total = state.astype("float64")

    def _mean(self) -> Array:
        return np.divide(self._total, self._count, out=self._machine.empty(self._total.size))

    def _unrest(self, checked: Checked) -> float:
        """Return the square of the next move, in the norm that the steps define."""
        weights = {"misfit": "rho", "imbalance": "step"}
        totals: Mapping[Key, float] = checked.totals
        return sum(
            self._numbers[weights[name], block] * square
            for (name, block), square in totals.items()
            if name in weights
        )
