"""Turns the states in a pickle of format 1, which are objects' own attributes, into format 2's.

Such a pickle also names private classes, in modules that are gone. Each opens as a `_Record`.
"""

import re
import sys
from ast import literal_eval
from collections.abc import Mapping
from functools import cache
from inspect import Signature
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from cupyops.proximal.expression import PRODUCT, SUM, Call, Hidden, LinOp

_State = Mapping[str, Any]

_GONE = """codegen codegen.fusion codegen.kernels data functions.graphs functions.kernel nodes
nodes.arithmetic nodes.indexing nodes.node nodes.pointwise nodes.sparse nodes.stencils nodes.sums
nodes.whole program"""

# The attribute that held each further argument of a function.
_ARGUMENTS = {name: f"_{name}" for name in ("weight", "delta", "mask", "lower", "upper")}
_ARGUMENTS |= {"group_dims": "_groups", "bp": "_counts"}
_ARGUMENTS |= {name: f"_{name}" for name in ("fn", "func", "fprime")}

_OF_EXPRESSION = ("_node", "_words", "_tightness", "_operands")


class _Record:
    """An object's attributes, or a named tuple's `items`."""

    items: tuple[Any, ...]

    def __new__(cls, *items: Any) -> "_Record":
        record = super().__new__(cls)
        record.items = items
        return record


@cache
def _record_class(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (_Record,), {})


for _name in (
    "cupyops.ops.resize.problem",
    *[f"cupyops.proximal.{each}" for each in _GONE.split()],
):
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name])["__getattr__"] = _record_class


def expression(old: _State) -> _State:
    return _state(old, _OF_EXPRESSION, steps=_steps(old))


def variable(old: _State, kind: type) -> _State:
    fields = {"shape": old["_node"].shape, "created": (old["_serial"],), "hidden": kind is Hidden}
    return _state(old, (*_OF_EXPRESSION, "_serial", "_value"), value=old["_value"], **fields)


def constant(old: _State) -> _State:
    return _state(old, (*_OF_EXPRESSION, "_data"), value=old["_data"].array)


def function(old: _State, constructor: Signature) -> _State:
    further = {name: _ARGUMENTS[name] for name in constructor.parameters if name in _ARGUMENTS}
    given = dict(zip(("alpha", "beta", "b", "c", "gamma", "d"), old["_terms"].items, strict=True))
    given |= {name: old[attribute] for name, attribute in further.items()}
    arguments = {k: each.array if isinstance(each, _Record) else each for k, each in given.items()}  # type: ignore[attr-defined]
    own = ("_lin_op", "_terms", "_programs", "_least", *further.values())
    return _state(old, own, expression=old["_lin_op"], arguments=arguments)


def graph(old: _State) -> _State:
    own = ("_variables", "_expr", "_root", "_starts", "_input_size", "_output_size")
    return _state(old, (*own, "_forward", "_adjoint", "norm_bound"), expression=old["_expr"])


def problem(old: _State) -> _State:
    own = ("_solver", "_model", "_machines", "_methods", "_last", "_result")
    functions = [term.fn for term in old["_model"].terms]
    result = vars(old["_result"]) if old["_result"] else None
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
    if type(node).__name__ == "Callback" and len(words) == 3:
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
    if type(node).__name__ != "FourierFilter":
        return node.kernel.array.reshape(shape)  # type: ignore[no-any-return]
    axes, taps = tuple(range(node.dims)), shape[: node.dims]
    wrapped = np.fft.irfftn(node.response.array, node.shape[: node.dims], axes)
    wrapped = np.roll(wrapped, [n // 2 for n in taps], axes)[tuple(map(slice, taps))]
    kernel = np.zeros((*taps, *wrapped.shape[node.dims :]))
    kernel[tuple(map(slice, wrapped.shape))] = wrapped
    return kernel.reshape(shape)


def _taps(node: Any, x: LinOp, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's indices and weights, on a new last axis. An absent tap has index -1."""
    channels = prod(x.shape[len(x.shape) - node.channels :])
    offsets = node.offsets.array
    entries = offsets[:-1, None, None] + np.arange(count) + np.zeros((channels, 1), int)
    entries = np.where(entries < offsets[1:, None, None], entries, -1)
    flat = np.append(node.columns.array, 0)[entries] * channels + np.arange(channels)[:, None]
    indices = np.where(entries < 0, -1, np.unravel_index(flat, x.shape))
    weights = np.append(node.weights.array, 0)[entries]
    return indices.reshape(-1, *node.shape, count), weights.reshape(*node.shape, count)
