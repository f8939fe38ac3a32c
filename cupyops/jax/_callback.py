"""Runs Python on JAX's own buffers and stream. That API is experimental, so it is only here."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu, gpu
from cupyops.runtime.installation import import_cupy

_DLPACK_CUDA = 2

# Fills the outputs, given the inputs, the outputs, their GPU or None, and its stream's handle.
# The arrays are NumPy's or CuPy's, in C order, and valid only during the call.
Fill = Callable[[list[Array], list[Array], Gpu | None, int], None]


def in_place(fill: Fill, outputs: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., list[jax.Array]]:
    """Return a JAX function of the inputs. `outputs` have a shape and a type."""

    def callback(context: Any, results: Sequence[Any], *inputs: Any) -> None:
        device, stream, view = place_of(context, results[0])
        fill(list(map(view, inputs)), list(map(view, results)), device, stream)

    call = buffer_callback(callback, list(outputs))
    return lambda *inputs: varying_like(call(*inputs), inputs)


def place_of(context: Any, buffer: Any) -> tuple[Gpu | None, int, Callable[[Any], Array]]:
    """Return a buffer's GPU or None, the stream, and what makes arrays of the buffers there."""
    kind, index = buffer.__dlpack_device__()
    if kind != _DLPACK_CUDA:
        return None, 0, np.asarray
    from_dlpack = import_cupy().from_dlpack
    return gpu(index), context.stream, lambda each: from_dlpack(each.__dlpack__())


def varying_like(arrays: Sequence[jax.Array], others: Sequence[jax.Array]) -> list[jax.Array]:
    """Return the arrays marked as differing between devices wherever one of `others` does.

    Outside `shard_map` they are unchanged.
    """
    axes = frozenset().union(*map(_varying_axes, others))
    missing = [tuple(axes - _varying_axes(array)) for array in arrays]
    pairs = zip(arrays, missing, strict=True)
    return [jax.lax.pcast(array, names, to="varying") if names else array for array, names in pairs]


def _varying_axes(array: jax.Array) -> frozenset[Any]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)
