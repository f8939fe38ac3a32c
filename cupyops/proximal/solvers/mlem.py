"""Maximum-likelihood expectation maximisation, which for a blur is Richardson and Lucy's method."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.formulas import larger, spread, where
from cupyops.compiler.graph.fourier import FourierFilter
from cupyops.compiler.graph.linear import weight_of
from cupyops.compiler.graph.matrices import MatMul, MatrixProduct, SparseMatMul
from cupyops.compiler.graph.node import Map, Node, Operand, is_exactly
from cupyops.compiler.graph.pairs import ComplexProduct
from cupyops.compiler.graph.stencils import Convolve, Gradient
from cupyops.compiler.program import evaluated
from cupyops.proximal.expression import node_of
from cupyops.proximal.functions import builtin, parameters
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.method import Method
from cupyops.proximal.solvers.model import Model, Term
from cupyops.proximal.solvers.pack import Key
from cupyops.proximal.solvers.residuals import Iterate
from cupyops.runtime.aliases import Array

_ROUNDINGS = 16  # of its largest element, which a Fourier transform's error stays within
_NEGLIGIBLE = 1e-6  # of a kernel's largest tap


class Mlem(Method):
    """x ← x Kᵀ(counts / (K x + background)) / Kᵀ1. See Shepp and Vardi (1982).

    An element that the counts push down only tends to 0. So a check treats the constraint as split
    off, and as active wherever a gradient step would cross it.
    """

    title = "MLEM"
    conv_check = 50

    @classmethod
    def obstacle(cls, model: Model, machine: Machine) -> str | None:
        rule = "takes one poisson_norm(K x + background, counts) and nonneg(x)"
        terms = _counted(model)
        fits, signs = [*filter(_is_likelihood, terms)], [*filter(_is_sign, terms)]
        if others := [term for term in terms if term not in (*fits[:1], *signs[:1])]:
            return f"{rule}, and {others[0].fn!r} is in the way"
        if not (fits and signs):
            return f"{rule}, and the {'second' if fits else 'first'} is missing"
        if len(model.variables) > 1:
            return f"{rule}, on one variable, and {fits[0].fn!r} has others"
        if _may_be_negative(fits[0]):
            return f"needs an operator with no negative entry, which that of {fits[0].fn!r} is not"
        return None

    def _absorbed_terms(self) -> list[Term]:
        self._fit, self._sign = sorted(_counted(self.model), key=_is_sign)
        (self._x,) = self.model.variables
        return [term for term in self.bounds if term is not self._sign]

    @property
    def _satisfied(self) -> list[Term]:
        return [self._sign]

    def _state_shapes(self) -> dict[Key, Shape]:
        return {self._x: node_of(self._x).shape}

    def _first_numbers(self, steps: Mapping[str, float]) -> dict[Hashable, Operand]:
        found = self._stable_steps({term: self._scales.curvature(term) for term in self.absorbed})
        return found | self._with_rhos({self._sign: 1 / found["step", self._x]})

    def start(self, first: Mapping[Key, Array]) -> None:
        if self._x in first and (lowest := float(first[self._x].min())) < 0:
            raise ValueError(
                f'The start holds {lowest:g}, but "mlem" only multiplies it. Pass a positive x0.'
            )
        super().start(first)
        if self._x not in first:
            self.engine.fill(1)

    def iteration(self, state: Mapping[Key, Node]) -> Iterate:
        v, fit, form = self._x, self._fit, self._fit.form
        back = fit.adjoint(form.argument.weight * self._ratios(state[v]))[v]
        new = state[v] * larger(back, 0) * self._inverse_sensitivity

        slope = form.alpha * form.argument.weight * (1 - self._ratios(new))
        gradient = fit.adjoint(slope)[v]
        is_active = self.numbers.nodes["step", v] * gradient > new
        slopes = {fit: slope, self._sign: where(is_active, -gradient, 0)}
        return Iterate({v: new}, {v: new}, {self._sign: where(is_active, 0, new)}, slopes, {})

    def _ratios(self, x: Node) -> Node:
        """Return the counts over their expected values, or 0 where none are expected."""
        form = self._fit.form
        expected = form.argument(self._fit.at({self._x: x}))
        return where(expected <= 0, 0, form.kept(*form.own) / expected)  # type: ignore[no-any-return]

    @cached_property
    def _inverse_sensitivity(self) -> Operand:
        """1 / Kᵀ1, or 0 for an element that is not seen. If all are alike, it is one number."""
        fit, sensitivity = self._fit, sensitivity_of(self.model)
        lowest, highest = self._extremes_of(sensitivity)
        transforms = any(isinstance(node, FourierFilter) for node in fit.nodes)
        noise = _ROUNDINGS * self.machine.epsilon * highest if transforms else 0
        if highest > 0 and highest - lowest <= noise:
            return 2 / (lowest + highest)
        return where(sensitivity > noise, 1 / sensitivity, 0)

    def _extremes_of(self, sensitivity: Node) -> tuple[float, float]:
        array = evaluated(sensitivity).on(self.machine.device, self.machine.dtype)
        return float(array.min()), float(array.max())

    def describe(self) -> Iterator[tuple[str, Sequence[Term]]]:
        yield f"Multiplicative step on {self.model.names[self._x]}", [self._fit, self._sign]


def sensitivity_of(model: Model) -> Node:
    """Return Kᵀ1, for a problem that the method takes."""
    (fit,) = filter(_is_likelihood, _counted(model))
    return fit.adjoint(spread(fit.form.argument.weight, fit.shape))[model.variables[0]]


def _counted(model: Model) -> list[Term]:
    return [t for t in model.terms if t.variables and (t.fn.alpha or t.form.has_outer_terms)]


def _is_likelihood(term: Term) -> bool:
    is_poisson = term.is_builtin and isinstance(term.fn, builtin.poisson_norm)
    return is_poisson and not term.form.has_outer_terms


def _is_sign(term: Term) -> bool:
    """Return whether it is x ≥ 0 and no more."""
    form = term.form
    if type(term.fn) is not builtin.nonneg or form.has_outer_terms or not term.direct:
        return False
    return all(map(is_exactly, (*term.direct, *form.argument), (1, 0, 1, 0)))


def _may_be_negative(term: Term) -> bool:
    """Return whether an entry of K may be, as far as its parts show."""
    weight = term.parameters.given.get("weight", 1.0)
    ranges = [(term.fn.beta, 0), parameters.extremes(weight)]
    for node in term.nodes:
        if isinstance(node, Gradient | ComplexProduct) or term.has_transform:
            return True
        if coefficient := weight_of(node):
            ranges.append(coefficient.extremes)
        elif isinstance(node, Map) and node.name != "sum" and node.inputs[-1] in term.nodes:
            return True
        elif isinstance(node, FourierFilter):
            ranges.append(node.kernel.extremes)
        elif isinstance(node, Convolve | MatrixProduct | MatMul | SparseMatMul):
            ranges.append(node.inputs[1].extremes)  # type: ignore[attr-defined]
    return any(lowest < -_NEGLIGIBLE * highest for lowest, highest in ranges)
