"""The tilings that fit a device, and a model of the clock cycles that each takes."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod, sqrt

from cupyops.compiler.emit.ir import Literal, Load, Neighbour, Operation, Select, Value
from cupyops.compiler.emit.signature import Types
from cupyops.compiler.emit.sizes import LONGEST_FIXED, Shape, rounded
from cupyops.compiler.emit.stages import COMMON, FIXED, Stages
from cupyops.compiler.emit.stream import Stream
from cupyops.compiler.emit.tiling import Axis, Tiling
from cupyops.compiler.graph.operations import OPERATIONS
from cupyops.runtime import spec
from cupyops.runtime.kernel import REGISTERS, WARP, Limits, ceil_div
from cupyops.runtime.symbols import deferred

# Of a multiprocessor.
_MOST_THREADS = 1024
_SHARED_WORDS = 32  # a cycle

# Fitted to the times of 132 tilings of three problems on an H100, which they give to about 11%.
# The rates are a multiprocessor's in one cycle.
_INSTRUCTIONS = 155
_BYTES = 18
_UNTILED_BYTES = 8
_LAUNCH_CYCLES = 4000
_BARRIER_CYCLES = 300
_HALO_SHARE = 0.7  # of the cost of a load from memory, since the cache has some of a halo
_ROW_ENDS = 8  # pixels that a row costs beyond its own, in the sectors that it shares
_BUSY_THREADS = 416  # that a multiprocessor needs to hide latencies

_SPARE_REGISTERS = 36  # for addresses, and for one pixel's steps
_MOST_THREAD_REGISTERS = 255
_MOST_CODE = 2400  # instructions in one turn of a patch, which must compile soon and fit the cache

_THREADS = (128, 256, 512)
_PATCHES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24)
_MOST_SINGLE_PATCH = 8  # in a kernel that does not repeat
_DEPTHS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 13, 17)

# For streams. The arithmetic is fitted roughly to an H200, whose multiprocessors are an H100's.
_STREAM_INSTRUCTIONS = 120
_SUMMING_INSTRUCTIONS = 50  # the rate of a stream that does not repeat, whose sums hold it up
_TURN_INSTRUCTIONS = 20  # of a thread, to find its planes and its borders
_ACCESS_INSTRUCTIONS = 3
_STREAM_HALO_SHARE = 0.3  # Neighbouring blocks move in step, so the cache has most of a halo.
_SPLIT_ROW_ENDS = 24  # as `_ROW_ENDS`, where two blocks store parts of one sector
_STREAM_REGISTERS = 15  # for addresses
_PIXEL_VALUES = 12  # for one pixel's steps

_STREAM_THREADS = (128, 256, 384, 512, 640)
_STREAM_WIDTHS = (2, 4, 8, 16, 32, 64, 128)
_DEEPEST_STREAM = 4
_MOST_STREAM_CODE = 1200  # instructions in one step, which is compiled three times
_LONGEST_STREAM_AXIS = 2**29  # so that a place fits 32 bits
_SECTOR_BYTES = 32
_LONGEST_RUN = 128  # In longer ones neighbouring blocks drift apart, and sums lose digits.
_MORE_RUNS = 8  # that are tried, beyond those that fill the device once

_SIGNS = {"+": "sum", "-": "difference", "*": "product", "/": "quotient", "negate": "negation"}


class Model:
    """What a pixel costs in a turn of `stages`. A tile has room for those of `anywhere`."""

    def __init__(self, stages: Stages, anywhere: Stages, types: Types, limits: Limits) -> None:
        item_size, self.repeats = spec.item_size(types.real), anywhere.repeat
        self._batch = rounded(types.batch or 1)
        self._stages, self._anywhere, self._limits = stages, anywhere, limits
        self._lengths = [rounded(var.high + 1) for var in anywhere.formulas.coordinates]
        self._item_size, self._words = item_size, item_size // 4
        repeated = [value for value in stages.values if stages.stage[value] >= 0]
        self._instructions = self._words * sum(map(_instructions, repeated))
        self._loads = sum(isinstance(value, Load) for value in anywhere.of(FIXED))
        self._loaded = item_size * self._loads
        self._stored = item_size * len(anywhere.formulas.stores)
        common = [v for v in stages.of(COMMON) if stages.is_held(v) and not _is_by_value(v)]
        windows = [sum(isinstance(v, Neighbour) for v in stages.of(s)) for s in range(stages.count)]
        sums = {k for k, _ in stages.formulas.summands}
        self._others = len(common) + max(windows) + len(sums)  # values held besides the patch's
        self._traffic: dict[tuple[int, int], int] = {}

    def candidates(self, run: int) -> Iterator[Tiling]:
        """Yield the tilings that fit the device, and are no deeper than a `run` of iterations."""
        raise NotImplementedError

    def cycles(self, tiling: Tiling, run: int) -> float:
        """Return the time of a `run` of iterations."""
        raise NotImplementedError

    @property
    def untiled_cycles(self) -> float:
        """The cycles of an iteration as two kernels, which both read the state."""
        pixels = self._batch * prod(self._lengths) / self._limits.multiprocessors
        memory = (2 * self._loaded + self._stored) / _UNTILED_BYTES
        return pixels * max(memory, self._instructions / _INSTRUCTIONS) + 2 * _LAUNCH_CYCLES

    def _axes(self, threads: Shape, along: int, patch: int, depth: int) -> list[Axis]:
        patches = [patch if axis == along else 1 for axis in range(len(threads))]
        shapes = zip(self._lengths, threads, patches, *self._anywhere.reach, strict=True)
        return [Axis(n, t, p, depth * b, t * p - depth * (b + a)) for n, t, p, b, a in shapes]

    def _fitting(self, threads: int, registers: int, shared_values: int) -> int:
        """Return how many such blocks a multiprocessor holds."""
        shared = self._item_size * shared_values
        if registers > _MOST_THREAD_REGISTERS or shared > self._limits.shared_per_block:
            return 0
        most_threads = min(REGISTERS // registers, _MOST_THREADS)
        return min(most_threads // threads, self._limits.fitting(shared))

    def _swapped(self, tiling: Tiling) -> int:
        """Return a thread's loads and stores of shared memory in one turn."""
        along, patch = key = tiling.along, tiling.patch
        if key not in self._traffic:
            self._traffic[key] = 0
            for offsets in self._stages.offsets.values():
                reads = {
                    (n + offset[along], aside)
                    for offset, n in product(offsets, range(patch))
                    if any(aside := offset[:along] + offset[along + 1 :])
                    or not 0 <= n + offset[along] < patch
                }
                self._traffic[key] += len(reads) + len({n % patch for n, _ in reads})
        return self._traffic[key]


class BoxModel(Model):
    """A block loads its whole tile, runs all its turns, and stores it."""

    def candidates(self, run: int) -> Iterator[Tiling]:
        for along, patch, threads in self._shapes():
            resident = 0
            for depth in (depth for depth in _DEPTHS if depth <= run):
                axes = self._axes(threads, along, patch, depth)
                if min(axis.owned for axis in axes) < 1:
                    break
                tiling = Tiling((*axes,), along, depth, resident)
                if not (resident := resident or self._resident(tiling)):
                    break
                yield tiling._replace(resident=resident)

    def _shapes(self) -> Iterator[tuple[int, int, Shape]]:
        """A warp lies along the last axis if it can, so that its loads and stores coalesce."""
        longest = _MOST_CODE / (self._instructions + 1)
        longest = longest if self.repeats else max(min(longest, _MOST_SINGLE_PATCH), 1)
        powers = [2**i for i in range(max(_THREADS).bit_length())]
        wide, count = wide_axes(self._anywhere), len(self._lengths)
        for threads in product(*[powers if axis in wide else [1] for axis in range(count)]):
            if prod(threads) in _THREADS and threads[-1] >= min(WARP, self._lengths[-1]):
                for along, patch in product(wide[1:] or wide, _PATCHES):
                    if patch <= min(_shortest(self._lengths[along]), longest):
                        yield along, patch, threads

    def _resident(self, tiling: Tiling) -> int:
        held = self._others + tiling.patch * self._stages.most_held
        registers = _SPARE_REGISTERS + self._words * held
        if tiling.patch == 1 and not self.repeats:  # it runs seldom, and so may spill
            registers = min(registers, _MOST_THREAD_REGISTERS)
        return self._fitting(tiling.threads, registers, tiling.field_starts(self._anywhere)[-1])

    def cycles(self, tiling: Tiling, run: int) -> float:
        pixels, owned = tiling.threads * tiling.patch, prod(axis.owned for axis in tiling.axes)
        blocks = ceil_div(self._batch * tiling.blocks, self._limits.multiprocessors)
        resident = min(tiling.resident, blocks)
        swapped = self._swapped(tiling) / tiling.patch
        turn = pixels * max(
            (self._instructions + swapped) / _INSTRUCTIONS, self._words * swapped / _SHARED_WORDS
        )
        turn *= max(1, _BUSY_THREADS / (resident * tiling.threads))
        turn += (self._stages.count - 1) * _BARRIER_CYCLES / resident
        launches = ceil_div(run, tiling.depth)
        row = tiling.axes[-1]
        loaded = (owned + _HALO_SHARE * (pixels - owned)) * (1 + _ROW_ENDS / row.side)
        moved = self._loaded * loaded + self._stored * owned * (1 + _ROW_ENDS / row.owned)
        less, more = sorted([run * turn, launches * moved / _BYTES])
        # One block's arithmetic overlaps only with another's loads and stores.
        return blocks * (more + less / min(resident, 2)) + launches * _LAUNCH_CYCLES


class StreamModel(Model):
    """A block moves through a run of planes, and its loads and stores overlap with its turns."""

    def __init__(self, stream: Stream, types: Types, limits: Limits) -> None:
        super().__init__(stream.stages, stream.volume, types, limits)
        self._stream, self._sector = stream, _SECTOR_BYTES // self._item_size

    def candidates(self, run: int) -> Iterator[Tiling]:
        stream = self._stream
        for along, patch, threads in self._shapes():
            for depth in range(1, min(run, _DEEPEST_STREAM) + 1):
                *axes, row = self._axes(threads, along, patch, depth)
                axes[stream.axis] = axes[stream.axis]._replace(owned=1)  # until `in_runs`
                tiling = Tiling((*axes, row), along, depth, 0, stream.axis)
                if not (resident := self._resident(tiling)):
                    break
                in_sectors = row.owned // self._sector * self._sector or row.owned
                for owned in sorted({in_sectors, row.owned}):
                    sides = *axes, row._replace(owned=owned)
                    yield tiling._replace(axes=sides, resident=resident)

    def _shapes(self) -> Iterator[tuple[int, int, Shape]]:
        _, along, last = sorted(wide_axes(self._anywhere))
        for count, width, patch in product(_STREAM_THREADS, _STREAM_WIDTHS, _PATCHES):
            if width >= min(WARP, self._lengths[last]) and patch <= _shortest(self._lengths[along]):
                sides = {along: count // width, last: width}
                yield along, patch, tuple(sides.get(axis, 1) for axis in range(last + 1))

    def _resident(self, tiling: Tiling) -> int:
        """Return how many blocks a multiprocessor holds, or 0 if the tiling will not do."""
        stream, turns = self._stream, tiling.patch * tiling.depth
        if (
            min(axis.owned for axis in tiling.axes) < 1
            or max(self._lengths) > _LONGEST_STREAM_AXIS
            or turns * self._instructions > _MOST_STREAM_CODE
            # A plane's index wraps around the volume only once.
            or (tiling.depth + 1) * stream.span > _shortest(self._lengths[stream.axis])
        ):
            return 0
        shared = 2 * tiling.field_starts(self._stages)[-1]
        return self._fitting(tiling.threads, self._registers(tiling), shared)

    def _registers(self, tiling: Tiling) -> int:
        stream = self._stream
        each = tiling.depth * len(stream.earlier) + self._loads + len(stream.inputs)
        held = _PIXEL_VALUES + self._others + tiling.patch * each
        return _STREAM_REGISTERS + self._words * held

    def cycles(self, tiling: Tiling, run: int) -> float:
        tiling = in_runs(tiling, self._stream, self._batch, self._limits)
        pixels, owned = tiling.threads * tiling.patch, prod(axis.owned for axis in tiling.sides)
        blocks = ceil_div(self._batch * tiling.blocks, self._limits.multiprocessors)
        steps = blocks * (tiling.axes[self._stream.axis].owned + tiling.depth * self._stream.span)
        launches, row = ceil_div(run, tiling.depth), tiling.axes[-1]
        swapped = self._swapped(tiling) / tiling.patch
        accesses = _ACCESS_INSTRUCTIONS * (self._loaded + self._stored) / self._item_size
        rate = _STREAM_INSTRUCTIONS if self.repeats else _SUMMING_INSTRUCTIONS
        instructions = self._instructions + swapped + _TURN_INSTRUCTIONS / tiling.patch
        turn = max(instructions / rate, self._words * swapped / _SHARED_WORDS)
        arithmetic = pixels * (run * turn + launches * accesses / rate)
        threads = min(tiling.resident, blocks) * tiling.threads
        arithmetic *= sqrt(max(1, _BUSY_THREADS / threads))
        loaded = owned + _STREAM_HALO_SHARE * (pixels - owned)
        ends = _SPLIT_ROW_ENDS if row.owned % self._sector else _ROW_ENDS
        moved = self._loaded * loaded + self._stored * owned * (1 + ends / row.owned)
        less, more = sorted([arithmetic, launches * moved / _BYTES])
        return steps * (more + less / 4) + launches * _LAUNCH_CYCLES


def wide_axes(stages: Stages) -> Sequence[int]:
    """Return the three axes, at most, on which a tile is longer than 1. The last comes first, and
    the others are those with a halo, or else the last ones."""
    spans = [(b + a, axis) for axis, (b, a) in enumerate(zip(*stages.reach, strict=True))]
    return [len(spans) - 1, *[axis for _, axis in sorted(spans[:-1])[-2:]]]


def in_runs(tiling: Tiling, stream: Stream, batch: int, limits: Limits) -> Tiling:
    """Return a streaming tiling with its axis cut into the runs that fill the device best."""
    axes, axis = [*tiling.axes], tiling.axes[stream.axis]
    tiles = batch * prod(each.tiles for each in tiling.sides)
    places = limits.multiprocessors * tiling.resident
    run = _best_run(axis.length, tiles, places, tiling.depth * stream.span)
    axes[stream.axis] = axis._replace(owned=run)
    return tiling._replace(axes=tuple(axes))


@deferred
def _best_run(length: int, tiles: int, places: int, extra: int) -> int:
    """Return the planes in a run. Blocks go in waves of `places`, and take `extra` steps each."""

    def steps(run: int) -> int:
        return ceil_div(tiles * ceil_div(length, run), places) * (run + extra)

    fewest = ceil_div(length, _LONGEST_RUN)
    counts = range(fewest, fewest + max(places // tiles, 1) + _MORE_RUNS)
    return min((ceil_div(length, count) for count in counts), key=steps)


def _shortest(length: int) -> float:
    """Return the least of the lengths that are rounded to this one."""
    return length if length <= LONGEST_FIXED else length / 2**0.5


def _instructions(value: Value) -> float:
    if isinstance(value, Operation):
        return OPERATIONS[_SIGNS.get(value.function, value.function)].instructions
    return 2 if isinstance(value, Select | Load) else 0


def _is_by_value(value: Value) -> bool:
    return isinstance(value, Literal) or (isinstance(value, Load) and value.source.on_host)
