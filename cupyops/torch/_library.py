"""Registers a pass as a torch operator, for compilers, tracers, vmap and tensor subclasses."""

from collections.abc import Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from cupyops.runtime.aliases import AnyOptions
from cupyops.runtime.lists import summarised
from cupyops.runtime.operator import Describe, Operator, Wrt
from cupyops.runtime.plans import Form
from cupyops.torch import _execute
from cupyops.torch._execute import Task
from cupyops.torch._parameters import settle
from cupyops.torch._versions import IS_RECENT
from cupyops.torch._vmap import stacks

# An option that is one number or several. A registered operator always gets a list of it.
_ONE_OR_SEVERAL = {int | tuple[int, ...]: "int[]", float | tuple[float, ...] | None: "float[]?"}
_SCHEMA_TYPES = {
    **_ONE_OR_SEVERAL,
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    bool | None: "bool?",
    float | None: "float?",
    str | None: "str?",
    tuple[int, ...] | None: "SymInt[]?",
    tuple[float, ...] | None: "float[]?",
}


def to_bits(wrt: Wrt) -> int:
    """Return `wrt` as one number, because torch takes an empty list for a list of tensors."""
    return sum([1 << i for i in wrt])


def options_as_lists(operator: Operator) -> list[int]:
    """Return the indices of the options that may be one number or several."""
    hints = get_type_hints(operator.options).values()
    return [i for i, hint in enumerate(hints) if hint in _ONE_OR_SEVERAL]


def decode(operator: Operator, bits: int, options: Sequence[Any]) -> tuple[AnyOptions, Wrt]:
    """Return the options and `wrt`, from a registered operator's arguments."""
    wrt = tuple(i for i in range(bits.bit_length()) if bits >> i & 1)
    return operator.options(*[tuple(o) if isinstance(o, list) else o for o in options]), wrt


def register(name: str, operator: Operator, describe: Describe) -> Any:
    """Define `cupyops::name(tensors, to_bits(wrt), stacked, *options)`, which gives the pass's
    outputs."""
    qualified = f"cupyops::{name}"
    hints = get_type_hints(operator.options)
    options = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in hints.items())
    schema = f"(Tensor[] tensors, int wrt, int stacked, {options}) -> Tensor[]"
    # An owner's arrays may change, and must not land in a compiled CUDA graph's memory.
    tags = [torch.Tag.cudagraph_unsafe] if operator.owner and IS_RECENT else []
    torch.library.define(qualified, schema, tags=tags)
    registered = getattr(torch.ops.cupyops, name).default

    def real(tensors: Sequence[Tensor], bits: int, stacked: int, *rest: Any) -> list[Tensor]:
        options, wrt = decode(operator, bits, rest)
        if operator.parameters:
            options = settle(operator, tensors[operator.images :], options)
        return _execute.run(Task(operator, describe, wrt, stacked), tensors, options)

    def fake(tensors: Sequence[Tensor], bits: int, stacked: int, *rest: Any) -> list[Tensor]:
        options, wrt = decode(operator, bits, rest)
        forms: Sequence[Form] = [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]
        if operator.listed(options):
            forms, options = summarised(forms, options, stacked)
        step = _execute.describe_tensors(Task(operator, describe, wrt, stacked), forms, options)
        return [_execute.empty(spec, tensors[0].device) for spec in step.outputs]

    def batched(
        info: Any, axes: Any, tensors: Sequence[Tensor], bits: int, stacked: int, *rest: Any
    ) -> tuple[list[Tensor], list[int]]:
        outputs = registered(stacks(tensors, axes[0]), bits, stacked + 1, *rest)
        return outputs, [0] * len(outputs)

    torch.library.impl(qualified, "default", real)
    torch.library.register_fake(qualified, fake)
    if IS_RECENT:
        torch.library.register_vmap(qualified, batched)
    return registered
