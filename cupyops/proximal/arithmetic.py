"""The sums, differences, products and quotients of expressions."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType

from cupyops.compiler.graph import pairs
from cupyops.compiler.graph.formulas import square, total
from cupyops.compiler.graph.known import Given, Known, table
from cupyops.compiler.graph.node import Node
from cupyops.compiler.graph.sums import summed
from cupyops.proximal.arrays import as_pairs, outward
from cupyops.proximal.expression import (
    PRODUCT,
    SUM,
    Coefficient,
    ExpressionLike,
    LinOp,
    Word,
    Words,
    as_expression,
    holds_complex,
    node_of,
    pairs_of,
    weight_from,
)
from cupyops.proximal.shapes import broadcasts, check_broadcasts
from cupyops.runtime.aliases import Array


def in_one_field(terms: Sequence[LinOp]) -> list[Node]:
    """Return the nodes of some expressions, which all hold pairs if any does."""
    is_complex = any(holds_complex(term) for term in terms)
    return [pairs_of(term) if is_complex else node_of(term) for term in terms]


def added(terms: Sequence[ExpressionLike]) -> LinOp:
    operands = list(map(as_expression, terms))
    words: list[Word] = [word for operand in operands for word in (" + ", (operand, SUM))]
    return LinOp(total(_aligned(operands)), ("sum", operands), words[1:], SUM)


def multiplied(weight: Coefficient, x: LinOp) -> LinOp:
    check_broadcasts(weight.name, weight.shape, x.shape)
    call = "mul_elemwise", weight, x
    node: Node
    if weight.is_complex:
        node = pairs.ComplexProduct((pairs_of(x), weight.leaf), (*x.shape, 2))
    else:
        node = (pairs.for_pairs(weight.leaf) if holds_complex(x) else weight.leaf) * node_of(x)
    return LinOp(node, call, [weight, " * ", (x, PRODUCT)], PRODUCT)


def subtracted(left: LinOp, right: LinOp) -> LinOp:
    first, second = _aligned([left, right])
    words: Words = [(left, SUM), " - ", (right, PRODUCT)]
    return LinOp(first - second, ("subtract", left, right), words, SUM)


def product(x: LinOp, other: ExpressionLike) -> LinOp:
    """Return ``x * other``. The factor that holds no variable, or the smaller, is the weight."""
    if isinstance(other, LinOp) and other.variables():
        return multiplied(weight_from(x), other)
    weight = weight_from(other)
    if not broadcasts(weight.shape, x.shape) and not x.variables():
        return multiplied(weight_from(x), as_expression(weight.stored))
    return multiplied(weight, x)


def quotient(x: LinOp, other: ExpressionLike) -> LinOp:
    """Return ``x / other``, which follows the divisor if that is a `Constant`."""
    divisor = weight_from(other)
    inverse = _inverse(divisor)
    if not divisor.expression:
        return multiplied(replace(divisor, leaf=Given("weight", inverse.array)), x)
    node = node_of(multiplied(replace(divisor, leaf=inverse), x))
    return LinOp(node, ("divide", x, divisor), [(x, PRODUCT), " / ", divisor], PRODUCT)


def _inverse(divisor: Coefficient) -> Known:
    leaf, is_complex = divisor.leaf, divisor.is_complex

    def invert(xp: ModuleType, array: Array) -> Array:
        values = outward(array, is_complex)
        if not (leaf.is_live or values.all()):
            raise ZeroDivisionError("An expression is divided by 0.")
        return as_pairs(xp.asarray(1 / values)) if is_complex else xp.asarray(1 / values)

    pair = (len(divisor.shape),)
    same = pairs.conjugated(leaf) / summed(square(leaf), pair) if is_complex else 1 / leaf
    return table("weight", leaf.shape, invert, leaf, definition=same)


def _aligned(terms: Sequence[LinOp]) -> list[Node]:
    """Return the nodes of terms that can be added. Only what holds no variable broadcasts."""
    largest = max(terms, key=lambda term: (term.size, len(term.shape)))
    for term in terms:
        fits = broadcasts(term.shape, largest.shape)
        if term.shape != largest.shape and (not fits or term.variables()):
            shapes = [each.shape for each in terms if each is term or each is largest]
            raise ValueError(
                f"Shapes {shapes[0]} and {shapes[-1]} cannot be added. Expressions need one "
                "shape, and an array must broadcast to it. To repeat one, use broadcast_to."
            )
    return in_one_field(terms)
