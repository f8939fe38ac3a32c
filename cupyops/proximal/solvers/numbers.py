"""The steps of a solve, which live on the device."""

from collections.abc import Hashable, Mapping, Sequence
from math import prod

from cupyops.compiler.graph.known import Known
from cupyops.compiler.graph.node import Node, Operand, as_node
from cupyops.compiler.graph.rewriting import merged
from cupyops.compiler.program import Program
from cupyops.proximal.solvers.machine import Machine, first_row
from cupyops.proximal.solvers.pack import Pack
from cupyops.runtime import spec
from cupyops.runtime.aliases import Array
from cupyops.runtime.kernel import ceil_div


class Numbers:
    """A solve's steps and other scalars, in an array of float64 that stays on the device.

    Graphs read and change them there. The host reads them only when it needs one.
    """

    def __init__(self, machine: Machine, keys: Sequence[Hashable]) -> None:
        self._machine = machine
        self._layout = Pack("steps", dict.fromkeys(keys, ()), dtype="float64")
        self.leaf, self.nodes = self._layout.leaf, self._layout.nodes
        self._values: dict[Hashable, float] | None = None

    def allocate(self, sums: int) -> None:
        """Make the array, and next to it one for so many `sums`, so that one read fetches both."""
        machine, rows = self._machine, (self._machine.batch,) if self._machine.batch else ()
        self._split = ceil_div(prod(rows) * len(self.nodes), 2) * 2  # which keeps the alignment
        words = ceil_div(prod(rows) * sums * spec.item_size(machine.dtype), 8)
        self._both = Machine(machine.device, "float64").empty(self._split + words)
        self._both.fill(0)  # since a read also fetches the padding, and sums not yet made
        self._shapes = (*rows, len(self.nodes)), (*rows, sums)
        self.array, self.sums = self._parts(self._both)
        self._next = machine.empty(len(self.nodes), "float64")

    def __getitem__(self, key: Hashable) -> float:
        if self._values is None:
            self.read_sums()
        return self._values[key]  # type: ignore[index]

    def __setitem__(self, key: Hashable, value: float) -> None:
        self.array[..., [*self.nodes].index(key)] = value
        self._values = None

    def read_sums(self) -> list[float]:
        """Return `sums` on the host. This waits for the device."""
        device = self._machine.device
        values, sums = map(
            first_row, self._parts(device.to_host(self._both) if device else self._both)
        )
        self._values = dict(zip(self.nodes, values, strict=True))
        return sums

    def _parts(self, both: Array) -> list[Array]:
        flat = both, both[self._split :].view(self._machine.dtype)
        return [
            part[: prod(shape)].reshape(shape)
            for part, shape in zip(flat, self._shapes, strict=True)
        ]

    def first(self, values: Mapping[Hashable, Operand]) -> Known:
        """Return a leaf for `load`. What `values` lacks is 1."""
        return self._machine.numbers([values.get(key, 1.0) for key in self.nodes])

    def load(self, leaf: Known) -> None:
        self._take(leaf.on(self._machine.device, "float64"))

    def change(self, changes: Mapping[Hashable, Operand], *leaves: Node) -> Program:
        """Return a program for `update`, from graphs on the present numbers and these leaves."""
        nodes = {key: as_node(changes.get(key, node)) for key, node in self.nodes.items()}
        return Program("adapt", merged([self._layout.joined(nodes)]), [self.leaf, *leaves])

    def update(self, program: Program, *arrays: Array, numbers: Sequence[float] = ()) -> None:
        device, batch = self._machine.device, self._machine.batch
        program(device, "float64", [self.array, *arrays], numbers, [self._next], batch)
        self._take(self._next)

    def _take(self, array: Array) -> None:
        self._machine.write(self.array, array)
        self._values = None
