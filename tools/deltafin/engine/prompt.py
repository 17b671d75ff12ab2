"""What the model is fed, and the keys under which work on it is saved."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

ID = np.dtype("<i4")
PICTURE_TAG = np.array([-1], ID).tobytes()  # no token has this id
RECORD_BYTES = len(PICTURE_TAG) + hashlib.sha256().digest_size


class PictureSpan(NamedTuple):
    """The positions that a picture's features fill. It has no pixels, so a saved state keeps none in memory."""

    start: int
    stop: int  # of the whole picture, even in a prefix that ends inside it
    key: bytes  # a SHA-256, equal for two pictures exactly if their features are

    @property
    def tokens(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Prompt:
    """Two pictures of one size have the same ids, so prompts are compared by `data` or `key`, never by `ids`."""

    ids: tuple[int, ...]
    pictures: tuple[PictureSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def prefix(self, length: int) -> "Prompt":
        return Prompt(self.ids[:length], self.pictures_in(0, length))

    def extended(self, ids: Iterable[int]) -> "Prompt":
        return Prompt((*self.ids, *ids), self.pictures)

    def pictures_in(self, start: int, stop: int) -> tuple[PictureSpan, ...]:
        """Those that fill any of these positions."""
        return tuple(span for span in self.pictures if max(start, span.start) < min(stop, span.stop))

    def pictures_held(self, start: int, stop: int) -> tuple[PictureSpan, ...]:
        """Those whose features are in memory while these positions are fed: they are made by then, and still needed."""
        made = {span.key for span in self.pictures if span.start < stop}
        return tuple(span for span in self.pictures_in(start, len(self)) if span.key in made)

    @cached_property
    def data(self) -> bytes:
        """As it is stored: the ids, with a tag and the picture's key ahead of each picture's first.

        So one prompt starts with another exactly if its `data` does.
        """
        ids, parts, done = np.array(self.ids, ID), [], 0
        for span in self.pictures:
            parts += [ids[done : span.start].tobytes(), PICTURE_TAG, span.key]
            done = span.start
        return b"".join([*parts, ids[done:].tobytes()])

    def data_of(self, length: int) -> bytes:
        """The `data` of a prefix."""
        return self.data[: length * ID.itemsize + len(self.pictures_in(0, length)) * RECORD_BYTES]

    def key(self, length: int | None = None) -> str:
        """Equal for two prompts exactly if their first `length` positions give the model the same input."""
        return hashlib.sha256(self.data if length is None else self.data_of(length)).hexdigest()[:32]

    def shared_length(self, data: bytes) -> int:
        """How many positions this prompt starts with that `data`, another's, starts with too."""
        count = min(len(self.data), len(data)) // ID.itemsize
        differences = np.flatnonzero(np.frombuffer(self.data, ID, count) != np.frombuffer(data, ID, count))
        shared = int(differences[0]) if len(differences) else count
        for span in self.pictures:  # the records take no positions
            if shared > span.start:
                shared = max(span.start, shared - RECORD_BYTES // ID.itemsize)
        return shared
