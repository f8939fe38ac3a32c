"""The problems of a batch, which share their launches but end one by one."""

import numpy as np

from cupyops.proximal.solvers.machine import Machine
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array


class Items:
    """Tracks which problems of a batch have ended.

    One that has ended goes on with the rest, so its arrays are kept aside as they were.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine, self._is_judged = machine, False
        self._excess = np.ones(machine.batch or 1)  # the latest, or that with which it ended
        self._kept: list[int] = []
        self.just_ended: list[int] = []

    def judge(self, excess: Array) -> bool:
        """Read by how much each exceeds its tolerance, and return whether all have ended."""
        device, was_running = self._machine.device, self._is_running
        self._excess[was_running] = np.ravel(device.to_host(excess) if device else excess)[
            was_running
        ]
        self.just_ended = np.flatnonzero(was_running & ~self._is_running).tolist()
        self._is_judged = True
        return not self._is_running.any()

    def keep(self, aside: Array, array: Array) -> None:
        """Copy the rows of the problems that have just ended."""
        aside[self.just_ended] = array[self.just_ended]
        self._kept = sorted({*self._kept, *self.just_ended})

    def restore(self, array: Array, aside: Array) -> None:
        array[self._kept] = aside[self._kept]

    def warn(self, subject: str, advice: str) -> None:
        """Warn of the problems that have not converged."""
        troubles = {
            "holds NaN or infinity{}.": ~np.isfinite(self._excess),
            f"reached max_iters short of its tolerance{{}}. {advice}": self._is_running,
        }
        for text, failed in troubles.items():
            if self._is_judged and failed.any():
                which = f", in {failed.sum()} of {failed.size} items" if self._machine.batch else ""
                checks.warn(f"{subject} {text.format(which)}")

    @property
    def _is_running(self) -> Array:
        return (self._excess > 0) & np.isfinite(self._excess)
