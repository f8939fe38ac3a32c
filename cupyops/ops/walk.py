"""How threads cover arrays of one shape and any strides; see kernels_cu/common/walk.cuh."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from cupyops.ops.reduction import team_size
from cupyops.runtime.kernel import WARP, Kernel, Launch, ceil_div
from cupyops.runtime.spec import Spec
from cupyops.runtime.structs import Struct, of_type, struct
from cupyops.runtime.symbols import least, most

MAX_AXES = 6
DEPTH = 8  # the elements that a thread loads at once

_THREADS = 256
_MOST_PARTIALS = 8192  # of a sum, unless it has more groups than that


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each array


class Walk(NamedTuple):
    """How teams of `lanes` threads cover each group: in pieces of `line`, repeated along `rest`."""

    groups: int
    group_strides: tuple[int, ...]
    line: Axis
    rest: list[Axis]
    lanes: int

    @property
    def pieces(self) -> int:
        return ceil_div(self.line.size, self.lanes * DEPTH) * prod(a.size for a in self.rest)

    @property
    def summing_teams(self) -> int:
        """The teams of a group, if each leaves a partial sum."""
        return least(self.pieces, most(_MOST_PARTIALS // self.groups, 1))

    def launch(
        self, kernel: Kernel, teams: int, pointers: tuple[int | None, ...], **members: Struct
    ) -> Launch:
        """Plan a kernel whose struct is the walk and then `members`, with `teams` to a group."""
        axes = [self.line, *self.rest, *[self.line] * MAX_AXES][:MAX_AXES]
        walk = struct(
            **of_type(
                "int64",
                axes=tuple(n for axis in axes for n in (axis.size, *axis.strides)),
                group_strides=self.group_strides,
                steps=tuple(stride * self.lanes for stride in self.line.strides),
                groups=self.groups,
                teams=teams,
                pieces=self.pieces,
            ),
            **of_type("int32", rank=1 + len(self.rest), lanes=self.lanes),
        )
        own = ("ARRAYS", len(self.group_strides)), ("MAX_AXES", MAX_AXES), ("DEPTH", DEPTH)
        kernel = kernel._replace(settings=kernel.settings + own)
        blocks = ceil_div(self.groups * teams * self.lanes, _THREADS)
        return Launch(kernel, blocks, _THREADS, 0, struct(walk=walk, **members), pointers)


def most_partials(groups: int) -> int:
    """Return a bound on the partial sums of all groups, for any strides."""
    return most(_MOST_PARTIALS, groups)


def walk_of(specs: Sequence[Spec], batch_axes: int) -> Walk:
    """Return the walk with a group for each index of the batch axes. Axes that every array steps
    through as one are merged, so dense arrays are a single line."""
    axes = [
        Axis(size, tuple(spec.strides[i] for spec in specs))
        for i, size in enumerate(specs[0].shape)
        if i >= batch_axes
    ]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.strides[0] or axis.strides[1])):
        if merged and axis.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        elif axis.size > 1:
            merged.append(axis)
    # The densest axis, unless it is too short to fill a warp.
    line = max(merged, key=lambda axis: min(axis.size, WARP), default=Axis(1, (0,) * len(specs)))
    return Walk(
        groups=prod(specs[0].shape[:batch_axes]),
        group_strides=tuple(spec.merged_stride(batch_axes) for spec in specs),
        line=line,
        rest=[axis for axis in merged if axis is not line],
        lanes=team_size(ceil_div(line.size, DEPTH), WARP),
    )
