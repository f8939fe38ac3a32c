"""Checks of arguments. Each error names the argument, what came and what is allowed."""

import inspect
import sys
import warnings
from collections.abc import Sequence
from numbers import Real

import numpy as np

from cupyops.runtime.spec import FLOAT_TYPES, INTEGER_TYPES, Spec
from cupyops.runtime.symbols import to_float

LARGEST = sys.float_info.max  # as a bound, it admits every finite number

# The packages whose frames lie between a user's call and a warning.
_PASSED_OVER = ("cupyops", "torch", "jax", "numpy")


def image_type(name: str, image: Spec, labels: str = "") -> None:
    """Refuse a type that is no image's. `labels` names an option that admits any integers."""
    if image.dtype in FLOAT_TYPES + INTEGER_TYPES:
        return
    advice = "Convert it to float32"
    if labels and image.dtype.startswith(("bool", "int", "uint")):
        advice = f"{advice}, unless it holds labels, which need {labels}"
    if image.dtype.startswith("complex"):
        advice = "Convert it to its magnitude, or to its real and imaginary parts, in float32"
    allowed = ", ".join(FLOAT_TYPES + INTEGER_TYPES)
    raise TypeError(f"{name} has type {image.dtype}. {advice}; the image types are {allowed}.")


def real_type(name: str, dtype: np.dtype) -> None:
    """Refuse truth values and complex numbers."""
    if dtype.kind in "bc":
        raise TypeError(f"{name} has type {dtype}, but it must hold real numbers.")


def choice(name: str, value: object, allowed: Sequence[object]) -> None:
    if not isinstance(value, str | Real) or value not in allowed:
        options = ", ".join(map(repr, allowed))
        raise ValueError(f"{name}={value!r} is not one of {options}.")


def flag(name: str, value: object) -> bool:
    choice(name, bool(value) if isinstance(value, np.bool_) else value, (False, True))
    return bool(value)


def number(name: str, value: object, lowest: float, highest: float) -> float:
    """Return `value` as a float, or refuse it unless it is a number in the given range."""
    if isinstance(value, Real) and lowest <= to_float(value) <= highest:
        return to_float(value)
    allowed = f"between {lowest:g} and {highest:g}"
    if isinstance(value, Real):
        raise ValueError(f"{name}={value!r} must lie {allowed}.")
    advice = f"Pass one {allowed}"
    if set(getattr(value, "shape", [0])) <= {1}:
        advice = "Convert an array of one element with float()"
    raise TypeError(
        f"{name} must be a Python or NumPy number, not {type(value).__name__}. {advice}."
    )


def one_number_each(name: str, shapes: Sequence[Sequence[int]]) -> None:
    """Refuse a list whose items, of these shapes, are not single numbers."""
    if any(n != 1 for shape in shapes for n in shape):
        given = [tuple(shape) for shape in shapes]
        raise ValueError(f"{name} holds items of shapes {given}, but each must be one number.")


def not_of_front_end(name: str, value: object, wanted: str, function: str) -> TypeError:
    """Return the error for an image that an adapter cannot take."""
    advice = f"For other arrays, use cupyops.{function}"
    if isinstance(value, list | tuple):
        advice = "Stack images of one shape into a batch, and pass others in separate calls"
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}. {advice}.")


def warn(*messages: str) -> None:
    """Warn at the user's line, which is the nearest one outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSED_OVER:
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, stacklevel=level)
