"""Records a call on plain tensors for autograd. A short training step spends its time here."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version

from cupyops.runtime.aliases import AnyOptions
from cupyops.torch._calls import Call, Context, are_plain, as_wrt
from cupyops.torch._execute import Plan, Task, plan_for
from cupyops.torch._versions import IS_RECENT
from cupyops.torch._vmap import is_in_old_vmap

if TYPE_CHECKING:
    from cupyops.torch._autograd import Binding

# The forward pass, and the call from which a backward pass works, if there can be one.
_Prepared = tuple[Plan, Call | None]


def prepare(
    inputs: Sequence[Tensor],
    options: AnyOptions,
    binding: "Binding[Any]",
    stacked: int,
    is_recording: bool,
) -> _Prepared:
    """Return all of a call that does not depend on the tensors' values."""
    operator = binding.operator
    wrt = as_wrt(operator, [t.requires_grad for t in inputs]) if is_recording else ()
    plan = plan_for(inputs, options, Task(operator, operator.forward, wrt, stacked))
    return plan, Call(binding, options, wrt, stacked).for_backward(inputs[0].shape) if wrt else None


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, prepared: tuple[Plan, Call], *inputs: Tensor) -> Any:
        (run, ctx.finish), call = prepared
        outputs = run(inputs)
        call.keep(ctx, inputs, outputs)
        if call.results == 1:
            return outputs[0]
        ctx.mark_non_differentiable(*outputs[1 : call.results])
        ctx.set_materialize_grads(False)  # which would cost a launch for each
        return tuple(outputs[: call.results])

    @staticmethod
    def backward(ctx: Context, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        call, kept = ctx.call, ctx.saved_tensors
        if upstream[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        if not (ctx.finish and _may_finish(ctx, upstream[0])):
            return None, *call.gradients(kept, upstream[0])
        saved = kept[call.inputs :]
        ctx.finish(upstream[0], saved)
        increment_version(saved[0])  # If this backward pass fails later, a retry must raise.
        return None, *call.for_each_input(saved)


# The Python half of `apply` serves only the transforms, and takes as long as a launch.
record = super(torch.autograd.Function, _Plain).apply  # type: ignore[misc]


def _may_finish(ctx: Context, upstream: Tensor) -> bool:
    """Whether this is a plain backward pass, after which nothing will read the saved tensors.

    What a hook hands back is the hook's, and a captured backward pass can be replayed alone.
    An older torch cannot be asked.
    """
    if not (IS_RECENT and are_plain((upstream,))):
        return False
    for saved in ctx._raw_saved_tensors:
        if saved.unpack_hook is not None:
            return False
    return not (
        is_grad_enabled()
        or torch._C._autograd._get_current_graph_task_keep_graph()
        or upstream.is_neg()
        or is_in_old_vmap(upstream)
        or torch.cuda.is_current_stream_capturing()
    )
