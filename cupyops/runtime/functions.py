"""From a public function and its arguments to its operator, inputs and options."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, wraps
from operator import itemgetter
from typing import Any, TypeVar, get_type_hints

from cupyops.runtime.aliases import AnyOptions, ArrayLike, PublicFunction
from cupyops.runtime.operator import Operator

OPERATORS: dict[PublicFunction, Operator] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")


def implements(operator: Operator) -> Callable[[_Function], _Function]:
    """Mark a function of the array API as `operator`'s, so that `vjp` can find its description."""

    def register(function: _Function) -> _Function:
        OPERATORS[function] = operator
        return function

    return register


def adapted(
    function: PublicFunction,
    call: Callable[[Operator, Sequence[ArrayLike], AnyOptions], _Result],
    module: str,
    how: str,
) -> Callable[..., _Result]:
    """Return a function of the array API for an adapter, which runs `call(operator, inputs,
    options)`."""

    @wraps(function)
    def adapter(*args: Any, **kwargs: Any) -> _Result:
        return call(*split_arguments(function, args, kwargs))

    adapter.__module__ = module
    adapter.__doc__ = f"`cupyops.{function.__name__}` {how}. It takes the same arguments."
    return adapter


def split_arguments(
    function: PublicFunction, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Operator, Sequence[ArrayLike], AnyOptions]:
    """Return the operator to run, its inputs and its options, for a call of a public function."""
    operator = OPERATORS[function]
    if operator.split:
        return operator, *operator.split(*args, **kwargs)
    defaults, places, sequences = _places(function, len(args), *kwargs)
    given = [*args, *kwargs.values(), *defaults]
    for place in sequences:
        given[place] = frozen(given[place])
    optional, *ordered = places(given)
    count = len(operator.inputs)
    options = operator.options(*ordered[count:])
    if operator.tidy:
        options = operator.tidy(options)
    return *operator.on(ordered[:count], optional), options


@lru_cache(maxsize=256)
def _places(function: PublicFunction, positional: int, *keywords: str) -> tuple[Any, ...]:
    """Bind one form of call once, since that takes longer than a launch.

    Return the defaults, which follow the given arguments in a list; what picks the optional input,
    the others and the options from that list; and the places there of the options that are tuples.
    """
    operator, signature = OPERATORS[function], inspect.signature(function)
    by_keyword = {name: place for place, name in enumerate(keywords, positional)}
    places = dict(signature.bind(*range(positional), **by_keyword).arguments)
    optional = operator.optional.name if operator.optional else ""
    defaults = {optional: None} | operator.options._field_defaults
    missing = [name for name in defaults if name not in places]
    places |= {name: place for place, name in enumerate(missing, positional + len(keywords))}
    hints = get_type_hints(operator.options)
    return (
        [defaults[name] for name in missing],
        itemgetter(*[places[name] for name in (optional, *operator.inputs, *hints)]),
        [places[name] for name, hint in hints.items() if str(hint).startswith("tuple")],
    )


def frozen(option: Any) -> Any:
    """Return a list or an array of numbers as a tuple, so that it can be part of a plan's key."""
    if option is None or type(option) in (int, float):
        return option
    if isinstance(option, tuple | list):
        return tuple([each if type(each) is int else frozen(each) for each in option])
    # A tracer has no numbers to give, and the checks have the better message for that.
    with suppress(AttributeError, TypeError):
        return frozen(option.tolist())
    return option
