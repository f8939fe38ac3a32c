"""Runs an operator's passes as JAX functions."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter

import jax
import numpy as np

from cupyops.jax._callback import in_place
from cupyops.jax._stacks import stackable
from cupyops.runtime.aliases import AnyOptions, Array, FrontArray
from cupyops.runtime.batches import describe_folded
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.lists import Reader, Staging
from cupyops.runtime.operator import Describe, Operator, Wrt
from cupyops.runtime.plans import Form, cached_plans, with_warnings
from cupyops.runtime.spec import dense, item_size, numpy_dtype
from cupyops.runtime.steps import Launcher


def run(
    operator: Operator,
    describe: Describe,
    arrays: Sequence[FrontArray],
    options: AnyOptions,
    wrt: Wrt,
) -> list[jax.Array]:
    """Return the outputs of one pass. It is checked now, while JAX traces."""

    def on_stacks(stacks: Sequence[jax.Array], stacked: int) -> list[jax.Array]:
        forms = tuple((stack.shape, stack.dtype.name) for stack in stacks)
        return _plan(operator, describe, forms, options, wrt, stacked)(*stacks)

    return stackable(on_stacks)(*arrays)


def staging_of(
    operator: Operator, forms: Sequence[Form], options: AnyOptions, stacked: int
) -> Staging:
    """Return the staging of a call, given the shape and the type's name of each input."""
    specs = [dense(*form) for form in forms]
    planned = tuple(spec[:3] for spec in (specs[0], *specs[options.images :]))
    listed, reader = specs[: options.listed], Reader(attrgetter("strides"))
    return Staging(operator, planned, options, listed, reader, stacked, item_size(specs[0].dtype))


@cached_plans
def _plan(
    operator: Operator,
    describe: Describe,
    forms: Sequence[Form],
    options: AnyOptions,
    wrt: Wrt,
    stacked: int,
) -> Callable[..., list[jax.Array]]:
    staging = staging_of(operator, forms, options, stacked) if operator.stage else None
    if staging:
        forms, options = [(form[0], form[2]) for form in staging.forms], staging.options
    inputs = [dense(*form)._replace(stacked=stacked) for form in forms]
    step = describe_folded(describe, inputs, options, wrt)
    staged = staging.checked([None] * (len(forms) - 1)) if staging else []
    # JAX's buffers are in C order, and so is each output of inputs that are.
    assert all(spec.memory_order() == list(range(len(spec.shape))) for spec in step.outputs)

    @cache
    def launcher(device: Gpu) -> Launcher:
        return device.load(step.cuda(device.limits))

    def fill(inputs: list[Array], outputs: list[Array], device: Gpu | None, stream: int) -> None:
        if device:
            numbers = staging.numbers(staged, inputs, device.address) if staging else ()
            inputs = [inputs[0], *inputs[staging.count :]] if staging else inputs
            launcher(device)(list(map(device.address, inputs + outputs)), stream, numbers)
        else:
            for output, value in zip(outputs, step.cpu(*inputs), strict=False):
                output[...] = np.asarray(value)

    # Scratch is asked for in bytes, since JAX may have 64-bit types turned off.
    scratch = [dense((spec.size * item_size(spec.dtype),), "uint8") for spec in step.scratch()]
    specs = (*step.outputs, *scratch)
    call = in_place(fill, [jax.ShapeDtypeStruct(s.shape, numpy_dtype(s.dtype)) for s in specs])

    def run_pass(*arrays: jax.Array) -> list[jax.Array]:
        if jax.dtypes.canonicalize_dtype(dtype := numpy_dtype(specs[0].dtype)) != dtype:
            raise TypeError(f"A result of type {dtype} needs JAX's option jax_enable_x64.")
        return call(*arrays)[: len(step.outputs)]

    return with_warnings(step, run_pass)
