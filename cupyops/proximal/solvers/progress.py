"""The record of a solve's checks, and the verdict on each."""

from dataclasses import dataclass
from math import inf, isfinite, isnan
from typing import Literal

import numpy as np

from cupyops.proximal.solvers.method import Check
from cupyops.proximal.solvers.objective import largest
from cupyops.proximal.solvers.residuals import Residual

Status = Literal["converged", "max_iters", "diverged", "stopped"]

_RUNAWAY = 1e10  # times the expected size, for unknowns that still double from check to check
_ROUNDINGS = 16  # of its operands, within which a residual that has stopped falling is done


@dataclass(frozen=True)
class Result:
    """How a solve ended. `history` has an entry for each check, in each of its arrays."""

    status: Status
    iterations: int
    infeasibility: float
    history: dict[str, np.ndarray]


class Progress:
    def __init__(self, eps_abs: float, eps_rel: float, dtype: str) -> None:
        self.can_converge = bool(eps_abs or eps_rel)
        self._tolerances = eps_abs, eps_rel
        self._rounding = _ROUNDINGS * float(np.finfo(dtype).eps)
        self._rows: list[tuple[int, float, float, float]] = []
        self._least: list[float] = []  # the least excess up to each check
        self._growth = inf

    def judge(self, iterations: int, check: Check) -> Status | None:
        residuals = [*check.primal, *check.dual]
        self._rows.append((iterations, check.objective, _worst(check.primal), _worst(check.dual)))
        runs_away = check.growth > max(_RUNAWAY, 2 * self._growth)
        self._growth = check.growth
        broken = isnan(check.objective) or not all(isfinite(r.norm + r.scale) for r in residuals)
        if runs_away or broken:
            return "diverged"
        if not self.can_converge:
            return None
        excess = max(each.excess(*self._tolerances) for each in residuals)
        self._least.append(min([excess, *self._least[-1:]]))
        if len(self._least) > 2 and self._least[-1] > 0.9 * self._least[len(self._least) // 2 - 1]:
            excess = max(each.excess(*self._tolerances, self._rounding) for each in residuals)
        return "converged" if excess <= 1 and isfinite(check.objective) else None

    @property
    def history(self) -> dict[str, np.ndarray]:
        iteration, objective, primal, dual = np.array(self._rows, float).reshape(-1, 4).T
        return {
            "iteration": iteration.astype(int),
            "objective": objective,
            "primal_residual": primal,
            "dual_residual": dual,
        }


def _worst(residuals: list[Residual]) -> float:
    """The largest of them, each relative to its scale."""
    return largest([each.excess(0, 1) for each in residuals])
