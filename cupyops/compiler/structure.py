"""A graph's structure as a key, under which its schedule is kept for each class of sizes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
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


@dataclass(eq=False, repr=False)
class Input(Leaf):
    """All that the generator may know of a leaf."""

    on_host: bool = False
    is_shared: bool = False


class _Structure(NamedTuple):
    """Each node is its class, its inputs' numbers, its shape and its fields. In shapes, offsets
    and the batch, a negative number -1 - i stands for the call's size i."""

    name: str
    nodes: tuple[tuple[type[Node], tuple[int, ...], Shape, tuple[Any, ...]], ...]
    roots: tuple[int, ...]
    types: Types
    tiles: Tiles | None


class _Sizes:
    """Numbers the sizes of a graph. Equal ones on different axes stay apart, so that a square image
    has the structure of any other."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Hashable, int], int] = {}
        self._shapes: dict[Shape, Shape] = {}

    @property
    def values(self) -> list[int]:
        return [n for _, n in self._numbers]

    def of(self, n: int, axis: Hashable = 0) -> int:
        return -1 - self._numbers.setdefault((axis, n), len(self._numbers))

    def shape(self, shape: Shape) -> Shape:
        if shape not in self._shapes:
            axes = iter(range(len(shape)))
            self._shapes[shape] = tuple(
                n if n <= LONGEST_FIXED else self.of(n, next(axes)) for n in shape
            )
        return self._shapes[shape]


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
    sizes, numbers = _Sizes(), {node: i for i, node in enumerate(nodes)}

    def record(node: Node) -> Any:
        kind, inputs, fields = type(node), node.inputs, node.fields
        if isinstance(node, Leaf):
            kind, fields = Input, (node.name, leaf_types[node], node.on_host, node.is_shared)
        elif isinstance(node, Whole):
            kind, inputs, fields = Whole, inputs[:1], ()
        elif isinstance(node, Slice):
            fields = sizes.shape((node.start,))
        elif isinstance(node, Shifted):
            fields = sizes.shape(node.starts), *fields[1:]
        return kind, tuple([numbers[each] for each in inputs]), sizes.shape(node.shape), fields

    records = tuple(map(record, nodes))
    index = index_type(max(node.size for node in nodes) * (batch or 1))
    types = Types(dtype, index, batch and sizes.of(batch, "batch"))
    tiles = tiles and tiles._replace(grid=sizes.shape(tiles.grid))
    structure = _Structure(name, records, tuple(numbers[root] for root in roots), types, tiles)
    classes = _classes_of(structure)  # type: ignore[arg-type]
    outcome = classes.search(sizes.values, partial(_traced, structure, sizes.values))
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
