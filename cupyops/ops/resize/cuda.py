"""The launch plans of a resize: a gather if outputs have few taps, and else separable stages."""

from math import prod

from cupyops.ops.resize import gather, stages
from cupyops.ops.resize.problem import Problem
from cupyops.runtime.kernel import Launch, Limits
from cupyops.runtime.spec import Spec

_MOST_READS = 2  # for each input pixel, up to which a gather beats the separable stages


def scratch(problem: Problem) -> tuple[Spec, ...]:
    return () if _gathers(problem) else stages.scratch(problem)


def forward(problem: Problem, limits: Limits) -> list[Launch]:
    """Return the launches on (x, result, *scratch)."""
    if problem.result.size == 0:
        return []
    if _gathers(problem):
        return [gather.launch(problem, limits)]
    return stages.launches(problem, limits)


def _gathers(problem: Problem) -> bool:
    if problem.moves_pixels:
        return True
    if not problem.axes[0].is_plain:
        return False
    if problem.axes[0].transposed:
        return all(axis.is_identity or axis.has_windows_apart for axis in problem.axes)
    return bool(prod(axis.growth * axis.window for axis in problem.axes) <= _MOST_READS)
