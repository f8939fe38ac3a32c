"""A solve as a JAX function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from cupyops.jax._callback import in_place, varying_like
from cupyops.jax._reverse import tangent_of
from cupyops.jax._stacks import stackable
from cupyops.proximal.expression import Constant, holds_complex, node_of
from cupyops.proximal.problem import Problem
from cupyops.proximal.solver_layer import SolverLayer
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.gpu import Gpu


def solver_layer(
    problem: Problem, inputs: Sequence[Constant], **solve_options: Any
) -> Callable[..., Any]:
    """A problem's solution, as a differentiable function of some of its `Constant`s.

    It takes an array for each of `inputs`, and returns the variable, or a tuple of them in the
    order of their creation. An input with one more axis than its `Constant` is a batch, and the
    others are shared. The options are `max_iters`, `eps_rel`, `eps_abs`, `conv_check` and `x0`.
    The backward pass stores no iterates. It can be pickled.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, cupyops.jax
    >>> from cupyops.proximal import Constant, Problem, Variable, sum_squares, tv
    >>> x, b, weight = Variable(2), Constant([0.0, 0]), Constant(1.0)
    >>> layer = cupyops.jax.solver_layer(Problem(sum_squares(x - b) + weight * tv(x)), [b, weight])
    >>> round(float(jax.grad(lambda w: layer(jnp.array([1.0, 5]), w)[0])(2.0)), 2)
    0.5
    """
    return _Layer(problem, inputs, solve_options)


solver_layer.__module__ = "cupyops.jax"  # which a pickle names


class _Layer(SolverLayer):
    def __init__(
        self, problem: Problem, inputs: Sequence[Constant], given: Mapping[str, Any]
    ) -> None:
        super().__init__(problem, inputs, given)
        solve = jax.custom_jvp(lambda *rows: self._solved(rows)[0])
        solve.defjvp(self._with_tangent, symbolic_zeros=True)
        self._compiled = jax.jit(partial(self._traced, solve))

    def __call__(self, *inputs: ArrayLike) -> Any:
        return self._compiled(*map(jnp.asarray, inputs))

    def _traced(self, solve: Callable[..., jax.Array], *arrays: jax.Array) -> Any:
        batch = self._batch_shape([a.shape for a in arrays], [a.dtype.kind == "c" for a in arrays])
        real = jnp.finfo(jnp.result_type(jnp.float32, *arrays)).dtype
        rows = [_rows(array, c, real) for array, c in zip(arrays, self._inputs, strict=True)]
        unknowns = solve(*varying_like(rows, rows))
        results = [
            jax.lax.complex(part[..., 0], part[..., 1]) if holds_complex(v) else part
            for v, part in zip(
                self._variables, self._split(unknowns if batch else unknowns[0]), strict=True
            )
        ]
        return tuple(results) if len(results) > 1 else results[0]

    def _solved(self, rows: Sequence[jax.Array]) -> list[jax.Array]:
        types = rows[0].dtype, rows[0].dtype, np.dtype("uint8")
        return self._pass(None, rows, [*zip(self.widths, types, strict=True)])

    def _with_tangent(self, rows: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        wanted = [i for i, each in enumerate(tangents) if not isinstance(each, SymbolicZero)]
        unknowns, *saved = self._solved(rows)

        def pullback(kept: Sequence[jax.Array], upstream: jax.Array) -> list[jax.Array]:
            outputs = [(kept[i].shape[1], upstream.dtype) for i in wanted]
            pairs = zip(wanted, self._pass(wanted, [*kept, upstream], outputs), strict=True)
            return [g.sum(0, keepdims=True) if len(kept[i]) == 1 else g for i, g in pairs]

        changes = [tangents[i] for i in wanted]
        return unknowns, tangent_of(unknowns, [*rows, *saved], changes, pullback)

    def _pass(
        self, wanted: Sequence[int] | None, arrays: Sequence[jax.Array], outputs: Sequence[Any]
    ) -> list[jax.Array]:
        """Run forward, or backward for the `wanted` inputs. An output is a width and a type."""

        def fill(
            inputs: list[Array], results: list[Array], device: Gpu | None, stream: int
        ) -> None:
            dtype, own = inputs[0].dtype.name, inputs[: len(self._inputs)]
            runner = self.runner(device, stream, dtype, len(results[0]), own)
            if wanted is None:
                runner.forward(inputs, results)
            else:
                runner.backward(inputs, wanted, results)

        def on_stacks(stacks: Sequence[jax.Array], stacked: int) -> list[jax.Array]:
            """Run the pass with the axes of vmap joined to the batch."""
            batch = np.broadcast_shapes(*[stack.shape[:-1] for stack in stacks])
            if not prod(batch):
                return [jnp.zeros((*batch, n), dtype) for n, dtype in outputs]
            rows = [
                (
                    s if s.size == s.shape[-1] else jnp.broadcast_to(s, (*batch, s.shape[-1]))
                ).reshape(-1, s.shape[-1])
                for s in stacks
            ]
            specs = [jax.ShapeDtypeStruct((prod(batch), n), dtype) for n, dtype in outputs]
            return [each.reshape(*batch, -1) for each in in_place(fill, specs)(*rows)]

        function = jax.custom_jvp(lambda *each: stackable(on_stacks)(*each))
        function.defjvp(_no_second_derivative)
        return function(*arrays)  # type: ignore[no-any-return]


def _rows(array: jax.Array, constant: Constant, real: Any) -> jax.Array:
    if holds_complex(constant):
        array = jnp.stack([array.real, array.imag], -1)
    return array.astype(real).reshape(array.size // node_of(constant).size, node_of(constant).size)


def _no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("A solver_layer has no second derivative.")
