"""Sorts the arguments of `crop_resize` into inputs and options, alike in every front end."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from cupyops.ops.crop_resize import pictures
from cupyops.ops.crop_resize.call import Options
from cupyops.ops.resize.modes import resize_mode
from cupyops.runtime.aliases import ArrayLike
from cupyops.runtime.arrays import is_picture
from cupyops.runtime.functions import frozen


def crop_resize(
    images: ArrayLike,
    size: Any,
    *,
    boxes: ArrayLike = None,
    resized: ArrayLike = None,
    flip: ArrayLike = None,
    mode: Any = "bilinear",
    antialias: bool = True,
    first_pass: str | None = None,
    mean: Any = None,
    std: Any = None,
    dtype: Any = None,
    layout: str | None = None,
    out_layout: str | None = None,
) -> tuple[list[ArrayLike], Options]:
    """Return the images and then the given arrays, as the user holds them, and the options.

    It has the public function's name, which Python shows if an argument is unknown.
    """
    is_list = isinstance(images, (list, tuple))
    if is_list and not images:
        raise ValueError("images is an empty list, so it has no type or channels for the result.")
    if is_picture(images):
        raise TypeError("images is one PIL image, but must be a batch or a list. Pass [image].")
    arrays = {} if boxes is None else {"boxes": boxes}
    if resized is not None and not _is_plain(resized):
        arrays["resized"], resized = resized, None
    if flip is not None and not isinstance(flip, int):
        arrays["flip"], flip = flip, None
    options = Options(
        _numbers("size", size),
        _numbers("resized", resized),
        False if flip is None else flip,
        resize_mode(mode),
        antialias,
        first_pass,
        _numbers("mean", mean),
        _numbers("std", std),
        None if dtype is None else _type_name(dtype),
        layout,
        out_layout,
        " ".join(arrays),
        len(images) if is_list else 0,
    )
    if is_list and _has_pictures(images):
        return pictures.as_arrays(images, arrays, options)
    return [*(images if is_list else [images]), *arrays.values()], options


def _has_pictures(images: Sequence[ArrayLike]) -> bool:
    are_alike = len(set(map(type, images))) == 1
    return any(map(is_picture, images[:1] if are_alike else images))


def _is_plain(value: Any) -> bool:
    """Whether a value is a Python number or a sequence of numbers, which need be no array."""
    if isinstance(value, (tuple, list)):
        return all(isinstance(each, (int, Number)) for each in value)
    return isinstance(value, (int, float))


def _numbers(name: str, value: Any) -> Any:
    """Return one number or several as a tuple. The checks deal with anything else."""
    if value is None or isinstance(value, (int, float)):
        return None if value is None else (value,)
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} requires a gradient, but has none. Pass {name}.detach().")
    if not isinstance(value, (tuple, list)):
        value = frozen(value.reshape(-1) if hasattr(value, "reshape") else value)
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be numbers that the host knows, not {type(value).__name__}.")
    return tuple([each if isinstance(each, (int, float)) else frozen(each) for each in value])


def _type_name(dtype: Any) -> str:
    if (isinstance(dtype, str) and dtype == "bfloat16") or str(dtype).startswith("torch."):
        return str(dtype).removeprefix("torch.")
    return np.dtype(dtype).name  # type: ignore[no-any-return]
