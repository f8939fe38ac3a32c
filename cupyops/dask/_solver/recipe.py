"""A problem as plain data, from which any worker can build it in a window's shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.dask._arrays import lazy
from cupyops.dask._solver.grid import Extent
from cupyops.dask._solver.links import arguments_of, item_of
from cupyops.dask._solver.locality import Locality, lazy_of
from cupyops.proximal import steps
from cupyops.proximal.arrays import outward
from cupyops.proximal.expression import (
    Call,
    Coefficient,
    Constant,
    Hidden,
    LinOp,
    Variable,
    as_coefficient,
    holds_complex,
    node_of,
    origin_of,
)
from cupyops.proximal.functions.base import ProxFn, parameters_of
from cupyops.proximal.numpy_like import expanded_index
from cupyops.proximal.solvers.model import Model
from cupyops.runtime import checks
from cupyops.runtime.aliases import Array

_LARGE = 2**22  # elements, which is more than a kernel has


class Recipe(NamedTuple):
    """A problem as plain data.

    The `calls` refer to earlier steps by number. The first steps are the `variables`, the data that
    is cut, the arrays that are `whole`, and the `shapes`.
    """

    variables: list[tuple[Extent, bool, bool]]  # with whether each is complex, and hidden
    data: list[Extent]
    whole: list[tuple[np.ndarray, bool]]  # on the host, with whether each was a `Constant`
    shapes: list[Extent]
    calls: list[Call]
    functions: list[tuple[type[ProxFn], Any, dict[str, Any]]]
    blocks: list[Extent]  # of each variable and then each term, as their nodes are

    def built(
        self, shape_of: Callable[[Extent], Shape], data: Sequence[Array]
    ) -> tuple[list[ProxFn], list[Constant]]:
        """Return the problem's terms, and a `Constant` for each of those arrays."""
        variables = [
            (Hidden if is_hidden else Variable)(shape_of(extent), complex=is_complex)
            for extent, is_complex, is_hidden in self.variables
        ]
        constants = [*map(Constant, data)]
        whole = [Constant(array) if is_constant else array for array, is_constant in self.whole]
        first = [*variables, *constants, *whole, *map(shape_of, self.shapes)]
        results = steps.results_of(self.calls, first)
        functions = [
            kind(
                steps.resolved(x, results),
                **{k: steps.resolved(a, results) for k, a in rest.items()},
            )
            for kind, x, rest in self.functions
        ]
        return functions, constants


def written(model: Model, locality: Locality) -> tuple[Recipe, list[Array], list[Array]]:
    """Return a problem's recipe, a Dask array for each of its data, and its whole arrays."""
    extent, functions = locality.extent, [term.fn for term in model.terms]
    parts = [item for item in locality.items if isinstance(item, LinOp) and origin_of(item).call]
    arrays = [item for item in locality.items if isinstance(item, Constant | Coefficient)]
    data = [each for each in arrays if any(extent(each).lines)]
    whole = [each for each in arrays if each not in data]
    repeats = [part for part in parts if origin_of(part).call[0] == "broadcast_to"]
    order = *model.variables, *data, *whole, *[("shape", part) for part in repeats], *parts
    numbers: dict[Any, int] = {each: i for i, each in enumerate(order)}
    arguments = [each for part in parts for each in arguments_of(part)]
    arguments += [each for fn in functions for each in parameters_of(fn).coefficients]
    numbers |= {each: numbers[item_of(each)] for each in arguments}

    def call_of(part: LinOp) -> Call:
        call = tuple(steps.plain(each, numbers) for each in origin_of(part).call)
        if part in repeats:
            return *call[:2], {"step": numbers["shape", part]}
        if call[0] == "indexed":
            return *call[:2], _from_the_ends(call[2], extent(origin_of(part).call[1]))
        return call

    def arguments_for(fn: ProxFn) -> dict[str, Any]:
        given = {name: steps.plain(each, numbers) for name, each in parameters_of(fn).given.items()}
        return {**fn.__getstate__()["arguments"], **given}

    blocks = [*model.variables, *[fn.lin_op for fn in functions]]
    recipe = Recipe(
        [(extent(v), holds_complex(v), isinstance(v, Hidden)) for v in model.variables],
        [*map(extent, data)],
        [(_on_host(each), isinstance(each, Constant)) for each in whole],
        [*map(extent, repeats)],
        [*map(call_of, parts)],
        [(type(fn), steps.plain(fn.lin_op, numbers), arguments_for(fn)) for fn in functions],
        [extent(block)._replace(shape=node_of(block).shape) for block in blocks],
    )
    return recipe, [*map(_in_chunks, data)], [_coefficient(each).array for each in whole]


def _coefficient(item: Constant | Coefficient) -> Coefficient:
    return as_coefficient(item) if isinstance(item, Constant) else item


def _on_host(item: Constant | Coefficient) -> Array:
    coefficient, array = _coefficient(item), lazy_of(item)
    if array is not None and array.npartitions > 1 and array.size > _LARGE:
        checks.warn(
            f"The Dask array {coefficient} is loaded whole, since no local operator leads from "
            "its chunks to a variable."
        )
    return outward(coefficient.leaf.host_array, coefficient.is_complex)


def _in_chunks(item: Constant | Coefficient) -> Array:
    array, coefficient = lazy_of(item), _coefficient(item)
    return lazy(coefficient.name, coefficient.array if array is None else array)


def _from_the_ends(key: tuple[Any, ...], extent: Extent) -> tuple[Any, ...]:
    """Return an index whose slices along the cuts mean the same for an array of any length."""
    lengths = {line.axis: line.length for line in extent.lines if line}
    parts, axis = [], 0
    for part in expanded_index(key, extent.shape):
        if part is not None and axis in lengths:
            run = range(lengths[axis])[part]
            part = slice(run.start, run[-1] + 1 - lengths[axis] or None, run.step)
        parts.append(part)
        if part is not None:
            axis += 1
    return (*parts,)
