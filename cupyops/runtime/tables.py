"""A bounded cache of constant tables on one GPU, which never waits for that GPU."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from cupyops.runtime.kernel import Table, ceil_div
from cupyops.runtime.streams import using

MOST_BYTES = 128 * 2**20

_MOST_STREAMS = 64
_HOST_TO_DEVICE = 1  # cudaMemcpyHostToDevice
_WAIT_EXTERNAL = 1  # cudaEventWaitExternal


@dataclass
class _Entry:
    memory: Any
    size: int
    uploaded: Any  # an event
    staging: Any  # the pinned source of the upload, until that is known to be done


class TableCache:
    """Tables on the current device. The least recently used go once there are `MOST_BYTES`.

    A table is uploaded on the stream that first needs it, and other streams wait for that. An
    evicted table's memory is held until all the work that was queued on any table is done. A table
    that a CUDA graph has captured stays for good.
    """

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy, self._cuda = cupy, cupy.cuda
        self._pool = cupy.cuda.MemoryPool()
        self._lock = threading.Lock()
        self._entries: OrderedDict[Table, _Entry] = OrderedDict()
        self._captured: dict[int, _Entry] = {}
        self._uploading: deque[_Entry] = deque()
        self._bytes = 0
        # An event for each stream, recorded after its last use of a table. One handle can stand
        # for a different stream in each thread.
        self._last_uses: dict[tuple[int, int], Any] = {}
        # Entries, with the events that they wait for. Each also waits for all that precede it.
        self._evicted: deque[tuple[list[_Entry], list[Any]]] = deque()

    def use(
        self,
        tables: Sequence[Table],
        launch: Callable[[Sequence[int], Sequence[int], int, Sequence[float]], None],
        addresses: Sequence[int],
        stream: int,
        numbers: Sequence[float],
    ) -> None:
        """Call `launch(the tables' addresses, addresses, stream, numbers)`."""
        runtime = self._cuda.runtime
        capturing = bool(stream) and runtime.streamIsCapturing(stream)
        with self._lock:
            tables_at = [self._entry(table, stream, capturing).memory.ptr for table in tables]
            launch(tables_at, addresses, stream, numbers)
            if capturing:
                return
            user = stream, threading.get_ident()
            if user not in self._last_uses:
                self._last_uses[user] = self._cuda.Event(disable_timing=True)
            runtime.eventRecord(self._last_uses[user].ptr, stream)
            if self._bytes > MOST_BYTES or len(self._last_uses) > _MOST_STREAMS:
                self._evict(keep=len(tables))

    def _entry(self, table: Table, stream: int, capturing: bool) -> _Entry:
        entry = self._entries.get(table)
        if entry is None:
            if capturing:
                raise RuntimeError(
                    "This call needs a table that is not on the GPU yet. Make the same call once "
                    "before you capture it in a CUDA graph."
                )
            entry = self._entries[table] = self._upload(table, stream)
            self._bytes += entry.size
            return entry
        self._entries.move_to_end(table)
        if capturing:
            self._captured[entry.memory.ptr] = entry
        if entry.staging is not None:
            if not capturing and entry.uploaded.done:
                entry.staging = None
            else:
                flags = _WAIT_EXTERNAL if capturing else 0
                self._cuda.runtime.streamWaitEvent(stream, entry.uploaded.ptr, flags)
        return entry

    def _upload(self, table: Table, stream: int) -> _Entry:
        self._release()
        content = table.build(*table.arguments)
        # A few sizes, all from one stream's part of the pool, so that freed blocks are reused.
        unit = max(1 << (len(content).bit_length() - 2), 4096)
        size = ceil_div(len(content), unit) * unit
        with using(self._cupy, self._cuda.Stream.null):
            memory = self._pool.malloc(size)
        staging = self._cuda.alloc_pinned_memory(size)
        memoryview(staging).cast("B")[: len(content)] = content
        self._cuda.runtime.memcpyAsync(
            memory.ptr, staging.ptr, len(content), _HOST_TO_DEVICE, stream
        )
        uploaded = self._cuda.Event(disable_timing=True)
        self._cuda.runtime.eventRecord(uploaded.ptr, stream)
        self._uploading.append(_Entry(memory, size, uploaded, staging))
        return self._uploading[-1]

    def _evict(self, keep: int) -> None:
        entries = []
        while self._bytes > MOST_BYTES and len(self._entries) > keep:
            entries.append(self._entries.popitem(last=False)[1])
            self._bytes -= entries[-1].size
        self._evicted.append((entries, list(self._last_uses.values())))
        self._last_uses.clear()
        self._release()

    def _release(self) -> None:
        """Give back the memory that the GPU has finished with."""
        while self._uploading and self._uploading[0].uploaded.done:
            self._uploading.popleft().staging = None
        while self._evicted and all(event.done for event in self._evicted[0][1]):
            self._evicted.popleft()
