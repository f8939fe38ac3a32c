"""Prints regions as the CUDA C of one kernel, over the device functions of kernels_cu/graph.cuh."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from cupyops.proximal.codegen import ir
from cupyops.proximal.codegen.indices import Atom, Index, Var, flatten
from cupyops.proximal.codegen.signature import Signature, numbered
from cupyops.proximal.data import Data
from cupyops.runtime.kernel import WARP, ceil_div

THREADS = 128
FEWEST_BLOCKS = 4  # on a multiprocessor, which leaves a thread 128 registers

_COLUMNS = 100
_ELEMENT = re.compile(r"\w\((?:[^()]|\([^()]*\))*\)|\[.*?\]")
_CHOICE, _TIGHTEST = 1, 4
_RANKS = {"+": 2, "-": 2, "*": 3, "/": 3}  # how tightly each sign binds, between those two
_NEXT_NAMES = {"s": "stuv", "q": "qr"}


class Printed(NamedTuple):
    text: str
    blocks: int
    threads: int
    shared_bytes: int
    signature: Signature


@dataclass
class _Scope:
    counter: Var | None = None  # set if this is a loop's body
    lines: list[str] = field(default_factory=list)
    known: dict[ir.Value | Var, str] = field(default_factory=dict)


def print_kernel(name: str, regions: Sequence[ir.Region]) -> Printed:
    return _Printer().kernel(name, regions)


class _Printer:
    def __init__(self) -> None:
        self._scopes = [_Scope()]
        self._signature = Signature()
        self._names: Counter[str] = Counter()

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
        body = _indented([*self._signature.views(), *self._scopes[0].lines])
        bounds = f"{threads}" if shared else f"{threads}, {FEWEST_BLOCKS}"
        lines = ['#include "graph.cuh"', "", *self._signature.head(name, bounds), *body, "}"]
        text = "".join(f"{_wrapped(line)}\n" for line in lines)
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

    def _value(self, value: ir.Value, rank: int = 0) -> str:
        """An expression that binds tighter than `rank`. The statements it needs are emitted."""
        if known := self._known(value):
            return known
        match value:
            case ir.Load(source, place):
                return self._element(source, place)
            case ir.Argument(position):
                return self._signature.number(position)
            case ir.Operation("negate", (operand,)):
                return _bracketed(f"-{self._value(operand, _TIGHTEST)}", _TIGHTEST, rank)
            case ir.Operation(sign, (left, right)) if sign in _RANKS:
                own = _RANKS[sign]
                text = f"{self._value(left, own - 1)} {sign} {self._value(right, own)}"
                return _bracketed(text, own, rank)
            case ir.Operation(function, operands):
                return f"{function}({', '.join(map(self._value, operands))})"
            case ir.Select():
                return self._select(value, rank)
            case ir.Named() | ir.Sum():
                with self._hoisted(value):
                    return self._define(value)
        return "Real(0)"

    def _define(self, value: ir.Named | ir.Sum) -> str:
        if isinstance(value, ir.Named):
            text = self._value(value.value)
            if text.isidentifier():
                return self._scopes[-1].known.setdefault(value, text)
            self._emit(f"const Real {self._declare(value, value.name)} = {text};")
            return self._known(value)
        name = self._fresh(value.name)
        self._emit(f"Real {name} = 0;")
        self._accumulate(name, value)
        if value.loop.kind == "shared":
            self._emit(f"{name} = block_total({name});")
        return self._scopes[-1].known.setdefault(value, name)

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

    def _accumulate(self, name: str, term: ir.Value) -> None:
        if isinstance(term, ir.Sum) and not self._known(term):
            with self._loop(term.loop):
                self._accumulate(name, term.term)
        elif isinstance(term, ir.Select) and term.otherwise is ir.ZERO:
            with self._block(f"if ({self._conditions(term.conditions)})"):
                self._accumulate(name, term.then)
        else:
            self._emit(f"{name} += {self._value(term)};")

    def _select(self, select: ir.Select, rank: int) -> str:
        test = self._conditions(select.conditions)
        (then, first), (otherwise, second) = (
            self._apart(lambda: self._value(select.then, _CHOICE)),
            self._apart(lambda: self._value(select.otherwise, _CHOICE)),
        )
        if not first and not second:
            return _bracketed(f"{test} ? {then} : {otherwise}", _CHOICE, rank)
        name = self._declare(select, "chosen")
        lines = [f"Real {name} = 0;", f"if ({test}) {{", *_indented([*first, f"{name} = {then};"])]
        if select.otherwise is not ir.ZERO:
            lines += ["} else {", *_indented([*second, f"{name} = {otherwise};"])]
        self._scopes[-1].lines += [*lines, "}"]
        return name

    def _conditions(self, conditions: Sequence[ir.Within]) -> str:
        tests = []
        for index, first, last in conditions:
            text, shift = self._index(index - index.constant), index.constant
            if first == last:
                tests.append(f"{text} == {first - shift}")
            else:
                tests += [f"{text} >= {first - shift}"] * (index.low < first)
                tests += [f"{text} < {last + 1 - shift}"] * (index.high > last)
        return " && ".join(tests)

    def _index(self, index: Index) -> str:
        terms = [(k, self._atom(atom, abs(k) != 1)) for atom, k in index.terms]
        parts = [(k, text if abs(k) == 1 else f"{abs(k)} * {text}") for k, text in terms]
        parts += [(index.constant, str(abs(index.constant)))] * bool(index.constant or not parts)
        first = next((i for i, (k, _) in enumerate(parts) if k > 0), 0)
        parts.insert(0, parts.pop(first))
        text = "".join(f" {'-' if k < 0 else '+'} {part}" for k, part in parts)
        return "-" * (parts[0][0] < 0) + text[3:]

    def _atom(self, atom: Atom, is_factor: bool) -> str:
        if isinstance(atom, Var):
            return self._known(atom)
        arguments = list(map(self._index, atom.arguments))
        if isinstance(atom.operation, Data):
            return f"{self._signature.table(atom.operation)}({arguments[0]})"
        if atom.operation not in ("/", "%"):
            return f"{atom.operation}({', '.join(arguments)})"
        dividend = arguments[0] if arguments[0].isidentifier() else f"({arguments[0]})"
        text = f"{dividend} {atom.operation} {arguments[1]}"
        return f"({text})" if is_factor else text

    def _element(self, source: ir.Source | None, place: ir.Place) -> str:
        """Of the output, if there is no source."""
        if member := self._signature.member(source):
            return member + f"[{self._index(place.offset)}]" * (prod(place.shape) > 1)
        view = self._signature.view(source, place.start, place.shape)
        return f"{view}({', '.join(map(self._index, place.point))})"

    def _fresh(self, name: str) -> str:
        return numbered(name, self._names)

    def _declare(self, key: ir.Value | Var, name: str) -> str:
        return self._scopes[-1].known.setdefault(key, self._fresh(name))

    def _known(self, key: ir.Value | Var) -> str:
        return next((scope.known[key] for scope in self._scopes if key in scope.known), "")

    def _emit(self, line: str) -> None:
        self._scopes[-1].lines.append(line)

    def _apart(self, expression: Callable[[], str]) -> tuple[str, list[str]]:
        """An expression and the statements that it needs, for a branch."""
        self._scopes.append(_Scope())
        return expression(), self._scopes.pop().lines

    @contextmanager
    def _block(self, head: str, counter: Var | None = None, pragma: str = "") -> Iterator[None]:
        """A scope. With no head, it needs no braces, as nothing follows it."""
        self._scopes.append(_Scope(counter))
        yield
        body = self._scopes.pop().lines
        braced = [*[pragma] * bool(pragma), f"{head} {{", *_indented(body), "}"]
        self._scopes[-1].lines += braced if head else body

    @contextmanager
    def _loops(self, loops: Sequence[ir.Loop]) -> Iterator[None]:
        with ExitStack() as nest:
            for loop in loops:
                nest.enter_context(self._loop(loop))
            yield

    @contextmanager
    def _loop(self, loop: ir.Loop) -> Iterator[None]:
        taken = {name for scope in self._scopes for name in scope.known.values()}
        free = [
            name for name in _NEXT_NAMES.get(loop.var.name, [loop.var.name]) if name not in taken
        ]
        name = free[0] if free else f"{loop.var.name}_{len(self._scopes)}"
        start, step = self._index(loop.start), f"++{name}"
        if loop.kind == "shared":
            start, step = "threadIdx.x", f"{name} += blockDim.x"
        kind = "Coordinate" if loop.kind == "rolled" and loop.is_fixed else "Index"
        head = f"for ({kind} {name} = {start}; {name} < {self._index(loop.stop)}; {step})"
        pragma = {"unrolled": "#pragma unroll", "rolled": "#pragma unroll 1"}.get(loop.kind, "")
        with self._block(head, loop.var, pragma):
            self._scopes[-1].known[loop.var] = name
            yield

    @contextmanager
    def _hoisted(self, value: ir.Value) -> Iterator[None]:
        """Step out of the innermost loops that `value` does not depend on, but out of no branch."""
        left = []
        while self._scopes[-1].counter and self._scopes[-1].counter not in value.variables:
            left.append(self._scopes.pop())
        yield
        self._scopes += reversed(left)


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


def _bracketed(text: str, own: int, rank: int) -> str:
    return text if own > rank else f"({text})"


def _indented(lines: Sequence[str]) -> list[str]:
    return [line if line[:1] in ("", "#") else f"  {line}" for line in lines]


def _wrapped(line: str) -> str:
    if len(line) <= _COLUMNS or line.lstrip().startswith("//"):
        return line
    # An element is kept on one line, by spaces at which textwrap does not break.
    glued = _ELEMENT.sub(lambda match: match[0].replace(" ", "\xa0"), line)
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    wrapper = textwrap.TextWrapper(_COLUMNS, "", indent, break_long_words=False)
    return wrapper.fill(glued).replace("\xa0", " ")
