"""Runs an operator's passes as JAX functions."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from cupyops.jax._callback import in_place
from cupyops.jax._stacks import stackable
from cupyops.runtime.batches import describe_folded
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.operator import Describe, Wrt
from cupyops.runtime.plans import cached_plans, with_warnings
from cupyops.runtime.spec import dense, item_size, numpy_dtype
from cupyops.runtime.steps import Launcher


def run(describe: Describe, arrays: Sequence[Any], options: Any, wrt: Wrt) -> list[jax.Array]:
    """The outputs of one pass. It is checked now, while JAX traces."""

    def on_stacks(stacks: Sequence[jax.Array], stacked: int) -> list[jax.Array]:
        forms = tuple((stack.shape, stack.dtype.name) for stack in stacks)
        return _plan(describe, forms, options, wrt, stacked)(*stacks)

    return stackable(on_stacks)(*arrays)


@cached_plans
def _plan(
    describe: Describe, forms: Sequence[Any], options: Any, wrt: Wrt, stacked: int
) -> Callable[..., list[jax.Array]]:
    inputs = [dense(*form)._replace(stacked=stacked) for form in forms]
    step = describe_folded(describe, inputs, options, wrt)
    # JAX's buffers are in C order, and so is each output of inputs that are.
    assert all(spec.memory_order() == list(range(len(spec.shape))) for spec in step.outputs)

    @cache
    def launcher(device: Gpu) -> Launcher:
        return device.load(step.cuda(device.limits))

    def fill(inputs: list[Any], outputs: list[Any], device: Gpu | None, stream: int) -> None:
        if device:
            launcher(device)(list(map(device.address, inputs + outputs)), stream, ())
        else:
            for output, value in zip(outputs, step.cpu(*inputs), strict=False):
                output[...] = np.asarray(value)

    # Scratch is asked for in bytes, since JAX may have 64-bit types turned off.
    scratch = [dense((spec.size * item_size(spec.dtype),), "uint8") for spec in step.scratch()]
    specs = (*step.outputs, *scratch)
    call = in_place(fill, [jax.ShapeDtypeStruct(s.shape, numpy_dtype(s.dtype)) for s in specs])
    return with_warnings(step, lambda *arrays: call(*arrays)[: len(step.outputs)])
