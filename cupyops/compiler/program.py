"""A graph that is ready to be called: with NumPy, or as a pass that is bound to its arrays."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from types import EllipsisType

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.known import (
    Derived,
    Known,
    changes_of,
    check_reaches,
    sources_of,
    versions_of,
)
from cupyops.compiler.graph.node import Argument, Node
from cupyops.compiler.graph.whole import Definition
from cupyops.compiler.lower import Graph, Lowered, Request, lower, repeated
from cupyops.compiler.schedule.launches import Tiles
from cupyops.runtime import steps
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.kernel import Kernel

_MOST_BINDINGS = 64  # of one program, which has one for each size of batch


class Program:
    """Computes the roots from an array for each leaf. Only the order of an array's elements is
    fixed, not its shape. See `Request` for the rest."""

    def __init__(
        self,
        name: str,
        roots: Sequence[Node],
        leaves: Sequence[Node] = (),
        tiles: Tiles | None = None,
        storage: str = "",
    ) -> None:
        self.name, self.roots, self.leaves = name, roots, leaves
        self._request = Request(name, graph := Graph.of(roots, leaves), "", 0, tiles, storage)
        self._nodes = graph.nodes[len(leaves) :]
        self.sources = sources_of(self._nodes)
        self.sizes = [node.size for node in (*leaves, *roots)]
        self._bindings: dict[tuple[Gpu, str, int], Binding] = {}

    def __call__(
        self,
        device: Gpu | None,
        dtype: str,
        arrays: Sequence[Array],
        numbers: Sequence[float] = (),
        into: Sequence[Array] = (),
        batch: int = 0,
    ) -> list[Array]:
        """Return a flat array for each root, from dense ones on that device.

        The first results are written `into` those arrays, which must overlap no input. On a GPU,
        one more array there is the scratch.
        """
        if device:
            return self.on(device, dtype, batch).run(arrays, numbers, into)
        shapes = [(batch, r.size) if batch else r.size for r in self.roots]
        results = [*into[: len(shapes)], *[np.empty(s, dtype) for s in shapes[len(into) :]]]
        for row in range(batch) if batch else [...]:
            values = self._on_cpu(dtype, [array[row] for array in arrays], numbers, row)
            for result, value in zip(results, values, strict=True):
                result[row].reshape(np.shape(value))[...] = value
        return results

    def lowered(self, dtype: str, batch: int = 0) -> Lowered:
        """Return the program's pass for a type and a batch. Raises `CannotTile`."""
        return lower(self._request._replace(dtype=dtype, batch=batch))

    def on(self, device: Gpu, dtype: str, batch: int = 0) -> "Binding":
        """Return the program bound to the present values of its arrays. Raises `CannotTile`."""
        binding = self._bindings.get((device, dtype, batch))
        if binding and binding.changes == changes_of(self.sources):
            return binding
        if binding and binding.versions == versions_of(self.sources):
            binding.refresh(changes_of(self.sources))
        else:
            for source in self.sources:
                check_reaches(source.name, source.home, device)
            if binding or len(self._bindings) >= _MOST_BINDINGS:
                self._bindings, binding = {}, None  # which frees their arrays first
            with device.current():
                binding = Binding(self.lowered(dtype, batch), self, device)
            self._bindings[device, dtype, batch] = binding
        return binding

    @property
    def code(self) -> str:
        """Each distinct kernel, and a comment for each step that has no new one."""

        def parts() -> Iterator[str]:
            outline, first_steps = self.lowered("float32").outline, dict[str, int]()
            for number, step in enumerate(outline, 1):
                title = f"// {self.name}, step {number} of {len(outline)}"
                if isinstance(step, str):
                    yield f"{title}: {step}, which is not generated.\n"
                elif (first := first_steps.setdefault(step.kernel.text, number)) < number:
                    yield f"{title}: the kernel of step {first}.\n"
                else:
                    yield f"{title}.\n{step.kernel.text}"

        return "\n".join(parts())

    def _on_cpu(
        self, dtype: str, arrays: Sequence[Array], numbers: Sequence[float], row: int | EllipsisType
    ) -> list[Array]:
        definition, arguments, known = self._definition
        pairs = zip(arrays, self.leaves, strict=True)
        values = [np.asarray(array, dtype).reshape(leaf.shape) for array, leaf in pairs]
        values += [np.array(numbers[each.position], dtype) for each in arguments]
        values += [k.cpu(dtype)[... if row is ... or k.is_shared else row] for k in known]
        return definition(dtype, values)

    @cached_property
    def _definition(self) -> tuple[Definition, list[Argument], list[Known]]:
        arguments = [node for node in self._nodes if isinstance(node, Argument)]
        known = [node for node in self._nodes if isinstance(node, Known)]
        return Definition(self.roots, [*self.leaves, *arguments, *known]), arguments, known


class Binding:
    """A program's pass on one GPU. It is compiled, and gets its tables, at the first call."""

    def __init__(self, lowered: Lowered, program: Program, device: Gpu) -> None:
        self.lowered, self.versions = lowered, versions_of(program.sources)
        self.changes = changes_of(program.sources)
        self._device, self._leaves = device, len(program.leaves)
        self.steps = planned = lowered.step.cuda(device.limits)
        self._step = lowered.step._replace(cuda=lambda limits: planned)
        self.scratch_bytes = sum(spec.size for spec in lowered.step.scratch())
        self.has_host_step = steps.has_host_step(planned)
        self.depth = lowered.tiling.depth if lowered.tiling else 1  # iterations in one turn
        self._streams: set[int] = set()

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels that the pass launches, and those that work out its tables."""
        tables = [kernels_for(known, self._device, dtype) for known, dtype in self.lowered.tables]
        return [*steps.kernels_of(self.steps), *chain(*tables)]

    def run(
        self, arrays: Sequence[Array], numbers: Sequence[float], into: Sequence[Array]
    ) -> list[Array]:
        """Run on CuPy's arrays, memory and stream."""
        if self.tables:
            self._watch(self._device.stream())
        return self._runner((*arrays, *self.tables), numbers, into)

    def refresh(self, changes: list[int]) -> None:
        """Bring the tables up to date in their places, after a source has been overwritten."""
        for known, dtype in self.lowered.tables:
            known.on(self._device, dtype)
        self.changes = changes

    def launch(self, addresses: list[int], stream: int, numbers: Sequence[float]) -> None:
        """Run on the addresses of the leaves, the outputs and the scratch."""
        self._launcher(self._with_tables(addresses, stream), stream, numbers)

    def repeat(self, arrays: Sequence[Array], numbers: Sequence[float]) -> None:
        """Run again and again on its own result, as often as the first number says. The arrays are
        the leaves, the output, any scratch, and a spare one like the output; see `Repeat`."""
        stream = self._device.stream()
        addresses = self._with_tables([*map(self._device.address, arrays)], stream)
        self._repeater(addresses, stream, numbers)

    @cached_property
    def tables(self) -> list[Array]:
        return [known.on(self._device, dtype) for known, dtype in self.lowered.tables]

    @cached_property
    def _runner(self) -> Callable[..., list[Array]]:
        self._device.compile(steps.kernels_of(self.steps))
        return self._device.runner(self._step, self._leaves + len(self.tables))

    @cached_property
    def _launcher(self) -> steps.Launcher:
        self._device.compile(steps.kernels_of(self.steps))
        return self._device.load(self.steps)

    @cached_property
    def _repeater(self) -> steps.Launcher:
        step = repeated(self._step, self._leaves + len(self.tables), 0, self.depth)
        return steps.recorded(self._device, step.cuda(self._device.limits))

    def _with_tables(self, addresses: list[int], stream: int) -> list[int]:
        tables = [*map(self._device.address, self.tables)]
        self._watch(stream)
        return [*addresses[: self._leaves], *tables, *addresses[self._leaves :]]

    def _watch(self, stream: int) -> None:
        """Keep the tables alive until a stream has read them.

        The pool gives freed memory back to the stream that allocated it. So before the tables can
        be freed, wait for any other stream that has read them.
        """
        if stream not in self._streams:
            self._streams.add(stream)
            if any(known.streams - {stream} for known, _ in self.lowered.tables):
                wait = self._device.waiter(stream)
                weakref.finalize(self, lambda tables: wait(), self.tables).atexit = False


class _Evaluated(Derived):
    on_host = False  # It may take long to work out, so that is done where it is needed.

    def __init__(self, name: str, program: Program, shape: Shape, dtype: str) -> None:
        super().__init__(name, shape, partial(_evaluate, program, shape), program.sources, dtype)
        self.program, (self.definition,) = program, program.roots


def evaluated(node: Node, name: str = "", dtype: str = "", storage: str = "") -> Known:
    """Return a leaf with the value of a node that depends only on `Known` ones.

    It is worked out in `dtype`, or in that of its reader. See `Request` for `storage`.
    """
    if isinstance(node, Known):
        return node
    program = Program("prepare", [node], storage=storage)
    return _Evaluated(name or node.name, program, node.shape, dtype)


def kernels_for(leaf: Known, device: Gpu, dtype: str) -> list[Kernel]:
    """Return the kernels that would work out a leaf, so that they can be compiled with others."""
    if not isinstance(leaf, _Evaluated):
        return []
    return leaf.program.on(device, dtype, _batch_of(leaf.program)).kernels


def _batch_of(program: Program) -> int:
    return next((len(source.array) for source in program.sources if not source.is_shared), 0)


def _evaluate(program: Program, shape: Shape, device: Gpu | None, dtype: str) -> Array:
    (result,) = program(device, dtype, (), batch=(batch := _batch_of(program)))
    return result.reshape((batch, *shape) if batch else shape)
