"""Holds a solve's arrays, and runs its iterations and checks on them. Nothing here waits."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from cupyops.compiler.emit.tiling import Tiling
from cupyops.compiler.graph.known import Known
from cupyops.compiler.program import Binding, Program, kernels_for
from cupyops.proximal.solvers.least_squares import FIRST_COUNT
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.numbers import Numbers
from cupyops.proximal.solvers.pack import Pack
from cupyops.runtime import spec
from cupyops.runtime.kernel import ceil_div

MOST_PASSES = 16  # in one CUDA graph. It is even, so a full graph ends in the array that it reads.

STATES = 3


class Checked:
    """The state after a checked iteration, its result, and its sums on the device."""

    def __init__(
        self, arrays: Sequence[Any], keys: Sequence[Hashable], read: Callable[[], list[float]]
    ) -> None:
        self.result, self.sums, self.state = arrays
        self._keys, self._read = keys, read

    @cached_property
    def totals(self) -> dict[Hashable, float]:
        """The sums on the host. This waits for the device."""
        return dict(zip(self._keys, self._read(), strict=True))


class Engine:
    """Runs the two programs of a method.

    `iterate` maps a state and the numbers to the next state. `check` also takes the `anchor`,
    from which moves are measured, and gives the result, a sum for each key, and the next state.

    Three arrays take turns as the state, the anchor and the spare. Both programs share one scratch.
    """

    def __init__(
        self,
        machine: Machine,
        layout: Pack,
        numbers: Numbers,
        iterate: Program,
        check: Program,
        keys: Sequence[Hashable],
    ) -> None:
        self.layout, self.keys = layout, keys
        self._machine, self._numbers, self._iterate, self._check = machine, numbers, iterate, check
        numbers.allocate(len(keys))
        self.release()

    def release(self) -> None:
        self._states: list[Any] = []
        self.state: Any = None
        self.anchor = self._result = self._scratch = None

    @property
    def bindings(self) -> list[Binding]:
        device, dtype, batch = self._machine.device, self._machine.dtype, self._machine.batch
        return [each.on(device, dtype, batch) for each in (self._iterate, self._check) if device]

    @property
    def memory(self) -> int:
        """The bytes that a solve needs on its GPU, with its copies of the problem's arrays."""
        tables = {table for each in self.bindings for table in each.lowered.tables}
        elements = (STATES * self.layout.size + self._result_size) * (self._machine.batch or 1)
        scratch = max((each.scratch_bytes for each in self.bindings), default=0)
        held = sum(known.size * spec.item_size(dtype) for known, dtype in tables)
        return elements * spec.item_size(self._machine.dtype) + held + scratch

    def reset(self, numbers: Known) -> None:
        self._numbers.load(numbers)
        self.inner_count = FIRST_COUNT  # the second number of each call

    def start(self, first: Mapping[Any, Any], numbers: Known, others: Sequence[Program]) -> None:
        """Start from the parts of the state in `first`, and from 0 elsewhere. The `others`, which
        are in float64, are compiled together with the engine's own programs."""
        machine, bindings = self._machine, self.bindings
        if (device := machine.device) and not self._states:
            further = [each.on(device, "float64", machine.batch) for each in others]
            kernels = [kernel for each in (*bindings, *further) for kernel in each.kernels]
            device.compile([*kernels, *kernels_for(numbers, device, "float64")])
        self.reset(numbers)
        for binding in bindings:
            _ = binding.tables  # first, so that the memory which they take for a while serves again
        self._states = self._states or [machine.empty(self.layout.size) for _ in range(STATES)]
        needed = max((each.scratch_bytes for each in bindings), default=0)
        if device and needed > (0 if self._scratch is None else self._scratch.size):
            self._scratch = device.empty(spec.dense((needed,), "uint8"))
        self._result = machine.empty(self._result_size)  # which becomes the user's
        start = next(each for each in self._states if not first or each is not self.state)
        self.state = self.anchor = machine.packed(self.layout, first, start)

    def fill(self, number: float) -> None:
        """Start from this number everywhere."""
        self.state.fill(number)

    @property
    def spare(self) -> Any:
        return next(
            each for each in self._states if each is not self.state and each is not self.anchor
        )

    @property
    def idle(self) -> list[Any]:
        """The two arrays that a solve which has ended no longer needs."""
        return [each for each in self._states if each is not self.state]

    def advance(self, count: int) -> Iterator[int]:
        """Do so many iterations. Each time that `state` moves on, yield by how many."""
        machine = self._machine
        scratch: list[Any] = [] if self._scratch is None else [self._scratch]
        most = _most_at_once(machine, self._iterate)
        for done in range(0, count, most):
            length = min(count - done, most)
            spares = [each for each in self._states if each is not self.anchor]
            spares.sort(key=lambda each: each is self.state)
            arrays = self.state, spares, [self._numbers.array], scratch
            self.state = _turns(machine, self._iterate, (length, self.inner_count), *arrays)
            yield length

    def rewrite(self, program: Program) -> None:
        """Replace the state by that program's result on it."""
        (self.state,) = self._machine.run(program, self.state, into=[self.spare])

    def check(self, trial: Any = None) -> Checked:
        """Do one iteration from the state, or from a `trial` one. The caller takes up its state."""
        outputs, read = [self._result, self._numbers.sums, self.spare], self._numbers.read_sums
        if trial is not None:
            outputs[:2] = map(self._machine.empty, (self._result_size, len(self.keys)))
            read = partial(self._machine.read, outputs[1])
        result, *others = self._run(
            self._check, [self.state if trial is None else trial, self.anchor], outputs
        )
        return Checked([result[...], *others], self.keys, read)  # a view tells checks apart

    def describe(self) -> Iterator[str]:
        iterate, check = self.bindings
        if iterate.lowered.tiling and check.lowered.tiling:
            yield f"Iterations are {_described(iterate.lowered.tiling)}"
            yield f"A launch runs up to {iterate.depth}, and a CUDA graph replays those."
            yield f"A check is {_described(check.lowered.tiling)}"
            return
        outline = iterate.lowered.outline
        replayed = "" if iterate.has_host_step else ", replayed in a CUDA graph"
        yield f"An iteration takes {len(outline)} step{'s' if outline[1:] else ''}{replayed}:"
        for step in outline:
            text = (
                step if isinstance(step, str) else f"a generated kernel of {step.blocks:,} blocks"
            )
            yield f"    {text}"

    @property
    def _result_size(self) -> int:
        return self._check.sizes[-3]

    def _run(self, program: Program, states: list[Any], outputs: list[Any]) -> list[Any]:
        into = outputs if self._scratch is None else [*outputs, self._scratch]
        arrays = states[0], self._numbers.array, *states[1:]
        return self._machine.run(program, *arrays, numbers=(1, self.inner_count), into=into)


def repeat(
    machine: Machine,
    program: Program,
    count: int,
    state: Any,
    spare: Any,
    others: Sequence[Any],
    scratch: Sequence[Any],
) -> tuple[Any, Any]:
    """Apply a program to its own result. Return the array that holds the last, and the other."""
    most = _most_at_once(machine, program)
    for done in range(0, count, most):
        numbers = (min(count - done, most),)
        if _turns(machine, program, numbers, state, [spare, state], others, scratch) is spare:
            state, spare = spare, state
    return state, spare


def _described(tiling: Tiling) -> str:
    sides = "×".join(str(axis.side) for axis in tiling.sides)
    owned = "×".join(str(axis.owned) for axis in tiling.sides)
    text = f"one kernel on tiles of {sides}, or {owned} without the halo, "
    text += f"with {tiling.threads} threads each."
    if tiling.stream is not None:
        text += f" A tile streams through {tiling.axes[tiling.stream].owned} planes."
    return text


def _most_at_once(machine: Machine, program: Program) -> int:
    binding = machine.device and program.on(machine.device, machine.dtype, machine.batch)
    return MOST_PASSES * binding.depth if binding and not binding.has_host_step else 1


def _turns(
    machine: Machine,
    program: Program,
    numbers: Sequence[int],
    state: Any,
    spares: Sequence[Any],
    others: Sequence[Any],
    scratch: Sequence[Any],
) -> Any:
    """Do as many iterations as the first number says, and return the one of two `spares` that holds
    the result. The second may be the state."""
    if not machine.device:
        return machine.run(program, state, *others, numbers=numbers, into=spares[:1])[0]
    binding = program.on(machine.device, machine.dtype, machine.batch)
    is_odd = ceil_div(numbers[0], binding.depth) % 2
    target, spare = spares if is_odd else spares[::-1]
    binding.repeat(
        [state, *others, target, *(scratch if binding.scratch_bytes else ()), spare], numbers
    )
    return target
