"""The places of kernels_cu/resize/resample_table.cuh's tables, and the launches that write them."""

from typing import NamedTuple

from cupyops.ops.resize.arguments import NO_AXIS, axis_struct, filter_settings
from cupyops.ops.resize.tiling import ROWS, row_pitch
from cupyops.ops.resize.weights import Axis
from cupyops.runtime.kernel import WARP, Kernel, Launch, ceil_div
from cupyops.runtime.spec import item_size
from cupyops.runtime.structs import Struct, of_type, struct

_THREADS = 512
_SPAN_BYTES = 16
_LONG_WINDOW = 2048  # from which a transposed table's totals are summed once, beforehand


class Table(NamedTuple):
    """A table of weights: what it describes, and then the members of the kernels' struct Table."""

    axis: Axis
    of_rows: bool
    end: int  # of its memory
    totals: int  # where its windows' sums lie, or -1
    spans: int
    firsts: int
    weights: int
    outputs: int
    part_width: int
    depth: int
    pitch: int

    def as_struct(self) -> Struct:
        members = list(self._asdict().items())
        return struct(
            **of_type("int64", **dict(members[4:7])), **of_type("int32", **dict(members[7:]))
        )


NO_TABLE = Table(NO_AXIS, False, 0, -1, *[0] * 7)


def lay_out(axis: Axis, tile_width: int | None, real: str, start: int, whole: bool = True) -> Table:
    """Place a table at a byte offset: one for columns, or for rows if there is no `tile_width`.

    Unless it is `whole`, there is room for only one part.
    """
    of_rows = tile_width is None
    part_width = ROWS if tile_width is None else tile_width
    parts = ceil_div(axis.outputs, part_width) if whole else 1
    columns = axis.outputs if whole else part_width
    if of_rows:
        depth, pitch, firsts = row_pitch(axis), 0, 0
        weights = parts * depth * ROWS
    else:
        depth, pitch, firsts = ceil_div(axis.span(1), 4), columns, columns
        weights = depth * pitch * 4
    has_totals = axis.transposed and axis.window > _LONG_WINDOW
    spans_at = start + (ceil_div(axis.resized, 2) * 16 if has_totals else 0)
    firsts_at = spans_at + parts * _SPAN_BYTES
    weights_at = firsts_at + ceil_div(firsts, 4) * 16
    end = weights_at + weights * item_size(real)
    places = start if has_totals else -1, spans_at, firsts_at, weights_at
    return Table(axis, of_rows, end, *places, axis.outputs, part_width, depth, pitch)


def launches(tables: list[Table], real: str, slot: int) -> list[Launch]:
    """Return the launches that write up to three tables into the array at `slot`."""
    settings = {"Real": real, "ROWS": ROWS, **filter_settings(tables[0].axis)}
    planned = []
    for table in tables:
        if table.totals >= 0:
            parameters = struct(
                axis=axis_struct(table.axis), **of_type("int64", totals=table.totals)
            )
            kernel = Kernel.of("resample_totals", **settings)
            planned.append(Launch(kernel, table.axis.resized, WARP, 0, parameters, (slot,)))
    tasks, blocks = {}, 0
    for i, table in enumerate([*tables, NO_TABLE, NO_TABLE][:3]):
        tasks[f"tasks[{i}]"] = struct(
            axis=axis_struct(table.axis),
            table=table.as_struct(),
            **of_type("int64", totals=table.totals),
            **of_type("int32", of_rows=table.of_rows, first_block=blocks),
        )
        if table is not NO_TABLE:
            blocks += ceil_div(table.outputs, table.part_width)
    kernel = Kernel.of("resample_weights", **settings)
    return [*planned, Launch(kernel, blocks, _THREADS, 0, struct(**tasks), (slot,))]
