"""Registers a pass as a torch operator, for compilers, tracers, vmap and tensor subclasses."""

from collections.abc import Sequence
from typing import Any, get_type_hints

import torch

from cupyops.runtime.operator import Describe, Operator, Wrt, frozen
from cupyops.torch import _execute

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


def from_bits(bits: int) -> Wrt:
    return tuple(i for i in range(bits.bit_length()) if bits >> i & 1)


def register(name: str, operator: Operator, describe: Describe) -> Any:
    """Define `cupyops::name(tensors, to_bits(wrt), *options)`, which gives the pass's outputs."""
    qualified = f"cupyops::{name}"
    hints = get_type_hints(operator.options)
    options = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in hints.items())
    torch.library.define(qualified, f"(Tensor[] tensors, int wrt, {options}) -> Tensor[]")
    registered = getattr(torch.ops.cupyops, name).default

    def real(tensors: Sequence[torch.Tensor], wrt: int, *options: Any) -> list[torch.Tensor]:
        return _execute.run(
            operator, describe, tensors, operator.options(*map(frozen, options)), from_bits(wrt)
        )

    def fake(tensors: Sequence[torch.Tensor], wrt: int, *options: Any) -> list[torch.Tensor]:
        forms = [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]
        rest = operator.options(*map(frozen, options)), from_bits(wrt)
        step = _execute.describe_tensors(operator, describe, forms, *rest)
        return [_execute.allocator(spec, tensors[0].device)() for spec in step.outputs]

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
    torch.library.register_vmap(qualified, batched)
    return registered
