"""Prints regions as one kernel, in which each has its own blocks, and sweeps as one that sums."""

from collections.abc import Iterable, Sequence
from math import prod

from cupyops.compiler.emit import ir
from cupyops.compiler.emit.indices import Index, Var, flatten, unflatten
from cupyops.compiler.emit.printer import Printed, Printer
from cupyops.compiler.emit.signature import Signature, Types
from cupyops.runtime.kernel import WARP, ceil_div

THREADS = 128
SUMMING_THREADS = 256
_BUSY_THREADS = 512  # on a multiprocessor, which leaves a thread 128 registers
_LARGEST_TEAM, _LONGEST_SMALL_SUM = 1024, 4096


def print_regions(name: str, regions: Sequence[ir.Region], types: Types) -> Printed:
    is_wide = any(region.loops for region in regions)
    return _RegionPrinter(Signature(types, is_wide)).regions(name, regions)


def print_sweeps(name: str, sweeps: Sequence[ir.Sweep], first: ir.Store, types: Types) -> Printed:
    """Return a kernel whose blocks each store their part of each sum, in rows from `first` on."""
    return _RegionPrinter(Signature(types)).sweeps(name, sweeps, first)


class _RegionPrinter(Printer):
    def regions(self, name: str, regions: Sequence[ir.Region]) -> Printed:
        shared = regions[0].is_shared
        threads = _team(regions[0]) if shared else THREADS
        blocks = 0
        for region in regions:
            self._names.clear()
            first = blocks
            blocks += region.points if shared else ceil_div(region.points, threads)
            last = region is regions[-1]
            self._emit("")
            self._emit(f"// {region.comment}.")
            with self._block("" if last else f"if (block < {self._size(blocks)})"):
                self._region(region, first)
                if not last:
                    self._emit("return;")
        runs = max(_count(region.run) + 1 if region.run else 0 for region in regions)
        words = WARP + 1 if shared else threads * runs  # of 8 bytes, which hold any Real
        resident = ceil_div(_BUSY_THREADS, threads)
        return self._printed("graph.cuh", name, blocks, threads, resident, 8 * words)

    def sweeps(self, name: str, sweeps: Sequence[ir.Sweep], first: ir.Store) -> Printed:
        count = 1 + max(k for sweep in sweeps for k, _ in sweep.summands)
        blocks, threads = first.place.shape[-1], SUMMING_THREADS
        self._emit(f"Real sums[{count}] = {{}};")
        for coordinates, summands in sweeps:
            points = self._size(prod(var.high + 1 for var in coordinates))
            step = self._size(blocks * threads)
            with self._block(f"for (Index n = thread_of(block); n < {points}; n += {step})"):
                self._place_thread(coordinates, "[[maybe_unused]] const Index")
                for k, value in summands:
                    self._emit(f"sums[{k}] += {self._value(value)};")
        self._store_sums(first)
        shared_bytes = 8 * count * threads // WARP
        return self._printed("graph.cuh", name, blocks, threads, 2, shared_bytes)

    def _region(self, region: ir.Region, first_block: int) -> None:
        thread, points = f"thread_of(block - {self._size(first_block)})", region.points
        if region.is_shared:
            self._emit("[[maybe_unused]] const Index n = block;")
        elif region.run:
            self._emit("// Spare lanes repeat the last thread, since a whole warp stores together.")
            self._emit(f"const Index n = clamp({thread}, {self._size(points)});")
        else:
            self._emit(f"const Index n = {thread};")
            self._emit(f"if (n >= {self._size(points)}) return;")
        self._place_thread(region.coordinates, "const Coordinate", region.hole)
        for stencil in _stencils(region.stores.values()):
            self._define_for_patch(stencil, region.loops)
        for store, value in region.stores.items():
            if region.loops:
                self._store_patch(store, value, region)
            else:
                self._emit(f"{self._target(store)} = {self._value(value)};")

    def _place_thread(self, box: Sequence[Var], kind: str, hole: ir.Box | None = None) -> None:
        """Declare the coordinates of the box's point n, counting only those outside the hole."""
        lengths = [var.high + 1 - var.low for var in box]
        if hole is None:
            self._scopes[-1].known[n := Var("n", 0, prod(lengths) - 1)] = "n"
            offsets = unflatten(Index.of(n), lengths)
            texts = [self._index(i + var.low) for i, var in zip(offsets, box, strict=True)]
        else:
            corners = lengths, *zip(*hole, strict=True)
            lists = ", ".join(f"{{{', '.join(map(self._size, each))}}}" for each in corners)
            self._emit(f"const auto at = border_point<{len(box)}>(n, {lists});")
            texts = [f"at[{axis}]" for axis in range(len(box))]
        for var, text in zip(box, texts, strict=True):
            if var.low < var.high:
                self._emit(f"{kind} {self._declare(var, var.name)} = {text};")

    def _store_patch(self, store: ir.Store, value: ir.Value, region: ir.Region) -> None:
        """Compute a patch and then store it, as the compiler moves no load ahead of a store."""
        held, run = region.loops, region.run
        while _count(held) > region.most_held and len(held) > max(len(run), 1):
            held = held[1:]
        offset = flatten([Index.of(loop.var) for loop in held], [_count([loop]) for loop in held])
        with self._loops(region.loops[: -len(held)]):
            self._emit(f"Real held[{_count(held)}];")
            with self._loops(held):
                self._emit(f"held[{self._index(offset)}] = {self._value(value)};")
            with self._loops(held[: len(held) - len(run)]):
                in_run = [loop.var for loop in run]
                point = tuple(i.without(in_run) for i in store.place.point)
                target = self._target(store._replace(place=store.place._replace(point=point)))
                first = f"held[{self._index(offset.without(in_run))}]"
                runs = f"store_runs<{_count(run)}>({target}, &{first});"
                self._emit(runs if run else f"{target} = {first};")

    def _define_for_patch(self, stencil: ir.Sum, patch: Sequence[ir.Loop]) -> None:
        """Sum a stencil with the taps' loops outermost, so a row of loads serves the patch."""
        patch = [loop for loop in patch if loop.var in stencil.variables]
        if not patch or self._known(stencil):
            return
        name = self._fresh(stencil.name)
        self._emit(f"Real {name}{''.join(f'[{loop.stop.constant}]' for loop in patch)} = {{}};")
        taps = []
        term: ir.Value = stencil
        while isinstance(term, ir.Sum) and term.loop.is_fixed:
            taps.append(term.loop)
            term = term.term
        with self._loops([*taps, *patch]):
            element = name + "".join(f"[{self._known(loop.var)}]" for loop in patch)
            self._accumulate(element, term)
        self._scopes[-1].known[stencil] = element


def _count(loops: Sequence[ir.Loop]) -> int:
    return prod(loop.stop.constant for loop in loops)


def _team(region: ir.Region) -> int:
    """Return the threads of a block that shares one sum."""
    (total,) = region.stores.values()
    assert isinstance(total, ir.Sum)
    return THREADS if total.loop.stop.high <= _LONGEST_SMALL_SUM else _LARGEST_TEAM


def _stencils(values: Iterable[ir.Value]) -> list[ir.Sum]:
    """Return the long sums over taps that the values always need."""
    needed = ir.in_order(values, lambda v: () if isinstance(v, ir.Select) else ir.operands(v))
    sums = [value for value in needed if isinstance(value, ir.Sum) and value.loop.is_fixed]
    return [each for each in sums if each.loads >= ir.STENCIL_LOADS or each.loop.kind == "rolled"]
