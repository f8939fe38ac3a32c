"""The linear part of an expression, as an operator on vectors."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import accumulate
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cupyops.compiler.gains import norm_bound
from cupyops.compiler.graph.indexing import sliced, stacked
from cupyops.compiler.graph.known import dense, first_gpu, is_dense, versions_of
from cupyops.compiler.graph.linear import linear_part, vjp
from cupyops.compiler.graph.node import Leaf
from cupyops.compiler.graph.pairs import COMPLEX, part, promoted
from cupyops.compiler.graph.rewriting import substituted
from cupyops.compiler.program import Program
from cupyops.proximal import format1
from cupyops.proximal.arrays import (
    arithmetic_type,
    chosen_device,
    inward,
    number_array,
    outward,
    precision,
    wants_gpu,
)
from cupyops.proximal.expression import LinOp, holds_complex, node_of
from cupyops.proximal.spelling import spelled
from cupyops.runtime import arrays as interchange
from cupyops.runtime import formats, gpu
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.gpu import Gpu, working_on
from cupyops.runtime.installation import import_cupy

_OWN = {"_expr", "_variables", "_root", "_places", "_sides"}
_OWN |= {"_bound", "_captured", "_forward", "_adjoint"}

_MOST_POWER_ITERATIONS = 10_000

# In the dot test: a relative error that needs no excuse, and the roundings that excuse one.
_NEGLIGIBLE, _ROUNDINGS = 1e-13, 8
_NEARLY_ONE = [1 + 1e-7 * step for step in (1.1, 1.7, 2.3, 2.9, 3.7, 4.3)]


class _Side(NamedTuple):
    """The vectors on one side of a graph."""

    size: int
    is_complex: bool


class CompGraph:
    """The linear part K of an expression, and its adjoint. Constants drop out.

    K maps the variables, flat and in the order of their creation, to the flat expression. A vector
    may have any shape of the right size. Its type, float32 or float64, decides the arithmetic.
    `implem` is ignored.

    A vector is complex if its expression is, or any of its variables, with one element for each
    entry. A real variable's are then real. The adjoint is that of the inner product Re⟨a, b⟩.

    Examples
    --------
    >>> from cupyops.proximal import Variable, grad
    >>> K = CompGraph(grad(Variable(3)) + 7)
    >>> K.forward([1, 4, 9]), K.adjoint([1, 1, 1])
    (array([3., 5., 0.]), array([-1.,  0.,  1.]))
    >>> from scipy.sparse.linalg import lsqr
    >>> lsqr(CompGraph(2 * Variable(2)).as_linear_operator(), [2.0, 6.0])[0]
    array([1., 3.])
    """

    def __init__(self, expr: LinOp, implem: object = None) -> None:
        if not isinstance(expr, LinOp):
            raise TypeError(f"expr must be an expression of variables, not {type(expr).__name__}.")
        self._variables = [node_of(variable) for variable in expr.variables()]
        if not self._variables:
            raise ValueError(f"{expr!r} holds no variable, so it has no linear part.")
        self._expr = expr
        self._root = linear_part(node_of(expr), {node: node for node in self._variables})
        *starts, size = 0, *accumulate(variable.size for variable in expr.variables())
        self._places = dict(zip(expr.variables(), starts, strict=True))
        is_complex = any(holds_complex(variable) for variable in self._places)
        self._sides = _Side(size, is_complex), _Side(expr.size, holds_complex(expr))
        self._bound: tuple[list[int] | None, float] | None = None  # with its arrays' versions
        self._captured: list[Array] = []  # what captured CUDA graphs write to

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the expression."""
        return self._expr.shape

    @property
    def input_size(self) -> int:
        return self._sides[0].size

    @property
    def output_size(self) -> int:
        return self._sides[1].size

    @property
    def norm_bound(self) -> float:
        """A number that K's largest singular value does not exceed."""
        versions = versions_of(self._forward.sources)
        if self._bound is None or self._bound[0] not in (None, versions):
            self._bound = versions, norm_bound(self._root, self._variables, self._device)
        return self._bound[1]

    @norm_bound.setter
    def norm_bound(self, bound: float) -> None:
        self._bound = None, bound

    @property
    def cuda_code(self) -> str:
        """The kernels that are generated for K and its adjoint. It needs no GPU."""
        return f"{self._forward.code}\n{self._adjoint.code}"

    def forward(self, x: ArrayLike, y: ArrayLike = None) -> Any:
        """K x, computed where `x` is. If `y` is given, it is filled and returned."""
        return self._apply(0, x, y, False)

    def adjoint(self, u: ArrayLike, v: ArrayLike = None) -> Any:
        """Kᵀ u, computed where `u` is. If `v` is given, it is filled and returned."""
        return self._apply(1, u, v, False)

    def forward_cuda(self, x: ArrayLike, y: ArrayLike = None, printt: bool = False) -> Any:
        """`forward` on a GPU, also for host arrays. Returns a CuPy array. `printt` is ignored."""
        return self._apply(0, x, y, True)

    def adjoint_cuda(self, u: ArrayLike, v: ArrayLike = None, printt: bool = False) -> Any:
        """`adjoint` on a GPU, also for host arrays. Returns a CuPy array. `printt` is ignored."""
        return self._apply(1, u, v, True)

    def as_linear_operator(self, device: str | None = None, *, dtype: DTypeLike = "float64") -> Any:
        """K as SciPy's `LinearOperator`, or with ``device="cuda"`` as CuPy's, for their solvers.

        CuPy's solvers work in the operator's `dtype`, which is float64 or float32. A graph with a
        complex side has the complex type of that precision.
        """
        dtype, shape = precision(dtype), (self.output_size, self.input_size)
        dtype = COMPLEX[dtype] if any(side.is_complex for side in self._sides) else dtype
        if wants_gpu(device):
            import_cupy()
            from cupyx.scipy.sparse.linalg import LinearOperator

            return LinearOperator(shape, self.forward_cuda, self.adjoint_cuda, dtype=dtype)
        from scipy.sparse.linalg import LinearOperator

        return LinearOperator(shape, self.forward, self.adjoint, dtype=dtype)

    def __repr__(self) -> str:
        return f"<CompGraph of {self.output_size}×{self.input_size}: {spelled(self._expr)}>"

    def __getstate__(self) -> dict[str, Any]:
        return formats.state(self, _OWN, expression=self._expr)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = format1.graph(state) if formats.version(state) == 1 else state
        CompGraph.__init__(self, state["expression"])
        vars(self).update(state["attributes"])

    @cached_property
    def _forward(self) -> Program:
        size, is_complex = self._sides[0]
        pair = (2,) if is_complex else ()
        x, parts = Leaf((), (size * prod(pair),), "x"), {}
        for v, start in self._places.items():
            own = sliced(x, v.shape + pair, start * prod(pair))
            parts[node_of(v)] = own if holds_complex(v) == is_complex else part(own, 0)
        return Program("forward", substituted([self._root], parts), [x])

    @cached_property
    def _adjoint(self) -> Program:
        u = Leaf((), (self._root.size,), "u")
        parts = vjp(self._root, sliced(u, self._root.shape), self._variables)
        if self._sides[0].is_complex:
            pairs = zip(self._places, parts, strict=True)
            parts = [each if holds_complex(v) else promoted(each) for v, each in pairs]
        return Program("adjoint", [stacked(parts)], [u])

    @property
    def _device(self) -> Gpu | None:
        return first_gpu(source.home for source in self._forward.sources)

    @cached_property
    def _real_runs(self) -> list[slice]:
        """The places of the real variables in a complex vector."""
        places = self._places.items() if self._sides[0].is_complex else ()
        return [slice(start, start + v.size) for v, start in places if not holds_complex(v)]

    def _noise(self, random: np.random.Generator, device: Gpu | None) -> list[Array]:
        """Return a normal vector for each side, in float64."""
        x, u = (
            outward(random.standard_normal((size, 2) if is_complex else size), is_complex)
            for size, is_complex in self._sides
        )
        for run in self._real_runs:
            x[run].imag = 0
        return [dense(each, device, each.dtype.name) for each in (x, u)]

    def _check_real_parts(self, x: Array, device: Gpu | None) -> None:
        if x.dtype.kind == "c" and not (device and device.capturing()):
            with working_on(device):
                if any(x.ravel()[run].imag.any() for run in self._real_runs):
                    raise ValueError("x has an imaginary part in the elements of a real variable.")

    def _apply(self, side: int, x: Array, y: Array, cuda: bool) -> Array:
        """Map a vector from one side to the other."""
        program, names = (self._adjoint, ("u", "v")) if side else (self._forward, ("x", "y"))
        source, other = self._sides[side], self._sides[1 - side]
        x = _vector(names[0], x, source)
        dtype, device = arithmetic_type(x), interchange.device_of(x)
        if not side and self._real_runs:
            self._check_real_parts(x, device)
        if y is None:
            device = device or (gpu.current_gpu() if cuda else None)
            (result,) = program(device, dtype, (inward(x, source.is_complex, device, dtype),))
            return outward(result.reshape(-1, 2), True) if other.is_complex else result

        target = _target(names[1], y, other)
        place = interchange.device_of(target)
        if place is not device and not (cuda and None in (place, device)):
            raise interchange.mixed_devices(names, (device, place))
        x = dense(x, place, COMPLEX[dtype] if source.is_complex else dtype) if place else x
        result, wanted = target, COMPLEX[dtype] if other.is_complex else dtype
        if place and is_dense(target, place, wanted) and _are_apart(x, target, place):
            program(place, dtype, (x,), into=(target,))  # which needs only their addresses
        else:
            result = self._apply(side, x, None, cuda).reshape(target.shape)
            home = interchange.device_of(result)
            with working_on(place):
                target[...] = home.to_host(result) if home and not place else result
        if place and place.capturing():
            self._captured.append(result)  # and with it the scratch, which a replay uses again
        return target if place or not cuda else result


def dot_test(expr: LinOp, *, device: str | None = None) -> float:
    """The relative error of an expression's adjoint: about 1e-16 if right, and about 1 if not.

    It is ``|⟨Kx, u⟩ − ⟨x, Kᵀu⟩|`` over the larger of ``|Kx|`` and ``|Kᵀu|``, which is the usual
    size of those products, for seeded normal x and u in float64. `device` is "cpu" or "cuda". By
    default it is where the operators' arrays are. An error that the operators' own rounding
    explains counts as 0, so an expression whose terms cancel passes too.

    >>> from cupyops.proximal import Variable, grad
    >>> dot_test(grad(Variable((30, 40)))) < 1e-12
    True
    """
    graph = CompGraph(expr)
    place = chosen_device(device, graph._device)
    x, u = graph._noise(np.random.default_rng(0), place)
    image, back = graph.forward(x), graph.adjoint(u)
    with working_on(place):
        error = abs(_dot(image, u) - _dot(x, back))
        usual = max(_dot(each, each) for each in (image, back)) ** 0.5
        if error > _NEGLIGIBLE * usual:
            rounding = _rounding(graph.forward, x, image) + _rounding(graph.adjoint, u, back)
            if error <= _ROUNDINGS * rounding < inf:
                return 0.0
    return error / usual if usual else error


def power_iteration(K: CompGraph, tol: float) -> float:
    """Estimate a graph's norm from below, to about that relative tolerance."""
    x, norm = K._noise(np.random.default_rng(0), K._device)[0], 0.0
    with working_on(K._device):
        for _ in range(_MOST_POWER_ITERATIONS):
            x = K.adjoint(K.forward(x / np.linalg.norm(x)))
            last, norm = norm, float(np.linalg.norm(x)) ** 0.5
            # Where the largest values lie close together, the error is the change's square root.
            if not norm - last > tol**2 * norm:
                break
    return norm


def programs_of(graph: CompGraph) -> tuple[Program, Program]:
    """Return the programs of a graph and of its adjoint."""
    return graph._forward, graph._adjoint


def _rounding(apply: Callable[[Array], Array], x: Array, image: Array) -> float:
    """Estimate the norm of the rounding in the image of x under a linear map.

    A multiple of x rounds otherwise. It is so near x that a map which is not linear gains little.
    """
    changes = [apply(factor * x) / factor - image for factor in _NEARLY_ONE]
    return float(max(_dot(each, each) for each in changes) ** 0.5)


def _dot(a: Array, b: Array) -> float:
    return float((a.conj() * b).real.sum())


def _are_apart(a: Array, b: Array, device: Gpu) -> bool:
    gap = device.address(b) - device.address(a)
    return gap >= a.nbytes or -gap >= b.nbytes  # type: ignore[no-any-return]


def _vector(name: str, value: ArrayLike, side: _Side) -> Array:
    array = number_array(name, value, side.is_complex)
    if array.size != side.size:
        raise ValueError(
            f"{name} has {array.size} elements, in shape {array.shape}, but the graph needs "
            f"{side.size}."
        )
    return array


def _target(name: str, value: ArrayLike, side: _Side) -> Array:
    if isinstance(value, list | tuple):
        raise TypeError(f"{name} is a {type(value).__name__}, but only an array can be filled.")
    array = _vector(name, value, side)
    kind, numbers = ("c", "complex numbers") if side.is_complex else ("f", "floats")
    if array.dtype.kind != kind:
        raise TypeError(
            f"{name} has type {array.dtype}, which cannot hold the result. Use {numbers}."
        )
    return array
