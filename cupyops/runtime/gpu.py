"""The one seam between plans and a device: load, launch and allocate."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

from cupyops.runtime.kernel import COMPILER_OPTIONS, Kernel, Launch, Limits
from cupyops.runtime.operator import Pass
from cupyops.runtime.spec import allocator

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


class _Stream:
    """All that a CuPy launch reads of a stream. Wrapping a foreign one properly costs far more."""

    __slots__ = ("ptr",)

    def __init__(self, ptr: int) -> None:
        self.ptr = ptr


class Gpu:
    """One CUDA device. Get it from `gpu`, so that each device has one."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.xp = import_cupy()
        self._get_device = self.xp.cuda.runtime.getDevice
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
            bound = [self._bind(launch) for launch in launches]

        def launcher(addresses: Sequence[int], stream: int) -> None:
            if self._get_device() != self.index:
                with self.current():
                    return launcher(addresses, stream)
            queue = _Stream(stream)
            # A Python int is passed in 64 bits, as a pointer is. None is a null pointer.
            for function, grid, block, shared_bytes, parameters, arrays in bound:
                arguments = [parameters, *[i if i is None else addresses[i] for i in arrays]]
                function(grid, block, arguments, shared_mem=shared_bytes, stream=queue)

        return launcher

    def runner(self, step: Pass) -> Callable[[Sequence[Any]], list[Any]]:
        """A function that runs a pass on CuPy arrays, with CuPy's memory and current stream."""
        launcher = self.load(step.cuda(self.limits))
        allocators = [allocator(self.xp, spec) for spec in (*step.outputs, *step.scratch)]
        get_stream = self.xp.cuda.get_current_stream

        def run(inputs: Sequence[Any]) -> list[Any]:
            if self._get_device() != self.index:
                with self.current():
                    return run(inputs)
            made = [allocate() for allocate in allocators]
            stream = get_stream(self.index)
            launcher([array.data.ptr for array in (*inputs, *made)], stream.ptr)
            if stream.ptr and stream.is_capturing():
                # A replay uses these addresses again, so the pool must not reuse them for as long
                # as the result can be read.
                weakref.finalize(made[0], list.clear, [*inputs, *made[1:]])
            return made[: len(step.outputs)]

        return run

    def _bind(self, launch: Launch) -> tuple[Any, ...]:
        # Without its members' names, which NumPy would otherwise list at every launch.
        parameters = launch.parameters.view(f"V{launch.parameters.itemsize}")
        grid, block = (launch.blocks,), (launch.threads,)
        return self._function(launch), grid, block, launch.shared_bytes, parameters, launch.arrays

    def _function(self, launch: Launch) -> Any:
        kernel = launch.kernel
        if kernel not in self._functions:
            module = self.xp.RawModule(code=kernel.source(), options=COMPILER_OPTIONS)
            function = module.get_function(kernel.name)
            if launch.shared_bytes > _DEFAULT_SHARED_LIMIT:
                function.max_dynamic_shared_size_bytes = launch.shared_bytes
            self._functions[kernel] = function
        return self._functions[kernel]


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
