"""A linear function with a known transpose, which JAX can differentiate in either mode."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cupyops.jax._stacks import laid_out

Linear = Callable[[jax.Array], jax.Array]

# `custom_vjp` would forbid forward mode, and `custom_jvp` alone cannot be transposed.
_linear = Primitive("cupyops_linear")


def apply_linear(forward: Linear, backward: Linear, x: jax.Array) -> jax.Array:
    """Return `forward(x)`, whose transpose is `backward`."""
    return _linear.bind(x, forward=forward, backward=backward)  # type: ignore[no-any-return]


def _evaluate(x: jax.Array, *, forward: Linear, backward: Linear) -> jax.Array:
    return forward(x)


def _result_type(x: Any, *, forward: Linear, backward: Linear) -> Any:
    return jax.make_jaxpr(forward)(x).out_avals[0]


def _transposed(u: jax.Array, x: Any, *, forward: Linear, backward: Linear) -> list[jax.Array]:
    return [laid_out(apply_linear(backward, forward, u), x.aval.sharding)]


def _mapped(arrays: Any, axes: Any, *, forward: Linear, backward: Linear) -> tuple[jax.Array, int]:
    stack = jax.numpy.moveaxis(arrays[0], axes[0], 0)
    return apply_linear(jax.vmap(forward), jax.vmap(backward), stack), 0


_linear.def_impl(_evaluate)
_linear.def_abstract_eval(_result_type)
ad.deflinear2(_linear, _transposed)
batching.primitive_batchers[_linear] = _mapped
mlir.register_lowering(_linear, mlir.lower_fun(_evaluate, multiple_results=False))
