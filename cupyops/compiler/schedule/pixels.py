"""Turns a graph into the formulas of one pixel, whose only other inputs are its neighbours' values.

A tile covers the periodic extension of the image, and each of its pixels knows its place in the
image. So a neighbour is always at a fixed offset, and every kind of border is a condition.
"""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from cupyops.compiler.emit.builder import Builder, Point, replaced
from cupyops.compiler.emit.indices import Derived, Index, Var, flatten
from cupyops.compiler.emit.ir import (
    ZERO,
    Box,
    Literal,
    Load,
    Neighbour,
    Operation,
    Place,
    Select,
    Source,
    Store,
    Value,
    Within,
    in_order,
    operands,
)
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.emit.stages import Formulas
from cupyops.compiler.graph.indexing import segments
from cupyops.compiler.graph.node import Node
from cupyops.compiler.graph.sums import Parts, short_axes
from cupyops.compiler.graph.whole import Whole
from cupyops.compiler.schedule.regions import coordinates

# Bounds on a pixel's formulas. No tile could pay beyond them, so they only save time.
_MOST_TERMS = 128
_MOST_ELEMENTS = 4000
_MOST_NESTING = 120


class CannotTile(Exception):
    """A graph does not suit tiles. The message ends the sentence "It is not tiled, since"."""


class Job(NamedTuple):
    """What a kernel computes: the state that follows, other arrays that are `dense`, and sums.

    All have `grid` as their first axes. A state stacks its arrays with their channels first, so
    each part of `following` is a transpose.
    """

    grid: Shape
    state: Node
    leaves: Container[Node]
    following: Node
    dense: Sequence[Node]
    summed: Sequence[Node]


def grid_of(shapes: Collection[Shape]) -> Shape:
    """Return the axes that all arrays start with: the first's, less its short last ones."""
    first = next(iter(shapes))
    grid = first[: len(first) - len(short_axes(first))]
    if prod(grid) == 1 or any(shape[: len(grid)] != grid for shape in shapes):
        raise CannotTile("its arrays do not lie on one grid of pixels")
    return grid


def formulas_of(job: Job, box: Box | None = None) -> Formulas:
    """Return the formulas for the pixels in `box`, or for all."""
    lengths = [n for n in job.grid if n > 1]
    variables = coordinates(box or [(0, n) for n in lengths])
    unused = iter(variables)
    pixel = tuple(Index.of(next(unused) if n > 1 else 0) for n in job.grid)
    at = _PixelBuilder(job, dict(zip(variables, lengths, strict=True)), flatten(pixel, job.grid))

    def elements(node: Node) -> Iterator[tuple[Point, Value]]:
        if node.shape[: len(pixel)] != job.grid:
            raise CannotTile("an array is not on the grid of its variables")
        for channel in np.ndindex(node.shape[len(pixel) :]):
            index = (*pixel, *map(Index.of, channel))
            yield index, at.read(node, index)

    parts = [part.inputs[0] for part, _ in segments(job.following, job.leaves)]
    planes = [value for part in parts for _, value in elements(part)]
    shape = (len(planes), *job.grid)
    places = [Place(0, shape, (Index.of(plane), *pixel)) for plane in range(len(planes))]
    stores = {Store(job.following, p): value for p, value in zip(places, planes, strict=True)}
    for target in job.dense:
        for node, start in segments(target, job.leaves):
            stores |= {Store(target, Place(start, node.shape, i)): v for i, v in elements(node)}
    summands = [(k, value) for k, node in enumerate(job.summed) for _, value in elements(node)]

    merged = _merged([*stores.values(), *[value for _, value in summands]])
    successors = {place.offset: Store(job.following, place) for place in places}
    loads = [v for v in merged.values() if isinstance(v, Load) and v.source is job.state]
    return Formulas(
        variables,
        {store: merged[value] for store, value in stores.items()},
        [(k, merged[value]) for k, value in summands if value is not ZERO],
        {load: successors[load.place.offset] for load in loads},
        {merged[value]: name for value, name in reversed(at.names.items()) if value in merged},
        tuple(map(at.safe_range, variables)),
    )


class _PixelBuilder(Builder):
    """Builds one pixel's values. Channels and taps are constants here."""

    def __init__(self, job: Job, lengths: dict[Var, int], pixel: Index) -> None:
        super().__init__(job.leaves, unroll=0)
        self._job, self._lengths, self._pixel = job, lengths, pixel
        self._nesting = 0
        self.names: dict[Value, str] = {}

    def read(self, node: Source, index: Sequence[Index]) -> Value:
        key = node, tuple(index)
        if key not in self._elements:
            if self._nesting > _MOST_NESTING or len(self._elements) > _MOST_ELEMENTS:
                raise CannotTile("a pixel's formulas are too long")
            self._nesting += 1
            self._elements[key] = self._element(*key)
            self._nesting -= 1
            self.names.setdefault(self._elements[key], node.name)
        return self._elements[key]

    def _element(self, node: Source, index: Point) -> Value:
        for axis, i in enumerate(index):
            if any(isinstance(atom, Derived) and atom.operation == "clamp" for atom, _ in i.terms):
                return self._clamped(node, index, axis)
        shifts = {self._along(i, n): i.constant for i, n in zip(index, node.shape, strict=True)}
        offset = tuple(shifts.get(var, 0) for var in self._lengths)
        moving = [axis for axis, i in enumerate(index) if i.terms]
        if any(offset) and len(moving) == len(offset) and shifts.keys() >= self._lengths.keys():
            centre = replaced(index, moving, [index[a] - index[a].constant for a in moving])
            value = self.read(node, centre)
            return Neighbour(value, offset) if value.variables else value
        if node in self.in_memory:
            return self.load(node, Place.of(0, node.shape, index))
        if isinstance(node, Whole | Parts):
            raise CannotTile("a step works on whole arrays")
        return node.element(self, index)

    def _clamped(self, node: Source, index: Point, axis: int) -> Value:
        """Return a clamped read, in which a neighbour beyond the edge is the next nearer one."""
        (atom, _), n = index[axis].terms[0], node.shape[axis]
        assert isinstance(atom, Derived)
        free = atom.arguments[0]
        if not self._along(free, n) or index[axis] != Index.of(atom):
            raise _not_local()
        nearer = self.clamp(free - (1 if free.constant > 0 else -1), n)
        return self.when(
            [Within(free, 0, n - 1)],
            lambda: self.read(node, replaced(index, [axis], [free])),
            lambda: self.read(node, replaced(index, [axis], [nearer])),
        )

    def _along(self, index: Index, n: int) -> Var | None:
        """Return the coordinate that `index` is a fixed distance from, if its axis has length n."""
        match index.terms:
            case ((Var() as var, 1),) if self._lengths[var] == n and type(index.constant) is int:
                return var
        return None

    def clamp(self, index: Index, n: int) -> Index:
        return super().clamp(index, n) if index.terms else Index.of(min(max(index.low, 0), n - 1))

    def wrap(self, index: Index, n: int) -> Index:
        return index if self._along(index, n) else super().wrap(index, n)

    def total(self, name: str, lengths: Sequence[int], term: Callable[[Point], Value]) -> Value:
        if prod(lengths) > _MOST_TERMS:
            raise CannotTile(f"an element is a sum of {prod(lengths)} terms")
        value = sum((term(tuple(map(Index.of, tap))) for tap in np.ndindex(*lengths)), ZERO)
        self.names.setdefault(value, name)
        return value

    def once(self, node: Source, index: Point, make: Callable[[], Value]) -> Value:
        raise CannotTile("a pixel's step takes a loop")

    def run_total(
        self, name: str, start: Index, stop: Index, term: Callable[[Index], Value]
    ) -> Value:
        raise _not_local()

    def load(self, source: Source, place: Place) -> Value:
        plane = place.offset - self._pixel
        if source is self._job.state and (plane.terms or plane.constant % prod(self._job.grid)):
            raise _not_local()
        if place.offset.low < 0 or place.offset.high >= prod(source.shape):
            raise _not_local()  # since no condition guards a load
        return Load(source, place)

    def safe_range(self, var: Var) -> tuple[int, int]:
        start, stop = var.low, var.high + 1
        for index, first, last in self.edges:
            if index.terms == ((var, 1),):
                start = max(start, first - index.constant)
                stop = min(stop, last + 1 - index.constant)
        return start, stop


def _not_local() -> CannotTile:
    return CannotTile("an operator is not a stencil on one grid")


def _merged(roots: Iterable[Value]) -> dict[Value, Value]:
    """Return a stand-in for each value, which equal ones share."""
    merged: dict[Value, Value] = {}
    distinct: dict[object, Value] = {}
    for value in in_order(roots, operands):
        new = tuple(merged[each] for each in operands(value))
        key: object = value
        same = value
        match value:
            case Load(source, place):
                key = source, place.offset
            case Literal(number):
                key = number
            case Operation(function):
                key, same = (function, new), replace(value, operands=new)
            case Select(conditions):
                key, same = (conditions, new), Select(conditions, *new)
            case Neighbour(_, offset):
                key, same = (offset, new), Neighbour(new[0], offset)
        merged[value] = distinct.setdefault(key, same)
    return merged
