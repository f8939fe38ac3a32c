"""A differentiable call of an operator: what it keeps, and the gradients that follow from that."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from cupyops.runtime import lists
from cupyops.runtime.aliases import AnyOptions
from cupyops.runtime.operator import Operator, Wrt
from cupyops.torch._execute import Task, run
from cupyops.torch._vmap import is_in_old_vmap, stacks, through_old_vmap

if TYPE_CHECKING:
    from cupyops.torch._autograd import Binding

Context: TypeAlias = Any  # autograd's, which carries a `call` from one pass to the other


class Call:
    """A call without its tensors. It is no tuple, which torch.func would take apart."""

    def __init__(
        self, binding: "Binding[Any]", options: AnyOptions, wrt: Wrt, stacked: int
    ) -> None:
        operator = binding.operator
        self.binding, self.options, self.wrt, self.stacked = binding, options, wrt, stacked
        self.inputs, self.listed = operator.count(options), operator.listed(options)
        self.results = operator.results(options)
        self.first_kept = 0 if operator.keeps_result else self.results  # of the outputs
        self.backward = operator.backward and Task(operator, operator.backward, wrt, stacked)

    def arguments(self) -> list[Any]:
        return self.binding.arguments(self.options, self.wrt, self.stacked)

    def deeper(self) -> "Call":
        """Return the call on stacks of its tensors."""
        return Call(self.binding, self.options, self.wrt, self.stacked + 1)

    def for_backward(self, shape: Sequence[int]) -> "Call":
        """Return this call, or the transpose of a linear one whose input has this shape."""
        if not (transpose := self.binding.operator.transpose):
            return self
        options = transpose(tuple(shape)[self.stacked :], self.options)
        return Call(self.binding, options, self.wrt, self.stacked)

    def keep(self, ctx: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Keep what the backward pass needs, which for a linear operator is no tensor."""
        ctx.call = self
        if self.backward:
            ctx.save_for_backward(*inputs, *outputs[self.first_kept :])
        elif owner := self.binding.operator.owner:
            ctx.owner = owner(self.options)

    def gradients(self, kept: Sequence[Tensor], upstream: Tensor) -> list[Tensor | None]:
        """Return a gradient, or None, for each input, from the tensors that `keep` kept.

        Autograd sums that of an input that a stack shares, as it does for any broadcast.
        """
        if not is_dynamo_compiling() and is_in_old_vmap(upstream):
            return through_old_vmap(partial(self.gradients, kept), upstream)
        if not self.backward:
            return [self.binding.apply((upstream,), self.options, self.stacked)]
        tensors = (*kept[: self.inputs], upstream, *kept[self.inputs :])
        if is_grad_enabled() or not are_plain(tensors):
            wanted = _Backward.apply(self, *tensors)
        else:
            wanted = run(self.backward, tensors, self.options)
        if listed := self.listed:
            others = [None] * (self.inputs - listed)
            return [*lists.split(wanted[0], kept[:listed], self.stacked), *others]
        return self.for_each_input(wanted)

    def for_each_input(self, wanted: Sequence[Tensor]) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * self.inputs
        for place, i in enumerate(self.wrt):
            gradients[i] = wanted[place]
        return gradients


class _Backward(torch.autograd.Function):
    """The backward pass as a node of its own, so that differentiating through it raises."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.binding.backward(list(tensors), *call.arguments()))

    @staticmethod
    def setup_context(ctx: Context, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Context, *upstream: Tensor) -> NoReturn:
        no_second_derivative()

    @staticmethod
    def vmap(info: Any, axes: Any, call: Call, *tensors: Tensor) -> Any:
        return _Backward.apply(call.deeper(), *stacks(tensors, axes[1:])), 0


def as_wrt(operator: Operator, needed: Sequence[bool]) -> Wrt:
    """Return the inputs whose gradients are needed. A list is one, if any of its tensors' is."""
    wrt = tuple([i for i, is_needed in enumerate(needed) if is_needed])
    return (0,) if wrt and operator.stage else wrt


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether these are ordinary tensors, and nothing in torch needs to see the operator run."""
    if is_dynamo_compiling():
        return False
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            return False
    return not (
        _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_tracing()
    )


def no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("This cupyops operator has no second derivative.")
