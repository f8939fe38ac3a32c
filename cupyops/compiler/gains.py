"""Bounds on the norm of a linear graph."""

from collections.abc import Mapping, Sequence

import numpy as np

from cupyops.compiler.graph.formulas import root, spread, square
from cupyops.compiler.graph.indexing import Broadcast, Stack
from cupyops.compiler.graph.known import Known
from cupyops.compiler.graph.linear import dependents, weight_of
from cupyops.compiler.graph.node import Node, Number
from cupyops.compiler.graph.pairs import ComplexProduct
from cupyops.compiler.graph.stencils import Bordered
from cupyops.compiler.graph.sums import summed
from cupyops.compiler.program import evaluated
from cupyops.runtime.gpu import Gpu

_ROUNDING = 2**-22  # room for coefficients that were rounded to float32


def norm_bound(
    last: Node,
    variables: Sequence[Node],
    device: Gpu | None,
    known: Mapping[Node, float] | None = None,
) -> float:
    """Return a bound on the norm of a linear graph. The gains of some nodes may be `known`.

    Each node gets a small matrix B, such that its norm is at most |B t| if its variables have the
    norms t. Stacking keeps the rows apart, so separate variables do not add up.
    """
    bounds = dict(zip(variables, np.eye(len(variables))[:, None], strict=True))
    for node in dependents(last, variables):
        inputs = [bounds[source] for source in node.inputs if source in bounds]
        if isinstance(node, Stack):
            bounds[node] = np.concatenate(inputs)
        elif len(inputs) > 1:
            bounds[node] = np.sum([np.linalg.norm(b, axis=0, keepdims=True) for b in inputs], 0)
        elif inputs:
            source, gain = gain_of(node, device, known.get(node) if known else None)
            if not np.isfinite(gain):
                return gain
            bounds[node] = gain * (bounds[source] if source else inputs[0])
    return float(np.linalg.norm(bounds[last], 2)) * (1 + _ROUNDING)


def gain_of(
    node: Node, device: Gpu | None, known: float | None = None
) -> tuple[Node | None, float]:
    """Return its gain, after the node from which that counts if it is not its own input. For a gain
    that is `known`, no array is read."""
    if product := factors_of(node):
        return product[0], max(map(abs, product[1].extremes)) if known is None else known
    source = node.image if isinstance(node, Bordered) else None
    return source, node.gain(device) if known is None else known


def factors_of(node: Node) -> tuple[Node, Known | Number] | None:
    """Return a product's operand, and the gain from each of that operand's elements.

    That is the node under any broadcast, whose copies each meet their own coefficient. A coil's map
    may be large where the others' are small.
    """
    if isinstance(node, ComplexProduct):
        x, weight = node.inputs
        squares = summed(square(weight), (len(weight.shape) - 1,))
    elif real := weight_of(node):
        x, squares = node.inputs[1], square(real)
        if not isinstance(x, Broadcast):
            return x, real
    else:
        return None
    if isinstance(x, Broadcast):
        (source,), added = x.inputs, len(x.shape) - len(x.inputs[0].shape)
        copies = [n // m for n, m in zip(x.shape, (*[1] * added, *source.shape), strict=True)]
        squares = spread(squares, np.broadcast_shapes(squares.shape, copies))
        x, squares = source, summed(squares, tuple(a for a, n in enumerate(copies) if n > 1))
    return x, evaluated(root(squares))
