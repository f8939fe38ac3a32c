"""Turns `jax.vmap` into the stacks that operators take, and runs each shard where it lies.

Only stacks are ever sharded: a sharded batch is first made one, with a call for each image.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.sharding import AxisType, NamedSharding, PartitionSpec

# Gives the outputs for arrays that open with so many axes of vmap, of length 1 where shared.
OnStacks = Callable[[Sequence[jax.Array], int], list[jax.Array]]


def stackable(function: OnStacks, stacked: int = 0) -> Callable[..., list[jax.Array]]:
    """Return `function` as a JAX function of its arrays, which vmap calls once on whole stacks."""

    def call(*arrays: jax.Array) -> list[jax.Array]:
        return _on_shards(function, arrays, stacked)

    def mapped(size: int, are_mapped: Sequence[bool], *arrays: jax.Array) -> Any:
        pairs = zip(arrays, are_mapped, strict=True)
        stacks = [array if is_mapped else array[None] for array, is_mapped in pairs]
        outputs = stackable(function, stacked + 1)(*stacks)
        return outputs, [True] * len(outputs)

    with_rule = custom_vmap(call)
    with_rule.def_vmap(mapped)
    return with_rule  # type: ignore[no-any-return]


def mesh_of(arrays: Sequence[jax.Array]) -> Any:
    """Return the mesh of several devices that the arrays lie on, or None. Inside `shard_map` there
    is none, since each device has its own part already."""
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    return next((m for m in meshes if m.size > 1 and AxisType.Manual not in m.axis_types), None)


def _on_shards(function: OnStacks, arrays: Sequence[jax.Array], stacked: int) -> list[jax.Array]:
    if (mesh := mesh_of(arrays)) is None:
        return function(arrays, stacked)
    names = _sharding(mesh, arrays, stacked)
    specs = [
        PartitionSpec(*[name if n > 1 else None for name, n in zip(names, a.shape, strict=False)])
        for a in arrays
    ]
    return jax.shard_map(  # type: ignore[no-any-return]
        lambda *shards: function(shards, stacked),
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=PartitionSpec(*names),
    )(
        *[
            laid_out(array, NamedSharding(mesh, spec))
            for array, spec in zip(arrays, specs, strict=True)
        ]
    )


def laid_out(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Return the array with this sharding on an Explicit mesh, where that is part of its type."""
    is_explicit = sharding.mesh.are_all_axes_explicit
    return jax.sharding.reshard(array, sharding) if is_explicit else array


def _sharding(mesh: Any, arrays: Sequence[jax.Array], stacked: int) -> list[Any]:
    """Return the mesh's axes, or None, over which each axis of the stack is split."""
    if mesh.are_all_axes_explicit:
        specs = [jax.typeof(array).sharding.spec for array in arrays]
        return list(
            next((spec[:stacked] for spec in specs if any(spec[:stacked])), [None] * stacked)
        )
    # An Auto mesh hides how arrays are sharded. Each of its axes goes to the innermost axis of the
    # stack that it divides, which is the batch if there is one.
    names: list[tuple[str, ...]] = [()] * stacked
    for name in mesh.axis_names:
        for axis in reversed(range(stacked)):
            length = max(array.shape[axis] for array in arrays)
            if length % prod(mesh.shape[each] for each in (*names[axis], name)) == 0:
                names[axis] += (name,)
                break
    return [each or None for each in names]
