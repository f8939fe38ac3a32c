"""Runs an operator whose outputs each depend on a region of the images, a tile at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from math import prod
from operator import add
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

import cupyops
from cupyops.dask._arrays import DaskArray, chunk_ranges, empty, gathered, lazy, specs_of
from cupyops.runtime import arrays as interchange
from cupyops.runtime import checks, dispatch, parameters
from cupyops.runtime.aliases import AnyOptions, Array, ArrayLike, PublicFunction
from cupyops.runtime.functions import OPERATORS
from cupyops.runtime.layout import Layout, resolve_layout
from cupyops.runtime.operator import Mean, Operator, Region
from cupyops.runtime.spec import Spec, numpy_dtype


@dataclass(frozen=True)
class _Tiles:
    """The task that computes one tile. It holds all that a worker needs but the images."""

    function: PublicFunction  # of the array API, which pickles by its name
    specs: list[Spec]
    parameters: list[np.ndarray]
    options: AnyOptions
    dtype: str
    parts: list[list[range]]  # for each axis, the result's chunks
    batch_axes: int

    def __call__(self, *tiles: Array, block_id: tuple[int, ...]) -> Array:
        operator = OPERATORS[self.function]
        if operator.optional and len(tiles) > operator.images:
            operator = operator.optional.operator
        part = tuple(chunks[i] for chunks, i in zip(self.parts, block_id, strict=True))
        describe, options, origin = operator.on_tile(self.specs, self.options, part)
        if tiles[0].dtype != self.dtype and tiles[0].dtype.kind not in "iu":
            tiles = (tiles[0].astype(self.dtype), *tiles[1:])  # a map to be summed, from halves
        inputs = [*tiles, *self.parameters]
        for i in operator.untiled:
            batch, own = tiles[i].shape[: self.batch_axes], self.specs[i].shape[self.batch_axes :]
            inputs[i] = tiles[i].reshape(batch + own)
        arrays, _, place = dispatch.gather(operator, inputs, self.options)
        result = dispatch.run(operator, describe, arrays, options, (), place)[0]
        crop = tuple(slice(r.start - i, r.stop - i) for r, i in zip(part, origin, strict=True))
        return result if result[crop].shape == result.shape else result[crop].copy()


def call(
    function: PublicFunction, operator: Operator, inputs: Sequence[ArrayLike], options: AnyOptions
) -> Any:
    if function is cupyops.resize and interchange.is_picture(inputs[0]):
        # Its mode matters, which a tile would lose, and it is all in memory already.
        given = {name: value for name, value in options._asdict().items() if name != "original"}
        return da.from_array(function(*inputs, **given))
    if getattr(options, "layout", "") is None and any(map(interchange.is_colour_picture, inputs)):
        options = options._replace(layout="HWC")
    images = list(map(lazy, operator.inputs, inputs[: operator.images]))
    places = ["cpu" if isinstance(meta_from_array(a), np.ndarray) else "a GPU" for a in images]
    if len(set(places)) > 1:
        raise interchange.mixed_devices(operator.inputs[: operator.images], places)
    numbers: list[np.ndarray] = []
    if operator.parameters:
        values = tuple(map(_on_host, inputs[operator.images :]))
        arrays, options, _ = parameters.gather(operator, values, options, None)
        numbers = [array.copy() for array in arrays]  # the user may change them before `compute`
    specs = specs_of([*images, *numbers])
    step = operator.forward(specs, options, ())
    checks.warn(*step.doubts)
    result = step.outputs[0]
    meta = meta_from_array(images[0], dtype=numpy_dtype(result.dtype))
    if result.size == 0:
        return operator.returned([empty(meta, result.shape)] * operator.results(options), options)

    # A tile's shape may suggest another layout than the image's.
    layout = resolve_layout(options.layout, operator.inputs[0], images[0].shape)
    options = options._replace(layout=layout.letters)
    optional = None
    if (extended := OPERATORS[function].optional) and operator is extended.operator:
        optional = images.pop().reshape(extended.shape(specs, options))

    @cache
    def tiled(function: PublicFunction, options: AnyOptions) -> DaskArray:
        return _tiled(function, images, optional, numbers, options, meta, layout)

    def mean_of(mean: Mean) -> DaskArray:
        scores = tiled(mean.function, mean.options)
        return _mean(mean, scores, optional if mean.weighted else None, layout, len(result.shape))

    if not (means := operator.means(options)):
        return tiled(function, options)
    results = [reduce(add, map(mean_of, each)).astype(meta.dtype) for each in means]
    return operator.returned(results, options)


def _tiled(
    function: PublicFunction,
    images: Sequence[DaskArray],
    optional: DaskArray,
    numbers: list[np.ndarray],
    options: AnyOptions,
    meta: Array,
    layout: Layout,
) -> DaskArray:
    """Return a result that is a map, of `meta`'s kind and type."""
    operator, images = OPERATORS[function].on(images, optional)
    specs = specs_of([*images, *numbers])
    shape = operator.forward(specs, options, ()).outputs[0].shape
    assert operator.region
    parts, regions = _cut(images[0], shape, layout, partial(operator.region, specs, options))
    sources = [
        _flat_for_each_image(each, layout) if i in operator.untiled else each
        for i, each in enumerate(images)
    ]
    return da.map_blocks(
        _Tiles(function, specs, numbers, options, meta.dtype.name, parts, layout.batch_axes),
        *[
            _with_halos(each, regions[: layout.batch_axes] if i in operator.untiled else regions)
            for i, each in enumerate(sources)
        ],
        chunks=tuple(tuple(map(len, chunks)) for chunks in parts),
        meta=meta,
        token=operator.name,
    )


def _flat_for_each_image(array: DaskArray, layout: Layout) -> DaskArray:
    """Return an array with the layout's number of axes, and all of an image's part in one chunk."""
    axes = layout.batch_axes
    whole = array.rechunk(dict.fromkeys(range(axes, array.ndim), -1), method="tasks")
    return whole.reshape(*array.shape[:axes], *[1] * (len(layout.letters) - axes - 1), -1)


def _mean(
    mean: Mean, scores: DaskArray, mask: DaskArray, layout: Layout, kept_axes: int
) -> DaskArray:
    axes = tuple(range(layout.batch_axes if mean.logarithmic else kept_axes, scores.ndim))
    weight: Any = prod(scores.shape[axis] for axis in axes)
    if mask is not None:
        margins = [max(n - m, 0) // 2 for n, m in zip(mask.shape, scores.shape, strict=True)]
        cropped = mask[tuple(slice(k, -k or None) for k in margins)]
        weight = da.broadcast_to(cropped, scores.shape).sum(axes, dtype="float64")
    average = scores.sum(axes, dtype="float64") / (weight + (weight == 0))
    if mean.logarithmic:
        average = average.map_blocks(_logarithm, meta=average)
    means = da.where(weight == 0, 0, mean.factor * average + mean.offset)
    return means.mean(tuple(range(kept_axes, means.ndim))) if means.ndim > kept_axes else means


def _logarithm(chunk: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.log10(chunk)


def _on_host(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_on_host, value))
    return value.get() if hasattr(value, "__cuda_array_interface__") else value


def _cut(
    image: DaskArray, shape: tuple[int, ...], layout: Layout, region: Callable[[Region], Region]
) -> tuple[list[list[range]], list[list[range]]]:
    """Return, for each axis, the result's chunks and the range of the images that each needs."""
    parts, regions = [], []
    corner = [range(1)] * len(shape)
    for axis, (chunks, n) in enumerate(zip(image.chunks, shape, strict=True)):
        if n != sum(chunks):
            # Equal chunks, of which neither one nor what it reads is much larger than the image's.
            side = max(min(max(chunks), round(max(chunks) * n / sum(chunks))), 1)
            chunks = [side] * (n // side) + [n % side]
        ranges = chunk_ranges(chunks)
        needed = [region((*corner[:axis], r, *corner[axis + 1 :]))[axis] for r in ranges]
        # Chunks that all need the same, as channels may, are computed once.
        is_enlarged = axis in layout.spatial and n > image.shape[axis]
        whole = len(set(needed)) == 1 and not is_enlarged
        parts.append([range(n)] if whole else ranges)
        regions.append(needed[:1] if whole else needed)
    return parts, regions


def _with_halos(image: DaskArray, regions: Sequence[Sequence[range]]) -> DaskArray:
    """Return an array with a chunk for each region, which may overlap and may span many of the
    image's."""
    for axis, ranges in enumerate(regions):
        if image.shape[axis] == 1 and any(r.stop > 1 for r in ranges):
            continue  # All tiles share it.
        image = gathered(image, axis, [[each] for each in ranges])
    return image
