"""Finds the axes along which a problem is cut, and refuses what is not local along them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from math import lcm
from typing import NoReturn

from cupyops.compiler.emit.ir import in_order
from cupyops.dask._arrays import chunk_ranges
from cupyops.dask._solver.grid import Cut, Extent, Grid, Line
from cupyops.dask._solver.links import (
    RULES,
    Item,
    Link,
    arguments_of,
    broadcast,
    item_of,
    links_of,
    name_of,
)
from cupyops.proximal.expression import Constant, LinOp, Variable, node_of
from cupyops.proximal.functions.base import ProxFn, groups_of, parameters_of
from cupyops.proximal.functions.builtin import is_builtin
from cupyops.proximal.solvers.model import Model
from cupyops.runtime.aliases import Array

Axis = tuple[Item, int]

_SHORT = 4  # An axis of up to this length, such as the colours, is never cut.


class Locality:
    """The axes that links join are one axis of the volume. It is cut as the Dask array that has
    most chunks along it is. `items` has all expressions and arrays, each after its operands."""

    def __init__(self, model: Model) -> None:
        self._functions = functions = [term.fn for term in model.terms]
        roots = [item_of(each) for fn in functions for each in _arguments(fn)]
        self.items: list[Item] = in_order(roots, lambda i: [*map(item_of, arguments_of(i))])
        self._links = {item: links_of(item) for item in self.items}
        self._joined: dict[Axis, list[tuple[Axis, Fraction, Item]]] = defaultdict(list)
        for result, links in self._all_links():
            for link in links:
                read, made = (link.operand, link.source), (result, link.axis)
                self._joined[read].append((made, Fraction(link.step), result))
                self._joined[made].append((read, Fraction(1, link.step), result))
        self._check_kinds()

        cuts: list[Cut] = []
        self._lines: list[dict[Item, Line]] = []
        seen: set[Axis] = set()
        for axis in ((v, a) for v in model.variables for a, n in enumerate(v.shape) if n > _SHORT):
            if axis not in seen:
                steps = self._steps_from(axis)
                seen.update(steps)
                if len(edges := _edges(axis, steps)) > 2:
                    self._lines.append(self._checked_lines(axis, steps, model.variables))
                    cuts.append(self._cut(edges, self._lines[-1]))
        self.grid = Grid((*cuts,))

    def extent(self, item: Item) -> Extent:
        return Extent(item.shape, tuple(lines.get(item) for lines in self._lines))

    def _all_links(self) -> Iterator[tuple[Item, Sequence[Link]]]:
        """Yield each result with its links. A function's parameters count as its expression's."""
        yield from self._links.items()
        for fn in self._functions:
            for parameter in parameters_of(fn).coefficients:
                yield fn.lin_op, [*broadcast(item_of(parameter), fn.lin_op.shape)]

    def _check_kinds(self) -> None:
        for fn in self._functions:
            if not is_builtin(fn):
                raise ValueError(
                    f"{fn!r} has a step in Python, which may not be local. Only built-in "
                    "functions run in chunks."
                )
        for item in self.items:
            if _has_variable(item) and name_of(item) not in ("", *RULES):
                raise ValueError(
                    f"{item!r} is not local, so it cannot run in chunks. Those take stencils, "
                    "such as conv and grad, and what works element by element."
                )

    def _steps_from(self, first: Axis) -> dict[Axis, int]:
        """Return all the axes that are joined to one, each with the points between its elements."""
        steps, waiting = {first: Fraction(1)}, [first]
        for axis in waiting:
            for other, factor, _ in self._joined[axis]:
                if other not in steps:
                    steps[other] = steps[axis] * factor
                    waiting.append(other)
        finest = lcm(*[step.denominator for step in steps.values()])
        return {axis: int(step * finest) for axis, step in steps.items()}

    def _checked_lines(
        self, first: Axis, steps: dict[Axis, int], variables: Sequence[Variable]
    ) -> dict[Item, Line]:
        def refuse(culprit: object) -> NoReturn:
            raise ValueError(
                f"{culprit!r} is not local along axis {first[1]} of {first[0]!r}, which is cut "
                "into chunks. Rechunk the Dask arrays so that this axis is whole."
            )

        lines = {item: Line(a, item.shape[a], step) for (item, a), step in steps.items()}
        if len(lines) < len(steps):  # An array has it twice, so two axes have been swapped.
            swaps = [i for i in lines if any(k.source != k.axis for k in self._links[i])]
            refuse(swaps[0] if swaps else first[0])
        for axis, step in steps.items():
            for other, factor, result in self._joined[axis]:
                if steps[other] != step * factor:
                    refuse(result)
        for item, links in self._links.items():
            operands = {*map(item_of, arguments_of(item))}
            linked = {(link.operand, link.source) for link in links}
            if any(o in lines and (o, lines[o].axis) not in linked for o in operands):
                refuse(item)
            is_repeated = not _has_variable(item) and name_of(item) == "broadcast_to"
            is_made = item in lines and all(link.axis != lines[item].axis for link in links)
            if operands and is_made and not is_repeated:
                refuse(item)
        for fn in self._functions:
            if fn.lin_op in lines and lines[fn.lin_op].axis in groups_of(fn):
                refuse(fn)
        if apart := [v for v in variables if v not in lines]:
            raise ValueError(
                f"No term ties {apart[0]!r} to axis {first[1]} of {first[0]!r}, which is cut into "
                "chunks. Solve for the two in separate problems."
            )
        return lines

    def _cut(self, edges: tuple[int, ...], lines: dict[Item, Line]) -> Cut:
        """Return the cut of one axis, with the reach of an iteration along it.

        An iteration goes through an operator and its adjoint. So it reaches as far as from the
        first to the last of the points that any element depends on.
        """
        lows, highs, margins = (dict.fromkeys(lines, 0) for _ in range(3))
        wraps = False
        for item in filter(lines.__contains__, self.items):
            for link in (each for each in self._links[item] if each.axis == lines[item].axis):
                operand, (_, length, step) = link.operand, lines[link.operand]
                # An array that is longer or shorter than the volume has another period.
                slip = abs(length * step - edges[-1]) if link.wraps else 0
                lows[item] = min(lows[item], lows[operand] + link.low * step - slip)
                highs[item] = max(highs[item], highs[operand] + link.high * step + slip)
                margins[item] = max(margins[item], margins[operand] + link.margin * step)
                wraps |= link.wraps
        reach = max(highs.values()) - min(lows.values())
        unit = lcm(*[line.step for line in lines.values()])
        return Cut(edges, reach, max(margins.values()) + unit - 1, unit, wraps)


def lazy_of(item: Item) -> Array:
    """Return its Dask array, if it is one."""
    return item.value if isinstance(item, Constant) and node_of(item).lazy else None


def _arguments(fn: ProxFn) -> list[Item]:
    return [fn.lin_op, *parameters_of(fn).coefficients]


def _has_variable(item: Item) -> bool:
    return isinstance(item, LinOp) and bool(item.variables())


def _edges(first: Axis, steps: dict[Axis, int]) -> tuple[int, ...]:
    """Return the points at which the chunks begin, and the end of a variable's axis."""
    end, starts = first[0].shape[first[1]] * steps[first], {0}
    for (item, axis), step in steps.items():
        if (array := lazy_of(item)) is not None:
            own = {step * r.start for r in chunk_ranges(array.chunks[axis]) if step * r.start < end}
            starts = max(starts, own, key=len)
    return (*sorted(starts), end)
