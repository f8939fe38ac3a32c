"""A linear graph as a JAX function."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from cupyops.jax._callback import in_place
from cupyops.jax._stacks import stackable
from cupyops.jax._transposable import apply_linear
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

    def on_vector(transposed: bool) -> Callable[[jax.Array], jax.Array]:
        def fill(inputs: list[Any], outputs: list[Any], device: Gpu | None, stream: int) -> None:
            vectors, results = (
                a.reshape(prod(a.shape[:-1]), a.shape[-1]) for a in (*inputs, *outputs)
            )
            with device.on_stream(stream) if device else nullcontext():
                layer.fill(transposed, vectors, results)

        def on_stacks(stacks: Sequence[jax.Array], stacked: int) -> list[jax.Array]:
            shape = (*stacks[0].shape[:-1], layer.size(transposed))
            return in_place(fill, [jax.ShapeDtypeStruct(shape, stacks[0].dtype)])(*stacks)

        return lambda vector: stackable(on_stacks)(vector)[0]

    apply = partial(apply_linear, on_vector(False), on_vector(True))

    def linear(*variables: jax.Array) -> jax.Array:
        batch = layer.batch_shape([variable.shape for variable in variables])
        dtype = jnp.result_type(float, *variables)
        if dtype.kind == "c":
            raise TypeError(f"The variables have type {dtype}, but they must hold real numbers.")
        flat = [v.reshape(*batch, n) for v, n in zip(variables, layer.sizes, strict=True)]
        vectors = jnp.concatenate(flat, -1, jnp.promote_types(dtype, jnp.float32))
        results = jax.vmap(apply)(vectors) if batch else apply(vectors)
        return results.reshape((*batch, *layer.shape)).astype(dtype)

    return jax.jit(linear)  # type: ignore[no-any-return]
