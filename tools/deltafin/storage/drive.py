"""Reading weights: a `Reader` reads one span, a `ReadQueue` runs reads on threads, and `Slots` lends them buffers.

A `Drive` is the set of these that the spine and the experts share. The threads touch only bytes, never the device.
Everything but `Reader` is for the model's thread. Nothing here imports torch.
"""

import concurrent.futures
import ctypes
import errno
import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from enum import IntEnum
from pathlib import Path

import numpy as np

from deltafin import host
from deltafin.checkpoint.weights import Span, Weights
from deltafin.console import warn
from deltafin.errors import Cancelled, DeltafinError
from deltafin.host import ALIGNMENT
from deltafin.kernels.backend import Backend
from deltafin.kernels.native import Library

PHASES = ("waiting for spine", "waiting for experts", "spine matmuls", "attention", "expert matmuls", "other")
READER_THREADS = 8
DOWNLOAD_THREADS = 16
POLL_S = 0.1  # how soon a wait notices that its pass was abandoned


class Meter:
    """Where a pass's time goes. `with meter(phase):` charges the block to that phase, less its inner blocks."""

    def __init__(self, synchronize: Callable[[], None] | None = None) -> None:
        self._synchronize = synchronize  # waits for a GPU, whose work would otherwise count in a later phase
        self._open = ["other"]
        self.restart()

    def restart(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._since = time.perf_counter()

    def read(self) -> dict[str, float]:
        self._charge()
        return dict(self.seconds)

    def __call__(self, phase: str) -> "Meter":
        self._charge()
        self._open.append(phase)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._charge()
        self._open.pop()

    def _charge(self) -> None:
        if self._synchronize is not None:
            self._synchronize()
        now = time.perf_counter()
        self.seconds[self._open[-1]] += now - self._since
        self._since = now


class FileGone(DeltafinError):
    """The span's file no longer exists."""


def window_bytes(length: int, runs: int = 1) -> int:
    """The buffer that a span of this length needs wherever it starts: direct reads must be aligned at both ends."""
    return math.ceil(length / ALIGNMENT) * ALIGNMENT + (2 * runs - 1) * ALIGNMENT


class Reader:
    """Reads a span into an aligned buffer, past the page cache, and checks its checksum. Safe from any thread.

    It keeps no file open, so descriptors never run out and a deleted file is noticed.
    """

    def __init__(self, crc32c: Callable[[np.ndarray], int], repair: str) -> None:
        self.bytes_read = 0
        self.busy_s = 0.0  # how long at least one read has been under way
        self.held_to: float | None = None  # a limit in bytes a second, to imitate a slower drive
        self._crc32c = crc32c
        self._repair = repair
        self._buffered: set[Path] = set()  # folders whose filesystem refuses direct reads
        self._lock = threading.Lock()
        self._under_way = 0
        self._counted_until = self._booked_until = 0.0

    def read(self, span: Span, buffer: np.ndarray) -> np.ndarray:
        """Returns the span's slice of `buffer`."""
        self._count_reads(+1)
        try:
            due = self._book(span.length)
            data = self._read_runs(span, buffer) if span.runs else self._read(span, buffer)
            if (early_s := due - time.perf_counter()) > 0:
                time.sleep(early_s)
            with self._lock:
                self.bytes_read += span.length
            return data
        finally:
            self._count_reads(-1)

    def _count_reads(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            if self._under_way:
                self.busy_s += now - self._counted_until
            self._counted_until = now
            self._under_way += change

    def _book(self, nbytes: int) -> float:
        """When a drive of the rate `held_to`, which serves its reads one after another, would have these bytes."""
        if self.held_to is None:
            return 0.0
        with self._lock:
            self._booked_until = max(self._booked_until, time.perf_counter()) + nbytes / self.held_to
            return self._booked_until

    def _read_runs(self, span: Span, buffer: np.ndarray) -> np.ndarray:
        """A direct read cannot land just behind the run before it, so each later run is then moved down a little."""
        start = end = span.offset % ALIGNMENT
        for run in span.runs:
            data = self._read(run, buffer[end + -end % ALIGNMENT :] if end > start else buffer)
            ctypes.memmove(buffer.ctypes.data + end, data.ctypes.data, run.length)  # it lets other threads run
            end += run.length
        return buffer[start:end]

    def _read(self, span: Span, buffer: np.ndarray) -> np.ndarray:
        lead = span.offset % ALIGNMENT
        try:
            filled = self._fill(span, memoryview(buffer.data))
        except FileNotFoundError:
            raise FileGone(f"{span.path} has gone; reconnect its drive, or {self._repair}.") from None
        except OSError as error:
            raise DeltafinError(f"Cannot read {span.path} ({error.strerror}); {self._repair}.") from None
        if filled < lead + span.length:
            raise DeltafinError(f"{span.path} is cut short; {self._repair}.")
        data = buffer[lead : lead + span.length]
        if span.crc32c is not None and self._crc32c(data) != span.crc32c:
            raise DeltafinError(f"{span.path} is damaged (wrong checksum at byte {span.offset:,}); {self._repair}.")
        return data

    def _fill(self, span: Span, buffer: memoryview) -> int:
        if span.path.parent not in self._buffered:
            try:
                return _read_window(host.open_direct(span.path), span, buffer)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EFAULT):
                    raise
            with self._lock:
                if not self._buffered:
                    warn(f"{span.path.parent} refuses direct reads, so weights go through the slower page cache.")
                self._buffered.add(span.path.parent)
        return _read_window(os.open(span.path, os.O_RDONLY), span, buffer)


class Priority(IntEnum):
    EXPERT = 0  # the layer is waiting for it
    SPINE = 1  # certain to be needed
    PREFETCH = 2  # may be needed


class Read:
    """A read owns its buffer from the start until `release`. `fill` runs on a thread and returns the data."""

    def __init__(self, buffer: np.ndarray, fill: Callable[["Read"], np.ndarray], on_release: Callable[["Read"], None]):
        self.buffer = buffer
        self.future: Future[np.ndarray] = Future()
        self.released = threading.Event()
        self._unclaimed = [fill]  # a read may be queued twice, and whoever pops this runs it
        self._on_release = on_release

    def run(self) -> None:
        try:
            fill = self._unclaimed.pop()
        except IndexError:
            return
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result(fill(self))
            except BaseException as error:  # the consumer raises it, if it still wants the data
                self.future.set_exception(error)

    def release(self) -> None:
        """The data is no longer wanted. A read that is under way keeps the buffer until it ends."""
        if not self.released.is_set():
            self.released.set()
            self.future.cancel()
            self._on_release(self)


class ReadQueue:
    """Runs the most urgent reads first. Its threads are daemons, so that a silent socket cannot hold up an exit."""

    def __init__(self, threads: int, name: str) -> None:
        self._most_threads, self._name = threads, name
        self._waiting: queue.PriorityQueue[tuple[float, int, Read | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._threads: list[threading.Thread] = []

    def put(self, read: Read, priority: Priority) -> None:
        """Put a read again to raise its priority."""
        if len(self._threads) < self._most_threads:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._waiting.put((priority, next(self._arrivals), read))

    def close(self, wait: bool) -> None:
        """Reads that have not begun never do."""
        for _ in self._threads:
            self._waiting.put((-math.inf, next(self._arrivals), None))
        for thread in self._threads if wait else ():
            thread.join()

    def _serve(self) -> None:
        while (read := self._waiting.get()[2]) is not None:
            read.run()
            del read  # an idle thread must not keep a buffer alive


class Slots:
    """Equal buffers, each lent to one `Read` at a time. They are reused, as fresh memory is slower than the drive."""

    def __init__(self, backend: Backend, slot_bytes: int) -> None:
        self._backend = backend
        self.slot_bytes = slot_bytes
        self._most_slabs = host.most_mappings() // 8  # each takes up to three mappings
        self._limit = 0
        self._made = 0
        self._has_slabs = False
        self._free: list[np.ndarray] = []
        self._released: list[Read] = []  # whose buffers may still be written

    @property
    def available(self) -> bool:
        self.reclaim()
        return bool(self._free) or self._made < self._limit

    @property
    def lent(self) -> int:
        self.reclaim()
        return self._made - len(self._free)

    def read(self, queue: ReadQueue, priority: Priority, fill: Callable[[Read], np.ndarray]) -> Read:
        """Start a read into a slot. If none is available, one is made beyond the limit."""
        read = self._lend(fill)
        try:
            queue.put(read, priority)
        except BaseException:
            read.release()
            raise
        return read

    def copy(self, data: np.ndarray) -> Read:
        """A finished read whose slot holds a copy of `data`."""
        read = self._lend(lambda read: read.buffer[: len(data)])
        read.run()
        read.future.result()[:] = data
        return read

    def resize(self, limit: int) -> None:
        """Slots beyond the limit go back to the system as they come free."""
        self._limit = limit
        while self._free and self._made > limit:
            slot = self._free.pop()
            self._made -= 1
            if self._has_slabs:
                host.release_pages(slot)  # the rest of its slab may stay in use

    def _lend(self, fill: Callable[[Read], np.ndarray]) -> Read:
        self.reclaim()
        if not self._free:
            self._grow()
        return Read(self._free.pop(), fill, self._take_back)

    def _grow(self) -> None:
        """One slot, or a slab of several where so many are allowed that the system would run out of mappings."""
        count = max(1, min(math.ceil(self._limit / self._most_slabs), self._limit - self._made))
        slab = self._backend.host_buffer(count * self.slot_bytes)
        self._free += np.split(slab, count) if count > 1 else [slab]
        self._made += count
        self._has_slabs |= count > 1

    def _take_back(self, read: Read) -> None:
        self._released.append(read)
        self._backend.finish_reading()
        self.reclaim()

    def reclaim(self) -> None:
        """Free the slots of the released reads that have ended."""
        for read in [read for read in self._released if read.future.done()]:
            self._released.remove(read)
            self._free.append(read.buffer)
            self.resize(self._limit)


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

    def download(self, layer: int, expert: int, slots: Slots) -> Read:
        def fill(read: Read) -> np.ndarray:
            data = read.buffer[: self.weights.expert_format(layer).nbytes]
            self.weights.fetch_expert(layer, expert, data.data, read.released)
            return data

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


def _read_window(descriptor: int, span: Span, buffer: memoryview) -> int:
    """Read the aligned window around the span, which the file's end may cut short, and close the descriptor."""
    start = span.offset - span.offset % ALIGNMENT
    needed = span.offset + span.length - start
    window = needed + -needed % ALIGNMENT
    filled = 0
    try:
        while filled < needed:
            piece = buffer[filled : min(window, filled + host.READ_PIECE_BYTES)]
            count = os.preadv(descriptor, [piece], start + filled)
            filled += count
            if count == 0 or (count % 512 and start + filled >= os.fstat(descriptor).st_size):
                break
        return filled
    finally:
        os.close(descriptor)
