"""The representation of a kernel: real values with no side effects, and regions that store them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeVar

from cupyops.compiler.emit.indices import Index, Var, flatten

STENCIL_LOADS = 18  # in a sum that is long enough to be worth an array of accumulators


_Item = TypeVar("_Item")


class Source(Protocol):
    """A node, as a kernel sees it. An input may have a `dtype` other than the arithmetic's, lie
    `on_host`, or be shared by a whole batch."""

    shape: tuple[int, ...]
    name: str
    dtype: str
    on_host: bool
    is_shared: bool

    def element(self, at: Any, index: tuple[Index, ...]) -> "Value": ...


class Place(NamedTuple):
    """An element of the array of `shape` that starts `start` elements into some memory."""

    start: int
    shape: tuple[int, ...]
    point: tuple[Index, ...]

    @staticmethod
    def of(start: int, shape: tuple[int, ...], index: Sequence[Index]) -> "Place":
        """The array is taken as flat if that undoes a division."""
        offset = flatten(index, shape)
        if offset.derived < sum(i.derived for i in index):
            return Place(start, (prod(shape),), (offset,))
        return Place(start, shape, tuple(index))

    @property
    def offset(self) -> Index:
        return flatten(self.point, self.shape) + self.start


class Within(NamedTuple):
    """The condition `first <= subject <= last`."""

    subject: Index
    first: int
    last: int


class Loop(NamedTuple):
    """`var` runs from `start` up to `stop`. The `kind` is "unrolled", "rolled", or "shared" for a
    loop that is dealt out to a block's threads."""

    var: Var
    start: Index
    stop: Index
    kind: str

    @property
    def is_fixed(self) -> bool:
        """Whether every thread runs through the same values."""
        return self.kind != "shared" and not (self.start.terms or self.stop.terms)


class Value:
    """A real number. Arithmetic on values builds values, and leaves out what is known to be 0."""

    def parts(self) -> Iterator["Value | Index"]:
        yield from ()

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*[part.variables for part in self.parts()])

    @cached_property
    def reads(self) -> frozenset["Value"]:
        """The loads and the sums that it is computed from."""
        return frozenset().union(*[part.reads for part in operands(self)])

    @cached_property
    def loads(self) -> int:
        """The size of its code once unrolled, as the number of loads in that."""
        return sum(each.loads for each in self.reads)

    def __add__(self, other: "Value") -> "Value":
        if ZERO in (self, other):
            return other if self is ZERO else self
        if isinstance(other, Operation) and other.function == "negate":
            return Operation("-", (self, *other.operands))
        return Operation("+", (self, other))

    def __sub__(self, other: "Value") -> "Value":
        return self + -other

    def __neg__(self) -> "Value":
        return self if self is ZERO else Operation("negate", (self,))

    def __mul__(self, other: "Value") -> "Value":
        if other is ZERO:
            return ZERO
        if isinstance(other, Select) and other.otherwise is ZERO:
            return Select(other.conditions, self * other.then, ZERO)
        return Operation("*", (self, other))

    def __truediv__(self, other: "Value") -> "Value":
        return Operation("/", (self, other))


ZERO = Value()


@dataclass(eq=False, repr=False)
class Literal(Value):
    number: int


@dataclass(eq=False, repr=False)
class Argument(Value):
    """A number that each launch brings from the host."""

    position: int


@dataclass(eq=False, repr=False)
class Load(Value):
    source: Source
    place: Place
    loads = 1

    def parts(self) -> Iterator[Value | Index]:
        yield from self.place.point

    @property
    def reads(self) -> frozenset[Value]:  # type: ignore[override]
        return frozenset([self] if self.variables else [])


@dataclass(eq=False, repr=False)
class Operation(Value):
    """A function of values: an arithmetic sign, "negate", or the name of a device function that
    returns `body`, an expression in a, b and c."""

    function: str
    operands: tuple[Value, ...]
    body: str = ""

    def parts(self) -> Iterator[Value | Index]:
        yield from self.operands


@dataclass(eq=False, repr=False)
class Select(Value):
    """A choice. Only the chosen branch is evaluated, so the conditions can guard its loads."""

    conditions: tuple[Within, ...]
    then: Value
    otherwise: Value

    def parts(self) -> Iterator[Value | Index]:
        yield from (self.then, self.otherwise)
        yield from (each.subject for each in self.conditions)


@dataclass(eq=False, repr=False)
class Named(Value):
    """A value that gets a variable of its own, outside every loop that it does not depend on."""

    name: str
    value: Value
    kind: str = "Real"

    def parts(self) -> Iterator[Value | Index]:
        yield self.value


@dataclass(eq=False, repr=False)
class Call(Value):
    """A device function of a header in kernels_cu/compiler, which may return an array."""

    header: str
    function: str
    operands: tuple[Value, ...]

    def parts(self) -> Iterator[Value | Index]:
        yield from self.operands


@dataclass(eq=False, repr=False)
class Entry(Value):
    array: Value
    offset: Index

    def parts(self) -> Iterator[Value | Index]:
        yield from (self.array, self.offset)


@dataclass(eq=False, repr=False)
class Sum(Value):
    """The sum of `term` over a loop. It gets a variable, as a `Named` does."""

    name: str
    loop: Loop
    term: Value

    @cached_property
    def variables(self) -> frozenset[Var]:
        var, start, stop, _ = self.loop
        return (self.term.variables | start.variables | stop.variables) - {var}

    @property
    def reads(self) -> frozenset[Value]:  # type: ignore[override]
        return frozenset([self])

    @cached_property
    def loads(self) -> int:
        return self.term.loads * (self.loop.stop.high if self.loop.kind == "unrolled" else 1)


@dataclass(eq=False, repr=False)
class Neighbour(Value):
    """`value`, as the pixel of a tile at `offset` from this one has it."""

    value: Value
    offset: tuple[int, ...]

    def parts(self) -> Iterator[Value | Index]:
        yield self.value


class Kept(Value):
    """What a thread of a streaming tile has kept from an earlier turn or step."""


class Store(NamedTuple):
    target: Source
    place: Place


Box = Sequence[tuple[int, int]]  # where it starts and stops on each axis


class Region(NamedTuple):
    """Threads that each make the `stores`, inside `loops`.

    There is a thread for each point in the box that `coordinates` span, less those in `hole`. If it
    `is_shared`, there is a block for each point instead. `run` has the innermost loops if they
    fill neighbouring elements, which a warp then stores together.
    """

    comment: str
    coordinates: tuple[Var, ...]
    loops: tuple[Loop, ...]
    stores: dict[Store, Value]
    hole: Box | None = None
    run: tuple[Loop, ...] = ()
    is_shared: bool = False
    most_held: int = 16  # values that wait in registers to be stored, beyond one loop's or run's

    @property
    def points(self) -> int:
        box = prod(var.high + 1 - var.low for var in self.coordinates)
        return box - (0 if self.hole is None else prod(stop - start for start, stop in self.hole))


class Sweep(NamedTuple):
    """What each point of a box adds to some sums. Each value has the number of its sum."""

    coordinates: tuple[Var, ...]
    summands: list[tuple[int, Value]]


def operands(value: Value) -> list[Value]:
    return [part for part in value.parts() if isinstance(part, Value)]


def in_order(
    roots: Iterable[_Item],
    inputs: Callable[[Any], Sequence[_Item]] = attrgetter("inputs"),
    but: Collection[_Item] = (),
) -> list[_Item]:
    """Return all that the roots depend on, each once and after its inputs, at any depth.

    Those in `but` are left out, and so is all that is reached only through them.
    """
    first = len(done := dict.fromkeys(but))
    stack: list[tuple[Any, Iterator[_Item]]] = [(None, iter(roots))]
    while stack:
        for following in stack[-1][1]:
            if following not in done:
                stack.append((following, iter(inputs(following))))
                break
        else:
            done[stack.pop()[0]] = None
    return list(done)[first:-1]
