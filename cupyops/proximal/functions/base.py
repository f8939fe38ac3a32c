"""A proximal function: its six parameters, its algebra, and its step on either device.

Its class is public, so the rest of the package reads its inside through the functions at the end
of this file.
"""

import copy
import inspect
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import inf, isnan
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.known import dense, first_gpu
from cupyops.compiler.graph.node import Argument, Leaf
from cupyops.compiler.program import Program
from cupyops.proximal import format1
from cupyops.proximal.arrays import arithmetic_type, inward, number_array, outward, shown
from cupyops.proximal.expression import (
    ExpressionLike,
    LinOp,
    Variable,
    as_expression,
    holds_complex,
    node_of,
)
from cupyops.proximal.functions import parameters
from cupyops.proximal.functions.algebra import Form, Formulas
from cupyops.proximal.functions.arguments import checked_point, checked_rho, warn_of_ignored
from cupyops.proximal.functions.parameters import NUMBERS, Parameter, Parameters
from cupyops.proximal.spelling import spelled
from cupyops.runtime import arrays as interchange
from cupyops.runtime import formats, gpu
from cupyops.runtime.aliases import Array, ArrayLike
from cupyops.runtime.gpu import Gpu, working_on

PUBLIC_MODULE = "cupyops.proximal"  # the `__module__` of each public class

_SLACK = 1e-6  # by which a constraint may be violated, relative to the data

_OUTER = ("alpha", "beta", "b", "c", "gamma", "weight")  # the parameters that are not f's own

# The attribute that holds each argument of the public functions that is no parameter.
_ATTRIBUTES = dict.fromkeys(("group_dims", "axis", "axes"), "_groups")
_ATTRIBUTES |= {name: f"_{name}" for name in ("fn", "func", "fprime", "bounds")}
_ATTRIBUTES |= {"templateWindowSizeNLM": "_patch", "searchWindowSizeNLM": "_search"}

_Self = TypeVar("_Self", bound="ProxFn")


class ProxFn:
    """``F(x) = alpha f(beta x − b) + ⟨c, x⟩ + gamma |x|² + d``, where x is an expression's value.

    `alpha` and `gamma` are numbers that are not negative, `beta` is a number other than 0, and `b`
    and `c` broadcast to the expression's shape. ``s * F`` scales all of F, and ``F + G`` is a sum.
    A `Constant` may stand for any parameter, and for s. `implem` is ignored.

    If x is complex, so may `b` and `c` be, and ⟨c, x⟩ is the real part of the inner product.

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

    _formula = Formulas(lambda step, z: z)  # which a subclass with a step of its own does not use
    _groups: Shape = ()  # the axes along which rho and the weight must be constant
    _lowest_alpha = 0.0
    _needs_order = False  # whether f has no meaning for complex numbers

    def __init__(
        self,
        lin_op: ExpressionLike,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        b: ExpressionLike = 0.0,
        c: ExpressionLike = 0.0,
        gamma: float = 0.0,
        d: float = 0.0,
        implem: object = None,
    ) -> None:
        self._lin_op = as_expression(lin_op)
        numbers = {"alpha": alpha, "beta": beta, "gamma": gamma, "d": d}
        self._terms = Parameters({k: parameters.number(k, v) for k, v in numbers.items()})
        self._set(**self._arrays(b=b, c=c))
        if self._terms.is_complex and not holds_complex(self._lin_op):
            self._lin_op += 0j
        if self._needs_order and holds_complex(self._lin_op):
            name = type(self).__name__
            raise TypeError(
                f"{name} needs real numbers, but {self._lin_op!r} is complex. Write "
                f"{name}(real(...)) for its real part, or use a real Variable."
            )

    def _prox(self, rho: Array, v: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must define _prox(rho, v).")

    def _eval(self, v: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must define _eval(v).")

    def _violation(self, v: Array) -> Array:
        """Return how far the worst element lies outside f's domain."""
        return 0.0

    @property
    def lin_op(self) -> LinOp:
        return self._lin_op

    @property
    def alpha(self) -> float:
        return self._terms.lowest("alpha")

    @property
    def beta(self) -> float:
        return self._terms.lowest("beta")

    @property
    def b(self) -> Any:
        return shown(self._terms.array("b"), self._lin_op.shape)

    @property
    def c(self) -> Any:
        return shown(self._terms.array("c"), self._lin_op.shape)

    @property
    def gamma(self) -> float:
        return self._terms.lowest("gamma")

    @property
    def d(self) -> float:
        return self._terms.lowest("d")

    @property
    def value(self) -> float | None:
        """F at its variables' values, or None if one has none."""
        v = self._lin_op.value
        if v is None:
            return None
        v = checked_point(v, self._lin_op)  # which may have been a Dask array
        device = first_gpu([interchange.device_of(v), self._terms.device])
        is_complex = holds_complex(self._lin_op)
        return self.eval(dense(v, device, "complex128" if is_complex else "float64"))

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

    def prox(self, rho: ArrayLike, v: ArrayLike, **ignored: object) -> Any:
        """``argmin F(x) + rho/2 |x − v|²``, as a new array where `v` is.

        `v` stands for the whole expression, and has its shape or is flat. `rho` is a positive
        number, or an array of them that broadcasts. Checking one that is on a GPU waits for it.
        """
        array = checked_point(v, self._lin_op)
        return self._step(rho, array, interchange.device_of(array), ignored)

    def prox_cuda(self, rho: ArrayLike, v: ArrayLike, **ignored: object) -> Any:
        """`prox` on a GPU, also for a host array. It returns a CuPy array."""
        array = checked_point(v, self._lin_op)
        return self._step(rho, array, interchange.device_of(array) or gpu.current_gpu(), ignored)

    def eval(self, v: ArrayLike) -> float:
        """F where its expression has the value `v`, computed in float64 where `v` is."""
        array = checked_point(v, self._lin_op)
        device = interchange.device_of(array)
        is_complex, shape = holds_complex(self._lin_op), node_of(self._lin_op).shape
        x = inward(array, is_complex, device, "float64").reshape(shape)
        form = self._definition(device, "float64")
        with working_on(device), np.errstate(all="ignore"):
            x = x if form.has_outer_terms else form.kept(x)
            rest = float(np.sum(x * (form.c + form.gamma * x))) + self.d
            if not self.alpha:
                return rest
            z = outward(dense(form.kept(form.argument(x)), device, "float64"), is_complex)
            violation = float(self._violation(z))
            if isnan(violation):
                return violation
            sizes = (float(np.max(abs(each))) for each in (z, form.argument.offset))
            if violation > 0 and violation > _SLACK * max(sizes):
                return inf
            return self.alpha * float(self._eval(z)) + rest

    def __mul__(self: _Self, factor: ExpressionLike) -> _Self:
        weight = parameters.number("A function's factor", factor)
        if (s := parameters.extremes(weight)[0]) < 0 and (self._lowest_alpha == 0 or self.gamma):
            raise ValueError(
                f"{type(self).__name__} is multiplied by {s:g}, but a negative weight makes a "
                "convex function concave."
            )
        scaled, names = copy.copy(self), ("alpha", "c", "gamma", "d")
        scaled._set(**{k: parameters.scaled(k, weight, self._terms.given[k]) for k in names})
        return scaled

    __rmul__ = __mul__

    def __truediv__(self: _Self, divisor: ExpressionLike) -> _Self:
        return self.__mul__(parameters.inverse(divisor))

    def __neg__(self: _Self) -> _Self:
        return self * -1

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Real):
            return ProxSum([self]) + other
        shifted = copy.copy(self)
        shifted._set(d=parameters.number("d", parameters.stored(self._terms.given["d"]) + other))
        return shifted

    def __radd__(self, other: Any) -> Any:
        return self + other if isinstance(other, Real) else other + ProxSum([self])

    def __repr__(self) -> str:
        return f"<{text_of(self)}>"

    def __copy__(self: _Self) -> _Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        names = inspect.signature(self._public_class().__init__).parameters
        further = {name: _ATTRIBUTES[name] for name in names if name in _ATTRIBUTES}
        arguments = {name: parameters.stored(each) for name, each in self._terms.given.items()}
        arguments |= {name: vars(self)[attribute] for name, attribute in further.items()}
        own = {"_lin_op", "_terms", "_groups", *further.values()}
        return formats.state(self, own, expression=self._lin_op, arguments=arguments)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if formats.version(state) == 1:
            state = format1.function(state, inspect.signature(self._public_class().__init__))
        self._public_class().__init__(self, state["expression"], **state["arguments"])
        vars(self).update(state["attributes"])

    @classmethod
    def _public_class(cls) -> type["ProxFn"]:
        """Return this class, or the one of this package that a user has derived it from."""
        return next(each for each in cls.__mro__ if each.__module__ == PUBLIC_MODULE)

    # A user's subclass may have attributes of its own, so this class takes few names.

    def _arrays(self, **given: ExpressionLike) -> dict[str, Parameter]:
        return {k: parameters.array(k, v, self._lin_op.shape) for k, v in given.items()}

    def _set(self, **changed: Parameter) -> None:
        self._terms = Parameters({**self._terms.given, **changed})
        self._terms.check_numbers(self._lowest_alpha)

    def _check_arrays(self) -> None:
        """Refuse values of its own parameters that f has no meaning for."""

    @property
    def _node_groups(self) -> Shape:
        """`_groups`, and any axis of pairs, so that a norm of each group is a modulus."""
        return (
            (*self._groups, len(self._lin_op.shape))
            if holds_complex(self._lin_op)
            else self._groups
        )

    @property
    def _is_generated(self) -> bool:
        """Whether its step is a built-in formula, which no subclass has replaced."""
        return False

    def _definition(self, device: Gpu | None = None, dtype: str | None = None) -> Form:
        """Return its form on arrays of that device and type, or with no type on nodes."""

        def make() -> Form:
            operands = self._terms.operands(device, dtype, holds_complex(self._lin_op))
            outer = {k: operands.pop(k) for k in _OUTER if k in operands}
            groups = () if self._formula.quadratic else self._node_groups
            return Form(self._formula, groups, (*operands.values(),), **outer)

        if dtype or not self._terms.is_lazy:
            self._check_values()
        return make() if dtype else self._terms.keep("graph", make)

    def _check_values(self) -> None:
        """Refuse what a `Constant` has been set to. Dask arrays are spared until they are used."""

        def check() -> None:
            self._terms.check_numbers(self._lowest_alpha)
            self._check_arrays()

        self._terms.keep("check", check)

    def _step(self, rho: Array, v: Array, device: Gpu | None, ignored: dict[str, object]) -> Array:
        if ignored:
            warn_of_ignored(ignored)
        rho, dtype = checked_rho(rho, v, device, self._lin_op, self._groups), arithmetic_type(v)
        is_complex, shape = holds_complex(self._lin_op), node_of(self._lin_op).shape
        arrays = [inward(v, is_complex, device, dtype)]
        if not (is_number := type(rho) is float):
            arrays.append(rho := dense(rho[..., None] if is_complex else rho, device, dtype))
        if device and self._is_generated:
            self._terms.check_range(dtype)
            program, numbers = (
                (self._program(None), [1 / rho]) if is_number else (self._program(rho.shape), [])
            )
            result = program(device, dtype, arrays, numbers)[0]
        else:
            form = self._definition(device, dtype)
            if not self._is_generated:
                form = replace(form, f=Formulas(partial(self._checked_prox, device, dtype)))
            with working_on(device), np.errstate(all="ignore"):
                result = dense(form.prox(1 / rho, arrays[0].reshape(shape)), device, dtype)
        return outward(result.reshape(arrays[0].shape), is_complex)

    def _checked_prox(
        self, device: Gpu | None, dtype: str, step: Array, z: Array, *own: Array
    ) -> Array:
        name, is_complex = f"The result of {type(self).__name__}._prox", holds_complex(self._lin_op)
        rho = inf if isinstance(step, float) and not step else 1 / step
        rho = rho[..., 0] if is_complex and np.ndim(rho) else rho  # type: ignore[index]
        v = outward(dense(z, device, dtype), is_complex)
        result = number_array(name, self._prox(rho, v), is_complex)
        if result.shape != v.shape:
            raise ValueError(f"{name} has shape {result.shape}, but v has shape {v.shape}.")
        if (place := interchange.device_of(result)) is not device:
            raise interchange.mixed_devices((name, "v"), (place, device))
        return inward(result, is_complex, device, dtype)

    def _program(self, rho_shape: Shape | None) -> Program:
        def make() -> Program:
            self._check_values()
            v, rho = Leaf((), node_of(self._lin_op).shape, "v"), Leaf((), rho_shape or (), "rho")
            step, leaves = (Argument((), (), 0), [v]) if rho_shape is None else (1 / rho, [v, rho])
            name = f"prox_{self._public_class().__name__}"
            return Program(name, [self._definition().prox(step, v)], leaves)

        return self._terms.keep(("program", rho_shape), make)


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

    def __mul__(self, factor: ExpressionLike) -> Any:
        return ProxSum(term * factor for term in self)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Any:
        return self * parameters.inverse(divisor)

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


def parameters_of(fn: ProxFn) -> Parameters:
    return fn._terms


def groups_of(fn: ProxFn) -> Shape:
    """Return the axes along which a function's step couples its elements."""
    return fn._groups


def form_of(fn: ProxFn) -> Form:
    """Return a function's form on nodes."""
    return fn._definition()


def allows_negative_weight(fn: ProxFn) -> bool:
    return fn._lowest_alpha < 0


def check_values(fn: ProxFn, dtype: str) -> None:
    """Refuse parameters that a function has no meaning for, or that overflow in a type."""
    fn._check_values()
    fn._terms.check_range(dtype)


def with_changes(fn: ProxFn, lin_op: LinOp, **changes: ExpressionLike) -> ProxFn:
    """Return the function of another expression, with new values for some parameters."""
    twin = copy.copy(fn)
    twin._lin_op = lin_op
    twin._set(**twin._arrays(**changes))
    return twin


def text_of(fn: ProxFn, names: Mapping[Variable, str] | None = None) -> str:
    """Return a function as it was written, perhaps with given names for its variables."""
    changed = [f", {k}={getattr(fn, k):g}" for k in NUMBERS if getattr(fn, k) != NUMBERS[k]]
    return spelled(fn.lin_op, type(fn).__name__ + "({}" + "".join(changed) + ")", names)
