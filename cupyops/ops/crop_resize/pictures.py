"""A list of PIL images as arrays. In some modes, Pillow's result is not that of the array."""

from collections.abc import Sequence

import numpy as np

from cupyops.ops.crop_resize import cpu
from cupyops.ops.crop_resize.call import Options, check
from cupyops.ops.crop_resize.stage import stage
from cupyops.ops.resize import resize
from cupyops.runtime.aliases import ArrayLike, Picture
from cupyops.runtime.arrays import as_array, as_integers, device_of, is_picture, mixed_devices
from cupyops.runtime.lists import first_unlike
from cupyops.runtime.spec import dense

# The modes in which Pillow resizes each channel of bytes by itself.
_PLAIN_MODES = ("L", "RGB", "RGBX", "RGBa", "La", "CMYK", "YCbCr", "HSV")


def as_arrays(
    pictures: Sequence[Picture], given: dict[str, ArrayLike], options: Options
) -> tuple[list[ArrayLike], Options]:
    """Return the inputs and options that give what torchvision's chain does with these images."""
    kinds = [f"a PIL image in mode {p.mode}" if is_picture(p) else "an array" for p in pictures]
    if i := first_unlike(kinds):
        raise TypeError(
            f"images[{i}] is {kinds[i]}, but images[0] is {kinds[0]}. They must have the same "
            'type and channels, as after convert("RGB").'
        )
    if options.mode != "nearest":
        as_array("images[0]", pictures[0])  # which refuses a palette's indices
    images = [np.array(picture) for picture in pictures]
    layout = "HWC"[: images[0].ndim]
    if str(options.layout or layout).upper() != layout:
        raise ValueError(
            f'layout={options.layout!r}, but these PIL images have the layout "{layout}". '
            "Leave it out, and give the result's as out_layout."
        )
    options = options._replace(layout=layout)
    if pictures[0].mode in _PLAIN_MODES:
        return [*images, *given.values()], options

    # `resize` knows the other modes, which leaves the window, the flip and the normalising.
    regions = _regions(images, given, options)
    how = {name: getattr(options, name) for name in ("mode", "antialias", "first_pass")}
    images = [
        resize(picture.crop((across.start, down.start, across.stop, down.stop)), resized, **how)
        for picture, ((down, across), resized, _) in zip(pictures, regions, strict=True)
    ]
    arrays = np.array([each.resized for each in regions]), np.array([each.flip for each in regions])
    return [*images, *arrays], options._replace(given="resized flip", resized=None, flip=False)


def _regions(
    images: Sequence[np.ndarray], given: dict[str, ArrayLike], options: Options
) -> list[cpu.Region]:
    arrays = [as_integers(name, value) for name, value in given.items()]
    for name, array in zip(given, arrays, strict=True):
        if device := device_of(array):
            raise mixed_devices(("images", name), (None, device))
    call = check([dense(each.shape, each.dtype.name) for each in (images[0], *arrays)], options)
    stage(np.array([image.shape for image in images]), (), arrays, (), options)
    return list(cpu.regions(call, [image.shape[:2] for image in images], arrays))
