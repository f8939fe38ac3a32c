"""The steps of a pass other than a `Launch`, and the one executor of them all.

As in a launch, a step's `arrays` number some of the pass's arrays. The step sees only those.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

from cupyops.runtime.aliases import Array
from cupyops.runtime.fourier import Transform
from cupyops.runtime.kernel import Kernel, Launch, ceil_div
from cupyops.runtime.spec import Spec, item_size
from cupyops.runtime.structs import of_type, struct

# Runs steps, given the addresses of their arrays, a CUDA stream's handle, and the call's numbers.
Launcher = Callable[[list[int], int, Sequence[float]], None]

Device = Any  # a `Gpu`, whose module imports this one

_MOST_RECORDINGS = 64

_PACKET = 500  # the numbers that fit among a kernel's arguments
_PACKET_STRUCT = struct(**of_type("float64", numbers=(0,) * (1 + _PACKET)))
UPLOAD = Launch(Kernel.of("upload", PACKET=_PACKET), 1, 512, 0, _PACKET_STRUCT, (0,))


class Fft(NamedTuple):
    """A Fourier transform, whose arrays are its input, its output and its work area."""

    transform: Transform
    arrays: tuple[int, ...]

    def load(self, device: Device) -> Launcher:
        return device.fourier(self.transform).launch  # type: ignore[no-any-return]


class Upload(NamedTuple):
    """A copy of the call's numbers, an `array.array`, to its one array. The host does not wait.
    If it has numbers of its `own`, it copies those instead.

    A few go as a kernel's arguments. So do all during a capture, a packet at a time, since a graph
    would read the source of a copy again at each replay.
    """

    arrays: tuple[int, ...]
    own: "array[float] | None" = None

    def load(self, device: Device) -> Launcher:
        send, own = device.bind([UPLOAD]), self.own

        def upload(addresses: list[int], stream: int, given: Any) -> None:
            numbers = own or given
            if len(numbers) > _PACKET and not device.capturing(stream):
                return device.upload(addresses[0], numbers, stream)  # type: ignore[no-any-return]
            for start in range(0, len(numbers), _PACKET):
                packet = numbers[start : start + _PACKET]
                send([addresses[0] + 8 * start], stream, array("d", [len(packet)]) + packet)

        return upload


class Download(NamedTuple):
    """Copies to the outputs that are on the host. Its `steps` are queued first, and the host waits
    only for what came before them."""

    copies: tuple[tuple[int, int, Spec], ...]  # each a dense source, its target, and their spec
    steps: tuple["Step", ...]
    arrays: tuple[int, ...]

    def load(self, device: Device) -> Launcher:
        copies = tuple((a, b, spec.size * item_size(spec.dtype)) for a, b, spec in self.copies)
        return partial(_download, device, copies, load(device, self.steps))


class Host(NamedTuple):
    """A call of Python on all but the last array. Its result is copied to the last."""

    function: Callable[..., Array]
    specs: tuple[Spec, ...]
    arrays: tuple[int, ...]

    def load(self, device: Device) -> Launcher:
        def call(addresses: list[int], stream: int, numbers: Sequence[float]) -> None:
            with device.on_stream(stream):
                *inputs, output = map(device.view, addresses, self.specs)
                output[...] = device.xp.asarray(self.function(*inputs))

        return call


class Nested(NamedTuple):
    """Steps on arrays that begin `offsets` bytes into others."""

    steps: tuple["Step", ...]
    offsets: tuple[int, ...]
    arrays: tuple[int, ...]

    def load(self, device: Device) -> Launcher:
        inner, offsets = load(device, self.steps), self.offsets
        return lambda addresses, *rest: inner([*map(int.__add__, addresses, offsets)], *rest)


class Repeat(NamedTuple):
    """Steps that map array 0 to array `output`, applied to their own result again and again.

    The call's number at `position` says how many iterations to do. A turn does up to `depth`,
    and finds its own share at that position. Turns write to `output` and to the last array by
    turns, and end in `output`. So array 0 may be whichever of those the first turn does not write.
    """

    steps: tuple["Step", ...]
    position: int
    depth: int
    output: int
    arrays: tuple[int, ...]

    def load(self, device: Device) -> Launcher:
        turn = load(device, self.steps)

        def repeat(addresses: list[int], stream: int, numbers: Sequence[float]) -> None:
            *at, spare = addresses
            targets = at[self.output], spare
            count, numbers = int(numbers[self.position]), [*numbers]
            for left in reversed(range(ceil_div(count, self.depth))):
                numbers[self.position] = min(count - left * self.depth, self.depth)
                at[self.output] = targets[left % 2]
                turn(at, stream, numbers)
                at[0] = at[self.output]

        return repeat


class Linked(NamedTuple):
    """Steps that bring arrays of their own, and so are known only on a device."""

    load: Callable[[Device], Launcher]
    arrays: tuple[int, ...]


Step = Launch | Fft | Upload | Download | Host | Nested | Repeat | Linked


def load(device: Device, steps: Sequence[Step]) -> Launcher:
    """Return the function that runs these steps on a device."""
    launchers: list[Launcher] = []
    for are_launches, group in groupby(steps, lambda step: isinstance(step, Launch)):
        if are_launches:
            launchers.append(device.bind([*group]))
        else:
            launchers += [partial(_on_own, each.load(device), each.arrays) for each in group]  # type: ignore[union-attr]
    return launchers[0] if len(launchers) == 1 else partial(_in_turn, tuple(launchers))


class _Recording:
    """The CUDA graph of one call, which is captured when that call comes for the second time."""

    was_seen = False
    replay: Callable[[], None] | None = None


def recorded(device: Device, steps: Sequence[Step]) -> Launcher:
    """Return what `load` does, but a call that recurs with the same arrays and numbers replays a
    CUDA graph.

    It must run on CuPy's current stream, with the device current.
    """
    launcher = load(device, steps)
    if has_host_step(steps):
        return launcher
    recording_of: Callable[..., _Recording] = lru_cache(_MOST_RECORDINGS)(lambda *_: _Recording())

    def run(addresses: list[int], stream: int, numbers: Sequence[float]) -> None:
        recording = recording_of(*addresses, *numbers)
        if not recording.was_seen or device.capturing():
            recording.was_seen = True
            return launcher(addresses, stream, numbers)
        if recording.replay is None:
            recording.replay = device.record(lambda side: launcher(addresses, side, numbers))
        recording.replay()

    return run


def flattened(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield the steps, each followed by those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Download | Nested | Repeat):
            yield from flattened(step.steps)


def has_host_step(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, Host) for step in flattened(steps))


def kernels_of(steps: Sequence[Step]) -> list[Kernel]:
    return [step.kernel for step in flattened(steps) if isinstance(step, Launch)]


def renumbered(step: Step, arrays: Sequence[int]) -> Step:
    """Return the step of an inner pass, whose array i is the outer one's `arrays[i]`."""
    slots: Any = tuple(None if i is None else arrays[i] for i in step.arrays)
    return step._replace(arrays=slots)


def _download(
    device: Device,
    copies: Sequence[tuple[int, int, int]],
    meanwhile: Launcher,
    addresses: list[int],
    stream: int,
    numbers: Sequence[float],
) -> None:
    if device.capturing(stream):
        raise ValueError(
            "A CUDA graph cannot capture the gradient of a number that is on the host. Keep that "
            "number in an array on the GPU."
        )
    written = device.mark(stream)
    meanwhile(addresses, stream, numbers)
    device.download([(addresses[a], addresses[b], size) for a, b, size in copies], written)


def _on_own(launcher: Launcher, arrays: Sequence[Any], addresses: list[int], *rest: Any) -> None:
    launcher([addresses[i] for i in arrays], *rest)


def _in_turn(launchers: Sequence[Launcher], *arguments: Any) -> None:
    for launcher in launchers:
        launcher(*arguments)
