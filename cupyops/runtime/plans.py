"""Plans that are made once for a class of calls, and then only filled in with a call's numbers."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cupyops.runtime import checks
from cupyops.runtime.operator import Pass
from cupyops.runtime.symbols import Symbol, Trace, symbols_in

_MOST_PLANS = 1024
_MOST_KINDS = 256
_MOST_CLASSES = 256  # of one kind

_Plan = TypeVar("_Plan")
_Result = TypeVar("_Result")

# An array as a front end has it: its shape, its strides, and then its type and all else.
Form = tuple[Any, ...]


def cached_plans(build: Callable[..., _Plan]) -> Callable[..., _Plan]:
    """Keep the plans of the latest calls, by `build`'s arguments."""
    cached = lru_cache(maxsize=_MOST_PLANS)(build)

    @wraps(build)
    def plan(*key: Any) -> _Plan:
        try:
            return cached(*key)
        except TypeError:
            pass  # Perhaps an option cannot be hashed. The checks have the better message for that.
        return build(*key)

    plan.cache_clear = cached.cache_clear  # type: ignore[attr-defined]
    return plan


def for_any_size(build: Callable[..., _Plan]) -> Callable[..., _Plan]:
    """Run `build(forms, options, *rest)` once for each class of calls, and replay it for the rest.

    Calls are of one kind if they differ only in sizes, strides and the numbers among the options.
    They are of one class if `build` also takes the same branches for them. Its plan may hold those
    numbers in tuples and `functools.partial` objects, which are built anew for each call.
    """
    # For each kind, the classes that have been met. A class is named by the conditions that failed
    # on the way to it: the first class is (), and (7,) is the next to try if its condition 7 fails.
    classes_of: Callable[..., dict[tuple[int, ...], Any]] = lru_cache(_MOST_KINDS)(lambda *_: {})

    @wraps(build)
    def plan(forms: Sequence[Form], options: Any, *rest: Any) -> _Plan:
        numbers: list[float] = []
        kinds = [(len(form[0]), form[2:]) for form in forms]
        try:
            classes = classes_of(_kind(options, numbers), *kinds, *rest)
        except TypeError:
            return build(forms, options, *rest)  # An option cannot be hashed.
        path: tuple[int, ...] = ()
        while True:
            if (replay := classes.get(path)) is None:
                build(forms, options, *rest)  # An error should speak of numbers, not of symbols.
                replay = classes[path] = _traced(build, forms, options, numbers, rest)
            outcome = replay(forms, numbers)
            if type(outcome) is not _Failed:
                break
            path += outcome
        if len(classes) > _MOST_CLASSES:
            classes_of.cache_clear()  # type: ignore[attr-defined]
        return outcome  # type: ignore[no-any-return]

    return plan


class _Failed(NamedTuple):
    condition: int


def _kind(option: Any, numbers: list[float]) -> Any:
    """Return an option with each number replaced by its type. The numbers go to `numbers`."""
    if type(option) in (int, float):
        numbers.append(option)
        return type(option)
    if isinstance(option, tuple):
        return tuple([_kind(each, numbers) for each in option])
    return _kind(option.item(), numbers) if _is_numpy_number(option) else option


def _is_numpy_number(option: Any) -> bool:
    return isinstance(option, np.number) and type(option.item()) in (int, float)


def _with_symbols(option: Any, symbols: Iterator[Symbol]) -> Any:
    if isinstance(option, tuple):
        items = [_with_symbols(each, symbols) for each in option]
        return getattr(option, "_make", tuple)(items)
    return next(symbols) if type(option) in (int, float) or _is_numpy_number(option) else option


def _traced(
    build: Callable[..., Any],
    forms: Sequence[Form],
    options: Any,
    numbers: Sequence[float],
    rest: Sequence[Any],
) -> Callable[[Sequence[Form], Sequence[float]], Any]:
    """Return a function of the forms and the numbers that gives `build`'s plan, or `_Failed`."""
    trace = Trace()

    def symbols(source: str, values: Sequence[Any]) -> tuple[Symbol, ...]:
        whole = trace.record(source, (), values)
        return tuple(whole[i] for i in range(len(values)))

    symbolic = [
        (symbols(f"forms[{i}][0]", shape), symbols(f"forms[{i}][1]", strides), *others)
        for i, (shape, strides, *others) in enumerate(forms)
    ]
    plan = build(symbolic, _with_symbols(options, iter(symbols("numbers", numbers))), *rest)
    trace.is_over = True

    # Nothing is computed until it is needed, so a class that fails wastes little.
    lines: dict[str, str] = {}
    for i, (symbol, truth) in enumerate(trace.conditions.values()):
        _compute(symbol, lines)
        test = f"not {symbol.name}" if truth else symbol.name
        lines[f"condition {i}"] = f"if {test}: return {trace.code_of(_Failed(i))}"
    for symbol in symbols_in(plan):
        _compute(symbol, lines)
    body = [*lines.values(), f"return {trace.code_of(plan)}"]
    defined: dict[str, Any] = {}
    exec("\n    ".join(["def replay(forms, numbers):", *body]), dict(trace.constants), defined)
    return defined["replay"]  # type: ignore[no-any-return]


def _compute(symbol: Symbol, lines: dict[str, str]) -> None:
    """Add the lines that compute a symbol and all that it needs, unless they are there."""
    if symbol.name not in lines:
        for each in symbol.needs:
            _compute(each, lines)
        lines[symbol.name] = f"{symbol.name} = {symbol.code}"


def with_warnings(step: Pass, run: Callable[..., _Result]) -> Callable[..., _Result]:
    """Make a plan warn of its pass's doubts at each call. A plan with none costs nothing more."""
    return partial(_warn_and_run, tuple(step.doubts), run) if step.doubts else run


def _warn_and_run(doubts: Sequence[str], run: Callable[..., _Result], *arguments: Any) -> _Result:
    checks.warn(*doubts)
    return run(*arguments)
