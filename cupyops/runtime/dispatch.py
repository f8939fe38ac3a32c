"""The array API's front end: runs an operator's passes on NumPy or CuPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cupyops.runtime import arrays as interchange
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.operator import Describe, Operator, Wrt, cached_plans
from cupyops.runtime.spec import Spec, allocator


def call(operator: Operator, values: Sequence[Any], options: Any) -> Any:
    """The operator's result alone."""
    arrays, options, device = gather(operator, values, options)
    return run(operator.forward, arrays, options, (), device)[0]


def gather(
    operator: Operator, values: Sequence[Any], options: Any
) -> tuple[list[Any], Any, Gpu | None]:
    """A user's inputs as arrays, the options with any layout that they imply, and their device."""
    arrays = list(map(interchange.as_array, operator.inputs, values))
    devices = list(map(interchange.device_of, arrays))
    if devices.count(devices[0]) != len(devices):
        raise interchange.mixed_devices(operator.inputs, devices)
    implied = devices[0] is None and any(map(interchange.is_colour_picture, values))
    if implied and getattr(options, "layout", "") is None:
        options = options._replace(layout="HWC")
    return arrays, options, devices[0]


def run(
    describe: Describe, arrays: Sequence[Any], options: Any, wrt: Wrt, device: Gpu | None
) -> list[Any]:
    """The outputs of one pass."""
    forms = tuple([(array.shape, array.strides, array.dtype) for array in arrays])
    return _plan(describe, forms, options, wrt, device)(arrays)


@cached_plans
def _plan(
    describe: Describe, forms: Sequence[Any], options: Any, wrt: Wrt, device: Gpu | None
) -> Callable[[Sequence[Any]], list[Any]]:
    if device:
        return device.runner(describe([_gpu_spec(*form) for form in forms], options, wrt))
    step = describe([_spec(*form) for form in forms], options, wrt)

    def run_on_cpu(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = [allocator(np, spec)() for spec in step.outputs]
        for output, value in zip(outputs, step.cpu(*arrays), strict=True):
            output[...] = value
        return outputs

    return run_on_cpu


def _spec(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> Spec:
    return Spec(shape, tuple(stride // dtype.itemsize for stride in strides), dtype.name)


def _gpu_spec(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> Spec:
    if not dtype.isnative or any(stride % dtype.itemsize for stride in strides):
        raise ValueError(
            f"An array of type {dtype.str} with strides of {strides} bytes cannot be read in "
            "place. Pass a copy in native byte order, whose strides are whole elements."
        )
    return _spec(shape, strides, dtype)
