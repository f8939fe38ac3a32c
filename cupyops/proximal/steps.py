"""An expression as a flat list of the public calls that made it, and back."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cupyops.proximal import compatibility, numpy_like, operators, transforms
from cupyops.proximal.calls import parsed
from cupyops.proximal.expression import (
    Call,
    Coefficient,
    Constant,
    LinOp,
    Variable,
    origin_of,
    parts_of,
)


def _own_operator(x: LinOp, *definition: Any) -> LinOp:
    return operators.LinOpFactory(x.shape, *definition)(x)


_FUNCTIONS: dict[str, Callable[..., LinOp]] = {
    "negate": operator.neg,
    "subtract": operator.sub,
    "divide": operator.truediv,
    "LinOpFactory": _own_operator,
    "linear_part": compatibility.linear_part_of,
    **{
        name: getattr(numpy_like, name)
        for name in ("broadcast_to", "indexed", "matmul", "pad", "sparse_product", "sum_along")
    },
    **{
        name: getattr(transforms, name)
        for name in ("conj", "fft", "ifft", "imag", "real", "wavelet")
    },
    **{
        name: getattr(operators, name)
        for name in (
            *("conv", "conv_nofft", "grad", "hstack", "mul_color", "mul_elemwise"),
            *("pxwise_matrixmult", "reshape", "resize", "subsample", "sum", "transpose"),
            *("project", "uneven_subsample", "vstack", "warp"),
        )
    },
}


def recorded(expression: LinOp) -> list[Call]:
    """Return the calls in order. An argument `{"step": i}` is the result of call i, and a
    last one `{"keywords": ...}` holds the call's keywords.

    Variables and constants stay objects, so that all in one pickle that shared one still do.
    """
    parts = [part for part in parts_of(expression) if not isinstance(part, Variable | Constant)]
    numbers = {part: i for i, part in enumerate(parts)}
    return [tuple(plain(each, numbers) for each in origin_of(part).call) for part in parts]


def replayed(calls: Sequence[Call]) -> LinOp:
    """Return the result of the last call."""
    return results_of(calls)[-1]  # type: ignore[no-any-return]


def results_of(calls: Sequence[Call], given: Sequence[Any] = ()) -> list[Any]:
    """Return the result of each call, after those that are `given` as the first steps."""
    results = [*given]
    for name, arguments, keywords in map(parsed, calls):
        results.append(_FUNCTIONS[name](*resolved(arguments, results), **keywords))
    return results


def plain(argument: Any, numbers: Mapping[Any, int]) -> Any:
    """Return an argument as plain data, given the step of each expression or coefficient."""
    if isinstance(argument, list):
        return [plain(each, numbers) for each in argument]
    if isinstance(argument, LinOp | Coefficient) and argument in numbers:
        return {"step": numbers[argument]}
    return argument.stored if isinstance(argument, Coefficient) else argument


def resolved(argument: Any, results: Sequence[Any]) -> Any:
    """Return the inverse of `plain`."""
    if isinstance(argument, list):
        return [resolved(each, results) for each in argument]
    return results[argument["step"]] if type(argument) is dict else argument
