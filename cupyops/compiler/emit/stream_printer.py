"""Prints the kernel of a tile that streams through a volume, over compiler/stream.cuh."""

from cupyops.compiler.emit import ir
from cupyops.compiler.emit.signature import Types
from cupyops.compiler.emit.stages import FIXED, Stages
from cupyops.compiler.emit.stream import Stream
from cupyops.compiler.emit.tile_printer import Stores, Summands, TilePrinter
from cupyops.compiler.emit.tiling import Tiling


class StreamPrinter(TilePrinter):
    """A step takes one plane through all the turns, while the next plane is on its way."""

    _header = "stream.cuh"

    def __init__(self, tiling: Tiling, types: Types, stream: Stream) -> None:
        super().__init__(tiling, types)
        self._stream = stream
        self._homes: dict[ir.Value, str] = {}  # where each value lies that outlasts a turn

    def _bodies(self, anywhere: Stages, inside: Stages | None) -> None:
        """Print the run for a full count of turns, and for fewer. Both check every border."""
        self._emit(f"constexpr int DEPTH = {self._tiling.depth}, LAG = {self._stream.lag};")
        if self._tiling.depth == 1:
            self._run("DEPTH")
            return
        self._declare_turns()
        self._emit("")
        self._emit("// Turns that cannot be left out hand their values on without moving them.")
        with self._block("if (turns == DEPTH)"):
            self._run("DEPTH")
        with self._block("else"):
            self._run("turns")

    def _run(self, turns: str) -> None:
        """Print a block's way through its planes, for a count of turns that has this name."""
        stream, along = self._stream, self._axes[self._stream.axis]
        self._begin(stream.stages, "Coordinate", "wrapped")
        self._emit(f"{along}.start({turns} * {stream.volume.reach[0][stream.axis]});")
        loads = [value for value in stream.volume.of(FIXED) if isinstance(value, ir.Load)]
        arriving = {load: self._declare_home(f"next_{self._hint(load)}") for load in loads}
        self._load(arriving, "0")
        self._name_common(stream.volume)
        for kept in stream.earlier:
            self._homes[kept] = self._declare_home(f"earlier_{self._hint(kept)}", per_turn=True)
        if self._starts:
            size = self._tiling.field_starts(stream.stages)[-1]
            self._emit(f"Halves<{size}> half;")
            self._starts = {value: f"half.start + {start}" for value, start in self._starts.items()}
            self._shared_values = 2 * size
        # In two steps, what is kept can return to its register without a move.
        pragma = f"#pragma unroll {2 if turns == 'DEPTH' else 1}"
        head = f"for (; {along}.goes_on({turns} * LAG); {along}.advance())"
        with self._block(head, pragma=pragma):
            self._forget_place()
            self._take(arriving)
            self._load(arriving, "-1")
            self._turns(turns)
            if stream.volume.repeat:
                self._store_state(f"{turns} * LAG")

    def _declare_home(self, hint: str, per_turn: bool = False) -> str:
        """Declare an array, and return the text of the pixel's element."""
        name = self._fresh(hint)
        self._emit(f"Real {name}[DEPTH][PATCH] = {{}};" if per_turn else f"Real {name}[PATCH];")
        return f"{name}[turn][n]" if per_turn else f"{name}[n]"

    def _set_lag(self, lag: str) -> None:
        """Let the newest plane of the formulas lie so many behind that of the step."""
        along = self._axes[self._stream.axis]
        for more, var in enumerate(self._stream.planes):
            self._coordinates[var] = f"{along}.behind({lag}{f' + {more}' if more else ''})"

    def _load(self, arriving: dict[ir.Load, str], lag: str) -> None:
        self._set_lag(lag)
        with self._for_patch():
            for load, home in arriving.items():
                self._emit(f"{home} = {self._value(load)};")

    def _take(self, arriving: dict[ir.Load, str]) -> None:
        """Work out the first turn's inputs from the plane that has arrived."""
        inputs, volume = self._stream.inputs, self._stream.volume
        self._homes |= {kept: self._declare_home(self._hint(kept)) for kept in inputs.values()}
        with self._for_patch():
            self._scopes[-1].known.update(arriving.items())
            for value in volume.of(FIXED):
                if value not in arriving and len(volume.users[value]) > 1:
                    self._name(value)
            for value, kept in inputs.items():
                self._emit(f"{self._homes[kept]} = {self._value(value)};")

    def _turns(self, turns: str) -> None:
        stream = self._stream
        self._set_lag("turn * LAG")
        with self._block("for (int turn = 0; turn < DEPTH; ++turn)", pragma="#pragma unroll"):
            if turns != "DEPTH":
                self._emit("if (turn > 0 && turn == turns) break;")
            self._turn()
            if self._starts:
                self._emit("half.swap();")
            with self._for_patch():
                for kept, value in (stream.passed | stream.earlier).items():
                    self._emit(f"{self._homes[kept]} = {self._value(value)};")

    def _store_state(self, lag: str) -> None:
        inputs, state = self._stream.inputs, self._stream.volume.formulas.state
        self._set_lag(lag)
        with self._for_patch():
            self._write_owned({store: inputs[load] for load, store in state.items()}, [], lag)

    def _keep(self, stores: Stores, summands: Summands) -> None:
        """Store and sum each result of a single turn at its own lag."""
        lags = self._stream.lags
        for each in range(self._stream.lag + 1):
            due = {store: value for store, value in stores.items() if lags[value] == each}
            self._write_owned(due, [(k, v) for k, v in summands if lags[v] == each], str(each))

    def _value(self, value: ir.Value, rank: int = 0) -> str:
        if isinstance(value, ir.Kept) and not self._known(value):
            return self._homes[value]
        return super()._value(value, rank)
