"""Chooses a tile, and the iterations that it runs at once, by a model of clock cycles."""

from collections.abc import Iterator
from itertools import product
from math import prod

from cupyops.compiler.emit.indices import Index
from cupyops.compiler.emit.ir import (
    Literal,
    Load,
    Neighbour,
    Operation,
    Place,
    Select,
    Store,
    Value,
)
from cupyops.compiler.emit.printer import Printed
from cupyops.compiler.emit.signature import Types
from cupyops.compiler.emit.sizes import LONGEST_FIXED, Shape, rounded
from cupyops.compiler.emit.stages import COMMON, FIXED, Stages
from cupyops.compiler.emit.tile_printer import TilePrinter
from cupyops.compiler.emit.tiling import Axis, Tiling
from cupyops.compiler.graph.node import Leaf
from cupyops.compiler.graph.operations import OPERATIONS
from cupyops.compiler.schedule.pixels import CannotTile, Job, formulas_of
from cupyops.runtime import spec
from cupyops.runtime.kernel import REGISTERS, WARP, Limits, ceil_div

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

_SIGNS = {"+": "sum", "-": "difference", "*": "product", "/": "quotient", "negate": "negation"}


def plan(
    name: str, job: Job, types: Types, limits: Limits, run: int
) -> tuple[Tiling, Leaf | None, Printed]:
    """Return the tiling, the array of each block's part of each sum, and the kernel.

    The tile is chosen for the nearest powers of two, so that it serves a whole class of sizes.
    """
    anywhere = Stages(formulas_of(job), repeat=bool(run))
    safe, inside = anywhere.formulas.safe, None
    if all(stop - start > 1 for start, stop in safe):
        inside = Stages(formulas_of(job, safe), bool(run))
    model = _Model(inside or anywhere, anywhere, types, limits)
    chosen = choose(model, run or 1)
    lengths = [n for n in job.grid if n > 1]
    ends = zip(chosen.axes, safe, lengths, strict=True)
    if not all(a.has_tile_in(start, a.length - (n - stop)) for a, (start, stop), n in ends):
        inside = None
    axes = [axis._replace(length=n) for axis, n in zip(chosen.axes, lengths, strict=True)]
    tiling = chosen._replace(axes=tuple(axes))
    parts = Leaf((), (len(job.summed), tiling.blocks), "parts") if job.summed else None
    first = Store(parts, Place(0, parts.shape, (Index(), Index()))) if parts else None
    return tiling, parts, TilePrinter(tiling, types).kernel(name, anywhere, inside, first)


def choose(model: "_Model", run: int) -> Tiling:
    """Return the fastest tiling for `run` iterations."""
    costs = {tiling: model.cycles(tiling, run) for tiling in model.candidates(run)}
    best = min(costs, key=costs.__getitem__, default=None)
    if not best or (model.repeats and costs[best] > run * model.untiled_cycles):
        raise CannotTile("its stencils are too wide or its channels too many for that to pay")
    return best


class _Model:
    """Most tiles run `stages`, but all have room for those that serve `anywhere`."""

    def __init__(self, stages: Stages, anywhere: Stages, types: Types, limits: Limits) -> None:
        item_size, self.repeats = spec.item_size(types.real), stages.repeat
        self._batch = rounded(types.batch or 1)
        self._stages, self._anywhere, self._limits = stages, anywhere, limits
        self._lengths = [rounded(var.high + 1) for var in anywhere.formulas.coordinates]
        self._item_size, self._words = item_size, item_size // 4
        repeated = [value for value in stages.values if stages.stage[value] >= 0]
        self._instructions = self._words * sum(map(_instructions, repeated))
        self._loaded = item_size * sum(isinstance(value, Load) for value in stages.of(FIXED))
        self._stored = item_size * len(stages.formulas.stores)
        common = [v for v in stages.of(COMMON) if stages.is_held(v) and not _is_by_value(v)]
        windows = [sum(isinstance(v, Neighbour) for v in stages.of(s)) for s in range(stages.count)]
        sums = {k for k, _ in stages.formulas.summands}
        self._spare = _SPARE_REGISTERS + self._words * (len(common) + max(windows) + len(sums))
        self._traffic: dict[tuple[int, int], int] = {}

    @property
    def untiled_cycles(self) -> float:
        """Of an iteration as two kernels, which both read the state."""
        pixels = self._batch * prod(self._lengths) / self._limits.multiprocessors
        memory = (2 * self._loaded + self._stored) / _UNTILED_BYTES
        return pixels * max(memory, self._instructions / _INSTRUCTIONS) + 2 * _LAUNCH_CYCLES

    def candidates(self, run: int) -> Iterator[Tiling]:
        before, after = self._anywhere.reach
        for along, patch, threads in self._shapes():
            patches = [patch if axis == along else 1 for axis in range(len(threads))]
            shapes = list(zip(self._lengths, threads, patches, before, after, strict=True))
            resident = 0
            for depth in (depth for depth in _DEPTHS if depth <= run):
                axes = [
                    Axis(n, t, p, depth * b, t * p - depth * (b + a)) for n, t, p, b, a in shapes
                ]
                if min(axis.owned for axis in axes) < 1:
                    break
                tiling = Tiling((*axes,), along, depth, resident)
                if not (resident := resident or self._resident(tiling)):
                    break
                yield tiling._replace(resident=resident)

    def _shapes(self) -> Iterator[tuple[int, int, Shape]]:
        """A warp lies along the last axis if it can, so that its loads and stores coalesce."""
        *others, last = self._lengths
        longest = _MOST_CODE / (self._instructions + 1)
        longest = longest if self._stages.repeat else max(min(longest, _MOST_SINGLE_PATCH), 1)
        powers = [2**i for i in range(max(_THREADS).bit_length())]
        # Only three axes of a tile are longer than 1: those with a halo, or else the last ones.
        spans = [
            (b + a, axis) for axis, (b, a) in enumerate(zip(*self._anywhere.reach, strict=True))
        ]
        wide = [len(others), *[axis for _, axis in sorted(spans[:-1])[-2:]]]
        for threads in product(*[powers if axis in wide else [1] for axis in range(len(spans))]):
            if prod(threads) in _THREADS and threads[-1] >= min(WARP, last):
                for along, patch in product(wide[1:] or wide, _PATCHES):
                    if patch <= min(_shortest(self._lengths[along]), longest):
                        yield along, patch, threads

    def _resident(self, tiling: Tiling) -> int:
        registers = self._spare + self._words * tiling.patch * self._stages.most_held
        if tiling.patch == 1 and not self._stages.repeat:  # it runs seldom, and so may spill
            registers = min(registers, _MOST_THREAD_REGISTERS)
        shared = self._item_size * tiling.field_starts(self._anywhere)[-1]
        if registers > _MOST_THREAD_REGISTERS or shared > self._limits.shared_per_block:
            return 0
        return min(
            min(REGISTERS // registers, _MOST_THREADS) // tiling.threads,
            self._limits.fitting(shared),
        )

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

    def _swapped(self, tiling: Tiling) -> int:
        """A thread's loads and stores of shared memory in one turn."""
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


def _shortest(length: int) -> float:
    """Return the least of the lengths that are rounded to this one."""
    return length if length <= LONGEST_FIXED else length / 2**0.5


def _instructions(value: Value) -> float:
    if isinstance(value, Operation):
        return OPERATIONS[_SIGNS.get(value.function, value.function)].instructions
    return 2 if isinstance(value, Select | Load) else 0


def _is_by_value(value: Value) -> bool:
    return isinstance(value, Literal) or (isinstance(value, Load) and value.source.on_host)
