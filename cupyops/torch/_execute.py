"""Runs an operator's passes on plain tensors, with torch's memory and on torch's stream."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from cupyops.runtime.arrays import mixed_devices
from cupyops.runtime.gpu import Gpu, Launcher, gpu
from cupyops.runtime.operator import Describe, Operator, Pass, Wrt
from cupyops.runtime.plans import cached_plans, with_warnings
from cupyops.runtime.spec import Spec
from cupyops.torch._parameters import flat

# From the upstream gradient and the saved tensors, gives the gradients in the latter's memory.
Finish = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


class Plan(NamedTuple):
    """A checked pass. One that saves its gradients on a GPU can also `finish` them."""

    run: Callable[[Sequence[Tensor]], list[Tensor]]
    finish: Finish | None = None


def run(
    operator: Operator, describe: Describe, tensors: Sequence[Tensor], options: Any, wrt: Wrt
) -> list[Tensor]:
    """The outputs of one of the operator's passes, which autograd does not see."""
    return plan_for(operator, describe, tensors, options, wrt).run(tensors)


def plan_for(
    operator: Operator, describe: Describe, tensors: Sequence[Tensor], options: Any, wrt: Wrt
) -> Plan:
    forms = tuple([(t.shape, t.stride(), t.dtype, t.device, t.is_neg()) for t in tensors])
    plan: Plan = _plan(operator, describe, forms, options, wrt)
    return plan


def describe_tensors(
    operator: Operator, describe: Describe, forms: Sequence[Any], options: Any, wrt: Wrt
) -> Pass:
    """Check a pass, given each tensor's shape, strides, type and device."""
    devices = [form[3] for form in forms[: operator.images]]
    if len(set(devices)) > 1:
        raise mixed_devices(operator.inputs[: operator.images], devices)
    return describe(_specs(forms), options, wrt)


def _specs(forms: Sequence[Any]) -> list[Spec]:
    return [
        Spec(tuple(shape), strides, str(dtype).removeprefix("torch."), device != forms[0][3])
        for shape, strides, dtype, device, *_ in forms
    ]


def allocator(spec: Spec, device: torch.device) -> Callable[[], Tensor]:
    dtype = getattr(torch, spec.dtype)
    return partial(torch.empty_strided, spec.shape, spec.strides, dtype=dtype, device=device)


@cached_plans
def _plan(
    operator: Operator, describe: Describe, forms: Sequence[Any], options: Any, wrt: Wrt
) -> Plan:
    if any(negated for *_, negated in forms):
        return Plan(
            lambda tensors: run(
                operator, describe, [t.resolve_neg() for t in tensors], options, wrt
            )
        )
    step = describe_tensors(operator, describe, forms, options, wrt)
    device = forms[0][3]
    make_outputs = [allocator(spec, device) for spec in step.outputs]

    def run_on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = [make() for make in make_outputs]
        if device.type != "meta":
            for output, value in zip(outputs, step.cpu(*map(_to_numpy, tensors)), strict=True):
                output.copy_(torch.from_numpy(np.asarray(value)))
        return outputs

    target = gpu_of(device)
    if target is None:
        return Plan(with_warnings(step, run_on_host))
    launcher = target.load(step.cuda(target.limits))
    make_all = make_outputs + [allocator(spec, device) for spec in step.scratch()]
    count, index = len(make_outputs), device.index
    on_host = [i for i, form in enumerate(forms) if form[3] != device]
    to_host = [i for i, spec in enumerate(step.outputs) if spec.host]

    def run_on_gpu(tensors: Sequence[Tensor]) -> list[Tensor]:
        made = [make() for make in make_all]
        numbers = [number for i in on_host for number in flat(tensors[i])] if on_host else ()
        launcher([tensor.data_ptr() for tensor in (*tensors, *made)], stream_of(index), numbers)
        for i in to_host:
            made[i] = made[i].cpu()
        return made[:count]

    finish = None
    if step.saves_gradients:
        finish = _finisher(operator, forms, step.outputs, options, wrt, target)
    return Plan(with_warnings(step, run_on_gpu), finish)


def _finisher(
    operator: Operator,
    forms: Sequence[Any],
    outputs: Sequence[Spec],
    options: Any,
    wrt: Wrt,
    target: Gpu,
) -> Finish:
    unread, count, index = [0] * len(forms), len(wrt), forms[0][3].index

    @lru_cache(maxsize=4)
    def load(strides: tuple[int, ...]) -> Launcher:
        """Autograd gives the upstream gradient the result's shape, type and device."""
        assert operator.backward
        specs = [*_specs(forms), outputs[0]._replace(strides=strides), *outputs[1:]]
        return target.load(operator.backward(specs, options, wrt).cuda(target.limits))

    def finish(upstream: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor]:
        places = [tensor.data_ptr() for tensor in saved]
        addresses = [*unread, upstream.data_ptr(), *places, *places[:count]]
        load(upstream.stride())(addresses, stream_of(index), ())
        return saved[:count]

    return finish


@contextmanager
def on_arrays(*tensors: Tensor) -> Iterator[list[Any]]:
    """NumPy or CuPy views of tensors, while CuPy has torch's stream and memory."""
    device = tensors[0].device
    plain = [tensor.detach().resolve_neg() for tensor in tensors]
    if not (target := gpu_of(device)):
        yield [tensor.numpy() for tensor in plain]
        return
    cuda = target.xp.cuda

    def allocate(size: int) -> Any:
        owner = torch.empty(size, dtype=torch.uint8, device=device)
        return cuda.MemoryPointer(
            cuda.UnownedMemory(owner.data_ptr(), size, owner, device.index), 0
        )

    with target.on_stream(stream_of(device.index)), cuda.using_allocator(allocate):
        yield [target.xp.from_dlpack(to_dlpack(tensor)) for tensor in plain]


def gpu_of(device: torch.device) -> Gpu | None:
    kind = device.type
    if kind not in ("cuda", "cpu", "meta"):
        raise TypeError(f"The tensors are on {device}. Move them to a CUDA GPU or to the CPU.")
    return gpu(device.index) if kind == "cuda" else None


def stream_of(index: int) -> int:
    # The public torch.cuda.current_stream() takes as long as a launch.
    return torch._C._cuda_getCurrentRawStream(index)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
