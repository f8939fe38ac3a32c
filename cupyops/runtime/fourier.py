"""Fourier transforms by cuFFT, in a work area that the caller brings.

CuPy's own plans each hold a work area, which all streams then share, and so cuFFT is called here.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

# cuFFT's name and number of each kind of transform, by whether it is real and inverse.
_KINDS = {
    "float32": {(True, False): ("R2C", 0x2A), (True, True): ("C2R", 0x2C), None: ("C2C", 0x29)},
    "float64": {(True, False): ("D2Z", 0x6A), (True, True): ("Z2D", 0x6C), None: ("Z2Z", 0x69)},
}
_OUT_OF_MEMORY = 2


class Transform(NamedTuple):
    """A Fourier transform of `batch` dense arrays of one to three `lengths`, not normalised.

    A complex array has a last axis of 2. A real transform keeps only half of the spectrum along the
    last length, and its inverse spoils its input.
    """

    lengths: tuple[int, ...]
    batch: int
    is_real: bool
    is_inverse: bool
    dtype: str

    def cpu(self, array: np.ndarray) -> np.ndarray:
        """Return the definition's result, with a first axis for `batch`."""
        from scipy import fft

        axes, lengths = range(1, len(self.lengths) + 1), self.lengths
        array = np.ascontiguousarray(array, self.dtype)
        if self.is_real and not self.is_inverse:
            result = fft.rfftn(array.reshape(-1, *lengths), axes=axes)
        else:
            spectrum = array.reshape(self.batch, *lengths[:-1], -1).view(f"c{2 * array.itemsize}")
            inverse = fft.irfftn if self.is_real else fft.ifftn
            function, norm = (inverse, "forward") if self.is_inverse else (fft.fftn, "backward")
            result = function(spectrum, lengths, axes, norm)
        return np.ascontiguousarray(result).view(self.dtype)


class Plan:
    """A transform on the device that is current. It needs a work area of `work_bytes`."""

    def __init__(
        self, transform: Transform, make_current: Callable[[], AbstractContextManager[None]]
    ) -> None:
        lengths, batch, is_real, is_inverse, dtype = transform
        name, kind = _KINDS[dtype][(True, is_inverse) if is_real else None]
        self._name, self._direction = f"Exec{name}", [] if is_real else [1 if is_inverse else -1]
        self._make_current, self._lock = make_current, threading.Lock()
        self._handle, size, long = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_longlong
        _call("Create", ctypes.byref(self._handle))
        weakref.finalize(self, _library().cufftDestroy, self._handle).atexit = False
        _call("SetAutoAllocation", self._handle, 0)
        shape, dense = (long * len(lengths))(*lengths), (None, long(1), long(1))
        layout = len(lengths), shape, *dense, *dense, kind, long(batch)
        _call("MakePlanMany64", self._handle, *layout, ctypes.byref(size))
        self.work_bytes = size.value

    def launch(self, addresses: list[int], stream: int, numbers: Sequence[float]) -> None:
        source, target, work = map(ctypes.c_void_p, addresses)
        with self._lock, self._make_current():
            _call("SetStream", self._handle, ctypes.c_void_p(stream))
            if self.work_bytes:  # cuFFT fails if even an empty one has its input's address.
                _call("SetWorkArea", self._handle, work)
            _call(self._name, self._handle, source, target, *self._direction)


@cache
def _library() -> ctypes.CDLL:
    loaded = import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cufft")
    return ctypes.CDLL(loaded.abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cufft{name}")(*arguments):
        error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"cufft{name} failed with status {status}.")
