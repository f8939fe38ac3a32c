"""The arrays that a user gives for the variables: a solve's start, or their gradients."""

from collections.abc import Callable

import numpy as np

from cupyops.proximal.arrays import as_pairs, lazy_array, number_array
from cupyops.proximal.expression import Variable, holds_complex
from cupyops.proximal.solvers.model import Model
from cupyops.runtime import arrays as interchange
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.gpu import working_on

Values = dict[Variable, Array]

# From a variable, what errors call its array, and that array, to the array as its node holds it.
Reader = Callable[[Variable, str, ArrayLike], Array]


def in_memory(variable: Variable, name: str, value: ArrayLike) -> Array:
    """Check a variable's array, and return it as its node holds it."""
    array = number_array(name, value, holds_complex(variable))
    with working_on(interchange.device_of(array)):
        check(variable, name, array)
    return as_pairs(array) if holds_complex(variable) else array


def first_values(
    model: Model, x0: ArrayLike, is_warm: bool = False, read: Reader = in_memory
) -> Values:
    """Return a solve's start: `x0`, or else the values of a warm start, or else each `initval`."""
    named = {}
    for v in model.visible:
        if v.initval is not None:
            named[v] = f"The initval of {v!r}", _spread_over(v, v.initval)
    for v in model.variables:
        if is_warm and v.value is not None:
            named[v] = f"The value of {v!r}", v.value
    if x0 is not None:
        named |= _named(model, "x0", x0)
    return {v: read(v, name, value) for v, (name, value) in named.items()}


def for_each_variable(model: Model, name: str, given: ArrayLike) -> Values:
    """Return the arrays in an argument like `x0`."""
    return {v: in_memory(v, *pair) for v, pair in _named(model, name, given).items()}


def _named(model: Model, name: str, given: ArrayLike) -> dict[Variable, tuple[str, ArrayLike]]:
    """Return what errors call each variable's array in an argument like `x0`, and that array."""
    variables = model.visible
    if len(variables) == 1:
        return {variables[0]: (name, given)}
    if not isinstance(given, list | tuple) or len(given) != len(variables):
        shapes = [v.shape for v in variables]
        raise ValueError(f"{name} must be a list of arrays of the variables' shapes {shapes}.")
    return {v: (f"{name}[{i}]", given[i]) for i, v in enumerate(variables)}


def check(variable: Variable, name: str, array: Array) -> None:
    """Refuse an array that does not have the variable's shape, or is not finite."""
    if array.shape != variable.shape:
        raise ValueError(f"{name} has shape {array.shape}, but the variable has {variable.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity, but it must be finite.")


def _spread_over(variable: Variable, initval: ArrayLike) -> Array:
    """Give a number or a flat array the variable's shape."""
    array = lazy_array("initval", initval)
    if not array.ndim:
        return np.broadcast_to(array, variable.shape)
    return array.reshape(variable.shape) if array.shape == (variable.size,) else array
