"""A function's parameters, and what is kept of their present values."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph import pairs
from cupyops.compiler.graph.known import Given, Known, first_gpu, fixed, sources_of, versions_of
from cupyops.compiler.graph.node import Operand
from cupyops.compiler.program import evaluated
from cupyops.proximal.expression import (
    Coefficient,
    ExpressionLike,
    LinOp,
    as_expression,
    coefficients,
)
from cupyops.proximal.shapes import check_broadcasts
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu, working_on

# A float, or else an array or a `Constant`.
Parameter = float | Coefficient

NUMBERS = {"alpha": 1, "beta": 1, "gamma": 0, "d": 0}  # with their defaults

SHIFTS = "b", "c"  # the only ones that may be complex

_WHEN_ABSENT = {"beta": 1, "b": 0, "c": 0, "gamma": 0}
_STEEPEST = 1e150

_Kept = TypeVar("_Kept")


class Parameters:
    def __init__(self, given: Mapping[str, Parameter]) -> None:
        self.given = given
        self.coefficients = [each for each in given.values() if isinstance(each, Coefficient)]
        self._sources = sources_of(each.leaf for each in self.coefficients)
        self._versions: list[int] | None = None
        self._kept: dict[Hashable, Any] = {}

    @property
    def device(self) -> Gpu | None:
        return first_gpu(source.home for source in self._sources)

    @property
    def is_live(self) -> bool:
        return any(each.leaf.is_live for each in self.coefficients)

    @property
    def is_lazy(self) -> bool:
        return any(source.lazy for source in self._sources)

    def lowest(self, name: str) -> float:
        return extremes(self.given[name])[0]

    def array(self, name: str) -> Array:
        parameter = self.given[name]
        return np.array(parameter) if isinstance(parameter, float) else parameter.array

    @property
    def is_complex(self) -> bool:
        return any(each.is_complex for each in self.coefficients)

    def keep(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        """Return what `make` gave for this key, unless a `Constant` has been replaced since."""
        if (versions := versions_of(self._sources)) != self._versions:
            self._kept, self._versions = {}, versions
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]  # type: ignore[no-any-return]

    def operands(
        self, device: Gpu | None, dtype: str | None, for_pairs: bool = False
    ) -> dict[str, Operand]:
        """Return all but `d` as numbers and arrays, or with no type as numbers and leaves. One that
        is absent is an integer."""

        def operand(name: str, parameter: Parameter) -> Operand:
            if name == "alpha" and not self.lowest(name):
                return 0
            if name in _WHEN_ABSENT and _is_always(parameter, _WHEN_ABSENT[name]):
                return _WHEN_ABSENT[name]
            if for_pairs and (name in SHIFTS or isinstance(parameter, Coefficient)):
                leaf = self.keep(("pairs", name), partial(_for_pairs, name, parameter))
            elif isinstance(parameter, Coefficient):
                leaf = parameter.leaf
            else:
                return parameter
            if dtype and name in NUMBERS:
                return self.lowest(name)
            return leaf.on(device, dtype) if dtype else leaf

        return {name: operand(name, each) for name, each in self.given.items() if name != "d"}

    def check_numbers(self, lowest_alpha: float) -> None:
        lowest = {"alpha": lowest_alpha, "gamma": 0}
        for name in NUMBERS:
            checks.number(
                name, self.lowest(name), lowest.get(name, -checks.LARGEST), checks.LARGEST
            )
        if not (beta := self.lowest("beta")):
            raise ValueError("beta=0 leaves f without an argument. To drop f, pass alpha=0.")
        if not 1 / _STEEPEST <= abs(beta) <= _STEEPEST:
            raise ValueError(
                f"beta={beta:g} must lie between {1 / _STEEPEST:g} and {_STEEPEST:g} in size, "
                "since a proximal step needs its square. Change the problem's units."
            )

    def check_range(self, dtype: str) -> None:
        """Refuse numbers whose products in a proximal step the type cannot hold."""
        alpha, beta, gamma = map(self.lowest, ("alpha", "beta", "gamma"))
        most, square = float(np.finfo(dtype).max), beta**2
        if max(square, 1 / square, abs(alpha) * max(square, 1), 2 * gamma) > most:
            raise ValueError(
                f"alpha={alpha:g}, beta={beta:g} and gamma={gamma:g} overflow {dtype} in a "
                "proximal step. Change the problem's units, or work in a wider type."
            )


def number(name: str, value: ExpressionLike) -> Parameter:
    if not isinstance(value, LinOp):
        return checks.number(name, value, -checks.LARGEST, checks.LARGEST)
    if value.shape:
        raise ValueError(f"{name} has shape {value.shape}, but it must be one number, of shape ().")
    return coefficients(name, value)


def array(name: str, value: ExpressionLike, shape: Shape) -> Parameter:
    """Return a parameter with a number for each element of that shape."""
    found = coefficients(name, value, name in SHIFTS)
    check_broadcasts(name, found.shape, shape)
    is_number = not (found.shape or found.expression or found.leaf.device or found.is_complex)
    return float(found.leaf.array) if is_number else found


def stored(parameter: Parameter) -> ExpressionLike:
    """Return what a user would pass for it."""
    return parameter if isinstance(parameter, float) else parameter.stored


def sources(parameter: Parameter) -> tuple[Given, ...]:
    return () if isinstance(parameter, float) else parameter.leaf.sources


def extremes(parameter: Parameter) -> tuple[float, float]:
    return (parameter, parameter) if isinstance(parameter, float) else parameter.leaf.extremes


def inverse(divisor: ExpressionLike) -> ExpressionLike:
    return as_expression(1.0) / divisor if isinstance(divisor, LinOp) else 1 / divisor


def scaled(name: str, factor: Parameter, parameter: Parameter) -> Parameter:
    if _is_always(parameter, 0):
        return parameter
    if not isinstance(factor, float) or isinstance(stored(parameter), LinOp):
        return coefficients(name, stored(factor) * stored(parameter), name in SHIFTS)
    if isinstance(parameter, float):
        return factor * parameter
    with working_on(parameter.leaf.device):
        return replace(parameter, leaf=Given(name, factor * parameter.leaf.array.astype("float64")))


def _for_pairs(name: str, parameter: Parameter) -> Known:
    """Return a parameter as a leaf that broadcasts to pairs.

    A shift is a complex number for each pair. Any other parameter is the same for both parts.
    """
    if isinstance(parameter, float):
        return fixed(name, np.array([parameter, 0]))
    if parameter.is_complex:
        return parameter.leaf
    if name in SHIFTS:
        return evaluated(pairs.promoted(parameter.leaf), name)
    return pairs.for_pairs(parameter.leaf)


def _is_always(parameter: Parameter, number: int) -> bool:
    """Return whether it is that number everywhere, and cannot be replaced."""
    is_fixed = isinstance(parameter, float) or not parameter.expression
    return is_fixed and extremes(parameter) == (number, number)
