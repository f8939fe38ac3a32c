"""The one seam between plans and a device: load, launch and allocate."""

import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cupyops.runtime import fourier, steps
from cupyops.runtime.aliases import Array
from cupyops.runtime.installation import explained, import_cupy
from cupyops.runtime.kernel import COMPILER_OPTIONS, Kernel, Launch, Limits
from cupyops.runtime.launcher import DriverLauncher, sized
from cupyops.runtime.operator import Pass
from cupyops.runtime.spec import Spec, allocator, item_size
from cupyops.runtime.steps import Launcher, Step
from cupyops.runtime.streams import using

_MOST_TRANSFORMS = 64
_MOST_COPIED = 2**16  # bytes: a longer copy from ordinary memory may wait for its stream

_address: Callable[[Array], int] = attrgetter("data.ptr")


class Gpu:
    """One CUDA device. Get it from `gpu`, so that each device has one."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.xp = import_cupy()
        self._get_device = self.xp.cuda.runtime.getDevice
        self._functions: dict[Kernel, Any] = {}
        self.fourier = lru_cache(_MOST_TRANSFORMS)(self._fourier)
        attributes = self.xp.cuda.Device(index).attributes
        self.limits = Limits(
            attributes["MultiProcessorCount"],
            attributes["MaxSharedMemoryPerBlockOptin"],
            attributes["MaxSharedMemoryPerMultiprocessor"],
        )

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the current device for a while."""
        with self.xp.cuda.Device(self.index):
            self.xp.cuda.runtime.setDevice(self.index)  # a new thread has no context until this
            try:
                yield
            except (ImportError, OSError, RuntimeError) as error:
                # NVRTC and cuFFT are loaded at their first use, which is always in here.
                if better := explained(error):
                    raise better from error
                raise

    @contextmanager
    def on_stream(self, handle: int) -> Iterator[None]:
        """For a while, make this device and a framework's stream CuPy's current ones."""
        with self.current(), using(self.xp, self._borrowed(handle)):
            yield

    def follow(self, handle: int) -> None:
        """Make CuPy's current stream wait for what another has queued. The host does not wait."""
        with self.current():
            if handle != self.stream():
                self.xp.cuda.get_current_stream().wait_event(self._borrowed(handle).record())

    def waiter(self, handle: int) -> Callable[[], None]:
        """Return a function that waits for a stream, even once its user has let go of it."""
        current = self.xp.cuda.get_current_stream(self.index)
        stream = current if current.ptr == handle else self._borrowed(handle)
        return partial(_wait_for, stream)

    def capturing(self, handle: int | None = None) -> bool:
        """Whether a stream, by default CuPy's current one, is being captured in a CUDA graph."""
        handle = self.stream() if handle is None else handle
        return bool(handle and self.xp.cuda.runtime.streamIsCapturing(handle))

    def copy(self, array: Array) -> Array:
        with self.current():
            if not array.flags.c_contiguous:
                return array.copy(order="K")
            copy = self.xp.empty(array.shape, array.dtype)
            self.write(copy, array)
            return copy

    def empty(self, spec: Spec) -> Array:
        with self.current():
            return allocator(self.xp, spec)()

    def view(self, address: int, spec: Spec) -> Array:
        """Return a dense array on memory that stays its owner's."""
        cuda, size = self.xp.cuda, spec.size * item_size(spec.dtype)
        memory = cuda.MemoryPointer(cuda.UnownedMemory(address, size, None, self.index), 0)
        return self.xp.ndarray(spec.shape, spec.dtype, memory)

    def number(self, value: Any, dtype: Any) -> Array:
        """Return a 0-d array here."""
        if self._get_device() == self.index:
            return self.xp.full((), value, dtype)
        with self.current():
            return self.number(value, dtype)

    def put(self, array: Array, dtype: str) -> Array:
        """Return a C-ordered copy, here, of an array that is here or on the host."""
        with self.current():
            return self.xp.array(array, dtype, order="C")

    def write(self, array: Array, source: Array) -> None:
        """Fill a dense array from one of its shape and type, which is here or on the host."""
        if isinstance(source, np.ndarray):
            array.set(source)
        else:  # An assignment would launch a kernel, which takes the host three times as long.
            array.data.copy_from_device_async(source.data, source.nbytes)

    def upload(self, address: int, numbers: "array[float]", stream: int) -> None:
        """Queue a copy of the host's numbers, which the driver has read when this returns."""
        runtime, (source, count) = self.xp.cuda.runtime, numbers.buffer_info()
        with self.current():
            for start in range(0, 8 * count, _MOST_COPIED):
                size, kind = min(8 * count - start, _MOST_COPIED), runtime.memcpyHostToDevice
                runtime.memcpyAsync(address + start, source + start, size, kind, stream)

    def mark(self, stream: int) -> Any:
        """Return an event that happens when a stream has done what it has queued by now."""
        with self.current():
            return self._borrowed(stream).record()

    def download(self, copies: Iterable[tuple[int, int, int]], mark: Any) -> None:
        """Wait for a mark alone, and copy bytes: each a source, a target on the host and a size."""
        runtime = self.xp.cuda.runtime
        with self.current():
            mark.synchronize()
            for source, target, size in copies:
                runtime.memcpyAsync(
                    target, source, size, runtime.memcpyDeviceToHost, self._aside.ptr
                )
            self._aside.synchronize()

    def address(self, array: Array) -> int:
        return _address(array)

    def stream(self) -> int:
        """Return the handle of CuPy's current stream."""
        return self.xp.cuda.get_current_stream(self.index).ptr  # type: ignore[no-any-return]

    def record(self, queue: Callable[[int], None]) -> Callable[[], None]:
        """Capture what `queue` launches on the stream that it is given, and return a function that
        replays that on CuPy's current stream. Call both with this device current."""
        stream = self.xp.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        try:
            queue(stream.ptr)
        finally:
            graph = stream.end_capture()
        return graph.launch  # type: ignore[no-any-return]

    def wait(self) -> None:
        """Wait until CuPy's current stream is done."""
        self.xp.cuda.get_current_stream(self.index).synchronize()

    def to_host(self, array: Array) -> Array:
        return array.get()

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """Compile kernels side by side, ahead of their loading."""

        def compile_one(kernel: Kernel) -> None:
            with self.current():
                self._function(kernel)

        if missing := {kernel for kernel in kernels if kernel not in self._functions}:
            with ThreadPoolExecutor() as compilers:
                list(compilers.map(compile_one, missing))

    def load(self, sequence: Sequence[Step]) -> Launcher:
        return steps.load(self, sequence)

    def bind(self, launches: Sequence[Launch]) -> Launcher:
        """Compile the launches' kernels, or take them from a cache, and bind their arguments."""
        with self.current():
            functions = [self._function(launch.kernel).kernel.ptr for launch in launches]
            launcher = DriverLauncher(self.xp.cuda.driver, self.current, launches)
        return partial(launcher.launch, tuple(map(sized, functions, launches)))

    def runner(self, step: Pass, inputs: int) -> Callable[..., list[Array]]:
        """Return a function that runs a pass on so many CuPy arrays, with CuPy's memory and stream.

        It may be given the first of its outputs and scratch arrays, as `into`.
        """
        launches = step.cuda(self.limits)
        specs = step.arrays_for(launches, inputs)
        allocators = tuple(allocator(np if spec.host else self.xp, spec) for spec in specs)
        address = _address_anywhere if any(spec.host for spec in specs) else _address
        return partial(self._run, self.load(launches), allocators, len(step.outputs), address)

    def _run(
        self,
        launcher: Launcher,
        allocators: Sequence[Callable[[], Array]],
        outputs: int,
        address: Callable[[Array], int],
        inputs: Sequence[Array],
        numbers: Sequence[float] = (),
        into: Sequence[Array] = (),
    ) -> list[Array]:
        if self._get_device() != self.index:
            with self.current():
                return self._run(launcher, allocators, outputs, address, inputs, numbers, into)
        made = [*into, *[allocate() for allocate in allocators[len(into) :]]]
        stream = self.xp.cuda.get_current_stream(self.index)
        launcher([*map(address, (*inputs, *made))], stream.ptr, numbers)
        if stream.ptr and stream.is_capturing():
            keep_for_replays(made[0], (*inputs, *made[1:]))
        return made[:outputs]

    @cached_property
    def _aside(self) -> Any:
        """A stream that waits for no other. Read it with this device current."""
        return self.xp.cuda.Stream(non_blocking=True)

    def _fourier(self, transform: fourier.Transform) -> fourier.Plan:
        with self.current():
            return fourier.Plan(transform, self.current)

    def _borrowed(self, handle: int) -> Any:
        """Return a CuPy stream for a handle that stays its owner's."""
        cuda = self.xp.cuda
        if not handle:
            return cuda.Stream.null
        if not hasattr(cuda.Stream, "from_external"):  # CuPy 13
            return cuda.ExternalStream(handle)
        return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))

    def _function(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            module = self.xp.RawModule(code=kernel.source(), options=COMPILER_OPTIONS)
            try:
                function = module.get_function(kernel.name)
            except OSError as error:
                raise type(error)(
                    f"CuPy could not cache a compiled kernel: {error}. Start Python with "
                    "CUPY_CACHE_DIR set to a folder that you can write to, or with "
                    "CUPY_CACHE_IN_MEMORY=1."
                ) from error
            # The launches of one kernel may differ in their shared memory, so allow the most.
            function.max_dynamic_shared_size_bytes = self.limits.shared_per_block
            # If another thread was quicker, keep its function: plans hold only the address.
            self._functions.setdefault(kernel, function)
        return self._functions[kernel]


def keep_for_replays(result: Array, arrays: Iterable[Array]) -> None:
    """Keep the pool from reusing arrays that a CUDA graph names, while its result can be read."""
    weakref.finalize(result, list.clear, [*arrays])


def _address_anywhere(array: Array) -> int:
    return array.ctypes.data if type(array) is np.ndarray else _address(array)


def _wait_for(stream: Any) -> None:
    if not (stream.ptr and stream.is_capturing()):
        stream.synchronize()


_GPUS: dict[int, Gpu] = {}


def gpu(index: int) -> Gpu:
    """Return the one `Gpu` of a device.

    Threads that ask for the first time at once get the same object, unlike from a cache.
    """
    return _GPUS.get(index) or _GPUS.setdefault(index, Gpu(index))


def current_gpu() -> Gpu:
    """Return CuPy's current device."""
    return gpu(import_cupy().cuda.runtime.getDevice())


def namespace(device: Gpu | None) -> ModuleType:
    return device.xp if device else np


def working_on(device: Gpu | None) -> AbstractContextManager[None]:
    return device.current() if device else nullcontext()
