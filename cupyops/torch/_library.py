"""Registers a pass as a torch operator, for compilers, tracers, vmap and tensor subclasses."""

from collections.abc import Sequence
from typing import Any, get_type_hints

import torch

from cupyops.runtime.operator import Describe, Operator, Wrt, frozen
from cupyops.torch import _execute
from cupyops.torch._parameters import settle
from cupyops.torch._versions import IS_RECENT

_SCHEMA_TYPES = {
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
    """`wrt` as one number, because torch takes an empty list for a list of tensors."""
    return sum([1 << i for i in wrt])


def decode(operator: Operator, bits: int, options: Sequence[Any]) -> tuple[Any, Wrt]:
    """The options and `wrt`, from a registered operator's arguments."""
    wrt = tuple(i for i in range(bits.bit_length()) if bits >> i & 1)
    return operator.options(*map(frozen, options)), wrt


def register(name: str, operator: Operator, describe: Describe) -> Any:
    """Define `cupyops::name(tensors, to_bits(wrt), *options)`, which gives the pass's outputs."""
    qualified = f"cupyops::{name}"
    hints = get_type_hints(operator.options)
    options = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in hints.items())
    torch.library.define(qualified, f"(Tensor[] tensors, int wrt, {options}) -> Tensor[]")
    registered = getattr(torch.ops.cupyops, name).default

    def real(tensors: Sequence[torch.Tensor], bits: int, *rest: Any) -> list[torch.Tensor]:
        options, wrt = decode(operator, bits, rest)
        if operator.parameters:
            options = settle(operator, tensors[operator.images :], options)
        return _execute.run(operator, describe, tensors, options, wrt)

    def fake(tensors: Sequence[torch.Tensor], bits: int, *rest: Any) -> list[torch.Tensor]:
        forms = [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]
        step = _execute.describe_tensors(operator, describe, forms, *decode(operator, bits, rest))
        host, device = torch.device("cpu"), tensors[0].device
        return [_execute.allocator(spec, host if spec.host else device)() for spec in step.outputs]

    def batched(
        info: Any, in_dims: Any, tensors: Sequence[torch.Tensor], *rest: Any
    ) -> tuple[list[torch.Tensor], list[int]]:
        mapped = list(zip(tensors, in_dims[0], strict=True))
        # A slice along any axis but the outermost has gaps, which a saved array must not have.
        stacks = [t if axis is None else t.movedim(axis, 0).contiguous() for t, axis in mapped]
        slices = [
            registered(
                [t if axis is None else t[i] for t, axis in zip(stacks, in_dims[0], strict=True)],
                *rest,
            )
            for i in range(info.batch_size)
        ]
        outputs = [torch.stack(parts) for parts in zip(*slices, strict=True)]
        return outputs, [0] * len(outputs)

    torch.library.impl(qualified, "default", real)
    torch.library.register_fake(qualified, fake)
    if IS_RECENT:
        torch.library.register_vmap(qualified, batched)
    return registered
