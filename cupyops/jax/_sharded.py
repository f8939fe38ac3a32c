"""A batch that is sharded over devices, as a stack with a call for each image; see _stacks.py."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from cupyops.jax._stacks import laid_out
from cupyops.runtime.operator import Batch, Mean, Pass


def is_split_by_image(step: Pass) -> bool:
    """Whether a pass has a batch, and its result is its images' results or a mean of them."""
    array, axes = step.batches[0]
    return axes > 0 and array.shape[0] > 1


def by_image(function: Callable[..., jax.Array], step: Pass, inputs: Sequence[jax.Array]) -> Any:
    """Return `function(*inputs)`, which `step` describes, and in which all images count alike."""
    axes = [0 if _has_images(batch) else None for batch in step.batches]

    def of_one(*parts: jax.Array) -> jax.Array:
        pairs = zip(parts, axes, strict=True)
        return function(*[part if axis is None else part[None] for part, axis in pairs])

    results = jax.vmap(of_one, axes)(*_split_alike(inputs, axes))
    return jax.tree.map(lambda each: each[:, 0] if step.outputs[0].shape else each.mean(), results)


def _split_alike(inputs: Sequence[jax.Array], axes: Sequence[int | None]) -> Sequence[jax.Array]:
    """Return the inputs with all batches split alike, as vmap needs on an Explicit mesh, even for a
    target from the host."""
    shardings = [jax.typeof(array).sharding for array in inputs]
    pairs = zip(shardings, axes, strict=True)
    if not (first := next((s for s, axis in pairs if axis == 0 and s.spec[0]), None)):
        return inputs
    by_batch = first.update(spec=PartitionSpec(first.spec[0]))
    return [
        a if axis is None else laid_out(a, by_batch) for a, axis in zip(inputs, axes, strict=True)
    ]


def _has_images(batch: Batch) -> bool:
    """Whether an input has a part for each image, unlike a sigma or a mask that all share."""
    return batch.axes > 0 and batch.array.shape[0] > 1 and batch.array.strides[0] != 0


def masked_mean(
    mean: Mean, scores: jax.Array, mask: jax.Array, batch: Batch, margins: Sequence[int]
) -> jax.Array:
    """Return a `Mean` over a whole batch, from each image's. `batch` describes the mask."""
    own = batch.array.shape[batch.axes :]
    if mask.ndim < len(batch.array.shape):
        pairs = zip(batch.array.shape[: batch.axes], batch.array.strides, strict=False)
        mask = mask.reshape(*[n if step else 1 for n, step in pairs], *own)
    crop = [slice(k, n - k) if n > 1 else slice(1) for k, n in zip(margins, own, strict=True)]
    weights = jax.lax.stop_gradient(mask)[(..., *crop)].astype(scores.dtype)
    weights = jnp.broadcast_to(weights.sum(range(batch.axes, mask.ndim)), scores.shape)
    total = weights.sum()
    average = (weights * scores).sum() / jnp.where(total == 0, 1, total)
    result: Any = jnp.where(total == 0, 0, mean.factor * average + mean.offset)
    return result
