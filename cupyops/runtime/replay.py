"""Turns a trace into a Python function with no loops and no calls but the deferred ones."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from cupyops.runtime.symbols import Symbol, Trace, symbols_in

_SYMBOL = re.compile(r"\bv\d+\b")
_LONGEST_INLINED = 200  # characters, which keeps an expression within the parser's depth


def as_function(
    trace: Trace, result: Any, parameters: str, failed: Callable[[int], Any]
) -> Callable[..., Any]:
    """End a trace. Return a function that builds `result` anew, or that gives `failed(i)` if the
    trace's condition i does not hold for its arguments."""
    trace.is_over = True
    # Nothing is computed until it is needed, so a call that fails wastes little.
    lines: dict[str, str] = {}
    for i, (symbol, truth) in enumerate(trace.conditions.values()):
        _compute(symbol, lines)
        test = f"not {symbol.name}" if truth else symbol.name
        lines[f"condition {i}"] = f"if {test}: return {trace.code_of(failed(i))}"
    for symbol in symbols_in(result):
        _compute(symbol, lines)
    lines["result"] = f"return {trace.code_of(result)}"
    source = "\n    ".join([f"def replay({parameters}):", *_statements(lines)])
    defined: dict[str, Any] = {}
    exec(source, dict(trace.constants), defined)
    return defined["replay"]  # type: ignore[no-any-return]


def _compute(symbol: Symbol, lines: dict[str, str]) -> None:
    """Add the expressions for a symbol and for all that it needs, unless they are there."""
    pending = [symbol]
    while pending:
        if missing := [each for each in pending[-1].needs if each.name not in lines]:
            pending += reversed(missing)
        else:
            lines.setdefault(pending[-1].name, pending.pop().code)


def _statements(lines: dict[str, str]) -> list[str]:
    """Write the lines out. An expression with one use goes where it is used, which is faster."""
    uses = Counter(_SYMBOL.findall(" ".join(lines.values())))
    inlined: dict[str, str] = {}
    statements = []
    for name, line in lines.items():
        code = _SYMBOL.sub(lambda match: inlined.get(match[0], match[0]), line)
        if uses[name] == 1 and len(code) <= _LONGEST_INLINED:
            inlined[name] = f"({code})"
        else:
            statements.append(f"{name} = {code}" if uses[name] else code)
    return statements
