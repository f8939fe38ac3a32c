"""A linear function with a known transpose, which JAX can differentiate in either mode."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from cupyops.jax._stacks import laid_out, mesh_of

Linear = Callable[[jax.Array], jax.Array]

# `custom_vjp` would forbid forward mode, and `custom_jvp` alone cannot be transposed.
_linear = Primitive("cupyops_linear")


def apply_linear(forward: Linear, backward: Linear, x: jax.Array, *anchor: jax.Array) -> jax.Array:
    """Return `forward(x)`, whose transpose is `backward`. An `anchor` only ties it to devices."""
    return _linear.bind(x, *anchor, forward=forward, backward=backward)  # type: ignore[no-any-return]


def _evaluate(x: jax.Array, *anchor: jax.Array, forward: Linear, backward: Linear) -> jax.Array:
    return forward(x)


def _result_type(x: Any, *anchor: Any, forward: Linear, backward: Linear) -> Any:
    return jax.make_jaxpr(forward)(x).out_avals[0]


def _with_tangent(arrays: Any, tangents: Any, *, forward: Linear, backward: Linear) -> Any:
    x, *anchor = arrays
    result = apply_linear(forward, backward, *arrays)
    if not anchor and mesh_of([x]):
        # The gradient of a sum needs no sharded array, so `jit` would run its shards on one device.
        anchor = [jax.lax.stop_gradient(x)[..., :0]]
    return result, apply_linear(forward, backward, tangents[0], *anchor)


def _transposed(u: Any, x: Any, *anchor: Any, forward: Linear, backward: Linear) -> list[Any]:
    if isinstance(u, ad.Zero):
        return [None] * (1 + len(anchor))
    if (mesh := mesh_of(anchor)) and mesh.are_all_axes_auto:
        # A constant, such as the gradient of a sum, names no mesh. Each device would do all of it.
        anyhow = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * u.ndim)
        u = jax.lax.with_sharding_constraint(u, NamedSharding(mesh, anyhow))
    gradient = laid_out(apply_linear(backward, forward, u, *anchor), x.aval.sharding)
    return [gradient, *[None] * len(anchor)]


def _mapped(arrays: Any, axes: Any, *, forward: Linear, backward: Linear) -> tuple[jax.Array, Any]:
    x, *anchor = arrays
    if axes[0] is None:
        return apply_linear(forward, backward, *arrays), None
    stack = jax.numpy.moveaxis(x, axes[0], 0)
    return apply_linear(jax.vmap(forward), jax.vmap(backward), stack, *anchor), 0


_linear.def_impl(_evaluate)
_linear.def_abstract_eval(_result_type)
ad.primitive_jvps[_linear] = _with_tangent
ad.primitive_transposes[_linear] = _transposed
batching.primitive_batchers[_linear] = _mapped
mlir.register_lowering(_linear, mlir.lower_fun(_evaluate, multiple_results=False))
