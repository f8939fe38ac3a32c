"""Gives a pass's temporary arrays their places, from their lifetimes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from cupyops.runtime.kernel import ceil_div

_ALIGNMENT = 256  # bytes

SCRATCH = "scratch"


class Use(NamedTuple):
    """The arrays of one step. It may write `target` over any of `in_place` that it reads last."""

    arrays: Sequence[Hashable]
    target: Hashable = None
    in_place: Sequence[Hashable] = ()


def plan(
    uses: Sequence[Use], temporaries: Mapping[Hashable, int], outputs: Mapping[Hashable, int]
) -> tuple[dict[Hashable, tuple[Hashable, int]], int]:
    """Return the array and the offset at which each temporary lies, and the bytes of `SCRATCH`.

    Both mappings give sizes in bytes. An output serves as scratch until it is first written.
    """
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
    return places, max(ends, default=0)


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, length in sorted(taken):
        if offset + size <= start:
            break
        offset = max(offset, ceil_div(start + length, _ALIGNMENT) * _ALIGNMENT)
    return offset
