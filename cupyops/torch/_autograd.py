"""Makes a differentiable torch function of an operator's description.

Compilers need a registered operator, but with one alone `torch.func.grad` fails and `torch.func.jvp`
silently gives zeros. So eager code goes through an `autograd.Function` with the same formulas, which
is also quicker.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cupyops.runtime.arrays import mixed_devices
from cupyops.runtime.operator import Describe, Operator, Wrt
from cupyops.torch import _execute
from cupyops.torch._library import from_bits, register, to_bits


class Binding:
    """An operator in torch. Call it with the input tensors and the options."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.forward = _Pass(operator.name, operator, operator.forward)
        self.backward = _Pass(f"{operator.name}_backward", operator, operator.backward)
        torch.library.register_autograd(
            self.forward.registered, self._registered_backward, setup_context=self._registered_save
        )
        torch.library.register_autograd(self.backward.registered, _no_second_derivative)

    def __call__(self, inputs: Sequence[Tensor], options: Any, record: bool = True) -> Tensor:
        self._check(inputs)
        if not record:
            inputs = [tensor.detach() if tensor.requires_grad else tensor for tensor in inputs]
        wrt: Wrt = ()
        if torch.is_grad_enabled():
            wrt = tuple([i for i, tensor in enumerate(inputs) if tensor.requires_grad])
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            outputs = self.forward.registered(list(inputs), to_bits(wrt), *options)
        elif wrt or _transformed():
            outputs = _Forward.apply(_Call(self, options, wrt), *inputs)
        else:
            outputs = self.forward(inputs, options, wrt)
        result: Tensor = outputs[0]
        return result

    def _check(self, inputs: Sequence[Tensor]) -> None:
        for name, tensor in zip(self.operator.inputs, inputs, strict=True):
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"{name} must be a torch.Tensor, not {type(tensor).__name__}. "
                    f"For other arrays, use cupyops.{self.operator.name}."
                )
            if tensor.device != inputs[0].device:
                devices = [getattr(tensor, "device", None) for tensor in inputs]
                raise mixed_devices(self.operator.inputs, devices)

    def _registered_save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, wrt, *options = inputs
        _save(ctx, _Call(self, self.operator.options(*options), from_bits(wrt)), tensors, output)

    def _registered_backward(self, ctx: Any, upstream: Sequence[Tensor]) -> tuple[Any, ...]:
        gradients = _gradients(ctx, upstream[0], ctx.needs_input_grad[0])
        return gradients, None, *[None] * len(ctx.call.options)


class _Pass:
    """One direction of an operator. It runs directly, unless something in torch has to see it."""

    def __init__(self, name: str, operator: Operator, describe: Describe) -> None:
        self.describe = describe
        self.registered = register(name, operator, describe)

    def __call__(self, tensors: Sequence[Tensor], options: Any, wrt: Wrt) -> Sequence[Tensor]:
        plain = all([type(t) in (Tensor, torch.nn.Parameter) and not t.is_meta for t in tensors])
        if plain and not (_transformed() or torch._C._len_torch_dispatch_stack()):
            return _execute.run(self.describe, tensors, options, wrt)
        outputs: Sequence[Tensor] = self.registered(list(tensors), to_bits(wrt), *options)
        return outputs


class _Call:
    """All of a call but its tensors. Not a tuple, which torch.func would take apart."""

    __slots__ = ("binding", "options", "wrt")

    def __init__(self, binding: Binding, options: Any, wrt: Wrt) -> None:
        self.binding = binding
        self.options = options
        self.wrt = wrt


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        call, *inputs = arguments
        return tuple(call.binding.forward(inputs, call.options, call.wrt))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, upstream[0], ctx.needs_input_grad[1:])


# `apply` works out the signature on every call, unless it finds it here.
_Forward.forward.__signature__ = inspect.signature(_Forward.forward)  # type: ignore[attr-defined]


class _Backward(torch.autograd.Function):
    """The backward pass as a node of its own, so that differentiating through it raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.binding.backward(tensors, call.options, call.wrt))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        _no_second_derivative()


def _transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _save(ctx: Any, call: _Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    ctx.call = call
    ctx.save_for_backward(*inputs, *outputs[1:])
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, upstream: Tensor | None, needed: Sequence[bool]) -> list[Tensor | None]:
    """A gradient, or None, for each input."""
    if upstream is None:
        return [None] * len(needed)
    call, tensors = ctx.call, ctx.saved_tensors
    inputs, saved = tensors[: len(needed)], tensors[len(needed) :]
    wrt = tuple([i for i, wanted in enumerate(needed) if wanted])
    if wrt != call.wrt:
        # Inside vmap, a tensor does not show that it requires a gradient, so nothing was saved.
        call = _Call(call.binding, call.options, wrt)
        saved = _Forward.apply(call, *[tensor.detach() for tensor in inputs])[1:]
    tensors = (*inputs, upstream, *saved)
    if torch.is_grad_enabled() or _transformed():
        gradients = iter(_Backward.apply(call, *tensors))
    else:
        gradients = iter(call.binding.backward(tensors, call.options, wrt))
    return [next(gradients) if wanted else None for wanted in needed]


def _no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("This cupyops operator has no second derivative.")
