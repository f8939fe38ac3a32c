"""Prints values as CUDA C, over the device functions of kernels_cu/compiler/graph.cuh."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from cupyops.compiler.emit import ir
from cupyops.compiler.emit.indices import Atom, Derived, Index, Var
from cupyops.compiler.emit.signature import Signature, numbered
from cupyops.compiler.emit.sizes import Size, settled

_COLUMNS = 100
_ELEMENT = re.compile(r"\w\((?:[^()]|\([^()]*\))*\)|\[.*?\]")
_CHOICE, _TIGHTEST = 1, 4
_RANKS = {"+": 2, "-": 2, "*": 3, "/": 3}  # how tightly each sign binds, between those two
_IN_BATCH = (("item", "/"), ("block", "%"))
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
    known: dict[ir.Value | Atom, str] = field(default_factory=dict)


class Printer:
    """Prints values and blocks. A subclass lays a kernel out."""

    def __init__(self, signature: Signature) -> None:
        self._scopes = [_Scope()]
        self._signature = signature
        self._size = self._signature.size
        self._names: Counter[str] = Counter()
        self._functions: dict[str, str] = {}
        self._headers: dict[str, None] = {}

    def _printed(
        self, header: str, name: str, blocks: int, threads: int, resident: int, shared_bytes: int
    ) -> Printed:
        """Finish a kernel whose body numbers its `blocks` with `block`. A batch repeats those."""
        signature, first = self._signature, ["const Index block = blockIdx.x;"]
        if batch := signature.types.batch:
            each = signature.divisor(blocks)
            first = [f"const Index {n} = Index(blockIdx.x) {s} {each};" for n, s in _IN_BATCH]
        lines = [*[f'#include "compiler/{each}"' for each in (header, *self._headers)], ""]
        if self._functions:
            lines += ["namespace math {", *self._functions.values(), "}", ""]
        lines += signature.head(name, f"{threads}, {resident}")
        lines += [*_indented([*first, *signature.views, *self._scopes[0].lines]), "}"]
        text = "".join(f"{_wrapped(line)}\n" for line in lines)
        return Printed(text, blocks * (batch or 1), threads, shared_bytes, signature)

    def _value(self, value: ir.Value, rank: int = 0) -> str:
        """Return an expression that binds tighter than `rank`, and emit the statements it needs."""
        if known := self._known(value):
            return known
        match value:
            case ir.Load(source, place):
                element = self._element(source, place)
                return f"Real({element})" if source.dtype else element
            case ir.Literal(number):
                return f"Real({number})"
            case ir.Argument(position):
                return self._signature.number(position)
            case ir.Operation("negate", (operand,)):
                return _bracketed(f"-{self._value(operand, _TIGHTEST)}", _TIGHTEST, rank)
            case ir.Operation(sign, (left, right)) if sign in _RANKS:
                own = _RANKS[sign]
                text = f"{self._value(left, own - 1)} {sign} {self._value(right, own)}"
                return _bracketed(text, own, rank)
            case ir.Operation(function, operands, body):
                parameters = ", ".join(f"Real {letter}" for letter in "abc"[: len(operands)])
                head = f"__device__ __forceinline__ Real {function}({parameters})"
                self._functions[function] = f"{head} {{ return {body}; }}"
                return f"math::{function}({', '.join(map(self._value, operands))})"
            case ir.Call(header, function, operands):
                self._headers[header] = None
                return f"{function}({', '.join(map(self._value, operands))})"
            case ir.Entry(array, offset):
                return f"{self._value(array)}[{self._index(offset)}]"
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
            self._emit(f"const {value.kind} {self._declare(value, value.name)} = {text};")
            return self._known(value)
        name = self._fresh(value.name)
        self._emit(f"Real {name} = 0;")
        self._accumulate(name, value)
        if value.loop.kind == "shared":
            self._emit(f"{name} = block_total({name});")
        return self._scopes[-1].known.setdefault(value, name)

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
            low, stop = settled(first - shift), settled(last + 1 - shift)
            if first == last:
                tests.append(f"{text} == {self._size(low)}")
            elif index.low < first and index.high > last:
                tests.append(
                    f"within({self._index(index - first)}, {self._size(settled(last + 1 - first))})"
                )
            elif index.low < first:
                tests.append(f"{text} >= {self._size(low)}")
            else:
                tests.append(f"{text} < {self._size(stop)}")
        return " && ".join(tests)

    def _index(self, index: Index) -> str:
        parts = [(k, self._term(atom, k)) for atom, k in index.terms]
        if (constant := index.constant) or not parts:
            parts.append((constant, self._size(-constant if constant < 0 else constant)))
        first = next((i for i, (k, _) in enumerate(parts) if k > 0), 0)
        parts.insert(0, parts.pop(first))
        text = "".join(f" {'-' if k < 0 else '+'} {part}" for k, part in parts)
        return f"-{text[3:]}" if parts[0][0] < 0 else text[3:]

    def _term(self, atom: Atom, coefficient: int) -> str:
        """Return a term without its sign. A minus must not reach a dividend: `-n / d` divides -n,
        which a `Divisor` cannot."""
        factor = coefficient if coefficient > 0 else -coefficient
        if not isinstance(factor, Size) and factor == 1:
            return self._atom(atom, coefficient < 0)
        return f"{self._signature.stride(factor)} * {self._atom(atom, True)}"

    def _atom(self, atom: Atom, is_factor: bool) -> str:
        if isinstance(atom, Var):
            return self._known(atom)
        operation, (first, *rest) = atom.operation, atom.arguments
        if not isinstance(operation, str):
            return f"Index({self._element(operation, ir.Place(0, operation.shape, (first,)))})"
        if operation not in ("/", "%"):
            return self._known(atom) or self._call(atom)
        dividend = text if (text := self._index(first)).isidentifier() else f"({text})"
        text = f"{dividend} {operation} {self._signature.divisor(rest[0].constant)}"
        return f"({text})" if is_factor else text

    def _call(self, atom: Derived) -> str:
        """Return a device function of indices. The compiler would repeat it in each branch, so it
        is named where its last variable is declared."""
        text = f"{atom.operation}({', '.join(map(self._index, atom.arguments))})"
        variables = Index.of(atom).variables
        homes = [scope for scope in self._scopes if not variables.isdisjoint(scope.known)]
        if not homes or any(index.derived for index in atom.arguments):
            return text
        name = homes[-1].known[atom] = self._fresh(f"{atom.operation}_of")
        homes[-1].lines.append(f"const Index {name} = {text};")
        return name

    def _element(self, source: ir.Source, place: ir.Place, is_target: bool = False) -> str:
        if member := self._signature.member(source, place.shape):
            return f"{member}[{self._index(place.offset)}]" if prod(source.shape) > 1 else member
        view = self._signature.view(source, place.start, place.shape, is_target)
        return f"{view}({', '.join(map(self._index, place.point))})"

    def _target(self, store: ir.Store) -> str:
        return self._element(*store, is_target=True)

    def _store_sums(self, first: ir.Store) -> None:
        """Store the block's part of each of `sums`, in rows with a column for each block."""
        row = self._size(first.place.shape[-1])
        self._emit(f"store_sums(&{self._target(first)} + block, {row}, sums);")

    def _fresh(self, name: str) -> str:
        return numbered(name, self._names)

    def _declare(self, key: ir.Value | Atom, name: str) -> str:
        return self._scopes[-1].known.setdefault(key, self._fresh(name))

    def _known(self, key: ir.Value | Atom) -> str:
        return next((scope.known[key] for scope in self._scopes if key in scope.known), "")

    def _emit(self, line: str) -> None:
        self._scopes[-1].lines.append(line)

    def _apart(self, expression: Callable[[], str]) -> tuple[str, list[str]]:
        """Return an expression and the statements that it needs, for a branch."""
        self._scopes.append(_Scope())
        return expression(), self._scopes.pop().lines

    @contextmanager
    def _block(self, head: str, counter: Var | None = None, pragma: str = "") -> Iterator[None]:
        """Open a scope. With no head, it needs no braces, as nothing follows it."""
        self._scopes.append(_Scope(counter))
        yield
        body = self._scopes.pop().lines
        braced = [*filter(None, [pragma]), f"{head} {{", *_indented(body), "}"]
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
