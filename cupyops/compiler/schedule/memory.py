"""Gives a pass's temporary arrays their places, from their lifetimes."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from cupyops.runtime.kernel import ceil_div

_ALIGNMENT = 256  # bytes

SCRATCH = "scratch"

Sizes = Mapping[Hashable, int]  # of arrays, in bytes


class Use(NamedTuple):
    """The arrays of one step. It may write `target` over any of `in_place` that it reads last."""

    arrays: Sequence[Hashable]
    target: Hashable = None
    in_place: Sequence[Hashable] = ()


class Plan(NamedTuple):
    order: Sequence[int]  # of the steps
    places: dict[Hashable, tuple[Hashable, int]]  # the array in which each lies, and the offset
    scratch_bytes: int


def plan(uses: Sequence[Use], temporaries: Sizes, outputs: Sizes) -> Plan:
    """Return the places of the arrays. The steps keep their order unless another saves memory."""
    best = _plan_in_order(uses, given := [*range(len(uses))], temporaries, outputs)
    if best.scratch_bytes and (order := _eager_order(uses)) != given:
        eager = _plan_in_order(uses, order, temporaries, outputs)
        return min(best, eager, key=attrgetter("scratch_bytes"))
    return best


def _plan_in_order(
    uses: Sequence[Use], order: Sequence[int], temporaries: Sizes, outputs: Sizes
) -> Plan:
    """Place the arrays for one order. An output serves as scratch until it is first written."""
    uses = [uses[step] for step in order]
    sizes = {**temporaries, **outputs}
    first: dict[Hashable, int] = {}
    last: dict[Hashable, int] = {}
    for step, use in enumerate(uses):
        for array in use.arrays:
            first.setdefault(array, step)
            last[array] = step
    heirs = {}  # the array that each is overwritten by, which then stands for both
    for step, (_, target, in_place) in enumerate(uses):
        for array in in_place:
            if array in temporaries and last[array] == step and sizes[array] == sizes[target]:
                heirs[array], first[target] = target, first[array]
                break

    places: dict[Hashable, tuple[Hashable, int]] = {each: (each, 0) for each in outputs}
    placed: list[Hashable] = []
    areas = {a: sizes[a] * (last[a] + 1 - first[a]) for a in temporaries if a not in heirs}
    for array in sorted(areas, key=lambda a: (-areas[a], -first[a])):
        alive = [a for a in placed if first[a] <= last[array] and first[array] <= last[a]]
        for host in (*[each for each in outputs if last[array] < first[each]], SCRATCH):
            taken = [(places[a][1], sizes[a]) for a in alive if places[a][0] == host]
            places[array] = host, (offset := _first_gap(taken, sizes[array]))
            if host == SCRATCH or offset + sizes[array] <= sizes[host]:
                break
        placed.append(array)
    for array in reversed(heirs):
        places[array] = places[heirs[array]]
    ends = [offset + sizes[array] for array, (host, offset) in places.items() if host == SCRATCH]
    return Plan(order, places, max(ends, default=0))


def _eager_order(uses: Sequence[Use]) -> list[int]:
    """Return an order of the steps in which each of several that fill one array comes as soon as
    its inputs are there. It lets go of those before the inputs of the next are made."""
    writers = Counter(use.target for use in uses)
    turns: list[tuple[int, int]] = []
    written: dict[Hashable, int] = {}
    for step, (arrays, target, _) in enumerate(uses):
        is_piece = writers[target] > 1
        written[target] = max(written.get(a, -1) for a in arrays) if is_piece else step
        turns.append((written[target], step))
    return [step for _, step in sorted(turns)]


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, length in sorted(taken):
        if offset + size <= start:
            break
        offset = max(offset, ceil_div(start + length, _ALIGNMENT) * _ALIGNMENT)
    return offset
