"""Every elementwise operation: its NumPy function, its CUDA text and its derivative."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Operation(NamedTuple):
    """An elementwise operation in its three forms.

    `cuda` is an expression in a, b and c, or None for one of C's own signs.

    `derivative` takes the result's upstream gradient u, the result y and the operands, as nodes. It
    gives each operand's gradient. `instructions` is the cost in float32, for the planners.
    """

    numpy: Callable[..., Any]
    cuda: str | None
    derivative: Callable[..., tuple[Any, ...]]
    instructions: float = 1


def _either(test: Any, u: Any) -> tuple[Any, Any]:
    """Give the gradient to the first of two operands where `test` holds, and else to the second."""
    return test.choose(u, 0), test.choose(0, u)


# `larger` and `smaller` let a NaN through. Inline PTX would keep the loads around it narrow.
OPERATIONS = {
    "sum": Operation(operator.add, None, lambda u, y, a, b: (u, u), 0.7),
    "difference": Operation(operator.sub, None, lambda u, y, a, b: (u, -u), 0.7),
    "product": Operation(operator.mul, None, lambda u, y, a, b: (b * u, a * u), 0.7),
    "quotient": Operation(operator.truediv, None, lambda u, y, a, b: (u / b, -u * y / b), 10),
    "negation": Operation(operator.neg, None, lambda u, y, a: (-u,), 0),
    "square": Operation(np.square, "a * a", lambda u, y, a: (2 * a * u,), 0.5),
    "magnitude": Operation(abs, "fabs(a)", lambda u, y, a: ((a < 0).choose(-u, u),), 0),
    "root": Operation(np.sqrt, "sqrt(a)", lambda u, y, a: (u / (2 * y),), 3),
    "inverse_root": Operation(
        lambda a: 1 / np.sqrt(a), "rsqrt(a)", lambda u, y, a: (-u * y / (2 * a),)
    ),
    "logarithm": Operation(np.log, "log(a)", lambda u, y, a: (u / a,), 3),
    "exponential": Operation(np.exp, "exp(a)", lambda u, y, a: (y * u,), 3),
    "larger": Operation(
        np.maximum, "a < b || b != b ? b : a", lambda u, y, a, b: _either(b < a, u)
    ),
    "smaller": Operation(
        np.minimum, "b < a || b != b ? b : a", lambda u, y, a, b: _either(a < b, u)
    ),
    "is_less": Operation(operator.lt, "a < b", lambda u, y, a, b: (0, 0), 0.5),
    "is_at_most": Operation(operator.le, "a <= b", lambda u, y, a, b: (0, 0), 0.5),
    "choice": Operation(np.where, "a != 0 ? b : c", lambda u, y, a, b, c: (0, *_either(a, u)), 0.5),
}
