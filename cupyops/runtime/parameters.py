"""An operator's parameters in the array API: numbers, or small arrays on the host or the GPU."""

from collections.abc import Sequence
from functools import lru_cache
from numbers import Real

import numpy as np

from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks
from cupyops.runtime.aliases import AnyOptions, Array, ArrayLike
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.operator import Operator

_PLAIN_NUMBERS = frozenset((float, int))

# The parameters as arrays, the settled options, and the indices of the inputs that are on the host.
_Gathered = tuple[list[Array], AnyOptions, tuple[int, ...]]


def gather(
    operator: Operator, values: Sequence[ArrayLike], options: AnyOptions, device: Gpu | None
) -> _Gathered:
    """Check an operator's parameters, which are `values`, for images on `device`."""
    if _PLAIN_NUMBERS.issuperset(map(type, values)):
        try:
            return _gather_numbers(operator, values, options, device)
        except TypeError:
            pass  # Perhaps an option cannot be hashed.
    return _gather(operator, values, options, device)


def _gather(
    operator: Operator, values: Sequence[ArrayLike], options: AnyOptions, device: Gpu | None
) -> _Gathered:
    names = operator.inputs[operator.images :]
    arrays = [_as_array(*each, operator, device) for each in zip(names, values, strict=True)]
    on_host = [interchange.device_of(array) is None for array in arrays]

    def read(i: int, wait: bool) -> list[float] | None:
        if on_host[i] or (wait and device and not device.capturing()):
            return arrays[i].ravel().tolist()  # type: ignore[no-any-return]
        return None

    assert operator.settle
    apart = tuple(i for i, host in enumerate(on_host, operator.images) if host and device)
    return arrays, operator.settle(options, read), apart


_gather_numbers = lru_cache(maxsize=256)(_gather)


def _as_array(name: str, value: ArrayLike, operator: Operator, device: Gpu | None) -> Array:
    if isinstance(value, Real) and not isinstance(value, np.floating):
        return np.array(float(value))
    if isinstance(value, tuple | list):
        return _stack(name, [_as_array(name, each, operator, device) for each in value], device)
    if value is None or callable(value) or isinstance(value, str):
        raise TypeError(
            f"{name} must be a number or an array of numbers, not {type(value).__name__}."
        )
    array = interchange.as_array(name, value)
    checks.real_type(name, array.dtype)
    if (place := interchange.device_of(array)) not in (None, device):
        raise interchange.mixed_devices((operator.inputs[0], name), (device, place))
    return array


def _stack(name: str, parts: list[Array], device: Gpu | None) -> Array:
    checks.one_number_each(name, [part.shape for part in parts])
    on_device = [part for part in parts if interchange.device_of(part)]
    if not on_device:
        return np.array([part.reshape(()) for part in parts])
    assert device
    dtype = np.result_type(np.float32, *[part.dtype for part in on_device])
    with device.current():
        stacked = device.xp.empty_like(on_device[0], dtype, shape=len(parts))
        for i, part in enumerate(parts):
            stacked[i] = part.reshape(()) if interchange.device_of(part) else float(part.item())
    return stacked
