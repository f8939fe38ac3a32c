"""The definition of the joint bilateral filter and of its gradients, in NumPy.

It takes the window's offsets one at a time, so its memory does not grow with the window. Arrays
have their channels first here, so that a weight broadcasts over them.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from cupyops.ops.bilateral.call import BilateralCall
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import INTEGER_TYPES

# By the working type. A smaller sigma counts as this, which already leaves each pixel alone.
_LEAST_SIGMA = {"float32": 1e-33, "float64": 1e-150}
_FARTHEST = 1e6  # in sigmas. A weight is 0 long before, and a square of this is finite.


class _Taps(NamedTuple):
    """All the pairs of pixels p and q = p + offset that lie in the image."""

    p: tuple[Any, ...]
    q: tuple[Any, ...]
    spatial: np.ndarray  # (offset / sigma)², for each axis
    difference: np.ndarray  # (g_q - g_p) / sigma_range
    squared: np.ndarray  # its squared length
    weight: np.ndarray


@np.errstate(invalid="ignore", over="ignore")
def forward(call: BilateralCall, saving: bool, *inputs: np.ndarray) -> list[np.ndarray]:
    x, guide, known, spatial, range_ = _inputs(call, inputs)
    y, total = np.zeros_like(x), np.zeros_like(guide[:1])
    for taps in _taps(call, guide, known, spatial, range_):
        # Differences keep their digits on data far from zero.
        y[taps.p] += taps.weight * (x[taps.q] - x[taps.p])
        total[taps.p] += taps.weight
    np.copyto(total, 1, where=~known)
    y = x + y / total
    if call.mask:
        y = np.where(known, y, _channels_first(call, inputs[0]))
    y = _restore(call, y)
    if call.x.dtype in INTEGER_TYPES:
        return [np.rint(np.nan_to_num(y))]
    return [y, _restore(call, 1 / total), y][: 1 + saving * len(call.saved)]


@np.errstate(invalid="ignore", over="ignore")
def backward(call: BilateralCall, wrt: Wrt, *arrays: np.ndarray) -> list[np.ndarray]:
    count = call.inputs
    x, guide, known, spatial, range_ = _inputs(call, arrays[:count])
    upstream, result, norm, *exact = (_channels_first(call, a) for a in arrays[count:])
    y, h = (_without_holes(call, known, each) for each in ((exact or [result])[0], upstream * norm))
    dx, dg = np.where(known, 0, upstream), np.zeros_like(guide)
    dspatial, drange = np.zeros(len(spatial)), 0.0
    wanted = call.wanted(wrt)
    for p, q, distances, difference, squared, weight in _taps(call, guide, known, spatial, range_):
        share = h[p] * weight
        if wanted.x:
            dx[q] += share
        if not any(wanted[1:]):
            continue
        t = (share * (x[q] - y[p])).sum(axis=0)
        if wanted.guide:
            pull = t * difference
            dg[p] += pull
            dg[q] -= pull
        if wanted.spatial:
            dspatial += t.sum(dtype=np.float64) * distances
        if wanted.range:
            drange += (t * squared).sum(dtype=np.float64)

    images = [dx + dg / range_] if call.self_guided else [dx, dg / range_]
    dspatial = (dspatial / spatial).reshape(call.sigma_spatial.size, -1).sum(axis=1)
    gradients = {i: _restore(call, image) for i, image in enumerate(images)}
    gradients[count - 2] = dspatial.reshape(call.sigma_spatial.shape)
    gradients[count - 1] = np.full(call.sigma_range.shape, drange / range_)
    return [gradients[i] for i in wrt]


def _taps(
    call: BilateralCall, guide: np.ndarray, known: np.ndarray, spatial: np.ndarray, range_: float
) -> Iterator[_Taps]:
    sides = guide.shape[-len(spatial) :]
    reaches = [min(radius, side - 1) for radius, side in zip(call.radii, sides, strict=True)]
    for offset in product(*(range(-reach, reach + 1) for reach in reaches)):
        pairs = list(zip(offset, sides, strict=True))
        p: Any = (..., *(slice(max(-d, 0), side - max(d, 0)) for d, side in pairs))
        q: Any = (..., *(slice(max(d, 0), side - max(-d, 0)) for d, side in pairs))
        distances = (offset / spatial) ** 2
        difference = ((guide[q] - guide[p]) / range_).clip(-_FARTHEST, _FARTHEST)
        squared = np.einsum("c...,c...->...", difference, difference)
        weight = np.exp(-0.5 * (squared + float(distances.sum())))
        if call.mask:
            weight = np.where(known[p] & known[q], weight, 0)
        yield _Taps(p, q, distances, difference, squared, weight)


def _inputs(
    call: BilateralCall, inputs: tuple[np.ndarray, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]:
    """x and the guide with zeros in any holes, the mask, each spatial sigma, and the range's."""
    *images, spatial, range_ = inputs
    known = (
        _channels_first(call, call.mask.broadcast(images.pop())) > 0
        if call.mask
        else np.array(True)
    )
    images = [_without_holes(call, known, _channels_first(call, image)) for image in images]
    sigmas = np.append(np.resize(spatial.astype(np.float64), len(call.radii)), range_.item())
    least = _LEAST_SIGMA[call.real]
    sigmas[(sigmas != 0) & (abs(sigmas) < least)] = least
    return images[0], images[-1], known, sigmas[:-1], float(sigmas[-1])


def _without_holes(call: BilateralCall, known: np.ndarray, image: np.ndarray) -> np.ndarray:
    return np.where(known, image, 0) if call.mask else image


def _channels_first(call: BilateralCall, image: np.ndarray) -> np.ndarray:
    letters = call.layout.letters
    moved = np.moveaxis(image, letters.index("C"), 0) if "C" in letters else image[None]
    return np.ascontiguousarray(moved, call.real)


def _restore(call: BilateralCall, image: np.ndarray) -> np.ndarray:
    letters = call.layout.letters
    return np.moveaxis(image, 0, letters.index("C")) if "C" in letters else image[0]
