"""The generated launches of a graph, and their order among its whole steps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cupyops.compiler.emit.indices import Index
from cupyops.compiler.emit.ir import Place, Region, Source, Store, in_order
from cupyops.compiler.emit.printer import Printed
from cupyops.compiler.emit.region_printer import print_regions, print_sweeps
from cupyops.compiler.emit.signature import Types
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.emit.tiling import Tiling
from cupyops.compiler.graph.indexing import segments
from cupyops.compiler.graph.node import Leaf, Node
from cupyops.compiler.graph.sums import Parts, Reduce
from cupyops.compiler.graph.whole import Whole
from cupyops.compiler.schedule import regions, tiles
from cupyops.compiler.schedule.fusion import MOST_CODE, Fusion
from cupyops.compiler.schedule.pixels import Job
from cupyops.runtime.kernel import Kernel, Launch, Limits

_MOST_SEGMENTS = 8  # in one kernel
_MOST_SUMS = 32


class Tiles(NamedTuple):
    """Asks for one kernel on tiles of a `grid`; see `Job`. With a `run`, the kernel repeats on its
    own result, and is planned for runs of that many iterations."""

    grid: Shape
    limits: Limits
    run: int = 0


class Generated(NamedTuple):
    """A launch whose last array is its `target`. Its struct lacks the values of `members`."""

    launch: Launch
    members: tuple[int, ...]
    in_place: tuple[int, ...] = ()  # the arrays that it reads only where it writes


class Called(NamedTuple):
    """A whole node, whose first input lies `start` elements into `source`."""

    node: int
    source: int
    start: int


class Schedule(NamedTuple):
    """Arrays are numbered as the graph's nodes are. `sizes` has those of all that are written."""

    stages: tuple[Generated | Called, ...]
    sizes: tuple[tuple[int, int], ...]
    tiling: Tiling | None = None


class Scheduler:
    def __init__(
        self, name: str, nodes: Sequence[Node], roots: Sequence[Node], types: Types
    ) -> None:
        self._name, self._roots, self._types = name, roots, types
        self._numbers = {node: i for i, node in enumerate(nodes)}
        self._in_memory: set[Node] = {node for node in nodes if isinstance(node, Leaf)}

    def untiled(self) -> Schedule:
        fusion = Fusion(self._roots, bool(self._types.batch))
        stages: list[Generated | Called] = []
        for node in fusion.stored:
            if isinstance(node, Whole):
                source, start = fusion.viewed(node.inputs[0])
                stages.append(Called(self._numbers[node], self._numbers[source], start))
            elif isinstance(node, Parts):
                stages += self._sums(node, fusion)
            else:
                stages += self._regions(node, fusion)
            self._in_memory.add(node)
        return Schedule((*stages,), tuple((self._numbers[n], n.size) for n in fusion.stored))

    def tiled(self, request: Tiles, state: Node) -> Schedule:
        """Return one launch on tiles, and one that adds up any sums. Raises `CannotTile`."""
        parts = next((n for n in in_order(self._roots) if isinstance(n, Parts)), None)
        totals = next((root for root in self._roots if parts in (root, *root.inputs)), None)
        *dense, following = [root for root in self._roots if root is not totals]
        job = Job(
            request.grid, state, self._in_memory, following, dense, parts.inputs if parts else ()
        )
        tiling, partial_sums, printed = tiles.plan(self._name, job, self._types, *request[1:])
        if not (totals and partial_sums):
            return Schedule((self._launch(printed),), (), tiling)
        self._numbers[partial_sums] = number = len(self._numbers)
        self._in_memory.add(partial_sums)
        adding, _ = regions.plan(
            Reduce((partial_sums,), (len(job.summed), 1), (1,)), totals, 0, self._in_memory, 0
        )
        added = print_regions(self._name, adding, self._types)
        stages = self._launch(printed), self._launch(added)
        return Schedule(stages, ((number, partial_sums.size),), tiling)

    def _regions(self, node: Node, fusion: Fusion) -> Iterator[Generated]:
        found = segments(node, self._in_memory)
        numbers = [(part, start) for part, start in found if not part.shape]
        arrays = [(part, start) for part, start in found if part.shape]
        codes = [self._code(part, fusion) for part, _ in arrays]
        groups = _grouped(codes, _MOST_SEGMENTS) or [range(0)]
        for group in groups:
            planned: list[Region] = []
            moved: set[Source] = set()
            for part, start in arrays[group.start : group.stop]:
                more, elsewhere = regions.plan(
                    part, node, start, self._in_memory, self._types.batch
                )
                planned, moved = [*planned, *more], moved | elsewhere
            if numbers and group is groups[-1]:
                planned.append(regions.of_numbers(numbers, node, self._in_memory))
            # Borders have few threads and long loops, so they start first.
            planned.sort(key=lambda region: region.hole is None)
            printed = print_regions(self._name, planned, self._types)
            # Spare lanes of a run read what other threads write.
            may_overwrite = len(groups) == 1 and not numbers and not any(r.run for r in planned)
            in_place = [s for s in printed.signature.sources if may_overwrite and s not in moved]
            yield self._launch(printed)._replace(in_place=tuple(self._numbers[s] for s in in_place))  # type: ignore[index]

    def _sums(self, parts: Parts, fusion: Fusion) -> Iterator[Generated]:
        codes = [self._code(part, fusion) // 2 for part in parts.inputs]  # They share much of it.
        for group in _grouped(codes, _MOST_SUMS):
            sweeps = regions.sweeps(parts.inputs[group.start : group.stop], self._in_memory)
            first = Store(parts, Place(0, parts.shape, (Index.of(group.start), Index())))
            yield self._launch(print_sweeps(self._name, sweeps, first, self._types))

    def _code(self, node: Node, fusion: Fusion) -> int:
        return 1 if node in self._in_memory else fusion.cost_inlined(node).code

    def _launch(self, printed: Printed) -> Generated:
        text, blocks, threads, shared_bytes, signature = printed
        settings = (("Real", self._types.real), ("Index", self._types.integer))
        arrays = tuple(self._numbers[node] for node in (*signature.sources, *signature.targets))  # type: ignore[index]
        kernel, parameters = Kernel(self._name, settings, text), signature.parameters()
        launch = Launch(kernel, blocks, threads, shared_bytes, parameters, arrays)
        return Generated(launch, tuple(self._numbers[node] for node in signature.members))  # type: ignore[index]


def _grouped(codes: Sequence[int], most: int) -> list[range]:
    """Return runs of at most so many pieces, whose code is short enough for one kernel."""
    groups: list[range] = []
    for i, code in enumerate(codes):
        if (
            groups
            and len(groups[-1]) < most
            and sum(codes[groups[-1].start : i]) + code <= MOST_CODE
        ):
            groups[-1] = range(groups[-1].start, i + 1)
        else:
            groups.append(range(i, i + 1))
    return groups
