"""A device that runs the real kernels, under the real launch plans, on the CPU."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import threading
import weakref
from contextlib import nullcontext
from functools import cache, lru_cache, partial
from math import prod
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cupyops.runtime import steps
from cupyops.runtime.kernel import Limits
from cupyops.runtime.spec import allocator, dense, item_size, numpy_dtype
from tests.emulator.memory import Allocation

HEADER, FIBRES = (Path(__file__).with_name(name) for name in ("cuda.h", "fibres.cpp"))

FLAGS = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-fPIC", "-fno-semantic-interposition"]
# Most kernels take far longer to build than to run, so they go without the slowest parts of -O1.
# Under -O0, the few that run for long would lose more than the rest gain.
QUICKLY = shlex.split(
    """-fno-exceptions -fno-asynchronous-unwind-tables -fira-region=one
    -fno-tree-loop-optimize -fno-move-loop-invariants -fno-tree-ch
    -fno-tree-fre -fno-tree-dominator-opts -fno-tree-pta -fno-tree-dse -fno-dse -fno-tree-sink
    -fno-tree-slsr -fno-tree-reassoc -fno-tree-bit-ccp -fno-ipa-modref -fno-ipa-pure-const
    -fno-forward-propagate -fno-if-conversion -fno-if-conversion2 -fno-cprop-registers
    -fno-shrink-wrap -fno-thread-jumps -fno-reorder-blocks"""
)

# Few multiprocessors, so that a small image is cut into a few bands of several steps each.
SMALL_H100 = Limits(3, 227 * 1024, 228 * 1024)


class KernelFault(AssertionError):
    pass


class Emulator:
    """Stands in for `cupyops.runtime.gpu.Gpu`. `edit` may change a source before it is built."""

    xp = np

    def __init__(self, folder, limits=SMALL_H100, edit=lambda source: source):
        self.limits = limits
        self.launched = []
        self.graphs = []
        self._recorded = None
        self._cache = folder
        self._edit = edit
        self._mappings = weakref.WeakValueDictionary()

    def __str__(self):
        return "emulator"

    def current(self):
        return nullcontext()

    def on_stream(self, handle):
        return nullcontext()

    def waiter(self, handle):
        return self.wait

    def capturing(self, handle=None):
        return handle is not None and self._recorded is not None

    def to_host(self, array):
        return np.array(array)

    def copy(self, array):
        return self.put(array)

    def number(self, value, dtype):
        return np.full((), value, dtype)

    def put(self, array, dtype=None):
        """A C-ordered copy of `array` on this device. Given a type, it is aligned as CuPy's are."""
        array = np.asarray(array, dtype)
        allocation = self.allocate(array.nbytes, 16 if dtype else array.itemsize)
        copy = allocation.array(array.shape, array.dtype)
        copy[...] = array
        return copy

    def address(self, array):
        return array.ctypes.data

    def write(self, array, host):
        array[...] = host

    def upload(self, address, numbers, stream):
        self.view(address, dense((len(numbers),), "float64"))[...] = numbers

    def mark(self, stream):
        pass

    def download(self, copies, mark):
        for source, target, size in copies:
            ctypes.memmove(target, source, size)

    def stream(self):
        return 0

    def record(self, queue):
        """As a CUDA graph does, it keeps each launch's arguments and runs nothing yet."""
        self._recorded = calls = []
        queue(0)
        self._recorded = None
        self.graphs.append(calls)
        return lambda: [call() for call in calls]

    def wait(self):
        pass

    def allocate(self, size, alignment=16):
        allocation = Allocation(size, alignment)
        self._mappings[allocation.mapping.address] = allocation.mapping
        return allocation

    def empty(self, spec):
        size = item_size(spec.dtype)
        # CuPy gives an array of no elements strides of 0.
        strides = [stride * size if spec.size else 0 for stride in spec.strides]
        return self.allocate(spec.size * size).array(spec.shape, numpy_dtype(spec.dtype), strides)

    def view(self, address, spec):
        size = spec.size * item_size(spec.dtype)
        for mapping in self._holding([address]):
            start = address - mapping.address - mapping.span.start
            return mapping.bytes[start : start + size].view(spec.dtype).reshape(spec.shape)
        memory = (ctypes.c_char * size).from_address(address)
        return np.ndarray(spec.shape, spec.dtype, memory)

    def fourier(self, transform):
        """As cuFFT does, it spoils its work area, and the input of an inverse real transform."""
        *others, last = transform.lengths
        rows = transform.batch * prod(others)
        sizes = (
            [rows * last, rows * (last // 2 + 1) * 2] if transform.is_real else [2 * rows * last]
        )
        size = sizes[-1] if transform.is_inverse else sizes[0]
        work = dense((sizes[-1],), transform.dtype)

        def launch(addresses, stream, numbers):
            if self._recorded is not None:
                return self._recorded.append(partial(launch, [*addresses], stream, numbers))
            assert all(address % 16 == 0 for address in addresses)
            source = self.view(addresses[0], dense((size,), transform.dtype))
            self.view(addresses[2], work)[...] = np.nan
            result = transform.cpu(source).ravel()
            self.view(addresses[1], dense(result.shape, transform.dtype))[...] = result
            if transform.is_real and transform.is_inverse:
                source[...] = np.nan

        return SimpleNamespace(launch=launch, work_bytes=work.size * item_size(work.dtype))

    def runner(self, step, inputs):
        launches = step.cuda(self.limits)
        specs = step.arrays_for(launches, inputs)
        return partial(self._run_pass, self.load(launches), specs, len(step.outputs))

    def _run_pass(self, launcher, specs, outputs, inputs, numbers=(), into=()):
        new = specs[len(into) :]
        made = [*into, *[allocator(np, s)() if s.host else self.empty(s) for s in new]]
        launcher([array.ctypes.data for array in (*inputs, *made)], 0, numbers)
        return made[:outputs]

    def compile(self, kernels):
        pass

    def load(self, sequence):
        return steps.load(self, sequence)

    def bind(self, launches):
        return partial(self._launch, tuple(map(self._build, launches)), tuple(launches))

    def _holding(self, addresses):
        return [each for each in self._mappings.values() if any(map(each.holds, addresses))]

    def _launch(self, functions, launches, addresses, stream, numbers):
        if self._recorded is not None:
            again = partial(self._launch, functions, launches, [*addresses], stream, [*numbers])
            return self._recorded.append(again)
        slots = {slot for launch in launches for slot in launch.arrays if slot is not None}
        touched = self._holding([addresses[slot] for slot in slots])
        before = [each.bytes.copy() for each in touched]
        self.launched += launches
        outcomes = []
        for backwards in (False, True):
            for mapping, saved in zip(touched, before, strict=True):
                mapping.bytes[:] = saved
            for function, launch in zip(functions, launches, strict=True):
                self._run(function, launch, addresses, numbers, backwards)
            if not all(each.intact() for each in touched):
                raise KernelFault("a write to a guard band")
            outcomes.append([each.bytes.tobytes() for each in touched])
        if outcomes[0] != outcomes[1]:
            raise KernelFault("a result that depends on the order of threads")

    def _run(self, function, launch, addresses, numbers, backwards):
        if launch.shared_bytes > self.limits.shared_per_block:
            raise KernelFault("more shared memory than the device has")
        pointers = [None if slot is None else addresses[slot] for slot in launch.arrays]
        parameters = np.frombuffer(launch.parameters.packed(), "uint8").copy()
        if launch.takes_numbers:
            parameters[: 8 * len(numbers)].view("float64")[:] = numbers
        values = (ctypes.c_void_p * (1 + len(pointers)))(parameters.ctypes.data, *pointers)
        sizes = map(ctypes.c_size_t, (launch.shared_bytes, parameters.nbytes, len(pointers)))
        if error := function(launch.blocks, launch.threads, *sizes, values, backwards):
            raise KernelFault(f"{launch.kernel.name}: {error.decode()}")

    def _build(self, launch):
        """The build fails unless each member lies in C where Python puts it, under its name."""
        kernel, (header, fibres) = launch.kernel, _shared_parts(self._cache)
        members = [f"HAS_MEMBER({kernel.name}, {n}, {at})" for n, at in launch.parameters.offsets]
        parts = [self._edit(_source(kernel)), f"EMULATE({kernel.name})", *members]
        source = "\n".join([f'#include "{header}"', *parts, ""])
        library = self._cache / f"{_digest(source)}.so"
        # The C library comes with the fibres, and the linker would take long to read it again.
        libraries = ["-nostdlib", "-x", "none", fibres, "-lgcc"]
        _compile_once(library, source, *_kernel_flags(), "-shared", "-x", "c++", "-", *libraries)
        function = ctypes.PyDLL(str(library)).emulate  # which holds the GIL, for one grid at a time
        function.restype = ctypes.c_char_p
        return function


@lru_cache(512)
def _source(kernel):
    return kernel.source()


@cache
def _kernel_flags():
    """Where the CPU has instructions for fma and floor, use them, but fuse nothing else."""
    has_fma = "fma" in Path("/proc/cpuinfo").read_text().split()
    return [*QUICKLY, "-ffp-contract=off", *(["-mfma"] if has_fma else [])]


@cache
def _shared_parts(folder):
    """Return the header to include, whose .gch g++ takes in its place, and the library to link."""
    texts = [path.read_text() for path in (HEADER, FIBRES, FIBRES.with_suffix(".h"))]
    name = _digest("".join([*texts, *FLAGS, *_kernel_flags()]))
    header, fibres = folder.absolute() / f"{name}.h", folder.absolute() / f"{name}.so"
    _compile_once(header.with_suffix(".h.gch"), "", *_kernel_flags(), "-x", "c++-header", HEADER)
    _compile_once(fibres, "", "-shared", FIBRES, "-Wl,--no-as-needed", "-lm")
    return header, fibres


def _compile_once(target, source, *arguments):
    if not target.exists():
        unfinished = target.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        command = ["g++", *FLAGS, *arguments, "-o", unfinished]
        subprocess.run(command, input=source, text=True, check=True)
        unfinished.replace(target)


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()
