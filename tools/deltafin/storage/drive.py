"""What the spine loader and the expert cache share: one reader, its threads, one meter and one way to wait."""

import concurrent.futures
from collections.abc import Callable, Collection

import numpy as np

from deltafin.checkpoint.weights import Span, Weights
from deltafin.errors import Cancelled
from deltafin.kernels.native import Library
from deltafin.storage.meter import Meter
from deltafin.storage.reader import Reader
from deltafin.storage.reads import Priority, Read, ReadQueue
from deltafin.storage.slots import Slots

READER_THREADS = 8
DOWNLOAD_THREADS = 16
POLL_S = 0.1  # how soon a wait notices that it is in vain


class Drive:
    """A wait raises Cancelled once `abandoned()` says that nobody wants the running pass any more."""

    def __init__(self, weights: Weights, library: Library, meter: Meter, abandoned: Callable[[], bool]) -> None:
        self.weights = weights
        self.library = library
        self.meter = meter
        self.reader = Reader(library.crc32c, weights.repair)
        self.abandoned = abandoned
        self._reads = ReadQueue(READER_THREADS, "deltafin-read")
        self._downloads = ReadQueue(DOWNLOAD_THREADS, "deltafin-fetch")

    def read(self, span: Span, slots: Slots, priority: Priority) -> Read:
        return slots.read(self._reads, priority, lambda read: self.reader.read(span, read.buffer))

    def promote(self, read: Read) -> None:
        """A prefetch has turned out to be needed."""
        self._reads.put(read, Priority.EXPERT)

    def download(self, layer: int, expert: int, nbytes: int, slots: Slots) -> Read:
        def fill(read: Read) -> np.ndarray:
            self.weights.fetch_expert(layer, expert, read.buffer[:nbytes].data, read.released)
            return read.buffer[:nbytes]

        return slots.read(self._downloads, Priority.EXPERT, fill)

    def wait_any(self, reads: Collection[Read]) -> None:
        futures = [read.future for read in reads]
        while not any(future.done() for future in futures):
            if self.abandoned():
                raise Cancelled
            concurrent.futures.wait(futures, POLL_S, concurrent.futures.FIRST_COMPLETED)

    def close(self) -> None:
        self._reads.close(wait=True)
        self._downloads.close(wait=False)
