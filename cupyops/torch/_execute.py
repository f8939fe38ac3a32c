"""Runs an operator's passes on plain tensors, with torch's memory and on torch's stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cupyops.runtime.gpu import Gpu, gpu
from cupyops.runtime.operator import Describe, Wrt, plan
from cupyops.runtime.spec import Spec


def run(
    describe: Describe, tensors: Sequence[torch.Tensor], options: Any, wrt: Wrt
) -> list[torch.Tensor]:
    """The outputs of one pass, which autograd does not see."""
    tensors = [tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in tensors]
    device = tensors[0].device
    forms = tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors])
    step, launcher = plan(describe, to_spec, forms, options, wrt, gpu_of(device))
    outputs = [empty(spec, device) for spec in step.outputs]
    if launcher is None:
        for output, value in zip(outputs, step.cpu(*map(_to_numpy, tensors)), strict=True):
            output.copy_(torch.from_numpy(np.asarray(value)))
    else:
        arrays = [*tensors, *outputs, *[empty(spec, device) for spec in step.scratch]]
        launcher([array.data_ptr() for array in arrays], stream_of(device))
    return outputs


def to_spec(shape: Sequence[int], strides: tuple[int, ...], dtype: torch.dtype) -> Spec:
    return Spec(tuple(shape), strides, str(dtype).removeprefix("torch."))


def empty(spec: Spec, device: torch.device) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype)
    return torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=device)


def gpu_of(device: torch.device) -> Gpu | None:
    kind = device.type
    if kind not in ("cuda", "cpu"):
        raise TypeError(f"The tensors are on {device}. Move them to a CUDA GPU or to the CPU.")
    return gpu(device.index) if kind == "cuda" else None


def stream_of(device: torch.device) -> int:
    # The public torch.cuda.current_stream() takes as long as a launch.
    return torch._C._cuda_getCurrentRawStream(device.index)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
