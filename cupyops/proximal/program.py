"""Computes a graph's root from its leaves, with NumPy or with generated kernels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cupyops.proximal import data
from cupyops.proximal.codegen import fusion, kernels
from cupyops.proximal.data import Data
from cupyops.proximal.nodes.indexing import Slice, viewed
from cupyops.proximal.nodes.node import Leaf, Node, in_order
from cupyops.proximal.nodes.whole import Whole
from cupyops.runtime import spec
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.operator import Pass

# Takes dense arrays, the host's numbers, and a dense array to fill or None. Returns the result.
Run = Callable[[Sequence[Any], Sequence[float], Any], Any]


class _Step(NamedTuple):
    node: Node
    sources: Sequence[Node]
    run: Run


class Program:
    """Only the order of the result's elements is fixed, not its shape."""

    def __init__(self, name: str, root: Node, leaves: Sequence[Node]) -> None:
        self.name = name
        self._leaves = leaves
        base, _ = viewed(root, ())
        root = base if base.size == root.size else root
        self._root = Slice((root,), root.shape) if isinstance(root, Leaf) else root  # a copy
        self._fused: dict[str, dict[Node, kernels.Fused]] = {}
        self._loaded: dict[tuple[Gpu, str], Run] = {}

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self._root)

    @property
    def devices(self) -> list[Gpu | None]:
        """Where the graph's own arrays are."""
        return [each.device for node in self.nodes for each in node.data]

    @property
    def is_generated(self) -> bool:
        """Whether it is nothing but generated kernels."""
        return not any(isinstance(node, Whole) for node in self.nodes)

    def outline(self, dtype: str) -> list[str]:
        """A line for each launch of a generated kernel, and for each other step."""
        lines = []
        for node in self._plan[0]:
            if isinstance(node, Whole):
                lines.append(f"{node.title} of {node.inputs[0].size:,} numbers")
            else:
                launches = self.fused(dtype)[node].launches
                lines += [f"a generated kernel of {each.blocks:,} blocks" for each in launches]
        return lines

    def cpu(self, arrays: Sequence[np.ndarray], dtype: str) -> np.ndarray:
        """A new array, from one of that type and of its leaf's shape for each leaf."""
        result = self.on_cpu(dtype)(arrays, (), None)
        return np.asarray(result, order="C") if result.flags.owndata else result.copy()

    def on_cpu(self, dtype: str) -> Run:
        """The same for many calls. Its result may be a view."""

        def step(node: Node) -> _Step:
            return _Step(node, node.inputs, lambda inputs, *_: np.asarray(node.cpu(dtype, *inputs)))

        return _in_sequence(self._leaves, [step(n) for n in self.nodes if not isinstance(n, Leaf)])

    def on(self, device: Gpu, dtype: str) -> Run:
        """Compiled for a GPU. An array needs only its leaf's size, and none may overlap `into`."""
        if (device, dtype) not in self._loaded:
            self._loaded[device, dtype] = self._load(device, dtype)
        return self._loaded[device, dtype]

    def fused(self, dtype: str) -> dict[Node, kernels.Fused]:
        """The launches for each stored node that is generated."""
        if dtype not in self._fused:
            order, costs = self._plan
            types = dtype, kernels.index_type_for(self.nodes)
            in_memory, fused = set(self._leaves), {}
            for node in order:
                if not isinstance(node, Whole):
                    fused[node] = kernels.generate(self.name, node, in_memory, costs, *types)
                in_memory.add(node)
            self._fused[dtype] = fused
        return self._fused[dtype]

    @property
    def code(self) -> str:
        """Each distinct kernel, and a comment for each step that has no new one."""

        def parts() -> Iterator[str]:
            fused = self.fused("float32")
            first_steps: dict[str, int] = {}
            for step, node in enumerate(self._plan[0], 1):
                title = f"// {self.name}, step {step} of {len(self._plan[0])}"
                if node not in fused:
                    yield f"{title}: {type(node).__name__}, which is not generated.\n"
                for launch in fused[node].launches if node in fused else ():
                    first = first_steps.setdefault(launch.kernel.text, step)
                    repeated = f"{title}: the kernel of step {first}.\n"
                    yield f"{title}.\n{launch.kernel.text}" if first == step else repeated

        return "\n".join(parts())

    @cached_property
    def _plan(self) -> tuple[list[Node], dict[Node, fusion.Cost]]:
        return fusion.choose_stored(self._root)

    def _load(self, device: Gpu, dtype: str) -> Run:
        for node in self.nodes:
            for each in node.data:
                data.check_reaches(each.name, each.device, device)
        fused, (order, _) = self.fused(dtype), self._plan
        compile_side_by_side(device, fused.values())
        steps = [
            _whole_step(node, order, device, dtype)
            if isinstance(node, Whole)
            else fused_step(node, fused[node], device, dtype)
            for node in order
        ]
        if len(steps) == 1 and steps[0].sources == list(self._leaves):
            return steps[0].run
        return _in_sequence(self._leaves, steps)


def compile_side_by_side(device: Gpu, steps: Iterable[kernels.Fused]) -> None:
    distinct = {launch.kernel: [launch] for each in steps for launch in each.launches}
    with ThreadPoolExecutor() as compilers:
        list(compilers.map(device.load, distinct.values()))


def fused_step(node: Node, fused: kernels.Fused, device: Gpu, dtype: str) -> _Step:
    sources = [source for source in fused.sources if isinstance(source, Node)]
    fixed = [s.on(device, kind) for s, kind in fused.sources.items() if isinstance(s, Data)]
    outputs = (spec.dense((node.size,), dtype),)
    run = device.runner(Pass(outputs, tuple, tuple, lambda _: fused.launches), len(fused.sources))

    def launch(arrays: Sequence[Any], numbers: Sequence[float], into: Any) -> Any:
        return run((*arrays, *fixed), numbers, into)[0]

    return _Step(node, sources, launch)


def _whole_step(node: Whole, stored: Sequence[Node], device: Gpu, dtype: str) -> _Step:
    (source,) = node.inputs
    base, start = viewed(source, stored)

    def apply(arrays: Sequence[Any], numbers: Sequence[float], into: Any) -> Any:
        with device.current():
            view = arrays[0].reshape(-1)[start : start + source.size].reshape(source.shape)
            result = node.apply(data.dense(view, device, dtype), device)  # cuFFT needs alignment
            if into is None:
                return data.dense(result, device, dtype).reshape(-1)
            into.reshape(node.shape)[...] = result
            return into

    return _Step(node, [base], apply)


def _in_sequence(leaves: Sequence[Node], steps: Sequence[_Step]) -> Run:
    """Each array is let go after its last use, so a long chain needs little memory."""
    last_uses = {source: step.node for step in steps for source in step.sources}

    def run(arrays: Sequence[Any], numbers: Sequence[float], into: Any) -> Any:
        values = dict(zip(leaves, arrays, strict=True))
        for node, sources, compute in steps:
            inputs = [values[source] for source in sources]
            values[node] = compute(inputs, numbers, into if node is steps[-1].node else None)
            for source in sources:
                if last_uses[source] is node:
                    values.pop(source, None)
        return values[steps[-1].node]

    return run
