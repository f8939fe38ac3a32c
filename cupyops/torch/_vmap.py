"""Turns torch's two kinds of vmap into the stacks that operators take; see runtime/batches.py."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

is_in_old_vmap: Callable[[Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor


def stacks(tensors: Sequence[Tensor], axes: Sequence[int | None]) -> list[Tensor]:
    """Return views whose first axis is the mapped one, or has length 1 in a shared tensor."""
    pairs = zip(tensors, axes, strict=True)
    return [tensor[None] if axis is None else tensor.movedim(axis, 0) for tensor, axis in pairs]


def through_old_vmap(
    function: Callable[[Tensor], list[Tensor | None]], tensor: Tensor, level: int = 1
) -> list[Tensor | None]:
    """Call a function that gives a list of tensors and Nones, on a tensor of the older vmap.

    `is_grads_batched` and `jacobian(vectorize=True)` use that one, which has no place for a rule.
    """
    if not is_in_old_vmap(tensor):
        return function(tensor)
    stack = torch._remove_batch_dim(tensor, level, 1, 0)  # of length 1, if this level lacks it
    if len(stack) == 1:
        return through_old_vmap(function, stack[0], level + 1)

    def mapped(stack: Tensor) -> list[Tensor | None]:
        layout: list[Tensor | None] = []

        def present(one: Tensor) -> list[Tensor]:
            layout[:] = function(one)
            return [each for each in layout if each is not None]

        results = iter(torch.vmap(present)(stack))
        return [None if each is None else next(results) for each in layout]

    results = through_old_vmap(mapped, stack, level + 1)
    return [None if each is None else torch._add_batch_dim(each, 0, level) for each in results]
