"""What a node writes its element with. It inlines the nodes that are not in memory."""

from collections.abc import Callable, Container, Sequence
from math import prod

from cupyops.compiler.emit import ir
from cupyops.compiler.emit.indices import Derived, Index, Var, unflatten
from cupyops.compiler.emit.ir import ZERO, Load, Loop, Place, Select, Source, Sum, Value, Within
from cupyops.compiler.emit.sizes import Shape, Size, settled

Point = tuple[Index, ...]

_LONGEST_UNROLLED = 64


class Builder:
    """Builds the value of one region, and notes what the planner of regions wants to know.

    A loop is unrolled if that gives at most `unroll` loads.
    With `shared`, a block owns each element.
    """

    def __init__(self, in_memory: Container[Source], unroll: int, shared: bool = False) -> None:
        self.in_memory = in_memory
        self._unroll = unroll
        self._shared = shared
        self._elements: dict[tuple[Source, Point], Value] = {}
        self._arrays: dict[tuple[Source, Point], Value] = {}
        self.edges: list[Within] = []  # conditions that hold away from the borders
        self.periods: list[tuple[Index, int]] = []  # indices whose remainders pick the terms
        self.indices: list[Index] = []  # of all loads and conditions
        self.loads: list[Load] = []
        self.runs = 0  # the number of loops whose ends differ between threads

    def read(self, node: Source, index: Sequence[Index]) -> Value:
        """Return an element of a node, which is loaded if the node is in memory."""
        key = node, tuple(index)
        if key not in self._elements:
            if node in self.in_memory:
                value = self.load(node, Place.of(0, node.shape, index))
            else:
                value = node.element(self, tuple(index))
            self._elements[key] = ir.Named(node.name, value) if _needs_name(value) else value
        return self._elements[key]

    def once(self, node: Source, index: Point, make: Callable[[], Value]) -> Value:
        """Return an array that several of a node's elements share, and that is slow to make."""
        self.runs += 1  # which keeps a thread to one pixel
        if (node, index) not in self._arrays:
            self._arrays[node, index] = ir.Named(f"{node.name}_array", make(), "auto")
        return self._arrays[node, index]

    def coefficient(self, leaf: Source, shape: Shape, index: Sequence[Index]) -> Value:
        """Return an element of an input that is seen in this shape, and broadcast."""
        return self.load(leaf, Place.of(0, shape, broadcast(index, shape)))

    def entry(self, table: Source, offset: Index, low: int, high: int) -> Index:
        """Return an entry of a table of integers that lie from `low` to `high`."""
        return Index.of(Derived(table, (offset,), low, high))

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
        """Return a condition that fails only near a border, and note it among the `edges`."""
        condition = Within(index, first, last)
        if not _holds(condition):
            self.edges.append(condition)
        return condition

    def is_inside(self, index: Index, first: int, last: int) -> bool:
        """Return whether an index certainly lies from `first` to `last`; see `inside`."""
        return _holds(self.inside(index, first, last))

    def clamp(self, index: Index, n: int) -> Index:
        if self.is_inside(index, 0, n - 1):
            return index
        return Index.of(Derived("clamp", (index, Index.of(n)), 0, n - 1))

    def side(self, index: Index, n: int) -> Index:
        """Return 0 at the first index of an axis, 2 at the last, and 1 between."""
        if self.is_inside(index, 1, n - 2):
            return Index.of(1)
        return Index.of(Derived("side", (index, Index.of(n)), 0, 2))

    def wrap(self, index: Index, n: int) -> Index:
        if self.is_inside(index, 0, n - 1):
            return index
        if isinstance(n, Size) and _holds(Within(index, -n, 2 * n - 1)):
            return Index.of(Derived("wrap", (index, Index.of(n)), 0, n - 1))
        return divmod(index, n)[1]

    def mirror(self, index: Index, n: int, repeats_edge: bool) -> Index:
        if self.is_inside(index, 0, n - 1):
            return index
        if not _holds(Within(index, 1 - n, 2 * n - 2)):
            index = divmod(index, 2 * n if repeats_edge else 2 * n - 2)[1]
        arguments = index, Index.of(n), Index.of(int(repeats_edge))
        return Index.of(Derived("mirror", arguments, 0, n - 1))

    def divide(self, index: Index, step: int) -> tuple[Index, Within]:
        """Return the quotient, and the condition that it is exact."""
        self.periods.append((index, step))
        quotient, remainder = divmod(index, step)
        return quotient, Within(remainder, 0, 0)

    def total(self, name: str, lengths: Sequence[int], term: Callable[[Point], Value]) -> Value:
        """Return the sum of `term` over a box."""
        lengths = [settled(n, _LONGEST_UNROLLED) for n in lengths]
        counters = [Var("s", 0, n - 1) for n in lengths]
        runs = self.runs
        value = term(tuple(map(Index.of, counters)))
        for var, n in reversed(list(zip(counters, lengths, strict=True))):
            if n > 1 and value is not ZERO:
                is_fixed = not isinstance(n, Size) and self.runs == runs
                unrolled = is_fixed and n * value.loads <= self._unroll
                loop = Loop(var, Index(), Index.of(n), "unrolled" if unrolled else "rolled")
                value = Sum(name, loop, value)
        return value

    def group_total(
        self, name: str, lengths: Sequence[int], term: Callable[[Point], Value]
    ) -> Value:
        """Return the sum of `term` over a box, which a whole block may share."""
        if not self._shared:
            return self.total(name, lengths, term)
        self._shared = False  # Sums inside this one are each thread's own.
        var = Var("member", 0, prod(lengths) - 1)
        loop = Loop(var, Index(), Index((), var.high + 1), "shared")  # not settled, however short
        return Sum(name, loop, term(unflatten(Index.of(var), lengths)))

    def run_total(
        self, name: str, start: Index, stop: Index, term: Callable[[Index], Value]
    ) -> Value:
        """Return the sum of `term` over a run whose ends are known only to the thread."""
        var = Var("q", start.low, stop.high - 1)
        self.runs += 1
        self.indices += [start, stop]
        return Sum(name, Loop(var, start, stop, "rolled"), term(Index.of(var)))

    def load(self, source: Source, place: Place) -> Value:
        self.indices.append(place.offset)
        self.loads.append(Load(source, place))
        return self.loads[-1]


def broadcast(index: Sequence[Index], shape: Sequence[int]) -> Point:
    """Return the index into an array of that shape, which is broadcast as NumPy does."""
    last = index[len(index) - len(shape) :]
    return tuple(i if n > 1 else Index() for i, n in zip(last, shape, strict=True))


def replaced(index: Point, axes: Sequence[int], by: Sequence[Index]) -> Point:
    new = dict(zip(axes, by, strict=True))
    return tuple(new.get(axis, i) for axis, i in enumerate(index))


def _holds(condition: Within) -> bool:
    return condition.first <= condition.subject.low and condition.subject.high <= condition.last


def _needs_name(value: Value) -> bool:
    """Return whether a value is too long to repeat. One that is mostly 0 must show that."""
    if isinstance(value, Select):
        return value.otherwise is not ZERO
    parts = ir.operands(value) if isinstance(value, ir.Operation) else ()
    return any(isinstance(part, ir.Operation | Select) for part in parts)
