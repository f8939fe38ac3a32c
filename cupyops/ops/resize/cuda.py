"""The launch plans of a resize: a gather if outputs have few taps, and else separable stages."""

from cupyops.ops.resize import gather, stages
from cupyops.ops.resize.problem import Problem
from cupyops.runtime.kernel import Launch, Limits
from cupyops.runtime.spec import Spec


def scratch(problem: Problem) -> tuple[Spec, ...]:
    return () if gather.suits(problem) else stages.scratch(problem)


def forward(problem: Problem, limits: Limits) -> list[Launch]:
    """Return the launches on (x, result, *scratch)."""
    if problem.result.size == 0:
        return []
    if gather.suits(problem):
        return [gather.launch(problem, limits)]
    return stages.launches(problem, limits)
