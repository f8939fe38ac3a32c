"""Gradients in the array API."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from cupyops.runtime import arrays as interchange
from cupyops.runtime import lists
from cupyops.runtime.aliases import AnyOptions, Array, ArrayLike, PublicFunction
from cupyops.runtime.dispatch import Place, gather, run
from cupyops.runtime.functions import OPERATORS, split_arguments
from cupyops.runtime.gpu import Gpu, namespace, working_on
from cupyops.runtime.operator import Operator, Wrt


def vjp(
    function: PublicFunction, /, *args: Any, wrt: Sequence[int] = (0,), **kwargs: Any
) -> tuple[Any, Callable[[ArrayLike], tuple[Any, ...]]]:
    """Run an operator, and return its result with a function that gives its gradients.

    Parameters
    ----------
    function
        An operator of this package, such as `ssim`.
    *args, **kwargs
        Its arguments.
    wrt
        The positions, among `args`, of the arrays whose gradients are wanted. The keyword `guide`
        of `bilateral_grid` has the position 2.

    Returns
    -------
    result
        ``function(*args, **kwargs)``.
    pullback
        ``pullback(g)`` gives the gradients of ``sum(g * result)``, in the order of `wrt`.
        `g` is a number, or an array of the result's shape on its device. It may be called many
        times. It may read the inputs again, so leave them unchanged until then. A list of images
        gets a list of gradients. Of a loss with ``terms=True``, only the loss itself counts here.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> x, y = np.random.default_rng(0).random((2, 32, 32))
    >>> scores, pullback = co.vjp(co.ssim, x, y, wrt=(0, 1), reduction="none")
    >>> [g.shape for g in pullback(np.ones_like(scores))]
    [(32, 32), (32, 32)]
    """
    if function not in OPERATORS:
        names = ", ".join(f"cupyops.{operator.name}" for operator in OPERATORS.values())
        raise TypeError(f"function must be one of {names}, not {function!r}.")
    operator, values, options = split_arguments(function, args, kwargs)
    wanted = _input_indices(operator, wrt)
    arrays, options, place = gather(operator, values, options)
    for i in wanted:
        if arrays[i].dtype.kind in "biuc":
            raise TypeError(
                f"{operator.inputs[i]} has type {arrays[i].dtype}, which has no gradient. "
                "Convert it to float32, or leave it out of wrt."
            )

    rising = tuple(sorted(set(wanted)))
    outputs = run(operator, operator.forward, arrays, options, rising, place)
    result, saved = outputs[0], outputs[operator.results(options) :]
    shape, dtype, device = result.shape, result.dtype, place[0]
    if dtype.kind in "iu":
        raise TypeError(
            f"The result has type {dtype}, so it has no gradients. "
            f"Convert {operator.inputs[0]} to float32."
        )
    if operator.keeps_result:
        # Nothing here would notice if the caller changed the result in place.
        saved.insert(0, device.copy(result) if device else result.copy())
    gradients_for = _backward(operator, arrays, saved, options, rising, place)
    listed = arrays[: operator.listed(options)]

    def pullback(g: ArrayLike) -> tuple[Any, ...]:
        gradients = gradients_for(_upstream(g, shape, dtype, device))
        if listed:
            gradients = [lists.split(gradients[0], listed)]
        return tuple([gradients[rising.index(i)] for i in wanted])

    return operator.returned(outputs, options), pullback


def value_and_grad(
    function: PublicFunction, /, *args: Any, wrt: Sequence[int] = (0,), **kwargs: Any
) -> tuple[Any, tuple[Any, ...]]:
    """Run an operator whose result is one number, and return that with its gradients.

    Parameters
    ----------
    function, *args, wrt, **kwargs
        As for `vjp`.

    Returns
    -------
    value
        ``function(*args, **kwargs)``, a 0-d array.
    gradients
        A tuple in the order of `wrt`. Each has its input's shape and type.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> x, y = np.random.default_rng(0).random((2, 32, 32))
    >>> value, (gx,) = co.value_and_grad(co.ssim, x, y)
    >>> bool(co.ssim(x + gx, y) > value)
    True
    """
    value, pullback = vjp(function, *args, wrt=wrt, **kwargs)
    if shape := (value[0] if isinstance(value, tuple) else value).shape:
        raise ValueError(
            f"value_and_grad needs a 0-d result, but this one has shape {shape}. Use vjp."
        )
    return value, pullback(1)


def _backward(
    operator: Operator,
    inputs: list[Array],
    saved: list[Array],
    options: AnyOptions,
    wrt: Wrt,
    place: Place,
) -> Callable[[Array], list[Array]]:
    """Return the gradients as a function of the upstream one, which holds no more arrays than it
    needs."""
    if backward := operator.backward:
        return lambda g: run(operator, backward, [*inputs, g, *saved], options, wrt, place)
    assert operator.transpose
    transposed = operator.transpose(inputs[0].shape, options)
    return lambda g: run(operator, operator.forward, [g], transposed, (), place)


def _input_indices(operator: Operator, wrt: Sequence[int]) -> list[int]:
    """Return the index among the operator's inputs for each position among the arguments."""
    indices = [i for i, name in enumerate(operator.inputs) if name != "mask"]
    allowed = range(len(indices))
    if not isinstance(wrt, tuple | list) or not wrt or not all(map(allowed.__contains__, wrt)):
        raise ValueError(
            f"wrt={wrt!r} must be a tuple of one or more of {list(allowed)}, "
            "the positions of the arrays among the arguments."
        )
    return [indices[int(position)] for position in wrt]


def _upstream(g: ArrayLike, shape: tuple[int, ...], dtype: np.dtype, device: Gpu | None) -> Array:
    """Return `g` as an array of the result's shape and type."""
    xp = namespace(device)
    if isinstance(g, Real):
        number = device.number(g, dtype) if device else np.full((), g, dtype)
        return xp.broadcast_to(number, shape) if shape else number
    if type(g) is not xp.ndarray:
        with working_on(device):
            g = interchange.as_array("g", g)
    if interchange.device_of(g) is not device:
        raise interchange.mixed_devices(("g", "the result"), (interchange.device_of(g), device))
    if g.shape != shape:
        raise ValueError(f"g has shape {g.shape}, but the result has shape {shape}.")
    if g.dtype == dtype:
        return g
    if g.dtype.kind == "c":
        raise TypeError(f"g has type {g.dtype}. Convert it to the result's type, {dtype}.")
    with working_on(device):
        return g.astype(dtype)
