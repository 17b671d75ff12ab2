"""Which saved work gives a deleted text away. Nothing here imports torch."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from deltafin.engine.request import ID, RECORD_BYTES

BLOCK_BYTES = 32 * ID.itemsize  # a stored format has digests at each multiple of this


class StoredPrompt(NamedTuple):
    data: bytes = b""  # as in `Prompt`. With none, any text may be the deleted one.
    messages_bytes: int = 0  # of those, before the generation prompt: a later turn may go on differently from there
    is_foreign: bool = False  # it has no data, but was asked of another model than the loaded one


class Mark(NamedTuple):
    """A digest by which a prompt's saved work is found when the prompt itself must not be stored."""

    kind: str  # "prompt": of its data. "messages": of their ids. "block": of a whole number of blocks of those.
    length: int  # in bytes
    digest: bytes


def marks_of(prompt: StoredPrompt) -> list[Mark]:
    ids = _ids(prompt.data[: prompt.messages_bytes])
    return [
        *_marks("prompt", prompt.data, [len(prompt.data)]),
        *_marks("messages", ids, [len(ids)]),
        *_marks("block", ids, range(0, len(ids) + 1, BLOCK_BYTES)),
    ]


class Erasure:
    """`is_kept` says whether a text, as `Prompt.data`, is the start of one that the user keeps."""

    def __init__(
        self, prompts: Iterable[StoredPrompt], is_kept: Callable[[bytes], bool], marks: Iterable[Mark] = ()
    ) -> None:
        self._marks = set(marks)
        self._marked_ends = sorted({mark.length for mark in self._marks if mark.kind == "messages"})
        self.prompt_keys = {mark.digest.hex() for mark in self._marks if mark.kind == "prompt"}
        self._is_kept, self._has_foreign = is_kept, False
        self._starts: list[bytes] = []  # none extends another, so the turns of a conversation take the room of one
        for prompt in prompts:
            if prompt.is_foreign:
                self._has_foreign = True
                continue
            self.prompt_keys.add(hashlib.sha256(prompt.data).hexdigest()[:32])
            if not (ids := _ids(prompt.data[: prompt.messages_bytes])).startswith(tuple(self._starts)):
                self._starts = [*(start for start in self._starts if not start.startswith(ids)), ids]

    def among(self, texts: set[bytes]) -> set[bytes]:
        """Those of the snapshots' texts that lead to deleted messages or go on from them, unless a kept text or one
        of the others starts with them. A text that could not be read is empty, and goes too."""
        doomed = {text for text in texts if self._meets(_ids(text)) and not (text and self._is_kept(text))}
        others = texts - doomed
        return {text for text in doomed if not (text and any(other.startswith(text) for other in others))}

    def takes_foreign(self, text: bytes) -> bool:
        """Whether a snapshot of this text that the loaded model did not make must go too."""
        return self._has_foreign and not (text and self._is_kept(text))

    def _meets(self, ids: bytes) -> bool:
        return any(ids.startswith(start) or start.startswith(ids) for start in self._starts) or self._is_marked(ids)

    def _is_marked(self, ids: bytes) -> bool:
        """A text that leaves marked messages only after its last whole block counts as leading to them."""
        if not self._marks:
            return False
        ends = _marks("messages", ids, (end for end in self._marked_ends if end <= len(ids)))
        return not self._marks.isdisjoint([*ends, *_marks("block", ids, [len(ids) - len(ids) % BLOCK_BYTES])])


def _marks(kind: str, data: bytes, lengths: Iterable[int]) -> Iterator[Mark]:
    """Of the starts with these lengths, which ascend."""
    digest, done = hashlib.sha256(), 0
    for length in lengths:
        digest.update(data[done:length])
        done = length
        yield Mark(kind, length, digest.digest()[:16])


def _ids(data: bytes) -> bytes:
    """Without the pictures' keys, which differ for states that another vision tower made."""
    words = np.frombuffer(data, ID, len(data) // ID.itemsize)
    is_id = np.ones(len(words), bool)
    for tag in np.flatnonzero(words == -1):
        is_id[tag : tag + RECORD_BYTES // ID.itemsize] = False
    return words[is_id].tobytes()
