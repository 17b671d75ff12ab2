"""Which machine runs which of a layer's experts. The choice changes the time, and no bit of the result."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from deltafin.pool.rates import LinkSpeed, Rates

K = TypeVar("K", bound=Hashable)
HOPE = 0.99  # a holder that is passed over looks this much faster next time, so a slow spell is not held against it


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

        def turn(expert: int) -> tuple[bool, bool, int, int]:
            keys = choices[expert]
            return len(keys) > 1, not any(expert in holders[key].cached for key in keys), len(keys), -rows[expert]

        dealt = {}
        for expert in sorted((expert for expert in rows if choices[expert]), key=turn):
            work = expert, rows[expert], self._row_bytes
            finish_s = {key: holders[key].finish_s(*work) * self._discount.get(key, 1.0) for key in choices[expert]}
            dealt[expert] = key = min(finish_s, key=finish_s.__getitem__)
            holders[key].take(*work)
            self._discount.pop(key, None)
        for key in {key for keys in choices.values() for key in keys} - set(dealt.values()):
            self._discount[key] = HOPE * self._discount.get(key, 1.0)
        return dealt
