"""Arrays in: anything that a user passes becomes a NumPy or CuPy array, with no copy."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from cupyops.runtime.gpu import Gpu, gpu, import_cupy
from cupyops.runtime.spec import numpy_dtype

_DLPACK_HOST = (1, 3)  # plain and pinned memory
_DLPACK_CUDA = (2, 13)  # plain and managed memory


def as_array(name: str, value: Any) -> Any:
    """A view of `value` where it lives. On a GPU, it is safe to use on CuPy's current stream."""
    cupy = sys.modules.get("cupy")
    if type(value) is np.ndarray or (cupy and isinstance(value, cupy.ndarray)):
        return value
    if _is_instance(value, "torch", "Tensor"):
        if value.requires_grad:
            raise TypeError(
                f"{name} is a tensor that requires a gradient, which the array API would lose. "
                f"Use cupyops.torch, or pass {name}.detach()."
            )
        # DLPack carries neither of torch's lazy flags, and NumPy's end of it has no bfloat16.
        value = value.resolve_conj().resolve_neg()
        if value.is_cpu and str(value.dtype) == "torch.bfloat16":
            return value.view(sys.modules["torch"].int16).numpy().view(numpy_dtype("bfloat16"))
    if _is_instance(value, "PIL.Image", "Image") and value.mode in ("P", "PA"):
        raise TypeError(f'{name} holds palette indices, not colours. Pass {name}.convert("RGB").')
    if hasattr(value, "__dlpack_device__"):
        kind, _ = value.__dlpack_device__()
        if kind in _DLPACK_CUDA:
            return import_cupy().from_dlpack(value)
        if kind not in _DLPACK_HOST:
            raise TypeError(f"{name} is on DLPack device type {kind}, not the host or a CUDA GPU.")
        if not hasattr(value, "__array__"):
            return np.from_dlpack(value)
    elif hasattr(value, "__cuda_array_interface__"):
        return import_cupy().asarray(value)
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers, not {type(value).__name__}.")
    return array


def is_colour_picture(value: Any) -> bool:
    """Whether `value` is a PIL image with a channel axis, which always comes last."""
    return _is_instance(value, "PIL.Image", "Image") and len(value.getbands()) > 1


def device_of(array: Any) -> Gpu | None:
    """The GPU that holds a CuPy array, or None for a NumPy array."""
    return None if isinstance(array, np.ndarray) else gpu(array.data.device_id)


def mixed_devices(names: Sequence[str], devices: Sequence[object]) -> TypeError:
    places = " and ".join(
        f"{name} is on {device or 'cpu'}" for name, device in zip(names, devices, strict=True)
    )
    return TypeError(f"{places}. Move them to one device.")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` for an optional package, without importing it."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, getattr(loaded, name))
