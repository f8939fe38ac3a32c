"""Runs an operator's passes on plain tensors, with torch's memory and on torch's stream."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cupyops.runtime.aliases import AnyOptions
from cupyops.runtime.arrays import mixed_devices
from cupyops.runtime.batches import describe_folded
from cupyops.runtime.gpu import Gpu, gpu
from cupyops.runtime.lists import Reader, Staging
from cupyops.runtime.operator import Describe, Operator, Pass, Wrt
from cupyops.runtime.plans import Form, cached_plans, for_any_size, with_warnings
from cupyops.runtime.spec import NOT_IN_NUMPY, Spec, dense
from cupyops.runtime.steps import Launcher
from cupyops.runtime.symbols import to_int
from cupyops.torch._latest import remembered
from cupyops.torch._parameters import flat

# Turns the saved gradients into the wanted ones in place, given the upstream gradient.
Finish = Callable[[Tensor, Sequence[Tensor]], None]

# The current GPU's index, and the handle of a GPU's current stream. The public calls take as long
# as a launch. A torch without CUDA has neither, and needs neither.
current_index: Any = getattr(torch._C, "_cuda_getDevice", None)
stream_of: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

_READER = Reader(Tensor.stride, device=attrgetter("device"))


class Task(NamedTuple):
    """One of an operator's passes, on tensors that open with `stacked` axes of vmap."""

    operator: Operator
    describe: Describe
    wrt: Wrt
    stacked: int = 0


class Plan(NamedTuple):
    """A checked pass. One that saves its gradients on a GPU can also `finish` them."""

    run: Callable[..., list[Tensor]]  # on the tensors, and on a GPU perhaps the call's numbers
    finish: Finish | None = None


def run(task: Task, tensors: Sequence[Tensor], options: AnyOptions) -> list[Tensor]:
    """Return the outputs of a pass, which autograd does not see."""
    return remembered(plan_for, tensors, options, task).run(tensors)


def plan_for(tensors: Sequence[Tensor], options: AnyOptions, task: Task) -> Plan:
    if task.operator.stage:
        return Plan(partial(_run_staged, task, options))
    forms = tuple([(t.shape, t.stride(), t.dtype, t.device, t.is_neg()) for t in tensors])
    return _plan(forms, options, task)


def _run_staged(task: Task, options: AnyOptions, tensors: Sequence[Tensor]) -> list[Tensor]:
    if any(map(Tensor.is_neg, tensors)):
        tensors = [t.resolve_neg() for t in tensors]
    first, listed, later = tensors[0], tensors[: options.listed], tensors[options.images :]
    forms = tuple([(t.shape, t.stride(), t.dtype, t.device, False) for t in (first, *later)])
    device, unit = first.device, first.element_size()
    staging = Staging(task.operator, forms, options, listed, _READER, task.stacked, unit)
    plan = _plan(staging.forms, staging.options, task)
    values = [t.numpy() if t.is_cpu and not t.is_floating_point() else None for t in later]
    staged = staging.checked(values, [i for i, t in enumerate(later, 1) if t.device != device])
    if not gpu_of(device):
        return plan.run(tensors)
    return plan.run([first, *later], staging.numbers(staged, tensors, Tensor.data_ptr))


def describe_tensors(task: Task, forms: Sequence[Form], options: AnyOptions) -> Pass:
    """Check a pass, given each tensor's shape, strides, type and device."""
    names = task.operator.inputs[: task.operator.images]
    devices = [form[3] for form in forms[: len(names)]]
    if len(set(devices)) > 1:
        raise mixed_devices(names, devices)
    return describe_folded(task.describe, _specs(forms, task.stacked), options, task.wrt)


def _specs(forms: Sequence[Form], stacked: int) -> list[Spec]:
    return [
        Spec(tuple(shape), strides, str(dtype).removeprefix("torch."), on != forms[0][3], stacked)
        for shape, strides, dtype, on, *_ in forms
    ]


def empty(spec: Spec, device: torch.device) -> Tensor:
    dtype, place = getattr(torch, spec.dtype), "cpu" if spec.host else device
    return torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=place)


def _allocator(spec: Spec) -> Callable[[], Tensor]:
    """Return a function that makes a tensor on the current GPU, or on the host if `spec` says so.

    It is the one that Inductor's programs call, which skips the dispatcher and takes only ints.
    """
    guards: Any = torch._C._dynamo.guards
    make = guards._empty_strided_cpu if spec.host else guards._empty_strided_cuda
    shape, strides = (tuple(map(to_int, each)) for each in (spec.shape, spec.strides))
    return partial(make, shape, strides, getattr(torch, spec.dtype))


@cached_plans
def _plan(forms: Sequence[Form], options: AnyOptions, task: Task) -> Plan:
    if any(form[4] for form in forms):
        return Plan(lambda tensors: run(task, [t.resolve_neg() for t in tensors], options))
    device = forms[0][3]
    target = gpu_of(device)
    if target and task.operator.needs_dense:
        forms = [(shape, dense(shape, "").strides, *rest) for shape, _, *rest in forms]
        return Plan(partial(_on_dense, _plan_on_gpu(forms, options, task, target).run))
    if target:
        return _plan_on_gpu(forms, options, task, target)
    step = describe_tensors(task, forms, options)

    def run_on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = [empty(spec, device) for spec in step.outputs]
        if device.type != "meta":
            for output, value in zip(outputs, step.cpu(*map(_to_numpy, tensors)), strict=True):
                output.copy_(torch.from_numpy(np.require(value, requirements="W")))
        return outputs

    return Plan(with_warnings(step, run_on_host))


@for_any_size
def _plan_on_gpu(forms: Sequence[Form], options: AnyOptions, task: Task, target: Gpu) -> Plan:
    step, device = describe_tensors(task, forms, options), forms[0][3]
    launches = step.cuda(target.limits)
    allocators = tuple(map(_allocator, step.arrays_for(launches, len(forms))))
    on_host = tuple(i for i, form in enumerate(forms) if form[3] != device)
    launcher, outputs = target.load(launches), len(step.outputs)
    run = partial(_run_on_gpu, launcher, device.index, allocators, outputs, on_host)
    finish = None
    if step.saves_gradients and not task.stacked:
        finish = _finisher(task, forms, step.outputs, options, target)
    return Plan(with_warnings(step, run), finish)


def _run_on_gpu(
    launcher: Launcher,
    index: int,
    allocators: Sequence[Callable[[], Tensor]],
    outputs: int,
    on_host: Sequence[int],
    tensors: Sequence[Tensor],
    numbers: Sequence[float] = (),
) -> list[Tensor]:
    if current_index() != index:
        with torch.cuda.device(index):
            return _run_on_gpu(launcher, index, allocators, outputs, on_host, tensors, numbers)
    made = [allocate() for allocate in allocators]
    if on_host and not numbers:
        numbers = [number for i in on_host for number in flat(tensors[i])]
    launcher([tensor.data_ptr() for tensor in (*tensors, *made)], stream_of(index), numbers)
    return made[:outputs]


def _finisher(
    task: Task, forms: Sequence[Form], outputs: Sequence[Spec], options: AnyOptions, target: Gpu
) -> Finish:
    """Return the function that finishes a pass's saved gradients.

    Autograd gives the upstream gradient the result's shape, type and device.
    """

    def load(strides: tuple[int, ...]) -> Launcher:
        assert task.operator.backward
        saved = outputs[task.operator.results(options) :]
        specs = [*_specs(forms, 0), outputs[0]._replace(strides=strides), *saved]
        return target.load(task.operator.backward(specs, options, task.wrt).cuda(target.limits))

    whole = load(outputs[0].strides)
    broadcast = load((0,) * len(outputs[0].shape)) if outputs[0].shape else whole
    return partial(_finish, whole, broadcast, forms[0][3].index, (0,) * len(forms), len(task.wrt))


def _finish(
    whole: Launcher,
    broadcast: Launcher,
    index: int,
    unread: Sequence[int],
    gradients: int,
    upstream: Tensor,
    saved: Sequence[Tensor],
) -> None:
    launcher = broadcast  # as after a sum
    if any(upstream.stride()):
        launcher, upstream = whole, upstream.contiguous()
    places = [tensor.data_ptr() for tensor in saved]
    launcher([*unread, upstream.data_ptr(), *places, *places[:gradients]], stream_of(index), ())


def _on_dense(
    run: Callable[[Sequence[Tensor]], list[Tensor]], tensors: Sequence[Tensor]
) -> list[Tensor]:
    order = torch.contiguous_format
    return run(
        [
            t if t.is_contiguous() and not t.data_ptr() % 16 else t.clone(memory_format=order)
            for t in tensors
        ]
    )


def gpu_of(device: torch.device) -> Gpu | None:
    kind = device.type
    if kind not in ("cuda", "cpu", "meta"):
        raise TypeError(f"The tensors are on {device}. Move them to a CUDA GPU or to the CPU.")
    return gpu(device.index) if kind == "cuda" else None


def _to_numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach()
    lacking = str(tensor.dtype).removeprefix("torch.").startswith(NOT_IN_NUMPY)
    return (tensor.float() if lacking else tensor).numpy()
