"""The accelerated proximal gradient method."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.formulas import where
from cupyops.compiler.graph.node import Node, Operand
from cupyops.compiler.graph.sums import each_sum
from cupyops.proximal.expression import Variable, node_of
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.method import Method
from cupyops.proximal.solvers.model import Model, Term, Unknowns, adjoint
from cupyops.proximal.solvers.norms import frame_bound
from cupyops.proximal.solvers.pack import Key
from cupyops.proximal.solvers.residuals import Iterate

_LAG = 4  # The momentum after k iterations is k / (k + this).
_MOST_HELD_BACK = 0.9  # of the momentum, in the point at which the gradient is taken
_MARGIN = 0.95  # of the longest stable step
_FADE = 0.95  # of the boldness, at each restart


class Fista(Method):
    """The accelerated proximal gradient method.

    With the last move d: x ← prox(x + beta d − tau ∇f(x + gamma d)). beta grows towards 1, and
    starts again when the move points uphill. See Beck and Teboulle (2009), and O'Donoghue and
    Candès (2015).

    The textbook has gamma = beta and tau = 1/L. A smaller gamma is stable up to
    tau L = 2 (1 + beta)/(1 + 2 gamma), which saves a third of the iterations. That holds near the
    optimum only, so each restart takes both a little closer to the textbook's.

    f is the smooth terms. Each variable may have one other. The variable's own step takes that if
    it acts on each element alone. Otherwise it is split off, which is exact if K Kᵀ = c I.
    """

    title = "FISTA"
    conv_check = 20

    @classmethod
    def obstacle(cls, model: Model, machine: Machine) -> str | None:
        rule, seen = "takes one term that is not quadratic or Huber", dict[Variable, Term]()
        rough = [term for term in model.terms if term.variables and not term.is_smooth]
        for term in rough:
            if (first := seen.setdefault(term.variables[0], term)) is not term:
                return f"{rule}, but here are {first.fn!r} and {term.fn!r}"
        for term in rough:  # This test runs the operator, so it comes last.
            if not (_is_separable(term) or frame_bound(term, machine)):
                return (
                    f"{rule}, on a variable directly or through an orthogonal transform, and "
                    f"{term.fn!r} is neither"
                )
        return None

    def _absorbed_terms(self) -> list[Term]:
        return [term for term in self.bounds if term.is_smooth or _is_separable(term)]

    @property
    def _smooth(self) -> list[Term]:
        return [term for term in self.bounds if term.is_smooth]

    @cached_property
    def _frames(self) -> dict[Term, float]:
        return {term: frame_bound(term, self.machine) for term in self.split}

    def _state_shapes(self) -> dict[Key, Shape]:
        shapes = {key: node_of(v).shape for v in self.model.variables for key in (v, ("move", v))}
        return shapes | {"count": (), "caution": ()}

    def _first_numbers(self, steps: Mapping[str, float]) -> dict[Hashable, Operand]:
        """Return the first steps.

        By Schur's test, the steps are short enough for terms that join variables too.
        """
        found = self._stable_steps({term: self._scales.curvature(term) for term in self.bounds})
        for v in self.model.variables:
            terms = [(t, self.bounds[t]) for t in self._smooth if v in self.bounds[t]]
            if bend := sum(t.most_curvature * b[v] * sum(b.values()) for t, b in terms):
                found["step", v] = 1 / bend
        rhos = {t: 1 / (c * found["step", t.variables[0]]) for t, c in self._frames.items()}
        return found | self._with_rhos(rhos)

    def iteration(self, state: Mapping[Key, Node]) -> Iterate:
        x = {v: state[v] for v in self.model.variables}
        beta = state["count"] / (state["count"] + _LAG)
        # A step of the user's is told one rho, and a denoiser's result depends on it.
        is_bold = all(term.is_builtin for term in self.split) and not self.model.has_denoiser
        boldness = 1 - state["caution"] if is_bold else 0.0
        gamma = beta * (1 - _MOST_HELD_BACK * boldness)
        stretch = 1 + boldness * beta * (_MARGIN * 2 * (1 + beta) / (1 + 2 * gamma) - 1)

        taus = {v: stretch * self.numbers.nodes["step", v] for v in x}
        ahead = {v: x[v] + beta * state["move", v] for v in x}
        pulls = adjoint(self._slopes({v: x[v] + gamma * state["move", v] for v in x}).items(), x)
        new = {v: ahead[v] - taus[v] * pulls[v] for v in x}
        points, slopes, own_slopes = {}, {}, {}
        for term in (each for each in self.bounds if not each.is_smooth):
            (v,), centre = term.variables, new[term.variables[0]]
            if term in self.split:
                w, step = term.at(new), stretch * self.numbers.nodes["step", term]
                points[term] = self._prox(term, step, w)
                slopes[term] = (w - points[term]) / step
                new[v] = centre - taus[v] * term.adjoint(slopes[term])[v]
            elif term.direct:
                new[v] = term.direct.before(term.form.prox)(taus[v], centre)
                own_slopes[v] = (centre - new[v]) / taus[v]

        following: dict[Key, Node] = {("move", v): new[v] - x[v] for v in x}
        products = each_sum([(ahead[v] - new[v]) * following["move", v] for v in x])
        is_uphill = sum(each / tau for each, tau in zip(products, taus.values(), strict=True)) > 0
        following["count"] = where(is_uphill, 0, state["count"] + 1)
        following["caution"] = 1 - where(is_uphill, _FADE, 1) * (1 - state["caution"])
        return Iterate(following | new, new, points, slopes | self._slopes(new), own_slopes)

    def _slopes(self, x: Unknowns) -> dict[Term, Node]:
        return {term: term.form.gradient(term.at(x)) for term in self._smooth}

    def describe(self) -> Iterator[tuple[str, Sequence[Term]]]:
        yield "Gradient step", self._smooth
        for v in self.model.variables:
            terms = [t for t in self.bounds if t.variables == [v] and not t.is_smooth]
            tau = self.numbers["step", v]
            yield f"Proximal step on {self.model.names[v]}, with tau = {tau:.3g}", terms


def _is_separable(term: Term) -> bool:
    return bool(term.direct) and term.is_builtin and not term.groups
