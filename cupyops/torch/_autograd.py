"""Makes a differentiable torch function of an operator's description.

There are three ways in, over the same formulas. Plain tensors take the quickest, a bare
`autograd.Function`. Compilers, tracers and tensor subclasses need the registered operator. With
that alone, `torch.func.grad` would fail and `torch.func.jvp` would silently give zeros, so the
transforms reach it through a `Function` that has `setup_context`.
"""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from cupyops.runtime import checks
from cupyops.runtime.aliases import AnyOptions
from cupyops.runtime.operator import Operator, Wrt
from cupyops.torch import _parameters
from cupyops.torch._calls import Call, Context, are_plain, as_wrt, no_second_derivative
from cupyops.torch._latest import remembered
from cupyops.torch._library import decode, options_as_lists, register, to_bits
from cupyops.torch._plain import prepare, record
from cupyops.torch._versions import eager_if_old
from cupyops.torch._vmap import stacks

_Returned = TypeVar("_Returned")  # a tensor, or perhaps a tuple if the operator has extras


class Binding(Generic[_Returned]):
    """An operator in torch. Call it with the input tensors, the options and any optional input."""

    def __init__(self, operator: Operator, suffix: str = "") -> None:
        self.operator = operator
        self.optional: Binding[_Returned] | None = None
        if optional := operator.optional:
            self.optional = Binding(optional.operator, f"_with_{optional.name}")
        self.numbered: Binding[_Returned] | None = None
        if numbered := operator.numbered:
            self.numbered = Binding(numbered.operator, f"{suffix}_numbered")
        name = operator.name + suffix
        self.as_lists = options_as_lists(operator)
        self.forward = register(name, operator, operator.forward)
        torch.library.register_autograd(self.forward, self._backward, setup_context=self._save)
        if operator.backward:
            self.backward = register(f"{name}_backward", operator, operator.backward)
            torch.library.register_autograd(self.backward, no_second_derivative)

    @eager_if_old
    def __call__(
        self, inputs: Sequence[Any], options: AnyOptions, optional: Any = None
    ) -> _Returned:
        if optional is not None and self.optional:
            is_float = isinstance(optional, Tensor) and optional.is_floating_point()
            if is_float and "mask" in self.optional.operator.inputs:
                optional = optional.detach()
            return self.optional(self.operator.on(inputs, optional)[1], options)
        if self.operator.parameters:
            inputs, options = _parameters.gather(self.operator, inputs, options)
        if self.numbered and is_dynamo_compiling():
            numbers, stand_ins = _parameters.changing_numbers(self.operator, inputs[0], options)
            if numbers is not None:
                return self.numbered.apply((*inputs, numbers), stand_ins, 0)
        return self.apply(inputs, options, 0)

    def apply(self, inputs: Sequence[Tensor], options: AnyOptions, stacked: int) -> _Returned:
        """Run on tensors that open with `stacked` axes of vmap, with settled options."""
        if are_plain(inputs):
            prepared = remembered(prepare, inputs, options, self, stacked, is_grad_enabled())
            if prepared[1]:
                return record(prepared, *inputs)  # type: ignore[no-any-return]
            return self.operator.returned(prepared[0].run(inputs), options)  # type: ignore[no-any-return]
        operator = self.operator
        _check_tensors(operator, inputs, options)
        wrt = as_wrt(operator, [t.requires_grad for t in inputs]) if is_grad_enabled() else ()
        if not torch.compiler.is_compiling() and _is_transformed():
            outputs = _Transformed.apply(Call(self, options, wrt, stacked), *inputs)
        else:
            outputs = self.forward(list(inputs), *self.arguments(options, wrt, stacked))
        return operator.returned(outputs, options)  # type: ignore[no-any-return]

    def arguments(self, options: AnyOptions, wrt: Wrt, stacked: int) -> list[Any]:
        """Return what a registered operator takes after its tensors."""
        values = list(options)
        for i in self.as_lists:
            if values[i] is not None and not isinstance(values[i], tuple):
                values[i] = (values[i],)
        return [to_bits(wrt), stacked, *values]

    def _save(self, ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, bits, stacked, *rest = inputs
        _save(ctx, Call(self, *decode(self.operator, bits, rest), stacked), tensors, output)

    def _backward(self, ctx: Context, upstream: Sequence[Tensor]) -> tuple[Any, ...]:
        gradients = _needed_gradients(ctx, upstream[0], ctx.needs_input_grad[0])
        return gradients, None, None, *[None] * len(ctx.call.options)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.binding.forward(list(inputs), *call.arguments()))

    @staticmethod
    def setup_context(ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.forward_call = inputs[0]
        _save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Context, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_needed_gradients(ctx, upstream[0], ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Context, *tangents: Any) -> Any:
        if ctx.call.binding.operator.backward:
            raise NotImplementedError("This cupyops operator has no jvp. Use reverse mode.")
        return tuple(ctx.forward_call.gradients((), tangents[1]))

    @staticmethod
    def vmap(info: Any, axes: Any, call: Call, *inputs: Tensor) -> Any:
        tensors = stacks(inputs, axes[1:])
        if not call.wrt:  # No transform inside this vmap needs the saved tensors.
            returned = call.binding.apply(tensors, call.options, call.stacked + 1)
            return returned if isinstance(returned, tuple) else (returned,), 0
        return _Transformed.apply(call.deeper(), *tensors), 0


def _is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _check_tensors(operator: Operator, inputs: Sequence[Any], options: AnyOptions) -> None:
    for name, value in zip(operator.names(options), inputs, strict=True):
        if not isinstance(value, Tensor):
            raise checks.not_of_front_end(name, value, "a torch.Tensor", operator.name)


def _save(ctx: Context, call: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    call.for_backward(inputs[0].shape).keep(ctx, inputs, outputs)
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)


def _needed_gradients(
    ctx: Context, upstream: Tensor | None, needed: Sequence[bool]
) -> list[Tensor | None]:
    if upstream is None:
        return [None] * len(needed)
    call: Call = ctx.call
    kept = ctx.saved_tensors
    wrt = as_wrt(call.binding.operator, needed)
    if wrt != call.wrt and call.binding.operator.backward:
        # Inside a transform, a tensor does not show what an outer one wants, so that was not saved.
        call, inputs = Call(call.binding, call.options, wrt, call.stacked), kept[: len(needed)]
        outputs = _Transformed.apply(call, *[tensor.detach() for tensor in inputs])
        kept = (*inputs, *outputs[call.first_kept :])
    return call.gradients(kept, upstream)
