"""The bilateral grid's options, and the checked call that they and the inputs' specs make."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from cupyops.ops.masks import with_all_axes
from cupyops.runtime import checks
from cupyops.runtime.layout import Layout, resolve_layout
from cupyops.runtime.operator import Batch
from cupyops.runtime.spec import FLOAT_TYPES, INTEGER_RANGES, Spec, working_type

MAX_CHANNELS = 4
MAX_LEVELS = 64
MAX_SIDE = 2**24  # of an image or a grid

GUIDE_WEIGHTS = (0.299, 0.587, 0.114)  # kernels_cu/bilateral_grid/cell.cuh has the same


class Options(NamedTuple):
    layout: str | None = None
    tile: tuple[int, ...] | None = None  # if x is one: its top and left, and the whole's H and W


@dataclass(frozen=True)
class GridCall:
    x: Spec
    grid: Spec
    guide: Spec | None  # with all of x's axes
    layout: Layout
    corner: tuple[int, ...]  # of x in the whole images
    whole: tuple[int, ...]  # their height and width

    @property
    def real(self) -> str:
        return working_type(self.x, self.grid, self.guide or self.x)

    @property
    def inputs(self) -> int:
        """The channels of x."""
        return self.layout.sizes(self.x.shape, "C")[0]

    @property
    def outputs(self) -> int:
        return self.grid.shape[-4] // (self.inputs + 1)

    @property
    def nodes(self) -> tuple[int, ...]:
        """The grid's levels, rows and columns."""
        return self.grid.shape[-3:]

    @property
    def grids(self) -> int:
        return prod(self.grid.shape[:-4])

    @property
    def images_per_grid(self) -> int:
        """The number of images that read one grid. They follow each other in the batch."""
        pairs = zip(self.x.shape, self.grid.shape[:-4], strict=False)
        return prod(images for images, grids in pairs if grids == 1)

    @property
    def result(self) -> Spec:
        dtype = self.x.dtype if self.x.dtype in FLOAT_TYPES else self.real
        return self.layout.like(
            self.x, self.layout.with_channels(self.x.shape, self.outputs), dtype
        )

    def batches(self, *others: Spec) -> list[Batch]:
        """Return the inputs and `others`, such as an upstream gradient, for a `Pass`."""
        arrays = [self.x, self.grid, *([self.guide] if self.guide else []), *others]
        return [Batch(array, self.layout.batch_axes) for array in arrays]


def scale_of(image: Spec) -> float:
    """Return the factor that gives an image a range of 1."""
    return 1 / INTEGER_RANGES.get(image.dtype, 1)


def check(inputs: Sequence[Spec], options: Options) -> GridCall:
    """Return the checked call. `inputs` are x, the grid and perhaps the guide."""
    x, grid, *guide = inputs
    for name, image in zip(("x", "guide"), (x, *guide), strict=False):
        checks.image_type(name, image)
        if image.dtype == "int16":
            raise TypeError(
                f"{name} has type int16, which has no usual range. Convert it to float32, scaled "
                "to run from 0 to 1."
            )
    if grid.dtype not in FLOAT_TYPES:
        raise TypeError(f"grid has type {grid.dtype}. Convert it to float32.")
    layout = resolve_layout(options.layout, "x", x.shape, x.stacked)
    if len(layout.spatial) != 2:
        raise ValueError(
            f'x has shape {x.shape} and layout "{layout.letters}", but a bilateral grid needs the '
            'spatial axes H and W. For clips, pass layout="NTCHW" or "NTHWC".'
        )
    channels, *sides = layout.sizes(x.shape, "CHW")
    if any(side > MAX_SIDE for side in sides):
        raise ValueError(f"x has shape {x.shape}, but a side is at most {MAX_SIDE}.")
    _check_grid_shape(x, grid, layout)
    _check_channels(x, grid, layout)
    if not guide and channels != 3:
        raise ValueError(
            f"The default guide needs the three channels R, G and B, but x has {channels}. Pass "
            "guide, with x's axes but for C."
        )
    tile = options.tile or (0, 0, *sides)
    return GridCall(
        x, grid, _check_guide(x, guide[0], layout) if guide else None, layout, tile[:2], tile[2:]
    )


def _check_grid_shape(x: Spec, grid: Spec, layout: Layout) -> None:
    batch, own = x.shape[: layout.batch_axes], grid.shape[:-4]
    # The images that share a grid must follow each other, so shared axes come last.
    allowed = ((*batch[:k], *[1] * (len(batch) - k)) for k in range(len(batch), -1, -1))
    if len(grid.shape) != len(batch) + 4 or not any(own == each for each in allowed):
        axes = ", ".join([*map(str, batch), "K·(C + 1), levels, rows, columns"])
        shared = ", or 1 in place of the last batch axes, to share a grid" if batch else ""
        raise ValueError(
            f'grid has shape {grid.shape}, but x has shape {x.shape} in layout "{layout.letters}". '
            f"That needs a grid of shape ({axes}){shared}."
        )
    levels, *sides = grid.shape[-3:]
    if not (0 < levels <= MAX_LEVELS and all(0 < side <= MAX_SIDE for side in sides)):
        raise ValueError(
            f"grid has shape {grid.shape}, but it must have from 1 to {MAX_LEVELS} levels, and "
            f"from 1 to {MAX_SIDE} rows and columns."
        )


def _check_channels(x: Spec, grid: Spec, layout: Layout) -> None:
    (channels,) = layout.sizes(x.shape, "C")
    if not 0 < channels <= MAX_CHANNELS:
        raise ValueError(
            f'x has {channels} channels in layout "{layout.letters}", but a bilateral grid takes '
            f"from 1 to {MAX_CHANNELS}."
        )
    most = MAX_CHANNELS if "C" in layout.letters else 1
    fitting = [outputs * (channels + 1) for outputs in range(1, most + 1)]
    if not any(grid.shape[-4] == each for each in fitting):
        reason = f"K is at most {most}" if most > 1 else "with no axis C, K is 1"
        raise ValueError(
            f"grid has {grid.shape[-4]} channels, which do not fit x's {channels}. A map from C "
            f"channels to K has K·(C + 1), and {reason}, so it must have one of {fitting}."
        )


def _check_guide(x: Spec, guide: Spec, layout: Layout) -> Spec:
    whole, wanted = with_all_axes(guide, layout), layout.with_channels(x.shape, 1)
    if whole.shape != wanted:
        own = tuple(n for n, letter in zip(x.shape, layout.letters, strict=True) if letter != "C")
        raise ValueError(f"guide has shape {guide.shape}, but it must have x's without C, {own}.")
    return whole
