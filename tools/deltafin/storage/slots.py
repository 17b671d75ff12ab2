"""Equal buffers that are made when first needed and then reused: touching fresh memory is slower than the drive."""

from collections.abc import Callable

import numpy as np


class Slots:
    def __init__(self, make: Callable[[int], np.ndarray], slot_bytes: int) -> None:
        self._make = make
        self._slot_bytes = slot_bytes
        self._limit = 0
        self._made = 0
        self._free: list[np.ndarray] = []

    @property
    def available(self) -> bool:
        return bool(self._free) or self._made < self._limit

    def take(self) -> np.ndarray:
        if self._free:
            return self._free.pop()
        slot = self._make(self._slot_bytes)
        self._made += 1
        return slot

    def give_back(self, slot: np.ndarray) -> None:
        self._free.append(slot)
        self.resize(self._limit)

    def resize(self, limit: int) -> None:
        """Slots beyond the limit go back to the system as they come free."""
        self._limit = limit
        while self._free and self._made > limit:
            self._free.pop()
            self._made -= 1
