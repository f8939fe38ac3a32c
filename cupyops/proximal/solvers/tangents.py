"""The arrays whose sums give a check its lower bound on the optimum. gap.py has the formula."""

from collections.abc import Hashable

from cupyops.proximal.functions import graphs
from cupyops.proximal.nodes.arithmetic import difference, mapped, quotient, unless_dropped
from cupyops.proximal.nodes.node import Node
from cupyops.proximal.nodes.sums import squared
from cupyops.proximal.solvers import objective
from cupyops.proximal.solvers.model import Model, Unknowns
from cupyops.proximal.solvers.residuals import Iterate


def summands(
    model: Model, iterate: Iterate, result: Unknowns, imbalances: Unknowns, curvatures: Unknowns
) -> dict[Hashable, Node]:
    """`result` is the iterate's x once projected, and `imbalances` is r for each variable."""
    found: dict[Hashable, Node | None] = {("sum", v): node for v, node in iterate.x.items()}
    for term in model.terms:
        if z := iterate.z.get(term):
            found["at z", term] = objective.value(term.fn, z)
            misfit = difference(term.at(iterate.x), z)
            found["tangent", term] = graphs.times(iterate.slopes[term], misfit)
        elif any(result[v] is not iterate.x[v] for v in term.variables):
            found["at z", term] = objective.value(term.fn, term.at(iterate.x))
    found |= {("drop", i): node for i, node in enumerate(iterate.drops)}
    for v, q in curvatures.items():
        square = squared(imbalances[v])
        found["curved", v] = mapped("curved", quotient, square, q)
        if q.shape:
            found["flat", v] = mapped("flat", lambda q, r: unless_dropped(q, q - q, r), q, square)
    return {key: node for key, node in found.items() if node}
