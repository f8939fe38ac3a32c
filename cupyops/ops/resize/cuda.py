"""The launch plans of a resize: a gather if outputs have few taps, and else separable stages."""

from cupyops.ops.resize import gather, stages
from cupyops.ops.resize.call import ResizeCall
from cupyops.runtime.kernel import Launch, Limits
from cupyops.runtime.spec import Spec


def scratch(call: ResizeCall) -> tuple[Spec, ...]:
    return () if gather.suits(call) else stages.scratch(call)


def forward(call: ResizeCall, limits: Limits) -> list[Launch]:
    """Return the launches on (x, result, *scratch)."""
    if call.result.size == 0:
        return []
    if gather.suits(call):
        return [gather.launch(call, limits)]
    return stages.launches(call, limits)
