"""Guessing the next tokens, and deciding how many guesses a pass should check."""

import itertools
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from deltafin.storage.plan import MAX_DRAFT_PASS


class Draft(NamedTuple):
    """`confidence` is the drafter's idea of each token's chance. The true chance is measured, starting from that,
    for each distinct value, so a drafter should use only a few."""

    tokens: Sequence[int] = ()
    confidence: float = 0.5


class Drafter(Protocol):
    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        """Up to `limit` tokens that may follow `tokens`, which are the prompt and the reply so far."""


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


class PassCosts:
    """What a wider pass costs on this machine: it shares the spine, but reads more experts."""

    ASSUMED = 0.2  # until measured
    LEAST = 0.05  # a position has experts of its own, so less than this is noise

    def __init__(self) -> None:
        self._recent: deque[tuple[int, float]] = deque(maxlen=32)

    def record(self, width: int, seconds: float) -> None:
        self._recent.append((width, seconds))

    def per_extra_position(self, rows: int = 1) -> float:
        """As a share of a pass of `rows`. Medians throughout, since one stall says nothing about the width."""
        widths = sorted({width for width, _ in self._recent})
        seconds = {w: statistics.median(s for width, s in self._recent if width == w) for w in widths}
        shares = [self.ASSUMED / (1 + self.ASSUMED * (rows - 1))] if len(widths) < 2 or len(self._recent) < 6 else []
        for narrow, wide in itertools.combinations(widths, 2):
            extra = max(0.0, (seconds[wide] - seconds[narrow]) / (wide - narrow))
            shares.append(extra / max(seconds[narrow] + extra * (rows - narrow), extra * rows, 1e-9))
        return max(self.LEAST / rows, statistics.median_low(shares))


class Pacer:
    """Chooses each pass's draft, for one reply.

    A proposal that is not checked in the pass is still compared with the token that comes out, which is free. So
    drafting can stop altogether, and start again as soon as the drafter is right.
    """

    MEMORY = 0.85  # the weight left to the past with each new outcome
    LEAST_GAIN = 1.05

    def __init__(self, drafter: Drafter, costs: PassCosts) -> None:
        self._drafter = drafter
        self._costs = costs
        self._tallies: dict[float, tuple[float, float]] = {}  # confidence -> hits, trials
        self._proposal = Draft()
        self._checked = 0  # the length of the last draft that was tried

    def draft(self, tokens: Sequence[int], limit: int, decoding: int = 1) -> Sequence[int]:
        """For a pass in which so many sequences are `decoding`. Each drafted token delays all of them."""
        limit = min(limit, MAX_DRAFT_PASS - 1)
        self._proposal = self._drafter.propose(tokens, limit) if limit > 0 else Draft()
        guesses = self._proposal.tokens[:limit]
        if not guesses:
            return ()
        count = self._best_count(min(len(guesses), 2 * self._checked + 1), decoding) if self._checked else 1
        self._checked = count or self._checked
        return guesses[:count]

    def observe(self, came: Sequence[int]) -> None:
        """The tokens that the pass gave."""
        hits, trials = self._tally()
        for guess, token in zip(self._proposal.tokens, came, strict=False):
            hits, trials = hits * self.MEMORY + (guess == token), trials * self.MEMORY + 1
        self._tallies[self._proposal.confidence] = (hits, trials)

    def _tally(self) -> tuple[float, float]:
        return self._tallies.get(self._proposal.confidence, (self._proposal.confidence / 4, 0.25))

    def _best_count(self, most: int, decoding: int) -> int:
        hits, trials = self._tally()
        chance, extra = hits / trials, decoding * self._costs.per_extra_position(decoding)
        speeds = [sum(chance**n for n in range(count + 1)) / (1 + extra * count) for count in range(most + 1)]
        return speeds.index(max(speeds)) if max(speeds) >= self.LEAST_GAIN else 0
