"""What the spine loader and the expert cache share: one reader, one queue, one meter and one way to stop."""

import threading

import numpy as np

from deltafin.checkpoint.weights import Span, Weights
from deltafin.kernels.native import Library
from deltafin.storage.jobs import Job, JobQueue, Priority
from deltafin.storage.meter import Meter
from deltafin.storage.reader import Reader

READER_THREADS = 8


class Drive:
    def __init__(self, weights: Weights, library: Library, meter: Meter) -> None:
        self.weights = weights
        self.meter = meter
        self.reader = Reader(library.crc32c, weights.repair)
        self.queue = JobQueue(READER_THREADS, "deltafin-read")
        self.cancel = threading.Event()  # the running generation's

    def submit(self, span: Span, buffer: np.ndarray, priority: Priority) -> Job:
        return self.queue.submit(lambda job: self.read(job, span, buffer), priority)

    def read(self, job: Job, span: Span, buffer: np.ndarray) -> np.ndarray:
        return self.reader.read(span, buffer, lambda: self.queue.give_way(job))

    def close(self) -> None:
        self.queue.close()
