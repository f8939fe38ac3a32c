"""Refuses, before a solve starts, the numbers that it could only turn into NaN."""

from math import inf, isnan

import numpy as np

from cupyops.compiler.graph.node import as_node, is_exactly
from cupyops.compiler.program import evaluated
from cupyops.proximal.functions import parameters
from cupyops.proximal.functions.base import check_values, parameters_of
from cupyops.proximal.solvers.model import Model, Term
from cupyops.runtime.gpu import Gpu

_MAY_BE_LARGE = ("lower", "upper", "delta", "radius", "d")


def check(model: Model, device: Gpu | None, dtype: str) -> None:
    """Raise a `ValueError` that names the term and the number. An array is read only once."""
    most = float(np.finfo(dtype).max)
    for term in model.terms:
        fn = term.fn
        check_values(fn, dtype)
        for name, given in (
            *[(c.name, c) for c in (*term.data, *term.coefficients)],
            *parameters_of(fn).given.items(),
        ):
            fault = _fault(name, parameters.extremes(given), dtype)
            if fault and not _is_dropped(name, term, device, dtype):
                text = f"{given:g}" if isinstance(given, float) else str(given)
                raise ValueError(f"In {fn!r}, the {name} {text} holds {fault}.")
        for bound in term.bounds(device).values():
            if most**0.5 < bound < inf and not term.has_callback:
                raise ValueError(
                    f"In {term.fn!r}, the operator's gain of {bound:g} overflows {dtype} "
                    "when it is squared. Change the problem's units."
                )


def _fault(name: str, extremes: tuple[float, float], dtype: str) -> str | None:
    sizes = [abs(each) for each in extremes]
    advice = "Where data is missing, give it a weight of 0 in a function such as weighted_norm1"
    if any(map(isnan, sizes)):
        return f"NaN. {advice}"
    if name in _MAY_BE_LARGE or max(sizes) <= float(np.finfo(dtype).max):
        return None
    return f"infinity. {advice}" if inf in sizes else f"{max(sizes):g}, which overflows {dtype}"


def _is_dropped(name: str, term: Term, device: Gpu | None, dtype: str) -> bool:
    """Return whether all of the faults in the data lie under weights of 0."""
    reached = {"constant": term.offset, "b": term.form.argument.offset}.get(name)
    if reached is None or is_exactly(term.form.weight, 1):
        return False
    values = evaluated(as_node(reached)).on(device, dtype)
    return bool(np.isfinite(values).all())
