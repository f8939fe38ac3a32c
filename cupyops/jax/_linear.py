"""A linear graph as a JAX function."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from cupyops.jax._callback import in_place
from cupyops.proximal.expression import LinOp
from cupyops.proximal.layer import Layer
from cupyops.runtime.gpu import Gpu


def linear_operator(expr: LinOp) -> Callable[..., jax.Array]:
    """The linear part of a `cupyops.proximal` expression, as a differentiable function.

    It takes an array for each variable, in the order of their creation, each with or each without
    a leading batch axis. Its backward pass is the generated adjoint. Constants drop out.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, cupyops.jax
    >>> from cupyops.proximal import Variable, grad
    >>> differences = cupyops.jax.linear_operator(grad(Variable(3)))
    >>> jax.grad(lambda x: differences(x).sum())(jnp.ones(3))
    Array([-1.,  0.,  1.], dtype=float32)
    """
    layer = Layer(expr)

    @cache
    def rows(transposed: bool) -> Callable[[jax.Array], jax.Array]:
        def fill(inputs: list[Any], outputs: list[Any], device: Gpu | None, stream: int) -> None:
            with device.on_stream(stream) if device else nullcontext():
                layer.fill(transposed, inputs[0], outputs[0])

        def apply(x: jax.Array) -> jax.Array:
            result = jax.ShapeDtypeStruct((len(x), layer.size(transposed)), x.dtype)
            return in_place(fill, [result])(x)[0]

        function = jax.custom_vjp(apply)
        function.defvjp(lambda x: (function(x), None), lambda _, u: (rows(not transposed)(u),))
        return jax.jit(function)  # type: ignore[no-any-return]

    def linear(*variables: jax.Array) -> jax.Array:
        batch = layer.batch_shape([variable.shape for variable in variables])
        dtype = jnp.result_type(float, *variables)
        if dtype.kind == "c":
            raise TypeError(f"The variables have type {dtype}, but they must hold real numbers.")
        flat = [v.reshape(*batch or (1,), n) for v, n in zip(variables, layer.sizes, strict=True)]
        vectors = jnp.concatenate(flat, 1, jnp.promote_types(dtype, jnp.float32))
        return rows(False)(vectors).reshape((*batch, *layer.shape)).astype(dtype)

    return jax.jit(linear)  # type: ignore[no-any-return]
