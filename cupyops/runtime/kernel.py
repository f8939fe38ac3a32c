"""Kernels and launches as plain data, which needs no GPU to build."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cupyops.runtime.structs import Struct

COMPILER_OPTIONS = ("-std=c++17",)
WARP = 32
MOST_BLOCKS = 2**31 - 1  # of one launch
REGISTERS = 2**16  # of a multiprocessor, on every supported GPU

_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block

# The sources lie inside the package in a wheel, and beside it in a checkout.
_PACKAGE = Path(__file__).parents[1]
SOURCES = next(d for d in (_PACKAGE / "kernels_cu", _PACKAGE.parent / "kernels_cu") if d.is_dir())

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Limits(NamedTuple):
    """The limits of a device, as far as a launch plan may know them. Sizes are in bytes."""

    multiprocessors: int
    shared_per_block: int
    shared_per_multiprocessor: int

    def room(self, blocks: int) -> int:
        """Return the shared memory for each of so many blocks on one multiprocessor."""
        share = self.shared_per_multiprocessor // blocks - _RESERVED_BYTES
        return min(share, self.shared_per_block)

    def fitting(self, shared_bytes: int) -> int:
        """Return how many blocks with that much shared memory one multiprocessor holds."""
        return self.shared_per_multiprocessor // (shared_bytes + _RESERVED_BYTES)


class Kernel(NamedTuple):
    """The function `name` of `text` or of `kernels_cu/*/<name>.cu`, and its settings."""

    name: str
    settings: tuple[tuple[str, str | int], ...]
    text: str = ""

    @classmethod
    def of(cls, name: str, **settings: str | int) -> "Kernel":
        return cls(
            name, tuple((k, v if isinstance(v, str) else int(v)) for k, v in settings.items())
        )

    def source(self) -> str:
        """Return one self-contained text.

        CuPy's disk cache would not see a change in an include.
        """
        defines = "".join(
            f"#define {key} {value if isinstance(value, str) else int(value)}\n"
            for key, value in self.settings
        )
        text = self.text or next(SOURCES.glob(f"*/{self.name}.cu")).read_text(encoding="utf-8")
        return defines + _expand(text, set())


class Launch(NamedTuple):
    """A kernel's call. Its arguments are one struct by value, then pointers.

    A number in `arrays` indexes the pass's inputs, outputs and scratch, in that order. None is a
    null pointer. If the struct opens with a float64 array called `numbers`, each call fills that
    with the values of the inputs that are on the host, in order.
    """

    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    parameters: Struct
    arrays: tuple[int | None, ...]

    @property
    def takes_numbers(self) -> bool:
        return any(at == 0 and name.endswith("numbers") for name, at in self.parameters.offsets)


def stride_type(strides: Iterable[int]) -> str:
    """Return the integer type that holds each of these strides in bytes, for elements of up to
    8."""
    return "int32" if all(abs(stride) < 2**28 for stride in strides) else "int64"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def divisor(value: int) -> tuple[int, int, int]:
    """Return the members of the struct in kernels_cu/common/divisor.cuh."""
    shift = (value - 1).bit_length()
    return value, ceil_div(2**31 << shift, value), shift


def _expand(text: str, seen: set[str]) -> str:
    def include(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return _expand((SOURCES / match[1]).read_text(encoding="utf-8"), seen)

    return _INCLUDE.sub(include, text)
