"""Reader threads that take the most urgent job first. They touch only bytes, never the device."""

import itertools
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from deltafin.errors import Cancelled

POLL_S = 0.1  # how soon a waiting thread notices that it was cancelled


class Priority(IntEnum):
    EXPERT = 0  # the layer is waiting for it
    SPINE = 1  # certain to be needed
    GUESS = 2  # runs only while the drive has nothing else to do


@dataclass(eq=False)
class Job:
    work: Callable[["Job"], np.ndarray]
    priority: Priority
    number: int
    dropped: threading.Event = field(default_factory=threading.Event)
    done: bool = False  # from here on its buffer is not written
    data: np.ndarray | None = None
    error: BaseException | None = None

    def result(self) -> np.ndarray:
        if self.data is None:
            raise self.error or Cancelled()
        return self.data


class JobQueue:
    """A queue made `beside` another shares its signal, so that one `wait_any` can cover jobs of both."""

    def __init__(self, threads: int, name: str, beside: "JobQueue | None" = None) -> None:
        self._most_threads = threads
        self._name = name
        self._threads: list[threading.Thread] = []
        self._numbers = itertools.count()
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._closed = False
        self._lock: threading.Lock = beside._lock if beside else threading.Lock()
        self._work = threading.Condition(self._lock)  # wakes an idle thread
        # Wakes the consumer, and a guess that has stepped aside.
        self._changed: threading.Condition = beside._changed if beside else threading.Condition(self._lock)

    def submit(self, work: Callable[[Job], np.ndarray], priority: Priority) -> Job:
        job = Job(work, priority, next(self._numbers))
        with self._work:
            self._waiting.append(job)
            if len(self._threads) < min(self._most_threads, len(self._waiting) + len(self._running)):
                self._threads.append(threading.Thread(target=self._serve, name=self._name, daemon=True))
                self._threads[-1].start()
            self._work.notify()
        return job

    def promote(self, job: Job) -> None:
        """A guess turned out to be needed."""
        with self._work:
            job.priority = Priority.EXPERT
            self._work.notify()
            self._changed.notify_all()

    def drop(self, job: Job) -> None:
        """The job's result is not wanted. If it has started, its buffer stays in use until it is done."""
        with self._work:
            job.dropped.set()
            if job in self._waiting:
                self._waiting.remove(job)
                job.done = True
                self._work.notify()
            self._changed.notify_all()

    def give_way(self, job: Job) -> bool:
        """For a job to call between pieces. A guess waits here while needed reads run. True for a guess."""
        if job.priority is Priority.GUESS:
            with self._changed:
                self._changed.wait_for(
                    lambda: job.priority is not Priority.GUESS or job.dropped.is_set() or not self._busy()
                )
        if job.dropped.is_set():
            raise Cancelled
        return job.priority is Priority.GUESS

    def wait_any(self, jobs: Collection[Job], cancel: threading.Event | None = None) -> None:
        with self._changed:
            while not any(job.done for job in jobs):
                if cancel is not None and cancel.is_set():
                    raise Cancelled
                self._changed.wait(POLL_S)

    def close(self, wait: bool = True) -> None:
        for job in self._waiting + self._running:
            self.drop(job)
        with self._work:
            self._closed = True
            self._work.notify_all()
        for thread in self._threads if wait else ():
            thread.join()

    def _busy(self) -> bool:
        return any(job.priority is not Priority.GUESS for job in self._waiting + self._running)

    def _next(self) -> Job | None:
        job = min(self._waiting, key=lambda job: (job.priority, job.number), default=None)
        return None if job is None or (job.priority is Priority.GUESS and self._running) else job

    def _serve(self) -> None:
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        with self._work:
            while (job := self._next()) is None:
                if self._closed:
                    return False
                self._work.wait()
            self._waiting.remove(job)
            self._running.append(job)
        try:
            job.data = job.work(job)
        except Cancelled:
            pass
        except BaseException as error:  # the consumer raises it, if it still wants the result
            job.error = error
        with self._changed:
            self._running.remove(job)
            job.done = True
            self._changed.notify_all()
        return True
