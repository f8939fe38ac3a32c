"""The mode-seeking loss's launch plans; see kernels_cu/mode_seeking/distance.cu."""

from collections.abc import Sequence

from cupyops.ops.mode_seeking.call import ModeSeekingCall, pairs_in
from cupyops.ops.reduction import team_size
from cupyops.ops.walk import DEPTH, Walk, most_partials, walk_of
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits
from cupyops.runtime.operator import Wrt
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.structs import of_type, struct
from cupyops.runtime.symbols import most

_FINISH_THREADS = 1024


def scratch(call: ModeSeekingCall) -> tuple[Spec, ...]:
    """Return the forward pass's partial sums, for the images and for the latents."""
    return (dense((most_partials(call.result.size * call.groups),), "float64"),) * 2


def forward(call: ModeSeekingCall, wrt: Wrt, limits: Limits) -> list[Launch]:
    """Return the launches on (*inputs, result, *saved, *scratch)."""
    partials = 5 + len(call.saved(wrt))
    signs = {pair: at for at, pair in enumerate(pairs_in(wrt), 6)}
    launches, counts = [], []
    for pair in (0, 1):
        a, b = call.inputs[2 * pair : 2 * pair + 2]
        walk = walk_of((a, b, call.signs(pair) if pair in signs else a), call.batch_axes)
        teams = walk.summing_teams
        pointers = (2 * pair, 2 * pair + 1, signs.get(pair), partials + pair, None, None)
        launches.append(_launch(call, pair, walk, teams, (0, 0, 0), pointers))
        counts.append(teams)

    parameters = struct(
        **of_type("int64", groups=call.groups, counts=tuple(counts)),
        **of_type("float64", sizes=tuple(call.inputs[i].single.size for i in (0, 2)), eps=call.eps),
        **of_type(
            "int32",
            lanes=team_size(most(*counts) // DEPTH, _FINISH_THREADS),
            per_sample=call.per_sample,
        ),
    )
    kernel = Kernel.of("mode_seeking", Real=call.result.dtype)
    arrays = (partials, partials + 1, 4, 5 if wrt else None)
    calls = call.result.size
    return [*launches, Launch(kernel, calls, _FINISH_THREADS, WARP * 8, parameters, arrays)]


def backward(
    call: ModeSeekingCall, wrt: Wrt, arrays: Sequence[Spec], limits: Limits
) -> list[Launch]:
    """Return the launches on `arrays`, which are (*inputs, upstream, slopes, *signs,
    *gradients)."""
    slopes, upstream_stride = arrays[5], arrays[4].merged_stride(call.stacked)
    gradients = {i: at for at, i in enumerate(wrt, len(arrays) - len(wrt))}
    launches = []
    for signs, pair in enumerate(pairs_in(wrt), 6):
        outputs = [gradients.get(i) for i in (2 * pair, 2 * pair + 1)]
        specs = [arrays[signs if at is None else at] for at in (*outputs, signs)]
        walk = walk_of(specs, call.batch_axes)
        group_stride = slopes.merged_stride(call.stacked + 1)
        slopes_at = pair * slopes.strides[-1], group_stride, upstream_stride
        pointers = (*outputs, signs, None, 4, 5)
        launches.append(_launch(call, pair, walk, walk.pieces, slopes_at, pointers))
    return launches


def _launch(
    call: ModeSeekingCall,
    pair: int,
    walk: Walk,
    teams: int,
    slopes_at: tuple[int, int, int],
    pointers: tuple[int | None, ...],
) -> Launch:
    """Plan distance.cu for one pair.

    `teams` counts those of one group. `slopes_at` has the first slope's offset, and the strides of
    the slopes and of the upstream gradient.
    """
    signs, partials = pointers[2:4]
    kernel = Kernel.of(
        "distance",
        A=call.inputs[2 * pair].dtype,
        B=call.inputs[2 * pair + 1].dtype,
        Real=call.result.dtype,
        BACKWARD=partials is None,
        SAVES=None not in (signs, partials),
    )
    members = of_type(
        "int64",
        groups_per_call=call.groups,
        first_slope=slopes_at[0],
        slope_stride=slopes_at[1],
        upstream_stride=slopes_at[2],
    )
    return walk.launch(kernel, teams, pointers, **members)
