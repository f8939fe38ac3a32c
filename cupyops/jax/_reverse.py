"""The tangent of a result that has only a pullback: JAX can transpose it, but not evaluate it.

`custom_vjp` is the usual way, but it remembers only the residuals' latest structure. Ours follows
the wanted gradients, so a jitted function that is differentiated in two ways would mix them up.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cupyops.jax._stacks import laid_out

# From the kept arrays and the upstream gradient, to a gradient for each tangent.
Pullback = Callable[[Sequence[jax.Array], jax.Array], Sequence[jax.Array]]

_tangent = Primitive("cupyops_tangent")


def tangent_of(
    result: jax.Array, kept: Sequence[jax.Array], tangents: Sequence[jax.Array], pullback: Pullback
) -> jax.Array:
    """Return the linear function of `tangents` that has the result's type and this transpose."""
    return _tangent.bind(result, *kept, *tangents, count=len(kept), pullback=pullback)  # type: ignore[no-any-return]


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("This cupyops operator has no forward-mode derivative. Use reverse mode.")


def _transposed(u: Any, result: Any, *arrays: Any, count: int, pullback: Pullback) -> list[Any]:
    if isinstance(u, ad.Zero):
        return [None] * (1 + len(arrays))
    pairs = zip(pullback(arrays[:count], u), arrays[count:], strict=True)
    return [None] * (1 + count) + [
        laid_out(gradient, tangent.aval.sharding) if ad.is_undefined_primal(tangent) else None
        for gradient, tangent in pairs
    ]


def _mapped(arrays: Any, axes: Any, *, count: int, pullback: Pullback) -> tuple[jax.Array, int]:
    # A shared tangent is broadcast, whose transpose sums its gradients.
    stacks = jax.vmap(lambda *each: (each[0], each[1 + count :]), tuple(axes))
    result, tangents = stacks(*arrays)
    mapped = jax.vmap(pullback, (tuple(axes[1 : 1 + count]), 0))
    return tangent_of(result, arrays[1 : 1 + count], tangents, mapped), 0


_tangent.def_impl(_refuse)
_tangent.def_abstract_eval(lambda result, *_, **__: result)
ad.primitive_jvps[_tangent] = _refuse
ad.primitive_transposes[_tangent] = _transposed
batching.primitive_batchers[_tangent] = _mapped
mlir.register_lowering(_tangent, _refuse)
