"""A device that runs the real kernels, under the real launch plans, on the CPU."""

import ctypes
import hashlib
import os
import subprocess
import threading
import weakref
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np

from cupyops.runtime.kernel import Limits
from cupyops.runtime.spec import item_size, numpy_dtype
from tests.emulator.memory import POISON, Allocation

HEADER = Path(__file__).with_name("cuda.h")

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
        self._fresh = []
        self._put = {}
        self._made = weakref.WeakValueDictionary()

    def __str__(self):
        return "emulator"

    def current(self):
        return nullcontext()

    def capturing(self):
        return False

    def to_host(self, array):
        return np.array(array)

    def copy(self, array):
        return self.put(array)

    def number(self, value, dtype):
        return np.full((), value, dtype)

    def put(self, array, dtype=None):
        """A C-ordered copy of `array` on this device. Given a type, it is aligned as CuPy's are."""
        array = np.asarray(array, dtype)
        alignment = 16 if dtype else array.itemsize
        allocation = Allocation(array.nbytes, alignment)
        copy = allocation.array(array.shape, array.dtype)
        if dtype:
            self._put[self.address(copy)] = allocation
        copy[...] = array
        return copy

    def address(self, array):
        return array.ctypes.data

    def write(self, array, host):
        array[...] = host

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

    def allocate(self, size):
        """Bytes for the next pass to write."""
        allocation = Allocation(size, 16)
        self._fresh.append(allocation)
        self._made[self.address(allocation.bytes)] = allocation.bytes
        return allocation

    def runner(self, step, inputs):
        launches = step.cuda(self.limits)
        specs = step.arrays_for(launches, inputs)
        return partial(self._run_pass, self.load(launches), specs, len(step.outputs))

    def _run_pass(self, launcher, specs, outputs, inputs, numbers=(), into=None):
        made = list(map(self._empty, specs)) if into is None else [into]
        launcher([array.ctypes.data for array in (*inputs, *made)], 0, numbers)
        return made[:outputs]

    def load(self, launches):
        return partial(self._launch, tuple(map(self._build, launches)), tuple(launches))

    def _launch(self, functions, launches, addresses, stream, numbers):
        if self._recorded is not None:
            again = partial(self._launch, functions, launches, [*addresses], stream, numbers)
            return self._recorded.append(again)
        written, self._fresh = self._fresh, []
        if launches and launches[0].kernel.text and addresses[-1] not in addresses[:-1]:
            # A generated kernel may be given its output, which it must fill as any other.
            written += filter(None, [self._put.get(addresses[-1])])
        # An array that is given twice may be updated in place, which must happen only once.
        twice = [self._made.get(a) for a in set(addresses) if addresses.count(a) > 1]
        updated = [(memory, memory.copy()) for memory in twice if memory is not None]
        self.launched += launches
        outcomes = []
        for backwards in (False, True):
            for allocation in written:
                allocation.bytes[:] = POISON
            for memory, before in updated:
                memory[:] = before
            for function, launch in zip(functions, launches, strict=True):
                self._run(function, launch, addresses, numbers, backwards)
            if not all(allocation.intact() for allocation in written):
                raise KernelFault("a write to a guard band")
            results = [each.bytes for each in written] + [memory for memory, _ in updated]
            outcomes.append([memory.tobytes() for memory in results])
        if outcomes[0] != outcomes[1]:
            raise KernelFault("a result that depends on the order of threads")

    def _empty(self, spec):
        size = item_size(spec.dtype)
        # CuPy gives an array of no elements strides of 0.
        strides = [stride * size if spec.size else 0 for stride in spec.strides]
        return self.allocate(spec.size * size).array(spec.shape, numpy_dtype(spec.dtype), strides)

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
        kernel, header = launch.kernel, _precompiled_header(self._cache)
        members = [f"HAS_MEMBER({kernel.name}, {n}, {at})" for n, at in launch.parameters.offsets]
        parts = [self._edit(kernel.source()), f"EMULATE({kernel.name})", *members]
        source = "\n".join([f'#include "{header}"', *parts, ""])
        library = self._cache / f"{_digest(source)}.so"
        libraries = ["-nodefaultlibs", "-lm", "-lc", "-lgcc"]  # C++'s own is slow to link
        _compile_once(library, source, "-shared", "-x", "c++", "-", *libraries)
        function = ctypes.CDLL(str(library)).emulate
        function.restype = ctypes.c_char_p
        return function


@cache
def _precompiled_header(folder):
    """The path to include. g++ takes the .gch beside it in its place."""
    header = folder / f"{_digest(HEADER.read_text())}.h"
    _compile_once(header.with_suffix(".h.gch"), "", "-x", "c++-header", HEADER)
    return header


def _compile_once(target, source, *arguments):
    if not target.exists():
        unfinished = target.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-fPIC"]
        command = ["g++", *flags, *arguments, "-o", unfinished]
        subprocess.run(command, input=source, text=True, check=True)
        unfinished.replace(target)


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()
