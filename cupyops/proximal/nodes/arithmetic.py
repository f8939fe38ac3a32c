"""Nodes for a solver's own arithmetic. They need not be linear, and have no transpose."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cupyops.proximal.codegen.builder import Builder, Point, broadcast
from cupyops.proximal.codegen.ir import Operation, Value
from cupyops.proximal.data import Data
from cupyops.proximal.nodes.node import Node


@dataclass(frozen=True, eq=False, repr=False)
class Known(Node):
    """One of a model's arrays."""

    array: Data

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return self.array.on(None, dtype)  # type: ignore[no-any-return]

    def element(self, at: Builder, index: Point) -> Value:
        return at.coefficient(self.array, index)


@dataclass(frozen=True, eq=False, repr=False)
class Mapped(Node):
    """A formula of inputs that broadcast. It gets arrays on the CPU and `Value`s in the generator,
    so it may use the four signs and functions made by `twins`."""

    label: str
    formula: Callable[..., Any]

    is_elementwise = True

    @property
    def name(self) -> str:
        return self.label

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        return self.formula(*inputs)  # type: ignore[no-any-return]

    def element(self, at: Builder, index: Point) -> Value:
        operands = [at.read(source, broadcast(index, source.shape)) for source in self.inputs]
        return self.formula(*operands)  # type: ignore[no-any-return]

    def reads(self, source: Node) -> float:
        return 1 if source.shape else 1 / self.size  # a number stays in a register


def known(array: Data) -> Node:
    return Known((), array.shape, array)


def number(name: str, value: float) -> Node:
    return known(Data(name, np.array(value)))


def mapped(label: str, formula: Callable[..., Any], *inputs: Node) -> Node:
    return Mapped(inputs, np.broadcast_shapes(*[each.shape for each in inputs]), label, formula)


def difference(a: Node, b: Node) -> Node:
    return mapped("difference", lambda a, b: a - b, a, b)


def twins(device_function: str, definition: Callable[..., Any]) -> Callable[..., Any]:
    """A function of kernels_cu/compiler/prox.cuh and its NumPy definition, for use in a formula."""

    def either(*operands: Any) -> Any:
        if isinstance(operands[0], Value):
            return Operation(device_function, operands)
        return definition(*operands)

    return either


unless_dropped = twins("unless_dropped", lambda w, moved, unmoved: np.where(w == 0, unmoved, moved))
quotient = twins("quotient", lambda a, b: np.where(b == 0, 0, a / b))
