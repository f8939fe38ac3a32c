"""Folds several batch axes into the one that kernels have: a layout's N and T, and those of vmap.

A stack is many calls in one. Each of its arrays opens with an axis for each vmap, which has length
1 where the calls share the array. An operator takes those for further batch axes that no mean
crosses. Its launches step through all batch axes as one, which most arrays allow as they are. The
others are copied first.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from cupyops.runtime.aliases import AnyOptions
from cupyops.runtime.kernel import Kernel, Launch, Limits, ceil_div
from cupyops.runtime.operator import Batch, Describe, Pass, Wrt
from cupyops.runtime.spec import Spec, bits_type
from cupyops.runtime.steps import Step, renumbered
from cupyops.runtime.structs import of_type, struct

_THREADS = 256
_RUN = 8  # the elements that a thread copies


def describe_folded(
    describe: Describe, specs: Sequence[Spec], options: AnyOptions, wrt: Wrt
) -> Pass:
    """Describe a pass on arrays that may be stacked, and whose batch axes may have any strides."""
    if not (depth := specs[0].stacked):
        return _with_copies(describe, specs, options, wrt)
    one = describe([spec.single for spec in specs], options, wrt)  # its errors are the user's
    stack = stack_of([spec.shape for spec in specs], depth)
    step = _with_copies(describe, [spec.broadcast(stack) for spec in specs], options, wrt)
    if 0 in stack:
        step = step._replace(scratch=tuple, cuda=lambda limits: [])
    return step._replace(cpu=partial(_one_by_one, one, stack), doubts=one.doubts)


def stack_of(shapes: Sequence[Sequence[int]], depth: int) -> tuple[int, ...]:
    """Return the lengths of a stack's axes, from the shapes of its arrays."""
    lengths = zip(*[shape[:depth] for shape in shapes], strict=True)
    return tuple(next((n for n in axis if n != 1), 1) for axis in lengths)


def _one_by_one(one: Pass, stack: tuple[int, ...], *arrays: np.ndarray) -> list[np.ndarray]:
    """Run a stack on the CPU. This is the definition of one."""
    arrays = tuple(np.broadcast_to(a, stack + a.shape[len(stack) :]) for a in arrays)
    calls = [one.cpu(*[array[(*at, ...)] for array in arrays]) for at in np.ndindex(stack)]
    return [
        np.reshape([np.reshape(call[i], spec.shape) for call in calls], stack + spec.shape)
        for i, spec in enumerate(one.outputs)
    ]


def _with_copies(describe: Describe, specs: Sequence[Spec], options: AnyOptions, wrt: Wrt) -> Pass:
    step = describe(specs, options, wrt)
    if not specs[0].stacked and all(batch.axes < 2 for batch in step.batches):
        return step

    @cache
    def planned() -> tuple[Pass, dict[int, tuple[Spec, Spec]]]:
        """Return the pass on the copies, and for each input that has one, it and its copy."""
        copies = {}
        for i, spec in enumerate(specs):
            is_saved = i >= len(step.batches)
            array, axes = Batch(spec, spec.stacked) if is_saved else step.batches[i]
            copy = array.like(outermost=axes)._replace(stacked=spec.stacked)
            fits = array.lies_as(copy) if is_saved else array.merges(axes)
            if not fits and not spec.host and array.size:
                copies[i] = array, copy
        inputs = [copies[i][1] if i in copies else spec for i, spec in enumerate(specs)]
        return describe(inputs, options, wrt), copies

    def scratch() -> tuple[Spec, ...]:
        inner, copies = planned()
        return (*[copy for _, copy in copies.values()], *inner.scratch())

    def launches(limits: Limits) -> list[Step]:
        inner, copies = planned()
        first = len(specs) + len(step.outputs)
        moved = {i: first + k for k, i in enumerate(copies)}
        slots = [moved.get(i, i) for i in range(first)]
        slots += [first + len(copies) + i for i in range(len(inner.scratch()))]
        return [
            *[copying(*copies[i], (i, target)) for i, target in moved.items()],
            *[renumbered(each, slots) for each in inner.cuda(limits)],
        ]

    return step._replace(scratch=scratch, cuda=launches)


def copying(source: Spec, target: Spec, slots: tuple[int, int]) -> Launch:
    """Plan kernels_cu/common/copy.cu, which wants as few axes as can be, the innermost first."""
    sizes: list[int] = []
    steps: list[int] = []
    for axis in reversed(target.memory_order()):
        if sizes and source.strides[axis] == sizes[-1] * steps[-1]:
            sizes[-1] *= source.shape[axis]
        elif source.shape[axis] > 1:
            sizes.append(source.shape[axis])
            steps.append(source.strides[axis])
    sizes, steps = sizes or [1], steps or [0]
    index = "uint32" if target.size < 2**31 else "int64"
    parameters = struct(
        **of_type("int64", steps=tuple(steps)),
        **of_type(index, sizes=tuple(sizes), size=target.size),
    )
    kernel = Kernel.of("copy", Bits=bits_type(source.dtype), Index=index, AXES=len(sizes), RUN=_RUN)
    return Launch(kernel, ceil_div(target.size, _THREADS * _RUN), _THREADS, 0, parameters, slots)
