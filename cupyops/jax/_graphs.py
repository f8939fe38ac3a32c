"""A linear graph as a JAX function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cupyops.compiler.graph.indexing import sliced
from cupyops.compiler.graph.node import Node
from cupyops.compiler.graph.pairs import conjugated
from cupyops.compiler.graph.rewriting import substituted
from cupyops.compiler.operator import GRAPH, Pair
from cupyops.compiler.program import Program
from cupyops.jax._binding import call
from cupyops.proximal.expression import LinOp
from cupyops.proximal.layer import Layer


def linear_operator(expr: LinOp) -> Callable[..., jax.Array]:
    """The linear part of a `cupyops.proximal` expression, as a differentiable function.

    It takes an array for each variable, in the order of their creation, each with or each without
    a leading batch axis. Its backward pass is the generated adjoint. Constants that are added
    drop out. It can be pickled.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, cupyops.jax
    >>> from cupyops.proximal import Variable, grad
    >>> differences = cupyops.jax.linear_operator(grad(Variable(3)))
    >>> jax.grad(lambda x: differences(x).sum())(jnp.ones(3))
    Array([-1.,  0.,  1.], dtype=float32)
    """
    return _Layer(expr)


linear_operator.__module__ = "cupyops.jax"  # which a pickle names


class _Layer(Layer):
    def __init__(self, expr: LinOp) -> None:
        super().__init__(expr)
        options, sizes, shape = self._pair.holding_options(), self._sizes, self._shape
        takes_complex, gives_complex = any(self._complex), self._gives_complex

        def linear_operator(batch: tuple[int, ...], *variables: jax.Array) -> jax.Array:
            dtype = jnp.result_type(float, *variables)
            working = jnp.promote_types(dtype, jnp.complex64 if takes_complex else jnp.float32)
            flat = [v.reshape(*batch, n) for v, n in zip(variables, sizes, strict=True)]
            result = call(GRAPH, [jnp.concatenate(flat, -1, working)], options)
            result = result.reshape((*batch, *shape))
            return result if gives_complex else result.astype(jnp.finfo(dtype).dtype)

        self._compiled = jax.jit(linear_operator, static_argnums=0)

    def _pair_of(self, forward: Program, adjoint: Program) -> Pair:
        """Return the graph's two programs on complex arrays.

        JAX has no real view of a complex array, so the operator takes that as it is. JAX's
        transpose is the adjoint with both its sides conjugated.
        """
        takes_complex, (root,), (u,) = any(self._complex), adjoint.roots, adjoint.leaves
        if self._gives_complex:
            (root,) = substituted([root], {u: _conjugated(u)})
        transpose = Program("adjoint", [_conjugated(root) if takes_complex else root], [u])
        return Pair(forward, transpose, (takes_complex, self._gives_complex))

    def __call__(self, *variables: jax.Array) -> jax.Array:
        batch = self._batch_shape([jnp.shape(variable) for variable in variables])
        self._check_complex([jnp.iscomplexobj(variable) for variable in variables])
        return self._compiled(batch, *variables)  # type: ignore[no-any-return]


def _conjugated(flat: Node) -> Node:
    return sliced(conjugated(sliced(flat, (flat.size // 2, 2))), flat.shape)
