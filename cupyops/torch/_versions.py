"""What an older torch lacks. Eager calls and their gradients work from 2.4."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from cupyops.runtime import checks

# Before 2.10, registered operators fail in `torch.compile` and `torch.func` in several ways, and
# a saved tensor does not show its hooks.
IS_RECENT: bool = torch.__version__ >= (2, 10)  # type: ignore[operator]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager_if_old(function: _Function) -> _Function:
    """Keep a function out of an older torch's compiled graphs, and refuse its transforms."""
    if IS_RECENT:
        return function
    needs = f"needs torch 2.10 or later with cupyops, but this is {torch.__version__}"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def uncompiled_before_torch_2_10(*args: Any, **kwargs: Any) -> Any:
        checks.warn(f"torch.compile {needs}. The operator runs eagerly, between compiled graphs.")
        return function(*args, **kwargs)

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return uncompiled_before_torch_2_10(*args, **kwargs)
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError(f"torch.func {needs}. Use a batch axis and torch.autograd instead.")
        return function(*args, **kwargs)

    return cast(_Function, guarded)
