"""Arrays in: anything that a user passes becomes a NumPy or CuPy array, with no copy."""

import struct
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import starmap
from numbers import Number
from types import SimpleNamespace

import numpy as np

from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.gpu import Gpu, gpu
from cupyops.runtime.installation import import_cupy
from cupyops.runtime.spec import numpy_dtype

_DLPACK_HOST = (1, 3)  # plain and pinned memory
_DLPACK_CUDA = (2, 13)  # plain and managed memory


def as_array(name: str, value: ArrayLike) -> Array:
    """Return a view of `value` where it lives.

    On a GPU, it is safe to use on CuPy's current stream.
    """
    cupy = sys.modules.get("cupy")
    if type(value) is np.ndarray or (cupy and isinstance(value, cupy.ndarray)):
        return value
    if isinstance(value, list | tuple):
        return _from_list(name, value)
    if isinstance(value, np.ndarray):
        return unmasked(name, value)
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
    if is_picture(value) and value.mode in ("P", "PA"):
        raise TypeError(f'{name} holds palette indices, not colours. Pass {name}.convert("RGB").')
    if hasattr(value, "__dlpack_device__"):
        kind, _ = value.__dlpack_device__()
        if kind in _DLPACK_CUDA:
            return _from_dlpack(value)
        if kind not in _DLPACK_HOST:
            raise TypeError(f"{name} is on DLPack device type {kind}, not the host or a CUDA GPU.")
        if not hasattr(value, "__array__"):
            return np.from_dlpack(value)
    elif hasattr(value, "__cuda_array_interface__"):
        return _from_cuda_array_interface(value)
    return _of_numbers(name, value, unmasked(name, value))


def as_integers(name: str, value: ArrayLike) -> Array:
    """Return an array that ought to hold integers. On the host it is a copy, in which floats that
    are all whole have become integers."""
    if isinstance(value, list | tuple) and _opens_with_a_number(value):
        array = _from_numbers(name, value)
    elif device_of(array := as_array(name, value)):
        return array
    is_whole = array.dtype.kind == "f" and (np.isfinite(array) & (array == array.round())).all()
    return array.astype(np.int64 if is_whole else array.dtype.newbyteorder("="))


def integer_rows(rows: Iterable[Sequence[int]], width: int) -> np.ndarray:
    """Return the rows as a matrix, or raise `struct.error` unless each holds `width` integers.

    Its columns are dense, which makes NumPy's work on a narrow matrix three times as fast.
    """
    packed = [*starmap(struct.Struct(f"{width}q").pack, rows)]
    return np.ndarray((len(packed), width), np.int64, b"".join(packed)).copy("F")


def unmasked(name: str, value: ArrayLike) -> np.ndarray:
    """Return a host array as a plain NumPy one, unless that would lose a mask."""
    array = np.asanyarray(value)
    if np.ma.is_masked(array):
        raise ValueError(
            f"{name} is a masked array, and the numbers under its mask would count as data. Pass "
            f"{name}.filled(0). To leave those elements out, give ~{name}.mask as the mask of ssim "
            "or as the weight of a function such as weighted_sum_squares."
        )
    return np.asarray(array)


def is_lazy(value: ArrayLike) -> bool:
    """Whether `value` is a Dask array whose shape is known."""
    return _is_instance(value, "dask.array", "Array") and not np.isnan(value.size)


def is_picture(value: ArrayLike) -> bool:
    """Whether `value` is a PIL image."""
    return _is_instance(value, "PIL.Image", "Image")


def is_colour_picture(value: ArrayLike) -> bool:
    """Whether `value` is a PIL image with a channel axis, which always comes last."""
    return is_picture(value) and len(value.getbands()) > 1


def device_of(array: Array) -> Gpu | None:
    """Return the GPU that holds a CuPy array, or None for a NumPy array."""
    return None if isinstance(array, np.ndarray) else gpu(array.data.device_id)


def mixed_devices(names: Sequence[str], devices: Sequence[object]) -> TypeError:
    places = " and ".join(
        f"{name} is on {device or 'cpu'}" for name, device in zip(names, devices, strict=True)
    )
    return TypeError(f"{places}. Move them to one device.")


def _of_numbers(name: str, value: ArrayLike, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers, not {type(value).__name__}.")
    return array


def _opens_with_a_number(value: ArrayLike) -> bool:
    """Whether nested lists hold no array where they begin."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | Number | np.generic | list | tuple)


def _from_numbers(name: str, items: Sequence[ArrayLike]) -> np.ndarray:
    """Read nested lists of numbers, much faster than `_from_list` does."""
    are_rows = bool(items) and {list, tuple}.issuperset(map(type, items))
    if are_rows and items[0] and type(items[0][0]) is int:
        with suppress(struct.error):
            return integer_rows(items, len(items[0]))
    try:
        return np.array(items)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths.") from error


def _from_list(name: str, items: Sequence[ArrayLike]) -> np.ndarray:
    """Stack numbers or host arrays, each of which is checked as it would be alone."""
    if all(isinstance(item, Number) for item in items):
        return _of_numbers(name, items, np.asarray(items))
    parts = [as_array(f"{name}[{i}]", item) for i, item in enumerate(items)]
    if any(map(device_of, parts)):
        fault = "arrays on a GPU. Stack them, as with cupy.stack"
    elif len(shapes := sorted({part.shape for part in parts})) > 1:
        fault = f"items of shapes {shapes[0]} and {shapes[-1]}. Pass them in separate calls"
    else:
        return np.stack(parts)
    raise _NotOneArray(f"{name} must be one array, but is a {type(items).__name__} of {fault}.")


class _NotOneArray(TypeError, ValueError):
    """The error for a list that is no array. It is of the kinds that NumPy and CuPy each raise."""


def _from_dlpack(value: ArrayLike) -> Array:
    cupy = import_cupy()
    _, index = value.__dlpack_device__()
    if cupy.cuda.get_current_stream(index).ptr != cupy.cuda.runtime.streamPerThread:
        return cupy.from_dlpack(value)
    # Torch refuses the per-thread default stream. That one waits for the legacy stream by itself.
    return cupy.from_dlpack(value.__dlpack__(stream=cupy.cuda.runtime.streamLegacy))


def _from_cuda_array_interface(value: ArrayLike) -> Array:
    """View the array, and wait for its stream on the GPU, where CuPy would wait on the host."""
    interface = value.__cuda_array_interface__
    unordered = SimpleNamespace(__cuda_array_interface__=interface | {"stream": None}, owner=value)
    array = import_cupy().asarray(unordered)
    if producer := interface.get("stream"):
        gpu(array.data.device_id).follow(producer)
    return array


def _is_instance(value: object, module: str, name: str) -> bool:
    """Whether a value is of an optional package's class. The package is not imported for this."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, getattr(loaded, name))
