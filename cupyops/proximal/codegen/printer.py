"""Prints values as CUDA C, over the device functions of kernels_cu/compiler/graph.cuh."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from cupyops.proximal.codegen import ir
from cupyops.proximal.codegen.indices import Atom, Index, Var
from cupyops.proximal.codegen.signature import Signature, numbered
from cupyops.proximal.data import Data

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


class Printer:
    """Prints values and blocks. A subclass lays a kernel out."""

    def __init__(self) -> None:
        self._scopes = [_Scope()]
        self._signature = Signature()
        self._names: Counter[str] = Counter()

    def _text(self, header: str, name: str, bounds: str) -> str:
        body = _indented([*self._signature.views(), *self._scopes[0].lines])
        lines = [f'#include "{header}"', "", *self._signature.head(name, bounds), *body, "}"]
        return "".join(f"{_wrapped(line)}\n" for line in lines)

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
