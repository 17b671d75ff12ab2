"""The two kinds of drafter: one guesses the next tokens from the text, for free, and the other is a model."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from deltafin.drafter.session import Ask, Proposal, Session


class Draft(NamedTuple):
    """`confidence` is the drafter's idea of each token's chance. The true chance is measured, starting from that,
    for each distinct value, so a drafter should use only a few."""

    tokens: Sequence[int] = ()
    confidence: float = 0.5


class Drafter(Protocol):
    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        """Up to `limit` tokens that may follow `tokens`, which are the prompt and the reply so far."""


class ModelDrafter(Protocol):
    """It reads the outputs of K3's layers `taps`, of which it keeps a session for each sequence."""

    @property
    def taps(self) -> tuple[int, ...]: ...

    def settle(self, sessions: Sequence[Session]) -> list[Session]:
        """After a pass has extended them: the same sessions, perhaps in less memory."""

    def propose(self, asks: Sequence[Ask]) -> list[Proposal]:
        """One for each. A call costs a read of the drafter's weights, however many are asked for."""


class NgramDrafter:
    """Finds the longest suffix that has occurred before, and proposes what followed it the last time."""

    LONGEST = 64
    CONFIDENCE = {1: 0.1, 2: 0.25, 3: 0.4}  # by the length of the match; a longer one has 0.6

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        ids = np.asarray(tokens)
        ends, length = np.flatnonzero(ids[:-1] == ids[-1]), 1
        if not len(ends):
            return Draft()
        while length < self.LONGEST:
            longer = ends[ends >= length]
            longer = longer[ids[longer - length] == ids[-1 - length]]
            if not len(longer):
                break
            ends, length = longer, length + 1
        followed = ids[ends[-1] + 1 :][:limit].tolist()  # if that runs into the present, the text is in a loop
        return Draft(list(itertools.islice(itertools.cycle(followed), limit)), self.CONFIDENCE.get(length, 0.6))
