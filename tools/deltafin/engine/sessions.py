"""Feeding the model drafter: each sequence's session gets the taps of the rows that it keeps, and of no others."""

from collections import abc
from collections.abc import Callable

from deltafin.console import warn
from deltafin.drafter.drafter import DSpark
from deltafin.drafter.session import Ask, Proposal, Session
from deltafin.engine.draft import ModelDrafter
from deltafin.engine.passes import Outcome
from deltafin.engine.sequence import Sequence


class Sessions:
    """It stands between the engine and the drafter, whose first failure ends its use and harms nothing else.

    The drafter that it began with is closed then, and `on_failure` is called to put its memory to other use.
    """

    def __init__(self, drafter: DSpark | None, on_failure: Callable[[], None]) -> None:
        self._loaded = drafter
        self._on_failure = on_failure
        self.use(drafter)

    def use(self, drafter: ModelDrafter | None) -> None:
        self.drafter, self.taps = drafter, drafter.taps if drafter else ()

    def begin(self, sequence: Sequence) -> None:
        only_scored = sequence.request.scores and sequence.most_new <= 1
        sequence.session = None if self.drafter is None or only_scored else Session()

    def feed_certain(self, outcomes: abc.Sequence[Outcome]) -> None:
        """The rows of a pass that were no draft. A prompt's are many, so they are reduced to latents at once."""
        fed = {}
        for outcome in outcomes:
            segment, sequence = outcome.segment, outcome.segment.sequence
            if self.drafter is None:
                sequence.session = None
            elif sequence.session is not None and (taps := outcome.taps(segment.start, segment.stop)) is not None:
                fed[sequence] = sequence.session.extended(segment.start, taps)
        for sequence, session in zip(fed, self.settle(list(fed.values())), strict=True):
            sequence.session = session if self.drafter else None

    def feed_accepted(self, outcome: Outcome, accepted: int) -> None:
        sequence, start = outcome.segment.sequence, outcome.segment.stop
        if accepted and sequence.session is not None and (taps := outcome.taps(start, start + accepted)) is not None:
            sequence.session = sequence.session.extended(start, taps)

    def settle(self, sessions: abc.Sequence[Session]) -> list[Session]:
        try:
            if self.drafter is not None and sessions:
                return self.drafter.settle(sessions)
        except Exception as error:
            self._give_up(error)
        return list(sessions)

    def propose(self, asks: abc.Sequence[Ask]) -> list[Proposal]:
        try:
            if self.drafter is not None:
                return self.drafter.propose(asks)
        except Exception as error:
            self._give_up(error)
        return [Proposal((), (), ask.session) for ask in asks]

    def _give_up(self, error: Exception) -> None:
        self.use(None)
        warn_of_drafter(error)
        if self._loaded is not None:
            self._loaded.close()
        self._on_failure()


def warn_of_drafter(error: Exception) -> None:
    warn(f"going on without the drafter, which changes only the speed. It failed: {str(error) or repr(error)}")
