"""The linear part of an expression, as an operator on vectors."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from cupyops.compiler.graph.indexing import sliced, stacked
from cupyops.compiler.graph.known import dense, first_gpu, is_dense, versions_of
from cupyops.compiler.graph.linear import linear_part, norm_bound, vjp
from cupyops.compiler.graph.node import Leaf
from cupyops.compiler.graph.rewriting import substituted
from cupyops.compiler.program import Program
from cupyops.proximal import format1
from cupyops.proximal.arrays import arithmetic_type, chosen_device, real_array, wants_gpu
from cupyops.proximal.expression import LinOp
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks, formats, gpu
from cupyops.runtime.gpu import Gpu, working_on
from cupyops.runtime.installation import import_cupy

_OWN = {"_expr", "_variables", "_root", "_starts", "_input_size", "_output_size"}
_OWN |= {"_bound", "_captured", "_forward", "_adjoint"}


class CompGraph:
    """The linear part K of an expression, and its adjoint. Constants drop out.

    K maps the variables, flat and in the order of their creation, to the flat expression. A vector
    may have any shape of the right size. Its type, float32 or float64, decides the arithmetic.
    `implem` is ignored.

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

    def __init__(self, expr: LinOp, implem: Any = None) -> None:
        if not isinstance(expr, LinOp):
            raise TypeError(f"expr must be an expression of variables, not {type(expr).__name__}.")
        self._variables = [variable._node for variable in expr.variables()]
        if not self._variables:
            raise ValueError(f"{expr!r} holds no variable, so it has no linear part.")
        self._expr = expr
        self._root = linear_part(expr._node, {node: node for node in self._variables})
        *self._starts, self._input_size = 0, *accumulate(node.size for node in self._variables)
        self._output_size = expr.size
        self._bound: tuple[list[int] | None, float] | None = None  # with its arrays' versions
        self._captured: list[Any] = []  # what captured CUDA graphs write to

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the expression."""
        return self._expr.shape

    @property
    def input_size(self) -> int:
        return self._input_size

    @property
    def output_size(self) -> int:
        return self._output_size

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

    def forward(self, x: Any, y: Any = None) -> Any:
        """K x, computed where `x` is. If `y` is given, it is filled and returned."""
        return self._apply(self._forward, ("x", "y"), x, y, False)

    def adjoint(self, u: Any, v: Any = None) -> Any:
        """Kᵀ u, computed where `u` is. If `v` is given, it is filled and returned."""
        return self._apply(self._adjoint, ("u", "v"), u, v, False)

    def forward_cuda(self, x: Any, y: Any = None, printt: bool = False) -> Any:
        """`forward` on a GPU, also for host arrays. Returns a CuPy array. `printt` is ignored."""
        return self._apply(self._forward, ("x", "y"), x, y, True)

    def adjoint_cuda(self, u: Any, v: Any = None, printt: bool = False) -> Any:
        """`adjoint` on a GPU, also for host arrays. Returns a CuPy array. `printt` is ignored."""
        return self._apply(self._adjoint, ("u", "v"), u, v, True)

    def as_linear_operator(self, device: str | None = None, *, dtype: Any = "float64") -> Any:
        """K as SciPy's `LinearOperator`, or with ``device="cuda"`` as CuPy's, for their solvers.

        CuPy's solvers work in the operator's `dtype`, which is float64 or float32.
        """
        checks.choice("dtype", np.dtype(dtype).name, ("float32", "float64"))
        shape = self._output_size, self._input_size
        if wants_gpu(device):
            import_cupy()
            from cupyx.scipy.sparse.linalg import LinearOperator

            return LinearOperator(shape, self.forward_cuda, self.adjoint_cuda, dtype=dtype)
        from scipy.sparse.linalg import LinearOperator

        return LinearOperator(shape, self.forward, self.adjoint, dtype=dtype)

    def __repr__(self) -> str:
        return f"<CompGraph of {self._output_size}×{self._input_size}: {self._expr._spelled()}>"

    def __getstate__(self) -> dict[str, Any]:
        return formats.state(self, _OWN, expression=self._expr)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = format1.graph(state) if formats.version(state) == 1 else state
        CompGraph.__init__(self, state["expression"])
        vars(self).update(state["attributes"])

    @cached_property
    def _forward(self) -> Program:
        x = Leaf((), (self._input_size,), "x")
        pairs = zip(self._variables, self._starts, strict=True)
        parts = {node: sliced(x, node.shape, start) for node, start in pairs}
        return Program("forward", substituted([self._root], parts), [x])

    @cached_property
    def _adjoint(self) -> Program:
        u = Leaf((), (self._output_size,), "u")
        parts = vjp(self._root, sliced(u, self._root.shape), self._variables)
        return Program("adjoint", [stacked(parts)], [u])

    @property
    def _device(self) -> Gpu | None:
        return first_gpu(source.home for source in self._forward.sources)

    def _apply(self, program: Program, names: tuple[str, str], x: Any, y: Any, cuda: bool) -> Any:
        size, result_size = program.sizes
        x = _vector(names[0], x, size)
        dtype, device = arithmetic_type(x), interchange.device_of(x)
        if y is None:
            device = device or (gpu.current_gpu() if cuda else None)
            return program(device, dtype, (dense(x, device, dtype),))[0]

        target = _target(names[1], y, result_size)
        place = interchange.device_of(target)
        if place is not device and not (cuda and None in (place, device)):
            raise interchange.mixed_devices(names, (device, place))
        x, result = dense(x, place, dtype) if place else x, target
        if place and is_dense(target, place, dtype) and _are_apart(x, target, place):
            program(place, dtype, (x,), into=(target,))
        else:
            result = self._apply(program, names, x, None, cuda).reshape(target.shape)
            source = interchange.device_of(result)
            with working_on(place):
                target[...] = source.to_host(result) if source and not place else result
        if place and place.capturing():
            self._captured.append(result)  # and with it the scratch, which a replay uses again
        return target if place or not cuda else result


def dot_test(expr: LinOp, *, device: str | None = None) -> float:
    """The relative error of an expression's adjoint: about 1e-16 if right, and about 1 if not.

    It is ``|⟨Kx, u⟩ − ⟨x, Kᵀu⟩|`` over the larger of ``|Kx|`` and ``|Kᵀu|``, which is the usual
    size of those products, for seeded normal x and u in float64. `device` is "cpu" or "cuda". By
    default it is where the operators' arrays are.

    >>> from cupyops.proximal import Variable, grad
    >>> dot_test(grad(Variable((30, 40)))) < 1e-12
    True
    """
    graph = CompGraph(expr)
    place = chosen_device(device, graph._device)
    random = np.random.default_rng(0)
    sizes = graph.input_size, graph.output_size
    x, u = (dense(random.standard_normal(n), place, "float64") for n in sizes)
    image, back = graph.forward(x), graph.adjoint(u)
    with working_on(place):
        error = abs(float((image * u).sum()) - float((x * back).sum()))
        usual = max(float((each * each).sum()) for each in (image, back)) ** 0.5
    return error / usual if usual else error


def _are_apart(a: Any, b: Any, device: Gpu) -> bool:
    gap = device.address(b) - device.address(a)
    return gap >= a.nbytes or -gap >= b.nbytes  # type: ignore[no-any-return]


def _vector(name: str, value: Any, size: int) -> Any:
    array = real_array(name, value)
    if array.size != size:
        raise ValueError(
            f"{name} has {array.size} elements, in shape {array.shape}, but the graph needs {size}."
        )
    return array


def _target(name: str, value: Any, size: int) -> Any:
    if isinstance(value, list | tuple):
        raise TypeError(f"{name} is a {type(value).__name__}, but only an array can be filled.")
    array = _vector(name, value, size)
    if array.dtype.kind != "f":
        raise TypeError(f"{name} has type {array.dtype}, which cannot hold the result. Use floats.")
    return array
