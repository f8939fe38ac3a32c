"""Makes a differentiable torch function of an operator's description.

There are three ways in, over the same formulas. Plain tensors take the quickest, a bare
`autograd.Function`. Compilers, tracers and tensor subclasses need the registered operator. With
that alone, `torch.func.grad` would fail and `torch.func.jvp` would silently give zeros, so the
transforms reach it through a `Function` that has `setup_context`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, NoReturn, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from cupyops.runtime import checks, lists
from cupyops.runtime.aliases import AnyOptions
from cupyops.runtime.operator import Operator, Wrt
from cupyops.torch import _parameters
from cupyops.torch._execute import Task, plan_for, run
from cupyops.torch._library import decode, options_as_lists, register, to_bits
from cupyops.torch._versions import IS_RECENT, eager_if_old
from cupyops.torch._vmap import is_in_old_vmap, stacks, through_old_vmap

_Returned = TypeVar("_Returned")  # a tensor, or perhaps a tuple if the operator has extras
_Context: TypeAlias = Any  # autograd's, which carries a `call` from one pass to the other

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_WHOLE_LIST: Wrt = (0,)  # A list is one input, whichever of its tensors need gradients.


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
            torch.library.register_autograd(self.backward, _no_second_derivative)

    @eager_if_old
    def __call__(
        self, inputs: Sequence[Any], options: AnyOptions, optional: Any = None
    ) -> _Returned:
        if optional is not None and self.optional:
            if isinstance(optional, Tensor) and "mask" in self.optional.operator.inputs:
                optional = optional.detach()
            return self.optional(self.operator.on(inputs, optional)[1], options)
        if self.operator.parameters:
            inputs, options = _parameters.gather(self.operator, inputs, options)
        if self.numbered and torch.compiler.is_compiling():
            numbers, stand_ins = _parameters.changing_numbers(self.operator, inputs[0], options)
            if numbers is not None:
                return self.numbered.apply((*inputs, numbers), stand_ins, 0)
        return self.apply(inputs, options, 0)

    def apply(self, inputs: Sequence[Tensor], options: AnyOptions, stacked: int) -> _Returned:
        """Run on tensors that open with `stacked` axes of vmap, with settled options."""
        compiling = torch.compiler.is_compiling()
        plain = not compiling and _plain(inputs)
        if not plain:
            _check_tensors(self.operator, inputs, options)
        wrt: Wrt = ()
        if torch.is_grad_enabled():
            for i, tensor in enumerate(inputs):
                if tensor.requires_grad:
                    wrt = _WHOLE_LIST if self.operator.stage else (*wrt, i)
        if plain and wrt:
            return _apply_plain(_Call(self, options, wrt, stacked), *inputs)  # type: ignore[no-any-return]
        if plain:
            outputs = run(Task(self.operator, self.operator.forward, wrt, stacked), inputs, options)
        elif not compiling and _transformed():
            outputs = _Transformed.apply(_Call(self, options, wrt, stacked), *inputs)
        else:
            outputs = self.forward(list(inputs), *self.arguments(options, wrt, stacked))
        return self.operator.returned(outputs, options)  # type: ignore[no-any-return]

    def arguments(self, options: AnyOptions, wrt: Wrt, stacked: int) -> list[Any]:
        """Return what a registered operator takes after its tensors."""
        values = list(options)
        for i in self.as_lists:
            if values[i] is not None and not isinstance(values[i], tuple):
                values[i] = (values[i],)
        return [to_bits(wrt), stacked, *values]

    def _save(self, ctx: _Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, bits, stacked, *rest = inputs
        _save(ctx, _Call(self, *decode(self.operator, bits, rest), stacked), tensors, output)

    def _backward(self, ctx: _Context, upstream: Sequence[Tensor]) -> tuple[Any, ...]:
        gradients = _needed_gradients(ctx, upstream[0], ctx.needs_input_grad[0])
        return gradients, None, None, *[None] * len(ctx.call.options)


class _Call:
    """A call without its tensors. It is no tuple, which torch.func would take apart."""

    __slots__ = ("binding", "options", "stacked", "wrt")

    def __init__(self, binding: Binding[Any], options: AnyOptions, wrt: Wrt, stacked: int) -> None:
        self.binding = binding
        self.options = options
        self.wrt = wrt
        self.stacked = stacked

    def arguments(self) -> list[Any]:
        return self.binding.arguments(self.options, self.wrt, self.stacked)

    def deeper(self) -> "_Call":
        """Return the call on stacks of its tensors."""
        return _Call(self.binding, self.options, self.wrt, self.stacked + 1)


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, call: _Call, *inputs: Tensor) -> Any:
        operator = call.binding.operator
        task = Task(operator, operator.forward, call.wrt, call.stacked)
        run_forward, ctx.finish = plan_for(task, inputs, call.options)
        outputs = run_forward(inputs)
        _keep(ctx, call, inputs, outputs)
        if isinstance(returned := operator.returned(outputs, call.options), tuple):
            ctx.mark_non_differentiable(*returned[1:])
            ctx.set_materialize_grads(False)  # which would cost a launch for each
        return returned

    @staticmethod
    def backward(ctx: _Context, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        call, kept = ctx.call, ctx.saved_tensors
        if upstream[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        if not (ctx.finish and _may_finish(ctx, upstream[0])):
            return None, *_gradients(call, kept, upstream[0])
        saved = kept[len(call.binding.operator.inputs) :]
        ctx.finish(upstream[0], saved)
        increment_version(saved[0])  # If this backward pass fails later, a retry must raise.
        return None, *_for_each_input(call, saved)


# The Python half of `apply` serves only the transforms, and takes as long as a launch.
_apply_plain = super(torch.autograd.Function, _Plain).apply  # type: ignore[misc]


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.binding.forward(list(inputs), *call.arguments()))

    @staticmethod
    def setup_context(ctx: _Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.forward_call = inputs[0]
        _save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: _Context, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_needed_gradients(ctx, upstream[0], ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: _Context, *tangents: Any) -> Any:
        if ctx.call.binding.operator.backward:
            raise NotImplementedError("This cupyops operator has no jvp. Use reverse mode.")
        return tuple(_gradients(ctx.forward_call, (), tangents[1]))

    @staticmethod
    def vmap(info: Any, axes: Any, call: _Call, *inputs: Tensor) -> Any:
        tensors = stacks(inputs, axes[1:])
        if not call.wrt:  # No transform inside this vmap needs the saved tensors.
            returned = call.binding.apply(tensors, call.options, call.stacked + 1)
            return returned if isinstance(returned, tuple) else (returned,), 0
        return _Transformed.apply(call.deeper(), *tensors), 0


class _Backward(torch.autograd.Function):
    """The backward pass as a node of its own, so that differentiating through it raises."""

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.binding.backward(list(tensors), *call.arguments()))

    @staticmethod
    def setup_context(ctx: _Context, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: _Context, *upstream: Tensor) -> NoReturn:
        _no_second_derivative()

    @staticmethod
    def vmap(info: Any, axes: Any, call: _Call, *tensors: Tensor) -> Any:
        return _Backward.apply(call.deeper(), *stacks(tensors, axes[1:])), 0


def _plain(tensors: Sequence[Tensor]) -> bool:
    """Whether these are ordinary tensors, and nothing in torch needs to see the operator run."""
    return _PLAIN_TYPES.issuperset(map(type, tensors)) and not (
        _transformed() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()  # type: ignore[attr-defined]
    )


def _transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _check_tensors(operator: Operator, inputs: Sequence[Any], options: AnyOptions) -> None:
    for name, value in zip(operator.names(options), inputs, strict=True):
        if not isinstance(value, Tensor):
            raise checks.not_of_front_end(name, value, "a torch.Tensor", operator.name)


def _keep(ctx: _Context, call: _Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Keep what the backward pass needs, which for a linear operator is no tensor."""
    if transpose := call.binding.operator.transpose:
        options = transpose(tuple(inputs[0].shape)[call.stacked :], call.options)
        ctx.call = _Call(call.binding, options, call.wrt, call.stacked)
        ctx.owner = owner(options) if (owner := call.binding.operator.owner) else None
    else:
        ctx.call = call
        ctx.save_for_backward(*inputs, *_needed_outputs(call, outputs))


def _needed_outputs(call: _Call, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    operator = call.binding.operator
    return outputs if operator.keeps_result else outputs[operator.results(call.options) :]


def _save(ctx: _Context, call: _Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    _keep(ctx, call, inputs, outputs)
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)


def _may_finish(ctx: _Context, upstream: Tensor) -> bool:
    """Whether this is a plain backward pass, after which nothing will read the saved tensors.

    What a hook hands back is the hook's, and a captured backward pass can be replayed alone.
    An older torch cannot be asked.
    """
    if not IS_RECENT or torch.compiler.is_compiling() or not _plain((upstream,)):
        return False
    for saved in ctx._raw_saved_tensors:
        if saved.unpack_hook is not None:
            return False
    return not (
        torch.is_grad_enabled()
        or torch._C._autograd._get_current_graph_task_keep_graph()
        or upstream.is_neg()
        or is_in_old_vmap(upstream)
        or torch.cuda.is_current_stream_capturing()
    )


def _needed_gradients(
    ctx: _Context, upstream: Tensor | None, needed: Sequence[bool]
) -> list[Tensor | None]:
    if upstream is None:
        return [None] * len(needed)
    call, kept = ctx.call, ctx.saved_tensors
    wrt = tuple([i for i, wanted in enumerate(needed) if wanted])
    if wrt and call.binding.operator.stage:
        wrt = _WHOLE_LIST
    if wrt != call.wrt and call.binding.operator.backward:
        # Inside a transform, a tensor does not show what an outer one wants, so that was not saved.
        call, inputs = _Call(call.binding, call.options, wrt, call.stacked), kept[: len(needed)]
        outputs = _Transformed.apply(call, *[tensor.detach() for tensor in inputs])
        kept = (*inputs, *_needed_outputs(call, outputs))
    return _gradients(call, kept, upstream)


def _gradients(call: _Call, kept: Sequence[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """Return a gradient, or None, for each input, from what `_keep` kept.

    Autograd sums that of an input that a stack shares, as it does for any broadcast.
    """
    compiling, operator = torch.compiler.is_compiling(), call.binding.operator
    if not compiling and is_in_old_vmap(upstream):
        return through_old_vmap(partial(_gradients, call, kept), upstream)
    if operator.backward is None:
        return [call.binding.apply((upstream,), call.options, call.stacked)]
    count = operator.count(call.options)
    tensors = (*kept[:count], upstream, *kept[count:])
    if torch.is_grad_enabled() or compiling or not _plain(tensors):
        wanted = _Backward.apply(call, *tensors)
    else:
        task = Task(operator, operator.backward, call.wrt, call.stacked)
        wanted = run(task, tensors, call.options)
    if listed := operator.listed(call.options):
        return [*lists.split(wanted[0], kept[:listed], call.stacked), *[None] * (count - listed)]
    return _for_each_input(call, wanted)


def _for_each_input(call: _Call, wanted: Sequence[Tensor]) -> list[Tensor | None]:
    gradients: list[Tensor | None] = [None] * call.binding.operator.count(call.options)
    for place, i in enumerate(call.wrt):
        gradients[i] = wanted[place]
    return gradients


def _no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("This cupyops operator has no second derivative.")
