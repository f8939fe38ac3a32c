"""The long axes of a graph as symbols, so that one set of kernels serves many sizes.

The generator does ordinary arithmetic on a `Size`, and each comparison becomes a condition of the
class of sizes; see runtime/symbols.py. A `Size` that is printed is an argument of the kernel.
"""

from math import gcd, prod
from typing import Any

from cupyops.runtime.symbols import WholeSymbol, deferred

LONGEST_FIXED = 16  # An axis of up to this length, such as the colours, is part of the code.
VECTOR = 4  # elements in a wide load or store

Shape = tuple[int, ...]


class Size(WholeSymbol):
    """The length of a long axis, or a number that follows from such lengths.

    Hashing does not tie a class to one value. So two sizes may count as different although they
    are equal in another call, which only keeps the generator from sharing their work.
    """

    _base: "Size | None" = None  # if it is that plus `_offset`, so that n - 1 + 1 is n again
    _offset = 0

    def __hash__(self) -> int:
        return hash(self.value)

    def __add__(self, other: Any) -> Any:
        if type(other) is not int:
            return super().__add__(other)  # type: ignore[misc]
        base, offset = self if self._base is None else self._base, self._offset + other
        result = WholeSymbol.__add__(base, offset)  # type: ignore[operator]
        if offset:
            result._base, result._offset = base, offset
        return result

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __mul__(self, other: Any) -> Any:
        return 0 if type(other) is int and not other else super().__mul__(other)  # type: ignore[misc]

    __rmul__ = __mul__


def settled(n: Any, most: int = LONGEST_FIXED) -> int:
    """Return a small size as a plain number, for which the class then holds."""
    return int(n) if isinstance(n, Size) and abs(n.value) <= most else n  # type: ignore[no-any-return]


def alignment(*factors: int) -> int:
    """Return the part of a wide access that a product is known to be a multiple of.

    A size is either aligned or not, which keeps the variants of a kernel few.
    """
    fixed = prod(n for n in factors if not isinstance(n, Size))
    last = [n for n in factors if isinstance(n, Size)][-1:]
    return VECTOR if fixed % VECTOR and last and last[0] % VECTOR == 0 else gcd(fixed, VECTOR)


def rounded(n: int) -> int:
    """Return the power of two nearest to a size, for choices that must hold for a whole class."""
    return int(_nearest_power(n)) if isinstance(n, Size) else n


_nearest_power = deferred(lambda n: 1 << (n * n).bit_length() // 2)
