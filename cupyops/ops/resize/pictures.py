"""Resizes a PIL image. In some modes, Pillow's result is not that of the image's array."""

from collections.abc import Callable

import numpy as np

from cupyops.ops.resize.call import Options, check
from cupyops.runtime.aliases import Array, ArrayLike, Picture
from cupyops.runtime.spec import dense

_PREMULTIPLIED = {"RGBA": "RGBa", "LA": "La"}
_LAB_SIGNS = np.array([0, 128, 128], np.uint8)  # in its array, a and b are signed bytes


def resized(
    image: Picture, options: Options, resize: Callable[[ArrayLike, Options], Array]
) -> Array:
    """Return the array that Pillow would. `resize` is the operator, which knows no modes."""
    from PIL import Image

    array = np.asarray(image)
    layout = "HWC"[: array.ndim]
    if options.layout is not None and str(options.layout).upper() != layout:
        return resize(image, options)
    options = options._replace(layout=layout)
    axes = check(dense(array.shape, array.dtype.name), options).axes
    size = axes[1].resized, axes[0].resized
    mode_name = axes[0].mode
    if mode_name == "nearest":
        return resize(array, options)  # which may hold a palette's indices
    if all(axis.is_identity for axis in axes):
        return resize(image, options)
    if mode := _PREMULTIPLIED.get(image.mode):
        weighted = resize(image.convert(mode), options)
        return np.array(Image.frombytes(mode, size, weighted.tobytes()).convert(image.mode))
    if image.mode == "LAB":
        return resize(array ^ _LAB_SIGNS, options) ^ _LAB_SIGNS
    has_pillows_filter = options.antialias and not (
        options.scale_factor is not None or options.align_corners or axes[0].mirrors
    )
    if array.itemsize > 1 and has_pillows_filter:
        # Pillow rounds these between its passes, which the operator does only in uint8.
        native = Image.fromarray(array.astype(array.dtype.name))
        return np.array(native.resize(size, Image.Resampling[mode_name.upper()]))
    return resize(image, options)
