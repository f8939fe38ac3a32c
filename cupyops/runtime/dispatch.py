"""The array API's front end: runs an operator's passes on NumPy or CuPy arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from cupyops.runtime import arrays as interchange
from cupyops.runtime import parameters
from cupyops.runtime.aliases import AnyOptions, Array, ArrayLike
from cupyops.runtime.batches import describe_folded
from cupyops.runtime.gpu import Gpu, keep_for_replays
from cupyops.runtime.lists import Reader, Staging, first_unlike
from cupyops.runtime.operator import Describe, Operator, Wrt
from cupyops.runtime.plans import Form, cached_plans, for_any_size, with_warnings
from cupyops.runtime.spec import Spec, allocator

# Where a pass runs: its GPU or None, and the indices of the inputs that are apart, on the host.
Place = tuple[Gpu | None, tuple[int, ...]]

_Plan = Callable[..., list[Array]]  # of the arrays, and on a GPU perhaps of the call's numbers

_ON_GPU = Reader(attrgetter("strides"))
_ON_CPU = _ON_GPU._replace(dtype=lambda array: array.dtype.newbyteorder("="))  # which may differ


def call(operator: Operator, values: Sequence[ArrayLike], options: AnyOptions) -> Any:
    """Return what the operator's public function does, with no gradients."""
    arrays, options, place = gather(operator, values, options)
    return operator.returned(run(operator, operator.forward, arrays, options, (), place), options)


def gather(
    operator: Operator, values: Sequence[ArrayLike], options: AnyOptions
) -> tuple[list[Array], AnyOptions, Place]:
    """Return a user's inputs as arrays, the options with all that they imply, and where they
    are."""
    names, images = operator.names(options), operator.listed(options) or operator.images
    arrays = list(map(interchange.as_array, names, values[:images]))
    devices = list(map(interchange.device_of, arrays))
    device = devices[0]
    if i := first_unlike(devices):
        raise interchange.mixed_devices((names[0], names[i]), (device, devices[i]))
    implied = device is None and any(map(interchange.is_colour_picture, values))
    if implied and getattr(options, "layout", "") is None:
        options = options._replace(layout="HWC")
    if len(values) == images:
        return arrays, options, (device, ())
    if operator.stage:
        rest, on_host = _integers(names[0], names[images:], values[images:], device)
    else:
        rest, options, on_host = parameters.gather(operator, (*values[images:],), options, device)
    return arrays + rest, options, (device, on_host)


def _integers(
    first: str, names: Sequence[str], values: Sequence[ArrayLike], device: Gpu | None
) -> tuple[list[Array], tuple[int, ...]]:
    """Return the inputs that follow a batch or a list, and the indices of those apart from it."""
    arrays = list(map(interchange.as_integers, names, values))
    devices = list(map(interchange.device_of, arrays))
    for name, other in zip(names, devices, strict=True):
        if other and other is not device:
            raise interchange.mixed_devices((first, name), (device, other))
    return arrays, tuple([i for i, other in enumerate(devices, 1) if other is not device])


def run(
    operator: Operator,
    describe: Describe,
    arrays: Sequence[Array],
    options: AnyOptions,
    wrt: Wrt,
    place: Place,
) -> list[Array]:
    """Return the outputs of one of an operator's passes."""
    if operator.stage:
        return _run_staged(operator, describe, arrays, options, wrt, place)
    forms = tuple([(array.shape, array.strides, array.dtype) for array in arrays])
    return _plan(forms, options, describe, wrt, place)(arrays)


def _run_staged(
    operator: Operator,
    describe: Describe,
    arrays: Sequence[Array],
    options: AnyOptions,
    wrt: Wrt,
    place: Place,
) -> list[Array]:
    (device, apart), listed, later = place, arrays[: options.listed], arrays[options.images :]
    reader = _ON_GPU if device else _ON_CPU
    forms = tuple([(each.shape, each.strides, reader.dtype(each)) for each in (arrays[0], *later)])
    staging = Staging(operator, forms, options, listed, reader)
    if device and listed:
        for i in staging.misaligned(arrays[0].itemsize):
            _gpu_spec(listed[i].shape, listed[i].strides, listed[i].dtype)  # which refuses it
    plan = _plan(staging.forms, staging.options, describe, wrt, place)
    staged = staging.checked([None if interchange.device_of(a) else a for a in later], apart)
    if not device:
        return plan(arrays)
    outputs = plan([arrays[0], *later], staging.numbers(staged, arrays, device.address))
    if device.capturing():
        keep_for_replays(outputs[0], arrays)
    return outputs


@cached_plans
def _plan(
    forms: Sequence[Form], options: AnyOptions, describe: Describe, wrt: Wrt, place: Place
) -> _Plan:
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
    options: AnyOptions,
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
        run = partial(_run_with_numbers, run, on_host)
    return with_warnings(step, run)


def _run_with_numbers(
    run: _Plan,
    on_host: Sequence[int],
    arrays: Sequence[Array],
    numbers: Sequence[float] | None = None,
) -> list[Array]:
    inputs = list(arrays)
    if numbers is None:
        numbers = [number for i in on_host for number in inputs[i].ravel().tolist()]
    for i in on_host:
        inputs[i] = inputs[0]  # any array on the GPU, since no launch names this one
    return run(inputs, numbers)


def _spec(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> Spec:
    return Spec(shape, tuple(stride // dtype.itemsize for stride in strides), dtype.name)


def _gpu_spec(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> Spec:
    if not dtype.isnative or any(stride % dtype.itemsize for stride in strides):
        raise ValueError(
            f"An array of type {dtype.str} with strides of {strides} bytes cannot be read in "
            "place. Pass a copy in native byte order, whose strides are whole elements."
        )
    return _spec(shape, strides, dtype)
