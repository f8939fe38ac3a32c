"""Chambolle and Pock's method for data that is much larger than the unknowns, as coils' is."""

from collections.abc import Hashable, Mapping
from functools import cached_property

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.node import Node
from cupyops.compiler.graph.sums import sum_of
from cupyops.proximal.expression import node_of
from cupyops.proximal.solvers.model import Model, Term, Unknowns
from cupyops.proximal.solvers.pack import Key
from cupyops.proximal.solvers.primal_dual import PockChambolle
from cupyops.proximal.solvers.residuals import Iterate
from cupyops.runtime.aliases import Array

_LEAST_EXCESS = 2  # of a term's elements over its variables'


class PockChambolleForCoils(PockChambolle):
    """The state holds no multiplier for a large quadratic term f(K x + k).

    If that multiplier starts as the slope of f at some point p, it stays one: the method's step on
    it only moves p towards the extrapolated x. So the state holds p, which is as small as x.
    """

    @staticmethod
    def suits(model: Model) -> bool:
        return any(map(_is_large, model.terms))

    @cached_property
    def _large(self) -> list[Term]:
        return [*filter(_is_large, self.split)]

    def _state_shapes(self) -> dict[Key, Shape]:
        kept = {k: shape for k, shape in super()._state_shapes().items() if k not in self._large}
        return kept | {(term, v): node_of(v).shape for term in self._large for v in term.variables}

    def start(self, first: Mapping[Key, Array]) -> None:
        super().start({**first} | {(t, v): first[v] for t in self._large for v in first})

    def iteration(self, state: Mapping[Key, Node]) -> Iterate:
        slopes = {t: t.form.gradient(t.at(_point(t, state))) for t in self._large}
        plain = super().iteration({**state, **slopes})
        beyond = self._beyond({v: state[v] for v in plain.x}, plain.x)
        points = {}
        for term in self._large:
            rho = self.numbers.nodes["rho", term]
            share = rho / (rho + term.most_curvature)
            for v, p in _point(term, state).items():
                points[term, v] = p + share * (beyond[v] - p)
        z = {term: term.at(_point(term, points)) for term in self._large}
        return plain._replace(
            state={k: n for k, n in plain.state.items() if k not in z}
            | self._relaxed(state, {}, points),
            z={**plain.z, **z},
            slopes={**plain.slopes} | {term: term.form.gradient(u) for term, u in z.items()},
        )

    def _moves(self, moves: Mapping[Key, Node]) -> Mapping[Key, Node]:
        found = {key: node for key, node in moves.items() if not isinstance(key, tuple)}
        for term in self._large:
            assert term.quadratic
            found[term] = term.quadratic.curvature * term.linear(_point(term, moves))
        return found

    def _checked(
        self, iterate: Iterate, before: Mapping[Key, Node]
    ) -> tuple[Unknowns, dict[Hashable, Node]]:
        """Put the sums first that let go of an array of the data's size."""
        result, summands = super()._checked(iterate, before)
        first: dict[Hashable, Node] = {
            ("move", t): sum_of(summands["move", t]) for t in self._large
        }
        first |= {("imbalance", v): summands["imbalance", v] for v in result}
        return result, first | {key: node for key, node in summands.items() if key not in first}


def _point(term: Term, arrays: Mapping[Key, Node]) -> Unknowns:
    return {v: arrays[term, v] for v in term.variables}


def _is_large(term: Term) -> bool:
    unknowns = sum(v.size for v in term.variables)
    is_coils = term.fourier_axes and term.fn.lin_op.size >= _LEAST_EXCESS * unknowns > 0
    is_settled = not term.parameters.is_live  # so that the host may know its curvature
    return bool(is_coils and term.quadratic and is_settled and term.most_curvature)
