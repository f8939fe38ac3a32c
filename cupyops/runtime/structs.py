"""The C struct that a kernel takes by value."""

from functools import lru_cache
from struct import Struct as Format
from struct import calcsize
from typing import Any, NamedTuple

from cupyops.runtime.symbols import deferred

_CODES = {"uint8": "B", "int32": "i", "uint32": "I", "int64": "q", "float32": "f", "float64": "d"}


class Struct(NamedTuple):
    """A struct, or one member of one. `codes` is its format for Python's `struct` module."""

    codes: str
    alignment: int
    values: tuple[Any, ...]
    offsets: tuple[tuple[str, int], ...] = ()  # by the name in C, which the emulator checks

    @property
    def size(self) -> int:
        return calcsize(self.codes)

    def packed(self) -> bytes:
        return deferred(_format(self.codes).pack)(*self.values)


_format = lru_cache(maxsize=256)(Format)


def of_type(dtype: str, /, **members: Any) -> dict[str, Struct]:
    """Return members of one type, for `struct`. A tuple is an array, or a struct of that type."""
    code = _CODES[dtype]
    each = {
        name: value if isinstance(value, tuple) else (value,) for name, value in members.items()
    }
    return {name: Struct(f"{len(v)}{code}", calcsize(code), tuple(v)) for name, v in each.items()}


def struct(**members: Struct) -> Struct:
    """Lay members out as C does. Give them in C's order, and under C's names."""
    codes, offsets = "", []
    values: list[Any] = []
    for name, member in members.items():
        codes = _padded(codes, member.alignment)
        start = calcsize(codes)
        offsets += [(name, start), *[(f"{name}.{n}", start + at) for n, at in member.offsets]]
        codes += member.codes
        values += member.values
    alignment = max((member.alignment for member in members.values()), default=1)
    # C++ gives an empty struct one byte.
    return Struct(_padded(codes, alignment) or "x", alignment, tuple(values), tuple(offsets))


def _padded(codes: str, alignment: int) -> str:
    return codes + "x" * (-calcsize(codes) % alignment)
