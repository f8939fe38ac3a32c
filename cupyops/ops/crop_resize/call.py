"""The options of `crop_resize`, and the checked call that they and the inputs' specs make."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from cupyops.ops.resize.modes import check_filter, check_type
from cupyops.runtime import checks
from cupyops.runtime.layout import Layout, resolve_layout
from cupyops.runtime.lists import Totals
from cupyops.runtime.operator import Batch
from cupyops.runtime.spec import FLOAT_TYPES, INTEGER_TYPES, Spec, dense, working_type

MAX_SIDE = 2**24

# For each argument that may be an array: the shape of one image's part, and of one for all images.
ROWS = {"boxes": (4,), "resized": (2,), "flip": ()}
_FOR_ALL = {"boxes": (), "resized": ((), (2,)), "flip": ((),)}
_WANTED = {
    "boxes": "a row of (top, left, height, width) for each image",
    "resized": "one number, one (height, width), or a row of those two for each image",
    "flip": "one truth value, or one for each image",
}


class Options(NamedTuple):
    """The options of a call, whose inputs are the images and then the arrays named in `given`."""

    size: tuple[int, ...] | None
    resized: tuple[int, ...] | None = None  # the shorter side, or both, unless that is an array
    flip: bool = False  # unless that is an array
    mode: str = "bilinear"
    antialias: bool = True
    first_pass: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    dtype: str | None = None
    layout: str | None = None
    out_layout: str | None = None
    given: str = ""
    listed: int = 0  # the length of a list of images
    totals: tuple[int, ...] | None = None  # of that list; see runtime/lists.py

    @property
    def images(self) -> int:
        """The number of arrays that hold the images."""
        return max(self.listed, 1)

    @property
    def normalises(self) -> bool:
        return self.mean is not None or self.std is not None


@dataclass(frozen=True)
class CropCall:
    image: Spec  # the batch, or the first of a list
    layout: Layout
    result: Spec
    out_layout: Layout
    arrays: dict[str, Spec]  # the given ones, each with all the result's batch axes
    mode: str
    antialias: bool
    options: Options

    @property
    def batch(self) -> tuple[int, ...]:
        return self.result.shape[: self.out_layout.batch_axes]

    @property
    def channels(self) -> int:
        return self.layout.sizes(self.image.shape, "C")[0]

    @property
    def size(self) -> tuple[int, ...]:
        return self.out_layout.sizes(self.result.shape, "HW")

    @property
    def working_type(self) -> str:
        return working_type(self.image, self.result)

    @property
    def totals(self) -> Totals:
        """The totals of all images, in every call of a stack.

        A batch's lengths are only its sides.
        """
        if self.options.totals:
            calls, each = prod(self.batch[:-1]), Totals(*self.options.totals)
            return Totals(calls * each.elements, calls * each.lengths, each.widest_stride)
        sides = self.layout.sizes(self.image.shape, "HW")
        return Totals(self.image.size, prod(self.batch) * sum(sides))

    @property
    def gradient(self) -> Spec:
        if self.options.totals:
            return dense(
                (*self.batch[:-1], Totals(*self.options.totals).elements), self.image.dtype
            )
        return self.layout.like(self.image)

    @property
    def doubts(self) -> tuple[str, ...]:
        if self.image.dtype in FLOAT_TYPES or not any(m > 1 for m in self.options.mean or ()):
            return ()
        return (
            f"mean is over 1, but {self.image.dtype} images are scaled to at most 1 before it is "
            "taken off. Divide mean and std by the type's largest value, such as 255.",
        )

    def batches(self, *upstream: Spec) -> list[Batch]:
        others = [Batch(each, len(self.batch)) for each in (*self.arrays.values(), *upstream)]
        return [Batch(self.image, 0 if self.options.listed else len(self.batch)), *others]


def check(inputs: Sequence[Spec], options: Options) -> CropCall:
    image, name = inputs[0], "images[0]" if options.listed else "images"
    mode, antialias = check_filter(options.mode, options.antialias, options.first_pass)
    checks.flag("flip", options.flip)
    check_type(name, image, mode, False)
    layout = check_layout(image.shape, options, image.stacked)
    channels, *sides = layout.sizes(image.shape, "CHW")
    if not all(0 < n <= MAX_SIDE for n in sides):
        raise bad_sides(name, image.single.shape)
    size = _check_lengths("size", options.size)
    if options.resized is not None:
        _check_lengths("resized", options.resized)
    _check_statistics(options, channels)

    batch = image.shape[: layout.batch_axes] + ((options.listed,) if options.listed else ())
    out_layout = _check_out_layout(options, layout, channels)
    lengths = {"C": channels, "H": size[0], "W": size[-1]}
    shape = (*batch, *[lengths[letter] for letter in out_layout.letters[len(batch) :]])
    dtype = _check_result_type(name, image, options)
    keeps_memory_order = not options.listed and options.out_layout is None
    result = layout.like(image, shape, dtype) if keeps_memory_order else dense(shape, dtype)
    named = zip(options.given.split(), inputs[1:], strict=False)
    arrays = {each: _for_each_image(each, array, batch) for each, array in named}
    return CropCall(image, layout, result, out_layout, arrays, mode, antialias, options)


def check_layout(shape: tuple[int, ...], options: Options, stacked: int = 0) -> Layout:
    """Return the layout of a batch, or of each image of a list."""
    name = "images[0]" if options.listed else "images"
    layout = resolve_layout(options.layout, name, shape, stacked)
    if len(layout.spatial) != 2:
        fault = "crop_resize needs the spatial axes HW"
    elif options.listed and "N" in layout.letters:
        fault = "an image in a list has no batch axis. Pass one batch, or a list of its images"
    elif not options.listed and "N" not in layout.letters:
        fault = "a batch needs the axis N. Pass a single image in a list"
    else:
        return layout
    raise ValueError(
        f'{name} has shape {shape[stacked:]} and layout "{layout.letters[stacked:]}", but {fault}.'
    )


def bad_sides(name: str, shape: Sequence[int]) -> ValueError:
    return ValueError(
        f"{name} has shape {tuple(shape)}, but its height and width must be from 1 to {MAX_SIDE}."
    )


def _check_lengths(name: str, lengths: Any) -> Any:
    # A compiler's symbolic integer is no number, but can be an index.
    if not isinstance(lengths, tuple) or any(
        isinstance(n, bool) or not hasattr(n, "__index__") for n in lengths
    ):
        raise TypeError(f"{name}={lengths!r} must hold integers.")
    if len(lengths) not in (1, 2) or not all(0 < n <= MAX_SIDE for n in lengths):
        raise ValueError(
            f"{name}={lengths} must be one number or (height, width), from 1 to {MAX_SIDE}."
        )
    return lengths


def _check_statistics(options: Options, channels: int) -> None:
    for name, values in (("mean", options.mean), ("std", options.std)):
        if values is None:
            continue
        if len(values) not in (1, channels):
            raise ValueError(
                f"{name} has {len(values)} values, but the images have {channels} channels. "
                "Give one for each, or one for all."
            )
        for value in values:
            checks.number(name, value, -checks.LARGEST, checks.LARGEST)
    if options.std is not None and not all(abs(value) > 1e-37 for value in options.std):
        raise ValueError(
            f"std={options.std} holds 0, or nearly so, and the images are divided by it."
        )


def _check_out_layout(options: Options, layout: Layout, channels: int) -> Layout:
    stack = "V" * layout.stacked
    own = ("N" if options.listed else "") + layout.letters.removeprefix(stack)
    if options.out_layout is None:
        return Layout(stack + own)
    batch = own.rstrip("CHW")
    allowed = [batch + "CHW", batch + "HWC"]
    if channels == 1:
        allowed.append(batch + "HW")
    wanted = options.out_layout
    checks.choice("out_layout", wanted.upper() if isinstance(wanted, str) else wanted, allowed)
    return Layout(stack + wanted.upper())


def _check_result_type(name: str, image: Spec, options: Options) -> str:
    is_float = image.dtype in FLOAT_TYPES
    dtype = options.dtype or ("float32" if options.normalises and not is_float else image.dtype)
    if dtype == image.dtype and (is_float or not options.normalises):
        return dtype
    if dtype not in FLOAT_TYPES:
        own = "" if options.normalises else f", or the images' own type, {image.dtype}"
        raise TypeError(f"dtype={dtype} must be one of {', '.join(FLOAT_TYPES)}{own}.")
    if image.dtype not in FLOAT_TYPES + INTEGER_TYPES:
        raise TypeError(
            f"{name} has type {image.dtype}, which holds labels and has no range to be scaled by. "
            "Leave out dtype, mean and std."
        )
    return dtype


def _for_each_image(name: str, array: Spec, batch: tuple[int, ...]) -> Spec:
    """Check an array, and return its view with the axes `batch`. Frames may share a clip's row."""
    if not array.dtype.startswith(("int", "uint", "bool") if name == "flip" else ("int", "uint")):
        raise TypeError(f"{name} has type {array.dtype}, but must hold integers.")
    own, row, shape = batch[array.stacked :], ROWS[name], array.single.shape
    if len(shape) > len(row) and shape in ((*own, *row), (own[0], *row)):
        present = len(array.shape) - len(row)
    elif shape in _FOR_ALL[name]:
        present = array.stacked
    else:
        raise ValueError(
            f"{name} has shape {shape}, but there are {'×'.join(map(str, own))} images. "
            f"Pass {_WANTED[name]}."
        )
    strides = (*array.strides[:present], *[0] * (len(batch) - present), *array.strides[present:])
    return array._replace(shape=(*batch, *array.shape[present:]), strides=strides)
