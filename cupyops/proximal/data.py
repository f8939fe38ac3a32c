"""The arrays of a model, and how they reach the device and the type that a call works in."""

from collections.abc import Iterable
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from cupyops.proximal.shapes import Shape
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks, gpu
from cupyops.runtime.gpu import Gpu, namespace, working_on

ALIGNMENT = 16  # bytes. Generated kernels rely on it for their wide loads and stores.


class Data:
    """An array that never changes, with a copy for each device and type that has needed it."""

    def __init__(self, name: str, array: Any, device: Gpu | None = None) -> None:
        """Takes `array` over. `device` holds it."""
        self.name = name
        self.array = array
        self.device = device
        self._copies: dict[tuple[Gpu | None, str], Any] = {}

    @classmethod
    def of(cls, name: str, value: Any) -> "Data":
        """A copy of what a user passed, so that a later write to that changes nothing here."""
        array = real_array(name, value)
        device = interchange.device_of(array)
        return cls(name, device.copy(array) if device else np.array(array), device)

    @property
    def shape(self) -> Shape:
        return self.array.shape  # type: ignore[no-any-return]

    @property
    def xp(self) -> ModuleType:
        return namespace(self.device)

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest number. Both are NaN if any is."""
        with working_on(self.device):
            array = abs(self.array) if self.array.dtype.kind == "c" else self.array
            return float(array.min()), float(array.max())

    @cached_property
    def typical(self) -> float:
        """The root mean square, with infinities as 0."""
        with working_on(self.device):
            array = self.xp.nan_to_num(self.array.astype("float64"), posinf=0, neginf=0)
            return float((array * array).mean() ** 0.5)

    def derived(self, array: Any, name: str | None = None) -> "Data":
        return Data(name or self.name, array, self.device)

    def on(self, device: Gpu | None, dtype: str) -> Any:
        """The array, dense. The first call for a GPU waits, so that any stream may then read it."""
        if (device, dtype) not in self._copies:
            check_reaches(self.name, self.device, device)
            copy = dense(self.array, device, dtype)
            if device:
                device.wait()
            self._copies[device, dtype] = copy
        return self._copies[device, dtype]

    def view(self, shape: Shape | None = None) -> Any:
        """The array for a user to see, broadcast. Writing to it cannot change this one."""
        array = self.device.copy(self.array) if self.device else self.array
        return self.xp.broadcast_to(array, self.shape if shape is None else shape)

    def like(self, array: Any) -> Any:
        """The array, on the device and in the type of another."""
        return self.on(interchange.device_of(array), array.dtype.name)


def real_array(name: str, value: Any) -> Any:
    array = interchange.as_array(name, value)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} has type {array.dtype}, but it must hold real numbers.")
    return array


def arithmetic_type(*arrays: Any) -> str:
    """float32, unless an array holds numbers that only float64 can."""
    wide = any(a.itemsize > (4 if a.dtype.kind == "f" else 2) for a in arrays)
    return "float64" if wide else "float32"


def first_gpu(devices: Iterable[Gpu | None]) -> Gpu | None:
    return next(filter(None, devices), None)


def wants_gpu(device: str | None) -> bool:
    if device is not None:
        checks.choice("device", device, ("cpu", "cuda"))
    return device == "cuda"


def chosen_device(device: str | None, home: Gpu | None) -> Gpu | None:
    """The place that a `device` argument names, for data whose GPU is `home`."""
    if wants_gpu(device):
        return home or gpu.current_gpu()
    return None if device == "cpu" else home


def check_reaches(
    name: str, source: Gpu | None, target: Gpu | None, user: str = "the array that it is used with"
) -> None:
    """Host data may go to any GPU, but GPU data stays where it is."""
    if source not in (None, target):
        raise interchange.mixed_devices((name, user), (source, target))


def is_dense(array: Any, device: Gpu, dtype: str) -> bool:
    """Whether a generated kernel can work on the array in place."""
    return (
        interchange.device_of(array) is device
        and array.dtype == dtype
        and array.flags.c_contiguous
        and device.address(array) % ALIGNMENT == 0
    )


def dense(array: Any, device: Gpu | None, dtype: str) -> Any:
    """The array on a device, in a type and in C order. It is copied only if it must be."""
    if device is None:
        return np.asarray(array, dtype, order="C")
    return array if is_dense(array, device, dtype) else device.put(array, dtype)
