"""The mode-seeking loss's launch plans; see kernels_cu/mode_seeking/distance.cu."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from cupyops.ops.mode_seeking.problem import MAX_AXES, Problem, pairs_in
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.structs import of_type, struct
from cupyops.runtime.symbols import least, most

_THREADS = 256
_FINISH_THREADS = 1024
_DEPTH = 8  # the elements that a thread loads at once
_MOST_PARTIALS = 8192  # of a pair, unless it has more groups than that


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each array


class _Walk(NamedTuple):
    """How teams of `lanes` threads cover each group: in pieces of `line`, repeated along `rest`."""

    group_strides: tuple[int, ...]
    line: _Axis
    rest: list[_Axis]
    lanes: int

    @property
    def pieces(self) -> int:
        return ceil_div(self.line.size, self.lanes * _DEPTH) * prod(a.size for a in self.rest)


def scratch(problem: Problem) -> tuple[Spec, ...]:
    """The forward pass's partial sums, for the images and for the latents."""
    return (dense((most(_MOST_PARTIALS, _all_groups(problem)),), "float64"),) * 2


def _all_groups(problem: Problem) -> int:
    """Count the groups of every call in a stack."""
    return problem.result.size * problem.groups


def forward(problem: Problem, wrt: Wrt, limits: Limits) -> list[Launch]:
    """The launches on (*inputs, result, *saved, *scratch)."""
    partials = 5 + len(problem.saved(wrt))
    signs = {pair: at for at, pair in enumerate(pairs_in(wrt), 6)}
    launches, counts = [], []
    for pair in (0, 1):
        a, b = problem.inputs[2 * pair : 2 * pair + 2]
        walk = _walk(problem, (a, b, problem.signs(pair) if pair in signs else a))
        teams = least(walk.pieces, most(_MOST_PARTIALS // _all_groups(problem), 1))
        pointers = (2 * pair, 2 * pair + 1, signs.get(pair), partials + pair, None, None)
        launches.append(_launch(problem, pair, walk, teams, (0, 0, 0), pointers))
        counts.append(teams)

    parameters = struct(
        **of_type("int64", groups=problem.groups, counts=tuple(counts)),
        **of_type(
            "float64", sizes=tuple(problem.inputs[i].single.size for i in (0, 2)), eps=problem.eps
        ),
        **of_type(
            "int32",
            lanes=_power_of_two(most(*counts) // _DEPTH, _FINISH_THREADS),
            per_sample=problem.per_sample,
        ),
    )
    kernel = Kernel.of("mode_seeking", Real=problem.result.dtype)
    arrays = (partials, partials + 1, 4, 5 if wrt else None)
    calls = problem.result.size
    return [*launches, Launch(kernel, calls, _FINISH_THREADS, WARP * 8, parameters, arrays)]


def backward(problem: Problem, wrt: Wrt, arrays: Sequence[Spec], limits: Limits) -> list[Launch]:
    """The launches on `arrays`, which are (*inputs, upstream, slopes, *signs, *gradients)."""
    slopes, upstream_stride = arrays[5], arrays[4].merged_stride(problem.stacked)
    gradients = {i: at for at, i in enumerate(wrt, len(arrays) - len(wrt))}
    launches = []
    for signs, pair in enumerate(pairs_in(wrt), 6):
        outputs = [gradients.get(i) for i in (2 * pair, 2 * pair + 1)]
        walk = _walk(problem, [arrays[at or signs] for at in (*outputs, signs)])
        group_stride = slopes.merged_stride(problem.stacked + 1)
        slopes_at = pair * slopes.strides[-1], group_stride, upstream_stride
        pointers = (*outputs, signs, None, 4, 5)
        launches.append(_launch(problem, pair, walk, walk.pieces, slopes_at, pointers))
    return launches


def _power_of_two(at_least: int, at_most: int) -> int:
    return least(1 << most(at_least - 1, 0).bit_length(), at_most)


def _walk(problem: Problem, specs: Sequence[Spec]) -> _Walk:
    """Axes that every array steps through as one are merged, so dense arrays are a single line."""
    axes = [
        _Axis(size, tuple(spec.strides[i] for spec in specs))
        for i, size in enumerate(specs[0].shape)
        if i >= problem.batch_axes
    ]
    still = _Axis(1, (0,) * len(specs))
    group_strides = tuple(spec.merged_stride(problem.batch_axes) for spec in specs)
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.strides[0] or axis.strides[1])):
        if merged and axis.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        elif axis.size > 1:
            merged.append(axis)
    # The densest axis, unless it is too short to fill a warp.
    line = max(merged, key=lambda axis: min(axis.size, WARP), default=still)
    rest = [axis for axis in merged if axis is not line]
    return _Walk(group_strides, line, rest, _power_of_two(ceil_div(line.size, _DEPTH), WARP))


def _launch(
    problem: Problem,
    pair: int,
    walk: _Walk,
    teams: int,
    slopes_at: tuple[int, int, int],
    pointers: tuple[int | None, ...],
) -> Launch:
    """`teams` counts those of one group. `slopes_at` has the first slope's offset, and the strides
    of the slopes and of the upstream gradient."""
    signs, partials = pointers[2:4]
    axes = [walk.line, *walk.rest, *[walk.line] * MAX_AXES][:MAX_AXES]
    parameters = struct(
        **of_type(
            "int64",
            axes=tuple(n for axis in axes for n in (axis.size, *axis.strides)),
            group_strides=walk.group_strides,
            steps=tuple(stride * walk.lanes for stride in walk.line.strides),
            groups=_all_groups(problem),
            groups_per_call=problem.groups,
            teams=teams,
            pieces=walk.pieces,
            first_slope=slopes_at[0],
            slope_stride=slopes_at[1],
            upstream_stride=slopes_at[2],
        ),
        **of_type("int32", rank=1 + len(walk.rest), lanes=walk.lanes),
    )
    kernel = Kernel.of(
        "distance",
        A=problem.inputs[2 * pair].dtype,
        B=problem.inputs[2 * pair + 1].dtype,
        Real=problem.result.dtype,
        MAX_AXES=MAX_AXES,
        DEPTH=_DEPTH,
        BACKWARD=partials is None,
        SAVES=None not in (signs, partials),
    )
    blocks = ceil_div(_all_groups(problem) * teams * walk.lanes, _THREADS)
    return Launch(kernel, blocks, _THREADS, 0, parameters, pointers)
