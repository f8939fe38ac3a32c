"""What the kernels of a resize have in common among their settings and arguments."""

from cupyops.ops.resize.call import ResizeCall
from cupyops.ops.resize.weights import Axis
from cupyops.runtime.kernel import MOST_BLOCKS
from cupyops.runtime.spec import working_type
from cupyops.runtime.structs import Struct, of_type, struct

AXES = "NCDHW"  # the order of sizes and strides in the launch plans


def weights_type(call: ResizeCall) -> str:
    return "int32" if call.fixed_point else working_type(call.image)


def filter_settings(axis: Axis) -> dict[str, str | int]:
    """Return the settings of kernels_cu/resize/resample_axis.cuh, other than the type."""
    mode = axis.mode.upper().replace("-", "_")
    return {
        "MODE": mode,
        "ANTIALIAS": not axis.is_plain,
        "MIRRORS": axis.mirrors,
        "TRANSPOSED": axis.transposed,
    }


def axis_struct(axis: Axis) -> Struct:
    """Return the kernels' struct Axis."""
    (first_output, _), (first_input, _) = axis.tile or ((0, 0), (0, 0))
    return struct(
        **of_type(
            "float64", step=axis.step, pace=axis.pace, support=axis.support, shrink=1 / axis.stretch
        ),
        **of_type(
            "int32",
            length=axis.length,
            resized=axis.resized,
            corners=axis.corners,
            first_output=first_output,
            first_input=first_input,
        ),
    )


NO_AXIS = Axis(1, 1, 1, "floor", False, False)


def check_fits(call: ResizeCall, *counts: int) -> None:
    """Refuse a launch with more blocks, or a longer axis, than 32 bits can count."""
    if any(count > MOST_BLOCKS for count in counts):
        raise MemoryError(
            f"Resizing x of shape {call.image.shape} to {call.result.shape} is too large "
            "for one call. Split it."
        )
