"""A proximal function: its six parameters, its algebra, and its step on either device."""

import copy
import inspect
import operator
import warnings
from collections.abc import Iterable, Mapping
from math import inf, isfinite, isnan
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from cupyops.proximal import data
from cupyops.proximal.data import Data
from cupyops.proximal.expression import LinOp, Variable, as_expression, coefficients
from cupyops.proximal.functions.kernel import Formula, ProximalStep, Terms, host_numbers
from cupyops.proximal.nodes.node import Leaf
from cupyops.proximal.program import Program
from cupyops.proximal.shapes import Shape, check_broadcasts
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks, formats, gpu
from cupyops.runtime.gpu import Gpu, working_on

_SLACK = 1e-6  # by which a constraint may be violated, relative to the data
_STEEPEST = 1e150

# The attribute that holds each further argument of the public functions.
_ATTRIBUTES = {name: f"_{name}" for name in ("weight", "delta", "mask", "lower", "upper")}
_ATTRIBUTES |= {"group_dims": "_groups", "bp": "_counts"}
_ATTRIBUTES |= {name: f"_{name}" for name in ("fn", "func", "fprime")}

_Self = TypeVar("_Self", bound="ProxFn")


class ProxFn:
    """``F(x) = alpha f(beta x − b) + ⟨c, x⟩ + gamma |x|² + d``, where x is an expression's value.

    `alpha` and `gamma` are numbers that are not negative, `beta` is a number other than 0, and `b`
    and `c` broadcast to the expression's shape. ``s * F`` scales all of F, and ``F + G`` is a sum.
    `implem` is ignored.

    A subclass defines f by ``_prox(rho, v)`` and ``_eval(v)``. They get NumPy or CuPy arrays of the
    expression's shape, which they may overwrite, and `rho` is a number or broadcasts.

    Examples
    --------
    >>> import numpy as np
    >>> from cupyops.proximal import ProxFn, Variable
    >>> class negative(ProxFn):
    ...     def _prox(self, rho, v):
    ...         return np.minimum(v, 0)
    ...     def _eval(self, v):
    ...         return 0 if (v <= 0).all() else np.inf
    >>> negative(Variable(2), b=1).prox(1, [0.5, 3])
    array([0.5, 1. ])
    """

    __array_ufunc__ = None  # so that NumPy leaves `number * F` to us

    _formula: Formula | None = None  # the twin of `_prox` in a kernel
    _weight: Data | None = None
    _groups: Shape = ()  # the axes along which rho and the weight must be constant
    _lowest_alpha = 0.0

    def __init__(
        self,
        lin_op: Any,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        b: Any = 0.0,
        c: Any = 0.0,
        gamma: float = 0.0,
        d: float = 0.0,
        implem: Any = None,
    ) -> None:
        self._lin_op = as_expression(lin_op)
        self._set(alpha, beta, self._array("b", b), self._array("c", c), gamma, d)

    def _prox(self, rho: Any, v: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _prox(rho, v).")

    def _eval(self, v: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _eval(v).")

    @property
    def _least(self) -> float:
        """The minimum of a built-in f, where that is finite."""
        return 0.0

    def _above_least(self, v: Any) -> Any:
        """f less `_least`, with no cancellation."""
        return self._eval(v)

    def _violation(self, v: Any) -> Any:
        """How far the worst element lies outside f's domain."""
        return 0.0

    @property
    def lin_op(self) -> LinOp:
        return self._lin_op

    @property
    def alpha(self) -> float:
        return self._terms.alpha

    @property
    def beta(self) -> float:
        return self._terms.beta

    @property
    def b(self) -> Any:
        return self._terms.b.view(self._lin_op.shape)

    @property
    def c(self) -> Any:
        return self._terms.c.view(self._lin_op.shape)

    @property
    def gamma(self) -> float:
        return self._terms.gamma

    @property
    def d(self) -> float:
        return self._terms.d

    @property
    def value(self) -> float | None:
        """F at its variables' values, or None if one has none."""
        v = self._lin_op.value
        if v is None:
            return None
        device = data.first_gpu([interchange.device_of(v), *self._devices])
        return self.eval(data.dense(v, device, "float64"))

    @property
    def cuda_code(self) -> str:
        """The kernel of `prox` for a `rho` that is a number. It needs no GPU."""
        if not self._is_generated:
            return (
                f"// {type(self).__name__} has no kernel: its _prox is called with CuPy arrays.\n"
            )
        return self._program(None).code

    def variables(self) -> list[Variable]:
        return self._lin_op.variables()

    def prox(self, rho: Any, v: Any, **ignored: Any) -> Any:
        """``argmin F(x) + rho/2 |x − v|²``, as a new array where `v` is.

        `v` stands for the whole expression, and has its shape or is flat. `rho` is a positive
        number, or an array of them that broadcasts. Checking one that is on a GPU waits for it.
        """
        array = self._point(v)
        return self._step(rho, array, interchange.device_of(array), ignored)

    def prox_cuda(self, rho: Any, v: Any, **ignored: Any) -> Any:
        """`prox` on a GPU, also for a host array. It returns a CuPy array."""
        array = self._point(v)
        return self._step(rho, array, interchange.device_of(array) or gpu.current_gpu(), ignored)

    def eval(self, v: Any) -> float:
        """F where its expression has the value `v`, computed in float64 where `v` is."""
        array = self._point(v)
        device, terms = interchange.device_of(array), self._terms
        x = data.dense(array, device, "float64").reshape(self._lin_op.shape)
        b, c = (each.on(device, "float64") for each in (terms.b, terms.c))
        with working_on(device):
            if self._weight and not self._has_outer_terms:
                x = np.where(self._weight.on(device, "float64") == 0, 0, x)
            rest = float((x * (c + terms.gamma * x)).sum()) + terms.d
            if not terms.alpha:
                return rest
            z = terms.beta * x - b
            if self._weight:
                weight = self._weight.on(device, "float64")
                z, b = (weight * np.where(weight == 0, 0, each) for each in (z, b))
            z = data.dense(z, device, "float64")
            violation = float(self._violation(z))
            if isnan(violation):
                return violation
            if violation > 0 and violation > _SLACK * max(float(abs(a).max()) for a in (z, b)):
                return inf
            return terms.alpha * float(self._eval(z)) + rest

    def __mul__(self: _Self, factor: float) -> _Self:
        s = checks.number("A function's factor", factor, -checks.LARGEST, checks.LARGEST)
        terms = self._terms
        if s < 0 and (self._lowest_alpha == 0 or terms.gamma):
            raise ValueError(
                f"{type(self).__name__} is multiplied by {s:g}, but a negative weight makes a "
                "convex function concave."
            )
        with working_on(terms.c.device):
            c = terms.c.derived(terms.c.xp.asarray(s * terms.c.array.astype("float64")))
        scaled = copy.copy(self)
        scaled._set(s * terms.alpha, terms.beta, terms.b, c, s * terms.gamma, s * terms.d)
        return scaled

    __rmul__ = __mul__

    def __truediv__(self: _Self, divisor: float) -> _Self:
        return self * (1 / divisor)

    def __neg__(self: _Self) -> _Self:
        return self * -1

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Real):
            return ProxSum([self]) + other
        shifted = copy.copy(self)
        shifted._set(*self._terms._replace(d=self.d + float(other)))
        return shifted

    def __radd__(self, other: Any) -> Any:
        return self + other if isinstance(other, Real) else other + ProxSum([self])

    def __repr__(self) -> str:
        return f"<{self._spelled()}>"

    def __copy__(self: _Self) -> _Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        names = inspect.signature(self._public_class().__init__).parameters
        further = {name: _ATTRIBUTES[name] for name in names if name in _ATTRIBUTES}
        given = self._terms._asdict() | {name: vars(self)[at] for name, at in further.items()}
        arguments = {k: each.array if isinstance(each, Data) else each for k, each in given.items()}
        own = {"_lin_op", "_terms", "_programs", "_least", *further.values()}
        return formats.state(self, own, expression=self._lin_op, arguments=arguments)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if formats.version(state) == 1:  # whose attributes are still today's
            vars(self).update(state, _programs={})
            return
        self._public_class().__init__(self, state["expression"], **state["arguments"])
        vars(self).update(state["attributes"])

    @classmethod
    def _public_class(cls) -> type["ProxFn"]:
        """This class, or the one of this package that a user has derived it from."""
        return next(each for each in cls.__mro__ if each.__module__ == "cupyops.proximal")

    def _spelled(self, names: Mapping[Variable, str] | None = None) -> str:
        usual = {"alpha": 1, "beta": 1, "gamma": 0, "d": 0}
        changed = [f", {k}={getattr(self, k):g}" for k in usual if getattr(self, k) != usual[k]]
        call = type(self).__name__ + "({}" + "".join(changed) + ")"
        return self._lin_op._spelled(call, names)

    def _set(self, alpha: float, beta: float, b: Data, c: Data, gamma: float, d: float) -> None:
        if not checks.number("beta", beta, -checks.LARGEST, checks.LARGEST):
            raise ValueError("beta=0 leaves f without an argument. To drop f, pass alpha=0.")
        if not 1 / _STEEPEST <= abs(beta) <= _STEEPEST:
            raise ValueError(
                f"beta={beta:g} must lie between {1 / _STEEPEST:g} and {_STEEPEST:g} in size, "
                "since a proximal step needs its square. Change the problem's units."
            )
        self._terms = Terms(
            checks.number("alpha", alpha, self._lowest_alpha, checks.LARGEST),
            float(beta),
            b,
            c,
            checks.number("gamma", gamma, 0, checks.LARGEST),
            checks.number("d", d, -checks.LARGEST, checks.LARGEST),
        )
        self._programs: dict[Shape | None, Program] = {}

    def _array(self, name: str, value: Any) -> Data:
        """A parameter with a number for each element."""
        array = coefficients(name, value)
        check_broadcasts(name, array.shape, self._lin_op.shape)
        return array

    def _check_constant_in_groups(self, name: str, array: Any) -> None:
        axes = [axis + array.ndim - len(self._lin_op.shape) for axis in self._groups]
        axes = [axis for axis in axes if axis >= 0 and array.shape[axis] > 1]
        if axes and (array.min(tuple(axes)) != array.max(tuple(axes))).any():
            raise ValueError(f"{name} varies inside a group, along the axes {self._groups}.")

    @property
    def _own_data(self) -> list[Data]:
        return [each for each in (*self._terms, *vars(self).values()) if isinstance(each, Data)]

    @property
    def _steepness(self) -> float:
        """The usual factor from the expression to f's argument."""
        return abs(self.beta) * (self._weight.typical if self._weight else 1)

    @property
    def _has_outer_terms(self) -> bool:
        """Whether it has `c` or `gamma`, which a weight of 0 does not drop."""
        return bool(self.gamma) or any(self._terms.c.extremes)

    @property
    def _devices(self) -> list[Gpu | None]:
        return [array.device for array in self._own_data]

    @property
    def _is_generated(self) -> bool:
        """Not if a subclass has replaced the `_prox` that the formula is the twin of."""
        owner = next(each for each in type(self).__mro__ if "_prox" in vars(each))
        return "_formula" in vars(owner) and self._formula is not None

    def _point(self, v: Any) -> Any:
        array, shape = data.real_array("v", v), self._lin_op.shape
        if array.shape != shape and (array.ndim > 1 or array.size != self._lin_op.size):
            raise ValueError(
                f"v has shape {array.shape}, but it must have the expression's shape {shape}, or "
                f"be flat with {self._lin_op.size} elements."
            )
        return array

    def _rho(self, rho: Any, v: Any, device: Gpu | None) -> Any:
        """A float, or an array that broadcasts to the expression."""
        if type(rho) is not float:
            array = data.real_array("rho", rho)
            place = interchange.device_of(array)
            data.check_reaches("rho", place, device)
            if array.size == 1 and not place:
                return self._rho(float(array.item()), v, device)
            if array.size == 1 or array.shape == v.shape:
                array = array.reshape(self._lin_op.shape if array.size > 1 else ())
            check_broadcasts("rho", array.shape, self._lin_op.shape)
            if not (place and place.capturing()):
                with working_on(place):
                    for extreme in (array.min(), array.max()):
                        self._rho(float(extreme), v, device)
                    self._check_constant_in_groups("rho", array)
            return array
        if not (rho > 0 and isfinite(rho)):
            raise ValueError(f"rho must be positive and finite, but it holds {rho:g}.")
        return rho

    def _step(self, rho: Any, v: Any, device: Gpu | None, ignored: dict[str, Any]) -> Any:
        if ignored:
            _warn_of(ignored)
        rho, dtype = self._rho(rho, v, device), data.arithmetic_type(v)
        is_number = type(rho) is float
        arrays = [data.dense(each, device, dtype) for each in ([v] if is_number else [v, rho])]
        if device and self._is_generated:
            self._terms.check_range(dtype)
            run = self._program(None if is_number else rho.shape).on(device, dtype)
            numbers = host_numbers(rho if is_number else 0, self._terms)
            return run(arrays, numbers, None).reshape(v.shape)
        with working_on(device):
            shaped = arrays[0].reshape(self._lin_op.shape)
            result = self._definition(rho if is_number else arrays[1], shaped, device)
            return data.dense(result, device, dtype).reshape(v.shape)

    def _definition(self, rho: Any, v: Any, device: Gpu | None) -> Any:
        alpha, beta, _, _, gamma, _ = self._terms
        b, c = (each.on(device, v.dtype.name) for each in (self._terms.b, self._terms.c))
        curvature = rho + 2 * gamma
        centre = rho / curvature * v - c / curvature
        if not alpha:
            return centre
        rho, z = curvature / (alpha * beta**2), beta * centre - b
        if not self._weight:
            return (self._checked_prox(rho, z, device) + b) / beta
        weight = self._weight.on(device, v.dtype.name)
        dropped = weight == 0
        weight = np.where(dropped, 1, weight)
        with np.errstate(divide="ignore", over="ignore"):  # a tiny weight gives a step of 0
            rho = rho / weight**2
        moved = self._checked_prox(rho, weight * z, device) / weight
        return np.where(dropped, centre, (moved + b) / beta)

    def _checked_prox(self, rho: Any, v: Any, device: Gpu | None) -> Any:
        name = f"The result of {type(self).__name__}._prox"
        result = data.real_array(name, self._prox(rho, data.dense(v, device, v.dtype.name)))
        if result.shape != v.shape:
            raise ValueError(f"{name} has shape {result.shape}, but v has shape {v.shape}.")
        if (place := interchange.device_of(result)) is not device:
            raise interchange.mixed_devices((name, "v"), (place, device))
        return result

    def _program(self, rho_shape: Shape | None) -> Program:
        if rho_shape not in self._programs:
            shape, terms = self._lin_op.shape, self._terms
            leaves = [Leaf((), shape, "v")]
            leaves += [] if rho_shape is None else [Leaf((), rho_shape, "rho")]
            formula = self._formula if terms.alpha else None
            node = ProximalStep((*leaves,), shape, formula, terms.b, terms.c, self._weight)
            self._programs[rho_shape] = Program("prox", node, leaves)
        return self._programs[rho_shape]


class ProxSum(tuple[ProxFn, ...]):
    """A sum of proximal functions, which is a sequence of its terms."""

    __array_ufunc__ = None

    @property
    def value(self) -> float | None:
        values = [term.value for term in self]
        return None if None in values else sum(filter(None, values), 0.0)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Real):
            return ProxSum([*self[:-1], self[-1] + other])
        return ProxSum([*self, *_terms_of(other)])

    def __radd__(self, other: Any) -> Any:
        return self + other if isinstance(other, Real) else ProxSum([*_terms_of(other), *self])

    def __mul__(self, factor: Any) -> Any:
        return ProxSum(term * factor for term in self)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Any:
        return self * (1 / divisor)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.add, (self[0], list(self[1:]))  # since this class is private


def _terms_of(value: Any) -> Iterable[ProxFn]:
    terms = value if isinstance(value, list | tuple) else [value]
    for term in terms:
        if not isinstance(term, ProxFn):
            raise TypeError(
                f"Only functions and numbers add to a proximal function, not {type(term).__name__}."
            )
    return terms


def _warn_of(ignored: dict[str, Any]) -> None:
    if unknown := ignored.keys() - {"alpha", "beta", "gamma", "b", "c"}:
        raise TypeError(f"prox got unexpected keyword arguments: {', '.join(sorted(unknown))}.")
    message = f"prox ignores {', '.join(ignored)}: they belong in the function's constructor."
    warnings.warn(message, stacklevel=4)
