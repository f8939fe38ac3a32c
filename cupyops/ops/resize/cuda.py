"""The launch plans of a resize: one launch of kernels_cu/resample.cu for each stage."""

from typing import NamedTuple

import numpy as np

from cupyops.ops.resize import tables
from cupyops.ops.resize.problem import Problem
from cupyops.ops.resize.tiling import CHUNK, MOST_TAPS, cover, wide_columns
from cupyops.ops.resize.weights import Axis
from cupyops.runtime.kernel import Kernel, Launch, Limits, Table, ceil_div, stride_type, struct
from cupyops.runtime.spec import Spec, working_type

_AXES = 5  # the kernel's: outer, inner, channel, row and column
_MOST_BLOCKS = 2**31 - 1
_NARROW_CELLS = 64  # in a row of a slab; wider slabs coalesce worse


class Stage(NamedTuple):
    """The indices of the axes that one launch resizes with its vertical and horizontal filters."""

    rows: int | None = None
    columns: int | None = None


def stages(problem: Problem) -> list[Stage]:
    """They follow from the shapes and options alone."""
    order, last = problem.order(), problem.layout.spatial[-1]
    horizontal = last in order and problem.axis(last).span(1) <= MOST_TAPS
    each = [Stage(columns=i) if i == last and horizontal else Stage(rows=i) for i in order]
    # The kernel filters vertically first, which fixed point allows only if that is the order.
    if horizontal and len(each) > 1:
        at = order.index(last)
        partner = at - 1 if at or problem.fixed_point else 1
        if partner >= 0:
            each[min(at, partner) : max(at, partner) + 1] = [Stage(order[partner], last)]
    return each or [Stage()]


def scratch(problem: Problem) -> tuple[Spec, ...]:
    """The image between stages."""
    dtype = "uint8" if problem.fixed_point else working_type(problem.image)
    done: list[int] = []
    specs = []
    for stage in stages(problem)[:-1]:
        done += [index for index in stage if index is not None]
        specs.append(problem.after(done, dtype))
    return tuple(specs)


def forward(problem: Problem, limits: Limits) -> list[Launch]:
    """The launches on (x, result, *scratch)."""
    result = problem.result
    if result.size == 0:
        return []
    arrays = [(0, problem.image), *enumerate(scratch(problem), 2), (1, result)]
    steps = zip(stages(problem), arrays, arrays[1:], strict=False)
    return [_launch(problem, stage, source, target, limits) for stage, source, target in steps]


def _roles(problem: Problem, stage: Stage, shape: tuple[int, ...]) -> list[int]:
    """The index of the array's axis for each of the kernel's, in a shape padded to as many."""
    free = sorted(set(range(_AXES)) - set(stage), key=lambda index: shape[index])

    def take(*preferred: int | None) -> int:
        index = next((i for i in preferred if i in free), free[-1])
        free.remove(index)
        return index

    letters = problem.layout.letters
    channel = take(letters.index("C")) if problem.channels_last else None
    spatial = problem.layout.spatial[::-1]
    column = take(*spatial) if stage.columns is None else stage.columns
    row = (
        take(*(i for i in spatial if shape[i] >= tables.ROWS)) if stage.rows is None else stage.rows
    )
    channel = take() if channel is None else channel
    return [*sorted(free), channel, row, column]


def _strides(spec: Spec, roles: list[int]) -> list[int]:
    """0 for an axis that is missing or has length 1, whose stride may be any number."""
    return [spec.strides[i] if i < len(spec.shape) and spec.shape[i] > 1 else 0 for i in roles]


def _planes_in_a_slab(columns: Axis | None, width: int, planes: int) -> int:
    """Narrow planes share a block, or starting the blocks would take longer than their work."""
    return max(min(_NARROW_CELLS // max(width, columns.inputs if columns else 0), planes), 1)


def _divisor(value: int) -> tuple[int, int, int]:
    """The kernel's struct Divisor."""
    shift = (value - 1).bit_length()
    return value, ceil_div(2 ** (31 + shift), value), shift


def _launch(
    problem: Problem,
    stage: Stage,
    source: tuple[int, Spec],
    target: tuple[int, Spec],
    limits: Limits,
) -> Launch:
    real = "int32" if problem.fixed_point else working_type(problem.image)
    rows, columns = (None if index is None else problem.axis(index) for index in stage)
    shape = (*target[1].shape, *[1] * _AXES)[:_AXES]
    roles = _roles(problem, stage, shape)
    outer, inner, channels, height, width = (shape[index] for index in roles)
    strides = [_strides(spec, roles) for _, spec in (source, target)]

    row_groups = ceil_div(height, tables.ROWS)
    bundle = channels if problem.channels_last else _planes_in_a_slab(columns, width, channels)
    flat = strides[0][4] == bundle and (bundle == 1 or strides[0][2] == 1)
    groups = outer * inner * channels // bundle * row_groups
    tiling = cover(rows, columns, width, bundle, flat, groups, real, limits.multiprocessors)
    slabs, tiles = ceil_div(channels, tiling.lanes), ceil_div(width, tiling.tile_width)
    blocks = outer * inner * slabs * row_groups * tiles
    if max(blocks, height, width) > _MOST_BLOCKS:
        raise MemoryError(
            f"Resizing x of shape {problem.image.shape} to {problem.result.shape} is too large "
            "for one call. Split it."
        )

    starts = (
        tables.row_weights_start(rows) if rows else 0,
        tables.column_weights_start(columns) if columns else 0,
    )
    divisors = (
        n for value in (tiles, row_groups, slabs, inner, tiling.lanes) for n in _divisor(value)
    )
    pitch = tables.row_pitch(rows) if rows else 0
    sizes = (*divisors, height, width, pitch, tiling.tile_width, tiling.wide)
    fits = all(spec.extent < 2**31 for _, spec in (source, target))
    index = stride_type(each[3] for each in strides) if fits else "int64"
    parameters = struct(
        starts=np.array(starts, np.int64),
        strides_and_channels=np.array((*strides[0], *strides[1], channels), index),
        sizes=np.array(sizes, np.uint32),
    )
    kernel = Kernel.of(
        "resample",
        In=source[1].dtype,
        Out=target[1].dtype,
        Real=real,
        Index=index,
        ROWS=tables.ROWS,
        CHUNK=CHUNK,
        WIDE=wide_columns(real),
        BLOCKS=2 if real == "float64" else 4,
    )
    arrays = (
        source[0],
        target[0],
        rows and Table(tables.for_rows, (rows, real)),
        columns and Table(tables.for_columns, (columns, real)),
    )
    return Launch(kernel, blocks, tiling.threads, tiling.shared_bytes, parameters, arrays)
