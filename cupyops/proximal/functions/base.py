"""A proximal function: its six parameters, its algebra, and its step on either device."""

import copy
import inspect
import operator
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import inf, isfinite, isnan
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.formulas import spread
from cupyops.compiler.graph.known import check_reaches, dense, first_gpu
from cupyops.compiler.graph.node import Argument, Leaf, Operand
from cupyops.compiler.graph.sums import sum_of
from cupyops.compiler.program import Program, evaluated
from cupyops.proximal import format1
from cupyops.proximal.arrays import (
    arithmetic_type,
    as_pairs,
    inward,
    number_array,
    outward,
    real_array,
    shown,
)
from cupyops.proximal.expression import LinOp, Variable, as_expression
from cupyops.proximal.functions import parameters
from cupyops.proximal.functions.algebra import Form, Formulas
from cupyops.proximal.functions.parameters import NUMBERS, Parameter, Parameters
from cupyops.proximal.shapes import check_broadcasts
from cupyops.runtime import arrays as interchange
from cupyops.runtime import formats, gpu
from cupyops.runtime.gpu import Gpu, working_on

_SLACK = 1e-6  # by which a constraint may be violated, relative to the data

_OUTER = ("alpha", "beta", "b", "c", "gamma", "weight")  # the parameters that are not f's own

# The attribute that holds each argument of the public functions that is no parameter.
ATTRIBUTES = dict.fromkeys(("group_dims", "axis", "axes"), "_groups")
ATTRIBUTES |= {name: f"_{name}" for name in ("fn", "func", "fprime", "bounds")}
ATTRIBUTES |= {"templateWindowSizeNLM": "_patch", "searchWindowSizeNLM": "_search"}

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
        numbers = {"alpha": alpha, "beta": beta, "gamma": gamma, "d": d}
        self._terms = Parameters({k: parameters.number(k, v) for k, v in numbers.items()})
        self._set(**self._arrays(b=b, c=c))
        if self._terms.is_complex and not self._lin_op._is_complex:
            self._lin_op += 0j
        if self._needs_order and self._lin_op._is_complex:
            name = type(self).__name__
            raise TypeError(
                f"{name} needs real numbers, but {self._lin_op!r} is complex. Write "
                f"{name}(real(...)) for its real part, or use a real Variable."
            )

    def _prox(self, rho: Any, v: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _prox(rho, v).")

    def _eval(self, v: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _eval(v).")

    def _violation(self, v: Any) -> Any:
        """How far the worst element lies outside f's domain."""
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
        v = self._point(v)  # which may have been a Dask array
        device = first_gpu([interchange.device_of(v), self._terms.device])
        is_complex = self._lin_op._is_complex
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
        device = interchange.device_of(array)
        is_complex, shape = self._lin_op._is_complex, self._lin_op._node.shape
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

    def __mul__(self: _Self, factor: Any) -> _Self:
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

    def __truediv__(self: _Self, divisor: Any) -> _Self:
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
        return f"<{self._spelled()}>"

    def __copy__(self: _Self) -> _Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        names = inspect.signature(self._public_class().__init__).parameters
        further = {name: ATTRIBUTES[name] for name in names if name in ATTRIBUTES}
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
        """This class, or the one of this package that a user has derived it from."""
        return next(each for each in cls.__mro__ if each.__module__ == "cupyops.proximal")

    def _spelled(self, names: Mapping[Variable, str] | None = None) -> str:
        changed = [f", {k}={getattr(self, k):g}" for k in NUMBERS if getattr(self, k) != NUMBERS[k]]
        call = type(self).__name__ + "({}" + "".join(changed) + ")"
        return self._lin_op._spelled(call, names)

    # A user's subclass may have attributes of its own, so this class takes few names.

    def _arrays(self, **given: Any) -> dict[str, Parameter]:
        return {k: parameters.array(k, v, self._lin_op.shape) for k, v in given.items()}

    def _set(self, **changed: Parameter) -> None:
        self._terms = Parameters({**self._terms.given, **changed})
        self._terms.check_numbers(self._lowest_alpha)

    def _check_arrays(self) -> None:
        """Refuse values of its own parameters that f has no meaning for."""

    def _check_constant_in_groups(self, name: str, array: Any) -> None:
        axes = [axis + array.ndim - len(self._lin_op.shape) for axis in self._groups]
        axes = [axis for axis in axes if axis >= 0 and array.shape[axis] > 1]
        if axes and (array.min(tuple(axes)) != array.max(tuple(axes))).any():
            raise ValueError(f"{name} varies inside a group, along the axes {self._groups}.")

    @property
    def _node_groups(self) -> Shape:
        """`_groups`, and any axis of pairs, so that a norm of each group is a modulus."""
        return (
            (*self._groups, len(self._lin_op.shape)) if self._lin_op._is_complex else self._groups
        )

    @property
    def _is_generated(self) -> bool:
        """Whether its step is a built-in formula, which no subclass has replaced."""
        return type(self)._prox is Builtin._prox

    def _definition(self, device: Gpu | None = None, dtype: str | None = None) -> Form:
        """Return its form on arrays of that device and type, or with no type on nodes."""

        def make() -> Form:
            operands = self._terms.operands(device, dtype, self._lin_op._is_complex)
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

    def _point(self, v: Any) -> Any:
        array, shape = number_array("v", v, self._lin_op._is_complex), self._lin_op.shape
        if array.shape != shape and (array.ndim > 1 or array.size != self._lin_op.size):
            raise ValueError(
                f"v has shape {array.shape}, but it must have the expression's shape {shape}, or "
                f"be flat with {self._lin_op.size} elements."
            )
        return array

    def _rho(self, rho: Any, v: Any, device: Gpu | None) -> Any:
        """A float, or an array that broadcasts to the expression."""
        if type(rho) is not float:
            array = real_array("rho", rho)
            place = interchange.device_of(array)
            check_reaches("rho", place, device)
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
        rho, dtype = self._rho(rho, v, device), arithmetic_type(v)
        is_complex, shape = self._lin_op._is_complex, self._lin_op._node.shape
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

    def _checked_prox(self, device: Gpu | None, dtype: str, step: Any, z: Any, *own: Any) -> Any:
        name, is_complex = f"The result of {type(self).__name__}._prox", self._lin_op._is_complex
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
            v, rho = Leaf((), self._lin_op._node.shape, "v"), Leaf((), rho_shape or (), "rho")
            step, leaves = (Argument((), (), 0), [v]) if rho_shape is None else (1 / rho, [v, rho])
            name = f"prox_{self._public_class().__name__}"
            return Program(name, [self._definition().prox(step, v)], leaves)

        return self._terms.keep(("program", rho_shape), make)


class Builtin(ProxFn):
    """A function whose `_formula` serve NumPy, CuPy and the generated kernels alike."""

    def _prox(self, rho: Any, v: Any) -> Any:
        (form, z), is_complex = self._form_at(v), self._lin_op._is_complex
        rho = rho[..., None] if is_complex and np.ndim(rho) else rho
        with np.errstate(all="ignore"):
            return outward(form.f.moved(1 / rho, z, *form.own), is_complex)

    def _eval(self, v: Any) -> Any:
        form, z = self._form_at(v)
        with np.errstate(all="ignore"):
            return np.sum(form.shares(z)) + self._least

    def _violation(self, v: Any) -> Any:
        form, z = self._form_at(v)
        return np.max(form.f.excess(z, *form.own)) if form.f.excess else 0.0

    def _take(self, **arrays: Any) -> None:
        self._set(**self._arrays(**arrays))
        if not self._terms.is_lazy:
            self._check_arrays()

    def _form_at(self, v: Any) -> tuple[Form, Any]:
        """Return its form for that array, and the array as the formulas take it."""
        z = as_pairs(v) if self._lin_op._is_complex else v
        return self._definition(interchange.device_of(v), z.dtype.name), z

    @property
    def _least(self) -> float:
        """The minimum of f, where that is finite."""

        def find() -> float:
            if not (shares := self._least_shares()):
                return 0.0
            return float(evaluated(sum_of(spread(shares, self.lin_op.shape))).array)

        return self._terms.keep("least", find)

    def _least_shares(self) -> Operand:
        """Return each element's share of that minimum."""
        return 0


def is_builtin(fn: ProxFn) -> bool:
    """Return whether its formulas describe it. A subclass may have changed anything."""
    return isinstance(fn, Builtin) and fn._public_class() is type(fn)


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


def _warn_of(ignored: dict[str, Any]) -> None:
    if unknown := ignored.keys() - {"alpha", "beta", "gamma", "b", "c"}:
        raise TypeError(f"prox got unexpected keyword arguments: {', '.join(sorted(unknown))}.")
    message = f"prox ignores {', '.join(ignored)}: they belong in the function's constructor."
    warnings.warn(message, stacklevel=4)
