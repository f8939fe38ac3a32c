"""The two ways to run a method's graphs: on whole arrays, and on tiles that stay on the chip."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from cupyops.proximal import linear
from cupyops.proximal.nodes.indexing import Stack, stacked
from cupyops.proximal.nodes.node import Leaf, Node
from cupyops.proximal.nodes.sums import adder, sums
from cupyops.proximal.program import compile_side_by_side, fused_step
from cupyops.proximal.solvers.machine import Machine, Numbers
from cupyops.proximal.solvers.pack import Pack
from cupyops.proximal.solvers.replay import Replay
from cupyops.proximal.tiles.kernel import TiledKernel
from cupyops.proximal.tiles.pixels import Job


class Graphs(NamedTuple):
    """One iteration and its check, as nodes on the layout's leaf, the numbers and `anchor`."""

    layout: Pack
    anchor: Node
    state: Mapping[Any, Node]
    halfway: Sequence[Node]  # all that the iteration's second half needs of its first
    result: Sequence[Node]
    summands: Mapping[Hashable, Node]


class Checked(NamedTuple):
    state: Any
    result: Any  # flat
    totals: dict[Hashable, float]


class Engine:
    def __init__(self, graphs: Graphs, machine: Machine, numbers: Numbers) -> None:
        self._graphs, self._machine, self._numbers = graphs, machine, numbers
        self._leaves = graphs.layout.leaf, numbers.leaf
        self._result_end = graphs.layout.size + sum(node.size for node in graphs.result)

    def advance(self, state: Any, count: int) -> Iterator[tuple[Any, int]]:
        """States up to `count` iterations on, each with the iterations since the last. The next
        call may overwrite them."""
        raise NotImplementedError

    def check(self, state: Any, anchor: Any) -> Checked:
        """One iteration. This waits for the device."""
        (out, totals), size = self._run_check(state, anchor), self._graphs.layout.size
        by_key = dict(zip(self._graphs.summands, self._machine.read(totals), strict=True))
        return Checked(out[:size], out[size : self._result_end], by_key)

    def describe(self) -> Iterator[str]:
        raise NotImplementedError

    def _run_check(self, state: Any, anchor: Any) -> tuple[Any, Any]:
        """An array that opens with the next state and the result, and the sums."""
        raise NotImplementedError

    def _arrays(self, fixed: Mapping[Node, Node]) -> dict[Node, Any]:
        arrays = {leaf: self._machine.value_of(node) for node, leaf in fixed.items()}
        return arrays | {self._numbers.leaf: self._numbers.array}


class Untiled(Engine):
    def __init__(self, graphs: Graphs, machine: Machine, numbers: Numbers) -> None:
        super().__init__(graphs, machine, numbers)
        root = graphs.layout.joined(graphs.state)
        if machine.device and graphs.halfway[1:]:  # as one array, which one kernel can write
            halfway = Pack("halfway", {node: node.shape for node in graphs.halfway})
            root = linear.substituted(root, halfway.parts(stacked(graphs.halfway)))
        self._program, self._fixed = machine.program("iterate", root, *self._leaves)

    def advance(self, state: Any, count: int) -> Iterator[tuple[Any, int]]:
        if self._replay:
            yield from self._replay.run(state, count, self._arrays(self._fixed))
            return
        for _ in range(count):
            yield (state := self._step(state, self._numbers.array)), 1

    def describe(self) -> Iterator[str]:
        steps = self._program.outline(self._machine.dtype)
        replayed = ", replayed in a CUDA graph" * self._program.is_generated
        yield f"An iteration takes {len(steps)} step{'s' * (len(steps) > 1)}{replayed}:"
        yield from (f"    {step}" for step in steps)

    @cached_property
    def _replay(self) -> Replay | None:
        machine = self._machine
        if not (machine.device and self._program.is_generated):
            return None
        steps = self._program.fused(machine.dtype)
        compile_side_by_side(machine.device, steps.values())
        return Replay(machine, steps, self._graphs.layout.leaf)

    @cached_property
    def _step(self) -> Callable[..., Any]:
        return self._machine.load(self._program, self._fixed)

    def _run_check(self, state: Any, anchor: Any) -> tuple[Any, Any]:
        out = self._check(state, self._numbers.array, anchor)
        return out, out[self._result_end :]

    @cached_property
    def _check(self) -> Callable[..., Any]:
        layout, anchor, state, _, result, summands = self._graphs
        root = stacked([layout.joined(state), stacked(result), sums([*summands.values()])])
        return self._machine.compile("check", root, *self._leaves, anchor)


class Tiled(Engine):
    """The layout must be planar. It is planned for `run` iterations between checks.

    Raises `CannotTile`.
    """

    def __init__(self, graphs: Graphs, machine: Machine, numbers: Numbers, run: int) -> None:
        super().__init__(graphs, machine, numbers)
        assert machine.device
        self._device, limits = machine.device, machine.device.limits
        state = [graphs.state[key] for key in graphs.layout.shapes]
        job, self._fixed = self._job(state, (), ())
        self._iterate = TiledKernel("iterate", job, machine.dtype, limits, run)
        job, self._check_fixed = self._job(state, graphs.result, [*graphs.summands.values()])
        self._check = TiledKernel("check", job, machine.dtype, limits)

    def _job(self, *groups: Sequence[Node]) -> tuple[Job, dict[Node, Node]]:
        nodes, leaves = [n for group in groups for n in group], (*self._leaves, self._graphs.anchor)
        root = Stack((*nodes,), (sum(node.size for node in nodes),))
        separated, fixed = self._machine.separated(root, leaves)
        unused = iter(separated.inputs)
        parts = [[next(unused) for _ in group] for group in groups]
        return Job(self._graphs.layout.grid, leaves[0], {*leaves, *fixed.values()}, *parts), fixed

    def advance(self, state: Any, count: int) -> Iterator[tuple[Any, int]]:
        return self._replay.run(state, count, self._arrays(self._fixed))

    def describe(self) -> Iterator[str]:
        for title, kernel in (("Iterations are", self._iterate), ("A check is", self._check)):
            axes, threads = kernel.tiling.axes, kernel.tiling.threads
            sides, owned = ("×".join(str(getattr(a, n)) for a in axes) for n in ("side", "owned"))
            yield (
                f"{title} one kernel on tiles of {sides}, or {owned} without the halo, with "
                f"{threads} threads each."
            )
            if kernel is self._iterate:
                yield f"A launch runs up to {kernel.tiling.depth}, and a CUDA graph replays those."

    @cached_property
    def _replay(self) -> Replay:
        compile_side_by_side(self._device, [self._iterate.fused, self._check.fused])
        layout, depth = self._graphs.layout, self._iterate.tiling.depth
        steps: dict[Node, Any] = {Leaf((), (layout.size,)): self._iterate.fused}
        return Replay(self._machine, steps, layout.leaf, depth)

    def _run_check(self, state: Any, anchor: Any) -> tuple[Any, Any]:
        (_, sources, run), add = self._check_steps
        arrays = self._arrays(self._check_fixed)
        arrays |= {self._graphs.layout.leaf: state, self._graphs.anchor: anchor}
        out = run([arrays[source] for source in sources], (), None)
        return out, add((out[self._result_end :],))[0]

    @cached_property
    def _check_steps(self) -> tuple[Any, Callable[..., list[Any]]]:
        check, dtype = self._check, self._machine.dtype
        step = fused_step(Leaf((), (check.size,)), check.fused, self._device, dtype)
        return step, adder(self._device, len(self._graphs.summands), check.tiling.blocks, dtype)
