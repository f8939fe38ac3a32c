"""The record of a solve's checks, and the verdict on each."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import inf, isfinite, isnan
from typing import Literal

import numpy as np

from cupyops.proximal.solvers import options
from cupyops.proximal.solvers.balance import Hints
from cupyops.proximal.solvers.gap import Gap
from cupyops.proximal.solvers.method import Check, Method
from cupyops.proximal.solvers.objective import largest
from cupyops.proximal.solvers.pack import Key
from cupyops.proximal.solvers.residuals import Residual
from cupyops.proximal.solvers.tolerance import Tolerance
from cupyops.runtime.aliases import Array

Status = Literal["converged", "stalled", "max_iters", "diverged", "stopped"]

_RUNAWAY = 1e10  # times the expected size, for unknowns that still double from check to check

# The shares of the promise that an estimated error must be within: at once, or at two checks in a
# row. The rest is a margin for the estimate.
_SURE, _ENOUGH = 0.1, 0.5

_FEWEST_CHECKS = 20  # before a solve can have stalled, since its steps need some to adapt
_GAIN = 0.9  # by which the error must fall to count as falling


@dataclass(frozen=True)
class Result:
    """How a solve ended. `history` has an entry for each check, in each of its arrays."""

    status: Status
    iterations: int
    infeasibility: float
    history: dict[str, np.ndarray]


class Progress:
    def __init__(
        self, method: Method, first: Mapping[Key, Array], stopping: options.Stopping
    ) -> None:
        """Watch a method, which has started from the values in `first`."""
        self._stopping, self.can_converge = stopping, stopping.can_converge
        self.tolerance = Tolerance(method, first, stopping.eps_rel)
        self.hints = Hints()  # from the latest check
        self._method, self._eps_abs, self._eps_rel = method, stopping.eps_abs, stopping.eps_rel
        self._rows: list[tuple[int, float, float, float]] = []
        self._errors: list[float] = []  # of the checks that fell short, over what is allowed
        self._was_near = False
        self._growth = inf

    def checks(self) -> Iterator[tuple[Check | None, Status | None]]:
        """Iterate until the end. Yield each check with its verdict, and None before each run."""
        method = self._method
        for count in self._stopping.runs():
            yield None, None
            with np.errstate(all="ignore"):  # a check reports what is not finite
                method.advance(count - 1)
                checked = method.check(may_restart=self.can_converge)
                latest = method.judged(checked)
                is_exhausted = self.can_converge and method.is_exhausted
                is_last = is_exhausted or method.iterations == self._stopping.max_iters
                if not (status := self.judge(latest, is_last)) and not is_last:
                    method.review(checked, self.hints)
            yield latest, status
            if status or is_last:
                return

    def judge(self, check: Check, is_last: bool) -> Status | None:
        """Record a check, and return the status if it ends the solve."""
        residuals = [*check.primal, *check.dual]
        worst = _worst(check.primal), _worst(check.dual)
        self._rows.append((check.iterations, check.objective, *worst))
        runs_away = check.growth > max(_RUNAWAY, 2 * self._growth)
        self._growth = check.growth
        broken = isnan(check.objective) or not all(isfinite(r.norm + r.scale) for r in residuals)
        if runs_away or broken:
            return "diverged"
        if not (self.can_converge and isfinite(check.objective)):
            return None

        # A denoiser has no objective, so there only the residuals count.
        has_denoiser, gap = self._method.model.has_denoiser, Gap(self._method, check)
        error = max(each.excess(self._eps_abs, self._eps_rel) for each in residuals)
        if error <= 1 and (self._eps_abs or has_denoiser):
            return "converged"
        is_dual = False
        if self._eps_rel and not has_denoiser:
            error, primal = self.tolerance.error(check, gap)
            is_dual = primal <= _SURE and error > _ENOUGH
            is_steady, self._was_near = is_last or self._was_near, error <= _ENOUGH
            if error <= (_ENOUGH if is_steady else _SURE):
                error = self.tolerance.confirmed(error, check, gap)
                if error <= _ENOUGH:
                    return "converged"
        self.hints = Hints(is_dual, error > _ENOUGH and gap.is_at_rounding)
        if error > _ENOUGH and self._has_stalled(error):
            return "converged" if has_denoiser else "stalled"
        return None

    def trouble(self, result: Result, other_solver: Callable[[Method], str | None]) -> str | None:
        """Return the end of a warning that opens with the solver's name, if one is called for."""
        method, after = self._method, f"after {result.iterations} iterations"
        if result.status == "diverged":
            return (
                f"diverged {after}. The cause may be steps given by hand, an objective with no "
                "minimum, or a wrong adjoint or proximal step in a part of your own."
            )
        if result.status == "stalled" and not self.hints.is_at_rounding:
            return (
                f"stalled {after}: a tighter penalty no longer helps, and it cannot show that the "
                'result is within its tolerance. Try "pc" or "admm", or a larger max_inner_iters.'
            )
        if result.status == "stalled":
            wider = 'dtype="float64", ' if method.machine.dtype == "float32" else ""
            return (
                f"stalled {after}: in {method.machine.dtype} it gets no nearer to its tolerance. "
                f"Try {wider}subtracting an offset from the data, weights that are closer "
                "together, or a larger eps_rel."
            )
        if result.status != "max_iters" or not self.can_converge or method.model.has_denoiser:
            return None
        limit = "rho_max" if method.is_exhausted else "max_iters"
        missed = (
            f" A constraint is missed by {result.infeasibility:.3g}, so check that all can be met."
        )
        other = other_solver(method)
        instead = f', or try another solver, such as "{other}"' if other else ""
        return (
            f"reached {limit} {after}, short of its tolerance. Raise {limit}{instead}."
            f"{missed if result.infeasibility else ''}"
        )

    def _has_stalled(self, error: float) -> bool:
        errors = self._errors
        errors.append(error)
        if self._method.only_shortens_steps and self.hints.wants_longer_steps:
            return len(errors) > 1 and error >= _GAIN * errors[-2]
        if len(errors) < _FEWEST_CHECKS or not self.hints.is_at_rounding:
            return False
        half = len(errors) // 2
        return min(errors[half:]) >= _GAIN * min(errors[:half])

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
    """Return the largest residual, relative to its own scale."""
    return largest([each.excess(0, 1) for each in residuals])
