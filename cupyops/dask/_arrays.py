"""Dask arrays as both ways of running need them: made from inputs, described and cut."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from cupyops.runtime import arrays as interchange
from cupyops.runtime.aliases import Array, ArrayLike, FrontArray
from cupyops.runtime.spec import Spec, dense

DaskArray: TypeAlias = Any  # of NumPy or CuPy chunks


def lazy(name: str, value: ArrayLike) -> DaskArray:
    if not isinstance(value, da.Array):
        stored = hasattr(value, "chunks")  # as a Zarr array is, which must not be read now
        value = da.from_array(value if stored else interchange.as_array(name, value), asarray=False)
    if np.isnan(value.shape).any():
        raise ValueError(f"{name} has chunks of unknown size. Call {name}.compute_chunk_sizes().")
    # A masked chunk is refused here, before any step that would drop its mask.
    meta = interchange.as_array(name, meta_from_array(value))
    return value.map_blocks(partial(interchange.as_array, name), meta=meta)


def empty(meta: Array, shape: tuple[int, ...]) -> DaskArray:
    """Return a result that has no elements, of `meta`'s kind and type."""
    return da.from_array(np.empty_like(meta, shape=shape), asarray=False)


def gathered(array: DaskArray, axis: int, chunks: Sequence[Sequence[range]]) -> DaskArray:
    """Return an array whose chunks along an axis are these runs of indices. Those may overlap, and
    may span many of its own chunks."""
    before = [slice(None)] * axis
    pieces = [array[(*before, slice(run.start, run.stop))] for runs in chunks for run in runs]
    sizes = iter(piece.shape[axis] for piece in pieces)
    lengths = tuple(sum(next(sizes) for _ in runs) for runs in chunks)
    return da.concatenate(pieces, axis).rechunk({axis: lengths}, method="tasks")


def specs_of(arrays: Iterable[FrontArray]) -> list[Spec]:
    return [dense(array.shape, array.dtype.name) for array in arrays]


def chunk_ranges(lengths: Iterable[int]) -> list[range]:
    """Return the indices along an axis of each chunk that is not empty."""
    return [range(*ends) for ends in pairwise([0, *accumulate(filter(None, lengths))])]
