"""The definition of the projections, as sparse matrices for a few views at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

import numpy as np
from scipy.linalg import toeplitz
from scipy.sparse import csr_array

from cupyops.ops.projection.call import Matrix, ProjectionCall
from cupyops.ops.projection.geometry import Rays

# Lengths within this ratio are a tie, so that rounding does not decide a ray's main axis at 45°.
# kernels_cu/projection/view.cuh has the same.
_TIE = {"float32": 1 + 2**-20, "float64": 1 + 2**-40}

_SAMPLES_AT_ONCE = 2**20
_MOST_KEPT_SAMPLES = 2**23  # of a matrix that is kept for the next call, as a solver makes many

_Block = tuple[slice, csr_array]  # some rows of a matrix, and those as a sparse array


def forward(call: ProjectionCall, source: np.ndarray) -> list[np.ndarray]:
    matrix, real = call.matrix, call.real
    items, pixels = prod(source.shape[: call.batch_axes]), prod(matrix.sinogram_shape)
    blocks: Iterable[_Block] = _blocks(matrix, real)
    if len(matrix.views) * _samples_in_view(matrix) <= _MOST_KEPT_SAMPLES:
        blocks = _kept_blocks(matrix, real)
    if call.to_sinogram:
        volumes = source.astype(real).reshape(items, prod(matrix.volume_shape)).T.copy()
        result = np.concatenate([block @ volumes for _, block in blocks]).T
        result = _filtered(matrix, result, True) if matrix.window else result
    else:
        sinograms = source.astype(real).reshape(items, pixels)
        sinograms = _filtered(matrix, sinograms, False) if matrix.window else sinograms
        result = np.transpose(sum(block.T @ sinograms[:, rows].T for rows, block in blocks))
    return [result.reshape(call.result.shape)]


@np.errstate(invalid="ignore")
def _filtered(matrix: Matrix, sinograms: np.ndarray, is_transposed: bool) -> np.ndarray:
    weights = matrix.filtering.pixel_weights().astype(sinograms.dtype)
    ramp = toeplitz(matrix.filtering.taps).astype(sinograms.dtype)
    lines = sinograms.reshape(len(sinograms), *weights.shape)
    filtered = weights * (lines @ ramp) if is_transposed else (weights * lines) @ ramp
    return np.reshape(filtered, sinograms.shape)


def _samples_in_view(matrix: Matrix) -> int:
    shape, pixels = matrix.volume_shape, prod(matrix.geometry.detector)
    return prod(shape) if matrix.window else pixels * max(shape)


@lru_cache(maxsize=2)
def _kept_blocks(matrix: Matrix, real: str) -> list[_Block]:
    return list(_blocks(matrix, real))


def _blocks(matrix: Matrix, real: str) -> Iterator[_Block]:
    pixels = prod(matrix.geometry.detector)
    step = max(_SAMPLES_AT_ONCE // _samples_in_view(matrix), 1)
    for first in range(0, len(matrix.views), step):
        points, directions, steps = (each[first : first + step] for each in matrix.rays[:3])
        rays = Rays(points, directions, steps, matrix.rays.diverge)
        taps = _smeared(matrix, rays) if matrix.window else _joseph(matrix, rays, _TIE[real])
        weights, rows, columns = map(np.concatenate, zip(*taps, strict=True))
        shape = len(points) * pixels, prod(matrix.volume_shape)
        block = csr_array((weights.astype(real), (rows, columns)), shape)
        yield slice(first * pixels, first * pixels + shape[0]), block


def _joseph(matrix: Matrix, rays: Rays, tie: float) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield weights with their pixels and voxels. Each ray takes a linear sample in each plane."""
    shape, axes = matrix.volume_shape, len(matrix.volume_shape)
    moves = _centred(matrix.geometry.detector)[:, ::-1] @ rays.steps
    points = (rays.points[:, None] + moves).reshape(-1, axes)
    turns = moves if rays.diverge else np.zeros_like(moves)
    directions = (rays.directions[:, None] + turns).reshape(-1, axes)
    speeds = abs(directions)
    main_axes = axes - 1 - (tie * speeds >= speeds.max(1, keepdims=True))[:, ::-1].argmax(1)
    for main, planes in enumerate(shape):
        (pixels,) = np.nonzero(main_axes == main)
        slopes = directions[pixels] / directions[pixels, main, None]
        travel = _centred((planes,))[:, 0] - points[pixels, main, None]
        places = [points[pixels, a, None] + travel * slopes[:, a, None] for a in range(axes)]
        places[main] = _centred((planes,)).T
        lengths = np.linalg.norm(slopes * matrix.geometry.voxel, axis=1, keepdims=True)
        for weights, voxels in _neighbours(places, shape, skipped=main):
            yield _nonzero(lengths * weights, pixels[:, None], voxels)


def _smeared(matrix: Matrix, rays: Rays) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield weights with their pixels and voxels for fbp, in which each voxel samples each view."""
    detector, maps = matrix.geometry.detector, rays.landings()
    *landings, depths = (
        maps[..., :-1] @ _centred(matrix.volume_shape).T + maps[..., -1:]
    ).swapaxes(0, 1)
    nearness = np.where(depths > 0, 1 / np.where(depths > 0, depths, 1), 0)
    views, voxels = np.indices(depths.shape, sparse=True)
    for weights, pixels in _neighbours([each * nearness for each in landings[::-1]], detector):
        yield _nonzero(weights * nearness**2, views * prod(detector) + pixels, voxels)


def _neighbours(
    places: Sequence[np.ndarray], shape: Sequence[int], skipped: int = -1
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the weights and flat indices of linear interpolation, at places from an array's centre.
    Outside it they are 0. On the axis that is `skipped`, the places are on samples."""
    positions = [(each + (n - 1) / 2).clip(-1, n) for each, n in zip(places, shape, strict=True)]
    for corner in product(*[range(1 if axis == skipped else 2) for axis in range(len(shape))]):
        weights: Any = 1
        flat: Any = 0
        for position, step, n in zip(positions, corner, shape, strict=True):
            index = np.floor(position).astype(np.int64) + step
            weights = weights * (1 - abs(position - index)) * ((index >= 0) & (index < n))
            flat = flat * n + index
        yield weights, flat


def _nonzero(weights: np.ndarray, *indices: np.ndarray) -> tuple[np.ndarray, ...]:
    kept = weights > 0
    return weights[kept], *[np.broadcast_to(each, kept.shape)[kept] for each in indices]


def _centred(shape: Sequence[int]) -> np.ndarray:
    """Return a row for each element of an array, with its indices less those of the centre."""
    return np.asarray(np.indices(shape).reshape(len(shape), -1).T - (np.array(shape) - 1) / 2)
