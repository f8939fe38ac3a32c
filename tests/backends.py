"""The places where one test can run: the NumPy definition, the emulator and a GPU."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch

from cupyops.runtime import arrays, gpu
from cupyops.runtime.plans import cached_plans
from cupyops.torch import _execute, _latest
from tests.emulator.memory import is_emulated

# For a test on `backend` that the emulator cannot run, or not soon enough.
cpu_and_gpu = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
# For one that is about the kernels, and has nothing to say of the NumPy definition.
with_kernels = pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


class Backend(NamedTuple):
    name: str
    put: Callable  # a C-ordered copy of a NumPy array, on this backend
    get: Callable  # back to NumPy


def missing(what):
    """Skip for want of a tool, except in CI, which must have it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def on_cpu():
    return Backend("cpu", lambda array: np.array(array, order="C"), np.asarray)


def on_gpu():
    import cupy

    return Backend("cuda", lambda array: cupy.asarray(np.array(array, order="C")), cupy.ndarray.get)


def on_emulator(emulator, monkeypatch):
    """Arrays in the emulator's memory run its kernels. Other NumPy arrays stay on the CPU."""
    monkeypatch.setattr(arrays, "device_of", lambda a: emulator if is_emulated(a) else None)
    monkeypatch.setattr(gpu, "current_gpu", lambda: emulator)

    def get(array):
        assert is_emulated(array)
        return np.array(array)

    return Backend("emulated", emulator.put, get)


def emulate_tensors(emulator, monkeypatch):
    """CPU tensors run the emulator's kernels, and their outputs lie in its memory."""
    guards = torch._C._dynamo.guards

    def empty(shape, strides, dtype):
        tensor = guards._empty_strided_cpu(shape, strides, dtype)
        if tensor.nbytes:
            memory = emulator.allocate(tensor.nbytes).bytes
            tensor.set_(torch.from_numpy(memory).untyped_storage(), 0, shape, strides)
        return tensor

    monkeypatch.setattr(guards, "_empty_strided_cuda", empty)
    monkeypatch.setattr(_execute, "gpu_of", lambda device: emulator)
    monkeypatch.setattr(_execute, "current_index", lambda: None)
    monkeypatch.setattr(_execute, "stream_of", lambda index: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", emulator.capturing)
    # The caches must not mix these plans with the CPU's.
    monkeypatch.setattr(_execute, "_plan", cached_plans(_execute._plan.__wrapped__))
    monkeypatch.setattr(_latest, "_LATEST", {})
