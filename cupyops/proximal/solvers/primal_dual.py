"""The solvers that need only K, Kᵀ and proximal steps: Chambolle-Pock and linearized ADMM."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import ClassVar

import numpy as np

from cupyops.compiler.graph.node import Node, Operand, as_node
from cupyops.compiler.schedule.launches import Tiles
from cupyops.compiler.schedule.pixels import CannotTile, grid_of
from cupyops.proximal.expression import Variable
from cupyops.proximal.solvers import norms
from cupyops.proximal.solvers.balance import Distances
from cupyops.proximal.solvers.engine import Engine
from cupyops.proximal.solvers.method import Method
from cupyops.proximal.solvers.model import Term, Unknowns, adjoint
from cupyops.proximal.solvers.pack import Key, Pack
from cupyops.proximal.solvers.residuals import Iterate
from cupyops.proximal.solvers.scales import MISFIT
from cupyops.runtime.aliases import Array

_RELAXATION = 1.7
_FREE_STEP = 1e6  # times the usual one, for a variable whose step no operator limits
_SLACK = 1e-3  # in the condition on steps by hand, for their rounding


class PockChambolle(Method):
    """x ← prox(x − tau Kᵀ y), and then y ← prox*(y + sigma K (x + theta Δx)).

    A variable's own step takes the terms that are directly on it: all that are quadratic, and one
    other. That one may also be on an `fft` or a `wavelet` of it.
    """

    title = "Chambolle and Pock's primal-dual method"
    options: ClassVar[tuple[str, ...]] = ("tau", "sigma", "theta")
    conv_check = 50
    _condition = "tau sigma |K|² ≤ 1"
    _why_untiled = ""

    @cached_property
    def engine(self) -> Engine:
        shapes = self._state_shapes()
        if device := self.machine.device:
            try:
                grid = grid_of(shapes.values())
                tiles = Tiles(grid, device.limits, self.conv_check - 1)
                return self._engine_for(Pack("state", shapes, grid), tiles)
            except CannotTile as reason:
                self._why_untiled = f"It is not tiled, since {reason}."
        return self._engine_for(Pack("state", shapes, has_gaps=True))

    def describe_kernels(self) -> Iterator[str]:
        yield from filter(None, [*super().describe_kernels(), self._why_untiled])

    def _absorbed_terms(self) -> list[Term]:
        direct = [t for t in self.bounds if t.direct and t.is_builtin]
        # A group needs one step for all its elements, which a quadratic term may not leave it.
        others = [t for t in direct if not t.quadratic and not t.groups]
        others.sort(key=lambda term: term.is_constraint)  # the last one is taken
        self._own = {term.variables[0]: term for term in others}
        absorbed = [term for term in direct if term.quadratic or term in self._own.values()]
        self._gains: dict[Term, float] = {}
        for term in (t for t in self.bounds if t.is_builtin and not t.quadratic):
            rivals = [t for t in absorbed if t.variables == term.variables]
            if all(map(_is_round, rivals)) and (c := norms.orthogonal_gain(term, self.machine)):
                self._own[term.variables[0]], self._gains[term] = term, c
                absorbed.append(term)
        return absorbed

    def iteration(self, state: Mapping[Key, Node]) -> Iterate:
        x, y = self._unpacked(state)
        new_x, slopes = self._descend(x, y)
        beyond = self._beyond(x, new_x)
        z, new_y = self._ascend(beyond, y)
        following = self._relaxed(state, beyond, new_y)
        return Iterate(following, new_x, z, new_y, slopes, [*beyond.values()])

    def take_over(self, parts: Mapping[Key, Array]) -> bool:
        """Start from another method's state, and return whether that gives every multiplier. One
        that it lacks is known if its term is smooth."""
        self.start(parts)
        layout = self.engine.layout
        lacking = [term for term in self.split if term in layout.shapes and term not in parts]
        slopes = {t: t.form.gradient(t.at(layout.nodes)) for t in lacking if t.is_smooth}
        if slopes:
            state = layout.joined(layout.nodes | slopes)
            self.engine.rewrite(self.machine.program("slopes", [state], layout.leaf))
        return len(slopes) == len(lacking)

    def _descend(self, x: Unknowns, y: Mapping[Term, Node]) -> tuple[Unknowns, Unknowns]:
        """Return the new variables, and a subgradient there of the terms that their steps take."""
        new, slopes = {}, {}
        for v, pull in adjoint(y.items(), x).items():
            tau, quadratic = self.numbers.nodes["step", v], self._quadratic(v)
            step, centre = quadratic.minimum(tau, x[v] - tau * pull)
            new[v], reaction = centre, 0
            if term := self._own.get(v):
                new[v] = self._own_prox(term, step, centre)
                reaction = (centre - new[v]) / step
            slopes[v] = quadratic.gradient(new[v]) + reaction
        return new, slopes

    def _own_prox(self, term: Term, step: Operand, centre: Node) -> Node:
        if term.direct:
            return term.direct.before(term.form.inner_prox)(step, centre)  # type: ignore[no-any-return]
        (v,), gain = term.variables, self._gains[term]
        moved = term.form.prox(gain * step, term.linear({v: centre}) + term.offset)
        return term.adjoint(moved - term.offset)[v] * (1 / gain)

    def _distances(self) -> Distances:
        distances: dict[Hashable, Operand] = {t: self._scales.slopes[t] for t in self.split}
        return distances | {v: MISFIT * size for v, size in self._scales.unknowns.items()}

    def _first_numbers(self, steps: Mapping[str, float]) -> dict[Hashable, Operand]:
        relaxation = 1.0 if self.is_plain else _RELAXATION
        numbers: dict[Hashable, Operand] = {
            "theta": steps.get("theta", 1.0),
            "relaxation": relaxation,
        }
        tau, sigma = self._by_hand(steps)
        if not (tau or sigma):
            return numbers | self._steps_from(self._distances())
        most = 1 / (self._bound**2 or 1)
        numbers |= {("step", v): tau or most / sigma for v in self.model.variables}
        return numbers | self._with_rhos(dict.fromkeys(self.split, sigma or most / tau))

    def faults_of(self, steps: Mapping[str, float]) -> Iterator[str]:
        if (theta := steps.get("theta", 1)) > 1:
            yield f"theta={theta:g} breaks the method's condition theta ≤ 1"
        if not (product := prod(self._by_hand(steps))):
            return
        # The bound may be too high, but only steps beyond it need the norm's slow estimate.
        if product * self._bound**2 > 1 + _SLACK and product * self._norm**2 > 1 + _SLACK:
            yield (
                f"The choice of steps breaks the method's condition {self._condition}, by a factor "
                f"of {product * self._norm**2:.3g} with |K| = {self._norm:.3g}"
            )

    def _by_hand(self, steps: Mapping[str, float]) -> tuple[float, float]:
        """Return tau and sigma, or 0 for one that is not given."""
        return steps.get("tau", 0), steps.get("sigma", 0)

    def _steps_from(self, distances: Distances) -> dict[Hashable, Operand]:
        """Return steps in proportion to the distances.

        By Schur's test, these steps meet the method's condition for any distances.
        """
        reaches = {t: sum(b * distances[v] for v, b in self.bounds[t].items()) for t in self.split}
        steps = self._with_rhos({t: distances[t] / reach for t, reach in reaches.items()})
        for v in self.model.variables:
            if pull := self._pull(v, self.split, distances):
                steps["step", v] = distances[v] / pull
            else:
                pull = self._pull(v, self.absorbed, self._scales.slopes)
                steps["step", v] = _FREE_STEP * self._scales.unknowns[v] / (pull or 1)
        return steps

    def _pull(self, v: Variable, terms: Sequence[Term], slopes: Mapping[Key, Operand]) -> Operand:
        return sum(self.bounds[t][v] * slopes[t] for t in terms if v in self.bounds[t])

    @cached_property
    def _bound(self) -> float:
        """On the norm of K, which stacks the split terms."""
        blocks = [[self.bounds[t].get(v, 0) for v in self.model.variables] for t in self.split]
        return float(np.linalg.norm(blocks, 2)) if blocks else 0.0

    @cached_property
    def _norm(self) -> float:
        return norms.estimate(self.split, self.model.variables, self.machine)

    def describe(self) -> Iterator[tuple[str, Sequence[Term]]]:
        for v in self.model.variables:
            terms = [term for term in self.absorbed if term.variables == [v]]
            step = self._primal_name(self.numbers["step", v])
            yield f"Proximal step on {self.model.names[v]}, with {step}", terms
        for term in self.split:
            yield f"Split off, with {self._dual_name(self.numbers['rho', term])}", [term]

    def _primal_name(self, tau: float) -> str:
        return f"tau = {tau:.3g}"

    def _dual_name(self, sigma: float) -> str:
        return f"sigma = {sigma:.3g}"


def _is_round(term: Term) -> bool:
    """Return whether it is directly on a variable, and bends alike at each element."""
    if not (term.quadratic and term.direct):
        return False
    return not as_node(term.quadratic.after(term.direct).curvature).shape


class LinearizedAdmm(PockChambolle):
    """z ← prox(K x + lmb y) and y ← y + (K x − z)/lmb, then x ← prox(x − mu Kᵀ (y + Δy)).

    That is the method above with the multipliers first, at tau = mu and sigma = 1/lmb.
    """

    title = "linearized ADMM"
    options = ("lmb", "mu")
    _condition = "mu |K|² ≤ lmb"

    def iteration(self, state: Mapping[Key, Node]) -> Iterate:
        x, y = self._unpacked(state)
        z, new_y = self._ascend(x, y)
        beyond = self._beyond(y, new_y)
        new_x, slopes = self._descend(x, beyond)
        following = self._relaxed(state, beyond, new_x)
        return Iterate(following, new_x, z, new_y, slopes, [*beyond.values()])

    def _by_hand(self, steps: Mapping[str, float]) -> tuple[float, float]:
        return steps.get("mu", 0), 1 / steps["lmb"] if "lmb" in steps else 0

    def _primal_name(self, tau: float) -> str:
        return f"mu = {tau:.3g}"

    def _dual_name(self, sigma: float) -> str:
        return f"lmb = {1 / sigma:.3g}"
