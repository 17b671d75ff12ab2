"""Work done in parallel and taken in order, in a fixed number of reused buffers.

Taking results in order is what lets files be written without holes, and shards be hashed as they arrive. The cost is
that results pile up behind a slow item. A download therefore gives a way to spill them to disk, so that the other
connections keep going with no more memory.
"""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from deltafin import host
from deltafin.checkpoint.weights import Span
from deltafin.files import ignore
from deltafin.storage.drive import Reader, window_bytes

Item = TypeVar("Item")
Result = TypeVar("Result")

NEVER = threading.Event()  # for work that nothing cancels
CONNECTIONS = 12
DISK_READERS = 6
MOST_AHEAD = 1024  # items past the slowest one: 18 GB of experts, or three minutes of a gigabit link
_SPARE_SLOTS = 6  # with spilling, room for results that are only a little early, so that those stay in memory
_SPILLS_PER_READ_BACK = 0.75  # keeps the workers busy after a stall; under 1, so that the spilled backlog shrinks
_EXIT_WAIT_S = 2.0  # long enough for a worker to finish a write, and too short to wait for a dead socket


class Slot:
    """A buffer that belongs to one item, until the result after that item's is asked for."""

    def __init__(self, cancel: threading.Event = NEVER) -> None:
        self.cancel = cancel
        self._buffer = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> memoryview:
        return self._at_least(nbytes).data[:nbytes]

    def read(self, reader: Reader, span: Span) -> memoryview:
        return reader.read(span, self._at_least(span.length)).data

    def _at_least(self, nbytes: int) -> np.ndarray:
        if len(self._buffer) < window_bytes(nbytes):
            self._buffer = host.aligned_buffer(window_bytes(nbytes))
        return self._buffer


# Makes sure that an item's result is on disk, and returns the function that reads it back into a slot.
Spill = Callable[[Item, Result], Callable[[Slot], Result]]


@contextlib.contextmanager
def in_order(
    work: Callable[[Item, Slot], Result], items: Sequence[Item], width: int, spill: Spill[Item, Result] | None = None
) -> Iterator[Iterator[Result]]:
    """Yield an iterator over `work(item, slot)`, which `width` threads compute ahead of it."""
    pipeline = _Pipeline(work, items, width, spill)
    # Daemon threads, because an executor's would hold up Ctrl-C until a dead socket timed out.
    workers = [threading.Thread(target=pipeline.run_worker, daemon=True) for _ in range(min(width, len(items)))]
    try:
        for worker in workers:
            worker.start()
        yield pipeline.results()
    finally:
        pipeline.stop()
        deadline = time.monotonic() + _EXIT_WAIT_S
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join(max(0.0, deadline - time.monotonic()))


def already_stored(item: object, result: Result) -> Callable[[Slot], Result]:
    """The spill for work that has put its bytes on disk, and whose result needs no slot."""
    return lambda _: result


def read_through(
    read: Callable[[Item, Slot], memoryview],
    items: Sequence[Item],
    on_bytes: Callable[[int], object] = ignore,
    hashes: bool = True,
    width: int = DISK_READERS,
) -> str:
    """Read every item. Returns the sha256 of their bytes together, or without `hashes` an empty string."""
    sha256 = hashlib.sha256()
    with in_order(read, items, width) as results:
        for data in results:
            on_bytes(len(data))
            if hashes:
                sha256.update(data)
    return sha256.hexdigest() if hashes else ""


class _Pipeline(Generic[Item, Result]):
    """Items are known by their index. Each goes from `_running` to `_held`, and perhaps from there to `_spilled`."""

    def __init__(
        self, work: Callable[[Item, Slot], Result], items: Sequence[Item], width: int, spill: Spill[Item, Result] | None
    ) -> None:
        self._work, self._items, self._spill = work, items, spill
        self._cancel = threading.Event()
        self._changed = threading.Condition()  # guards everything below
        self._slot_count = width + (_SPARE_SLOTS if spill else 0)
        self._free = [Slot(self._cancel) for _ in range(self._slot_count)]
        self._started = self._taken = 0
        self._spill_credit = 0.0
        self._running: set[int] = set()
        self._held: dict[int, tuple[Result, Slot]] = {}
        self._spilled: dict[int, Callable[[Slot], Result]] = {}
        self._errors: dict[int, BaseException] = {}

    def results(self) -> Iterator[Result]:
        reading_back = Slot(self._cancel)
        for index in range(len(self._items)):
            with self._changed:
                while not (index in self._held or index in self._spilled or index in self._errors):
                    self._changed.wait()
                if index in self._errors:
                    raise self._errors[index]
                held = self._held.pop(index, None)
            yield held[0] if held else self._spilled[index](reading_back)
            with self._changed:
                self._taken += 1
                if held:
                    self._free.append(held[1])
                else:
                    del self._spilled[index]
                    self._spill_credit += _SPILLS_PER_READ_BACK
                if not self._spilled:
                    self._spill_credit = 0.0
                self._changed.notify()

    def run_worker(self) -> None:
        while task := self._next_task():
            index, step = task
            try:
                step(index)
            except BaseException as error:  # it is raised when the item's turn comes
                with self._changed:
                    self._errors[index] = error
            with self._changed:
                self._changed.notify_all()

    def stop(self) -> None:
        self._cancel.set()
        with self._changed:
            self._changed.notify_all()

    def _next_task(self) -> tuple[int, Callable[[int], None]] | None:
        """Wait until the next item can be started, or a slot can be freed for it. None when there is no more to do."""
        with self._changed:
            while self._started < len(self._items) and not self._errors and not self._cancel.is_set():
                has_room_ahead = self._started - self._taken < MOST_AHEAD
                if has_room_ahead and self._free:
                    self._running.add(self._started)
                    self._started += 1
                    return self._started - 1, partial(self._run, self._free.pop())
                if has_room_ahead and self._should_spill():
                    self._spill_credit = max(0.0, self._spill_credit - 1)
                    latest = max(self._held)
                    return latest, partial(self._spill_result, *self._held.pop(latest))
                self._changed.wait()
        return None

    def _should_spill(self) -> bool:
        """Spill while one item holds up as many later ones as there are slots, and while that backlog is read.

        At other times full slots mean that the consumer is the slow part, and reading back would only slow it more.
        """
        is_held_up = self._started - min(self._running, default=self._started) >= self._slot_count
        return self._spill is not None and bool(self._held) and (is_held_up or self._spill_credit >= 1)

    def _run(self, slot: Slot, index: int) -> None:
        result = self._work(self._items[index], slot)
        with self._changed:
            self._running.remove(index)
            self._held[index] = result, slot

    def _spill_result(self, result: Result, slot: Slot, index: int) -> None:
        assert self._spill is not None
        read_back = self._spill(self._items[index], result)
        with self._changed:
            self._spilled[index] = read_back
            self._free.append(slot)
