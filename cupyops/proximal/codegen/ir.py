"""The representation of a kernel: real values with no side effects, and regions that store them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple, Protocol

from cupyops.proximal.codegen.indices import Index, Var, flatten

STENCIL_LOADS = 18  # in a sum that is long enough to be worth an array of accumulators


class Source(Protocol):
    """What a kernel loads from: a node that is in memory, or a model's `Data`."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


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


LoopKind = Literal["unrolled", "rolled", "shared"]


class Loop(NamedTuple):
    """`var` runs from `start` up to `stop`. A "shared" loop is dealt out to a block's threads."""

    var: Var
    start: Index
    stop: Index
    kind: LoopKind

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
    def loads(self) -> int:
        """The size of its code once unrolled, as the number of loads in that."""
        return sum(part.loads for part in self.parts() if isinstance(part, Value))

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


@dataclass(eq=False, repr=False)
class Operation(Value):
    """`function` is an arithmetic sign, "negate", or a device function."""

    function: str
    operands: tuple[Value, ...]

    def parts(self) -> Iterator[Value | Index]:
        yield from self.operands


@dataclass(eq=False, repr=False)
class Select(Value):
    """Only the chosen branch is evaluated, so the conditions can guard its loads."""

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

    def parts(self) -> Iterator[Value | Index]:
        yield self.value


@dataclass(eq=False, repr=False)
class Sum(Value):
    """It gets a variable as a `Named` does."""

    name: str
    loop: Loop
    term: Value

    @cached_property
    def variables(self) -> frozenset[Var]:
        var, start, stop, _ = self.loop
        return (self.term.variables | start.variables | stop.variables) - {var}

    @cached_property
    def loads(self) -> int:
        return self.term.loads * (self.loop.stop.high if self.loop.kind == "unrolled" else 1)


class Region(NamedTuple):
    """Threads that each store `value` at `place` of the output, inside `loops`.

    There is a thread for each point in the box that `coordinates` span, less those in `hole`. If a
    loop is shared, there is a block for each point instead. `run` has the innermost loops if they
    fill neighbouring elements, which a warp then stores together.
    """

    comment: str
    coordinates: tuple[Var, ...]
    hole: tuple[range, ...] | None
    loops: tuple[Loop, ...]
    place: Place
    value: Value
    run: tuple[Loop, ...] = ()

    @property
    def points(self) -> int:
        box = prod(var.high + 1 - var.low for var in self.coordinates)
        return box - (0 if self.hole is None else prod(map(len, self.hole)))

    @property
    def is_shared(self) -> bool:
        return any(loop.kind == "shared" for loop in self.loops)
