"""Prints a tile's stages as the CUDA C of one kernel, over kernels_cu/compiler/tile.cuh."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cupyops.compiler.emit import ir
from cupyops.compiler.emit.indices import Atom, Var
from cupyops.compiler.emit.printer import Printed, Printer
from cupyops.compiler.emit.signature import Signature, Types
from cupyops.compiler.emit.stages import COMMON, FIXED, Stages
from cupyops.compiler.emit.tiling import Tiling
from cupyops.runtime.kernel import WARP
from cupyops.runtime.spec import item_size

Stores = dict[ir.Store, ir.Value]
Summands = list[tuple[int, ir.Value]]

# The compiler must see that there is a first turn. It would put some of the tile's loads off until
# after a test for that, and the tile would wait for memory twice.
_TURNS = "for (int turn = 0; turn == 0 || turn < turns; ++turn)"


class TilePrinter(Printer):
    _header = "tile.cuh"

    def __init__(self, tiling: Tiling, types: Types) -> None:
        super().__init__(Signature(types))
        self._tiling = tiling
        self._used: set[Atom] = set()
        self._shared_values = 0

    def kernel(
        self, name: str, anywhere: Stages, inside: Stages | None, parts: ir.Store | None
    ) -> Printed:
        """Return the kernel, in which `inside` serves the tiles that meet no border.

        If the stages repeat, the launch's first number says how often. Each block stores its part
        of each sum, in rows from `parts` on.
        """
        tiling, sums = self._tiling, parts.place.shape[0] if parts else 0
        coordinates = anywhere.formulas.coordinates
        self._axes = [f"along_{var.name}" for var in coordinates]
        self._place_thread()
        if sums:
            self._emit(f"Real sums[{sums}] = {{}};")
        self._bodies(anywhere, inside)
        if parts:
            self._store_sums(parts)
        field_bytes = item_size(self._signature.types.real) * self._shared_values
        shared_bytes = max(field_bytes, 8 * sums * tiling.threads // WARP)
        sizes = tiling.blocks, tiling.threads, tiling.resident, shared_bytes
        return self._printed(self._header, name, *sizes)

    def _place_thread(self) -> None:
        tiling = self._tiling
        self._emit(f"constexpr int PATCH = {tiling.patch};")
        self._emit("Index tile = block, thread = threadIdx.x;")
        for number, axis in reversed([*enumerate(tiling.axes)]):
            tile = f"take(tile, {self._signature.divisor(axis.tiles)})"
            name, place = self._axes[number], f"{self._size(axis.length)}, {tile}"
            if number == tiling.stream:
                self._emit(f"Stream {name}({place}, {self._size(axis.owned)});")
            else:
                narrow = "" if tiling.stream is None else ", int"
                kind = f"Axis<{axis.threads}, {axis.patch}, {axis.halo}, {axis.owned}{narrow}>"
                self._emit(f"{kind} {name}({place}, take(thread, {axis.threads}));")

    def _declare_turns(self) -> None:
        self._emit(f"const int turns = {self._signature.number(0)};")

    def _bodies(self, anywhere: Stages, inside: Stages | None) -> None:
        if anywhere.repeat:
            self._declare_turns()
        self._emit("")
        if inside:
            boxes = zip(self._axes, inside.formulas.coordinates, strict=True)
            tests = [f"{axis}.lies_in({v.low}, {self._size(v.high + 1)})" for axis, v in boxes]
            self._emit("// Away from the borders, nothing is checked.")
            with self._block(f"if ({' && '.join(tests)})"):
                self._body(inside, wraps=False)
        with self._block("else" if inside else ""):
            self._body(anywhere, wraps=True)

    def _body(self, stages: Stages, wraps: bool) -> None:
        self._begin(stages, *(("Index", "wrapped") if wraps else ("Coordinate", "at")))
        formulas = stages.formulas
        # The loads come first, since the compiler moves none ahead of a division.
        loads = [value for value in stages.of(FIXED) if isinstance(value, ir.Load)]
        self._stage(FIXED, loads, holds_all=True)
        self._name_common(stages)
        self._stage(FIXED, [value for value in stages.of(FIXED) if value not in self._arrays])
        with self._block(_TURNS if stages.repeat else ""):
            if wraps and stages.repeat:
                self._forget_place()
            self._turn()
            if stages.ends_with_barrier:
                self._emit("__syncthreads();")
            if stages.repeat:
                with self._for_patch():
                    for load, place in formulas.state.items():
                        self._emit(f"{self._value(load)} = {self._value(formulas.stores[place])};")
        if stages.repeat:
            self._forget_place()
            with self._for_patch():
                self._keep({place: load for load, place in formulas.state.items()}, [])

    def _begin(self, stages: Stages, kind: str, method: str) -> None:
        """Start a body, whose coordinates have that type and come from that method of an axis."""
        self._stages, self._kind = stages, kind
        self._names.clear()
        self._arrays: dict[ir.Value, str] = {}
        *starts, end = self._tiling.field_starts(stages)
        self._starts = dict(zip(stages.offsets, map(str, starts), strict=True))
        self._shared_values = max(self._shared_values, end)
        pairs = zip(stages.formulas.coordinates, self._axes, strict=True)
        self._coordinates = {var: f"{axis}.{method}(n)" for var, axis in pairs}

    def _name_common(self, stages: Stages) -> None:
        for value in stages.of(COMMON):
            if value is not ir.ZERO and (stages.is_held(value) or len(stages.users[value]) > 1):
                self._name(value)

    def _forget_place(self) -> None:
        axes = [axis for number, axis in enumerate(self._axes) if number != self._tiling.stream]
        self._emit(" ".join(f"{axis}.forget();" for axis in axes))

    def _turn(self) -> None:
        for stage in range(self._stages.count):
            if stage:
                self._emit("__syncthreads();")
            self._stage(stage, self._stages.of(stage))

    def _stage(self, stage: int, values: Sequence[ir.Value], holds_all: bool = False) -> None:
        stages, formulas = self._stages, self._stages.formulas
        held = {v: self._declare_array(v) for v in values if holds_all or stages.is_held(v)}

        def is_due(value: ir.Value) -> bool:
            return not stages.repeat and max(stages.stage[value], 0) == stage

        stores = {place: value for place, value in formulas.stores.items() if is_due(value)}
        summands = [(k, value) for k, value in formulas.summands if is_due(value)]
        if values or stores or summands:
            with self._for_patch():
                for value in values:
                    if value in held:
                        self._emit(f"{held[value]}[n] = {self._value(value)};")
                        self._scopes[-1].known[value] = f"{held[value]}[n]"
                    elif len(stages.users[value]) > 1 or self._deserves_name(value):
                        self._name(value)
                self._keep(stores, summands)
        self._arrays |= held
        self._scopes[-1].known |= {value: f"{name}[n]" for value, name in held.items()}
        for value in stages.offsets:
            if max(stages.stage[value], 0) == stage:
                self._offer(value)

    def _deserves_name(self, value: ir.Value) -> bool:
        return value in self._stages.formulas.names and isinstance(value, ir.Operation)

    def _name(self, value: ir.Value) -> None:
        text = self._value(value)
        self._emit(f"const Real {self._declare(value, self._hint(value))} = {text};")

    def _hint(self, value: ir.Value) -> str:
        if isinstance(value, ir.Load):
            return value.source.name
        return self._stages.formulas.names.get(value, "value")

    def _declare_array(self, value: ir.Value) -> str:
        name, tiling = self._fresh(self._hint(value)), self._tiling
        if value in self._starts:
            kind = f"Field<PATCH, {tiling.threads}, {tiling.stride(tiling.along)}>"
            self._emit(f"{kind} {name}({self._starts[value]});")
        else:
            self._emit(f"Real {name}[PATCH];")
        return name

    def _offer(self, value: ir.Value) -> None:
        steps, asides = zip(*map(self._split, self._stages.offsets[value]), strict=True)
        ends = "PATCH, 0" if any(asides) else f"{max(0, *steps)}, {-min(0, *steps)}"
        self._emit(f"{self._arrays[value]}.offer({ends});")

    def _split(self, offset: Sequence[int]) -> tuple[int, int]:
        """Return an offset as pixels along the patch, and threads aside."""
        along = self._tiling.along
        aside = [d * self._tiling.stride(axis) for axis, d in enumerate(offset) if axis != along]
        return offset[along], sum(aside)

    def _keep(self, stores: Stores, summands: Summands) -> None:
        self._write_owned(stores, summands)

    def _write_owned(self, stores: Stores, summands: Summands, lag: str = "") -> None:
        """Store and sum where the tile owns the pixel, which in a stream lies at a `lag`."""
        places = [lag if axis == self._tiling.stream else "n" for axis in range(len(self._axes))]
        tests = [f"{axis}.owns({place})" for axis, place in zip(self._axes, places, strict=True)]
        if stores or summands:
            with self._block(f"if ({' && '.join(tests)})"):
                for store, value in stores.items():
                    self._emit(f"{self._target(store)} = {self._value(value)};")
                for k, value in summands:
                    self._emit(f"sums[{k}] += {self._value(value)};")

    def _value(self, value: ir.Value, rank: int = 0) -> str:
        if isinstance(value, ir.Neighbour) and not self._known(value):
            step, aside = self._split(value.offset)
            n = f"n {'-+'[step > 0]} {abs(step)}" if step else "n"
            return f"{self._arrays[value.value]}.at({n}, {aside})"
        return super()._value(value, rank)

    def _atom(self, atom: Atom, is_factor: bool) -> str:
        self._used.add(atom)
        return atom.name if isinstance(atom, Var) else super()._atom(atom, is_factor)

    @contextmanager
    def _for_patch(self) -> Iterator[None]:
        """Loop over the patch, with the coordinates that the body turns out to use."""
        self._used = set()
        with self._block("for (int n = 0; n < PATCH; ++n)", pragma="#pragma unroll"):
            yield
            self._scopes[-1].lines[:0] = [
                f"const {self._kind} {var.name} = {text};"
                for var, text in self._coordinates.items()
                if var in self._used
            ]
