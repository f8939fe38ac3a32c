"""A graph's structure as a key, under which its schedule is kept for each class of sizes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

from cupyops.compiler.emit.signature import Types
from cupyops.compiler.emit.sizes import LONGEST_FIXED, Shape, Size
from cupyops.compiler.graph.borders import Shifted
from cupyops.compiler.graph.gathers import index_type
from cupyops.compiler.graph.indexing import Slice
from cupyops.compiler.graph.node import Leaf, Node
from cupyops.compiler.graph.whole import Whole
from cupyops.compiler.schedule.launches import Schedule, Scheduler, Tiles
from cupyops.compiler.schedule.pixels import CannotTile
from cupyops.runtime.plans import Classes, Failed, Replay
from cupyops.runtime.replay import as_function
from cupyops.runtime.symbols import Trace

_MOST_STRUCTURES = 256

_REDUCED = Whole, Slice, Shifted  # whose fields hold sizes, or what no generated kernel sees

_Record = tuple[type[Node], tuple[int, ...], Shape, tuple[Any, ...]]


@dataclass(eq=False, repr=False)
class Input(Leaf):
    """All that the generator may know of a leaf."""

    on_host: bool = False
    is_shared: bool = False


class _Structure(NamedTuple):
    """A graph without its long sizes and its values.

    Each node is its class, its inputs' numbers, its shape and its fields. In shapes, offsets and
    the batch, a negative number -1 - i stands for the call's size i.
    """

    name: str
    nodes: tuple[_Record, ...]
    roots: tuple[int, ...]
    types: Types
    tiles: Tiles | None


class _Sizes(dict[Shape, Shape]):
    """Numbers the sizes of a graph, and maps each shape to its form in a `_Structure`.

    Equal sizes on different axes stay apart, so that a square image has the structure of any other.
    """

    def __init__(self) -> None:
        self._numbers: dict[tuple[Hashable, int], int] = {}

    @property
    def lengths(self) -> list[int]:
        return [n for _, n in self._numbers]

    def of(self, n: int, axis: Hashable = 0) -> int:
        return -1 - self._numbers.setdefault((axis, n), len(self._numbers))

    def __missing__(self, shape: Shape) -> Shape:
        axes = iter(range(len(shape)))
        self[shape] = tuple(n if n <= LONGEST_FIXED else self.of(n, next(axes)) for n in shape)
        return self[shape]


def schedule_of(
    name: str,
    nodes: Sequence[Node],
    roots: Sequence[Node],
    leaf_types: Mapping[Node, str],
    dtype: str,
    batch: int,
    tiles: Tiles | None,
) -> Schedule:
    """Return the schedule of a graph whose `nodes` are in order. For tiles, the first is the state.

    Raises `CannotTile`.
    """
    sizes, number_of = _Sizes(), {node: i for i, node in enumerate(nodes)}.__getitem__
    records: list[_Record] = []
    for node in nodes:
        kind, inputs = type(node), node.inputs
        fields: tuple[Any, ...]
        if node in leaf_types:
            kind, fields = Input, (node.name, leaf_types[node], node.on_host, node.is_shared)
        elif not isinstance(node, _REDUCED):
            fields = node.fields
        elif isinstance(node, Whole):
            kind, inputs, fields = Whole, inputs[:1], ()
        elif isinstance(node, Slice):
            fields = sizes[node.start,]
        else:
            fields = sizes[node.starts], *node.fields[1:]
        records.append((kind, tuple(map(number_of, inputs)), sizes[node.shape], fields))

    index = index_type(max(map(prod, {node.shape for node in nodes})) * (batch or 1))
    types = Types(dtype, index, sizes.of(batch, "batch") if batch else 0)
    tiles = tiles._replace(grid=sizes[tiles.grid]) if tiles else None
    structure = _Structure(name, tuple(records), tuple(map(number_of, roots)), types, tiles)
    classes = _classes_of(structure)  # type: ignore[arg-type]
    outcome = classes.search(sizes.lengths, partial(_traced, structure, sizes.lengths))
    if isinstance(outcome, str):
        raise CannotTile(outcome)
    return outcome  # type: ignore[no-any-return]


@lru_cache(_MOST_STRUCTURES)
def _classes_of(structure: _Structure) -> Classes:
    return Classes()


def _traced(structure: _Structure, values: Sequence[int]) -> Replay:
    """Schedule the graph with symbols for its sizes."""
    trace = Trace(Size)
    given = trace.record("sizes", (), values)

    def filled(shape: Shape) -> Shape:
        return tuple(n if n >= 0 else given[-1 - n] for n in shape)

    nodes: list[Node] = []
    for kind, inputs, shape, fields in structure.nodes:
        if kind is Slice:
            fields = filled(fields)
        elif issubclass(kind, Shifted):
            fields = filled(fields[0]), *fields[1:]
        nodes.append(kind(tuple(nodes[i] for i in inputs), filled(shape), *fields))
    name, _, roots, types, tiles = structure
    types = types._replace(batch=filled((types.batch,))[0])
    scheduler = Scheduler(name, nodes, [nodes[i] for i in roots], types)
    outcome: Schedule | str
    try:
        if tiles:
            outcome = scheduler.tiled(tiles._replace(grid=filled(tiles.grid)), nodes[0])
        else:
            outcome = scheduler.untiled()
    except CannotTile as reason:
        outcome = str(reason)
    return as_function(trace, outcome, "sizes", Failed)
