"""Equal buffers that are made when first needed and then reused: touching fresh memory is slower than the drive."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from deltafin import host
from deltafin.storage.reads import Priority, Read, ReadQueue

if TYPE_CHECKING:  # the doctor imports this without torch
    from deltafin.kernels.backend import Backend


class Slots:
    """Each is lent to one `Read` at a time."""

    def __init__(self, backend: "Backend", slot_bytes: int) -> None:
        self._backend = backend
        self._slot_bytes = slot_bytes
        self._most_slabs = host.most_mappings() // 8  # each takes up to three mappings
        self._limit = 0
        self._made = 0
        self._has_slabs = False
        self._free: list[np.ndarray] = []
        self._released: list[Read] = []  # whose buffers may still be written

    @property
    def available(self) -> bool:
        self._reclaim()
        return bool(self._free) or self._made < self._limit

    @property
    def lent(self) -> int:
        self._reclaim()
        return self._made - len(self._free)

    def read(self, queue: ReadQueue, priority: Priority, fill: Callable[[Read], np.ndarray]) -> Read:
        """Start a read into a slot. If none is available, one is made beyond the limit."""
        self._reclaim()
        if not self._free:
            self._grow()
        read = Read(self._free.pop(), fill, self._take_back)
        try:
            queue.put(read, priority)
        except BaseException:
            read.release()
            raise
        return read

    def resize(self, limit: int) -> None:
        """Slots beyond the limit go back to the system as they come free."""
        self._limit = limit
        while self._free and self._made > limit:
            slot = self._free.pop()
            self._made -= 1
            if self._has_slabs:
                host.release_pages(slot)  # the rest of its slab may stay in use

    def _grow(self) -> None:
        """One slot, or a slab of several where so many are allowed that the system would run out of mappings."""
        count = max(1, min(math.ceil(self._limit / self._most_slabs), self._limit - self._made))
        slab = self._backend.host_buffer(count * self._slot_bytes)
        self._free += np.split(slab, count) if count > 1 else [slab]
        self._made += count
        self._has_slabs |= count > 1

    def _take_back(self, read: Read) -> None:
        self._released.append(read)
        self._backend.finish_reading()
        self._reclaim()

    def _reclaim(self) -> None:
        for read in [read for read in self._released if read.future.done()]:
            self._released.remove(read)
            self._free.append(read.buffer)
            self.resize(self._limit)
