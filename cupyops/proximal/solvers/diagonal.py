"""The diagonal of Kᵀ W K, as a graph.

It is the transpose of K's squared entries, applied to W's diagonal. Squaring each node alone gives
that exactly if no two paths join an input to one output, and else about.
"""

from dataclasses import replace
from functools import partial
from math import prod

from cupyops.compiler.graph.formulas import larger, spread, square
from cupyops.compiler.graph.fourier import Fourier, FourierFilter
from cupyops.compiler.graph.indexing import sliced
from cupyops.compiler.graph.known import Given, Known, table
from cupyops.compiler.graph.linear import vjp, weight_of
from cupyops.compiler.graph.matrices import MatMul, MatrixProduct, SparseMatMul
from cupyops.compiler.graph.node import Map, Node, Operand
from cupyops.compiler.graph.pairs import ComplexProduct
from cupyops.compiler.graph.stencils import Convolve, Gradient
from cupyops.compiler.graph.sums import sum_of, summed
from cupyops.compiler.graph.whole import Applied, Callback
from cupyops.proximal.expression import node_of
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Term, Unknowns
from cupyops.proximal.solvers.norms import row_norms

_ROUNDINGS = 100  # of the mean, under which a Fourier transform's result is noise


def diagonal(term: Term, weights: Operand, machine: Machine) -> Unknowns:
    leaves, pulled = [node_of(v) for v in term.variables], partial(_pulled, machine)
    parts = vjp(term.operator, spread(weights, term.shape), leaves, pulled)
    return dict(zip(term.variables, parts, strict=True))


def _pulled(machine: Machine, node: Node, u: Node, position: int) -> Operand:
    x = node.inputs[0]
    match node:
        case Map():
            return square(weight) * u if (weight := weight_of(node)) else u
        case ComplexProduct():
            last = (len(u.shape) - 1,)
            squares = summed(square(node.inputs[1]), (len(node.inputs[1].shape) - 1,))
            return spread(0.5 * squares * summed(u, last), x.shape)
        case Fourier():
            return spread(float(prod(node.lengths)) * _mean(u), x.shape)
        case Convolve() | MatrixProduct() | MatMul() | SparseMatMul():
            _, coefficient, *rest = node.inputs
            return replace(node, inputs=(x, _squared(coefficient), *rest)).pulled(u, 0)
        case FourierFilter():
            spread_back = FourierFilter.of(x, _squared(node.kernel), node.dims).pulled(u, 0)
            return larger(spread_back, _ROUNDINGS * machine.epsilon * _mean(spread_back))
        case Gradient():
            return 2 * sliced(summed(u, (len(x.shape),)), x.shape)
        case Applied():  # which is orthogonal, or interpolates with weights that add up to 1
            return spread(min(node.size / x.size, 1) * node.size / x.size * _mean(u), x.shape)
        case Callback():
            return _mean(u) * square(Given("norms", row_norms(node.pulled(u, 0), machine)))
    return node.pulled(u, position)


def _squared(leaf: Node) -> Known:
    assert isinstance(leaf, Known)
    return table("squares", leaf.shape, lambda xp, array: array * array, leaf)


def _mean(node: Node) -> Node:
    return sum_of(node) / float(node.size)
