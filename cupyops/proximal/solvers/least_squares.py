"""Graphs that solve H d = g for the correction d of a least-squares step."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import ceil, sqrt

from cupyops.compiler.graph.formulas import either, larger, ratio, spread, where
from cupyops.compiler.graph.node import Argument, Node, Operand, as_node
from cupyops.compiler.graph.sums import each_sum
from cupyops.compiler.graph.whole import Loop
from cupyops.proximal.expression import Variable, node_of
from cupyops.proximal.solvers import bases
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Term, Unknowns, adjoint
from cupyops.proximal.solvers.numbers import Numbers
from cupyops.proximal.solvers.pack import Key, Pack

# H gets this many roundings of its norm on its diagonal, so that where it is singular, or nearly,
# the rounding of g is not blown up.
_DAMPING = 10

# Steps of conjugate gradients in a solve, and the share of g that they should leave.
FIRST_COUNT, _MOST_COUNT, _COUNT_FACTOR = 3, 200, 1.5
_LEAST_LEFT, _MOST_LEFT = 0.03, 0.2


@dataclass
class Hessian:
    """The sum of Kᵀ weight K over terms. `gains` has c for some whose KᵀK is c I."""

    weights: Mapping[Term, Operand]
    gains: Mapping[Term, float]

    def __call__(self, p: Unknowns) -> Unknowns:
        known = {t: w for t, w in self.weights.items() if t in self.gains and not as_node(w).shape}
        others = [(t, w * t.linear(p)) for t, w in self.weights.items() if t not in known]
        result = dict(adjoint(others, p))
        for term, weight in known.items():
            (v,) = term.variables
            result[v] += weight * self.gains[term] * p[v]
        return result


class Direct:
    """Divides by H's diagonal in a basis. That is a sum of fixed diagonals, each with its rho."""

    def __init__(
        self,
        found: Mapping[Variable, bases.Basis],
        parts: list[tuple[Operand, Hessian]],
        damping: Unknowns,
    ) -> None:
        self._bases, self._inverses = found, {}
        impulses = {v: basis.impulse() for v, basis in found.items()}
        images = [(rho, part(impulses)) for rho, part in parts]
        for v, basis in found.items():
            diagonal = sum(rho * basis.real(basis.forward(image[v])) for rho, image in images)
            noise = damping[v] if basis.axes else 0
            self._inverses[v] = where(diagonal > noise, 1 / (diagonal + noise), 0)

    def solve(self, g: Unknowns) -> tuple[Unknowns, dict[Hashable, Node]]:
        """Return d, and any scalars that a check should show to `reviewed`."""
        return {
            v: b.inverse(self._inverses[v] * b.forward(g[v])) for v, b in self._bases.items()
        }, {}

    def describe(self, names: Mapping[Variable, str], count: int) -> str:
        return "diagonal " + ", and ".join(f"for {names[v]} in {b}" for v, b in self._bases.items())


class ConjugateGradients:
    """Solves by a fixed number of steps, which a check raises or lowers.

    They start from a correction of 0, which is from the present x, and are preconditioned by each
    variable's "step".
    """

    def __init__(
        self, machine: Machine, hessian: Hessian, damping: Unknowns, numbers: Numbers
    ) -> None:
        self._steps = {v: numbers.nodes["step", v] for v in damping}
        vectors = {(name, v): node_of(v).shape for name in "drp" for v in damping}
        self._search = search = Pack("search", {**vectors, "left": (), "first": ()}, has_gaps=True)
        following = search.joined(self._step(hessian, damping, search.nodes))
        (self._body,) = machine.separated([following], [search.leaf, numbers.leaf])

    def solve(self, g: Unknowns) -> tuple[Unknowns, dict[Hashable, Node]]:
        first: dict[Key, Node] = {"left": spread(0, ()), "first": spread(0, ())}
        for v, r in g.items():
            first |= {
                ("d", v): spread(0, node_of(v).shape),
                ("r", v): r,
                ("p", v): self._steps[v] * r,
            }
        search = self._search
        last = search.parts(
            Loop.of(search.joined(first), Argument((), (), 1), self._body, search.leaf)
        )
        return {v: last["d", v] for v in g}, {
            (name, "search"): last[name] for name in ("left", "first")
        }

    def describe(self, names: Mapping[Variable, str], count: int) -> str:
        return f"by conjugate gradients, with {count} steps an iteration"

    def _step(
        self, hessian: Hessian, damping: Unknowns, old: Mapping[Key, Node]
    ) -> dict[Key, Node]:
        """Return the next correction d, residual r and direction p, and r's preconditioned square.

        The next square follows from sums over the old r, so that a step has only one round of sums.
        """
        d, r, p = ({v: old[name, v] for v in self._steps} for name in "drp")
        image = {v: node + damping[v] * p[v] for v, node in hessian(p).items()}
        products = []
        for v, step in self._steps.items():
            scaled = step * image[v]
            products += [p[v] * image[v], step * r[v] * r[v], scaled * r[v], scaled * image[v]]
        totals = each_sum(products)
        bend, energy, mixed, change = (sum(totals[k::4]) for k in range(4))
        length = ratio(energy, bend)
        left = larger(energy - length * (2 * mixed - length * change), 0)
        new: dict[Key, Node] = {"left": left, "first": either(old["first"], energy)}
        for v, step in self._steps.items():
            new["d", v] = d[v] + length * p[v]
            new["r", v] = r[v] - length * image[v]
            new["p", v] = step * new["r", v] + ratio(left, energy) * p[v]
        return new


def solver_for(
    machine: Machine, unknowns: Pack, fixed: Hessian, probe: Hessian, numbers: Numbers
) -> Direct | ConjugateGradients:
    """Return a direct solver if H is diagonal in some basis, and otherwise an iterative one.

    H is `fixed` plus each split term's part, times its "rho" among the numbers. `probe` has all
    those terms. Each variable's "step" is about the inverse of H's norm there.
    """
    rhos = {t: numbers.nodes["rho", t] for t in probe.weights if ("rho", t) in numbers.nodes}
    damping = {v: _DAMPING * machine.epsilon / numbers.nodes["step", v] for v in unknowns.shapes}
    transformed = [axes for term in probe.weights for axes in term.fourier_axes]
    if found := bases.find(machine, unknowns, probe, transformed):
        parts = [
            (1, fixed),
            *[(rho, Hessian({term: 1}, fixed.gains)) for term, rho in rhos.items()],
        ]
        return Direct(found, parts, damping)
    hessian = Hessian({**rhos, **fixed.weights}, fixed.gains)
    return ConjugateGradients(machine, hessian, damping, numbers)


def reviewed(count: int, totals: Mapping[Hashable, float]) -> int:
    """Return the steps of conjugate gradients that a check's sums call for."""
    if not (first := totals.get(("first", "search"), 0)) > 0:
        return max(int(count / _COUNT_FACTOR), 1)
    left = sqrt(totals["left", "search"] / first)
    if left > _MOST_LEFT:
        return min(ceil(count * _COUNT_FACTOR), _MOST_COUNT)
    return max(int(count / _COUNT_FACTOR), 1) if left < _LEAST_LEFT else count
