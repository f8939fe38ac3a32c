"""The norms of a problem's operators, where a bound is missing or may be too high."""

from collections.abc import Sequence
from math import isfinite, sqrt

import numpy as np

from cupyops.proximal.expression import Variable
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Term, adjoint
from cupyops.proximal.solvers.pack import Pack

_POWER_ITERATIONS = 60
_MARGIN = 1.05  # since power iteration comes from below


def bounds_of(term: Term, machine: Machine) -> dict[Variable, float]:
    """On the norm of the term's operator from each variable that it depends on."""
    bounds = {
        v: bound if isfinite(bound) else _MARGIN * estimate([term], [v], machine)
        for v, bound in term.bounds.items()
    }
    return {v: bound for v, bound in bounds.items() if bound}


def estimate(terms: Sequence[Term], variables: Sequence[Variable], machine: Machine) -> float:
    """The norm of the stacked operators, from below."""
    layout = Pack("x", {v: v.shape for v in variables})
    images = [(term, term.linear(layout.nodes)) for term in terms]
    gram = machine.compile("gram", layout.joined(adjoint(images, variables)), layout.leaf)
    x, length = machine.noise(layout.size, np.random.default_rng(0)), 0.0
    for _ in range(_POWER_ITERATIONS):
        x = gram(x)
        if not (length := float(np.linalg.norm(x.astype("float64")))):
            break
        x = machine.put(x / length)
    if not isfinite(length):
        raise ValueError(f"An operator in {terms[0].fn!r} gives NaN or infinity on finite input.")
    return sqrt(length)
