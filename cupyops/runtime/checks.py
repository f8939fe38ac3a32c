"""Checks of arguments. Each error names the argument, what came and what is allowed."""

import sys
from collections.abc import Sequence
from numbers import Real

import numpy as np

from cupyops.runtime.spec import FLOAT_TYPES, INTEGER_TYPES, Spec

LARGEST = sys.float_info.max  # as a bound, it admits every finite number


def image_type(name: str, image: Spec) -> None:
    if image.dtype in FLOAT_TYPES + INTEGER_TYPES:
        return
    advice = "Convert it to float32"
    if image.dtype.startswith("complex"):
        advice = "Convert it to its magnitude, or to its real and imaginary parts, in float32"
    allowed = ", ".join(FLOAT_TYPES + INTEGER_TYPES)
    raise TypeError(f"{name} has type {image.dtype}. {advice}; the image types are {allowed}.")


def choice(name: str, value: object, allowed: Sequence[object]) -> None:
    if not isinstance(value, str | Real) or value not in allowed:
        options = ", ".join(map(repr, allowed))
        raise ValueError(f"{name}={value!r} is not one of {options}.")


def flag(name: str, value: object) -> bool:
    choice(name, bool(value) if isinstance(value, np.bool_) else value, (False, True))
    return bool(value)


def number(name: str, value: object, lowest: float, highest: float) -> float:
    """`value` as a float, if it is a number in the given range."""
    if not isinstance(value, Real):
        raise TypeError(
            f"{name} must be a Python or NumPy number, not {type(value).__name__}. "
            "Convert an array of one element with float()."
        )
    if not lowest <= float(value) <= highest:
        raise ValueError(f"{name}={value!r} must lie between {lowest:g} and {highest:g}.")
    return float(value)


def one_number_each(name: str, shapes: Sequence[Sequence[int]]) -> None:
    """`shapes` are those of the items in a list."""
    if any(n != 1 for shape in shapes for n in shape):
        given = [tuple(shape) for shape in shapes]
        raise ValueError(f"{name} holds items of shapes {given}, but each must be one number.")
