"""Hands a pass's launches to the CUDA driver, with as little Python as can be."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from cupyops.runtime.kernel import Launch

# The driver's first arguments; the struct's bytes; each pointer's index among the pass's arrays, or
# None; and whether the struct takes the host's numbers.
Bound = tuple[tuple[int, ...], "array[int]", tuple[int | None, ...], bool]


def bind(function: int, launch: Launch) -> Bound:
    shape = (function, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
    return shape, launch.parameters.packed(), launch.arrays, launch.takes_numbers


class _Arguments(NamedTuple):
    """The memory from which the driver reads a call's arguments."""

    addresses: "array[int]"  # of the pass's arrays, and then a null pointer
    numbers: list[memoryview]  # the structs that open with the host's numbers
    launches: list[tuple[tuple[int, ...], int, "array[int]"]]  # with where their pointers lie


class DriverLauncher:
    """A `RawKernel` takes longer to convert its arguments than the driver takes to launch."""

    __slots__ = ("_context", "_driver", "_launches", "_make_current", "_spare")

    def __init__(
        self,
        driver: Any,
        context: int,
        make_current: Callable[[], AbstractContextManager[None]],
        launches: Sequence[Bound],
    ) -> None:
        self._driver, self._context, self._make_current = driver, context, make_current
        self._launches = launches
        self._spare: list[_Arguments] = []  # a call takes one out, so threads never share one

    def __call__(self, addresses: list[int], stream: int, numbers: Sequence[float]) -> None:
        if self._driver.ctxGetCurrent() == self._context:
            return self._launch(addresses, stream, numbers)
        with self._make_current():
            return self._launch(addresses, stream, numbers)

    def _launch(self, addresses: list[int], stream: int, numbers: Sequence[float]) -> None:
        try:
            arguments = self._spare.pop()
        except IndexError:
            arguments = self._lay_out(len(addresses))
        arguments.addresses[: len(addresses)] = array("Q", addresses)
        for struct in arguments.numbers:
            struct[: 8 * len(numbers)] = array("d", numbers).tobytes()
        for shape, pointers, _ in arguments.launches:
            self._driver.launchKernel(*shape, stream, pointers, 0)
        self._spare.append(arguments)

    def _lay_out(self, count: int) -> _Arguments:
        addresses = array("Q", bytes(8 * (count + 1)))
        first, numbers, launches = addresses.buffer_info()[0], [], []
        for shape, struct, slots, takes_numbers in self._launches:
            if takes_numbers:
                struct = struct[:]
                numbers.append(memoryview(struct))
            places = [first + 8 * (count if slot is None else slot) for slot in slots]
            pointers = array("Q", [struct.buffer_info()[0], *places])
            launches.append((shape, pointers.buffer_info()[0], pointers))
        return _Arguments(addresses, numbers, launches)
