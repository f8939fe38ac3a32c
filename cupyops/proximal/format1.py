"""Turns the states in a pickle of format 1, which are objects' own attributes, into format 2's.

Such a pickle also names classes by their private paths: those in `nodes`, `Data`, `Terms`,
`Program`, `Model` and `Term` among them. The stored files in tests/data hold them to that.
"""

import re
from ast import literal_eval
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from cupyops.proximal.expression import PRODUCT, SUM, Call, Hidden, LinOp
from cupyops.proximal.nodes.sparse import Sparse
from cupyops.proximal.nodes.whole import Callback, FourierFilter

_State = Mapping[str, Any]

_OF_EXPRESSION = ("_node", "_words", "_tightness", "_operands")


def expression(old: _State) -> _State:
    return _state(old, _OF_EXPRESSION, steps=_steps(old))


def variable(old: _State, kind: type) -> _State:
    fields = {"shape": old["_node"].shape, "created": (old["_serial"],), "hidden": kind is Hidden}
    return _state(old, (*_OF_EXPRESSION, "_serial", "_value"), value=old["_value"], **fields)


def constant(old: _State) -> _State:
    return _state(old, (*_OF_EXPRESSION, "_data"), value=old["_data"].array)


def graph(old: _State) -> _State:
    own = ("_variables", "_expr", "_root", "_starts", "_input_size", "_output_size")
    return _state(old, (*own, "_forward", "_adjoint", "norm_bound"), expression=old["_expr"])


def problem(old: _State) -> _State:
    own = ("_solver", "_model", "_machines", "_methods", "_last", "_result")
    functions = [term.fn for term in old["_model"].terms]
    result = old["_result"] and vars(old["_result"])
    return _state(old, own, functions=functions, solver=old["_solver"], result=result)


def _state(old: _State, own: tuple[str, ...], **fields: Any) -> _State:
    return {**fields, "attributes": {name: each for name, each in old.items() if name not in own}}


def _steps(old: _State) -> list[Call]:
    """Read an expression's call from its text, and the call's arrays from its node."""
    node, words, operands = old["_node"], old["_words"], old["_operands"]
    x = operands[0]
    if old["_tightness"] == SUM:
        return [("subtract", *operands) if " - " in words else ("sum", operands)]
    if old["_tightness"] == PRODUCT:
        return [("negate", x) if words[0] == "-" else ("mul_elemwise", node.weight.array, x)]
    if isinstance(node, Callback) and len(words) == 3:
        return [("LinOpFactory", x, node.shape, node.forward, node.adjoint, node.norm_bound)]
    name, texts = words[0].removesuffix("("), words[1:-1:2]
    match name:
        case "vstack" | "hstack":
            return [(name, operands)]
        case "conv" | "conv_nofft":
            dims = [int(re.findall(r"\d+", text)[-1]) for text in texts[2:]]
            return [(name, _kernel(node, texts[0]), x, *dims)]
        case "pxwise_matrixmult":
            return [(name, node.matrices.array, x)]
        case "mul_color" if texts[1].startswith("array"):
            return [(name, x, node.matrices.array)]
        case "uneven_subsample":
            return [(name, x, _taps(node, x, 1)[0][..., 0])]
        case "warp":  # whose H was not stored, but only the four taps of each pixel
            indices, weights = _taps(node, x, 4)
            return [
                ("uneven_subsample", x, indices),
                ("pxwise_matrixmult", weights[..., None, :], {"step": 0}),
                ("reshape", {"step": 1}, node.shape),
            ]
    return [(name, x, *map(literal_eval, texts[1:]))]


def _kernel(node: Any, text: str) -> np.ndarray:
    shape = tuple(map(int, re.findall(r"\d+", text))) if text.startswith("array") else ()
    if not isinstance(node, FourierFilter):
        return node.kernel.array.reshape(shape)  # type: ignore[no-any-return]
    axes, taps = tuple(range(node.dims)), shape[: node.dims]
    wrapped = np.fft.irfftn(node.response.array, node.shape[: node.dims], axes)
    wrapped = np.roll(wrapped, [n // 2 for n in taps], axes)[tuple(map(slice, taps))]
    kernel = np.zeros((*taps, *wrapped.shape[node.dims :]))
    kernel[tuple(map(slice, wrapped.shape))] = wrapped
    return kernel.reshape(shape)


def _taps(node: Sparse, x: LinOp, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each element's indices and weights, on a new last axis. An absent tap has index -1."""
    channels = prod(x.shape[len(x.shape) - node.channels :])
    offsets = node.offsets.array
    entries = offsets[:-1, None, None] + np.arange(count) + np.zeros((channels, 1), int)
    entries = np.where(entries < offsets[1:, None, None], entries, -1)
    flat = np.append(node.columns.array, 0)[entries] * channels + np.arange(channels)[:, None]
    indices = np.where(entries < 0, -1, np.unravel_index(flat, x.shape))
    weights = np.append(node.weights.array, 0)[entries]
    return indices.reshape(-1, *node.shape, count), weights.reshape(*node.shape, count)
