"""The experts of one layer that the head has given to one worker, and their results as they arrive."""

import threading
import time
from collections.abc import Iterator, Sequence

import numpy as np

from deltafin.model.routing import Routes
from deltafin.pool import messages
from deltafin.pool.messages import Done, Failed, Inputs, Rows, Task


class Job:
    """The link's thread fills it. The model's thread may read `results` and `outcome` once `ended` is set."""

    def __init__(self, number: int, layer: int, routes: Routes, experts: Sequence[int], certain: int, latent: int):
        tokens = [routes.token_of_row[routes.rows[expert]] for expert in experts]
        counts = np.array([len(rows) for rows in tokens])
        self._tokens, places = np.unique(np.concatenate(tokens), return_inverse=True)  # only these inputs are sent
        self.task = Task(number, layer, np.array(experts), certain, counts, places, len(self._tokens))
        self.results = {e: np.empty((len(rows), latent), np.float32) for e, rows in zip(experts, tokens, strict=True)}
        self.outcome: Done | Failed | None = None  # None if the link was lost, or the job was given up
        self.ended = threading.Event()
        self.heard_at = time.monotonic()
        self._latent = latent
        self._filled = dict.fromkeys(experts, 0)

    def inputs(self, x: np.ndarray) -> Iterator[Inputs]:
        step = messages.piece_rows(self._latent)
        for start in range(0, len(self._tokens), step):
            if not self.ended.is_set():
                yield Inputs(self.task.job, x[self._tokens[start : start + step]])

    def take(self, rows: Rows) -> None:
        counts = rows.counts.tolist()
        messages.require(len(rows.experts) == len(counts) and sum(counts) * self._latent == len(rows.values))
        values, start = rows.values.reshape(-1, self._latent), 0
        for expert, count in zip(rows.experts.tolist(), counts, strict=True):
            messages.require(expert in self.results and 0 < count <= len(self.results[expert]) - self._filled[expert])
            self.results[expert][self._filled[expert] :][:count] = values[start : start + count]
            self._filled[expert] += count
            start += count
        self.heard_at = time.monotonic()

    def end(self, outcome: Done | Failed | None) -> None:
        if isinstance(outcome, Done):
            messages.require(all(self._filled[expert] == len(rows) for expert, rows in self.results.items()))
        self.outcome = outcome
        self.ended.set()
