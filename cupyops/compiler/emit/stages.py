"""Orders a pixel's formulas into stages, between which a block's threads swap values."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cupyops.compiler.emit.indices import Var
from cupyops.compiler.emit.ir import (
    Box,
    Kept,
    Load,
    Neighbour,
    Select,
    Store,
    Value,
    in_order,
    operands,
)
from cupyops.compiler.emit.sizes import Shape

# What comes before stage 0, and only once: values that all pixels share, then each pixel's own.
COMMON, FIXED = -2, -1


class Formulas(NamedTuple):
    """What one pixel computes. Equal values are one object, and an axis of 1 has no coordinate."""

    coordinates: tuple[Var, ...]
    stores: dict[Store, Value]
    summands: list[tuple[int, Value]]  # each with the number of its sum
    state: dict[Value, Store]  # the loads of the state, each with where its next value is stored
    names: dict[Value, str]
    safe: Box  # the coordinates at which no border counts


class Stages:
    """The stage in which each value of the formulas is computed.

    A result, and a value that neighbours read, is computed as early as it can be. Any other
    waits for its first use, so that few are held from one stage to the next.

    If the stages `repeat`, the stores of one turn are the state of the next. The values that are
    `lasting` are further results, which are needed once the turn has ended.
    """

    def __init__(self, formulas: Formulas, repeat: bool, lasting: Collection[Value] = ()) -> None:
        self.formulas, self.repeat = formulas, repeat
        results = [*formulas.stores.values(), *[value for _, value in formulas.summands], *lasting]
        self._lasting = set(results if repeat else lasting)
        self.results, self.values = set(results), in_order(results, operands)
        self.users: dict[Value, list[Value]] = defaultdict(list)
        self.offsets: dict[Value, set[Shape]] = {}  # at which each shared value is read
        self.stage: dict[Value, int] = {}
        for value in self.values:
            self.stage[value] = self._earliest(value)
            for operand in operands(value):
                self.users[operand].append(value)
            if isinstance(value, Neighbour):
                self.offsets.setdefault(value.value, set()).add(value.offset)
        for value in reversed(self.values):
            if self.stage[value] >= 0 and value not in self.results and value not in self.offsets:
                self.stage[value] = min(self.stage[user] for user in self.users[value])
        self.count = max(0, *self.stage.values()) + 1

    def _earliest(self, value: Value) -> int:
        if isinstance(value, Load):
            # A border's weights are read anew, since registers could not hold every pixel's.
            own = 0 if value.place.offset.derived else FIXED
            return own if value.variables else COMMON
        stages = [0 if v in self.formulas.state else self.stage[v] for v in operands(value)]
        if isinstance(value, Neighbour):
            return max(*stages, 0) + 1
        return max([0 if isinstance(value, Select | Kept) else COMMON, *stages])

    def of(self, stage: int) -> list[Value]:
        return [value for value in self.values if self.stage[value] == stage]

    def last_use(self, value: Value) -> int:
        uses = [self.stage[user] for user in self.users[value]]
        if value in self.results:
            uses.append(self.count if value in self._lasting else max(self.stage[value], 0))
        return max(uses)

    def is_held(self, value: Value) -> bool:
        """Return whether a later stage needs a value."""
        return self.last_use(value) > self.stage[value]

    @cached_property
    def most_held(self) -> int:
        """The values that a pixel holds at once."""
        spans = []
        for value in filter(self.is_held, self.values):
            lasts = self.repeat and self.stage[value] == FIXED and value not in self.formulas.state
            if self.stage[value] != COMMON:
                spans.append(
                    range(self.stage[value], self.count if lasts else self.last_use(value))
                )
        return max(sum(stage in span for span in spans) for stage in range(FIXED, self.count))

    @cached_property
    def reach(self) -> tuple[Shape, Shape]:
        """How far before and after its pixel a result depends on others, on each axis."""
        nowhere = np.zeros((2, len(self.formulas.coordinates)), int)
        reach: dict[Value, np.ndarray] = {}
        for value in self.values:
            shift = np.outer([-1, 1], value.offset) if isinstance(value, Neighbour) else 0
            reach[value] = np.max([nowhere, *[reach[v] + shift for v in operands(value)]], 0)
        before, after = np.max([reach[value] for value in self.results], 0).tolist()
        return tuple(before), tuple(after)

    @property
    def ends_with_barrier(self) -> bool:
        """Whether the next turn's first stage overwrites what this turn's last one reads."""
        last = [value for value in self.of(self.count - 1) if isinstance(value, Neighbour)]
        return self.repeat and any(self.stage[each.value] <= 0 for each in last)
