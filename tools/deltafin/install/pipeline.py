"""Work done in parallel and taken in order, in a fixed number of reused buffers.

Taking results in order is what lets files be written without holes, and shards be hashed as they arrive.
"""

import concurrent.futures
import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import numpy as np

from deltafin import host
from deltafin.checkpoint.weights import Span
from deltafin.storage.reader import Reader, window_bytes

Item = TypeVar("Item")
Result = TypeVar("Result")

CONNECTIONS = 12
DISK_READERS = 6


def in_background(work: Callable[[], Result]) -> "Future[Result]":
    """On a daemon thread. An executor's threads would hold up Ctrl-C until a dead socket timed out."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Slot:
    """A buffer that belongs to one item, until the result after that item's is asked for."""

    def __init__(self, cancel: threading.Event) -> None:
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


@contextlib.contextmanager
def in_order(work: Callable[[Item, Slot], Result], items: Iterable[Item], width: int) -> Iterator[Iterator[Result]]:
    """Yield an iterator over `work(item, slot)`, with up to `width` items under way or waiting to be taken."""
    cancel = threading.Event()
    slots = [Slot(cancel) for _ in range(width)]
    running: deque[Future[Result]] = deque()

    def results() -> Iterator[Result]:
        for index, item in enumerate(items):
            if len(running) == width:
                yield running.popleft().result()
            running.append(in_background(functools.partial(work, item, slots[index % width])))
        while running:
            yield running.popleft().result()

    try:
        yield results()
    finally:
        cancel.set()
        concurrent.futures.wait(running, timeout=2.0)  # long enough to finish a write, not to wait for a dead socket
