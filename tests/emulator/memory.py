"""The emulated device's memory: poisoned arrays between guard bands and unmapped pages."""

import ctypes
import mmap

import numpy as np

POISON = 0xFF
_FENCE = 1 << 20

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Mapping(mmap.mmap):
    """Marks memory as the emulator's."""


class Allocation:
    """`size` poisoned bytes that end as near to an unmapped page as `alignment` allows."""

    def __init__(self, size, alignment):
        inner = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        everything = np.ndarray(inner + 2 * _FENCE, np.uint8, _Mapping(-1, inner + 2 * _FENCE))
        for fence in (everything[:_FENCE], everything[-_FENCE:]):
            assert _libc.mprotect(fence.ctypes.data, _FENCE, 0) == 0
        mapped = everything[_FENCE:-_FENCE]
        mapped[:] = POISON
        start = (inner - size) // alignment * alignment
        self.bytes = mapped[start : start + size]
        self._bands = (mapped[:start], mapped[start + size :])

    def array(self, shape, dtype, strides=None):
        return np.ndarray(shape, dtype, self.bytes, strides=strides)

    def intact(self):
        return all((band == POISON).all() for band in self._bands)


def is_emulated(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Mapping)
