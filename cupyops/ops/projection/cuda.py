"""The projections' launch plans; see kernels_cu/projection/."""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from cupyops.ops.projection.call import Matrix, ProjectionCall
from cupyops.runtime.batches import copying
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div
from cupyops.runtime.spec import Spec, dense, item_size
from cupyops.runtime.steps import Step, Upload
from cupyops.runtime.structs import Struct, of_type, struct

_THREADS = 256
_TILE = 16  # the side of a block's voxels, as in voxels.cuh
_SLICES, _ROWS = 16, 4  # of a thread's run in an upright scan
_STAGED_LINE_BYTES = {2: 256, 3: 160}  # of a view's columns, in 2D and in 3D
_STAGED_ROWS = 38
_FILTER_THREADS = 128
_FILTER_LINES = 16


def scratch(call: ProjectionCall) -> dict[str, Spec]:
    matrix, source = call.matrix, call.source
    specs = {"views": dense((len(_views(matrix, call.real)),), "float64")}
    if call.to_sinogram:
        *others, y, x = range(len(source.shape))
        specs["swapped"] = dense(source.shape, source.dtype, [*others, x, y])
    if matrix.window:
        specs["filter"] = dense((len(_filter_table(matrix, call.real)),), "float64")
        specs["filtered"] = dense((call.result if call.to_sinogram else source).shape, call.real)
    return specs


def forward(call: ProjectionCall, limits: Limits) -> list[Step]:
    """Return the steps on (source, result, *scratch)."""
    if call.source.size == 0:
        return []
    specs = {"source": call.source, "result": call.result, **scratch(call)}
    slots = {name: slot for slot, name in enumerate(specs)}

    def planned(plan: Callable[..., Launch], *names: str) -> Launch:
        launch = plan(call, *[specs[name] for name in names[1:]])
        return launch._replace(arrays=tuple(slots[name] for name in names))

    steps: list[Step] = [Upload((slots["views"],), _views(call.matrix, call.real))]
    if call.to_sinogram:
        steps.append(copying(call.source, specs["swapped"], (slots["source"], slots["swapped"])))
    if not call.matrix.window:
        if call.to_sinogram:
            return [*steps, planned(_to_sinogram, "views", "source", "swapped", "result")]
        return [*steps, planned(_to_volume, "views", "source", "result")]
    steps.append(Upload((slots["filter"],), _filter_table(call.matrix, call.real)))
    if call.to_sinogram:
        steps.append(planned(_to_sinogram, "views", "source", "swapped", "filtered"))
        return [*steps, planned(_ramp_filter, "filter", "filtered", "result")]
    steps.append(planned(_ramp_filter, "filter", "source", "filtered"))
    return [*steps, planned(_to_volume, "views", "filtered", "result")]


@lru_cache(maxsize=64)
def _views(matrix: Matrix, real: str) -> "array[float]":
    """Return the kernels' struct View for each view."""
    parts = (*matrix.rays[:3], matrix.rays.landings())
    return _packed(np.hstack([each.reshape(len(matrix.views), -1) for each in parts]), real)


@lru_cache(maxsize=64)
def _filter_table(matrix: Matrix, real: str) -> "array[float]":
    return _packed(np.concatenate(matrix.filtering[:-1]), real)


def _packed(values: np.ndarray, real: str) -> "array[float]":
    """Return the bytes of these values in the working type, as the numbers of an `Upload`."""
    data = values.astype(real).tobytes()
    return array("d", data + bytes(-len(data) % 8))


def _items(call: ProjectionCall) -> int:
    return prod(call.source.shape[: call.batch_axes])


def _items_in_run(call: ProjectionCall) -> int:
    """Return how many items of the batch share a thread's weights. Spare ones are wasted work."""
    items = _items(call)
    return 1 if items < 2 else 16 if items > 12 and len(call.matrix.volume_shape) == 2 else 4


def _detector(call: ProjectionCall) -> tuple[int, ...]:
    """Return the detector's rows and columns."""
    return (1, *call.matrix.geometry.detector)[-2:]


def _sinogram_strides(call: ProjectionCall, sinogram: Spec) -> tuple[int, ...]:
    """Return the strides of a sinogram's items, views, rows and columns."""
    view, *rest = sinogram.strides[call.batch_axes :]
    return sinogram.merged_stride(call.batch_axes), view, *(0, *rest)[-2:]


def _index_type(call: ProjectionCall, specs: Sequence[Spec]) -> str:
    """Return the integer type of the kernels' offsets.

    The kernels also work out the offsets of taps just outside, which they do not read.
    """
    owns = [spec._replace(stacked=call.batch_axes).single for spec in specs]
    fits = all(own.extent < 2**30 for own in owns)
    return "int32" if fits else "int64"


def _scan(call: ProjectionCall, volume: Spec, sinogram: Spec, index: str) -> Struct:
    """Return the kernels' struct Scan."""
    item, view, row, column = _sinogram_strides(call, sinogram)
    (rows, columns), volume_item = _detector(call), volume.merged_stride(call.batch_axes)
    return struct(
        **of_type("int64", items=_items(call), volume_item=volume_item, sinogram_item=item),
        **of_type(index, volume_strides=volume.strides[call.batch_axes :]),
        **of_type(index, view_stride=view, row_stride=row, column_stride=column),
        **of_type("int32", shape=call.matrix.volume_shape, views=len(call.matrix.views)),
        **of_type("int32", rows=rows, columns=columns),
        **of_type(call.real, voxel=call.matrix.geometry.voxel),
    )


def _kernel(
    name: str, call: ProjectionCall, source: Spec, target: Spec, **settings: str | int
) -> Kernel:
    geometry = call.matrix.geometry
    types = {"In": source.dtype, "Out": target.dtype, "Real": call.real}
    return Kernel.of(
        name, **types, AXES=len(geometry.shape), DIVERGES=geometry.diverges, **settings
    )


def _to_sinogram(call: ProjectionCall, volume: Spec, swapped: Spec, sinogram: Spec) -> Launch:
    index = _index_type(call, (volume, swapped, sinogram))
    upright = not call.matrix.window and call.matrix.is_upright
    items, rows = (1, _ROWS) if upright else (_items_in_run(call), 1)
    parameters = struct(
        scan=_scan(call, volume, sinogram, index),
        **of_type("int64", swapped_item=swapped.merged_stride(call.batch_axes)),
        **of_type(index, swapped_strides=swapped.strides[call.batch_axes :]),
    )
    name = "smear_transposed" if call.matrix.window else "project"
    settings = {"RUN": items * rows, "UPRIGHT": upright, "THREADS": _THREADS}
    kernel = _kernel(name, call, volume, sinogram, Index=index, **settings)
    *views, lines, columns = call.matrix.sinogram_shape
    blocks = prod(views) * ceil_div(lines, _THREADS // WARP * rows) * ceil_div(columns, WARP)
    return Launch(kernel, blocks * ceil_div(_items(call), items), _THREADS, 0, parameters, ())


def _to_volume(call: ProjectionCall, sinogram: Spec, volume: Spec) -> Launch:
    matrix, index = call.matrix, _index_type(call, (volume, sinogram))
    *depth, height, width = matrix.volume_shape
    upright = matrix.is_upright
    if upright:
        run = _SLICES * 4 // item_size(call.real)
        runs = ceil_div(depth[0], run) * _items(call)
    else:
        run = _items_in_run(call)
        runs = prod(depth) * ceil_div(_items(call), run)
    is_staged = upright or not depth
    stage, shared_bytes = _stage(call, run) if is_staged else ({}, 0)
    name = "gather_slices" if is_staged else "backproject"
    kernel = _kernel(name, call, sinogram, volume, Index=index, RUN=run, UPRIGHT=upright, **stage)
    blocks = runs * ceil_div(height, _TILE) * ceil_div(width, _TILE)
    parameters = struct(scan=_scan(call, volume, sinogram, index))
    return Launch(kernel, blocks, _THREADS, shared_bytes, parameters, ())


def _stage(call: ProjectionCall, run: int) -> tuple[dict[str, int], int]:
    """Return the settings of gather_slices.cu, and the size of its struct Shared."""
    size, axes = item_size(call.real), len(call.matrix.volume_shape)
    width, height = _STAGED_LINE_BYTES[axes] // size, run if axes == 2 else _STAGED_ROWS
    sizes = (height + 3 * (axes - 1)) * size, 14 * size + 16
    column, part = (ceil_div(each, 16) * 16 for each in sizes)
    settings = {"SMEARS": bool(call.matrix.window), "WIDTH": width, "HEIGHT": height}
    return settings, _THREADS // WARP * (width * column + part)


def _ramp_filter(call: ProjectionCall, source: Spec, target: Spec) -> Launch:
    (rows, columns), views = _detector(call), len(call.matrix.views)
    lines, overscan = _items(call) * views * rows, call.matrix.filtering.overscan
    strides = {"in": _sinogram_strides(call, source), "out": _sinogram_strides(call, target)}
    parameters = struct(
        **of_type("int64", **strides, lines=lines),
        **of_type("int32", views=views, rows=rows, columns=columns),
        **of_type(call.real, overscan=overscan or 0),
        **of_type("int32", is_short=overscan is not None),
    )
    settings = {"THREADS": _FILTER_THREADS, "LINES": _FILTER_LINES, "TRANSPOSED": call.to_sinogram}
    kernel = Kernel.of("ramp_filter", In=source.dtype, Out=target.dtype, Real=call.real, **settings)
    blocks = ceil_div(lines, _FILTER_LINES) * ceil_div(columns, _FILTER_THREADS)
    shared_bytes = _FILTER_THREADS * (_FILTER_LINES + 4) * item_size(call.real) + 24 * _FILTER_LINES
    return Launch(kernel, blocks, _FILTER_THREADS, shared_bytes, parameters, ())
