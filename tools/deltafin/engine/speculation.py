"""Speculative decoding: two kinds of drafter guess the next tokens, and a policy chooses which a pass checks.

A guess gives a token only if all before it in its draft are right, and it delays every sequence in the pass. A guess
that no pass checks is still compared with the token that comes out, which is free. So drafting can stop altogether,
and start again as soon as a drafter is right.
"""

import itertools
import operator
from collections import abc, deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from deltafin.console import warn
from deltafin.drafter.session import Ask, Proposal, Session
from deltafin.engine.cost import PassCost
from deltafin.engine.sequence import Sequence
from deltafin.settings import Settings
from deltafin.storage.plan import MAX_DRAFT_PASS

if TYPE_CHECKING:
    from deltafin.drafter.drafter import DSpark
    from deltafin.engine.passes import Outcome

TEXT_MEMORY, MODEL_MEMORY = 0.85, 0.95  # the weight that an average leaves to the past with each new guess
MODEL_SHARE = 0.05  # of a pass, for a run of the model drafter until that is timed: its share of a token's bytes
PROBE_SHARE = 0.003  # of the time, for running a model drafter that does not seem to pay
MOST_SAVINGS = 2 * MODEL_SHARE  # of a pass, for such probes
MOST_PLAIN_PASSES = 64  # in a row, before a likely guess is checked to time a wider pass


class Draft(NamedTuple):
    """`confidence` is the drafter's estimate of each token's chance, which the policy calibrates."""

    tokens: abc.Sequence[int] = ()
    confidence: float = 0.5


class Drafter(Protocol):
    """It guesses from the text alone, for free."""

    def propose(self, tokens: abc.Sequence[int], limit: int) -> Draft:
        """Up to `limit` tokens that may follow `tokens`, which are the prompt and the reply so far."""


class ModelDrafter(Protocol):
    """It reads the outputs of K3's layers `taps`, of which it keeps a session for each sequence."""

    @property
    def taps(self) -> tuple[int, ...]: ...

    def settle(self, sessions: abc.Sequence[Session]) -> list[Session]:
        """After a pass has extended them: the same sessions, perhaps in less memory."""

    def propose(self, asks: abc.Sequence[Ask]) -> list[Proposal]:
        """One for each. A call costs a read of the drafter's weights, however many are asked for."""


class NgramDrafter:
    """Finds the longest suffix that has occurred before, and proposes what followed it the last time."""

    LONGEST = 64
    CONFIDENCE = {1: 0.1, 2: 0.25, 3: 0.4}  # by the length of the match; a longer one has 0.6

    def propose(self, tokens: abc.Sequence[int], limit: int) -> Draft:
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


class Acceptance:
    """A drafter's moving average of right guesses, beside that of the confidences which it gave them."""

    def __init__(self, memory: float) -> None:
        self._memory = memory
        self._hits, self._confidences, self._guesses = 0.2, 0.2, 0.25  # trusted at first, but one miss outweighs that
        self.longest = 1  # of its next draft; it grows to 3 and then 7, as passes check that many

    @property
    def rate(self) -> float:
        return self._hits / self._guesses

    def chance(self, confidence: float) -> float:
        return min(0.98, confidence * self._hits / self._confidences)

    def add(self, hit: bool, confidence: float) -> None:
        self._hits = self._memory * self._hits + hit
        self._confidences = self._memory * self._confidences + confidence
        self._guesses = self._memory * self._guesses + 1


class Offer:
    """One drafter's latest guesses for one reply, until they are proved right or wrong."""

    def __init__(self, acceptance: Acceptance) -> None:
        self.acceptance = acceptance
        self.open: deque[tuple[int, float]] = deque()  # each token, and its confidence

    def replace(self, tokens: Iterable[int], confidences: Iterable[float]) -> None:
        self.open = deque(zip(tokens, (max(0.01, confidence) for confidence in confidences), strict=False))

    def gains(self, limit: int) -> list[float]:
        """The tokens that each guess is expected to add."""
        return _gains(self.acceptance.chance(confidence) for _, confidence in itertools.islice(self.open, limit))

    def take(self, width: int) -> tuple[int, ...]:
        self.acceptance.longest = max(self.acceptance.longest, 2 * width + 1)
        return tuple(token for token, _ in self.open)[:width]


class Guesses:
    """A reply's two offers. Whether one text repeats says nothing about the next, so that average is its own."""

    def __init__(self, model_acceptance: Acceptance) -> None:
        self.text, self.model = Offer(Acceptance(TEXT_MEMORY)), Offer(model_acceptance)

    def observe(self, tokens: abc.Sequence[int]) -> None:
        """Score the open guesses against the tokens that a pass gave."""
        for offer, token in itertools.product((self.text, self.model), tokens):
            if offer.open:
                guess, confidence = offer.open.popleft()
                offer.acceptance.add(guess == token, confidence)
                if guess != token:
                    offer.open.clear()

    def withdraw(self) -> None:
        """Drop them unscored, because the reply went on with forced tokens."""
        self.text.open.clear()
        self.model.open.clear()


class DraftTurn(NamedTuple):
    """A sequence that may get a draft of up to `limit` tokens. Without a session, the model does not draft for it."""

    guesses: Guesses
    ids: abc.Sequence[int]
    limit: int
    session: Session | None


class DraftPolicy:
    """Chooses for the most tokens a second, from numbers alone.

    With a `fixed_width` every draft is that long, and only its drafter is chosen.
    """

    def __init__(self, cost: PassCost, fixed_width: int | None = None) -> None:
        self._cost = cost
        self._fixed_width = fixed_width
        self._model_acceptance = Acceptance(MODEL_MEMORY)
        self._model_shares = deque([MODEL_SHARE], maxlen=2)  # the lesser counts, since a first run also loads it
        self._savings = MOST_SAVINGS  # the time that probes may still lose, in passes
        self._plain_passes = MOST_PLAIN_PASSES
        self._most_guesses = 1  # in one pass. It grows by steps, since a much wider pass has an unknown cost.

    def begin(self) -> Guesses:
        return Guesses(self._model_acceptance)

    def choose(
        self,
        turns: abc.Sequence[DraftTurn],
        rows: int,
        drafter: Drafter | None,
        ask_model: Callable[[list[Ask]], list[Proposal]],
    ) -> list[tuple[tuple[int, ...], Session | None]]:
        """Each turn's draft and its session to go on with, for a pass in which `rows` sequences decode."""
        sessions = [turn.session for turn in turns]
        if not turns or self._fixed_width == 0:
            return [((), session) for session in sessions]
        for turn in turns:
            tokens, confidence = drafter.propose(turn.ids, turn.limit) if drafter else ((), 0.0)
            turn.guesses.text.replace(tokens, itertools.repeat(confidence))
        offers, drafting_s = [turn.guesses.text for turn in turns], 0.0
        gains = list(map(self._gains, offers, turns))

        asks = {n: Ask(turn.session, turn.ids) for n, turn in enumerate(turns) if turn.session is not None}
        unit_s = self._cost.seconds(1) * (1 + len(asks)) / 2  # sequences share the drafter's reads, not its arithmetic
        if asks and self._wants_model(turns, gains, rows, min(self._model_shares) * unit_s):
            began_at = self._cost.clock()
            for n, proposal in zip(asks, ask_model(list(asks.values())), strict=True):
                offer, sessions[n] = turns[n].guesses.model, proposal.session
                offer.replace(proposal.tokens, proposal.confidences)
                if sum(own := self._gains(offer, turns[n])) >= sum(gains[n]):
                    offers[n], gains[n] = offer, own
            if self._cost.is_known:
                self._model_shares.append((self._cost.clock() - began_at) / unit_s)
            drafting_s = min(self._model_shares) * unit_s

        widths = list(map(len, gains)) if self._fixed_width else self._widths(gains, rows, drafting_s)
        return list(zip(map(Offer.take, offers, widths), sessions, strict=True))

    def _gains(self, offer: Offer, turn: DraftTurn) -> list[float]:
        return offer.gains(min(turn.limit, self._fixed_width or offer.acceptance.longest))

    def _wants_model(
        self, turns: abc.Sequence[DraftTurn], text_gains: list[list[float]], rows: int, drafting_s: float
    ) -> bool:
        """Its guesses take time even if none is checked. So it runs if its average would pay, or else as a probe,
        once enough has been saved up for the expected loss."""
        usual = ([] if turn.session is None else _gains([self._model_acceptance.rate] * turn.limit) for turn in turns)
        hoped = [max(both, key=sum) for both in zip(text_gains, usual, strict=True)]
        loss = max(0, self._fastest(text_gains, rows, 0)[0] / self._fastest(hoped, rows, drafting_s)[0] - 1)
        self._savings = min(self._savings + PROBE_SHARE, max(loss, MOST_SAVINGS))
        if loss > self._savings:
            return bool(self._fixed_width)
        self._savings -= loss
        return True

    def _widths(self, gains: list[list[float]], rows: int, drafting_s: float) -> list[int]:
        """Only a wider pass shows what one costs, so now and then a likely guess is checked though it may not pay."""
        _, widths = self._fastest(gains, rows, drafting_s)
        firsts = [own[0] if own else 0.0 for own in gains]
        if not any(widths) and self._plain_passes >= MOST_PLAIN_PASSES and max(firsts) >= 0.5:
            widths[firsts.index(max(firsts))] = 1
        self._most_guesses = max(self._most_guesses, 3 * sum(widths) + 1)
        self._plain_passes = 0 if any(widths) else self._plain_passes + 1
        return widths

    def _fastest(self, gains: list[list[float]], rows: int, drafting_s: float) -> tuple[float, list[int]]:
        """The most tokens a second, and how many guesses of each sequence give that: the likeliest of them all."""
        ranked = sorted(((gain, n) for n, own in enumerate(gains) for gain in own), reverse=True)[: self._most_guesses]
        tokens = itertools.accumulate((gain for gain, _ in ranked), initial=rows)
        speeds = [total / (drafting_s + self._cost.seconds(rows + count)) for count, total in enumerate(tokens)]
        chosen = [n for _, n in ranked[: speeds.index(max(speeds))]]
        return max(speeds), [chosen.count(n) for n in range(len(gains))]


class Drafters:
    """An engine's `text` drafter and its `model` drafter. Either may be None, or be replaced between requests.

    The model drafter's first failure only ends its drafting: it is closed, and `on_failure` is called to put its
    memory to other use.
    """

    def __init__(self, settings: Settings, cost: PassCost, model: "DSpark | None", on_failure: Callable[[], None]):
        self.text: Drafter | None = NgramDrafter() if settings.spec else None
        self.model: ModelDrafter | None = model
        self._loaded = model  # the one to close, whatever has replaced it
        self._on_failure = on_failure
        self._policy = DraftPolicy(cost, settings.draft_tokens)
        self._widest_pass = min(settings.pass_tokens or MAX_DRAFT_PASS, MAX_DRAFT_PASS)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.model.taps if self.model else ()

    def begin(self, sequence: Sequence) -> None:
        only_scored = sequence.request.scores and sequence.most_new <= 1
        sequence.session = None if self.model is None or only_scored else Session()
        sequence.guesses = self._policy.begin()

    def draft(self, sequences: abc.Sequence[Sequence]) -> None:
        """Set the `draft` of all that decode in the next pass. Forced tokens are a draft that cannot be wrong."""
        turns: dict[Sequence, DraftTurn] = {}
        for sequence in sequences:
            limit = min(sequence.most_new - len(sequence.reply), self._widest_pass) - 1
            sequence.draft = sequence.forced[:limit]
            if limit > 0 and not sequence.forced and (self.text or self.model):
                session = sequence.session if self.model else None
                turns[sequence] = DraftTurn(sequence.guesses, sequence.text.ids, limit, session)
        choices = self._policy.choose(list(turns.values()), len(sequences), self.text, self._ask_model)
        for sequence, choice in zip(turns, choices, strict=True):
            sequence.draft, sequence.session = choice

    def feed_certain(self, outcomes: abc.Sequence["Outcome"]) -> None:
        """Give the sessions the taps of the rows that were no guesses. A prompt's are many, so they are settled now."""
        fed = {}
        for outcome in outcomes:
            sequence, start, stop, *_ = outcome.segment
            if self.model is None:
                sequence.session = None
            elif sequence.session is not None and (taps := outcome.taps(start, stop)) is not None:
                fed[sequence] = sequence.session.extended(start, taps)
        settled = []
        try:
            if self.model and fed:
                settled = self.model.settle(list(fed.values()))
        except Exception as error:
            self._give_up(error)
        for sequence, session in itertools.zip_longest(fed, settled):  # after a failure, each gets None
            sequence.session = session

    def feed_accepted(self, outcome: "Outcome", accepted: int) -> None:
        sequence, start = outcome.segment.sequence, outcome.segment.stop
        if accepted and sequence.session is not None and (taps := outcome.taps(start, start + accepted)) is not None:
            sequence.session = sequence.session.extended(start, taps)

    def _ask_model(self, asks: list[Ask]) -> list[Proposal]:
        assert self.model is not None
        try:
            return self.model.propose(asks)
        except Exception as error:
            self._give_up(error)
        return [Proposal((), (), ask.session) for ask in asks]

    def _give_up(self, error: Exception) -> None:
        self.model = None
        warn_of_drafter(error)
        if self._loaded is not None:
            self._loaded.close()
        self._on_failure()


def warn_of_drafter(error: Exception) -> None:
    warn(f"going on without the drafter, which changes only the speed. It failed: {str(error) or repr(error)}")


def _gains(chances: Iterable[float]) -> list[float]:
    """The expected tokens from each guess of a draft: the chance that it and all before it are right."""
    return list(itertools.accumulate(chances, operator.mul))
