"""The part of each call of `crop_resize` that needs values: it checks those that the host can see,
and gives the numbers that the GPU needs. It runs at every call, so it is all NumPy."""

from collections.abc import Sequence

import numpy as np

from cupyops.ops.crop_resize.call import MAX_SIDE, ROWS, Options, bad_sides, check_layout


def stage(
    shapes: np.ndarray,
    stack: tuple[int, ...],
    values: Sequence[np.ndarray | None],
    apart: Sequence[int],
    options: Options,
) -> list[np.ndarray]:
    """Return each channel's mean and std, and then the arrays that are apart, for each image."""
    first = tuple(shapes[0].tolist())
    layout = check_layout(first, options)
    channel_axis, row_axis = layout.letters.find("C"), layout.letters.find("H")
    channels = first[channel_axis] if channel_axis >= 0 else 1
    sides = shapes[:, row_axis : row_axis + 2]
    if options.listed:
        _check_list(shapes, sides, channel_axis)
    own = (options.listed,) if options.listed else first[: layout.batch_axes]
    named = zip(options.given.split(), values, strict=False)
    seen = {
        name: for_each_image(name, array, stack, own) for name, array in named if array is not None
    }
    if "boxes" in seen:
        _check_boxes(seen["boxes"], sides, len(stack), options)
    if "resized" in seen and ((seen["resized"] < 1) | (seen["resized"] > MAX_SIDE)).any():
        raise ValueError(f"resized must hold numbers from 1 to {MAX_SIDE}.")
    shorter = seen.get("resized", options.resized)
    crops_are_known = "boxes" in seen or "boxes" not in options.given
    if by_shorter_side(shorter, len(stack) + len(own)) and crops_are_known:
        _check_longer_side(seen["boxes"][..., 2:] if "boxes" in seen else sides, shorter)
    staged = [seen[name] for i, name in enumerate(options.given.split(), 1) if i in apart]
    return [statistics(options, channels), *staged] if options.normalises else staged


def statistics(options: Options, channels: int) -> np.ndarray:
    """Return a row of (mean, std) for each channel."""
    rows = np.empty((channels, 2))
    rows[:, 0], rows[:, 1] = options.mean or 0, options.std or 1
    return rows


def for_each_image(
    name: str, array: np.ndarray, stack: tuple[int, ...], own: tuple[int, ...]
) -> np.ndarray:
    """Return a checked array with the axes of the stack and of the call's own batch."""
    present = max(array.ndim - len(ROWS[name]), len(stack))
    batch, row = (*stack, *own), array.shape[present:]
    if array.shape[:present] == batch:
        return array
    lacking = (1,) * (len(batch) - present)
    return np.broadcast_to(array.reshape(array.shape[:present] + lacking + row), batch + row)


def by_shorter_side(resized: np.ndarray | tuple[int, ...] | None, batch_axes: int) -> bool:
    if isinstance(resized, np.ndarray):
        return resized.ndim == batch_axes
    return resized is not None and len(resized) == 1


def _check_list(shapes: np.ndarray, sides: np.ndarray, channel_axis: int) -> None:
    if channel_axis >= 0 and (unlike := shapes[:, channel_axis] != shapes[0, channel_axis]).any():
        i = unlike.argmax()
        raise ValueError(
            f"images[{i}] has shape {tuple(shapes[i].tolist())}, but images[0] has shape "
            f"{tuple(shapes[0].tolist())}. They must have the same channels."
        )
    if sides.min() < 1 or sides.max() > MAX_SIDE:
        i = ((sides < 1) | (sides > MAX_SIDE)).any(1).argmax()
        raise bad_sides(f"images[{i}]", shapes[i].tolist())


def _check_boxes(boxes: np.ndarray, sides: np.ndarray, stacked: int, options: Options) -> None:
    boxes = boxes.astype(np.int64, copy=False)
    corners, lengths = boxes[..., :2], boxes[..., 2:]
    is_bad = (corners < 0) | (lengths < 1) | (lengths > sides - corners)
    if not is_bad.any():
        return
    at = tuple(np.argwhere(is_bad)[0, :-1].tolist())
    index = ", ".join(map(str, at[stacked:]))
    height, width = sides[at[-1] if options.listed else 0]
    fault = "is empty" if lengths[at].min() < 1 else "leaves that image"
    raise ValueError(
        f"The box of images[{index}], which has height {height} and width {width}, {fault}: its "
        f"(top, left, height, width) is {tuple(boxes[at].tolist())}."
    )


def _check_longer_side(crops: np.ndarray, shorter: np.ndarray | tuple[int, ...] | None) -> None:
    heights, widths = crops[..., 0], crops[..., 1]
    longer = np.maximum(heights / widths, widths / heights) * np.asarray(shorter)
    if (longer >= MAX_SIDE + 1).any():
        raise ValueError(
            f"resized would make a crop's longer side {int(longer.max())}, but the most is "
            f"{MAX_SIDE}."
        )
