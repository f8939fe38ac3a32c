"""A problem's terms and variables, as every solver sees them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.gains import norm_bound
from cupyops.compiler.graph import linear
from cupyops.compiler.graph.formulas import total
from cupyops.compiler.graph.fourier import Fourier
from cupyops.compiler.graph.known import Known, sources_of, versions_of
from cupyops.compiler.graph.node import Leaf, Literal, Map, Node, Operand
from cupyops.compiler.graph.operations import OPERATIONS
from cupyops.compiler.graph.pairs import on_pairs
from cupyops.compiler.graph.rewriting import substituted
from cupyops.compiler.graph.whole import Applied, Callback, Host
from cupyops.ops.wavelet import WAVELET
from cupyops.proximal.expression import (
    Constant,
    Hidden,
    Variable,
    as_coefficient,
    coefficients_of,
    holds_complex,
    in_order_of_creation,
    node_of,
    origin_of,
    parts_of,
)
from cupyops.proximal.functions import builtin, parameters
from cupyops.proximal.functions.algebra import Affine
from cupyops.proximal.functions.base import ProxFn, form_of, groups_of, parameters_of
from cupyops.proximal.functions.builtin import is_builtin, least_of
from cupyops.proximal.functions.coupled import patch_NLM
from cupyops.proximal.functions.priors import denoiser
from cupyops.proximal.spelling import names_of
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu

# A node for each variable.
Unknowns = Mapping[Variable, Node]


class Term:
    """The function `fn` of K x + k, where x is the variables.

    Solvers see only nodes, in which a complex number is a pair of real ones.
    """

    def __init__(self, fn: ProxFn) -> None:
        self.fn, self.form = fn, form_of(fn)
        self.shape, self.size = node_of(fn.lin_op).shape, node_of(fn.lin_op).size
        self.variables, self.groups = fn.variables(), groups_of(fn)
        self.parameters = parameters_of(fn)
        constants = [part for part in parts_of(fn.lin_op) if isinstance(part, Constant)]
        self.data = [as_coefficient(each) for each in constants]
        self.coefficients = [*coefficients_of(fn.lin_op), *self.parameters.coefficients]
        self.is_builtin = is_builtin(fn) or not fn.alpha  # whether `form` describes it
        self.is_constraint = (
            bool(fn.alpha) and self.is_builtin and isinstance(fn, builtin.Constraint)
        )
        self.quadratic = self.form.quadratic if self.is_builtin else None
        self.is_smooth = bool(self.quadratic or (self.is_builtin and self.form.f.slope))
        self._affine = node_of(fn.lin_op)
        self._bounds: dict[Gpu | None, dict[Variable, float]] = {}

    def at(self, x: Unknowns) -> Node:
        """Return K x + k, or 0 for an element that the function drops, whose k may be anything."""
        (u,) = substituted([self._affine], {node_of(v): x[v] for v in self.variables})
        return self._kept(u)  # type: ignore[no-any-return]

    def linear(self, x: Unknowns) -> Node:
        """Return K x. A variable that `x` lacks is 0."""
        return linear.linear_part(self._affine, {node_of(v): node for v, node in x.items()})

    @cached_property
    def operator(self) -> Node:
        """K, on the variables' own leaves."""
        return self.linear({v: node_of(v) for v in self.variables})

    def operator_on(self, v: Variable) -> Node:
        """Return the part of K that acts on one variable."""
        return self.operator if self.variables == [v] else self.linear({v: node_of(v)})

    def adjoint(self, u: Node) -> Unknowns:
        """Return Kᵀ u."""
        leaf, parts = self._transposed
        return dict(zip(self.variables, substituted(parts, {leaf: u}), strict=True))

    def bounds(self, device: Gpu | None) -> dict[Variable, float]:
        """Return a bound on the norm of K from each variable, which that device may work out."""
        if device not in self._bounds:
            self._bounds[device] = {
                v: norm_bound(self.operator_on(v), [node_of(v)], device) for v in self.variables
            }
        return self._bounds[device]

    @cached_property
    def offset(self) -> Operand:
        """The array k."""
        return self._kept(linear.constant_part(self._affine, [node_of(v) for v in self.variables]))

    @cached_property
    def constant(self) -> float:
        """What `Form.value` leaves out: `d`, and the minimum of `alpha f`."""
        fn = self.fn
        return fn.d + fn.alpha * least_of(fn) if self.is_builtin and fn.alpha else fn.d

    @property
    def most_curvature(self) -> float:
        """The largest curvature of a smooth term, by its argument K x + k."""
        fn, quadratic = self.fn, self.form.f.quadratic
        weight = max(map(abs, parameters.extremes(self.parameters.given.get("weight", 1.0))))
        inner = quadratic.curvature if quadratic else 1
        return float(abs(fn.alpha) * inner * (fn.beta * weight) ** 2 + 2 * fn.gamma)

    @cached_property
    def direct(self) -> Affine | None:
        """K x + k, if it only scales and shifts each element of one variable."""
        if len(self.variables) != 1:
            return None
        (x,) = self.variables
        weights: dict[Node, Operand] = {node_of(x): 1}
        root = self.operator
        for node in linear.dependents(root, [node_of(x)])[1:]:
            if not isinstance(node, Map):
                return None
            weights[node] = OPERATIONS[node.name].numpy(*[weights.get(s, s) for s in node.inputs])
        return Affine(weights[root], self.offset)

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes that depend on a variable."""
        return linear.dependents(self._affine, [node_of(v) for v in self.variables])

    @property
    def has_callback(self) -> bool:
        """Whether K holds an operator of the user's."""
        return any(isinstance(node, Callback) for node in self.nodes)

    @cached_property
    def leaves(self) -> list[Known]:
        """The arrays in K."""
        return [node for node in in_order([self.operator]) if isinstance(node, Known)]

    @property
    def has_transform(self) -> bool:
        """Whether K holds an `fft` or a `wavelet`."""
        return any(
            isinstance(node, Fourier) or (isinstance(node, Applied) and node.operator is WAVELET)
            for node in self.nodes
        )

    @property
    def fourier_axes(self) -> list[Shape]:
        """The axes of each `fft` and `ifft` in K."""
        calls = [origin_of(part).call for part in parts_of(self.fn.lin_op)]
        return [call[2] for call in calls if call[:1] in (("fft",), ("ifft",))]

    def on_host(self, function: Callable[[Array], Array], u: Node, shape: Shape) -> Node:
        """Return the node for a Python function of `fn`'s argument, as users see that."""
        return Host((u,), shape, on_pairs(function) if holds_complex(self.fn.lin_op) else function)

    def _kept(self, u: Operand) -> Operand:
        return u if self.form.has_outer_terms or not self.data else self.form.kept(u)

    @cached_property
    def _transposed(self) -> tuple[Node, list[Node]]:
        u = Leaf((), self.shape)
        return u, linear.vjp(self.operator, u, [node_of(v) for v in self.variables])


class Model:
    """The terms and the variables of a problem.

    It follows a `Constant` that is data. A replaced coefficient may change which terms count, and
    their bounds, so that makes it stale.
    """

    def __init__(self, functions: Sequence[ProxFn]) -> None:
        self.functions, self.terms = [*functions], [*map(Term, functions)]
        found = {variable for term in self.terms for variable in term.variables}
        self.variables = in_order_of_creation(found)
        self.shapes = {v: node_of(v).shape for v in self.variables}  # those of their nodes
        self.visible = [v for v in self.variables if not isinstance(v, Hidden)]
        self.names = names_of(self.variables)
        self.has_denoiser = any(
            isinstance(fn, denoiser | patch_NLM) and fn.alpha for fn in functions
        )
        if not self.visible:
            raise ValueError("The problem holds no variable, so there is nothing to solve for.")
        self.sources = sources_of(c.leaf for t in self.terms for c in (*t.data, *t.coefficients))
        self._coefficients = sources_of(c.leaf for t in self.terms for c in t.coefficients)
        self._versions = versions_of(self._coefficients)

    @property
    def is_stale(self) -> bool:
        return versions_of(self._coefficients) != self._versions

    def constants(self, name: str, given: object) -> list[Constant]:
        """Return a user's list of the `Constant`s that are to have gradients."""
        if not isinstance(given, list | tuple) or not all(isinstance(c, Constant) for c in given):
            raise TypeError(f"{name} must be a list of the problem's Constants, not {given!r}.")
        if len(set(given)) < max(len(given), 1):
            raise ValueError(f"{name} must name at least one Constant, and each only once.")
        indices = sources_of(
            c.leaf for t in self.terms for c in t.coefficients if c.name == "indices"
        )
        for i, constant in enumerate(given):
            if node_of(constant) not in self.sources:
                raise ValueError(f"{name}[{i}] is {constant!r}, which the problem does not hold.")
            if node_of(constant) in indices:
                raise TypeError(f"{name}[{i}] holds indices, which have no gradient.")
        return [*given]

    @cached_property
    def projected(self) -> list[Term]:
        """The terms onto whose domains a result is projected: those directly on a variable.

        One interval after another reaches their intersection. Any other set needs to be alone.
        """
        direct = [t for t in self.terms if (t.is_constraint or not t.is_builtin) and t.direct]
        sets = Counter(t.variables[0] for t in direct if t.is_constraint)
        return [t for t in direct if not (t.is_builtin and t.groups and sets[t.variables[0]] > 1)]

    @cached_property
    def constant(self) -> float:
        """The part of the objective that is added on the host."""
        return sum(term.constant for term in self.terms)


def adjoint(pairs: Iterable[tuple[Term, Node]], variables: Iterable[Variable]) -> Unknowns:
    """Return the sum of Kᵀ u over pairs of a term and its u."""
    shares = defaultdict(list)
    for term, u in pairs:
        for variable, share in term.adjoint(u).items():
            shares[variable].append(share)
    return {v: total(shares[v] or [Literal((), node_of(v).shape)]) for v in variables}
