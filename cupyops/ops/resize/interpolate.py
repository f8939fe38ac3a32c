"""The arguments of `torch.nn.functional.interpolate` as a resize, torch's quirks included."""

from typing import NamedTuple

from cupyops.ops.resize.call import ResizeCall, check_sizes
from cupyops.ops.resize.modes import check_type
from cupyops.ops.resize.weights import Axis
from cupyops.runtime import checks
from cupyops.runtime.layout import Layout
from cupyops.runtime.spec import Spec

_LAYOUTS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}

# Our name for each of torch's modes, and the number of axes that it needs, if any.
_MODES = {
    "nearest": ("floor", None),
    "nearest-exact": ("floor-centre", None),
    "area": ("area", None),
    "linear": ("bilinear", 3),
    "bilinear": ("bilinear", 4),
    "trilinear": ("bilinear", 5),
    "bicubic": ("bicubic", 4),
    "lanczos": ("lanczos", 4),
}


class Options(NamedTuple):
    size: tuple[int, ...] | None
    scale_factor: tuple[float, ...] | None
    mode: str
    align_corners: bool | None
    recompute_scale_factor: bool
    antialias: bool
    original: tuple[int, ...] | None = None  # as in the options of `resize`


def check(image: Spec, options: Options) -> ResizeCall:
    checks.choice("mode", options.mode, tuple(_MODES))
    shape = options.original or image.single.shape
    mode, axes_needed = _MODES[options.mode]
    check_type("input", image, mode, options.original is not None)
    if len(shape) not in _LAYOUTS or axes_needed not in (None, len(shape)):
        raise ValueError(
            f"input has shape {shape}, but mode={options.mode!r} needs "
            f"{axes_needed or '3, 4 or 5'} axes: the batch, the channels and the spatial ones."
        )
    if axes_needed is None and options.align_corners is not None:
        raise ValueError(f"align_corners must be None with mode={options.mode!r}.")
    corners = options.align_corners is not None and checks.flag(
        "align_corners", options.align_corners
    )
    antialias = checks.flag("antialias", options.antialias)
    if antialias and axes_needed != 4:
        raise ValueError(
            f'antialias=True needs mode "bilinear", "bicubic" or "lanczos", not {options.mode!r}.'
        )
    if mode == "lanczos" and (corners or not antialias):
        raise ValueError('mode="lanczos" needs antialias=True, and no align_corners.')
    if options.size is not None and options.scale_factor is not None:
        raise ValueError("Pass one of size and scale_factor. Both were given.")
    if options.recompute_scale_factor and options.size is not None:
        raise ValueError("recompute_scale_factor=True needs a scale_factor, not a size.")

    sizes = check_sizes(shape[2:], options.size, options.scale_factor, corners)
    if options.recompute_scale_factor or mode == "area":
        sizes = check_sizes(shape[2:], [resized for _, resized, _ in sizes], None, corners)
    # With antialiasing, torch's align_corners changes the step but not where the samples start.
    on_corners, transposed = corners and not antialias, options.original is not None
    axes = tuple(Axis(*each, mode, antialias, on_corners, transposed) for each in sizes)
    return ResizeCall(image, Layout("V" * image.stacked + _LAYOUTS[len(shape)]), axes)
