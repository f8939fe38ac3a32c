"""Layouts: the strings, such as "NHWC", that name an image's axes."""

import re
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from cupyops.runtime.spec import Spec
from cupyops.runtime.symbols import deferred, where

_GRAMMAR = re.compile("(NT?)?(C?(D?H)?W|(D?H)?WC)")
_DEFAULTS = {1: "W", 2: "HW", 3: "CHW", 4: "NCHW", 5: "NCDHW"}
_MOST_COLOURS = 4
_SPATIAL = "DHW"
_THIN_VOLUMES = (
    'x has shape {}, which the default layout "NCDHW" takes for volumes of depth {}, so that axis '
    'is blended. If it holds the colours of video frames, pass layout="NTCHW". Otherwise pass '
    'layout="NCDHW".'
)


class Layout(NamedTuple):
    """The axes' names. A V before those that users write is an axis of vmap; see batches.py."""

    letters: str

    @property
    def spatial(self) -> tuple[int, ...]:
        """The indices of the spatial axes."""
        return _spatial(self.letters)

    @property
    def batch_axes(self) -> int:
        """The number of axes, all at the front, that kernels take together as N."""
        return len(self.letters) - len(self.letters.lstrip("VNT"))

    @property
    def stacked(self) -> int:
        return self.letters.count("V")

    def sizes(self, shape: Sequence[int], letters: str) -> tuple[int, ...]:
        """Return the lengths of the axes called `letters`, or 1. N stands for all batch axes."""
        lengths = dict(zip(self.letters, shape, strict=True), N=prod(shape[: self.batch_axes]))
        return tuple(lengths.get(letter, 1) for letter in letters)

    def with_channels(self, shape: Sequence[int], channels: int) -> tuple[int, ...]:
        """Return the shape with so many channels, if it has the axis C."""
        return tuple(channels if c == "C" else n for c, n in zip(self.letters, shape, strict=True))

    def strides(self, array: Spec, letters: str) -> tuple[int, ...]:
        """Return the strides of those axes, or 0. N's needs batch axes that merge."""
        steps = dict(zip(self.letters, array.strides, strict=True))
        if "N" in letters:
            steps["N"] = array.merged_stride(self.batch_axes)
        return tuple(steps.get(letter, 0) for letter in letters)

    def moving_strides(self, array: Spec, letters: str) -> tuple[int, ...]:
        """Return `strides`, but 0 for an axis of length 1, whose own stride may be any number."""
        pairs = zip(self.sizes(array.shape, letters), self.strides(array, letters), strict=True)
        return tuple(where(n > 1, stride, 0) for n, stride in pairs)

    def like(
        self, array: Spec, shape: Sequence[int] | None = None, dtype: str | None = None
    ) -> Spec:
        """Return a dense array in an image's memory order, but with batch axes that merge."""
        may_lie_anywhere = self.batch_axes < 2 and not self.stacked
        return array.like(shape, dtype, 0 if may_lie_anywhere else self.batch_axes)

    def order(self, channels_last: bool) -> list[int]:
        """Return the axes from outermost to innermost, for planar or channels-last memory."""
        rest = "DHWC" if channels_last else "CDHW"
        return [
            *range(self.batch_axes),
            *[self.letters.index(c) for c in rest if c in self.letters],
        ]


@cache
def _spatial(letters: str) -> tuple[int, ...]:
    return tuple(axis for axis, letter in enumerate(letters) if letter in _SPATIAL)


def resolve_layout(
    layout: str | None, name: str, shape: tuple[int, ...], stacked: int = 0
) -> Layout:
    """Return the checked layout of the argument `name`: the one given, or the default if that is
    safe. `shape` opens with `stacked` axes of vmap, which `layout` does not name."""
    shape = shape[stacked:]
    if layout is None:
        return Layout("V" * stacked + _default(name, shape))
    if not isinstance(layout, str) or not _GRAMMAR.fullmatch(layout.upper()):
        raise ValueError(
            f"layout={layout!r} is not a layout. Write an optional N or NT, then the spatial axes "
            '(W, HW or DHW) with an optional C before or after them, as in "HWC" or "NCHW".'
        )
    if len(layout) != len(shape):
        raise ValueError(f"layout={layout!r} has {len(layout)} axes, but {name} has shape {shape}.")
    return Layout("V" * stacked + layout.upper())


def layout_doubts(layout: str | None, shape: tuple[int, ...]) -> list[str]:
    """Return a warning if the default layout takes what looks like a batch of clips for thin
    volumes."""
    if layout is not None or len(shape) != 5 or not 0 < shape[2] <= _MOST_COLOURS < shape[3]:
        return []
    return [deferred(_THIN_VOLUMES.format)(shape, shape[2])]


def count_spatial(layout: str | None, axes: int) -> int:
    """Return the number of spatial axes, for arguments that `resolve_layout` has yet to check."""
    letters = layout if isinstance(layout, str) else _DEFAULTS.get(axes, "")
    return len([letter for letter in letters.upper() if letter in _SPATIAL])


def _default(name: str, shape: tuple[int, ...]) -> str:
    if len(shape) not in _DEFAULTS:
        advice = ', unless it has a layout with two batch axes, such as "NTCDHW"' if shape else ""
        raise ValueError(f"{name} has shape {shape}, but an image has from 1 to 5 axes{advice}.")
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
