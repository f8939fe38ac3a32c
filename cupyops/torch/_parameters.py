"""An operator's parameters in torch: numbers, or small tensors on the host or the GPU."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cupyops.runtime import checks
from cupyops.runtime.aliases import AnyOptions
from cupyops.runtime.arrays import unmasked
from cupyops.runtime.operator import Operator


def gather(
    operator: Operator, inputs: Sequence[Any], options: AnyOptions
) -> tuple[list[Any], AnyOptions]:
    """Return the inputs with every parameter as a tensor, and the settled options."""
    images, values = inputs[: operator.images], inputs[operator.images :]
    device = images[0].device if isinstance(images[0], Tensor) else torch.device("cpu")
    names = operator.inputs[operator.images :]
    tensors = [_as_tensor(name, value, device) for name, value in zip(names, values, strict=True)]
    if torch._C._are_functorch_transforms_active():
        # Each call of a vmap may have values of its own, which are too many to travel by value.
        tensors = [
            t.to(device) if isinstance(v, (Tensor, tuple, list)) and not _numbers(v) else t
            for v, t in zip(values, tensors, strict=True)
        ]
    # A compiler knows the numbers, but not the tensors that are made of them.
    known = [value if _numbers(value) else t for value, t in zip(values, tensors, strict=True)]
    return [*images, *tensors], settle(operator, known, options)


def settle(operator: Operator, values: Sequence[Any], options: AnyOptions) -> AnyOptions:
    """Check the parameters that the host can see, and fill in the options that follow from them."""

    def read(i: int, wait: bool) -> list[float] | None:
        value = values[i]
        if not isinstance(value, Tensor):
            return [float(v) for v in (value if isinstance(value, (tuple, list)) else (value,))]
        if torch.compiler.is_compiling() or value.is_meta:
            return None
        if wait:
            readable = value.is_cpu or not torch.cuda.is_current_stream_capturing()
        else:
            # Under a transform a tensor may be a batch. The registered operator checks it then.
            readable = value.is_cpu and not torch._C._are_functorch_transforms_active()
            readable = readable and not torch._C._len_torch_dispatch_stack()
        return flat(value) if readable else None

    assert operator.settle
    return operator.settle(options, read)


def changing_numbers(
    operator: Operator, image: Any, options: AnyOptions
) -> tuple[Tensor | None, AnyOptions]:
    """Return the numbers and the options for an operator's `numbered` twin, if the compiler has
    seen one of those numbers change. As a float, each value would compile again."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which is slow to import

    assert operator.numbered is not None
    values = [getattr(options, name, None) for name in operator.numbered.names]
    known = {n: v for n, v in zip(operator.numbered.names, values, strict=True) if v is not None}
    if not isinstance(image, Tensor) or not _numbers([*known.values()]):
        return None, options
    if all(has_static_value(value) for value in known.values()):
        return None, options
    if (stand_ins := operator.numbered.stand_ins(options, known)) is None:
        return None, options
    one = torch.ones((), dtype=torch.float64, device=image.device)
    return torch.stack([one if value is None else one * value for value in values]), stand_ins


def flat(tensor: Tensor) -> list[float]:
    values: Any = (tensor.flatten() if tensor.ndim > 1 else tensor).tolist()
    return values if tensor.ndim else [values]  # type: ignore[no-any-return]


def _numbers(value: Any) -> bool:
    parts = value if isinstance(value, (tuple, list)) else (value,)
    return all(isinstance(part, (float, int)) for part in parts)


def _as_tensor(name: str, value: Any, device: torch.device) -> Tensor:
    """Return a parameter on the host or the images' device. Autograd takes a gradient back."""
    if isinstance(value, Tensor):
        if value.dtype == torch.bool or value.is_complex():
            raise TypeError(f"{name} has type {value.dtype}, but it must hold real numbers.")
        return value if value.is_cpu or value.device == device else value.to(device)
    if _numbers(value) and not torch.compiler.is_compiling():
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    if isinstance(value, Real):
        # A tensor on the host would keep a compiler from using CUDA graphs.
        return torch.full((), float(value), dtype=torch.float64, device=device)
    if isinstance(value, (tuple, list)):
        return _stack(name, [_as_tensor(name, part, device) for part in value], device)
    if hasattr(value, "__array__"):
        array = unmasked(name, value) if isinstance(value, np.ma.MaskedArray) else value
        return _as_tensor(name, torch.tensor(array, device="cpu"), device)
    raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}.")


def _stack(name: str, parts: list[Tensor], device: torch.device) -> Tensor:
    checks.one_number_each(name, [part.shape for part in parts])
    parts = [part.reshape(()) if part.ndim else part for part in parts]
    if not all(part.is_cpu for part in parts):
        # A fill, unlike a copy from the host, neither waits nor breaks a CUDA graph's capture.
        parts = [
            part * torch.ones_like(part, device=device) if part.is_cpu else part for part in parts
        ]
    return torch.stack(parts)
