"""Runs a solver's graphs on one device and in one type."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from cupyops.proximal import data, linear
from cupyops.proximal.data import Data
from cupyops.proximal.expression import Constant
from cupyops.proximal.nodes.indexing import Slice
from cupyops.proximal.nodes.node import Leaf, Node, in_order
from cupyops.proximal.nodes.pointwise import Broadcast, Negate
from cupyops.proximal.program import Program, Run
from cupyops.proximal.solvers.pack import Pack
from cupyops.runtime.gpu import Gpu, namespace


class Machine:
    """What a graph computes from a problem's arrays alone is computed once, and kept until a
    `Constant` changes. Use it with its device current."""

    def __init__(self, constants: Sequence[Constant], device: Gpu | None, dtype: str) -> None:
        self.device, self.dtype = device, dtype
        self.epsilon, self.tiny = float(np.finfo(dtype).eps), float(np.finfo(dtype).tiny)
        self._constants = {constant._node: constant for constant in constants}
        self._seen: list[Data] = []
        self._recipes: dict[Node, Run] = {}
        self._kept: dict[Node, Any] = {}

    def refresh(self) -> list[Data]:
        """Take up the constants' present values, and return them."""
        present = [constant._data for constant in self._constants.values()]
        if present != self._seen:
            self._kept = {
                node: each.on(self.device, self.dtype)
                for node, each in zip(self._constants, present, strict=True)
            }
            self._seen = present
        return present

    def compile(self, name: str, root: Node, *leaves: Node) -> Callable[..., Any]:
        """A function from an array for each leaf to the flat root. Do not write to its result."""
        return self.load(*self.program(name, root, *leaves))

    def program(self, name: str, root: Node, *leaves: Node) -> tuple[Program, dict[Node, Node]]:
        root, fixed = self.separated(root, leaves)
        return Program(name, root, [*leaves, *fixed.values()]), fixed

    def load(self, program: Program, fixed: Mapping[Node, Node]) -> Callable[..., Any]:
        run = self._load(program)
        return lambda *arrays: run([*arrays, *map(self.value_of, fixed)], (), None).reshape(-1)

    def separated(self, root: Node, leaves: Sequence[Node]) -> tuple[Node, dict[Node, Node]]:
        """The graph with a new leaf for each part that `value_of` keeps, and those leaves."""
        parts = self._fixed_parts(root, leaves)
        fixed: dict[Node, Node] = {node: Leaf((), node.shape, node.name) for node in parts}
        return linear.substituted(root, fixed), fixed

    def value_of(self, node: Node) -> Any:
        """Of a node that depends on no variable."""
        if node not in self._kept:
            if node not in self._recipes:
                self._recipes[node] = self._load(Program("prepare", node, [*self._constants]))
            arrays = [self._kept[constant] for constant in self._constants]
            self._kept[node] = self._recipes[node](arrays, (), None).reshape(node.shape)
        return self._kept[node]

    def put(self, array: Any) -> Any:
        """Dense and here. It is copied only if it must be."""
        return data.dense(array, self.device, self.dtype)

    def zeros(self, size: int) -> Any:
        return self.put(namespace(self.device).zeros(size, self.dtype))

    def noise(self, size: int, random: np.random.Generator) -> Any:
        return self.put(random.standard_normal(size, "float32"))

    def write(self, array: Any, numbers: Sequence[float]) -> None:
        if self.device:
            self.device.write(array, np.array(numbers, self.dtype))
        else:
            array[:] = numbers

    def read(self, array: Any) -> list[float]:
        """This waits for the device."""
        on_host: np.ndarray = self.device.to_host(array) if self.device else array
        return on_host.tolist()  # type: ignore[no-any-return]

    def _load(self, program: Program) -> Run:
        return program.on(self.device, self.dtype) if self.device else program.on_cpu(self.dtype)

    def _fixed_parts(self, root: Node, leaves: Sequence[Node]) -> list[Node]:
        """The constants, and the largest parts that depend on no leaf and are worth keeping."""
        varying = set(leaves)
        for node in in_order(root):
            if varying.intersection(node.inputs):
                varying.add(node)

        def is_inlined(node: Node) -> bool:
            costs_nothing = isinstance(node, Broadcast | Slice) or (
                self.device is not None and (isinstance(node, Negate) or not node.shape)
            )
            return node in varying or costs_nothing

        reached = in_order(root, lambda node: node.inputs if is_inlined(node) else ())
        return [n for n in reached if n in self._constants or (n.inputs and not is_inlined(n))]


class Numbers:
    """Numbers that the host sets and that graphs read, as an array that stays in its place."""

    def __init__(self, machine: Machine, keys: Sequence[Hashable]) -> None:
        self._machine = machine
        self._values = dict.fromkeys(keys, 1.0)
        self._layout = Pack("steps", dict.fromkeys(keys, ()))
        self._array, self._is_stale = machine.zeros(len(keys)), True
        self.leaf = self._layout.leaf

    def __getitem__(self, key: Hashable) -> float:
        return self._values[key]

    def __setitem__(self, key: Hashable, value: float) -> None:
        self._values[key], self._is_stale = value, True

    def node(self, key: Hashable) -> Node:
        return self._layout.nodes[key]

    @property
    def array(self) -> Any:
        if self._is_stale:
            self._machine.write(self._array, [*self._values.values()])
            self._is_stale = False
        return self._array
