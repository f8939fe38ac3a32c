"""A resize in separable stages, each one launch of kernels_cu/resize/resample.cu."""

from typing import NamedTuple

from cupyops.ops.resize import arguments, tiling, weight_tables
from cupyops.ops.resize.arguments import AXES, axis_struct
from cupyops.ops.resize.call import ResizeCall
from cupyops.ops.resize.tiling import CHUNK, MOST_TAPS, ROWS
from cupyops.ops.resize.weight_tables import NO_TABLE, Table, lay_out
from cupyops.ops.resize.weights import Axis
from cupyops.runtime.kernel import Kernel, Launch, Limits, ceil_div, divisor, stride_type
from cupyops.runtime.spec import Spec, dense, working_type
from cupyops.runtime.structs import of_type, struct
from cupyops.runtime.symbols import least, most

_NARROW_CELLS = 64  # in a row of a slab; wider slabs coalesce worse
_SMALL_PLANES = 3

# An array of a pass: its index there, and its spec.
_Array = tuple[int, Spec]


class Stage(NamedTuple):
    """The indices of the axes that one launch resizes with its vertical and horizontal filters."""

    rows: int | None = None
    columns: int | None = None


def _stages(call: ResizeCall) -> list[Stage]:
    """Return the stages of a call, which follow from its shapes and options alone."""
    changing, last = call.changing, call.layout.spatial[-1]
    horizontal = last in changing and call.axis(last).span(1) <= MOST_TAPS
    if horizontal and len(changing) == 2 and not call.fixed_point:
        return [Stage(*changing)]  # whichever axis shrinks more
    order = call.order()
    each = [Stage(columns=i) if i == last and horizontal else Stage(rows=i) for i in order]
    # The kernel filters vertically first, which fixed point allows only if that is the order.
    if horizontal and len(each) > 1:
        at = order.index(last)
        partner = at - 1 if at or call.fixed_point else 1
        if partner >= 0:
            each[min(at, partner) : max(at, partner) + 1] = [Stage(order[partner], last)]
    return each


def scratch(call: ResizeCall) -> tuple[Spec, ...]:
    """Return the images between stages, and then room for the tables under any tiling."""
    real, end = arguments.weights_type(call), 0
    for rows, columns in _stages(call):
        if rows is not None:
            end = lay_out(call.axis(rows), None, real, end).end
        if columns is not None:
            end = lay_out(call.axis(columns), 1, real, end).end
    return (*_between(call), dense((end,), "uint8"))


def _between(call: ResizeCall) -> list[Spec]:
    dtype = "uint8" if call.fixed_point else working_type(call.image)
    done: list[int] = []
    specs = []
    for stage in _stages(call)[:-1]:
        done += [index for index in stage if index is not None]
        specs.append(call.after(done, dtype))
    return specs


def launches(call: ResizeCall, limits: Limits) -> list[Launch]:
    """Return the launches on (x, result, *scratch)."""
    arrays = [(0, call.image), *enumerate(_between(call), 2), (1, call.result)]
    slot, tables = len(arrays), list[Table]()
    steps = zip(_stages(call), arrays, arrays[1:], strict=False)
    planned = [_launch(call, *step, limits, tables, slot) for step in steps]
    real = arguments.weights_type(call)
    return [*weight_tables.launches(tables, real, slot), *planned] if tables else planned


def _roles(call: ResizeCall, stage: Stage, sizes: tuple[int, ...]) -> list[int]:
    """Return the index in `AXES` of the kernel's outer, inner, channel, row and column."""
    letters = call.layout.letters
    rows, columns = (None if i is None else AXES.index(letters[i]) for i in stage)
    free = [index for index in range(len(AXES)) if index not in (rows, columns)]

    def take(*preferred: int) -> int:
        """Take the first of these that is free, or else the longest axis."""
        index = next((i for i in preferred if i in free), None)
        index = max(reversed(free), key=lambda i: sizes[i]) if index is None else index
        free.remove(index)
        return index

    channel = take(AXES.index("C")) if call.channels_last else None
    spatial = [AXES.index(letters[i]) for i in reversed(call.layout.spatial)]
    column = take(*spatial) if columns is None else columns
    row = take(*(i for i in spatial if sizes[i] >= ROWS)) if rows is None else rows
    channel = take() if channel is None else channel
    return [*free, channel, row, column]


def _planes_in_a_slab(columns: Axis | None, width: int, planes: int, small: bool) -> int:
    """Return how many planes share a block.

    Narrow planes share a block, or starting the blocks would take longer than their work. So do
    those of a small image, whose blocks then compute their weights once for several.
    """
    widest = most(width, columns.inputs) if columns else width
    return least(most(_NARROW_CELLS // widest, _SMALL_PLANES if small else 1), planes)


def _launch(
    call: ResizeCall,
    stage: Stage,
    source: _Array,
    target: _Array,
    limits: Limits,
    tables: list[Table],
    tables_slot: int,
) -> Launch:
    """Plan a stage. The tables that must be written before it are added to `tables`."""
    real = arguments.weights_type(call)
    rows, columns = (None if index is None else call.axis(index) for index in stage)
    sizes = call.layout.sizes(target[1].shape, AXES)
    roles = _roles(call, stage, sizes)
    outer, inner, channels, height, width = (sizes[index] for index in roles)
    from_steps, to_steps = (
        tuple(call.layout.moving_strides(spec, AXES)[index] for index in roles)
        for _, spec in (source, target)
    )

    row_groups = ceil_div(height, ROWS)
    all_groups = outer * inner * channels * row_groups
    small = tiling.is_small(columns, width, all_groups, real, limits)
    bundle = channels
    if not call.channels_last:
        bundle = _planes_in_a_slab(columns, width, channels, small and not call.fixed_point)
    flat = (from_steps[4] == bundle) & ((bundle == 1) | (from_steps[2] == 1))
    cover = tiling.cover(rows, columns, width, bundle, flat, small, real)
    slabs, tiles = ceil_div(channels, cover.lanes), ceil_div(width, cover.tile_width)
    blocks = outer * inner * slabs * row_groups * tiles
    arguments.check_fits(call, blocks, height, width)

    # Own tables follow the rest in shared memory. The others follow those of the earlier stages.
    end = cover.shared_bytes if cover.own_weights else tables[-1].end if tables else 0
    filters = []
    for axis, tile_width in ((rows, None), (columns, cover.tile_width)):
        filters.append(
            lay_out(axis, tile_width, real, end, not cover.own_weights) if axis else NO_TABLE
        )
        if axis:
            end = filters[-1].end
            if not cover.own_weights:
                tables.append(filters[-1])

    fits = source[1].extent < 2**31 and target[1].size < 2**31
    index = stride_type((from_steps[3], to_steps[3])) if fits else "int64"
    counts = {
        "tiles": tiles,
        "row_groups": row_groups,
        "slabs": slabs,
        "inner": inner,
        "lanes": cover.lanes,
    }
    own = {"row_axis": axis_struct(filters[0].axis), "column_axis": axis_struct(filters[1].axis)}
    parameters = struct(
        rows=filters[0].as_struct(),
        columns=filters[1].as_struct(),
        **of_type(index, source=from_steps, target=to_steps, channels=channels),
        **of_type("uint32", **{name: divisor(count) for name, count in counts.items()}),
        **of_type(
            "int32", height=height, width=width, tile_width=cover.tile_width, wide=cover.wide
        ),
        **(own if cover.own_weights else {}),
    )
    kernel = Kernel.of(
        "resample",
        In=source[1].dtype,
        Out=target[1].dtype,
        Real=real,
        Index=index,
        ROWS=ROWS,
        CHUNK=CHUNK,
        WIDE=tiling.wide_columns(real),
        BLOCKS=2 if real == "float64" else 4,
        OWN_WEIGHTS=cover.own_weights,
        # With tables from outside, one kernel serves every filter.
        **arguments.filter_settings(call.axes[0] if cover.own_weights else arguments.NO_AXIS),
    )
    arrays = source[0], target[0], None if cover.own_weights else tables_slot
    shared_bytes = end if cover.own_weights else cover.shared_bytes
    return Launch(kernel, blocks, cover.threads, shared_bytes, parameters, arrays)
