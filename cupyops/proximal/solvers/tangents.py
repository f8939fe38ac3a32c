"""The arrays whose sums give a check its lower bound on the optimum. gap.py has the formula."""

from collections.abc import Hashable

from cupyops.compiler.graph.formulas import ratio, square, where
from cupyops.compiler.graph.node import Node, Operand, as_node
from cupyops.proximal.solvers import objective
from cupyops.proximal.solvers.model import Model, Unknowns
from cupyops.proximal.solvers.residuals import Iterate


def summands(
    model: Model, iterate: Iterate, result: Unknowns, imbalances: Unknowns, curvatures: Unknowns
) -> dict[Hashable, Node]:
    """Return the arrays whose sums give the lower bound.

    `result` is the iterate's x once projected, and `imbalances` is r for each variable.
    """
    found: dict[Hashable, Operand] = {("sum", v): node for v, node in iterate.x.items()}
    for term in model.terms:
        if z := iterate.z.get(term):
            found["at z", term] = objective.value(term, z)
            misfit = term.at(iterate.x) - z
            found["tangent", term] = iterate.slopes[term] * misfit
        elif any(result[v] is not iterate.x[v] for v in term.variables):
            found["at z", term] = objective.value(term, term.at(iterate.x))
    for v, q in curvatures.items():
        found["curved", v] = ratio(square(imbalances[v]), q)
        if as_node(q).shape:
            found["flat", v] = where(q, 0, square(imbalances[v]))
    return {key: node for key, node in found.items() if node}
