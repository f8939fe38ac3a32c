"""The norms of a problem's operators, where a bound is missing or may be too high."""

from collections.abc import Callable, Sequence
from math import isfinite, sqrt

import numpy as np

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.gains import factors_of
from cupyops.compiler.graph.formulas import either, ratio, root, square
from cupyops.compiler.graph.known import Derived, Known, fixed
from cupyops.compiler.graph.matrices import MOST_DECOMPOSED, MatMul, MatrixProduct, SparseMatMul
from cupyops.compiler.graph.node import Argument, Leaf, Node, Operand
from cupyops.compiler.graph.rewriting import substituted
from cupyops.compiler.graph.sums import sum_of
from cupyops.compiler.graph.whole import Callback, Loop
from cupyops.compiler.program import Program
from cupyops.proximal.expression import Variable, coefficients_of, node_of
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Term, adjoint
from cupyops.proximal.solvers.pack import Pack
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu

_POWER_ITERATIONS = 60
_MARGIN = 1.05  # since power iteration comes from below

_LIVE_ITERATIONS, _LIVE_MARGIN = 30, 1.1  # at each call of a layer

_ORDINARY = 10  # the ratio of gains that is not yet uneven
_NO_GAIN = 1e-15  # of the largest, which is the rounding of a 0
_PROBES = 16
_FRAME_ERROR = 1e-5  # which a transform stays within even if it works in float32


def bounds_of(term: Term, machine: Machine) -> dict[Variable, Operand]:
    """Return a bound on the norm of the term's operator from each variable that it depends on.

    It is a leaf if the operator is live, and otherwise a float.
    """
    if term.variables and any(leaf.is_live for leaf in term.leaves):
        return {v: _live_bound(term, v, machine) for v in term.variables}
    bounds = dict(term.bounds(machine.device))
    # A matrix's bound may be far too high. A user's may also be missing, or even too low.
    # So may that of a complex kernel, which is the sum of its two parts' bounds.
    is_loose = any(c.is_complex and c.name != "weight" for c in coefficients_of(term.fn.lin_op))
    if is_loose or any(isinstance(n, Callback | MatMul | SparseMatMul) for n in term.nodes):
        for v, bound in term.bounds(machine.device).items():
            norm = estimate([term], [v], machine)
            bounds[v] = bound if norm <= bound <= _MARGIN * norm else _MARGIN * norm
    return {v: bound for v, bound in bounds.items() if bound}


def _live_bound(term: Term, v: Variable, machine: Machine) -> Known:
    """Return a leaf that finds it by power iteration, for each problem of a batch."""
    p = Leaf((), node_of(v).shape, "probe")
    image = term.adjoint(term.linear({v: p}))[v]
    length = root(sum_of(square(image)))
    (body,) = machine.separated([image * ratio(1, length)], [p])
    noise = fixed("probe", np.random.default_rng(0).standard_normal(p.shape, "float32"))
    (length,) = substituted([length], {p: Loop.of(noise, Argument((), (), 0), body, p)})
    program = Program("bound", [either(_LIVE_MARGIN * root(length), 1)])
    batch = 0 if all(leaf.is_shared for leaf in term.leaves) else machine.batch

    def find(device: Gpu | None, dtype: str) -> Array:
        (bound,) = program(device, dtype, (), [_LIVE_ITERATIONS], batch=batch)
        return bound.reshape(batch or ())

    return Derived("bound", (), find, term.leaves, machine.dtype)


def evenness(last: Node, v: Variable, gains: Callable[[Node], tuple[float, float]]) -> float:
    """Estimate the share of its norm that a linear graph has on its weakest elements of `v`.

    It is 1 unless rows or columns differ greatly in size. A residual that is small beside the norm
    can then still be large beside the weak ones.
    """
    least, most = {node_of(v): 1.0}, {node_of(v): 1.0}
    for node in in_order([last]):
        if inputs := [source for source in node.inputs if most.get(source)]:
            weakest, strongest = gains(node)
            least[node] = weakest * min(least[source] for source in inputs)
            most[node] = strongest * max(most[source] for source in inputs)
    return min(_ORDINARY * least[last] / most[last], 1) if most.get(last) else 1.0


def gains_of(machine: Machine, node: Node) -> tuple[float, float]:
    """Return the least and the largest gain of a node's parts, leaving out those that have none."""
    if (product := factors_of(node)) and isinstance(weight := product[1], Known):
        parts = [abs(weight.array.astype("float64"))]
    elif isinstance(node, MatrixProduct | MatMul) and isinstance(node.inputs[1], Known):
        parts = _singular_values(node.inputs[1])
    elif isinstance(node, SparseMatMul):
        parts = [np.sqrt((node.matrix() ** 2).sum(axis)) for axis in (0, 1)]
    elif isinstance(node, Callback):
        parts = [row_norms(each, machine) for each in (node, node.pulled(node, 0))]
    else:
        return 1.0, 1.0
    largest = max(float(part.max()) for part in parts)
    smallest = [float(np.where(part > _NO_GAIN * largest, part, largest).min()) for part in parts]
    return min(smallest), largest


def _singular_values(matrices: Known) -> list[Array]:
    """Return the singular values of some matrices.

    Where those would take long, the norms of the rows and columns stand in for them.
    """
    if matrices.size > MOST_DECOMPOSED:
        return [np.linalg.norm(matrices.array.astype("float64"), axis=axis) for axis in (-1, -2)]
    return [np.linalg.svd(matrices.host_array.astype("float64"), compute_uv=False)]


def row_norms(node: Node, machine: Machine) -> Array:
    """Estimate them from the operator's images of noise."""
    assert isinstance(node, Callback)
    random, source = np.random.default_rng(0), node.inputs[0]
    probes = (machine.noise(source.size, random).reshape(source.shape) for _ in range(_PROBES))
    return np.sqrt(sum(node.call(p).astype("float64") ** 2 for p in probes) / _PROBES)


def frame_bound(term: Term, machine: Machine) -> float:
    """Return c if K Kᵀ = c I on one variable, as for an orthogonal transform, and otherwise 0."""
    if len(term.variables) > 1 or term.size > node_of(term.variables[0]).size:
        return 0.0
    u = Leaf((), term.shape, "probe")
    gram = machine.program("gram", [term.linear(term.adjoint(u))], u)
    noise = machine.noise(term.size, np.random.default_rng(0))
    image, noise = gram(machine.device, machine.dtype, [noise])[0], noise.astype("float64")
    factor = float((image * noise).sum() / (noise * noise).sum())
    error = float(abs(image - factor * noise).max())
    return factor if error <= _FRAME_ERROR * factor else 0.0


def orthogonal_gain(term: Term, machine: Machine) -> float:
    """Return c if K is an `fft` or a `wavelet` of one whole variable, so that KᵀK = K Kᵀ = c I.

    No `Constant` may be in it, since a gradient asks what happens at other values.
    """
    is_square = term.size == node_of(term.variables[0]).size
    is_fixed = not any(each.expression for each in coefficients_of(term.fn.lin_op))
    return frame_bound(term, machine) if is_square and is_fixed and term.has_transform else 0.0


def estimate(terms: Sequence[Term], variables: Sequence[Variable], machine: Machine) -> float:
    """Estimate the norm of the stacked operators, from below."""
    layout = Pack("x", {v: node_of(v).shape for v in variables})
    images = [(term, term.linear(layout.nodes)) for term in terms]
    gram = machine.program("gram", [layout.joined(adjoint(images, variables))], layout.leaf)
    x, length = machine.noise(layout.size, np.random.default_rng(0)), 0.0
    for _ in range(_POWER_ITERATIONS):
        (x,) = gram(machine.device, machine.dtype, [x])
        if not (length := float(np.linalg.norm(x.astype("float64")))):
            break
        x = machine.put(x / length)
    if not isfinite(length):
        raise ValueError(f"An operator in {terms[0].fn!r} gives NaN or infinity on finite input.")
    return sqrt(length)
