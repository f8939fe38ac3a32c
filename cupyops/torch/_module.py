"""The base of the modules that hold a function's options and nothing else."""

import inspect
from collections.abc import Callable
from typing import Any

import torch


class OptionsModule(torch.nn.Module):
    """A pickle of one holds its public name and a plain dict, so it outlives changes in here."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith(f"{__package__}."):
            cls.__module__ = str(__package__)

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__()
        inspect.signature(function).bind_partial(**options)
        self._options = options

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items())
