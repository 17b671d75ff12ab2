"""A request on its way through the engine, and its share of one pass. Nothing here imports torch."""

import threading
import time
import traceback
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from deltafin import host
from deltafin.engine.request import PictureSpan, Progress, Prompt, Request, Stats, Token
from deltafin.errors import Cancelled, DeltafinError

if TYPE_CHECKING:
    from deltafin.drafter.session import Session
    from deltafin.engine.cache.journal import Journal
    from deltafin.engine.cache.snapshot import Snapshot, SnapshotName
    from deltafin.engine.decoding import Sampler, ThinkingMeter
    from deltafin.engine.speculation import Guesses

LEAST_SHARED = 16  # a shorter prefix is cheaper to compute again than to wait for or to keep


@dataclass(frozen=True)
class PrefillPosition:
    """How far a state has come: `computed_tokens` have been through every layer, and those from there to `end`
    through `layers_done` layers.

    A `stateless` pass scores a whole text that nobody will continue, so it keeps no layer's state.
    """

    end: int = 0
    computed_tokens: int = 0
    layers_done: int = 0
    stateless: bool = False

    @property
    def rows(self) -> int:
        """The tokens of the pass that it lies in."""
        return self.end - self.computed_tokens

    @property
    def finished(self) -> bool:
        """Whether it lies between two passes."""
        return self.computed_tokens == self.end

    @property
    def embedded_tokens(self) -> int:
        """The tokens whose embeddings, or features, are needed no more."""
        return self.end if self.layers_done else self.computed_tokens

    def serves(self, first_wanted: int) -> bool:
        """Whether logits can still be had from that position on. A finished snapshot has those of its last token."""
        return self.computed_tokens <= (first_wanted + 1 if self.finished else first_wanted)

    def worth(self, layers: int) -> float:
        """The work that it holds, in tokens."""
        return self.computed_tokens + self.rows * self.layers_done / (layers + 1)


class Listener:
    """Hears of one sequence, on the model's thread. An exception here fails that sequence and no other."""

    @property
    def has_unread(self) -> bool:
        """Whether it holds tokens that have not reached the user. The journal is kept for as long."""
        return False

    def on_progress(self, progress: Progress) -> None:
        """Before each pass that it is in, and after each layer."""

    def on_prompt_logits(self, logits: np.ndarray) -> None:
        """The next rows [positions, vocabulary] of a request for `prompt_logits`."""

    def on_token(self, token: Token) -> bool:
        """Return True to end the reply with this token, at a stop string say."""
        return False

    def on_end(self, sequence: "Sequence") -> None:
        """Called once, when it has a `finish_reason` or an `error`. Its journal is deleted only after this."""


class SnapshotRank(IntEnum):
    """Why a snapshot inside a prompt is wanted. If a pass has no room for all, the last go without."""

    BRANCH = 0  # another prompt shares exactly this much
    PREAMBLE = 1  # the system prompt and the tools end here, or the documents do
    AFTER_PICTURE = 2  # another question about it may follow
    INTERVAL = 3
    MESSAGES = 4  # only the generation prompt follows
    BEFORE_PICTURE = 5  # the same words may come with another one
    BEFORE_CHOICE = 6  # a scored text may come again with another ending


@dataclass(eq=False)
class Sequence:
    """Any thread may make one, read it and cancel it. Only the model's thread changes the rest."""

    request: Request
    listener: Listener = field(default_factory=Listener)
    cancel_event: threading.Event | None = None
    cancelled: bool = False
    group: "tuple[Sequence, ...]" = field(default=(), repr=False)  # all that were submitted with it

    # Its reply
    reply: list[int] = field(default_factory=list)
    next_scored: int | None = None  # the first position of the prompt whose logits are still owed
    draft: tuple[int, ...] = ()  # for its next pass
    session: "Session | None" = field(default=None, repr=False)  # None if the model drafter does not draft for it
    journal: "Journal" = field(init=False, repr=False)  # this and the next three exist once it has begun
    sampler: "Sampler" = field(init=False, repr=False)
    guesses: "Guesses" = field(init=False, repr=False)
    most_new: int = field(init=False, repr=False)  # its request's limit, or what the context leaves
    thinking: "ThinkingMeter | None" = field(default=None, repr=False)
    tower_bytes: int = 0  # the most that the vision tower takes for one of its pictures

    # Its state
    position: PrefillPosition = PrefillPosition()  # of its state, or of the saved one that it would continue from
    resident: bool = False  # its state is in memory: in the next field, or in the pass that it is in
    state_between_passes: "Snapshot | None" = field(default=None, repr=False)

    # What is saved of it
    snapshot_at: dict[int, SnapshotRank] = field(default_factory=dict)  # the wanted ones, by the length of the prefix
    found: "SnapshotName | None" = None  # the saved state that it would continue from
    checkpoints: "list[SnapshotName]" = field(default_factory=list)  # at most one inside a pass, and one between two
    kept_length: int = 0  # of its last snapshot
    saved_at: float = 0.0
    is_erased: bool = False  # the user has deleted its text, so nothing more of it is saved

    # How it is going
    stats: Stats = field(default_factory=Stats)
    progress: Progress | None = None
    began_at: float | None = None
    decode_began: tuple[float, int] | None = None  # the time of its first computed token, and the reply's length then
    finish_reason: str | None = None  # "stop" or "length"
    error: BaseException | None = None
    ended: bool = False

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.reply)

    @property
    def tokens_left(self) -> int:
        """Those that have not been through every layer."""
        return self.length - self.position.computed_tokens

    @property
    def text(self) -> Prompt:
        """The prompt and the reply so far."""
        return self.request.prompt.extended(self.reply) if self.reply else self.request.prompt

    @property
    def forced(self) -> tuple[int, ...]:
        """The tokens that come next whatever the logits say."""
        return self.thinking.forced if self.thinking else ()

    @property
    def first_wanted(self) -> int:
        """The first position whose logits it needs."""
        return self.length - 1 if self.next_scored is None else self.next_scored

    @property
    def decoding(self) -> bool:
        return self.decode_began is not None and self.tokens_left == 1

    @property
    def only_scores(self) -> bool:
        """It needs nearly every position's logits and no later pass, so its state is of no use to anyone."""
        scores_all = self.next_scored is not None and self.next_scored < LEAST_SHARED
        return scores_all and self.request.max_new in (0, 1) and not self.reply

    @property
    def shares_scores(self) -> bool:
        """It scores its prompt from the first token on, so its snapshots can carry those scores to other requests."""
        return self.request.score_prompt and not (self.request.prompt_logits or self.request.first_scored)

    @property
    def must_stop(self) -> bool:
        return self.cancelled or self.error is not None or bool(self.cancel_event and self.cancel_event.is_set())

    def can_take_scores_of(self, other: "Sequence") -> bool:
        """Whether the other computes the scores that this one wants, for enough of its prompt to be worth waiting for.

        Waiting costs a pass more, which on K3 pays once a third of the tokens are shared.
        """
        own, theirs = self.request, other.request
        if not (own.score_prompt and other.shares_scores) or self.next_scored is None or self.position.stateless:
            return False
        start = own.prompt.data_of(max(LEAST_SHARED, len(own.prompt) // 3))
        return (own.top_logprobs or 0) <= (theirs.top_logprobs or 0) and theirs.prompt.data.startswith(start)

    def pictures_held(self, stop: int | None) -> tuple[PictureSpan, ...]:
        """Those whose features are in memory during a pass that takes it to `stop`, or that it sits out."""
        return self.request.prompt.pictures_held(self.position.embedded_tokens, stop or self.position.embedded_tokens)

    def take_state(self) -> "Snapshot | None":
        """Hand the state over. A pass can free each layer's old state only if the sequence does not hold it too."""
        state, self.state_between_passes = self.state_between_passes, None
        return state

    def report(self, progress: Progress) -> None:
        self.progress = progress
        try:
            self.listener.on_progress(progress)
        except Exception as error:
            self.fail(error)

    def complete_stats(self) -> None:
        now = time.perf_counter()
        first_token = self.decode_began[0] if self.decode_began else now
        self.stats.prefill_s, self.stats.decode_s = first_token - (self.began_at or now), now - first_token
        self.stats.peak_rss_bytes = host.peak_resident_bytes()

    def cancel(self) -> None:
        """It leaves after the running layer, with Cancelled as its error and its work saved."""
        self.cancelled = True

    def fail(self, error: BaseException) -> None:
        """The same, with this error."""
        self.error = detach(error)


def detach(error: BaseException) -> BaseException:
    """Drop its traceback, whose frames would keep a whole pass in memory. A bug keeps that as text."""
    if isinstance(error, Exception) and not isinstance(error, DeltafinError | OSError | Cancelled):
        error.add_note("".join(traceback.format_exception(error)))
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


class Segment(NamedTuple):
    """One sequence's rows in a pass: its tokens from `start` to `stop`, then a draft."""

    sequence: Sequence
    start: int
    stop: int
    draft: tuple[int, ...] = ()
    snapshot_at: tuple[int, ...] = ()  # ascending lengths between `start` and `stop`

    @property
    def width(self) -> int:
        return self.stop - self.start + len(self.draft)

    @property
    def end(self) -> int:
        """The length of the context with its draft."""
        return self.stop + len(self.draft)

    @property
    def first_logits(self) -> int:
        """Logits are computed from this position on. The last certain token's always are, for its snapshot."""
        return min(max(self.sequence.first_wanted, self.start), self.stop - 1)

    def progress(self, layer: int, layers: int, waiting_for: str | None = None) -> Progress:
        sequence, rate = self.sequence, None
        prompt, new = len(sequence.request.prompt), len(sequence.reply)
        if sequence.decode_began is not None and new > sequence.decode_began[1]:
            rate = (time.perf_counter() - sequence.decode_began[0]) / (new - sequence.decode_began[1])
        phase, done = "decode" if sequence.decoding else "prefill", min(self.start, prompt)
        return Progress(phase, layer, layers, self.width, done, prompt, new, rate, waiting_for=waiting_for)
