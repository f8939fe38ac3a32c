"""Plans that are made once for a class of calls, and then only filled in with a call's numbers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial, wraps
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cupyops.runtime import checks
from cupyops.runtime.operator import Pass
from cupyops.runtime.replay import as_function
from cupyops.runtime.symbols import Trace

_MOST_PLANS = 1024
_MOST_KINDS = 256
_MOST_CLASSES = 256  # of one kind

_Plan = TypeVar("_Plan")
_Result = TypeVar("_Result")

# An array as a front end has it: its shape, its strides, and then its type and all else.
Form = tuple[Any, ...]

# Gives the plan for a call's sizes, strides and options' numbers, or else `Failed`.
Replay = Callable[[Sequence[float]], Any]

# The types of option that may change within a class, and what a planner gets for each.
_NUMBERS: dict[type, type] = {int: int, float: float, np.float32: float, np.float64: float}
_NUMBERS |= {np.dtype(code).type: int for code in np.typecodes["AllInteger"]}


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

    return plan


def for_any_size(build: Callable[..., _Plan]) -> Callable[..., _Plan]:
    """Run `build(forms, options, *rest)` once for each class of calls, and replay it for the rest.

    Calls are of one kind if they differ only in sizes, strides and the numbers among the options.
    They are of one class if `build` also takes the same branches for them. Its plan may hold those
    numbers in tuples and `functools.partial` objects, which are built anew for each call.
    """
    kinds: dict[tuple[Any, ...], _Kind] = {}

    @wraps(build)
    def plan(forms: Sequence[Form], options: Any, *rest: Any) -> _Plan:
        numbers: list[float] = []
        kind = [rest]
        for form in forms:
            numbers += form[0]
            numbers += form[1]
            kind.append((len(numbers), form[2:]))
        key = (_kind(options, numbers), *kind)
        try:
            classes = kinds.get(key)
        except TypeError:
            return build(forms, options, *rest)  # An option cannot be hashed.
        if classes is None or not classes.admits(numbers):
            if len(kinds) >= _MOST_KINDS:
                kinds.clear()
            classes = kinds[key] = _Kind(numbers, classes)
        outcome = classes.latest(numbers)
        if type(outcome) is Failed:
            trace = partial(_traced, build, forms, options, rest, numbers, classes.fixed)
            outcome = classes.search(numbers, trace)
        return outcome  # type: ignore[no-any-return]

    return plan


class Failed(NamedTuple):
    condition: int


class Classes:
    """The replays of one planner, each for its class of calls."""

    def __init__(self) -> None:
        self.latest: Replay = lambda numbers: Failed(0)
        # Each is under the conditions that fail on the way to it. The first is at (), and the one
        # at (7,) is the next to try if its condition 7 fails.
        self._replays: dict[tuple[int, ...], Replay] = {}

    def search(self, numbers: Sequence[float], trace: Callable[[], Replay]) -> Any:
        """Return the plan of the class that holds for these numbers. Trace it if it is new."""
        if len(self._replays) >= _MOST_CLASSES:
            self._replays.clear()
        path: tuple[int, ...] = ()
        while True:
            replay = self._replays.get(path) or self._replays.setdefault(path, trace())
            if type(outcome := replay(numbers)) is not Failed:
                self.latest = replay
                return outcome
            path += outcome


class _Kind(Classes):
    """The classes of one kind.

    A number that has never changed is `fixed`: it is no symbol, so no call computes again what
    follows from it. When one does change, the kind starts anew with fewer fixed numbers.
    """

    def __init__(self, numbers: Sequence[float], earlier: "_Kind | None") -> None:
        super().__init__()
        before: dict[int, float] = earlier.fixed if earlier else dict(enumerate(numbers))
        self.fixed: dict[int, float] = {
            place: value for place, value in before.items() if numbers[place] == value
        }
        self._pick = itemgetter(*self.fixed) if self.fixed else len
        self._picked = self._pick(numbers)

    def admits(self, numbers: Sequence[float]) -> bool:
        return self._pick(numbers) == self._picked  # type: ignore[no-any-return]


def _kind(options: tuple[Any, ...], numbers: list[float]) -> tuple[Any, ...]:
    """Return options with each number replaced by its type. The numbers go to `numbers`."""
    kinds = []
    for option in options:
        if (kind := type(option)) in _NUMBERS:
            numbers.append(_NUMBERS[kind](option))
            option = kind
        elif isinstance(option, tuple):
            option = _kind(option, numbers)
        kinds.append(option)
    return tuple(kinds)


def _with_numbers(option: Any, numbers: Iterator[Any]) -> Any:
    """Return an option with the next of `numbers` in place of each that `_kind` takes out."""
    if isinstance(option, tuple):
        return getattr(option, "_make", tuple)([_with_numbers(each, numbers) for each in option])
    return next(numbers) if type(option) in _NUMBERS else option


def _traced(
    build: Callable[..., Any],
    forms: Sequence[Form],
    options: Any,
    rest: Sequence[Any],
    numbers: Sequence[float],
    fixed: Mapping[int, float],
) -> Replay:
    build(forms, options, *rest)  # An error should speak of numbers, not of symbols.
    trace = Trace()
    given = trace.record("numbers", (), numbers)
    symbols = (fixed[i] if i in fixed else given[i] for i in range(len(numbers)))
    forms = [
        (tuple(islice(symbols, len(shape))), tuple(islice(symbols, len(shape))), *others)
        for shape, _, *others in forms
    ]
    plan = build(forms, _with_numbers(options, symbols), *rest)
    return as_function(trace, plan, "numbers", Failed)


def with_warnings(step: Pass, run: Callable[..., _Result]) -> Callable[..., _Result]:
    """Make a plan warn of its pass's doubts at each call. A plan with none costs nothing more."""
    return partial(_warn_and_run, tuple(step.doubts), run) if step.doubts else run


def _warn_and_run(doubts: Sequence[str], run: Callable[..., _Result], *arguments: Any) -> _Result:
    checks.warn(*doubts)
    return run(*arguments)
