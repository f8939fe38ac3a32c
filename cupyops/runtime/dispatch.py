"""The array API's front end: runs an operator's passes on NumPy or CuPy arrays."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cupyops.runtime import arrays as interchange
from cupyops.runtime import parameters
from cupyops.runtime.batches import describe_folded
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.lists import Staging
from cupyops.runtime.operator import Describe, Operator, Wrt
from cupyops.runtime.plans import Form, cached_plans, for_any_size, with_warnings
from cupyops.runtime.spec import Spec, allocator

# Where a pass runs: its GPU or None, and the indices of the inputs that are apart, on the host.
Place = tuple[Gpu | None, tuple[int, ...]]

_Plan = Callable[..., list[Any]]  # of the arrays, and on a GPU perhaps of the call's numbers


def call(operator: Operator, values: Sequence[Any], options: Any) -> Any:
    """The operator's result alone."""
    arrays, options, place = gather(operator, values, options)
    return runner(operator)(operator.forward, arrays, options, (), place)[0]


def gather(operator: Operator, values: Sequence[Any], options: Any) -> tuple[list[Any], Any, Place]:
    """A user's inputs as arrays, the options with all that they imply, and where they are."""
    if operator.stage:
        return _gather_staged(operator, values, options)
    images = operator.images
    arrays = list(map(interchange.as_array, operator.inputs, values[:images]))
    devices = list(map(interchange.device_of, arrays))
    if devices.count(devices[0]) != len(devices):
        raise interchange.mixed_devices(operator.inputs[:images], devices)
    implied = devices[0] is None and any(map(interchange.is_colour_picture, values))
    if implied and getattr(options, "layout", "") is None:
        options = options._replace(layout="HWC")
    if not operator.parameters:
        return arrays, options, (devices[0], ())
    rest, options, on_host = parameters.gather(operator, (*values[images:],), options, devices[0])
    return arrays + rest, options, (devices[0], on_host)


def _gather_staged(
    operator: Operator, values: Sequence[Any], options: Any
) -> tuple[list[Any], Any, Place]:
    names, count = operator.names(options), max(options.listed, 1)
    arrays = list(map(interchange.as_array, names, values[:count]))
    arrays += map(interchange.as_integers, names[count:], values[count:])
    devices = list(map(interchange.device_of, arrays))
    for i, device in enumerate(devices):
        if device is not devices[0] and (device or i < count):
            raise interchange.mixed_devices((names[0], names[i]), (devices[0], device))
    apart = [i for i, device in enumerate(devices[count:], 1) if device is not devices[0]]
    return arrays, options, (devices[0], tuple(apart))


def runner(operator: Operator) -> Callable[..., list[Any]]:
    """Return what serves as `run` for an operator's passes."""
    return partial(_run_staged, operator) if operator.stage else run


def _run_staged(
    operator: Operator,
    describe: Describe,
    arrays: Sequence[Any],
    options: Any,
    wrt: Wrt,
    place: Place,
) -> list[Any]:
    device, apart = place
    forms = [(a.shape, a.strides, a.dtype if device else a.dtype.newbyteorder("=")) for a in arrays]
    staging = Staging(operator, forms, options)
    if device and options.listed:
        _check_strides(staging, arrays)
    plan = _plan(staging.forms, staging.options, describe, wrt, place)
    inputs = [arrays[0], *arrays[staging.count :]]
    values = [None if interchange.device_of(array) else array for array in inputs[1:]]
    staged = staging.checked(values, apart)
    if not device:
        return plan(arrays)
    outputs = plan(inputs, staging.numbers(staged, arrays, device.address))
    if device.capturing():  # A replay reads the whole list again; see `Gpu.runner`.
        weakref.finalize(outputs[0], list.clear, [*arrays])
    return outputs


def _check_strides(staging: Staging, arrays: Sequence[Any]) -> None:
    for i in staging.misaligned(arrays[0].itemsize):
        _gpu_spec(arrays[i].shape, arrays[i].strides, arrays[i].dtype)


def run(
    describe: Describe, arrays: Sequence[Any], options: Any, wrt: Wrt, place: Place
) -> list[Any]:
    """The outputs of one pass."""
    forms = tuple([(array.shape, array.strides, array.dtype) for array in arrays])
    return _plan(forms, options, describe, wrt, place)(arrays)


@cached_plans
def _plan(forms: Sequence[Form], options: Any, describe: Describe, wrt: Wrt, place: Place) -> _Plan:
    if place[0]:
        return _plan_on_gpu(forms, options, describe, wrt, *place)
    step = describe([_spec(*form) for form in forms], options, wrt)

    def run_on_cpu(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = [allocator(np, spec)() for spec in step.outputs]
        for output, value in zip(outputs, step.cpu(*arrays), strict=True):
            output[...] = value
        return outputs

    return with_warnings(step, run_on_cpu)


@for_any_size
def _plan_on_gpu(
    forms: Sequence[Form],
    options: Any,
    describe: Describe,
    wrt: Wrt,
    device: Gpu,
    on_host: tuple[int, ...],
) -> _Plan:
    specs = [
        _spec(*form)._replace(host=True) if i in on_host else _gpu_spec(*form)
        for i, form in enumerate(forms)
    ]
    step = describe_folded(describe, specs, options, wrt)
    run = device.runner(step, len(specs))
    if on_host:
        to_host = tuple(i for i, spec in enumerate(step.outputs) if spec.host)
        run = partial(_run_with_numbers, run, device, on_host, to_host)
    return with_warnings(step, run)


def _run_with_numbers(
    run: Callable[..., list[Any]],
    device: Gpu,
    on_host: Sequence[int],
    to_host: Sequence[int],
    arrays: Sequence[Any],
    numbers: Sequence[float] | None = None,
) -> list[Any]:
    inputs = list(arrays)
    if numbers is None:
        numbers = [number for i in on_host for number in inputs[i].ravel().tolist()]
    for i in on_host:
        inputs[i] = inputs[0]  # any array on the GPU, since no launch names this one
    outputs = run(inputs, numbers)
    for i in to_host:
        outputs[i] = device.to_host(outputs[i])
    return outputs


def _spec(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> Spec:
    return Spec(shape, tuple(stride // dtype.itemsize for stride in strides), dtype.name)


def _gpu_spec(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> Spec:
    if not dtype.isnative or any(stride % dtype.itemsize for stride in strides):
        raise ValueError(
            f"An array of type {dtype.str} with strides of {strides} bytes cannot be read in "
            "place. Pass a copy in native byte order, whose strides are whole elements."
        )
    return _spec(shape, strides, dtype)
