"""Checks of users' arrays, and the device and the type that a call works in."""

import numpy as np
from numpy.typing import DTypeLike

from cupyops.compiler.graph.known import Given, Lazy, dense
from cupyops.compiler.graph.pairs import COMPLEX, paired, unpaired
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks, gpu
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.gpu import Gpu

_MOST_LOADED = 2**31  # elements of a Dask array


def number_array(name: str, value: ArrayLike, may_be_complex: bool = True) -> Array:
    """Return a NumPy or CuPy array. A Dask array is computed."""
    if interchange.is_lazy(value):
        if value.size > _MOST_LOADED:
            raise ValueError(
                f"{name} is a Dask array of shape {value.shape}, and this call would load all of "
                "it. Its limit is 2³¹ elements. To solve in chunks, call "
                "cupyops.dask.solve(problem)."
            )
        value = value.compute()
    return _of_numbers(name, interchange.as_array(name, value), may_be_complex)


def lazy_array(name: str, value: ArrayLike, may_be_complex: bool = True) -> Array:
    """Return a NumPy or CuPy array, or a Dask array as it is now."""
    if interchange.is_lazy(value):
        return _of_numbers(name, value.copy(), may_be_complex)
    return number_array(name, value, may_be_complex)


def _of_numbers(name: str, array: Array, may_be_complex: bool) -> Array:
    kinds, numbers = ("biufc", "numbers") if may_be_complex else ("biuf", "real numbers")
    if array.dtype.kind not in kinds and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} has type {array.dtype}, but it must hold {numbers}.")
    return array


def real_array(name: str, value: ArrayLike) -> Array:
    return number_array(name, value, False)


def inward(array: Array, is_complex: bool, device: Gpu | None, dtype: str) -> Array:
    """Return a user's array as a graph reads it: dense, and as pairs if it counts as complex."""
    return (paired if is_complex else dense)(array, device, dtype)


def outward(array: Array, is_complex: bool) -> Array:
    """Return a graph's array, in its node's shape, as a user sees it."""
    return unpaired(array) if is_complex else array


def as_pairs(array: Array) -> Array:
    """Return an array as pairs, where it is and in its own precision."""
    return paired(array, interchange.device_of(array), arithmetic_type(array))


def copied(array: Array) -> Array:
    device = interchange.device_of(array)
    return device.copy(array) if device else np.array(array)


def given(name: str, array: Array) -> Given:
    """Return a leaf with a copy of what a user passed, so that a later write changes nothing."""
    if not array.size:
        raise ValueError(f"{name} has shape {array.shape}, so it is empty.")
    return Given(name, for_leaf(name, array, array.dtype.kind == "c"))


def for_leaf(name: str, array: Array, is_complex: bool) -> Array:
    """Return a copy as a `Given` holds it."""
    if interchange.is_lazy(array):
        shape = (*array.shape, 2) if is_complex else array.shape
        return Lazy(array, shape, lambda: for_leaf(name, number_array(name, array), is_complex))
    return copied(as_pairs(array) if is_complex else array)


def shown(array: Array, shape: tuple[int, ...]) -> Array:
    """Return an array for a user to see, broadcast. Writing to it cannot change the original."""
    return np.broadcast_to(copied(array) if interchange.device_of(array) else array, shape)


def arithmetic_type(*arrays: Array) -> str:
    """Return float32, unless an array holds numbers that only float64 can."""
    wide = any(a.itemsize > {"f": 4, "c": 8}.get(a.dtype.kind, 2) for a in arrays)
    return "float64" if wide else "float32"


def precision(dtype: DTypeLike) -> str:
    """Return the real type that a `dtype` argument names. A complex one names that of its parts."""
    name = np.dtype(dtype).name
    name = next((real for real, twice in COMPLEX.items() if twice == name), name)
    checks.choice("dtype", name, (*COMPLEX,))
    return name


def solving_type(dtype: DTypeLike | None, is_on_gpu: bool) -> str:
    """Return the real type of a solve, given its `dtype` argument."""
    if dtype is None:
        return "float32" if is_on_gpu else "float64"
    return precision(dtype)


def wants_gpu(device: str | None) -> bool:
    if device is not None:
        checks.choice("device", device, ("cpu", "cuda"))
    return device == "cuda"


def chosen_device(device: str | None, home: Gpu | None) -> Gpu | None:
    """Return the place that a `device` argument names, for data whose GPU is `home`."""
    if wants_gpu(device):
        return home or gpu.current_gpu()
    return None if device == "cpu" else home
