"""A function's parameters. Each is a float, or a `Coefficient` for an array or a `Constant`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.known import Given
from cupyops.proximal.expression import Coefficient, LinOp, coefficients
from cupyops.proximal.shapes import check_broadcasts
from cupyops.runtime import checks
from cupyops.runtime.gpu import working_on

Parameter = float | Coefficient

_STEEPEST = 1e150


def number(name: str, value: Any) -> Parameter:
    if not isinstance(value, LinOp):
        return checks.number(name, value, -checks.LARGEST, checks.LARGEST)
    if value.shape:
        raise ValueError(f"{name} has shape {value.shape}, but it must be one number, of shape ().")
    return coefficients(name, value)


def array(name: str, value: Any, shape: Shape) -> Parameter:
    """Return a parameter with a number for each element of that shape."""
    if type(value) is float:
        return value
    found = coefficients(name, value)
    check_broadcasts(name, found.shape, shape)
    is_plain = found.shape or found.expression or found.leaf.device
    return found if is_plain else float(found.leaf.array)


def stored(parameter: Parameter) -> Any:
    """Return what a user would pass for it."""
    return parameter if isinstance(parameter, float) else parameter.stored


def extremes(parameter: Parameter) -> tuple[float, float]:
    return (parameter, parameter) if isinstance(parameter, float) else parameter.leaf.extremes


def is_always(parameter: Parameter, number: int) -> bool:
    """Return whether it is that number everywhere, and cannot be replaced."""
    is_fixed = isinstance(parameter, float) or not parameter.expression
    return is_fixed and extremes(parameter) == (number, number)


def scaled(name: str, factor: Parameter, parameter: Parameter) -> Parameter:
    if is_always(parameter, 0):
        return parameter
    if isinstance(factor, float) and not isinstance(stored(parameter), LinOp):
        if isinstance(parameter, float):
            return factor * parameter
        with working_on(parameter.leaf.device):
            product = factor * parameter.leaf.array.astype("float64")
        return Coefficient(name, Given(name, product))
    return coefficients(name, stored(factor) * stored(parameter))


def check_numbers(numbers: Mapping[str, float], lowest_alpha: float) -> None:
    lowest = {"alpha": lowest_alpha, "gamma": 0}
    for name, value in numbers.items():
        checks.number(name, value, lowest.get(name, -checks.LARGEST), checks.LARGEST)
    if not (beta := numbers["beta"]):
        raise ValueError("beta=0 leaves f without an argument. To drop f, pass alpha=0.")
    if not 1 / _STEEPEST <= abs(beta) <= _STEEPEST:
        raise ValueError(
            f"beta={beta:g} must lie between {1 / _STEEPEST:g} and {_STEEPEST:g} in size, "
            "since a proximal step needs its square. Change the problem's units."
        )


def check_range(alpha: float, beta: float, gamma: float, dtype: str) -> None:
    """Refuse numbers whose products in a proximal step the type cannot hold."""
    most, square = float(np.finfo(dtype).max), beta**2
    if max(square, 1 / square, abs(alpha) * max(square, 1), 2 * gamma) > most:
        raise ValueError(
            f"alpha={alpha:g}, beta={beta:g} and gamma={gamma:g} overflow {dtype} in a proximal "
            "step. Change the problem's units, or work in a wider type."
        )
