"""Spares a repeated call the reading of its tensors' shapes, and the look-up of its plan."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

_MOST_KEYS = 1024
_MOST_TENSORS = 12  # More are a list, whose sizes are seldom the same twice.

_Found = TypeVar("_Found")

# For each key: the test of whether tensors are like the latest ones, and what was found for those.
_LATEST: dict[tuple[Any, ...], tuple[Callable[..., bool], Any]] = {}


def remembered(find: Callable[..., _Found], tensors: Sequence[Tensor], *rest: Any) -> _Found:
    """Return `find(tensors, *rest)`, or what that last gave if the tensors are like its own.

    The test is the one that guards a compiled graph. It covers shapes, strides, types, devices,
    `requires_grad` and dispatch keys, such as a lazy negation's, in one call into torch.
    """
    key = find, rest
    try:
        are_like, found = _LATEST[key]
        if are_like(*tensors):
            return found  # type: ignore[no-any-return]
    except (KeyError, TypeError):  # An option may be unhashable.
        pass
    found = find(tensors, *rest)
    if len(tensors) <= _MOST_TENSORS:
        if len(_LATEST) >= _MOST_KEYS:
            _LATEST.clear()
        guards: Any = torch._C._dynamo.guards
        test = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        with suppress(TypeError):
            _LATEST[key] = test.check, found
    return found  # type: ignore[no-any-return]
