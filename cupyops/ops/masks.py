"""Masks, and other arrays that have an image's axes or all of them but C."""

from typing import NamedTuple

import numpy as np

from cupyops.runtime.layout import Layout
from cupyops.runtime.operator import Batch
from cupyops.runtime.spec import Spec


class Mask(NamedTuple):
    spec: Spec  # broadcast to the image's shape
    own_shape: tuple[int, ...]  # before that, but with all the image's axes

    def batch(self, axes: int) -> Batch:
        """Return the mask for a `Pass`. Only its batch axes are broadcast, should it be copied."""
        return Batch(self.spec._replace(shape=self.spec.shape[:axes] + self.own_shape[axes:]), axes)

    def broadcast(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values.reshape(self.own_shape), self.spec.shape)


def masked(mask: np.ndarray | int, values: np.ndarray) -> np.ndarray:
    """Return the product, in which a mask of 0 also removes NaN and infinity."""
    return np.where(mask == 0, 0, mask * values)


def with_all_axes(array: Spec, layout: Layout) -> Spec:
    """Return the array with all the layout's axes, if it lacks C or all but the spatial ones.
    Those of length 1 get the stride 0."""
    every = range(len(layout.letters))
    without_channels = [axis for axis in every if layout.letters[axis] != "C"]
    for axes in (every, without_channels, [*range(layout.stacked), *layout.spatial]):
        if len(axes) == len(array.shape):
            lengths, steps = (dict(zip(axes, each, strict=True)) for each in array[:2])
            shape = tuple(lengths.get(axis, 1) for axis in every)
            strides = tuple(0 if shape[axis] == 1 else steps[axis] for axis in every)
            return array._replace(shape=shape, strides=strides)
    return array


def check_mask(mask: Spec, shape: tuple[int, ...], layout: Layout, what: str) -> Mask:
    """Return a mask that broadcasts to `shape`, which an error calls `what`."""
    whole = with_all_axes(mask, layout)
    pairs = zip(whole.shape, shape, strict=False)
    if len(whole.shape) != len(shape) or any(n != 1 and n != side for n, side in pairs):
        sides = tuple(shape[axis] for axis in layout.spatial)
        raise ValueError(
            f"mask has shape {mask.shape}, which does not broadcast to {what} {shape}. Give it as "
            f"many axes as x, or all but C, or only the spatial ones, {sides}."
        )
    return Mask(whole._replace(shape=shape), whole.shape)
