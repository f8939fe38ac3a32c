"""Solves H d = g for the correction d of a least-squares step, without waiting for the device."""

from collections.abc import Callable, Mapping
from math import ceil, sqrt
from typing import Any

import numpy as np

from cupyops.proximal.expression import Variable
from cupyops.proximal.functions.graphs import plus, times
from cupyops.proximal.nodes.arithmetic import difference, mapped, number, quotient
from cupyops.proximal.nodes.indexing import sliced
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.nodes.pointwise import total
from cupyops.proximal.nodes.sums import sums
from cupyops.proximal.solvers import bases
from cupyops.proximal.solvers.machine import Machine, Numbers
from cupyops.proximal.solvers.model import Unknowns
from cupyops.proximal.solvers.pack import Pack

Hessian = Callable[[Unknowns], Unknowns]

# H gets this many roundings of its norm on its diagonal, so that where it is singular, or nearly,
# the rounding of g is not blown up.
_DAMPING = 10

# Steps of conjugate gradients in a solve, and the share of g that they should leave.
_FIRST_COUNT, _MOST_COUNT, _COUNT_FACTOR = 3, 200, 1.5
_LEAST_LEFT, _MOST_LEFT = 0.03, 0.2


class Solver:
    def restart(self) -> None:
        """Forget the last solve."""

    def prepare(self) -> None:
        """Take up a change of H."""

    def review(self) -> None:
        """At a check, which may wait for the device."""

    def solve(self, g: Any) -> Any:
        raise NotImplementedError

    def describe(self, names: Mapping[Variable, str]) -> str:
        raise NotImplementedError


def solver_for(machine: Machine, layout: Pack, hessian: Hessian, numbers: Numbers) -> Solver:
    """Each variable's "step" among the numbers is about the inverse of H's norm there."""
    root = layout.joined(hessian(layout.nodes))
    product = machine.compile("hessian", root, layout.leaf, numbers.leaf)

    def operator(p: Any) -> Any:
        return product(p, numbers.array)

    if found := bases.find(machine, layout, operator):
        return Direct(machine, layout, operator, found)
    return ConjugateGradients(machine, layout, hessian, numbers)


class Direct(Solver):
    """H's diagonal is its image of the array whose transform is all ones."""

    def __init__(
        self,
        machine: Machine,
        layout: Pack,
        operator: Callable[[Any], Any],
        found: Mapping[Variable, bases.Basis],
    ) -> None:
        self._machine, self._layout, self._operator, self._bases = machine, layout, operator, found
        self._ones = self._filtered(machine.zeros(layout.size), lambda _, zeros: zeros + 1)

    def prepare(self) -> None:
        image, self._inverses = self._operator(self._ones), {}
        rounding = _DAMPING * self._machine.epsilon
        for v, basis in self._bases.items():
            diagonal = self._transformed(image, v).real
            noise = diagonal.max() * (rounding if basis.dims else 0)
            self._inverses[v] = np.where(diagonal > noise, 1 / (diagonal + noise), 0)

    def solve(self, g: Any) -> Any:
        return self._filtered(g, lambda v, transformed: transformed * self._inverses[v])

    def describe(self, names: Mapping[Variable, str]) -> str:
        return "diagonal " + ", and ".join(f"for {names[v]} in {b}" for v, b in self._bases.items())

    def _transformed(self, flat: Any, v: Variable) -> Any:
        return self._bases[v].forward(self._machine.put(self._layout.view(flat, v)))

    def _filtered(self, flat: Any, change: Callable[[Variable, Any], Any]) -> Any:
        parts = [
            basis.inverse(change(v, self._transformed(flat, v)), v.shape).reshape(-1)
            for v, basis in self._bases.items()
        ]
        return self._machine.put(np.concatenate(parts) if parts[1:] else parts[0])


class ConjugateGradients(Solver):
    """A fixed number of steps, which a check raises or lowers. They start from a correction of 0,
    which is from the present x, and are preconditioned by each variable's "step"."""

    def __init__(self, machine: Machine, layout: Pack, hessian: Hessian, numbers: Numbers) -> None:
        self._machine, self._size, self._numbers = machine, layout.size, numbers
        variables = list(layout.shapes)
        self._steps = {v: numbers.node(("step", v)) for v in variables}
        vectors = {(name, v): v.shape for name in "drp" for v in variables}
        self._search = search = Pack("search", {**vectors, "energy": (), "first": ()})

        g = layout.nodes
        scaled = self._scaled(g)
        energy = _dot(g, scaled)
        first = self._step(hessian, {}, g, scaled, energy, energy)
        self._first = machine.compile("search", first, layout.leaf, numbers.leaf)
        d, r, p = ({v: search.nodes[name, v] for v in variables} for name in "drp")
        following = self._step(hessian, d, r, p, search.nodes["energy"], search.nodes["first"])
        self._next = machine.compile("search", following, search.leaf, numbers.leaf)

    def restart(self) -> None:
        self._count = _FIRST_COUNT

    def solve(self, g: Any) -> Any:
        search = self._first(g, self._numbers.array)
        for _ in range(self._count - 1):
            search = self._next(search, self._numbers.array)
        self._energies = search[-2:].copy()
        return search[: self._size]

    def review(self) -> None:
        last, first = self._machine.read(self._energies)
        left = sqrt(last / first) if first > 0 else 0
        if left > _MOST_LEFT:
            self._count = min(ceil(self._count * _COUNT_FACTOR), _MOST_COUNT)
        elif left < _LEAST_LEFT:
            self._count = max(int(self._count / _COUNT_FACTOR), 1)

    def describe(self, names: Mapping[Variable, str]) -> str:
        return f"by conjugate gradients, with {self._count} steps an iteration"

    def _scaled(self, r: Unknowns) -> Unknowns:
        return {v: times(self._steps[v], node) for v, node in r.items()}

    def _step(
        self, hessian: Hessian, d: Unknowns, r: Unknowns, p: Unknowns, energy: Node, first: Node
    ) -> Node:
        """The correction d, the residual r, the direction p, and r's preconditioned square."""
        rounding = number("damping", _DAMPING * self._machine.epsilon)
        image = {
            v: plus(node, times(mapped("damping", quotient, rounding, self._steps[v]), p[v]))
            for v, node in hessian(p).items()
        }
        length = mapped("length", quotient, energy, _dot(p, image))
        r = {v: difference(r[v], times(length, image[v])) for v in r}
        scaled = self._scaled(r)
        left = _dot(r, scaled)
        kept = mapped("kept", quotient, left, energy)
        state: dict[Any, Node] = {"energy": left, "first": first}
        for v in r:
            state["d", v] = plus(times(length, p[v]), d.get(v))
            state["r", v] = r[v]
            state["p", v] = plus(scaled[v], times(kept, p[v]))
        return self._search.joined(state)


def _dot(a: Unknowns, b: Unknowns) -> Node:
    each = sums([times(a[v], b[v]) for v in a])
    return total([sliced(each, (), i) for i in range(len(a))])
