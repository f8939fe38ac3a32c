"""Makes a differentiable JAX function of an operator's description."""

from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Real
from operator import add
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from cupyops.jax import _sharded as sharded
from cupyops.jax._callback import varying_like
from cupyops.jax._execute import run, staging_of
from cupyops.jax._reverse import tangent_of
from cupyops.jax._stacks import mesh_of
from cupyops.jax._transposable import apply_linear
from cupyops.runtime import checks, lists
from cupyops.runtime.aliases import AnyOptions, ArrayLike, FrontArray, PublicFunction
from cupyops.runtime.arrays import as_integers, unmasked
from cupyops.runtime.functions import OPERATORS, adapted
from cupyops.runtime.lists import Staging
from cupyops.runtime.operator import Batch, Describe, Mean, Operator, Wrt
from cupyops.runtime.plans import Form, cached_plans
from cupyops.runtime.spec import dense


def adapt(function: PublicFunction) -> Callable[..., jax.Array]:
    """Return a function of the array API as one on JAX arrays."""
    return adapted(function, call, "cupyops.jax", "on JAX arrays, with gradients")


def call(operator: Operator, inputs: Sequence[ArrayLike], options: AnyOptions) -> Any:
    names, count = operator.names(options), operator.listed(options) or operator.images
    images = [_image(*each, operator) for each in zip(names, inputs[:count], strict=False)]
    values = inputs[count:]
    parameters = list(map(_integers if operator.stage else _parameter, names[count:], values))
    if operator.stage:
        _check_staged(operator, [*images, *parameters], options)
    if operator.settle:
        options = operator.settle(options, lambda i, wait: _read(values[i], wait))
    chosen, static, numbers = _with_numbers(operator, options)
    function, arrays = _compiled(chosen, static), [*images, *parameters, *numbers]
    if operator.listed(options) or mesh_of(images) is None:
        return function(*arrays)
    arrays = list(map(jnp.asarray, arrays))
    step = chosen.forward([dense(a.shape, a.dtype.name) for a in arrays], static, ())
    if not sharded.is_split_by_image(step):
        return function(*arrays)
    means = operator.means(options) if "mask" in operator.inputs else []
    if step.outputs[0].shape or all(mean.logarithmic for each in means for mean in each):
        return sharded.by_image(function, step, arrays)
    loss, *extras = [
        reduce(add, [_masked_mean(mean, images, step.batches[2]) for mean in each])
        for each in means
    ]
    return operator.returned([loss, *map(jax.lax.stop_gradient, extras)], options)


def _check_staged(operator: Operator, inputs: Sequence[FrontArray], options: AnyOptions) -> None:
    """Check the values that are known before the call. The others are taken as a GPU's are."""
    staging = _staging(operator, tuple([(each.shape, each.dtype.name) for each in inputs]), options)
    staging.checked([np.asarray(a) if _is_on_host(a) else None for a in inputs[staging.count :]])


@cached_plans
def _staging(operator: Operator, forms: Sequence[Form], options: AnyOptions) -> Staging:
    """Check the shapes, on which the check of the values relies."""
    staging = staging_of(operator, forms, options, 0)
    operator.forward([dense(f[0], f[2]) for f in staging.forms], staging.options, ())
    return staging


def _masked_mean(mean: Mean, images: Sequence[FrontArray], mask: Batch) -> jax.Array:
    """Return one term of a sharded batch's result, in which each image counts by its mask."""
    operator, _ = OPERATORS[mean.function].on(images[:-1], images[-1])
    scores = call(operator, images, mean.options._replace(reduction="image"))
    if not mean.weighted:
        return mean.factor * scores.mean() + mean.offset
    shape = jax.eval_shape(lambda: call(operator, images, mean.options)).shape
    margins = [(n - m) // 2 for n, m in zip(images[0].shape, shape, strict=True)]
    return sharded.masked_mean(mean, scores, jnp.asarray(images[-1]), mask, margins[mask.axes :])


def _with_numbers(
    operator: Operator, options: AnyOptions
) -> tuple[Operator, AnyOptions, list[FrontArray]]:
    """Return the operator to run, its options, and any array that holds the changing ones."""
    if not (numbered := operator.numbered):
        return operator, options, []
    values = {name: getattr(options, name, None) for name in numbered.names}
    known = {name: float(value) for name, value in values.items() if isinstance(value, Real)}
    arrays = [value for value in values.values() if isinstance(value, jax.Array)]
    defaults = operator.options._field_defaults
    if not arrays and all(value == defaults[name] for name, value in known.items()):
        return operator, options, []
    are_numbers = all(a.size == 1 and a.dtype.kind not in "bc" for a in arrays)
    are_numbers &= len(known) + len(arrays) == sum(value is not None for value in values.values())
    if not are_numbers or (stand_ins := numbered.stand_ins(options, known)) is None:
        return operator, options, []  # whose checks have the message
    xp = jnp if arrays else np
    numbers = [xp.asarray(1 if v is None else v, float).reshape(()) for v in values.values()]
    return numbered.operator, stand_ins, [xp.stack(numbers)]


@cached_plans
def _compiled(operator: Operator, options: AnyOptions) -> Callable[..., jax.Array]:
    """Return the operator under `jit`, so that an eager call is traced only once for its shapes."""

    def function(*inputs: jax.Array) -> jax.Array:
        if operator.transpose:
            transposed = operator.transpose(inputs[0].shape, options)
            return apply_linear(_linear(operator, options), _linear(operator, transposed), *inputs)
        named = zip(operator.names(options), varying_like(inputs, inputs), strict=True)
        kept = [jax.lax.stop_gradient(each) if name == "mask" else each for name, each in named]
        return _nonlinear(operator, options)(*kept)

    function.__name__ = operator.name
    return jax.jit(function)  # type: ignore[no-any-return]


def _linear(operator: Operator, options: AnyOptions) -> Callable[[jax.Array], jax.Array]:
    return lambda x: run(operator, operator.forward, [x], options, ())[0]


def _nonlinear(operator: Operator, options: AnyOptions) -> Callable[..., jax.Array]:
    def once(describe: Describe, arrays: Sequence[jax.Array], wrt: Wrt) -> Any:
        """Run a pass of a first derivative, which has no derivative itself."""
        function = jax.custom_jvp(lambda *arrays: run(operator, describe, arrays, options, wrt))
        function.defjvp(_no_second_derivative)
        return function(*arrays)

    def with_tangent(inputs: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        wrt = tuple(i for i, each in enumerate(tangents) if not isinstance(each, SymbolicZero))
        if operator.inputs[-1] == "numbers" and len(inputs) - 1 in wrt:
            raise TypeError(
                "ssim_weight and data_range have no gradient. Pass them through "
                "jax.lax.stop_gradient."
            )
        listed = operator.listed(options)
        wanted = (0,) if listed and wrt else wrt
        outputs, results = once(operator.forward, inputs, wanted), operator.results(options)
        result, saved = outputs[0], outputs[results:]

        def pullback(kept: Sequence[jax.Array], upstream: jax.Array) -> Any:
            assert operator.backward
            count = operator.count(options)
            gradients = once(operator.backward, [*kept[:count], upstream, *kept[count:]], wanted)
            if not listed:
                return gradients
            each = lists.split(gradients[0], kept[:listed])
            return [each[i] for i in wrt]

        changes = [zero_from_primal(each, symbolic_zeros=True) for each in outputs[:results]]
        if wrt and jnp.issubdtype(result.dtype, jnp.floating):
            kept = [*inputs, result, *saved] if operator.keeps_result else [*inputs, *saved]
            changes[0] = tangent_of(result, kept, [tangents[i] for i in wrt], pullback)
        return operator.returned(outputs, options), operator.returned(changes, options)

    def value(*inputs: jax.Array) -> Any:
        return operator.returned(run(operator, operator.forward, inputs, options, ()), options)

    function = jax.custom_jvp(value)
    function.defjvp(with_tangent, symbolic_zeros=True)
    return function  # type: ignore[no-any-return]


def _no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("This cupyops operator has no second derivative.")


def _image(name: str, value: ArrayLike, operator: Operator) -> FrontArray:
    if not isinstance(value, jax.Array | np.ndarray):
        raise checks.not_of_front_end(name, value, "a JAX or NumPy array", operator.name)
    return value if isinstance(value, jax.Array) else unmasked(name, value)


def _parameter(name: str, value: ArrayLike) -> FrontArray:
    """Return a parameter as an argument for `jit`, so that a new value compiles nothing."""
    if isinstance(value, Real):
        return float(_kept_from_zero(float(value)))
    if isinstance(value, tuple | list):
        parts = [_parameter(name, part) for part in value]
        checks.one_number_each(name, [np.shape(part) for part in parts])
        xp = jnp if any(isinstance(part, jax.Array) for part in parts) else np
        return xp.array([xp.reshape(part, ()) for part in parts])
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be a number or a JAX array, not {type(value).__name__}.")
    checks.real_type(name, value.dtype)
    return value if isinstance(value, jax.Array) else _kept_from_zero(unmasked(name, value))


def _integers(name: str, value: ArrayLike) -> FrontArray:
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    return as_integers(name, value)


def _kept_from_zero(numbers: Any) -> Any:
    """Raise host numbers that would round to 0 in JAX's float type to its least one."""
    if np.result_type(numbers).kind != "f" or np.result_type(numbers).itemsize < 4:
        return numbers
    least = np.finfo(jax.dtypes.canonicalize_dtype(np.result_type(numbers))).tiny
    return np.sign(numbers) * np.maximum(np.abs(numbers), least)


def _read(value: ArrayLike, wait: bool) -> list[float] | None:
    parts = jax.tree.leaves(value)
    if any(isinstance(p, jax.core.Tracer) or not (wait or _is_on_host(p)) for p in parts):
        return None
    return [float(number) for part in parts for number in np.asarray(part).ravel()]


def _is_on_host(value: ArrayLike) -> bool:
    if isinstance(value, jax.core.Tracer):
        return False
    return not isinstance(value, jax.Array) or {d.platform for d in value.devices()} == {"cpu"}
