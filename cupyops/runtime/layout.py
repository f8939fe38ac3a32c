"""Layouts: the strings, such as "NHWC", that name an image's axes."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

_GRAMMAR = re.compile("N?(C?(D?H)?W|(D?H)?WC)")
_DEFAULTS = {1: "W", 2: "HW", 3: "CHW", 4: "NCHW", 5: "NCDHW"}
_MOST_COLOURS = 4
_SPATIAL = "DHW"


class Layout(NamedTuple):
    letters: str

    @property
    def spatial(self) -> tuple[int, ...]:
        """The indices of the spatial axes."""
        return _spatial(self.letters)

    @property
    def batched(self) -> bool:
        return self.letters[0] == "N"

    def pick(self, values: Sequence[int], letters: str, missing: int) -> tuple[int, ...]:
        """The entries of a shape, or of strides, for the axes called `letters`."""
        by_letter = dict(zip(self.letters, values, strict=True))
        return tuple(by_letter.get(letter, missing) for letter in letters)


@cache
def _spatial(letters: str) -> tuple[int, ...]:
    return tuple(axis for axis, letter in enumerate(letters) if letter in _SPATIAL)


def resolve_layout(layout: str | None, name: str, shape: tuple[int, ...]) -> Layout:
    """The checked layout of the argument `name`: the one given, or the default if that is safe."""
    if layout is None:
        return Layout(_default(name, shape))
    if not isinstance(layout, str) or not _GRAMMAR.fullmatch(layout.upper()):
        raise ValueError(
            f"layout={layout!r} is not a layout. Write an optional N, then the spatial axes "
            '(W, HW or DHW) with an optional C before or after them, as in "HWC" or "NCHW".'
        )
    if len(layout) != len(shape):
        raise ValueError(f"layout={layout!r} has {len(layout)} axes, but {name} has shape {shape}.")
    return Layout(layout.upper())


def layout_doubts(layout: str | None, shape: tuple[int, ...]) -> list[str]:
    """A warning if the default layout takes what looks like a batch of clips for thin volumes."""
    if layout is not None or len(shape) != 5 or not 0 < shape[2] <= _MOST_COLOURS < shape[3]:
        return []
    return [
        f'x has shape {shape}, which the default layout "NCDHW" takes for volumes of depth '
        f"{shape[2]}, so that axis is blended. If it holds the colours of video frames, merge the "
        'first two axes to get "NCHW". Otherwise pass layout="NCDHW".'
    ]


def count_spatial(layout: str | None, axes: int) -> int:
    """The number of spatial axes, for arguments that `resolve_layout` has yet to check."""
    letters = layout if isinstance(layout, str) else _DEFAULTS.get(axes, "")
    return len([letter for letter in letters.upper() if letter in _SPATIAL])


def _default(name: str, shape: tuple[int, ...]) -> str:
    if len(shape) not in _DEFAULTS:
        raise ValueError(f"{name} has shape {shape}, but an image has from 1 to 5 axes.")
    default = _DEFAULTS[len(shape)]
    if len(shape) == 3 and shape[0] > _MOST_COLOURS:
        likely = '"HWC" for a colour image, "NHW" for a batch or "DHW" for a volume'
    elif len(shape) > 3 and shape[-1] <= _MOST_COLOURS < shape[1]:
        likely = f'"{default.replace("C", "")}C" if the channels come last'
    else:
        return default
    raise ValueError(
        f'{name} has shape {shape}, which does not look like the default layout "{default}". '
        f'Pass layout={likely}, or layout="{default}" if that is right.'
    )
