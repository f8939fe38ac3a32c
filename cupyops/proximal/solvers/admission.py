"""Refuses, before a solve starts, the numbers that it could only turn into NaN."""

from math import inf, isnan

import numpy as np

from cupyops.proximal.data import Data
from cupyops.proximal.expression import summary
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model, Term

_MAY_BE_INFINITE = ("lower", "upper", "delta")


def check(model: Model, machine: Machine) -> None:
    """Raise a `ValueError` that names the term and the number. An array is read only once."""
    most = float(np.finfo(machine.dtype).max)
    for term in model.terms:
        term.fn._terms.check_range(machine.dtype)
        for array in term.data:
            if (fault := _fault(array, machine.dtype)) and not _is_dropped(array, term, machine):
                name = "constant" if array.name == "value" else array.name
                raise ValueError(f"In {term.fn!r}, the {name} {summary(array)} holds {fault}.")
        for bound in term.bounds.values():
            if most**0.5 < bound < inf and not term.has_callback:
                raise ValueError(
                    f"In {term.fn!r}, the operator's gain of {bound:g} overflows {machine.dtype} "
                    "when it is squared. Change the problem's units."
                )


def _fault(array: Data, dtype: str) -> str | None:
    sizes = [abs(each) for each in array.extremes] if array.array.size else [0]
    advice = "Where data is missing, give it a weight of 0 in a function such as weighted_norm1"
    if any(map(isnan, sizes)):
        return f"NaN. {advice}"
    if array.name in _MAY_BE_INFINITE or max(sizes) <= float(np.finfo(dtype).max):
        return None
    return f"infinity. {advice}" if inf in sizes else f"{max(sizes):g}, which overflows {dtype}"


def _is_dropped(array: Data, term: Term, machine: Machine) -> bool:
    """Whether all of the array's faults lie under weights of 0."""
    reached = {"value": term.offset, "b": term.shift}.get(array.name)
    if not (term.fn._weight and reached):
        return False
    machine.refresh()
    return bool(np.isfinite(machine.value_of(reached)).all())
