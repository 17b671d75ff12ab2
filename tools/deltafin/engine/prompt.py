"""What the model is fed, and the keys under which work on it is saved."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

ID = np.dtype("<i4")


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.ids)

    def prefix(self, length: int) -> "Prompt":
        return Prompt(self.ids[:length])

    def extended(self, ids: Iterable[int]) -> "Prompt":
        return Prompt((*self.ids, *ids))

    @cached_property
    def data(self) -> bytes:
        """The ids as they are stored."""
        return np.array(self.ids, ID).tobytes()

    def key(self, length: int | None = None) -> str:
        """Equal for two prompts exactly if their first `length` positions give the model the same input."""
        return hashlib.sha256(self.data[: None if length is None else length * ID.itemsize]).hexdigest()[:32]

    def shared_length(self, data: bytes) -> int:
        """How many ids this prompt starts with that `data`, another's, starts with too."""
        length = min(len(self), len(data) // ID.itemsize)
        differences = np.flatnonzero(np.frombuffer(self.data, ID, length) != np.frombuffer(data, ID, length))
        return int(differences[0]) if len(differences) else length
