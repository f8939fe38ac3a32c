"""What follows from a graph's being linear: its part without constants, its transpose, its norm."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cupyops.proximal.nodes.indexing import Slice, Stack, sliced
from cupyops.proximal.nodes.node import Node, in_order
from cupyops.proximal.nodes.pointwise import Add, Zero, total

_ROUNDING = 2**-22  # room for coefficients that were rounded to float32


def linear_part(root: Node, variables: Mapping[Node, Node]) -> Node:
    """The graph with a new node for each variable's, and all that depends on none as 0."""
    kept = dict(variables)
    for node in in_order(root):
        inputs = [kept[source] for source in node.inputs if source in kept]
        if not inputs:
            continue
        if isinstance(node, Add):
            kept[node] = total(inputs)
        else:
            zeros = (kept.get(source) or Zero((), source.shape) for source in node.inputs)
            kept[node] = _with_inputs(node, tuple(zeros))
    return kept[root]


def substituted(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """The graph with other nodes in the place of some. What depends on none of them is shared."""
    new = dict(replacements)
    for node in in_order(root):
        if node not in new and any(source in new for source in node.inputs):
            new[node] = _with_inputs(node, tuple(new.get(each, each) for each in node.inputs))
    return new.get(root, root)


def _with_inputs(node: Node, inputs: tuple[Node, ...]) -> Node:
    if isinstance(node, Slice):
        return sliced(inputs[0], node.shape, node.start)
    return replace(node, inputs=inputs)


def transposed(root: Node, u: Node, variables: Sequence[Node]) -> list[Node]:
    """The transpose of a linear graph, applied to `u`: a node for each variable."""
    shares: dict[Node, list[Node]] = defaultdict(list, {root: [u]})
    for node in reversed(in_order(root)):
        if node.inputs:
            for source, share in zip(
                node.inputs, node.transposed(total(shares[node])), strict=True
            ):
                shares[source].append(share)
    return [total(shares[variable]) for variable in variables]


def norm_bound(root: Node, variables: Sequence[Node]) -> float:
    """Each node gets a small matrix B, such that its norm is at most |B t| if its variables have
    the norms t. Stacking keeps the rows apart, so separate variables do not add up."""
    bounds = dict(zip(variables, np.eye(len(variables))[:, None], strict=True))
    for node in in_order(root):
        inputs = [bounds[source] for source in node.inputs]
        if isinstance(node, Zero):
            bounds[node] = np.zeros((1, len(variables)))
        elif isinstance(node, Stack):
            bounds[node] = np.concatenate(inputs)
        elif isinstance(node, Add):
            bounds[node] = np.sum([np.linalg.norm(b, axis=0, keepdims=True) for b in inputs], 0)
        elif inputs:
            if not np.isfinite(gain := node.gain()):
                return gain
            bounds[node] = gain * inputs[0]
    return float(np.linalg.norm(bounds[root], 2)) * (1 + _ROUNDING)
