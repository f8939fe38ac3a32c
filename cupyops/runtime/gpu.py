"""The one seam between plans and a device: load, launch and allocate."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from cupyops.runtime.kernel import COMPILER_OPTIONS, Kernel, Launch, Limits
from cupyops.runtime.spec import Spec, empty

# Runs a pass's launches, given the addresses of its arrays and a CUDA stream's handle.
Launcher = Callable[[Sequence[int], int], None]

_DEFAULT_SHARED_LIMIT = 48 * 1024


def import_cupy() -> ModuleType:
    try:
        import cupy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Data on a GPU needs CuPy. Install cupyops with its extra cuda12 or cuda13, "
            "whichever matches the CUDA version that nvidia-smi reports."
        ) from error
    return cupy  # type: ignore[no-any-return]


class _Stream(NamedTuple):
    """All that a CuPy launch reads of a stream. Wrapping a foreign one properly costs far more."""

    ptr: int


class Gpu:
    """One CUDA device. Get it from `gpu`, so that each device has one."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.xp = import_cupy()
        self._functions: dict[Kernel, Any] = {}
        attributes = self.current().attributes
        self.limits = Limits(
            attributes["MultiProcessorCount"],
            attributes["MaxSharedMemoryPerBlockOptin"],
            attributes["MaxSharedMemoryPerMultiprocessor"],
        )

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    def current(self) -> Any:
        """A context in which this is the current device."""
        return self.xp.cuda.Device(self.index)

    def load(self, launches: Sequence[Launch]) -> Launcher:
        """Compile the launches' kernels, or take them from a cache, and bind their arguments."""
        with self.current():
            bound = [(self._function(launch), _opaque(launch), launch) for launch in launches]

        def launcher(addresses: Sequence[int], stream: int) -> None:
            queue = _Stream(stream)
            with self.current():
                for function, parameters, (_, blocks, threads, shared_bytes, _, arrays) in bound:
                    # A Python int is passed in 64 bits, as a pointer is.
                    arguments = [parameters, *[0 if i is None else addresses[i] for i in arrays]]
                    function(
                        (blocks,), (threads,), arguments, shared_mem=shared_bytes, stream=queue
                    )

        return launcher

    def empty(self, spec: Spec) -> Any:
        """An uninitialised CuPy array, on the current device."""
        return empty(self.xp, spec)

    def launch(self, launcher: Launcher, arrays: Sequence[Any], result: Any) -> None:
        """Run on CuPy arrays, on CuPy's current stream."""
        stream = self.xp.cuda.get_current_stream(self.index)
        launcher([array.data.ptr for array in arrays], stream.ptr)
        if stream.ptr and stream.is_capturing():
            # A replay uses these addresses again, so the pool must not reuse them while the result
            # can still be read.
            weakref.finalize(result, list.clear, [a for a in arrays if a is not result])

    def _function(self, launch: Launch) -> Any:
        kernel = launch.kernel
        if kernel not in self._functions:
            module = self.xp.RawModule(code=kernel.source(), options=COMPILER_OPTIONS)
            function = module.get_function(kernel.name)
            if launch.shared_bytes > _DEFAULT_SHARED_LIMIT:
                function.max_dynamic_shared_size_bytes = launch.shared_bytes
            self._functions[kernel] = function
        return self._functions[kernel]


def _opaque(launch: Launch) -> np.ndarray:
    """The struct without its members' names, which NumPy would otherwise list at every launch."""
    return launch.parameters.view(f"V{launch.parameters.itemsize}")


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
