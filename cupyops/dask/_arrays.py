"""Whatever a user passes, as a Dask array."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from cupyops.runtime import arrays as interchange


def lazy(name: str, value: Any) -> Any:
    if not isinstance(value, da.Array):
        stored = hasattr(value, "chunks")  # as a Zarr array is, which must not be read now
        value = da.from_array(value if stored else interchange.as_array(name, value), asarray=False)
    if np.isnan(value.shape).any():
        raise ValueError(f"{name} has chunks of unknown size. Call {name}.compute_chunk_sizes().")
    # A masked chunk is refused here, before any step that would drop its mask.
    meta = interchange.as_array(name, meta_from_array(value))
    return value.map_blocks(partial(interchange.as_array, name), meta=meta)
