"""How likely each drafter's guesses are to be right, learnt from what K3 then chose.

A guess that no pass checks is still compared with the token that comes out, which is free. So drafting can stop
altogether, and start again as soon as a drafter is right. Every chance here holds given that the guesses before it
in the same draft are right.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from deltafin.checkpoint.drafter import PUBLISHED_TOKENS
from deltafin.engine.draft import Draft

# Each guess's chance in the published figures. The last figure is noise: it would make a chance above 1.
_REACHED = [after - before for before, after in itertools.pairwise((0, 1, *PUBLISHED_TOKENS[:-1]))]
PUBLISHED_CHANCES = (*(after / before for before, after in itertools.pairwise(_REACHED)), 0.5)
USUAL_CHANCE = 0.75
CONFIDENCE_WEIGHT = 0.8  # it was trained on the overlap of two distributions, and not on whether the guess is right
CONFIDENCE_BINS = 5


@dataclass
class Tally:
    """Outcomes, and the chances that had been given for them. Each new one leaves the past `memory` of its weight."""

    memory: float
    hits: float = 0.0
    trials: float = 0.0
    expected: float = 0.0

    def add(self, hit: bool, chance: float = 0.0) -> None:
        self.hits = self.hits * self.memory + hit
        self.trials = self.trials * self.memory + 1
        self.expected = self.expected * self.memory + chance

    def corrected(self, chance: float, doubt: float) -> float:
        """With its odds moved as far as those given so far were off by more than luck, which is a standard deviation.

        `doubt` further outcomes of each kind count as foreseen.
        """
        expected_misses, surprise = self.trials - self.expected, self.hits - self.expected
        luck = math.sqrt(self.expected * expected_misses / max(self.trials, 1))
        surprise = math.copysign(max(0, abs(surprise) - luck), surprise)
        right = chance * (1 + surprise / (self.expected + doubt))
        wrong = (1 - chance) * (1 - surprise / (expected_misses + doubt))
        return right / (right + wrong)


class TextGuesses:
    """The text drafter's record in one reply. Whether a text repeats says nothing about the next one."""

    MEMORY = 0.85

    def __init__(self) -> None:
        self.draft = Draft()
        self.last_checked = 0  # the length of the last draft that a pass was given
        self._tallies: dict[float, Tally] = {}  # by confidence

    @property
    def chance(self) -> float:
        return self._tally().hits / self._tally().trials

    def observe(self, came: Sequence[int]) -> None:
        for guess, token in zip(self.draft.tokens, came, strict=False):
            self._tally().add(guess == token)
            if guess != token:
                break
        self.draft = Draft()

    def _tally(self) -> Tally:
        confidence = self.draft.confidence
        return self._tallies.setdefault(confidence, Tally(self.MEMORY, confidence / 4, 1 / 4))


class ModelRecord:
    """The model drafter's record in all the replies of an engine."""

    DOUBT = 2.0

    def __init__(self) -> None:
        self.recent: deque[Sequence[float]] = deque([PUBLISHED_CHANCES], maxlen=4)  # the confidences of its drafts
        self._first_guesses = Tally(0.9)
        self._bins: defaultdict[tuple[bool, int], Tally] = defaultdict(lambda: Tally(0.99))

    @property
    def is_good(self) -> bool:
        return self._first_guesses.hits >= max(3, 0.6 * self._first_guesses.trials)

    @property
    def is_bad(self) -> bool:
        return self._first_guesses.hits < 0.25 * (self._first_guesses.trials - 1)

    def chance(self, row: int, confidence: float) -> float:
        return self._bin(row, confidence).corrected(_uncalibrated(confidence), self.DOUBT)

    def add(self, row: int, confidence: float, hit: bool) -> None:
        self._bin(row, confidence).add(hit, _uncalibrated(confidence))
        if row == 0:
            self._first_guesses.add(hit)

    def _bin(self, row: int, confidence: float) -> Tally:
        return self._bins[row == 0, min(int(confidence * CONFIDENCE_BINS), CONFIDENCE_BINS - 1)]


def _uncalibrated(confidence: float) -> float:
    return CONFIDENCE_WEIGHT * confidence + (1 - CONFIDENCE_WEIGHT) * USUAL_CHANCE


class ModelGuesses:
    """The model drafter's record in one reply, which corrects the engine's: it is far better on some kinds of text."""

    DOUBT = 1.5

    def __init__(self, record: ModelRecord) -> None:
        self.record = record
        self.has_been_right = False
        self.misses = 0  # drafts in a row whose first guess was wrong
        self.tries = 0  # drafts so far, where one that a pass checked counts twice
        self._tally = Tally(0.93)
        self._open: deque[tuple[int, tuple[int, float]]] = deque()  # the row, token and confidence of each guess

    def chances(self, confidences: Sequence[float]) -> list[float]:
        by_record = itertools.starmap(self.record.chance, enumerate(confidences))
        return [self._tally.corrected(chance, self.DOUBT) for chance in by_record]

    def offer(self, tokens: Sequence[int], confidences: Sequence[float]) -> None:
        """A draft that is not checked stays open over the next passes, until it is wrong or another is offered."""
        self._open = deque(enumerate(zip(tokens, confidences, strict=True)))
        if tokens:
            self.record.recent.append(confidences)

    def observe(self, came: Sequence[int]) -> None:
        for token in came:
            if not self._open:
                break
            row, (guess, confidence) = self._open.popleft()
            hit = guess == token
            self._tally.add(hit, self.record.chance(row, confidence))
            self.record.add(row, confidence, hit)
            self.has_been_right |= hit
            if row == 0:
                self.misses = 0 if hit else self.misses + 1
            if not hit:
                self._open.clear()


class Guesses:
    """Both drafters' records in one reply, with the guesses whose outcome is still open."""

    def __init__(self, record: ModelRecord) -> None:
        self.text, self.model = TextGuesses(), ModelGuesses(record)

    def observe(self, came: Sequence[int]) -> None:
        """The tokens that a pass gave."""
        self.text.observe(came)
        self.model.observe(came)

    def withdraw(self) -> None:
        """The reply went on with tokens that K3 did not choose."""
        self.text.draft = Draft()
        self.model.offer((), ())
