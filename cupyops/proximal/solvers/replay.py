"""Repeats generated kernels on a state, with a CUDA graph for each run of launches."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cupyops.proximal.codegen.kernels import Fused
from cupyops.proximal.data import Data
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.solvers.machine import Machine
from cupyops.runtime.kernel import ceil_div

MOST_PASSES = 64  # in one graph. It is even, so a full graph ends in the array that it starts from.


class Replay:
    """A pass computes `steps` in order, and the last is the state after up to `depth` iterations.

    A graph holds addresses, so the passes go back and forth between two arrays that are kept here.
    """

    def __init__(
        self, machine: Machine, steps: Mapping[Node, Fused], state: Node, depth: int = 1
    ) -> None:
        assert machine.device
        self._device, self._steps, self._state, self._depth = machine.device, steps, state, depth
        self._launchers = [self._device.load(each.launches) for each in steps.values()]
        *between, self._root = steps
        self._pair = [machine.zeros(state.size) for _ in range(2)]
        self._kept: dict[Any, Any] = {node: machine.zeros(node.size) for node in between}
        for fused in steps.values():
            arrays = [(s, kind) for s, kind in fused.sources.items() if isinstance(s, Data)]
            self._kept |= {each: each.on(self._device, kind) for each, kind in arrays}
        self._addresses: dict[Any, int] = {}
        self._graphs: dict[int, Callable[[], None]] = {}

    def run(self, state: Any, count: int, leaves: Mapping[Node, Any]) -> Iterator[tuple[Any, int]]:
        """Later states, each with the iterations since the last. The next run overwrites them."""
        if not count:
            return
        address = self._device.address
        addresses = {key: address(array) for key, array in (*self._kept.items(), *leaves.items())}
        if addresses != self._addresses:
            self._addresses, self._graphs = addresses, {}
        passes = ceil_div(count, self._depth) - 1
        first = count - passes * self._depth
        self._queue(state, self._pair[0], first, self._device.stream())
        yield self._pair[0], first
        for done in range(0, passes, MOST_PASSES):
            length = min(passes - done, MOST_PASSES)
            if length not in self._graphs:
                self._graphs[length] = self._record(length)
            self._graphs[length]()
            yield self._pair[length % 2], length * self._depth

    def _record(self, passes: int) -> Callable[[], None]:
        def queue(stream: int) -> None:
            for i in range(passes):
                self._queue(self._pair[i % 2], self._pair[1 - i % 2], self._depth, stream)

        return self._device.record(queue)

    def _queue(self, source: Any, target: Any, iterations: int, stream: int) -> None:
        address = self._device.address
        at = self._addresses | {self._state: address(source), self._root: address(target)}
        for (node, fused), launcher in zip(self._steps.items(), self._launchers, strict=True):
            launcher([at[each] for each in (*fused.sources, node)], stream, (iterations,))
