"""Lowers a graph to a pass: generated launches and other steps, on planned memory."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.emit.tiling import Tiling
from cupyops.compiler.graph.fourier import FourierFilter
from cupyops.compiler.graph.indexing import Slice
from cupyops.compiler.graph.known import Known
from cupyops.compiler.graph.node import Argument, Leaf, Node, Number
from cupyops.compiler.graph.rewriting import rewritten
from cupyops.compiler.graph.whole import Loop, Whole
from cupyops.compiler.schedule import memory
from cupyops.compiler.schedule.launches import Called, Generated, Tiles
from cupyops.compiler.structure import schedule_of
from cupyops.runtime.kernel import Launch, Limits
from cupyops.runtime.operator import Pass
from cupyops.runtime.spec import Spec, dense, item_size
from cupyops.runtime.steps import Nested, Repeat, Step, renumbered

# An array that a graph brings along, and the type in which a pass reads it.
Table = tuple[Known, str]


class Graph(NamedTuple):
    """Roots that are each an array of their own, and all their nodes in order, the leaves first."""

    roots: Sequence[Node]
    leaves: Sequence[Node]
    nodes: Sequence[Node]

    @staticmethod
    def of(roots: Sequence[Node], leaves: Sequence[Node]) -> "Graph":
        outputs = _as_outputs(roots)
        return Graph(outputs, leaves, in_order([*leaves, *outputs]))


class Request(NamedTuple):
    """What to compute, and how. The outputs are flat, and a `batch` other than 0 is the length of
    a first axis of each leaf and output. `Known` arrays are read in `storage`, if that is given."""

    name: str
    graph: Graph
    dtype: str
    batch: int = 0
    tiles: Tiles | None = None
    storage: str = ""


class Lowered(NamedTuple):
    """A pass on an array for each leaf and then each table. Its scratch is one block, or none."""

    step: Pass
    tables: list[Table]
    outline: list[Launch | str]  # each generated launch, and a description of each other step
    tiling: Tiling | None


def lower(request: Request) -> Lowered:
    """Return the pass that computes a request. Raises `CannotTile`."""
    return _Lowering(request).finish()


class _Lowering:
    """Turns a graph's schedule into steps on planned memory.

    An array's key is its node, or a `Table`. Steps number places: a key and a byte offset.
    """

    def __init__(self, request: Request) -> None:
        name, graph, dtype, batch, tiles, _ = self._request = request
        if any(issubclass(kind, FourierFilter | Whole) for kind in set(map(type, graph.nodes))):
            graph = Graph.of(rewritten(graph.roots, _primitive), graph.leaves)
        self._roots, self._leaves, self._nodes = graph
        types = {n: self._type_of(n) for n in self._nodes if isinstance(n, Leaf)}
        others: dict[Node, str] = {
            leaf: "" if kind == dtype else kind for leaf, kind in types.items()
        }
        self._schedule = schedule_of(name, self._nodes, self._roots, others, dtype, batch, tiles)
        self._bytes = item_size(dtype) * (batch or 1)  # for each element of a node
        self._sizes = {self._key(i): size * self._bytes for i, size in self._schedule.sizes}
        self._places: dict[tuple[Hashable, int], int] = {}
        self._uses: list[memory.Use] = []
        self._parts: list[tuple[Pass | Launch, list[int]]] = []
        self._outline: list[Launch | str] = []
        for stage in self._schedule.stages:
            if isinstance(stage, Generated):
                self._add_launch(stage)
            else:
                self._add_whole(stage)

    def finish(self) -> Lowered:
        roots, leaves, dtype, batch = (
            self._roots,
            self._leaves,
            self._request.dtype,
            self._request.batch,
        )
        outputs: dict[Hashable, int] = {root: root.size * self._bytes for root in roots}
        temporaries = {key: size for key, size in self._sizes.items() if key not in outputs}
        order, planned, scratch_bytes = memory.plan(self._uses, temporaries, outputs)
        parts, outline = [self._parts[i] for i in order], [self._outline[i] for i in order]
        tables = [*{key: None for key, _ in self._places if isinstance(key, tuple)}]
        slots = {key: i for i, key in enumerate((*leaves, *tables, *roots, memory.SCRATCH))}
        places = [(*planned.get(key, (key, 0)), start) for key, start in self._places]
        arrays = tuple(slots[host] for host, _, _ in places)
        offsets = tuple(offset + start for _, offset, start in places)
        specs = tuple(dense((batch, r.size) if batch else (r.size,), dtype) for r in roots)
        scratch = (dense((scratch_bytes,), "uint8"),) if slots[memory.SCRATCH] in arrays else ()
        step = Pass(specs, lambda: scratch, tuple, partial(_steps, parts, arrays, offsets))
        return Lowered(step, tables, outline, self._schedule.tiling)  # type: ignore[arg-type]

    def _type_of(self, leaf: Node) -> str:
        """Return the type in which the pass reads a leaf.

        An array in float32 needs no copy for a pass in float64.
        """
        if not isinstance(leaf, Known) or leaf.dtype or not leaf.shape:
            return leaf.dtype or self._request.dtype
        is_narrow = leaf.device and leaf.sources == (leaf,) and leaf.array.dtype == "float32"
        return self._request.storage or ("float32" if is_narrow else self._request.dtype)

    def _key(self, number: int) -> Hashable:
        return self._key_of(self._nodes[number]) if number < len(self._nodes) else number

    def _key_of(self, node: Node) -> Hashable:
        is_table = isinstance(node, Known) and node not in self._leaves
        return (node, self._type_of(node)) if is_table else node

    def _add(self, part: Pass | Launch, use: memory.Use, start: int = 0) -> None:
        """Add a step, whose first array begins `start` bytes in."""
        places = [(key, 0 if i else start) for i, key in enumerate(use.arrays)]
        self._parts.append((part, [self._places.setdefault(p, len(self._places)) for p in places]))
        self._uses.append(use)

    def _add_launch(self, stage: Generated) -> None:
        launch, keys = stage.launch, [self._key(i) for i in stage.launch.arrays]  # type: ignore[arg-type]
        values = (*launch.parameters.values, *self._values_of(stage.members))
        parameters = launch.parameters._replace(values=values)
        launch = launch._replace(parameters=parameters, arrays=tuple(range(len(keys))))
        self._add(launch, memory.Use(keys, keys[-1], [*map(self._key, stage.in_place)]))
        self._outline.append(launch)

    def _values_of(self, members: Sequence[int]) -> list[float]:
        """Return the numbers of leaves that travel in a struct, rounded to the pass's type."""
        values: list[float] = []
        for leaf in map(self._nodes.__getitem__, members):
            values += [leaf.value] if isinstance(leaf, Number) else leaf.array.ravel().tolist()  # type: ignore[attr-defined]
        with np.errstate(over="ignore"):
            return np.array(values, self._request.dtype).tolist()  # type: ignore[no-any-return]

    def _add_whole(self, stage: Called) -> None:
        node, dtype, batch = self._nodes[stage.node], self._request.dtype, self._request.batch
        assert isinstance(node, Whole)
        title = f"{node.title} of {node.inputs[0].size:,} numbers"
        if isinstance(node, Loop):
            step, further = self._loop(node)
        else:
            step, further = node.describe(dtype, batch), [*map(self._key_of, node.inputs[1:])]
        scratch = {object(): spec.size * item_size(spec.dtype) for spec in step.scratch()}
        self._sizes |= scratch
        keys = [self._key(stage.source), *further, node, *scratch]
        use = memory.Use(keys, node, keys[:1] if node.may_overwrite else ())
        self._add(step, use, stage.start * item_size(dtype))
        self._outline.append(title)

    def _loop(self, node: Loop) -> tuple[Pass, list[Hashable]]:
        """Return its pass, and the keys of that pass's inputs after the first."""
        _, count, *others = node.inputs
        assert isinstance(count, Argument)
        leaves = [leaf for leaf in others if leaf in self._leaves]
        body = lower(self._request._replace(graph=Graph.of([node.body], [node.state, *leaves])))
        inputs = 1 + len(leaves) + len(body.tables)
        return repeated(body.step, inputs, count.position), [*leaves, *body.tables]


def repeated(step: Pass, inputs: int, position: int, depth: int = 1) -> Pass:
    """Return the pass that applies one with a single output to its own result; see `Repeat`."""
    scratch: tuple[Spec, ...] = (*step.scratch(), *step.outputs)
    arrays = tuple(range(inputs + 1 + len(scratch)))

    def steps(limits: Limits) -> list[Step]:
        return [Repeat((*step.cuda(limits),), position, depth, inputs, arrays)]

    return Pass(step.outputs, lambda: scratch, tuple, steps)


def _primitive(node: Node) -> Node:
    """Expand a filter. Give a whole node a view of a leaf, which can be copied if it must be."""
    if isinstance(node, FourierFilter):
        return node.expanded(_view(node.inputs[0]))
    if isinstance(node, Whole):
        return node.with_inputs((_view(node.inputs[0]), *node.inputs[1:]))
    return node


def _view(node: Node) -> Node:
    return Slice((node,), node.shape) if isinstance(node, Leaf) else node


def _as_outputs(roots: Sequence[Node]) -> list[Node]:
    """Leave out each root's reshape, and copy one that is already an array of its own."""
    outputs: list[Node] = []
    for root in roots:
        if isinstance(root, Slice) and root.size == root.inputs[0].size:
            root = root.inputs[0]
        outputs.append(Slice((root,), root.shape) if root in outputs else _view(root))
    return outputs


def _steps(
    parts: Sequence[tuple[Pass | Launch, Sequence[int]]],
    arrays: tuple[int, ...],
    offsets: tuple[int, ...],
    limits: Limits,
) -> list[Step]:
    steps = [
        renumbered(step, places)
        for part, places in parts
        for step in ([part] if isinstance(part, Launch) else part.cuda(limits))
    ]
    if any(offsets):
        return [Nested((*steps,), offsets, arrays)]
    return [renumbered(step, arrays) for step in steps]
