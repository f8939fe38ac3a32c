"""Checks of users' arrays, and the device and the type that a call works in."""

from typing import Any

import numpy as np

from cupyops.compiler.graph.known import Given
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks, gpu
from cupyops.runtime.gpu import Gpu


def real_array(name: str, value: Any) -> Any:
    array = interchange.as_array(name, value)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} has type {array.dtype}, but it must hold real numbers.")
    return array


def copied(array: Any) -> Any:
    device = interchange.device_of(array)
    return device.copy(array) if device else np.array(array)


def given(name: str, value: Any) -> Given:
    """Return a leaf with a copy of what a user passed, so that a later write changes nothing."""
    array = real_array(name, value)
    if not array.size:
        raise ValueError(f"{name} has shape {array.shape}, so it is empty.")
    return Given(name, copied(array))


def shown(array: Any, shape: tuple[int, ...]) -> Any:
    """Return an array for a user to see, broadcast. Writing to it cannot change the original."""
    return np.broadcast_to(copied(array) if interchange.device_of(array) else array, shape)


def arithmetic_type(*arrays: Any) -> str:
    """Return float32, unless an array holds numbers that only float64 can."""
    wide = any(a.itemsize > (4 if a.dtype.kind == "f" else 2) for a in arrays)
    return "float64" if wide else "float32"


def wants_gpu(device: str | None) -> bool:
    if device is not None:
        checks.choice("device", device, ("cpu", "cuda"))
    return device == "cuda"


def chosen_device(device: str | None, home: Gpu | None) -> Gpu | None:
    """Return the place that a `device` argument names, for data whose GPU is `home`."""
    if wants_gpu(device):
        return home or gpu.current_gpu()
    return None if device == "cpu" else home
