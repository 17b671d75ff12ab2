"""Which machine runs which of a layer's experts, from what each holds and how fast it is.

The choice changes the time, and no bit of the result.
"""

import math
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from deltafin.checkpoint.weights import Weights
from deltafin.storage.drive import Reader

DECAY = 0.8  # the weight that earlier layers keep when another is measured
RETRY_DISCOUNT = 0.99  # scales the estimate of a machine each time it gets nothing, so that it is tried again
K = TypeVar("K", bound=Hashable)  # names a machine


class Rates(NamedTuple):
    read_s: float  # to read one expert, with the drive kept busy
    expert_s: float  # running one takes this, and `row_s` for each of its rows
    row_s: float

    def running_s(self, experts: int, rows: int) -> float:
        return experts * self.expert_s + rows * self.row_s


class LinkSpeed(NamedTuple):
    round_trip_s: float
    bytes_per_s: float


NO_LINK = LinkSpeed(0.0, math.inf)
USUAL_RATES = Rates(read_s=5e-3, expert_s=1e-3, row_s=1e-4)  # about K3's on a laptop, until there are measurements


class Gauge:
    """Keeps `rates` up to date from the work that this machine does anyway. Each is a ratio of two decaying sums."""

    def __init__(self, rates: Rates, reader: Reader, expert_bytes: int) -> None:
        self.rates = self._first = rates
        self._reader = reader
        self._expert_bytes = expert_bytes
        self._seen_s, self._seen_bytes = reader.busy_s, reader.bytes_read  # the reader's totals at the last look
        self._reading_s = self._experts_read = self._running_s = self._expected_s = 0.0

    def observe(self, experts: int, rows: int, running_s: float) -> None:
        """After running so many experts, on so many rows in all."""
        first, busy_s, bytes_read = self._first, self._reader.busy_s, self._reader.bytes_read
        if bytes_read > self._seen_bytes:
            self._reading_s = DECAY * self._reading_s + (busy_s - self._seen_s)
            self._experts_read = DECAY * self._experts_read + (bytes_read - self._seen_bytes) / self._expert_bytes
            self._seen_s, self._seen_bytes = busy_s, bytes_read
            self.rates = self.rates._replace(read_s=self._reading_s / self._experts_read)
        if experts:
            self._running_s = DECAY * self._running_s + running_s
            self._expected_s = DECAY * self._expected_s + first.running_s(experts, rows)
            scale = self._running_s / self._expected_s
            self.rates = self.rates._replace(expert_s=scale * first.expert_s, row_s=scale * first.row_s)


def held_by(weights: Weights) -> np.ndarray:
    """Which experts are on this machine's drives: bool [layers, experts]"""
    config = weights.config
    held = np.zeros((config.layers, config.experts), bool)
    for layer in config.moe_layers:
        held[layer, list(weights.held_experts(layer))] = True
    return held


@dataclass
class Holder:
    """A machine, for one layer. Its drive, its processor and its link work side by side, each on its own queue."""

    held: np.ndarray  # bool [experts]
    cached: Container[int]
    rates: Rates
    link: LinkSpeed
    reading_s: float = 0.0
    running_s: float = 0.0
    sending_s: float = 0.0

    def finish_s(self, expert: int, rows: int, row_bytes: int) -> float:
        """When this expert's results would be on the head. A cached one runs while the others are read."""
        ready_s = 0.0 if expert in self.cached else self.reading_s + self.rates.read_s
        computed_s = max(ready_s, self.running_s) + self.rates.running_s(1, rows)
        return max(computed_s, self.sending_s) + rows * row_bytes / self.link.bytes_per_s + self.link.round_trip_s

    def take(self, expert: int, rows: int, row_bytes: int) -> None:
        self.reading_s += 0.0 if expert in self.cached else self.rates.read_s
        self.running_s += self.rates.running_s(1, rows)
        self.sending_s += rows * row_bytes / self.link.bytes_per_s


class Dealer(Generic[K]):
    def __init__(self, row_bytes: int) -> None:
        self._row_bytes = row_bytes
        self._discount: dict[K, float] = {}

    def deal(self, rows: Mapping[int, int], holders: Mapping[K, Holder]) -> dict[int, K]:
        """For each expert, given the number of its rows, the holder that should finish it first.

        Those that leave no choice are dealt first, then the cached ones, then the largest. One that nobody holds is
        left out.
        """
        choices = {expert: [key for key, holder in holders.items() if holder.held[expert]] for expert in rows}

        def urgency(expert: int) -> tuple[bool, bool, int, int]:
            keys = choices[expert]
            return len(keys) > 1, not any(expert in holders[key].cached for key in keys), len(keys), -rows[expert]

        dealt = {}
        for expert in sorted((expert for expert in rows if choices[expert]), key=urgency):
            work = expert, rows[expert], self._row_bytes
            finish_s = {key: holders[key].finish_s(*work) * self._discount.get(key, 1.0) for key in choices[expert]}
            dealt[expert] = key = min(finish_s, key=finish_s.__getitem__)
            holders[key].take(*work)
            self._discount.pop(key, None)
        for key in {key for keys in choices.values() for key in keys} - set(dealt.values()):
            self._discount[key] = RETRY_DISCOUNT * self._discount.get(key, 1.0)
        return dealt
