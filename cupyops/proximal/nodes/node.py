"""A node of a graph, and the order of a graph's nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from cupyops.proximal.codegen.ir import Value
from cupyops.proximal.data import Data
from cupyops.proximal.shapes import Shape

if TYPE_CHECKING:
    from cupyops.proximal.codegen.builder import Builder, Point

_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An array that is a function of other nodes. It never changes, and may have many consumers.

    A node that users can write has `transposed` and `gain`. One that only a transpose holds has
    neither.
    """

    inputs: tuple["Node", ...]
    shape: Shape

    @property
    def name(self) -> str:
        """What generated code calls its values."""
        return "value"

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def data(self) -> list[Data]:
        return [value for value in vars(self).values() if isinstance(value, Data)]

    def cpu(self, dtype: str, *inputs: np.ndarray) -> np.ndarray:
        """The definition. It may return a view of an input, but writes to none."""
        raise NotImplementedError

    def element(self, at: "Builder", index: "Point") -> Value:
        """The same for one element, as a gather."""
        raise NotImplementedError

    def transposed(self, u: "Node") -> Sequence["Node"]:
        """The transpose applied to `u`: a node for each input."""
        raise NotImplementedError

    def gain(self) -> float:
        """An upper bound on the norm of the map from each input."""
        return 1.0

    # What the planner of fusion and of regions asks.

    @property
    def calls(self) -> int:
        """How often `element` reads each input, once its loops are unrolled."""
        return 1

    @property
    def work(self) -> float:
        """The arithmetic instructions for an element, without its inputs'."""
        return self.calls

    def reads(self, source: "Node") -> float:
        """The mean number of an input's elements for one of these, where neighbours share them."""
        return self.calls

    @property
    def is_elementwise(self) -> bool:
        """Whether an element reads an input of its own shape at its own index, or in its group."""
        return False

    @property
    def together(self) -> Shape:
        """The axes along which elements share work, and so need one thread or one block."""
        return ()


@dataclass(frozen=True, eq=False, repr=False)
class Leaf(Node):
    """An array that a call brings."""

    label: str = "x"

    @property
    def name(self) -> str:
        return self.label


def in_order(
    root: _Item, inputs: Callable[[Any], Sequence[_Item]] = attrgetter("inputs")
) -> list[_Item]:
    """All that `root` depends on, each once and after its inputs. A graph may be of any depth."""
    done: dict[_Item, None] = {}
    stack = [(root, iter(inputs(root)))]
    while stack:
        item, pending = stack[-1]
        following = next((each for each in pending if each not in done), None)
        if following is None:
            done[item] = None
            stack.pop()
        else:
            stack.append((following, iter(inputs(following))))
    return list(done)
