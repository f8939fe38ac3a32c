"""Prints regions as one kernel, in which each has its own blocks."""

from collections.abc import Iterator, Sequence
from math import prod

from cupyops.proximal.codegen import ir
from cupyops.proximal.codegen.indices import Index, flatten
from cupyops.proximal.codegen.printer import Printed, Printer
from cupyops.runtime.kernel import WARP, ceil_div

THREADS = 128
FEWEST_BLOCKS = 4  # on a multiprocessor, which leaves a thread 128 registers


def print_kernel(name: str, regions: Sequence[ir.Region]) -> Printed:
    return _RegionPrinter().kernel(name, regions)


class _RegionPrinter(Printer):
    def kernel(self, name: str, regions: Sequence[ir.Region]) -> Printed:
        shared = any(region.is_shared for region in regions)
        threads = _team(regions[0]) if shared else THREADS
        blocks = 0
        for region in regions:
            self._names.clear()
            first = blocks
            blocks += region.points if shared else ceil_div(region.points, threads)
            last = region is regions[-1]
            self._emit("")
            self._emit(f"// {region.comment}.")
            with self._block("" if last else f"if (blockIdx.x < {blocks})"):
                self._region(region, first)
                self._scopes[-1].lines += [] if last else ["return;"]
        bounds = f"{threads}" if shared else f"{threads}, {FEWEST_BLOCKS}"
        text = self._text("compiler/graph.cuh", name, bounds)
        runs = max(prod(loop.stop.constant for loop in r.run) + 1 if r.run else 0 for r in regions)
        words = WARP + 1 if shared else threads * runs  # of 8 bytes, which hold any Real
        return Printed(text, blocks, threads, 8 * words, self._signature)

    def _region(self, region: ir.Region, first_block: int) -> None:
        if region.is_shared:
            self._scopes[-1].lines += ["const Index n = blockIdx.x;"] * (region.points > 1)
        elif region.run:
            self._emit("// Spare lanes repeat the last thread, since a whole warp stores together.")
            self._emit(f"const Index n = clamp(thread_from_block({first_block}), {region.points});")
        else:
            self._emit(f"const Index n = thread_from_block({first_block});")
            self._emit(f"if (n >= {region.points}) return;")
        lengths = [var.high + 1 - var.low for var in region.coordinates]
        if region.hole is not None:
            boxes = lengths, [r.start for r in region.hole], [r.stop for r in region.hole]
            lists = ", ".join(f"{{{', '.join(map(str, box))}}}" for box in boxes)
            self._emit(f"const auto at = border_point<{len(lengths)}>(n, {lists});")
        kind = "Coordinate" if region.loops and not region.is_shared else "Index"
        for axis, var in enumerate(region.coordinates):
            inner = prod(lengths[axis + 1 :])
            text = "n" + f" / {inner}" * (inner > 1) + f" % {lengths[axis]}" * (axis > 0)
            text = (
                f"at[{axis}]" if region.hole is not None else text + f" + {var.low}" * bool(var.low)
            )
            if lengths[axis] > 1:
                self._emit(f"const {kind} {self._declare(var, var.name)} = {text};")
        if all(loop.kind == "unrolled" for loop in region.loops):
            for stencil in _stencils(region.value):
                self._define_for_patch(stencil, region.loops)
        with self._loops(region.loops[: len(region.loops) - len(region.run)]):
            if region.run:
                self._store_run(region)
            else:
                target = self._element(None, region.place)
                self._emit(f"{target} = {self._value(_bare(region.value))};")

    def _store_run(self, region: ir.Region) -> None:
        counters = [loop.var for loop in region.run]
        lengths = [loop.stop.constant for loop in region.run]
        self._emit(f"Real run[{prod(lengths)}];")
        with self._loops(region.run):
            offset = self._index(flatten(list(map(Index.of, counters)), lengths))
            self._emit(f"run[{offset}] = {self._value(_bare(region.value))};")
        first = tuple(index.without(counters) for index in region.place.point)
        self._emit(f"store_runs({self._element(None, region.place._replace(point=first))}, run);")

    def _define_for_patch(self, stencil: ir.Sum, patch: Sequence[ir.Loop]) -> None:
        """With the taps' loops outside the patch's, a row of loads serves the whole patch."""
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


def _team(region: ir.Region) -> int:
    """The threads of a block that shares one group: whole warps, with a few elements each."""
    return min(ceil_div(region.loops[0].stop.high, 4 * 32) * 32, 1024)


def _stencils(value: ir.Value) -> Iterator[ir.Sum]:
    """The long sums over taps that `value` always needs."""
    if isinstance(value, ir.Sum) and value.loop.is_fixed and value.loads >= ir.STENCIL_LOADS:
        yield value
    elif isinstance(value, ir.Named | ir.Operation):
        for part in value.parts():
            yield from _stencils(part) if isinstance(part, ir.Value) else ()


def _bare(value: ir.Value) -> ir.Value:
    return value.value if isinstance(value, ir.Named) else value
