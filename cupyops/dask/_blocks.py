"""Runs a linear operator whose every output depends on the whole input, a block at a time."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from cupyops.dask._arrays import DaskArray, chunk_ranges, empty, lazy, specs_of
from cupyops.runtime import checks, dispatch
from cupyops.runtime.aliases import AnyOptions, Array, ArrayLike, PublicFunction
from cupyops.runtime.functions import OPERATORS
from cupyops.runtime.operator import Operator
from cupyops.runtime.spec import numpy_dtype, working_type


def call(
    function: PublicFunction, operator: Operator, inputs: Sequence[ArrayLike], options: AnyOptions
) -> DaskArray:
    """Return the lazy result of a linear operator.

    The input's first axis after the batch keeps its chunks, and the result's gets as many. Each of
    those is a sum over the input's.
    """
    source = lazy(operator.inputs[0], inputs[0])
    (spec,) = specs_of([source])
    step = operator.forward([spec], options, ())
    checks.warn(*step.doubts)
    result, axis = step.outputs[0], step.batches[0].axes
    meta = meta_from_array(source, dtype=numpy_dtype(result.dtype))
    if result.size == 0:
        return empty(meta, result.shape)

    lengths = tuple(filter(None, source.chunks[axis]))
    source = source.rechunk(
        (*source.chunks[:axis], lengths, *source.shape[axis + 1 :]), method="tasks"
    )
    count = min(len(lengths), result.shape[axis])
    ends = [result.shape[axis] * i // count for i in range(count + 1)]
    targets = [range(*each) for each in pairwise(ends)]
    # One more axis, which runs over the result's chunks, stands before the input's.
    pairs = source[(*[slice(None)] * axis, None)]
    pairs = da.concatenate([pairs] * count, axis)
    real = working_type(spec)
    products = da.map_blocks(
        partial(_product, function, options, axis, chunk_ranges(lengths), targets, real),
        pairs,
        chunks=(
            *source.chunks[:axis],
            tuple(map(len, targets)),
            (1,) * len(lengths),
            *[(n,) for n in result.shape[axis + 1 :]],
        ),
        meta=meta_from_array(pairs, dtype=real),
        token=operator.name,
    )
    return products.sum(axis + 1).astype(meta.dtype)


def _product(
    function: PublicFunction,
    options: AnyOptions,
    axis: int,
    sources: Sequence[range],
    targets: Sequence[range],
    real: str,
    chunk: Array,
    block_id: tuple[int, ...],
) -> Array:
    """Return one block times its chunk, in the working type so that the sum loses no digits."""
    operator = OPERATORS[function]
    assert operator.block
    options = operator.block(options, sources[block_id[axis + 1]], targets[block_id[axis]])
    product = dispatch.call(operator, [chunk.squeeze(axis).astype(real, copy=False)], options)
    return np.expand_dims(product, axis + 1)
