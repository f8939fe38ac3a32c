"""A transform's options, and its filters, which PyWavelets supplies."""

from typing import NamedTuple

import numpy as np

MOST_TAPS_IN_3D = 60  # with more, no tile fits the shared memory of every GPU

_MOST_ERROR = 1e-8  # of the filters' inner products. PyWavelets' tables are good to about 1e-11.


class Options(NamedTuple):
    filters: tuple[tuple[float, ...], ...]  # of the decomposition: the low one, and the high one
    levels: int
    axes: int  # how many
    is_inverse: bool = False


def filters_of(name: object) -> tuple[tuple[float, ...], ...]:
    try:
        import pywt
    except ImportError as error:
        raise ImportError(
            "wavelet takes its filters from PyWavelets. Install it with: pip install PyWavelets"
        ) from error
    advice = 'Write "haar", or one of the families db, sym and coif, such as "db4".'
    if not isinstance(name, str):
        raise TypeError(f"name must be a wavelet's name, not {type(name).__name__}. {advice}")
    if name not in pywt.wavelist(kind="discrete"):
        raise ValueError(f"name={name!r} is no discrete wavelet of PyWavelets. {advice}")
    filters = np.array(pywt.Wavelet(name).filter_bank[:2])
    taps = filters.shape[1]
    for shift in range(0, taps, 2):
        products = filters[:, shift:] @ filters[:, : taps - shift].T
        expected = 0 if shift else np.eye(2)
        if abs(products - expected).max() > _MOST_ERROR:
            raise ValueError(f"The wavelet {name!r} is not orthogonal. {advice}")
    return tuple(map(tuple, filters.tolist()))
