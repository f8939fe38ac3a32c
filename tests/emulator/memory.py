"""The emulated device's memory: poisoned arrays between guard bands and unmapped pages."""

import ctypes
import mmap

import numpy as np

POISON = 0xFF
_FENCE = 1 << 20

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Mapping(mmap.mmap):
    """Marks memory as the emulator's. The array lies at `span`, between guard bands."""

    @property
    def bytes(self):
        return np.ndarray(len(self), np.uint8, self)[self.span]

    def holds(self, address):
        return self.address <= address < self.address + len(self)

    def intact(self):
        everything = np.ndarray(len(self), np.uint8, self)
        bands = everything[_FENCE : self.span.start], everything[self.span.stop : -_FENCE]
        return all((band == POISON).all() for band in bands)


class Allocation:
    """`size` poisoned bytes that end as near to an unmapped page as `alignment` allows."""

    def __init__(self, size, alignment):
        inner = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        self.mapping = _Mapping(-1, inner + 2 * _FENCE)
        everything = np.ndarray(inner + 2 * _FENCE, np.uint8, self.mapping)
        for fence in (everything[:_FENCE], everything[-_FENCE:]):
            assert _libc.mprotect(fence.ctypes.data, _FENCE, 0) == 0
        everything[_FENCE:-_FENCE] = POISON
        start = _FENCE + (inner - size) // alignment * alignment
        self.mapping.address, self.mapping.span = everything.ctypes.data, slice(start, start + size)
        self.bytes = everything[self.mapping.span]

    def array(self, shape, dtype, strides=None):
        return np.ndarray(shape, dtype, self.bytes, strides=strides)


def is_emulated(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Mapping)
