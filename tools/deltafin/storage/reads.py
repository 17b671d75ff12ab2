"""A read and the buffer that it fills, and the threads that run reads, the most urgent first.

The threads touch only bytes, never the device. Everything else here is for the model's thread.
"""

import itertools
import math
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from enum import IntEnum

import numpy as np


class Priority(IntEnum):
    EXPERT = 0  # the layer is waiting for it
    SPINE = 1  # certain to be needed
    PREFETCH = 2  # may be needed


class Read:
    """It owns its buffer from the start until `release`. `fill` runs on a queue's thread and returns the data."""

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
    """Its threads are daemons, so that a silent socket cannot hold up the process's exit."""

    def __init__(self, threads: int, name: str) -> None:
        self._waiting: queue.PriorityQueue[tuple[float, int, Read | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._unstarted = [threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(threads)]
        self._threads: list[threading.Thread] = []

    def put(self, read: Read, priority: Priority) -> None:
        """Put a read again to raise its priority."""
        if self._unstarted:
            self._unstarted[-1].start()
            self._threads.append(self._unstarted.pop())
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
