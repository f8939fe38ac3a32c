"""The arguments of a generated kernel, which are collected while its body is printed."""

from collections import Counter

from cupyops.proximal.codegen.ir import Source
from cupyops.proximal.data import Data
from cupyops.proximal.shapes import Shape
from cupyops.runtime.structs import Struct, of_type, struct

_MOST_BY_VALUE = 256  # numbers in the kernel's struct, where instructions read them for free


class Signature:
    """One struct, with the host's numbers and the small arrays that are on the host. Then pointers
    to `arrays` and to the output, which the body reaches through views.

    Names follow from the order of first use alone, so equal steps of a graph share one kernel.
    """

    def __init__(self) -> None:
        self.arrays: dict[Source, str] = {}
        self.tables: set[Source] = set()  # the arrays that hold indices
        self._numbers = 0
        self._members: dict[Data, str] = {}
        self._views: dict[tuple[Source | None, int, Shape], str] = {}
        self._names: Counter[str] = Counter()
        self._view_names: Counter[str] = Counter()

    def number(self, position: int) -> str:
        self._numbers = max(self._numbers, position + 1)
        return f"Real(p.numbers[{position}])"

    def member(self, source: Source | None) -> str | None:
        """The source's name if it travels in the struct."""
        if not isinstance(source, Data) or source.device:
            return None
        if source not in self._members:
            if sum(data.array.size for data in (*self._members, source)) > _MOST_BY_VALUE:
                return None
            self._members[source] = numbered(source.name, self._names)
        return f"p.{self._members[source]}"

    def view(self, source: Source | None, start: int, shape: Shape) -> str:
        """Its name ends in a letter and then digits, as that of no local variable does."""
        if (source, start, shape) not in self._views:
            name = source.name if source else "out"
            if source and source not in self.arrays:
                self.arrays[source] = numbered(f"{name}_data", self._names)
            self._views[source, start, shape] = f"{name}{self._view_names[name]}"
            self._view_names[name] += 1
        return self._views[source, start, shape]

    def table(self, data: Data) -> str:
        self.tables.add(data)
        return self.view(data, 0, data.shape)

    def head(self, name: str, bounds: str) -> list[str]:
        """The lines up to the kernel's body."""
        members = [f"  double numbers[{self._numbers}];"] * bool(self._numbers) + [
            f"  Real {member}{f'[{data.array.size}]' * (data.array.size > 1)};"
            for data, member in self._members.items()
        ]
        pointers = [
            f"    const {'Index' if source in self.tables else 'Real'}* __restrict__ {pointer},"
            for source, pointer in self.arrays.items()
        ]
        return [
            *(["struct Constants {", *members, "};"] if members else ["struct Constants {};"]),
            "",
            f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(',
            "    const __grid_constant__ Constants p,",
            *pointers,
            "    Real* __restrict__ out_data) {",
        ]

    def views(self) -> list[str]:
        return [
            f"const auto {name} = view<{', '.join(map(str, shape))}>"
            f"({self.arrays[source] if source else 'out_data'}{f', {start}' * bool(start)});"
            for (source, start, shape), name in sorted(self._views.items(), key=lambda v: v[1])
        ]

    def parameters(self, dtype: str) -> Struct:
        """The struct's value."""
        numbers = of_type("float64", numbers=(0,) * self._numbers) if self._numbers else {}
        arrays = {name: data.on(None, dtype).ravel() for data, name in self._members.items()}
        members = {name: tuple(array.tolist()) for name, array in arrays.items()}
        return struct(**numbers, **of_type(dtype, **members))


def numbered(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}_{counts[name]}"
