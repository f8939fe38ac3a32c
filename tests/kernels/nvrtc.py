"""Compiles a kernel with NVRTC, which needs no GPU and no driver."""

import ctypes
import re
from functools import cache
from typing import NamedTuple

from cupyops.runtime.kernel import COMPILER_OPTIONS, Limits

KIB = 1024

# The shared memory of each target, for a block and for a multiprocessor.
TARGETS = {
    75: Limits(40, 64 * KIB, 64 * KIB),
    80: Limits(108, 163 * KIB, 164 * KIB),
    86: Limits(82, 99 * KIB, 100 * KIB),
    89: Limits(128, 99 * KIB, 100 * KIB),
    90: Limits(132, 227 * KIB, 228 * KIB),
    120: Limits(170, 99 * KIB, 100 * KIB),
}


class Resources(NamedTuple):
    registers: int
    static_shared_bytes: int
    spilled_bytes: int
    ptx: str


def load():
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)


@cache
def compile_kernel(nvrtc, kernel, target):
    # CuPy adds -ftz=true. A cached result would come without the assembler's report.
    options = [*COMPILER_OPTIONS, "-ftz=true", f"-arch=sm_{target}", "--ptxas-options=-v"]
    options.append("--no-cache")
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    source = kernel.source().encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, None, 0, None, None) == 0
    encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)

    def fetch(what):
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    log, ptx = fetch("ProgramLog"), fetch("PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log
    assert "warning" not in log, log

    def most(pattern):
        return max(map(int, re.findall(pattern, log)), default=0)

    registers = most(r"Used (\d+) registers")
    assert registers, log
    return Resources(registers, most(r"(\d+) bytes smem"), most(r"(\d+) bytes spill loads"), ptx)
