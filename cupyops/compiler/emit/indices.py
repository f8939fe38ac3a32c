"""Integer expressions with known ranges, which simplify as they are built.

An index is a linear combination of atoms. Its range is what lets a bounds check be left out, and a
division be undone.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cupyops.compiler.emit.sizes import Size, settled


@dataclass(frozen=True, eq=False)
class Var:
    """A thread's coordinate or a loop's counter. It lies from `low` to `high`, both included."""

    name: str
    low: int
    high: int


@dataclass(frozen=True)
class Derived:
    """What is not linear: "/", "%", a device function's name, or the `Source` of a table."""

    operation: Any
    arguments: tuple["Index", ...]
    low: int
    high: int


Atom = Var | Derived


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(value: "Index | Atom | int") -> "Index":
        if isinstance(value, Index):
            return value
        if not isinstance(value, Var | Derived):
            return Index((), settled(value))
        return Index.of(value.low) if value.low == value.high else Index(((value, 1),))

    @cached_property
    def low(self) -> int:
        return self.constant + sum(k * (a.low if k > 0 else a.high) for a, k in self.terms)

    @cached_property
    def high(self) -> int:
        return self.constant + sum(k * (a.high if k > 0 else a.low) for a, k in self.terms)

    @property
    def derived(self) -> int:
        """The number of terms that are not linear."""
        return sum(isinstance(atom, Derived) for atom, _ in self.terms)

    @cached_property
    def variables(self) -> frozenset[Var]:
        direct = [atom for atom, _ in self.terms if isinstance(atom, Var)]
        inner = [i for a, _ in self.terms if isinstance(a, Derived) for i in a.arguments]
        return frozenset(direct).union(*[index.variables for index in inner])

    def coefficient(self, atom: Atom) -> int:
        return dict(self.terms).get(atom, 0)

    def without(self, atoms: Container[Atom]) -> "Index":
        return Index(tuple(term for term in self.terms if term[0] not in atoms), self.constant)

    def __add__(self, other: "Index | int") -> "Index":
        other = Index.of(other)
        return _combined([*self.terms, *other.terms], self.constant + other.constant)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        return _combined([(atom, k * factor) for atom, k in self.terms], self.constant * factor)

    def __divmod__(self, n: int) -> tuple["Index", "Index"]:
        """Divide and round down. What is left to divide is never negative, so C agrees."""
        # That a size divides a fixed number is chance, which would only split its class.
        terms = [
            term for term in self.terms if isinstance(term[1], Size) or not isinstance(n, Size)
        ]
        whole = _combined([(atom, k // n) for atom, k in terms if k % n == 0], 0)
        rest = self.without([atom for atom, _ in whole.terms])
        if rest.low < 0 or not isinstance(n, Size):
            whole, rest = whole + rest.low // n, rest - rest.low // n * n
        if rest.high < n:
            return whole, rest
        return whole + Index.of(_quotient(rest, n)), Index.of(_remainder(rest, n))


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    """Return the offset of an element, in C order."""
    offset = Index()
    for i, n in zip(index, shape, strict=True):
        offset = _rejoined(offset * n + i)
    return offset


def unflatten(offset: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    index: list[Index] = []
    for n in reversed(shape[1:]):
        offset, last = divmod(offset, n)
        index.insert(0, last)
    return (offset, *index) if shape else ()


def _combined(terms: Iterable[tuple[Atom, int]], constant: int) -> Index:
    totals: dict[Atom, int] = {}
    for atom, k in terms:
        totals[atom] = totals.get(atom, 0) + k
    ranked = sorted(totals.items(), key=lambda term: -abs(term[1]))
    return Index(tuple((atom, settled(k)) for atom, k in ranked if k), settled(constant))


def _quotient(index: Index, n: int) -> Derived:
    return Derived("/", (index, Index((), n)), 0, index.high // n)


def _remainder(index: Index, n: int) -> Derived:
    return Derived("%", (index, Index((), n)), 0, n - 1)


def _rejoined(index: Index) -> Index:
    """Return the index with every `n * (i / n) + i % n` as `i`."""
    for atom, k in index.terms:
        if isinstance(atom, Derived) and atom.operation == "%":
            i, n = atom.arguments[0], atom.arguments[1].constant
            if index.coefficient(_quotient(i, n)) == k * n:
                parts = Index.of(_quotient(i, n)) * n + Index.of(atom)
                return _rejoined(index + (i - parts) * k)
    return index
