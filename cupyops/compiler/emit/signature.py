"""The arguments of a generated kernel, which are collected while its body is printed."""

from collections import Counter
from math import prod
from typing import NamedTuple

from cupyops.compiler.emit.ir import Source
from cupyops.compiler.emit.sizes import Shape, Size, alignment
from cupyops.runtime.kernel import divisor
from cupyops.runtime.structs import Struct, of_type, struct

MOST_NUMBERS = 2  # that a call can bring

_MOST_BY_VALUE = 256  # numbers in the kernel's struct, where instructions read them for free


class Types(NamedTuple):
    """What all kernels of a pass share. `batch` is the length of its batch axis, or 0."""

    real: str
    integer: str
    batch: int


class Signature:
    """One struct, with the call's numbers, the sizes, and the small arrays that are on the host.
    Then pointers to `sources` and `targets`, which the body reaches through views.

    Names follow from the order of first use alone, so equal steps of a graph share one kernel.
    """

    def __init__(self, types: Types, is_wide: bool = False) -> None:
        """A kernel that `is_wide` is told which strides allow wide loads and stores."""
        self.types, self._is_wide = types, is_wide
        self.sources: dict[Source, str] = {}
        self.targets: dict[Source, str] = {}
        self.members: dict[Source, str] = {}
        self.views: list[str] = []  # their declarations
        self._takes_numbers = False
        self._sizes: dict[str, tuple[str, Size]] = {}  # by the symbol's name, as are the divisors
        self._divisors: dict[str, tuple[str, Size]] = {}
        self._views: dict[tuple[Source, int, Shape], str] = {}
        self._names: Counter[str] = Counter()
        self._view_names: Counter[str] = Counter()

    def number(self, position: int) -> str:
        self._takes_numbers = True
        return f"Real(p.numbers[{position}])"

    def size(self, n: int) -> str:
        if not isinstance(n, Size):
            return str(n)
        return f"p.{self._sizes.setdefault(n.name, (f'n{len(self._sizes)}', n))[0]}"

    def stride(self, *factors: int) -> str:
        """Return a product by which an address moves, as a multiple of its alignment."""
        if not isinstance(n := prod(factors), Size):
            return str(n)
        multiple = alignment(*factors) if self._is_wide else 1
        factor = f"{multiple} * " if multiple > 1 else ""
        return f"Coordinate({factor}{self.size(n // multiple)})"

    def divisor(self, n: int) -> str:
        if not isinstance(n, Size) or self.types.integer != "int32":
            return self.size(n)
        return f"p.{self._divisors.setdefault(n.name, (f'd{len(self._divisors)}', n))[0]}"

    def member(self, source: Source, shape: Shape) -> str | None:
        """Return the name of a source that is read in this shape, if it travels in the struct."""
        if source not in self.members:
            is_plain = source.on_host and source.is_shared and not source.dtype
            if not is_plain or any(isinstance(n, Size) for n in shape):
                return None
            total = sum(prod(each.shape) for each in (*self.members, source) if each.shape)
            if total > _MOST_BY_VALUE and source.shape:
                return None
            self.members[source] = numbered(source.name, self._names)
        return f"p.{self.members[source]}"

    def view(self, source: Source, start: int, shape: Shape, is_target: bool = False) -> str:
        """Return a view's name, which ends in a letter and digits, as no local variable's does."""
        if (source, start, shape) not in self._views:
            name, arrays = ("out", self.targets) if is_target else (source.name, self.sources)
            if source not in arrays:
                arrays[source] = numbered(f"{name}_data", self._names)
            view = self._views[source, start, shape] = f"{name}{self._view_names[name]}"
            self._view_names[name] += 1
            first = self.stride(start)
            if self.types.batch and not source.is_shared:
                first = f"{self.stride(*source.shape)} * Coordinate(item) + {first}"
            strides = [self.stride(*shape[axis + 1 :]) for axis in range(len(shape))]
            arguments = ", ".join([arrays[source], first, *strides])
            self.views.append(f"const auto {view} = view({arguments});")
        return self._views[source, start, shape]

    def head(self, name: str, bounds: str) -> list[str]:
        """Return the lines up to the kernel's body."""
        members = [f"double numbers[{MOST_NUMBERS}];"] if self._takes_numbers else []
        members += [f"Index {member};" for member, _ in self._sizes.values()]
        members += [f"Divisor {member};" for member, _ in self._divisors.values()]
        for source, member in self.members.items():
            length = int(prod(source.shape))
            members.append(f"Real {member}[{length}];" if length > 1 else f"Real {member};")
        pointers = [
            f"const {source.dtype or 'Real'}* __restrict__ {pointer}"
            for source, pointer in self.sources.items()
        ]
        pointers += [f"Real* __restrict__ {pointer}" for pointer in self.targets.values()]
        return [
            "struct Constants {",
            *[f"  {member}" for member in members],
            "};",
            "",
            f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(',
            "    const __grid_constant__ Constants p,",
            *[f"    {pointer}," for pointer in pointers[:-1]],
            f"    {pointers[-1]}) {{",
        ]

    def parameters(self) -> Struct:
        """Return the struct. The values of `members`, which come last, are left out."""
        numbers = {"numbers": (0,) * MOST_NUMBERS} if self._takes_numbers else {}
        lengths = {name: int(prod(source.shape)) for source, name in self.members.items()}
        whole = struct(
            **of_type("float64", **numbers),
            **of_type(self.types.integer, **dict(self._sizes.values())),
            **of_type("uint32", **{name: divisor(n) for name, n in self._divisors.values()}),  # type: ignore[arg-type]
            **of_type(self.types.real, **{name: (0,) * n for name, n in lengths.items()}),
        )
        return whole._replace(values=whole.values[: len(whole.values) - sum(lengths.values())])


def numbered(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}_{counts[name]}"
