"""The places where one test can run: the NumPy definition, the emulator and a GPU."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

from cupyops.runtime import arrays, gpu
from cupyops.runtime.plans import cached_plans
from cupyops.torch import _execute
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
    plain_allocator = _execute.allocator

    def allocator(spec, device):
        # A compiler's fake tensors have no memory to guard.
        if torch._C._len_torch_dispatch_stack() or device.type == "meta" or spec.size == 0:
            return plain_allocator(spec, device)
        return partial(empty, spec)

    def empty(spec):
        dtype = getattr(torch, spec.dtype)
        memory = emulator.allocate(spec.size * dtype.itemsize).bytes
        storage = torch.from_numpy(memory).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage, 0, spec.shape, spec.strides)

    monkeypatch.setattr(_execute, "allocator", allocator)
    monkeypatch.setattr(_execute, "gpu_of", lambda device: emulator)
    monkeypatch.setattr(_execute, "stream_of", lambda index: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", emulator.capturing)
    # The cache must not mix these plans with the CPU's.
    monkeypatch.setattr(_execute, "_plan", cached_plans(_execute._plan.__wrapped__))
