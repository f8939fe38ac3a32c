"""Deals the elements of a node out to threads.

Away from the borders, a thread computes a small patch with no bounds checks. The loops over it are
unrolled, so the compiler shares the loads of neighbouring elements, widens them, and drops the taps
that meet the zeros of an upsampling. The border is a second region, with a thread for each element.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, lcm, prod
from typing import Any, NamedTuple

from cupyops.compiler.emit.builder import Builder, Point, replaced
from cupyops.compiler.emit.indices import Index, Var, flatten, unflatten
from cupyops.compiler.emit.ir import (
    STENCIL_LOADS,
    Box,
    Loop,
    Place,
    Region,
    Source,
    Store,
    Sweep,
    in_order,
)
from cupyops.compiler.emit.sizes import LONGEST_FIXED, VECTOR, Shape, Size, alignment, settled
from cupyops.compiler.graph.node import Node
from cupyops.compiler.graph.singular import Singular
from cupyops.compiler.graph.sums import Reduce, short_axes
from cupyops.runtime.kernel import ceil_div

# Patches pay only while this many threads are left to fill a GPU. It is far from a power of two,
# so that the usual sizes lie well inside their classes.
FEWEST_THREADS = 45_000
# A pointwise node is seen as rows of this many elements, whatever its shape.
FLAT_ROW = 1024

_PATCH_ROWS = 4
_LONGEST_RUN = 32  # that goes through shared memory
_MOST_THREAD_GROUP = 64  # a larger group gets a block, unless neighbouring groups lie side by side

# Bounds on unrolled code, in loads: for an element in each region, and for a patch.
_BORDER_LOADS = 64
_INSIDE_LOADS = 250
_PATCH_LOADS = 2700
_MOST_ACCUMULATORS = 24  # of a patch, so that they and a few rows of loads fit the registers
_PERIOD_LEEWAY = 4  # for the least patch in which the compiler can tell which taps meet zeros


class _Built(NamedTuple):
    region: Region
    notes: Builder

    @property
    def place(self) -> Place:
        return next(iter(self.region.stores)).place


@dataclass(frozen=True)
class _Piece:
    """Elements of `node` as an array of `shape`, which is stored in `target` from `start` on."""

    node: Node
    in_memory: Container[Node]
    target: Node
    start: int
    shape: Shape
    locate: Callable[[Point], Point]  # from an index in `shape` to the node's
    owned: Shape  # the axes that one thread runs over
    batch: int

    @property
    def free(self) -> list[int]:
        return [axis for axis, n in enumerate(self.shape) if axis not in self.owned and n > 1]

    @property
    def lengths(self) -> list[int]:
        return [self.shape[axis] for axis in self.free]

    def build(self, box: Box, patch: Sequence[int], unroll: int, shared: bool = False) -> _Built:
        """Return the region in which the thread at `box`'s point t has the patch at t * `patch`."""
        places = coordinates(box)
        steps = [Var(f"d{t.name}", 0, n - 1) for t, n in zip(places, patch, strict=True)]
        position = [
            Index.of(t) * n + Index.of(step)
            for t, n, step in zip(places, patch, steps, strict=True)
        ]
        members = coordinates([(0, settled(self.shape[axis])) for axis in self.owned], "cde")
        origin = (Index(),) * len(self.shape)
        index = replaced(origin, [*self.free, *self.owned], [*position, *map(Index.of, members)])

        notes = Builder(self.in_memory, unroll, shared)  # type: ignore[arg-type]
        value = notes.read(self.node, self.locate(index))
        counters = [var for var in (*steps, *members) if var.high]
        loops = tuple(Loop(var, Index(), Index.of(var.high + 1), "unrolled") for var in counters)
        stores = {Store(self.target, Place.of(self.start, self.shape, index)): value}
        return _Built(Region(self.node.name, places, loops, stores, is_shared=shared), notes)

    def whole(self, shared: bool = False) -> _Built:
        box = [(0, n) for n in self.lengths]
        return self.build(box, [1] * len(box), _BORDER_LOADS, shared)

    def inside(self, box: Box, patch: Sequence[int]) -> _Built:
        """Return the patches in `box`, less those that need a check which the rest do not."""
        while True:
            built = self.build(box, patch, _INSIDE_LOADS)
            smaller = [_safe_range(var, built.notes) for var in built.region.coordinates]
            if smaller == box:
                return built
            box = smaller


def plan(
    node: Node, target: Node, start: int, in_memory: Container[Node], batch: int
) -> tuple[list[Region], set[Source]]:
    """Return the regions that store a node in C order, from the offset `start` of the target. Also
    return the arrays that they read elsewhere than where they write."""
    piece = _Piece(node, in_memory, target, start, node.shape, tuple, (), batch or 1)
    if _needs_blocks(piece):
        built = [piece.whole(shared=True)]
    else:
        built = _regions(replace(piece, owned=_owned_axes(node, in_memory)))
    moved = {
        load.source
        for each in built
        for load in each.notes.loads
        if each.region.is_shared or load.place.offset != each.place.offset
    }
    return [each.region for each in built], moved


def of_numbers(
    parts: Sequence[tuple[Node, int]], target: Node, in_memory: Container[Node]
) -> Region:
    """Return the region in which one thread stores all these numbers, each at its offset."""
    at, shape = Builder(in_memory, _BORDER_LOADS), (target.size,)  # type: ignore[arg-type]
    stores = {Store(target, Place(0, shape, (Index.of(i),))): at.read(n, ()) for n, i in parts}
    return Region("numbers", (), (), stores)


def sweeps(nodes: Sequence[Node], in_memory: Container[Node]) -> list[Sweep]:
    """Return a sweep for each grid of pixels. The nodes on one grid share their work."""
    grids: dict[Shape, tuple[Builder, Sweep]] = {}
    for k, node in enumerate(nodes):
        rank = len(node.shape) - len(short_axes(node.shape))
        grid, channels = node.shape[:rank], node.shape[rank:]
        if grid not in grids:
            sweep = Sweep(coordinates([(0, n) for n in grid]), [])
            grids[grid] = Builder(in_memory, _BORDER_LOADS), sweep  # type: ignore[arg-type]
        at, (pixel, summands) = grids[grid]
        for channel in product(*map(range, channels)):
            summands.append((k, at.read(node, [*map(Index.of, pixel), *map(Index.of, channel)])))
    return [sweep for _, sweep in grids.values()]


def coordinates(box: Box, letters: str = "ijk") -> tuple[Var, ...]:
    names = [*letters, *[f"{letters[-1]}_{axis}" for axis in range(len(letters), len(box))]]
    return tuple(
        Var(name, start, stop - 1) for name, (start, stop) in zip(names, box, strict=False)
    )


def _owned_axes(node: Node, in_memory: Container[Node]) -> Shape:
    """Return those of a short sum or matrix that the elements share, or the short last ones."""
    at_pixel = in_order(
        [node], lambda n: n.inputs if n.is_elementwise and n not in in_memory else ()
    )
    for each in at_pixel:
        if isinstance(each, Singular) and each not in in_memory and each.shape == node.shape:
            return each.axes
        is_inlined_sum = type(each) is Reduce and each not in in_memory
        if is_inlined_sum and not each.is_elementwise and each.inputs[0].shape == node.shape:
            return each.axes  # type: ignore[attr-defined,no-any-return]
    return short_axes(node.shape)


def _regions(piece: _Piece) -> list[_Built]:
    node = piece.node
    seen = _flat(piece, 0, (node.size,)).whole()
    if any(index.derived for index in seen.notes.indices) or seen.notes.edges:
        return _with_border(piece)
    # The tail is never empty, so that its length picks no other kernel.
    rows = (node.size - 2) // (_PATCH_ROWS * FLAT_ROW) * _PATCH_ROWS
    if node.size * piece.batch < FEWEST_THREADS or rows <= 0:
        return [seen]
    tail = _flat(piece, rows * FLAT_ROW, (node.size - rows * FLAT_ROW,)).whole()
    return [*_with_border(_flat(piece, 0, (rows, FLAT_ROW))), _titled(tail, "the last elements")]


def _flat(piece: _Piece, first: int, shape: Shape) -> _Piece:
    """Return the piece's elements from `first` on, in another shape."""

    def locate(index: Point) -> Point:
        return unflatten(flatten(index, shape) + first, piece.node.shape)

    return replace(piece, start=piece.start + first, shape=shape, locate=locate, owned=())


def _titled(built: _Built, title: str, **changes: Any) -> _Built:
    comment = f"{built.region.comment}: {title}"
    return built._replace(region=built.region._replace(comment=comment, **changes))


def _needs_blocks(piece: _Piece) -> bool:
    """Return whether the node is a long sum that a whole block should share."""
    node = piece.node
    if node in piece.in_memory or not isinstance(node, Reduce):
        return False
    if not isinstance(node.calls, Size) and node.calls <= LONGEST_FIXED:
        return False
    if node.size * piece.batch < FEWEST_THREADS or not piece.free:
        return True
    return node.calls > _MOST_THREAD_GROUP and piece.free[-1] < max(node.axes)


def _with_border(piece: _Piece) -> list[_Built]:
    whole = piece.whole()
    if whole.region.points * piece.batch < FEWEST_THREADS or not piece.free:
        return [whole]
    safe = piece.inside([(0, n) for n in piece.lengths], [1] * len(piece.free))
    patch = _choose_patch(piece, safe)
    inside = piece.inside(_patches_in(safe.region, patch), patch)
    pairs = zip(inside.region.coordinates, patch, strict=True)
    hole = tuple((var.low * side, (var.high + 1) * side) for var, side in pairs)
    title = f"the inside, in patches of {' x '.join(map(str, patch))}"
    inside = _titled(inside, title, run=_awkward_run(inside))
    if safe.notes.periods:  # the border tests each tap, and lags if the inside never waits
        inside = inside._replace(region=inside.region._replace(most_held=1))
    border = _titled(whole, "the border", hole=hole)
    # A border that is empty only at some sizes stays, so that those need no kernel of their own.
    has_border = isinstance(border.region.points, Size) or border.region.points
    return [border, inside] if has_border else [inside]


def _patches_in(region: Region, patch: Sequence[int]) -> Box:
    pairs = zip(region.coordinates, patch, strict=True)
    return [(ceil_div(var.low, side), (var.high + 1) // side) for var, side in pairs]


def _awkward_run(built: _Built) -> tuple[Loop, ...]:
    """Return the innermost loops that fill neighbouring elements, unless one wide store does."""
    run: tuple[Loop, ...] = ()
    length = 1
    for loop in reversed(built.region.loops):
        if built.place.offset.coefficient(loop.var) != length:
            break
        run, length = (loop, *run), length * loop.stop.constant
    return run if VECTOR % length and length <= _LONGEST_RUN else ()


def _safe_range(var: Var, notes: Builder) -> tuple[int, int]:
    """Return where a coordinate's edges' conditions hold, of those conditions that spare half."""
    start, stop = var.low, var.high + 1
    for index, first, last in notes.edges:
        if (k := index.coefficient(var)) > 0:
            rest = index.without([var])
            later = max(start, settled(ceil_div(first - rest.low, k)))
            earlier = min(stop, (last - rest.high) // k + 1)
            if 2 * (earlier - later) >= stop - start:
                start, stop = later, earlier
    return start, stop


def _choose_patch(piece: _Piece, safe: _Built) -> list[int]:
    (region, notes), ones = safe, [1] * len(piece.free)
    if notes.runs:
        return ones  # whose loads the compiler could not share
    periods = [
        lcm(*[step // gcd(step, index.coefficient(var) % step) for index, step in notes.periods])
        for var in region.coordinates
    ]
    (value,), owned = region.stores.values(), prod(loop.stop.high for loop in region.loops)
    loads = max(value.loads, 1) * owned
    if value.loads >= STENCIL_LOADS:
        loads = max(loads, owned * _PATCH_LOADS // _MOST_ACCUMULATORS)
    for base in (periods, ones):
        for wanted in _shapes(piece, safe):
            patch = list(map(lcm, base, wanted))
            leeway = _PERIOD_LEEWAY if patch == base else 1
            if (
                loads * prod(patch) <= _PATCH_LOADS * leeway
                and region.points * piece.batch * leeway >= FEWEST_THREADS * prod(patch)
                and all(start < stop for start, stop in _patches_in(region, patch))
            ):
                return patch
    return ones


def _shapes(piece: _Piece, safe: _Built) -> Iterator[list[int]]:
    """Yield patches from the best to the least: as wide as one wide access, and a few rows high."""
    last, indices = safe.region.coordinates[-1], [safe.place.offset, *safe.notes.indices]
    stride, width = max(abs(index.coefficient(last)) for index in indices), 1
    row = piece.shape[piece.free[-1] :]
    if stride <= VECTOR and alignment(*row) == VECTOR == alignment(piece.start):
        width = VECTOR // gcd(stride, VECTOR)
    rows = _PATCH_ROWS // 2 if safe.notes.periods else _PATCH_ROWS
    for sides in ((rows, width), (rows // 2, width), (1, width), (1, 1)):
        yield [*[1] * len(piece.free), *sides][-len(piece.free) :]
