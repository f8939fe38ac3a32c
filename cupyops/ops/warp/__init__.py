"""The warp of `cupyops.proximal`: bilinear samples at a homography, and their transpose."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from cupyops.runtime.aliases import Array
from cupyops.runtime.kernel import Kernel, Launch, Limits, ceil_div
from cupyops.runtime.operator import Operator, Pass, Wrt
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.structs import of_type, struct

_THREADS = 128
_LARGEST_GROUP = 4
_WORST_CONDITION = 1e12


class Options(NamedTuple):
    """The rows and columns of the image, and of the warped one."""

    image: tuple[int, ...]
    warped: tuple[int, ...]
    is_transposed: bool = False


def with_inverse(matrix: np.ndarray) -> np.ndarray:
    """Return the operator's second input: H, and its inverse or zeros if it has no sound one."""
    if not np.isfinite(matrix).all():
        raise ValueError(f"H must be finite, but it is {matrix.tolist()}.")
    is_regular = np.linalg.cond(matrix) < _WORST_CONDITION
    return np.stack([matrix, np.linalg.inv(matrix) if is_regular else 0 * matrix])


def _forward(inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    """Describe the warp of a dense image, with any stacked axes, rows, columns and channels."""
    x, (image, warped, is_transposed) = inputs[0], options
    stack, channels = x.shape[: x.stacked], x.shape[x.stacked + 2 :]
    result = dense((*stack, *(image if is_transposed else warped), *channels), x.dtype)

    @lru_cache(maxsize=1)
    def matrix_for(numbers: bytes) -> Any:
        return _matrix(np.frombuffer(numbers).reshape(3, 3), image, warped).astype(x.dtype)

    def on_cpu(array: np.ndarray, maps: np.ndarray) -> list[np.ndarray]:
        matrix = matrix_for(maps[0].astype("float64").tobytes())
        pixels = array.reshape(-1, prod(channels))
        return [((matrix.T if is_transposed else matrix) @ pixels).reshape(result.shape)]

    def launches(limits: Limits) -> list[Launch]:
        group = prod(channels) if prod(channels) <= _LARGEST_GROUP else 1
        threads = result.size // group
        parameters = struct(
            **of_type("int64", threads=threads, channels=prod(channels)),
            **of_type("int32", rows=image[0], columns=image[1]),
            **of_type("int32", warped_rows=warped[0], warped_columns=warped[1]),
        )
        index = "uint32" if threads < 2**31 else "int64"
        kernel = Kernel.of("warp", Real=x.dtype, Index=index, GROUP=group, TRANSPOSED=is_transposed)
        return [Launch(kernel, ceil_div(threads, _THREADS), _THREADS, 0, parameters, (0, 1, 2))]

    return Pass((result,), tuple, on_cpu, launches)


def _matrix(homography: np.ndarray, image: Sequence[int], warped: Sequence[int]) -> Any:
    """Return the definition as a sparse matrix. Taps outside the image are 0."""
    from scipy.sparse import csr_array

    grid = np.indices(warped, "float64").reshape(2, -1, 1)
    *point, depth = (h[0] * grid[0] + h[1] * grid[1] + h[2] for h in homography)
    places, weights = [], np.ones(1)
    with np.errstate(all="ignore"):
        for coordinate, corners, n in zip(point, ([0, 0, 1, 1], [0, 1, 0, 1]), image, strict=True):
            exact = coordinate / depth
            places.append(place := np.floor(exact) + corners)
            weights = weights * (1 - abs(exact - place)) * ((place >= 0) & (place < n))
        kept = weights > 0
    columns = (places[0][kept] * image[1] + places[1][kept]).astype("int64")
    starts = np.append(0, kept.sum(1).cumsum())
    return csr_array((weights[kept], columns, starts), (prod(warped), prod(image)))


def _transpose(shape: tuple[int, ...], options: Options) -> Options:
    return options._replace(is_transposed=not options.is_transposed)


WARP = Operator("warp", ("x", "H"), Options, _forward, None, transpose=_transpose)


def matrix_gradient(xp: ModuleType, homography: Array, image: Array, upstream: Array) -> Array:
    """Return the gradient of H, from arrays with the axes row, column and channel."""
    grid = xp.indices(upstream.shape[:2], "float64").reshape(2, -1)
    grid = xp.concatenate([grid, xp.ones_like(grid[:1])])
    *point, depth = (homography.astype("float64")[..., None] * grid).sum(1)
    ends = zip(point, image.shape, strict=False)
    exact = [xp.nan_to_num(coordinate / depth, nan=-2).clip(-2, n + 1) for coordinate, n in ends]
    slopes = xp.zeros((2, grid.shape[1]))
    for corner in np.ndindex(2, 2):
        places = [xp.floor(e).astype("int64") + c for e, c in zip(exact, corner, strict=True)]
        inside = [place.clip(0, n - 1) for place, n in zip(places, image.shape, strict=False)]
        products = (image[inside[0], inside[1]] * upstream.reshape(len(depth), -1)).sum(1)
        products *= (places[0] == inside[0]) & (places[1] == inside[1])
        for axis in range(2):
            weights = 1 - abs(exact[1 - axis] - places[1 - axis])
            slopes[axis] += (2 * corner[axis] - 1) * weights * products
    rows = xp.stack([*slopes, -slopes[0] * exact[0] - slopes[1] * exact[1]])
    return (xp.where(depth, rows / depth, 0)[:, None] * grid).sum(2)
