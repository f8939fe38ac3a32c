"""Makes a differentiable torch function of an operator's description.

There are three ways in, over the same formulas. Plain tensors take the quickest, a bare
`autograd.Function`. Compilers, tracers and tensor subclasses need the registered operator. With
that alone, `torch.func.grad` would fail and `torch.func.jvp` would silently give zeros, so the
transforms reach it through a `Function` that has `setup_context`.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from cupyops.runtime import checks
from cupyops.runtime.operator import Operator, Wrt
from cupyops.torch import _parameters
from cupyops.torch._execute import Finish, plan_for, run
from cupyops.torch._library import decode, register, to_bits
from cupyops.torch._versions import IS_RECENT, eager_if_old

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


class Binding:
    """An operator in torch. Call it with the input tensors, the options and perhaps a mask."""

    def __init__(self, operator: Operator, suffix: str = "") -> None:
        self.operator = operator
        self.masked = Binding(operator.masked.operator, "_masked") if operator.masked else None
        name = operator.name + suffix
        self.forward = register(name, operator, operator.forward)
        torch.library.register_autograd(self.forward, self._backward, setup_context=self._save)
        if operator.backward:
            self.backward = register(f"{name}_backward", operator, operator.backward)
            torch.library.register_autograd(self.backward, _no_second_derivative)

    @eager_if_old
    def __call__(self, inputs: Sequence[Any], options: Any, mask: Any = None) -> Tensor:
        if mask is not None and self.masked:
            return self.masked(
                (*inputs, mask.detach() if isinstance(mask, Tensor) else mask), options
            )
        if self.operator.parameters:
            inputs, options = _parameters.gather(self.operator, inputs, options)
        compiling = torch.compiler.is_compiling()
        plain = not compiling and _plain(inputs)
        if not plain:
            _check_tensors(self.operator, inputs)
        wrt: Wrt = ()
        if torch.is_grad_enabled():
            for i, tensor in enumerate(inputs):
                if tensor.requires_grad:
                    wrt += (i,)
        result: Tensor
        if plain and wrt:
            result = _apply_plain(_Call(self, options, wrt), *inputs)
        elif plain:
            result = run(self.operator, self.operator.forward, inputs, options, wrt)[0]
        elif not compiling and _transformed():
            result = _Transformed.apply(_Call(self, options, wrt), *inputs)[0]
        else:
            result = self.forward(list(inputs), to_bits(wrt), *options)[0]
        return result

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, bits, *rest = inputs
        _save(ctx, _Call(self, *decode(self.operator, bits, rest)), tensors, output)

    def _backward(self, ctx: Any, upstream: Sequence[Tensor]) -> tuple[Any, ...]:
        gradients = _needed_gradients(ctx, upstream[0], ctx.needs_input_grad[0])
        return gradients, None, *[None] * len(ctx.call.options)


class _Call:
    """All of a call but its tensors. Not a tuple, which torch.func would take apart."""

    __slots__ = ("binding", "options", "wrt")

    def __init__(self, binding: Binding, options: Any, wrt: Wrt) -> None:
        self.binding = binding
        self.options = options
        self.wrt = wrt


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> Tensor:
        operator = call.binding.operator
        run_forward, ctx.finish = plan_for(
            operator, operator.forward, inputs, call.options, call.wrt
        )
        outputs = run_forward(inputs)
        _keep(ctx, call, inputs, outputs)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        finish = ctx.finish if ctx.finish and _spent(ctx) else None
        return None, *_gradients(ctx.call, ctx.saved_tensors, upstream[0], finish)


# The Python half of `apply` serves only the transforms, and takes as long as a launch.
_apply_plain = super(torch.autograd.Function, _Plain).apply  # type: ignore[misc]


class _Transformed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.binding.forward(list(inputs), to_bits(call.wrt), *call.options))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_needed_gradients(ctx, upstream[0], ctx.needs_input_grad[1:])


class _Backward(torch.autograd.Function):
    """The backward pass as a node of its own, so that differentiating through it raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.binding.backward(list(tensors), to_bits(call.wrt), *call.options))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        _no_second_derivative()


def _plain(tensors: Sequence[Tensor]) -> bool:
    """Whether these are ordinary tensors, and nothing in torch needs to see the operator run."""
    return _PLAIN_TYPES.issuperset(map(type, tensors)) and not (
        _transformed() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()  # type: ignore[attr-defined]
    )


def _transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _check_tensors(operator: Operator, inputs: Sequence[Any]) -> None:
    for name, value in zip(operator.inputs, inputs, strict=True):
        if not isinstance(value, Tensor):
            raise checks.not_of_front_end(name, value, "a torch.Tensor", operator.name)


def _keep(ctx: Any, call: _Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Keep what the backward pass needs, which for a linear operator is no tensor."""
    if transpose := call.binding.operator.transpose:
        ctx.call = _Call(call.binding, transpose(tuple(inputs[0].shape), call.options), call.wrt)
    else:
        ctx.call = call
        ctx.save_for_backward(*inputs, *_needed_outputs(call, outputs))


def _needed_outputs(call: _Call, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return outputs if call.binding.operator.keeps_result else outputs[1:]


def _save(ctx: Any, call: _Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    _keep(ctx, call, inputs, outputs)
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)


def _spent(ctx: Any) -> bool:
    """Whether nothing will read the saved tensors after this backward pass.

    What a hook hands back is the hook's, and a captured backward pass can be replayed alone.
    An older torch cannot be asked.
    """
    return IS_RECENT and not (
        torch.compiler.is_compiling()
        or torch._C._autograd._get_current_graph_task_keep_graph()
        or any(saved.unpack_hook is not None for saved in ctx._raw_saved_tensors)
        or torch.cuda.is_current_stream_capturing()
    )


def _needed_gradients(
    ctx: Any, upstream: Tensor | None, needed: Sequence[bool]
) -> list[Tensor | None]:
    if upstream is None:
        return [None] * len(needed)
    call, kept = ctx.call, ctx.saved_tensors
    wrt = tuple([i for i, wanted in enumerate(needed) if wanted])
    if wrt != call.wrt and call.binding.operator.backward:
        # Inside vmap, a tensor does not show that it requires a gradient, so nothing was saved.
        call, inputs = _Call(call.binding, call.options, wrt), kept[: len(needed)]
        outputs = _Transformed.apply(call, *[tensor.detach() for tensor in inputs])
        kept = (*inputs, *_needed_outputs(call, outputs))
    return _gradients(call, kept, upstream)


def _gradients(
    call: _Call, kept: Sequence[Tensor], upstream: Tensor, finish: Finish | None = None
) -> list[Tensor | None]:
    """A gradient, or None, for each input, from what `_keep` kept. `finish` may use that up."""
    operator = call.binding.operator
    if operator.backward is None:
        return [call.binding((upstream,), call.options)]
    count = len(operator.inputs)
    tensors = (*kept[:count], upstream, *kept[count:])
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not _plain(tensors):
        outputs = _Backward.apply(call, *tensors)
    elif finish and not upstream.is_neg():
        outputs = finish(upstream, kept[count:])
        increment_version(outputs[0])  # If this backward pass fails later, a retry must raise.
    else:
        outputs = run(operator, operator.backward, tensors, call.options, call.wrt)
    gradients: list[Tensor | None] = [None] * count
    for place, i in enumerate(call.wrt):
        gradients[i] = outputs[place]
    return gradients


def _no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("This cupyops operator has no second derivative.")
