"""A linear graph as an `Operator`, so that every front end can run and differentiate it."""

from collections.abc import Sequence
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np

from cupyops.compiler.graph.pairs import COMPLEX
from cupyops.compiler.program import Program
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.kernel import Limits
from cupyops.runtime.operator import Batch, Operator, Pass, Wrt
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.steps import Linked, Step


class Options(NamedTuple):
    """Names a graph and its direction.

    A registered torch operator takes no objects, so `graph` is the key of a `Pair`.
    """

    graph: str
    is_transposed: bool = False


class Pair:
    """The programs of a linear map between vectors, and of its transpose.

    No cache of plans keeps it alive through its `options`. Where a side `is_complex`, its arrays
    have a complex type, and the programs read them as pairs.
    """

    def __init__(
        self, forward: Program, adjoint: Program, is_complex: Sequence[bool] = (False, False)
    ) -> None:
        self.is_complex = is_complex
        self.programs, self.options = (forward, adjoint), Options(uuid4().hex)
        _PAIRS[self.options.graph] = self

    def holding_options(self) -> Options:
        """Return options that do keep it alive, and that no cache of plans takes."""
        key = _HoldingKey(self.options.graph)
        key.pair = self
        return Options(key)


class _HoldingKey(str):
    pair: Pair
    __hash__ = None  # type: ignore[assignment]


_PAIRS: WeakValueDictionary[str, Pair] = WeakValueDictionary()


def _pair(options: Options) -> Pair:
    return _PAIRS[str(options.graph)]


def _program(options: Options) -> Program:
    return _pair(options).programs[options.is_transposed]


def _forward(inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    """Describe the pass of a graph.

    The input's last axis is a vector, in single or double precision. Its others are a batch.
    """
    (x,), size = inputs, _program(options).sizes[1]
    dtype, sides = np.finfo(x.dtype).dtype.name, _pair(options).is_complex
    gives_complex = sides[0] if options.is_transposed else sides[1]
    result = (
        dense((*x.shape[:-1], size // 2), COMPLEX[dtype])
        if gives_complex
        else dense((*x.shape[:-1], size), dtype)
    )

    def on_cpu(array: np.ndarray) -> list[np.ndarray]:
        rows = np.ascontiguousarray(array).reshape(-1, array.shape[-1]).view(dtype)
        parts = (
            _program(options)(None, dtype, [rows], batch=len(rows)) if len(rows) else [rows.ravel()]
        )
        return [parts[0].view(result.dtype).reshape(result.shape)]

    @cache
    def scratch() -> tuple[Spec, ...]:
        rows = int(prod(x.shape[:-1]))
        return _program(options).lowered(dtype, rows).step.scratch() if rows else ()

    def steps(limits: Limits) -> list[Step]:
        rows, room = int(prod(x.shape[:-1])), sum(spec.size for spec in scratch())
        load = partial(partial, _launch, options, dtype, rows, room)
        return [Linked(load, (0, 1, 2) if scratch() else (0, 1))] if rows else []

    return Pass((result,), scratch, on_cpu, steps, batches=[Batch(x, len(x.shape) - 1)])


def _launch(options: Options, dtype: str, rows: int, room: int, device: Gpu, *call: Any) -> None:
    """Look the binding up at each call, so that even a compiled caller sees a replaced array."""
    binding = _program(options).on(device, dtype, rows)
    if binding.scratch_bytes > room:
        raise RuntimeError(f"This operator was planned for another GPU. Make {device} current.")
    binding.launch(*call)


def _transpose(shape: tuple[int, ...], options: Options) -> Options:
    return Options(options.graph, not options.is_transposed)


GRAPH = Operator(
    "linear_operator",
    ("x",),
    Options,
    _forward,
    None,
    transpose=_transpose,
    needs_dense=True,
    owner=_pair,
)
