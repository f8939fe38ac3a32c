"""The bases of the modules."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from cupyops.runtime import formats


class PublicModule(torch.nn.Module):
    """A module whose pickle holds its public name, and so outlives changes in here."""

    _version = formats.FORMAT  # which torch writes into a state dict's metadata

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith(f"{__package__}."):
            cls.__module__ = str(__package__)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), formats.KEY: formats.FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        formats.version(state)
        super().__setstate__({name: each for name, each in state.items() if name != formats.KEY})


class OptionsModule(PublicModule):
    """A module that holds a function's options, in a plain dict, and nothing else but a mask."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__()
        inspect.signature(function).bind_partial(**options)
        self._options = options
        if "mask" in options:  # as a buffer, so that it moves with the module
            self.register_buffer("mask", options.pop("mask"), persistent=False)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["cupyops_options"] = state.pop("_options")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if formats.version(state) > 1:
            self._options = vars(self).pop("cupyops_options")

    def _with_mask(self, mask: torch.Tensor | None) -> dict[str, Any]:
        """Return the options, with the mask of a call or else the module's own."""
        return {**self._options, "mask": self._buffers.get("mask") if mask is None else mask}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items())
