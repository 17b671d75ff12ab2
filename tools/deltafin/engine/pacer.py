"""Chooses each pass's drafts: from the model drafter, from the text drafter or none, and how long.

It deals in numbers alone. A draft of n guesses is expected to give the sum of the running products of their
chances, and each guess delays every sequence in the pass. The pacer takes what gives the most tokens a second.

The model drafter's guesses cost time even if none is checked. So it runs when its recent drafts would pay now; on
trial, at the start of a reply and after a draft that was right; and otherwise only as a rare probe.
"""

import itertools
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from deltafin.drafter.session import Ask, Proposal, Session
from deltafin.engine.acceptance import PUBLISHED_CHANCES, Guesses, ModelGuesses, ModelRecord
from deltafin.engine.draft import Draft, Drafter, ModelDrafter
from deltafin.engine.draft_costs import DraftCosts

LEAST_GAIN = 0.05  # tokens, beyond those that a draft's time would have given anyway
STAKE = 0.4  # of a pass: what a reply may lose on a model drafter that is never right
MOST_TRIES = 3
PROBE_SHARE = 0.003  # of the time, for a model drafter that does not pay

Chances = Sequence[float]  # of the guesses that a pass may check
TEXT, MODEL = 0, 1  # the places of a sequence's two offers


class Turn(NamedTuple):
    """A sequence that may get a draft of up to `limit` tokens. Without a session, the model does not draft for it."""

    guesses: Guesses
    ids: Sequence[int]
    limit: int
    session: Session | None = None


class Choice(NamedTuple):
    draft: tuple[int, ...]
    session: Session | None  # to go on with


class Pick(NamedTuple):
    source: int = TEXT
    length: int = 0
    gain: float = 0.0  # the tokens that it is expected to add


class Pacer:
    """One for an engine. With a `fixed_width` every draft is that long, and only its source is chosen."""

    def __init__(
        self, costs: DraftCosts, fixed_width: int | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.costs = costs
        self.fixed_width = fixed_width
        self._clock = clock
        self.forget()

    def forget(self) -> None:
        """Know nothing of the model drafter's acceptance, from the next reply on. The measured costs stay."""
        self._record = ModelRecord()
        self._passes_without_model = 0

    def begin(self) -> Guesses:
        """For a new reply. Tell it the tokens that each pass gives."""
        return Guesses(self._record)

    def choose(
        self, turns: Sequence[Turn], rows: int, drafter: Drafter | None, model: ModelDrafter | None
    ) -> list[Choice]:
        """For a pass in which `rows` sequences decode, of which `turns` may have a draft."""
        if self.fixed_width is not None:
            turns = [turn._replace(limit=min(turn.limit, self.fixed_width)) for turn in turns]
        if not turns or self.fixed_width == 0:
            return [Choice((), turn.session) for turn in turns]
        for turn in turns:
            turn.guesses.text.draft = drafter.propose(turn.ids, turn.limit) if drafter else Draft()
        texts = [self._text_chances(turn) for turn in turns]
        asks = {n: Ask(turn.session, turn.ids) for n, turn in enumerate(turns) if model and turn.session is not None}
        proposals: dict[int, Proposal] = {}
        if model and asks and self._wants_model(turns, texts, rows, len(asks)):
            proposals = self._run_model(model, asks)
        self._passes_without_model = 0 if proposals else self._passes_without_model + 1

        offers = [
            (text, self._model_chances(turn, proposals[n].confidences, rows) if n in proposals else ())
            for n, (turn, text) in enumerate(zip(turns, texts, strict=True))
        ]
        picks = self._picks(offers, rows, len(proposals))
        return [
            _take(turn, self._with_first_try(pick, offer, turn, n in asks), proposals.get(n))
            for n, (turn, offer, pick) in enumerate(zip(turns, offers, picks, strict=True))
        ]

    # Whether to run the model

    def _wants_model(self, turns: Sequence[Turn], texts: list[Chances], rows: int, asking: int) -> bool:
        cost = self.costs.model_run(asking, rows)
        if self.fixed_width is not None or self._passes_without_model * PROBE_SHARE >= cost:
            return True

        def speed(chances_of: Callable[[Turn], Chances]) -> float:
            offers = [(text, () if t.session is None else chances_of(t)) for t, text in zip(turns, texts, strict=True)]
            return best_picks(offers, rows, extra, cost)[1]

        def speed_with(confidences: Chances) -> float:
            return speed(lambda turn: self._model_chances(turn, confidences, rows))

        extra = self.costs.extra_position(rows)
        without = best_picks([(text,) for text in texts], rows, extra)[1]
        if statistics.fmean(map(speed_with, self._record.recent)) > without:
            return True
        on_trial = any(turn.session is not None and _is_on_trial(turn.guesses.model) for turn in turns)
        return on_trial and speed(lambda turn: PUBLISHED_CHANCES[: turn.limit]) > without

    def _run_model(self, model: ModelDrafter, asks: dict[int, Ask]) -> dict[int, Proposal]:
        began = self._clock()
        proposals = model.propose(list(asks.values()))
        self.costs.record_model(len(asks), self._clock() - began)
        return dict(zip(asks, proposals, strict=True))

    # What each drafter may offer

    def _text_chances(self, turn: Turn) -> Chances:
        """Its drafts grow from 1 to 3 to 7 guesses."""
        text = turn.guesses.text
        most = turn.limit if self.fixed_width else min(turn.limit, 2 * text.last_checked + 1)
        return [text.chance] * len(text.draft.tokens[:most])

    def _model_chances(self, turn: Turn, confidences: Chances, rows: int) -> Chances:
        """Until it has been right in this reply, only its first draft is checked, and as far as its record allows."""
        model = turn.guesses.model
        if self.fixed_width:
            most = turn.limit
        elif model.has_been_right or (not model.tries and model.record.is_good):
            most = min(turn.limit, self.costs.longest_draft(rows))
        else:
            at_stake = rows * self.costs.extra_position(rows) + 2 * self.costs.model_run(rows, rows)
            most = int(not model.tries and not model.record.is_bad and at_stake <= STAKE)
        return model.chances(confidences[:most])

    # What the pass checks

    def _picks(self, offers: Sequence[Sequence[Chances]], rows: int, proposals: int) -> list[Pick]:
        if self.fixed_width:
            return [max(_whole(offer), key=lambda pick: (pick.gain, pick.source)) for offer in offers]
        if not any(map(any, offers)):
            return [Pick()] * len(offers)
        cost = self.costs.model_run(proposals, rows) if proposals else 0.0
        picks, _ = best_picks(offers, rows, self.costs.extra_position(rows), cost)
        if self.costs.knows_only(rows + sum(pick.length for pick in picks)):  # a narrower pass, to time it
            return [pick._replace(length=pick.length // 2) for pick in picks]
        return picks

    def _with_first_try(self, pick: Pick, offer: Sequence[Chances], turn: Turn, has_model: bool) -> Pick:
        """Only a wider pass shows what one costs, so one guess is sometimes checked though it may not pay."""
        if pick.length:
            return pick
        if not has_model:
            return Pick(TEXT, int(bool(offer[TEXT]) and not turn.guesses.text.last_checked))
        worth_a_try = offer[MODEL] and offer[MODEL][0] > 0.5 and not self.costs.has_seen_two_widths
        return Pick(MODEL, 1) if worth_a_try else pick


def best_picks(
    offers: Sequence[Sequence[Chances]], rows: int, extra: float, overhead: float = 0.0
) -> tuple[list[Pick], float]:
    """For each sequence the best start of one of its offers, and the tokens that all then give in a plain pass's time.

    `extra` for each guess and `overhead` are shares of that time. A guess is worth checking if it is expected to give
    more than the pass would in its time. That depends on the other picks, so they are chosen again until they settle.
    """
    options = [[Pick(), *_starts(offer)] for offer in offers]
    picks, speed = [Pick()] * len(offers), rows / (1 + overhead)
    while True:
        better = [_best_at(speed * extra, own) for own in options]
        faster = (rows + sum(p.gain for p in better)) / (1 + overhead + extra * sum(p.length for p in better))
        if faster <= speed:
            return picks, speed
        picks, speed = better, faster


def _best_at(price: float, options: list[Pick]) -> Pick:
    return max(options, key=lambda pick: pick.gain - price * pick.length - LEAST_GAIN * bool(pick.length))


def _starts(offer: Sequence[Chances]) -> list[Pick]:
    return [
        Pick(source, length, gain)
        for source, chances in enumerate(offer)
        for length, gain in enumerate(itertools.accumulate(itertools.accumulate(chances, operator.mul)), start=1)
    ]


def _whole(offer: Sequence[Chances]) -> list[Pick]:
    return [pick for pick in _starts(offer) if pick.length == len(offer[pick.source])] or [Pick()]


def _is_on_trial(model: ModelGuesses) -> bool:
    if model.has_been_right:
        return not model.misses
    return model.tries < (1 if model.record.is_bad else MOST_TRIES)


def _take(turn: Turn, pick: Pick, proposal: Proposal | None) -> Choice:
    text, model = turn.guesses.text, turn.guesses.model
    session, tokens = turn.session, text.draft.tokens
    if proposal is not None:
        model.offer(proposal.tokens, proposal.confidences)
        model.tries += 2 if pick.source == MODEL else 1
        session, tokens = proposal.session, proposal.tokens if pick.source == MODEL else tokens
    if pick.source == TEXT and pick.length:
        text.last_checked = pick.length
    return Choice(tuple(tokens[: pick.length]), session)
