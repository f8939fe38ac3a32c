"""The modes of resizing, under the names that users give them, and the types that each takes."""

from enum import Enum
from numbers import Integral
from typing import Any

from cupyops.ops.resize.weights import FILTERS, NEAREST_MODES
from cupyops.runtime import checks
from cupyops.runtime.spec import Spec, item_size

# In the order of their numbers.
_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_MOVABLE_TYPES = ("bool", "int", "uint", "float", "bfloat16", "complex64")  # how their names begin


def check_filter(mode: Any, antialias: Any, first_pass: Any) -> tuple[str, bool]:
    """Return the name of the mode, and whether to antialias."""
    mode = resize_mode(mode)
    checks.choice("mode", mode, (*FILTERS, "nearest"))
    antialias = checks.flag("antialias", antialias)
    if first_pass is not None:
        checks.choice("first_pass", first_pass, ("horizontal", "vertical"))
    if not antialias and mode in ("box", "hamming", "lanczos"):
        raise ValueError(
            f"mode={mode!r} needs antialias=True. "
            'Without it, the modes are "bilinear", "bicubic" and "nearest".'
        )
    return mode, antialias


def mode_name(mode: Any) -> Any:
    """Return the name of one of torchvision's or Pillow's modes, and any other mode as it is."""
    if isinstance(mode, str):
        return mode
    if isinstance(mode, Enum):
        return mode.name.lower().replace("_", "-")
    is_pillows = isinstance(mode, Integral) and not isinstance(mode, bool)
    return _PILLOW_FILTERS[int(mode)] if is_pillows and int(mode) in range(6) else mode


def resize_mode(mode: Any) -> Any:
    """Return `mode_name` for `resize`, whose "nearest" is also torchvision's NEAREST_EXACT."""
    return mode_name(mode).removesuffix("-exact") if isinstance(mode, Enum) else mode_name(mode)


def check_type(name: str, image: Spec, mode: str, transposed: bool) -> None:
    """Refuse a type that the mode cannot resize.

    The nearest modes only move elements, so they take any numbers of up to 8 bytes.
    """
    moves = mode in NEAREST_MODES and not transposed and image.dtype.startswith(_MOVABLE_TYPES)
    if not (moves and item_size(image.dtype) <= 8):
        checks.image_type(name, image, labels='mode="nearest"')
