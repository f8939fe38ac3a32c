"""The definition of the bilateral grid, forward and backward, in NumPy.

Here images have the axes (N, H, W, C), and grids (N, L, h, w, K, C + 1).
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from cupyops.ops.bilateral_grid.call import GUIDE_WEIGHTS, GridCall, scale_of
from cupyops.runtime.operator import Wrt


class _Place(NamedTuple):
    """Where pixels lie along an axis of the grid: past a node, by a fraction of the way on."""

    node: np.ndarray
    fraction: np.ndarray
    last: int

    def ends(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the two nodes, each with its weight."""
        following = np.minimum(self.node + 1, self.last)
        return [(self.node, 1 - self.fraction), (following, self.fraction)]


@np.errstate(invalid="ignore", over="ignore")
def forward(call: GridCall, *inputs: np.ndarray) -> list[np.ndarray]:
    colours, grid, guide = _prepare(call, inputs)
    maps, _ = _maps(call, grid, _depth(call, guide))
    return [_restore(call, np.einsum("...kc,...c->...k", maps, colours))]


@np.errstate(invalid="ignore", over="ignore")
def backward(call: GridCall, wrt: Wrt, *arrays: np.ndarray) -> list[np.ndarray]:
    colours, grid, guide = _prepare(call, arrays[:-1])
    upstream, depth = _channels_last(call, arrays[-1]), _depth(call, guide)
    maps, slopes = _maps(call, grid, depth)
    by_maps = upstream[..., :, None] * colours[..., None, :]
    by_guide = np.where(
        (guide <= 0) | (guide >= 1), 0, (by_maps * slopes).sum((-2, -1)) * depth.last
    )
    by_x = np.einsum("...k,...kc->...c", upstream, maps[..., :-1])
    if not call.guide:
        by_x += by_guide[..., None] * np.array(GUIDE_WEIGHTS, call.real)

    def gradient(i: int) -> np.ndarray:
        if i == 1:
            return _by_grid(call, by_maps, depth)
        return by_guide.reshape(arrays[2].shape) if i == 2 else _restore(call, by_x)

    return list(map(gradient, wrt))


def _by_grid(call: GridCall, by_maps: np.ndarray, depth: _Place) -> np.ndarray:
    shape = (call.grids, *call.nodes)
    coefficients = by_maps.reshape(-1, call.grid.shape[-4]).T
    sums = np.zeros((len(coefficients), prod(shape)))
    for level, level_weight in depth.ends():
        for index, weight in _corners(call, level):
            nodes, weights = np.ravel_multi_index(index, shape), level_weight * weight
            for total, each in zip(sums, coefficients, strict=True):
                total += np.bincount(nodes.ravel(), weights.ravel() * each, len(total))
    return sums.reshape(len(sums), *shape).swapaxes(0, 1).reshape(call.grid.shape)


def _maps(call: GridCall, grid: np.ndarray, depth: _Place) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's affine map, and how that changes from one level to the next."""
    lower, upper = (
        np.sum(
            [grid[index] * weight[..., None, None] for index, weight in _corners(call, level)], 0
        )
        for level, _ in depth.ends()
    )
    return lower + depth.fraction[..., None, None] * (upper - lower), upper - lower


def _corners(
    call: GridCall, level: np.ndarray
) -> Iterator[tuple[tuple[np.ndarray, ...], np.ndarray]]:
    """Yield the index in the grid of the four nodes around each pixel at a level, with weights."""
    grids = np.repeat(np.arange(call.grids), call.images_per_grid)[:, None, None]
    sides = call.layout.sizes(call.x.shape, "HW")
    rows, columns = (
        _place(call, (first + np.arange(side) + 0.5) / whole, nodes).ends()
        for first, side, whole, nodes in zip(
            call.corner, sides, call.whole, call.nodes[1:], strict=True
        )
    )
    for (row, down), (column, across) in product(rows, columns):
        yield (grids, level, row[:, None], column), down[:, None] * across


def _depth(call: GridCall, guide: np.ndarray) -> _Place:
    return _place(call, guide.clip(0, 1), call.nodes[0])


def _place(call: GridCall, coordinates: np.ndarray, nodes: int) -> _Place:
    """Return the places of coordinates along an axis of the grid.

    `coordinates` run from 0 to 1. NaN takes the first two nodes, and stays in the fraction.
    """
    positions = coordinates * (nodes - 1)
    node = np.minimum(np.nan_to_num(positions).astype(int), max(nodes - 2, 0))
    return _Place(node, (positions - node).astype(call.real), nodes - 1)


def _prepare(
    call: GridCall, inputs: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the colours with a last channel of ones, the grid, and the guide."""
    x = _channels_last(call, inputs[0]) * scale_of(call.x)
    grid = (
        inputs[1].astype(call.real).reshape(call.grids, call.outputs, call.inputs + 1, *call.nodes)
    )
    if call.guide:
        guide = inputs[2].astype(call.real).reshape(x.shape[:-1]) * scale_of(call.guide)
    else:
        guide = x @ np.array(GUIDE_WEIGHTS, call.real)
    colours = np.concatenate([x, np.ones_like(x[..., :1])], -1)
    return colours, np.moveaxis(grid, (1, 2), (-2, -1)), guide


def _channels_last(call: GridCall, image: np.ndarray) -> np.ndarray:
    moved = np.moveaxis(image, call.layout.letters.find("C"), -1)
    return moved.astype(call.real).reshape(call.layout.sizes(image.shape, "NHWC"))


def _restore(call: GridCall, image: np.ndarray) -> np.ndarray:
    letters = call.layout.letters
    batched = image.reshape(*call.x.shape[: call.layout.batch_axes], *image.shape[1:])
    return np.moveaxis(batched, -1, letters.index("C")) if "C" in letters else batched[..., 0]
