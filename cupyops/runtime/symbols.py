"""Numbers that record what is done with them, so that a plan for one size can serve for others.

A planner is ordinary Python. Given symbols for sizes, its arithmetic is recorded, and each branch
that it takes becomes a condition. Whatever needs a real number, such as `int(n)`, a hash or a NumPy
array, gets one, under the condition that the symbol has that very value. So any planner is traced
rightly, and one that uses `least`, `most`, `where` and `deferred` is traced for many sizes at once.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class Trace:
    """The symbols of one run of a planner, and the conditions under which that run holds.

    `whole` is the class of its integers.
    """

    def __init__(self, whole: "type[WholeSymbol] | None" = None) -> None:
        self._whole = whole or WholeSymbol
        self.constants: dict[str, Any] = {}
        # By a symbol's name, in the order in which they were met: the symbol, and its truth.
        self.conditions: dict[str, tuple[Symbol, bool]] = {}
        self.is_over = False
        self._symbols: dict[str, Symbol] = {}
        self._names: dict[object, str] = {}

    def check_open(self) -> None:
        if self.is_over:
            raise RuntimeError("A plan kept a symbol in a closure. Bind it with functools.partial.")

    def record(self, template: str, operands: tuple[Any, ...], value: Any) -> "Symbol":
        """Return the symbol for a Python expression, whose `{0}`, `{1}`... are the operands."""
        self.check_open()
        code = template.format(*map(self.code_of, operands))
        if code not in self._symbols:
            kind = self._whole if type(value) is int else Symbol
            needs = tuple(symbols_in(operands))
            self._symbols[code] = kind(self, f"v{len(self._symbols)}", code, needs, value)
        return self._symbols[code]

    def code_of(self, value: Any) -> str:
        """Return an expression that builds `value` anew. A constant is a name, and never text."""
        if isinstance(value, Symbol):
            return value.name
        if not any(True for _ in symbols_in(value)):
            key = repr(value) if type(value) in (int, float) else id(value)
            name = self._names.setdefault(key, f"c{len(self._names)}")
            self.constants[name] = value
            return name
        if isinstance(value, partial):
            arguments = [*map(self.code_of, (value.func, *value.args))]
            arguments += [f"{key}={self.code_of(each)}" for key, each in value.keywords.items()]
            return f"{self.code_of(partial)}({', '.join(arguments)})"
        items = f"({', '.join(map(self.code_of, value))},)"
        return items if type(value) is tuple else f"{self.code_of(type(value))}(*{items})"


class Symbol:
    """A number, or the result of a deferred call. `value` is what it is in the traced call."""

    __array_ufunc__ = None  # so that NumPy's scalars leave their arithmetic to ours

    def __init__(
        self, trace: Trace, name: str, code: str, needs: tuple["Symbol", ...], value: Any
    ) -> None:
        self.trace, self.name, self.code, self.needs, self.value = trace, name, code, needs, value
        self.results: dict[object, Symbol] = {}  # of arithmetic on it, which planners repeat often

    def __bool__(self) -> bool:
        self.trace.check_open()
        self.trace.conditions.setdefault(self.name, (self, bool(self.value)))
        return bool(self.value)

    def pinned(self) -> Any:
        """Return the value, and make the plan hold for that value alone."""
        bool(self == self.value)
        return self.value

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __format__(self, specification: str) -> str:
        return format(self.pinned(), specification)

    def __getitem__(self, index: int) -> Any:
        return self.trace.record("{0}[{1}]", (self, index), self.value[index])

    def __neg__(self) -> Any:
        return self.trace.record("-{0}", (self,), -self.value)

    def __abs__(self) -> Any:
        return self.trace.record("{0} if {0} > 0 else -{0}", (self,), abs(self.value))

    def __floor__(self) -> Any:
        return deferred(math.floor)(self)

    def __ceil__(self) -> Any:
        return deferred(math.ceil)(self)


class WholeSymbol(Symbol):
    def __index__(self) -> int:
        return int(self)

    def bit_length(self) -> Any:
        return deferred(int.bit_length)(self)


Real.register(Symbol)
Integral.register(WholeSymbol)


def _add_operator(name: str, sign: str, neutral: int | None = None) -> None:
    function = getattr(operator, f"__{name}__")

    def method(symbol: Symbol, other: Any, reflected: bool = False) -> Any:
        if type(other) is int and other == neutral and (sign in ("+", "*") or not reflected):
            return symbol
        if not isinstance(other, Symbol | int | Real):
            return NotImplemented
        key = sign, reflected, type(other), other.name if isinstance(other, Symbol) else other
        if key not in symbol.results or symbol.trace.is_over:
            operands = (other, symbol) if reflected else (symbol, other)
            value = function(*values_of(operands))
            symbol.results[key] = symbol.trace.record(f"{{0}} {sign} {{1}}", operands, value)
        return symbol.results[key]

    setattr(Symbol, f"__{name}__", method)
    setattr(Symbol, f"__r{name}__", lambda symbol, other: method(symbol, other, True))


for _operator in (
    *(("add", "+", 0), ("sub", "-", 0), ("mul", "*", 1), ("floordiv", "//", 1), ("truediv", "/")),
    *(("mod", "%"), ("pow", "**"), ("lshift", "<<"), ("rshift", ">>"), ("and", "&"), ("or", "|")),
    *(("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "=="), ("ne", "!=")),
):
    _add_operator(*_operator)


def symbols_in(value: Any) -> Iterator[Symbol]:
    """Find the symbols in a value, looking inside tuples and `functools.partial` objects."""
    if isinstance(value, Symbol):
        yield value
    elif isinstance(value, partial):
        yield from symbols_in((value.func, value.args, *value.keywords.values()))
    elif isinstance(value, tuple):
        for item in value:
            if type(item) not in (int, float):  # as most of a struct's are
                yield from symbols_in(item)
    elif isinstance(value, list) and any(True for _ in symbols_in(tuple(value))):
        raise TypeError("A plan must hold its symbols in tuples, not in lists.")


def values_of(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace each symbol by its value in the traced call, in nested tuples too."""
    return tuple(
        each.value if isinstance(each, Symbol) else values_of(each) if type(each) is tuple else each
        for each in items
    )


def deferred(function: Callable[..., _Value], template: str = "") -> Callable[..., _Value]:
    """Make a pure function run at each call of a plan, so that its branches are no conditions.

    A `template` is the same function as an expression, which saves the cost of a call.
    """

    def call(*arguments: Any) -> Any:
        if (symbol := next(symbols_in(arguments), None)) is None:
            return function(*arguments)
        value = function(*values_of(arguments))
        if template:
            return symbol.trace.record(template, arguments, value)
        places = ", ".join(f"{{{i + 1}}}" for i in range(len(arguments)))
        return symbol.trace.record(f"{{0}}({places})", (function, *arguments), value)

    return call


_least = deferred(min, "{1} if {1} < {0} else {0}")
_most = deferred(max, "{1} if {1} > {0} else {0}")
_where = deferred(lambda test, then, otherwise: then if test else otherwise, "{1} if {0} else {2}")

to_float: Callable[[Any], float] = deferred(float)
to_int: Callable[[Any], int] = deferred(int)


def least(a: _Value, b: _Value) -> _Value:
    """Return `min(a, b)`, with no condition on which it is."""
    return _least(a, b)  # type: ignore[no-any-return]


def most(a: _Value, b: _Value) -> _Value:
    """Return `max(a, b)`, with no condition on which it is."""
    return _most(a, b)  # type: ignore[no-any-return]


def where(test: object, then: _Value, otherwise: _Value) -> _Value:
    """Return `then if test else otherwise`, with no condition on which it is."""
    return (
        _where(test, then, otherwise) if isinstance(test, Symbol) else then if test else otherwise
    )
