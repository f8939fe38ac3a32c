"""Conjugate gradients for a sum of quadratic terms."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.formulas import either, ratio, square, total, where
from cupyops.compiler.graph.node import Node, Operand
from cupyops.compiler.graph.sums import each_sum
from cupyops.compiler.program import Program
from cupyops.proximal.expression import node_of
from cupyops.proximal.solvers.diagonal import diagonal
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.method import Method
from cupyops.proximal.solvers.model import Model, Term, Unknowns, adjoint
from cupyops.proximal.solvers.pack import Key
from cupyops.proximal.solvers.residuals import Iterate
from cupyops.runtime.aliases import Array


class LeastSquares(Method):
    """p ← M g + beta p, and x ← x − alpha p at the minimum along p. g is the gradient, and M the
    inverse of the Hessian's diagonal. See Hestenes and Stiefel (1952).

    As in CGLS, the state carries each term's argument along, which keeps more digits than carrying
    g would. Each check computes those afresh, so that their rounding cannot add up.
    """

    title = "conjugate gradients"
    conv_check = 20

    @classmethod
    def obstacle(cls, model: Model, machine: Machine) -> str | None:
        others = [term for term in model.terms if term.variables and not term.quadratic]
        return f"takes only quadratic terms, and {others[0].fn!r} is none" if others else None

    def _absorbed_terms(self) -> list[Term]:
        return [*self.bounds]

    @cached_property
    def _curvatures(self) -> dict[Term, Operand]:
        return {t: q for t in self.bounds if t.quadratic and (q := t.quadratic.curvature)}

    @property
    def _carried(self) -> list[Term]:
        return [term for term in self._curvatures if not term.direct]

    def _state_shapes(self) -> dict[Key, Shape]:
        shapes = {
            key: node_of(v).shape for v in self.model.variables for key in (v, ("direction", v))
        }
        return shapes | {("argument", t): t.shape for t in self._carried} | {"energy": ()}

    def _first_numbers(self, steps: Mapping[str, float]) -> dict[Hashable, Operand]:
        return self._stable_steps({term: self._scales.curvature(term) for term in self.bounds})

    def iteration(self, state: Mapping[Key, Node]) -> Iterate:
        x = {v: state[v] for v in self.model.variables}
        old_p = {v: state["direction", v] for v in x}
        arguments = {t: state.get(("argument", t)) or t.at(x) for t in self.bounds}
        g = adjoint([(t, t.form.gradient(u)) for t, u in arguments.items()], x)
        scaled = {v: inverse * g[v] for v, inverse in self._inverse_diagonal().items()}
        products = each_sum([g[v] * each[v] for each in (scaled, old_p) for v in x])
        energy, leftover = total(products[: len(x)]), total(products[len(x) :])
        beta = ratio(energy, state["energy"])
        p = {v: scaled[v] + beta * old_p[v] for v in x}

        images = {term: term.linear(p) for term in self._curvatures}
        bend = sum(each_sum([q * square(images[t]) for t, q in self._curvatures.items()]))
        # With no curvature there is no minimum. It moves on, so that no check takes it for one.
        alpha = where(bend, ratio(energy + beta * leftover, bend), 1)
        new_x = {v: x[v] - alpha * p[v] for v in x}
        following: dict[Key, Node] = {**new_x, "energy": energy}
        following |= {("direction", v): node for v, node in p.items()}
        following |= {("argument", t): arguments[t] - alpha * images[t] for t in self._carried}
        slopes = {term: term.form.gradient(term.at(new_x)) for term in self.bounds}
        return Iterate(following, new_x, {}, slopes, {})

    def _inverse_diagonal(self) -> Unknowns:
        parts = [diagonal(term, q, self.machine) for term, q in self._curvatures.items()]
        return {v: 1 / either(sum(p[v] for p in parts if v in p), 1) for v in self.model.variables}

    def start(self, first: Mapping[Key, Array]) -> None:
        super().start(first)
        self._lead_in()

    def _lead_in(self) -> None:
        self.engine.rewrite(self._refresh)

    @cached_property
    def _refresh(self) -> Program:
        layout = self.engine.layout
        fresh = {("argument", term): term.at(layout.nodes) for term in self._carried}
        return self.machine.program("refresh", [layout.joined(layout.nodes | fresh)], layout.leaf)

    def describe(self) -> Iterator[tuple[str, Sequence[Term]]]:
        yield "Least squares, preconditioned by the diagonal", self.absorbed
