"""ProxImaL's remaining public names, as thin wrappers of this package's own."""

from collections.abc import Sequence
from math import inf, isfinite
from typing import Any

import numpy as np

from cupyops.compiler.emit.ir import in_order
from cupyops.compiler.graph.formulas import spread
from cupyops.compiler.graph.known import dense, first_gpu, sources_of
from cupyops.compiler.graph.linear import constant_part, linear_part
from cupyops.compiler.graph.node import Literal
from cupyops.compiler.program import Program
from cupyops.proximal.arrays import number_array, outward
from cupyops.proximal.calls import call
from cupyops.proximal.expression import Constant, LinOp, Variable, holds_complex, node_of, parts_of
from cupyops.proximal.functions import parameters
from cupyops.proximal.functions.base import ProxFn, form_of, parameters_of, with_changes
from cupyops.proximal.graph import CompGraph, power_iteration
from cupyops.proximal.problem import Problem, driver_of
from cupyops.proximal.solvers.options import SOLVERS
from cupyops.proximal.transforms import conj, real
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.gpu import working_on

Impl = {"numpy": 0, "halide": 1, "pycuda": 2}
"""ProxImaL's implementations, for the `implem` arguments, which are all ignored."""


class cg_options:
    """Options for `lin_solver_options`, which is ignored."""

    def __init__(self, tol: float = 1e-6, num_iters: int = 50, verbose: bool = False) -> None:
        pass


class lsqr_options:
    """Options for `lin_solver_options`, which is ignored."""

    def __init__(
        self, atol: float = 1e-6, btol: float = 1e-6, num_iters: int = 50, verbose: bool = False
    ) -> None:
        pass


class _Algorithm:
    """One of ProxImaL's modules of a solver. Ours has the class's name."""

    @classmethod
    def solve(cls, psi_fns: Any, omega_fns: Any, *steps: float | None, **options: Any) -> float:
        """Minimise the sum of both lists, and return the objective. See `Problem.solve`."""
        names = SOLVERS[cls.__name__].options[:3]
        if len(steps) > len(names):
            raise TypeError(
                f"{cls.__name__}.solve takes only {', '.join(names)} by position. Pass the other "
                "options by name."
            )
        named: dict[str, Any] = dict(zip(names, steps, strict=False))
        if options.get("max_iters") == -1:  # ProxImaL's default for hqs
            del options["max_iters"]
        return Problem([psi_fns, omega_fns]).solve(cls.__name__, **named, **options)

    @classmethod
    def partition(
        cls, prox_fns: Any, try_diagonalize: bool = True
    ) -> tuple[list[ProxFn], list[ProxFn]]:
        """Return the terms that the method splits off, and those that it does not."""
        method = driver_of(Problem(prox_fns)).planned(cls.__name__)
        others = [term for term in method.model.terms if term not in method.split]
        return [term.fn for term in method.split], [term.fn for term in others]


class admm(_Algorithm):
    """ADMM. Its positional step is `rho`."""


class pc(_Algorithm):
    """Chambolle and Pock's method. Its positional steps are `tau`, `sigma` and `theta`."""


class hqs(_Algorithm):
    """Half-quadratic splitting. Its positional steps are `rho_0`, `rho_scale` and `rho_max`."""


class ladmm(_Algorithm):
    """Linearized ADMM. Its positional steps are `lmb` and `mu`."""


def absorb_offset(fn: ProxFn) -> ProxFn:
    """The equal function of the expression's linear part, with the offset in its parameters.

    >>> from cupyops.proximal import Variable, norm1
    >>> absorb_offset(norm1(Variable(2) - [3, 4], beta=2)).b
    array([6., 8.])
    """
    if not any(isinstance(part, Constant) for part in parts_of(fn.lin_op)):
        return fn
    k, given = Constant(offset_of(fn.lin_op)), parameters_of(fn).given
    beta, b, c, gamma, d = (parameters.stored(given[n]) for n in ("beta", "b", "c", "gamma", "d"))
    changes = {"b": b - beta * k}
    if form_of(fn).has_outer_terms:
        changes |= {"d": d + real((c + gamma * k) * conj(k)).sum(), "c": c + gamma * (2 * k)}
    return with_changes(fn, linear_part_of(fn.lin_op), **changes)


def est_CompGraph_norm(K: CompGraph, tol: float = 1e-3, try_fast_norm: bool = True) -> float:
    """K's `norm_bound` if `try_fast_norm` and that is finite, or else its norm to about `tol`.

    The estimate is by power iteration, so it comes from below.
    """
    tol = checks.number("tol", tol, 0, inf)
    if try_fast_norm and isfinite(K.norm_bound):
        return K.norm_bound
    return power_iteration(K, tol)


def offset_of(x: LinOp) -> Array:
    """Return the value at 0, in float64 and where the expression's arrays are."""
    offset = spread(
        constant_part(node_of(x), [node_of(v) for v in x.variables()]), node_of(x).shape
    )
    device = first_gpu(source.home for source in sources_of(in_order([node_of(x)])))
    (flat,) = Program("offset", [offset])(device, "float64", ())
    return outward(flat.reshape(offset.shape), holds_complex(x))


def linear_part_of(x: LinOp) -> LinOp:
    variables = {node_of(v): node_of(v) for v in x.variables()}
    node = linear_part(node_of(x), variables) if variables else Literal((), node_of(x).shape)
    return call("linear_part", node, x)


def forward(x: LinOp, inputs: Sequence[ArrayLike], outputs: Sequence[ArrayLike]) -> None:
    parts = _one_each("inputs", inputs, x.variables())
    _one_each("outputs", outputs, [x])
    with working_on(device := interchange.device_of(parts[0])):
        flat = np.concatenate([part.ravel() for part in parts])
    CompGraph(x).forward(dense(flat, device, flat.dtype.name), outputs[0])


def adjoint(x: LinOp, inputs: Sequence[ArrayLike], outputs: Sequence[ArrayLike]) -> None:
    (u,) = _one_each("inputs", inputs, [x])
    _one_each("outputs", outputs, x.variables())
    flat = CompGraph(x).adjoint(u)
    for given, v in zip(outputs, x.variables(), strict=True):
        part, flat = flat[: v.size], flat[v.size :]
        # The identity checks the array that it fills.
        CompGraph(Variable(v.size, complex=holds_complex(v))).forward(
            part if holds_complex(v) else part.real, given
        )


def _one_each(name: str, arrays: Sequence[Array], owners: Sequence[LinOp]) -> list[Array]:
    """Return a list's arrays, each of which must have its owner's size."""
    is_list = isinstance(arrays, list | tuple)
    found = [number_array(f"{name}[{i}]", each) for i, each in enumerate(arrays if is_list else ())]
    if not owners or [each.size for each in found] != [each.size for each in owners]:
        shapes = [each.shape for each in owners]
        raise ValueError(f"{name} must be a list of arrays of the shapes {shapes}.")
    return found
