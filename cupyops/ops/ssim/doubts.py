"""Warnings of calls that SSIM and its relatives can score, but probably not as they were meant."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cupyops.runtime import checks
from cupyops.runtime.layout import layout_doubts
from cupyops.runtime.spec import INTEGER_TYPES, Spec

# Beyond this, a number is not from an image of range 1, even one that is unclamped or standardised.
FAR_FROM_UNIT = 16

_Definition = Callable[..., Sequence[np.ndarray]]


def of_arguments(inputs: Sequence[Spec], options: Any) -> list[str]:
    """The warnings that need no look at the data, and so are given on a GPU too."""
    x, y = inputs[:2]
    doubts = layout_doubts(options.layout, x.shape)
    is_mixed = (x.dtype in INTEGER_TYPES) != (y.dtype in INTEGER_TYPES)
    if is_mixed and options.data_range is not None and options.data_range < FAR_FROM_UNIT:
        doubts.append(
            f"x has type {x.dtype} and y has type {y.dtype}. With so small a data_range, the "
            "integers are probably on another scale than the floats, but both are taken as they "
            "are. Leave data_range out to scale each image by its own type."
        )
    return doubts


def watching_range(options: Any, definition: _Definition) -> _Definition:
    """The definition, with a warning of floats that are far outside the default range of 1."""

    def watched(*inputs: np.ndarray) -> Sequence[np.ndarray]:
        for name, image in zip("xy", inputs, strict=False):
            if image.dtype.name not in INTEGER_TYPES and _is_far_from_unit(image):
                checks.warn(
                    f"{name} holds floats beyond ±{FAR_FROM_UNIT}, but with no data_range they "
                    "count as having a range of 1. Pass data_range, such as 255."
                )
        return definition(*inputs)

    return watched if options.data_range is None else definition


def _is_far_from_unit(image: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(((abs(image) > FAR_FROM_UNIT) & np.isfinite(image)).any())
