"""The definition of `crop_resize`: each image by itself, through the definition of `resize`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cupyops.ops.crop_resize.call import MAX_SIDE, CropCall
from cupyops.ops.crop_resize.stage import by_shorter_side, for_each_image, statistics
from cupyops.ops.resize import cpu as resize
from cupyops.ops.resize.call import ResizeCall
from cupyops.ops.resize.weights import Axis
from cupyops.runtime.layout import Layout
from cupyops.runtime.spec import FLOAT_TYPES, INTEGER_TYPES, dense


class Region(NamedTuple):
    """What happens to one image: the rows and columns of its crop, and their new lengths."""

    crop: tuple[range, ...]
    resized: tuple[int, ...]
    flip: bool


class _Path(NamedTuple):
    """One axis of one image: the part that is read, its resizing, and where that lands."""

    source: slice
    axis: Axis
    target: slice


def forward(call: CropCall, *arrays: np.ndarray) -> list[np.ndarray]:
    images, rest = _images(call, arrays)
    is_float = call.result.dtype in FLOAT_TYPES
    dtype = call.working_type if is_float else arrays[0].dtype
    result = np.zeros((len(images), call.channels, *call.size), dtype)
    for image, region, window in zip(images, _regions_of(call, images, rest), result, strict=True):
        rows, columns = _paths(call, region)
        crop = image[:, rows.source, columns.source]
        spec, axes = dense(crop.shape, call.image.dtype), (rows.axis, columns.axis)
        resizing = ResizeCall(spec, Layout("CHW"), axes, call.options.first_pass)
        window = window[..., ::-1] if region.flip else window
        (window[:, rows.target, columns.target],) = resize.forward(resizing, crop)
    if is_float and call.image.dtype in INTEGER_TYPES:
        result /= np.iinfo(call.image.dtype).max
    if call.options.normalises:
        mean, std = statistics(call.options, call.channels).T.astype(dtype)[..., None, None]
        result = (result - mean) / std
    return [_from_planar(result, call.out_layout).reshape(call.result.shape)]


def backward(call: CropCall, *arrays: np.ndarray) -> list[np.ndarray]:
    images, (*rest, upstream) = _images(call, arrays)
    std = statistics(call.options, call.channels)[:, 1, None, None]
    windows, gradients = _planar(upstream, call.out_layout), [np.empty(0)]
    for image, region, window in zip(images, _regions_of(call, images, rest), windows, strict=True):
        rows, columns = _paths(call, region)
        window = window[..., ::-1] if region.flip else window
        part = window[:, rows.target, columns.target] / std
        for index, path in ((1, rows), (2, columns)):
            if not path.axis.is_identity:
                part = resize.along(resize.resize_matrix(path.axis, False).T, part, index)
        gradient = np.zeros(image.shape)
        gradient[:, rows.source, columns.source] = part
        gradients.append(_from_planar(gradient, call.layout).ravel())
    return [np.concatenate(gradients).reshape(call.gradient.shape)]


def _regions_of(
    call: CropCall, images: Sequence[np.ndarray], arrays: Sequence[np.ndarray]
) -> Iterator[Region]:
    return regions(call, [image.shape[1:] for image in images], arrays)


def regions(
    call: CropCall, all_sides: Sequence[tuple[int, ...]], arrays: Sequence[np.ndarray]
) -> Iterator[Region]:
    """Yield the region of each image. What the host has not checked is clipped, as on a GPU."""
    rows = {
        name: for_each_image(name, array, (), call.batch).astype(np.int64)
        for name, array in zip(call.arrays, arrays, strict=True)
    }
    resized = rows.get("resized", call.options.resized)
    for sides, at in zip(all_sides, np.ndindex(call.batch), strict=True):
        box = rows["boxes"][at].tolist() if "boxes" in rows else (0, 0, *sides)
        crop = tuple(map(_clipped, box[:2], box[2:], sides))
        given = rows["resized"][at] if "resized" in rows else resized or call.size
        lengths = np.broadcast_to(given, 2).clip(1, MAX_SIDE).tolist()
        if by_shorter_side(resized, len(call.batch)):
            shorter = min(map(len, crop))
            lengths = [min(lengths[0] * len(each) // shorter, MAX_SIDE) for each in crop]
        yield Region(
            crop, (*lengths,), bool(rows["flip"][at] if "flip" in rows else call.options.flip)
        )


def _clipped(start: int, length: int, side: int) -> range:
    first = min(max(start, 0), side - 1)
    return range(first, min(max(start + length, first + 1), side))


def _paths(call: CropCall, region: Region) -> Iterator[_Path]:
    for crop, resized, size in zip(region.crop, region.resized, call.size, strict=True):
        spare = resized - size
        shift = round(spare / 2) if spare > 0 else -(-spare // 2)
        live = max(shift, 0), min(shift + size, resized)
        axis = Axis(len(crop), resized, len(crop) / resized, call.mode, call.antialias, False)
        first, end = live if axis.is_identity else (0, len(crop))
        yield _Path(
            slice(crop.start + first, crop.start + end),
            axis._replace(tile=(live, (first, end))),
            slice(live[0] - shift, live[1] - shift),
        )


def _images(
    call: CropCall, arrays: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], Sequence[np.ndarray]]:
    """Return each image as CHW, and the other arrays."""
    count = call.options.images
    return [one for each in arrays[:count] for one in _planar(each, call.layout)], arrays[count:]


def _planar(array: np.ndarray, layout: Layout) -> np.ndarray:
    """Return an image or a batch as NCHW."""
    planar = np.moveaxis(array, -1, -3) if layout.letters.endswith("C") else array
    return planar.reshape(layout.sizes(array.shape, "NCHW"))


def _from_planar(array: np.ndarray, layout: Layout) -> np.ndarray:
    return np.moveaxis(array, -3, -1) if layout.letters.endswith("C") else array
