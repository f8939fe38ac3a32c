"""Deals the elements of a node out to threads.

Away from the borders, a thread computes a small patch with no bounds checks. The loops over it are
unrolled, so the compiler shares the loads of neighbouring elements, widens them, and drops the taps
that meet the zeros of an upsampling. The border is a second region, with a thread for each element.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd, lcm, prod
from typing import NamedTuple

from cupyops.proximal.codegen.builder import Builder, Point, replaced
from cupyops.proximal.codegen.indices import Index, Var, flatten, unflatten
from cupyops.proximal.codegen.ir import STENCIL_LOADS, Loop, LoopKind, Place, Region
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.shapes import Shape
from cupyops.runtime.kernel import ceil_div

# Patches pay only while this many threads are left to fill a GPU.
FEWEST_THREADS = 2**15
# A pointwise node is seen as rows of this many elements, whatever its shape.
FLAT_ROW = 1024

_VECTOR = 4  # elements in a wide load or store
_PATCH_ROWS = 4
_SHORT_AXIS = 4  # a thread owns the whole of a last axis this short, such as the colours
_MOST_OWNED = 16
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


@dataclass(frozen=True)
class _Piece:
    """Elements of `node` as an array of `shape`, which is stored from `start` on."""

    node: Node
    in_memory: Container[Node]
    start: int
    shape: Shape
    locate: Callable[[Point], Point]  # from an index in `shape` to the node's
    owned: Shape  # the axes that one thread, or one block, runs over

    @property
    def free(self) -> list[int]:
        return [axis for axis, n in enumerate(self.shape) if axis not in self.owned and n > 1]

    @property
    def lengths(self) -> list[int]:
        return [self.shape[axis] for axis in self.free]

    def build(
        self, box: Sequence[range], patch: Sequence[int], unroll: int, shared: bool = False
    ) -> _Built:
        """The region in which the thread at `box`'s point t has the patch at t * `patch`."""
        coordinates = [Var(letter("ijk", i), r.start, r.stop - 1) for i, r in enumerate(box)]
        steps = [Var(f"d{t.name}", 0, n - 1) for t, n in zip(coordinates, patch, strict=True)]
        position = [
            Index.of(t) * n + Index.of(step)
            for t, n, step in zip(coordinates, patch, steps, strict=True)
        ]
        sides = [self.shape[axis] for axis in self.owned]
        members = [
            Var(letter("cde", i), 0, n - 1)
            for i, n in enumerate([prod(sides)] if shared else sides)
        ]
        within = unflatten(Index.of(members[0]), sides) if shared else map(Index.of, members)
        origin = (Index(),) * len(self.shape)
        index = replaced(origin, [*self.free, *self.owned], [*position, *within])

        notes = Builder(self.in_memory, unroll, shared)
        value = notes.read(self.node, self.locate(index))
        kind: LoopKind = "unrolled" if prod(sides) <= _MOST_OWNED else "rolled"
        loops = [*_loops(steps, "unrolled"), *_loops(members, "shared" if shared else kind)]
        place = Place.of(self.start, self.shape, index)
        title = f"{self.node.name} of shape {self.node.shape}"
        return _Built(Region(title, (*coordinates,), None, (*loops,), place, value), notes)

    def whole(self, shared: bool = False) -> _Built:
        box = [range(n) for n in self.lengths]
        return self.build(box, [1] * len(box), _BORDER_LOADS, shared)

    def inside(self, patch: Sequence[int]) -> _Built:
        """The whole patches, less those that need a check which the rest can do without."""
        box = [range(n // side) for n, side in zip(self.lengths, patch, strict=True)]
        while True:
            built = self.build(box, patch, _INSIDE_LOADS)
            smaller = [_safe_range(var, built.notes) for var in built.region.coordinates]
            if smaller == box:
                return built
            box = smaller


def plan_regions(node: Node, start: int, in_memory: Container[Node]) -> list[Region]:
    """The regions that store `node`, in C order from the offset `start`."""
    owned = node.together or short_axes(node.shape)
    piece = _Piece(node, in_memory, start, node.shape, lambda index: index, owned)
    if _needs_blocks(piece):
        return [piece.whole(shared=True).region]
    seen = _flat(piece, 0, (node.size,)).whole()
    linear = not any(index.derived for index in seen.notes.indices)
    if node.together or not linear or seen.notes.edges:
        return _with_border(piece)
    rows = node.size // (_PATCH_ROWS * FLAT_ROW) * _PATCH_ROWS
    if node.size < FEWEST_THREADS or not rows:
        return [seen.region]
    rest = node.size - rows * FLAT_ROW
    regions = _with_border(_flat(piece, 0, (rows, FLAT_ROW)))
    if rest:
        tail = _flat(piece, rows * FLAT_ROW, (rest,)).whole().region
        regions.append(tail._replace(comment=f"{tail.comment}: the last elements"))
    return regions


def letter(letters: str, number: int) -> str:
    return letters[number] if number < len(letters) else f"{letters[-1]}_{number}"


def _loops(counters: Sequence[Var], kind: LoopKind) -> list[Loop]:
    return [Loop(var, Index(), Index.of(var.high + 1), kind) for var in counters if var.high]


def _flat(piece: _Piece, first: int, shape: Shape) -> _Piece:
    """The piece's elements from `first` on, in another shape."""

    def locate(index: Point) -> Point:
        return unflatten(flatten(index, shape) + first, piece.node.shape)

    return replace(piece, start=piece.start + first, shape=shape, locate=locate, owned=())


def short_axes(shape: Shape) -> Shape:
    first = len(shape)
    while first > 1 and shape[first - 1] <= _SHORT_AXIS and prod(shape[first - 1 :]) <= _MOST_OWNED:
        first -= 1
    return tuple(range(first, len(shape)))


def _needs_blocks(piece: _Piece) -> bool:
    if prod(piece.shape[axis] for axis in piece.owned) <= _MOST_THREAD_GROUP:
        return False
    return prod(piece.lengths) < FEWEST_THREADS or piece.free[-1] < max(piece.owned)


def _with_border(piece: _Piece) -> list[Region]:
    whole = piece.whole().region
    if whole.points < FEWEST_THREADS or not piece.free:
        return [whole]
    patch = _choose_patch(piece)
    inside = piece.inside(patch).region
    sizes = " x ".join(map(str, patch))
    comment = f"{whole.comment}: the inside, in patches of {sizes}"
    regions = [inside._replace(comment=comment, run=_awkward_run(inside))]
    pairs = zip(inside.coordinates, patch, strict=True)
    hole = tuple(range(var.low * side, (var.high + 1) * side) for var, side in pairs)
    border = whole._replace(comment=f"{whole.comment}: the border", hole=hole)
    return [border, *regions] if border.points else regions


def _awkward_run(region: Region) -> tuple[Loop, ...]:
    """The innermost loops that fill neighbouring elements, unless one wide store covers those."""
    run: tuple[Loop, ...] = ()
    length = 1
    for loop in reversed(region.loops):
        if region.place.offset.coefficient(loop.var) != length or loop.kind != "unrolled":
            break
        run, length = (loop, *run), length * loop.stop.constant
    return run if _VECTOR % length and length <= _LONGEST_RUN else ()


def _safe_range(var: Var, notes: Builder) -> range:
    """The values of a coordinate at which its edges' conditions hold, of those that spare half."""
    safe = range(var.low, var.high + 1)
    for index, first, last in notes.edges:
        if (k := index.coefficient(var)) > 0:
            rest = index.without([var])
            start, stop = ceil_div(first - rest.low, k), (last - rest.high) // k + 1
            narrower = range(max(safe.start, start), min(safe.stop, stop))
            safe = narrower if 2 * len(narrower) >= len(safe) else safe
    return safe


def _choose_patch(piece: _Piece) -> list[int]:
    ones = [1] * len(piece.free)
    region, notes = piece.inside(ones)
    if notes.runs or any(loop.kind == "rolled" for loop in region.loops):
        return ones  # whose loads the compiler could not share
    periods = [
        lcm(*[step // gcd(step, index.coefficient(var)) for index, step in notes.periods])
        for var in region.coordinates
    ]
    owned = prod(loop.stop.high for loop in region.loops)
    loads = max(region.value.loads, 1) * owned
    if region.value.loads >= STENCIL_LOADS:
        loads = max(loads, owned * _PATCH_LOADS // _MOST_ACCUMULATORS)
    for base in (periods, ones):
        for wanted in _shapes(piece, region, notes):
            patch = list(map(lcm, base, wanted))
            fits = all(side <= n for side, n in zip(patch, piece.lengths, strict=True))
            leeway = _PERIOD_LEEWAY if patch == base else 1
            small = loads * prod(patch) <= _PATCH_LOADS * leeway
            if fits and small and region.points * leeway >= FEWEST_THREADS * prod(patch):
                return patch
    return ones


def _shapes(piece: _Piece, region: Region, notes: Builder) -> Iterator[list[int]]:
    """Patches from the best to the least: as wide as makes one wide access, and a few rows high."""
    last = region.coordinates[-1]
    stride = max(abs(index.coefficient(last)) for index in [region.place.offset, *notes.indices])
    aligned = gcd(piece.start, prod(piece.shape[piece.free[-1] :]), _VECTOR) == _VECTOR
    width = _VECTOR // gcd(stride, _VECTOR) if aligned and stride <= _VECTOR else 1
    for sides in ((_PATCH_ROWS, width), (_PATCH_ROWS // 2, width), (1, width), (1, 1)):
        yield [*[1] * len(piece.free), *sides][-len(piece.free) :]
