"""What a node writes its element with. It inlines the nodes that are not in memory."""

from collections.abc import Callable, Container, Sequence
from math import prod
from typing import TYPE_CHECKING

from cupyops.proximal.codegen.indices import Derived, Index, Var, unflatten
from cupyops.proximal.codegen.ir import ZERO, Load, Loop, Named, Place, Select, Sum, Value, Within
from cupyops.proximal.data import Data

if TYPE_CHECKING:
    from cupyops.proximal.nodes.node import Node

Point = tuple[Index, ...]

MOST_INLINED_GROUP = 16  # elements, each of which sums the whole group again

_MOST_UNNAMED_LOADS = 2


class Builder:
    """Builds the value of one region, and notes what the planner of regions wants to know.

    A loop is unrolled if that gives at most `unroll` loads. With `shared`, a block owns each group.
    """

    def __init__(self, in_memory: Container["Node"], unroll: int, shared: bool = False) -> None:
        self.in_memory = in_memory
        self._unroll = unroll
        self._shared = shared
        self._elements: dict[tuple[Node, Point], Value] = {}
        self.edges: list[Within] = []  # conditions that hold away from the borders
        self.periods: list[tuple[Index, int]] = []  # indices whose remainders pick the terms
        self.indices: list[Index] = []  # of all loads and conditions
        self.runs = 0  # the number of loops whose ends differ between threads

    def read(self, node: "Node", index: Sequence[Index]) -> Value:
        """An element of a node."""
        key = node, tuple(index)
        if key not in self._elements:
            if node in self.in_memory:
                value = self.load(node, Place.of(0, node.shape, index))
            else:
                value = node.element(self, tuple(index))
            sparse = isinstance(value, Select) and value.otherwise is ZERO
            plain = isinstance(value, Named | Sum) or value.loads <= _MOST_UNNAMED_LOADS
            self._elements[key] = value if plain or sparse else Named(node.name, value)
        return self._elements[key]

    def coefficient(self, data: Data, index: Sequence[Index]) -> Value:
        """An element of `data`, which broadcasts."""
        return self.load(data, Place.of(0, data.shape, broadcast(index, data.shape)))

    def entry(self, table: Data, offset: Index, high: int) -> Index:
        """An entry of a table of integers from 0 to `high`."""
        return Index.of(Derived(table, (offset,), 0, high))

    def when(
        self,
        conditions: Sequence[Within],
        then: Callable[[], Value],
        otherwise: Callable[[], Value] = lambda: ZERO,
    ) -> Value:
        if any(max(i.low, first) > min(i.high, last) for i, first, last in conditions):
            return otherwise()
        uncertain = tuple(each for each in conditions if not _holds(each))
        self.indices += [each.subject for each in uncertain]
        return Select(uncertain, then(), otherwise()) if uncertain else then()

    def inside(self, index: Index, first: int, last: int) -> Within:
        """A condition that fails only near a border."""
        condition = Within(index, first, last)
        if not _holds(condition):
            self.edges.append(condition)
        return condition

    def is_inside(self, index: Index, first: int, last: int) -> bool:
        """Whether that condition is certain."""
        return _holds(self.inside(index, first, last))

    def clamp(self, index: Index, n: int) -> Index:
        if self.is_inside(index, 0, n - 1):
            return index
        return Index.of(Derived("clamp", (index, Index.of(n)), 0, n - 1))

    def side(self, index: Index, n: int) -> Index:
        """0 at the first index of an axis, 2 at the last, and 1 between."""
        if self.is_inside(index, 1, n - 2):
            return Index.of(1)
        return Index.of(Derived("side", (index, Index.of(n)), 0, 2))

    def wrap(self, index: Index, n: int) -> Index:
        return index if self.is_inside(index, 0, n - 1) else divmod(index, n)[1]

    def divide(self, index: Index, step: int) -> tuple[Index, Within]:
        """The quotient, and the condition that it is exact."""
        self.periods.append((index, step))
        quotient, remainder = divmod(index, step)
        return quotient, Within(remainder, 0, 0)

    def total(self, name: str, lengths: Sequence[int], term: Callable[[Point], Value]) -> Value:
        """The sum of `term` over a box."""
        counters = [Var("s", 0, n - 1) for n in lengths]
        runs = self.runs
        value = term(tuple(map(Index.of, counters)))
        for var, n in reversed(list(zip(counters, lengths, strict=True))):
            if n > 1 and value is not ZERO:
                unrolled = n * value.loads <= self._unroll and self.runs == runs
                loop = Loop(var, Index(), Index.of(n), "unrolled" if unrolled else "rolled")
                value = Sum(name, loop, value)
        return value

    def group_total(
        self, name: str, lengths: Sequence[int], term: Callable[[Point], Value]
    ) -> Value:
        """The sum of `term` over the axes that the node wants `together`."""
        if not self._shared or prod(lengths) <= MOST_INLINED_GROUP:
            return self.total(name, lengths, term)
        var = Var("member", 0, prod(lengths) - 1)
        loop = Loop(var, Index(), Index.of(var.high + 1), "shared")
        return Sum(name, loop, term(unflatten(Index.of(var), lengths)))

    def run_total(
        self, name: str, start: Index, stop: Index, term: Callable[[Index], Value]
    ) -> Value:
        """The sum of `term` over a run whose ends are known only to the thread."""
        var = Var("q", start.low, stop.high - 1)
        self.runs += 1
        self.indices += [start, stop]
        return Sum(name, Loop(var, start, stop, "rolled"), term(Index.of(var)))

    def load(self, source: "Node | Data", place: Place) -> Value:
        self.indices.append(place.offset)
        return Load(source, place)


def broadcast(index: Sequence[Index], shape: Sequence[int]) -> Point:
    """The index into an array of that shape, which is broadcast as NumPy does."""
    last = index[len(index) - len(shape) :]
    return tuple(i if n > 1 else Index() for i, n in zip(last, shape, strict=True))


def replaced(index: Point, axes: Sequence[int], by: Sequence[Index]) -> Point:
    new = dict(zip(axes, by, strict=True))
    return tuple(new.get(axis, i) for axis, i in enumerate(index))


def _holds(condition: Within) -> bool:
    return condition.first <= condition.subject.low and condition.subject.high <= condition.last
