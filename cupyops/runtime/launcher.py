"""Hands a pass's launches to the CUDA driver, with as little Python as can be."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from cupyops.runtime.kernel import Launch

# What a launch has of its own at each size: the driver's first arguments, and the struct's bytes.
Sized = tuple[tuple[int, ...], bytes]


def sized(function: int, launch: Launch) -> Sized:
    shape = (function, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
    return shape, launch.parameters.packed()


class _Arguments(NamedTuple):
    """The memory from which the driver reads a call's arguments."""

    addresses: "array[int]"  # of the pass's arrays, and then a null pointer
    # For each launch: its struct, whether that opens with the host's numbers, and the address of
    # the table of its arguments' places, with that table.
    launches: list[tuple[memoryview, bool, int, "array[int]"]]


class DriverLauncher:
    """Launches one pass, at any size. A `RawKernel` takes longer to convert its arguments than the
    driver takes to launch."""

    def __init__(
        self,
        driver: Any,
        make_current: Callable[[], AbstractContextManager[None]],
        launches: Sequence[Launch],
    ) -> None:
        """Prepare the launches. Call this with their kernels' device current."""
        self._driver, self._context = driver, driver.ctxGetCurrent()
        self._make_current = make_current
        self._forms = [(each.parameters.size, each.takes_numbers, each.arrays) for each in launches]
        self._spare: list[_Arguments] = []  # a call takes one out, so threads never share one

    def launch(
        self,
        sizes: Sequence[Sized],
        addresses: list[int],
        stream: int,
        numbers: Sequence[float],
        is_current: bool = False,
    ) -> None:
        if not is_current and self._driver.ctxGetCurrent() != self._context:
            with self._make_current():
                return self.launch(sizes, addresses, stream, numbers, is_current=True)
        try:
            arguments = self._spare.pop()
        except IndexError:
            arguments = self._lay_out(len(addresses))
        arguments.addresses[: len(addresses)] = array("Q", addresses)
        for i, (struct, takes_numbers, table, _) in enumerate(arguments.launches):
            shape, struct[:] = sizes[i]
            if takes_numbers:
                struct[: 8 * len(numbers)] = array("d", numbers).tobytes()
            self._driver.launchKernel(*shape, stream, table, 0)
        self._spare.append(arguments)

    def _lay_out(self, count: int) -> _Arguments:
        addresses = array("Q", bytes(8 * (count + 1)))
        first, launches = addresses.buffer_info()[0], []
        for size, takes_numbers, slots in self._forms:
            struct = array("B", bytes(size))
            places = [first + 8 * (count if slot is None else slot) for slot in slots]
            table = array("Q", [struct.buffer_info()[0], *places])
            launches.append((memoryview(struct), takes_numbers, table.buffer_info()[0], table))
        return _Arguments(addresses, launches)
