"""What a method would read from the data, taken from a survey of all the chunks."""

from collections.abc import Hashable, Mapping
from math import sqrt

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.gains import factors_of, norm_bound
from cupyops.compiler.graph.fourier import FourierFilter
from cupyops.compiler.graph.linear import dependents
from cupyops.compiler.graph.matrices import MatrixProduct
from cupyops.compiler.graph.node import Node, Operand
from cupyops.compiler.graph.stencils import Convolve, schur_bound
from cupyops.proximal.expression import Variable, node_of
from cupyops.proximal.solvers import norms, scales
from cupyops.proximal.solvers.model import Model, Term


def weighted(term: Term, v: Variable) -> tuple[Node, list[Node]]:
    """Return a term's operator on one variable, and its nodes that have a coefficient for each
    pixel. Their order is the same in every window."""
    last = term.operator_on(v)
    nodes = dependents(last, [node_of(v)])
    return last, [node for node in nodes if isinstance(node, MatrixProduct) or factors_of(node)]


class Survey:
    """Reads the merged results of `Window.survey`, for the whole problem."""

    def __init__(self, model: Model, found: Mapping[tuple[Hashable, ...], float]) -> None:
        self._terms = model.terms
        self._found = {key[1:]: number for key, number in found.items()}

    @property
    def sensitivity(self) -> tuple[float, float] | None:
        """The extremes of MLEM's."""
        if ("least sensitivity",) not in self._found:
            return None
        return self._found["least sensitivity",], self._found["most sensitivity",]

    def least(self, term: Term) -> float:
        return self._found["least", self._terms.index(term)]

    def typical(self, term: Term) -> scales.Data:
        t = self._terms.index(term)
        return scales.Data(
            *[
                sqrt(self._found["squares", t, i] / term.size) if isinstance(each, Node) else each
                for i, each in enumerate(scales.typical(term))
            ]
        )

    def bounds(self, term: Term) -> dict[Variable, Operand]:
        found = {}
        for v in term.variables:
            last, keys = self._keys(term, v)
            gains = {node: self._found[("gain", *key)] for node, key in keys.items()}
            found[v] = norm_bound(last, [node_of(v)], None, gains | _periodic_gains(last))
        return {v: bound for v, bound in found.items() if bound}

    def evenness(self, term: Term, v: Variable) -> float:
        (last, keys), gains = self._keys(term, v), {}
        for node, key in keys.items():
            weakest, strongest = (self._found[(name, *key)] for name in ("weakest", "strongest"))
            gains[node] = min(weakest, strongest), strongest
        return norms.evenness(last, v, lambda node: gains.get(node, (1.0, 1.0)))

    def _keys(self, term: Term, v: Variable) -> tuple[Node, dict[Node, tuple[int, ...]]]:
        last, nodes = weighted(term, v)
        numbers = self._terms.index(term), term.variables.index(v)
        return last, {node: (*numbers, i) for i, node in enumerate(nodes)}


def _periodic_gains(last: Node) -> dict[Node, float]:
    """Return bounds that need no spectrum of the volume's size. Each is exact if its kernel has one
    sign."""
    return {
        node: schur_bound(node.inputs[-1], node.shape, node.dims, "wrap")  # type: ignore[arg-type]
        for node in in_order([last])
        if isinstance(node, FourierFilter) or (isinstance(node, Convolve) and node.periodic)
    }
