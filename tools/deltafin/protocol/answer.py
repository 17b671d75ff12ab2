"""A request's answer: its sequences in the engine, and the text and events that their tokens become."""

import threading
from collections import abc, deque
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from deltafin import memory
from deltafin.console import warn_once
from deltafin.engine.request import Progress, Request, Score, Stats, Token
from deltafin.engine.sequence import Listener, Sequence
from deltafin.errors import Cancelled, DeltafinError
from deltafin.notify import Notice
from deltafin.protocol.events import Delta, Event, Finished, Started, Usage, Wrote
from deltafin.protocol.parsing import ParsedRequest
from deltafin.text.conversation import ToolCall
from deltafin.text.reply import Piece, ReplyParser, StopFilter
from deltafin.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from deltafin.engine.engine import Engine

# What an answer holds at its peak, in the journal, the events, the encoder's documents and their JSON.
CHOICE_BYTES = 16 << 10
CONSTRAINT_BYTES = 256 << 10
PROMPT_TOKEN_BYTES = 200  # once for all the samples of a prompt
SAMPLE_TOKEN_BYTES = 24  # and for each of them
PROMPT_SCORE_BYTES = 360
NEW_TOKEN_BYTES = 1 << 10
NEW_SCORE_BYTES = 800
TOKENS_AHEAD = 64  # for each choice of an answer whose length is not known
MOST_SCORED_AHEAD = 4096  # a higher limit is seldom meant to be reached


class Transcript:
    """The sum of some deltas."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.reasoning = ""
        self.content = ""
        self.tool_calls: list[ToolCall] = []

    def add(self, delta: Delta) -> Delta:
        self.ids += [delta.token.id] if delta.token else []
        self.reasoning += delta.reasoning
        self.content += delta.content
        self.tool_calls += delta.calls
        return delta

    def message(self) -> dict[str, Any]:
        """As an OpenAI message. Sent back unchanged, it lets the next turn reuse this one's state."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning}
        if self.tool_calls:
            message["tool_calls"] = [call.entry() for call in self.tool_calls]
        return message


class Reply(Transcript):
    """Parses one choice's tokens into reasoning, content and calls. Without a tokenizer there are ids and no text.

    `thinking` is the chat prompt's, or None for a raw completion. Stop strings apply to the content only.
    """

    def __init__(self, tokenizer: Tokenizer | None, thinking: bool | None, stop: abc.Sequence[str] = ()) -> None:
        super().__init__()
        self.finish_reason: str | None = None  # "stop", "length" or "tool_calls"; None until then, or if cut short
        self._parser = ReplyParser(tokenizer, thinking) if tokenizer else None
        self.stops = StopFilter(stop)

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def feed(self, token: Token) -> Delta:
        return self._take(token, self._parser.feed([token.id]) if self._parser else Piece())

    def finish(self, reason: str | None) -> Delta | None:
        """No more tokens come, for the engine's `reason`. Returns the text that had been held back, if any."""
        self.finish_reason = "tool_calls" if reason == "stop" and self.tool_calls and not self.stops.found else reason
        if self.stops.found or self._parser is None:
            return None
        delta = self._take(None, self._parser.finish())
        return delta if delta.reasoning or delta.content else None

    def _take(self, token: Token | None, piece: Piece) -> Delta:
        content = self.stops.feed(piece.content)
        if token is None or piece.calls:  # the content is over, and a stream should end it before a call
            content += self.stops.flush()
        return self.add(Delta(token, piece.reasoning, content, piece.calls))


def reserve_answer(parsed: ParsedRequest, more_bytes: int = 0, wait_s: float = 0) -> memory.Reservation:
    """Its memory at the start. It reserves more if its replies outgrow that."""
    lengths = [len(request.prompt_ids) for request in parsed.requests[:: parsed.samples]]
    nbytes = more_bytes + PROMPT_TOKEN_BYTES * sum(lengths)
    for request in parsed.requests:
        scores_bytes = PROMPT_SCORE_BYTES * (2 + (request.top_logprobs or 0)) if request.score_prompt else 0
        nbytes += CHOICE_BYTES + (CONSTRAINT_BYTES if request.constraint else 0)
        nbytes += len(request.prompt_ids) * (SAMPLE_TOKEN_BYTES + scores_bytes)
        nbytes += _tokens_ahead(request) * _new_token_bytes(request)
    what = "The answer" if parsed.requests[0].top_logprobs is None else "The answer, with its log-probabilities,"
    memory.require(nbytes, what, context=max(lengths))
    return memory.reserve(nbytes, what, wait_s=wait_s)


def _tokens_ahead(request: Request) -> int:
    """Scores are large, so all that a request allows for count, and it does not fail hours later."""
    if request.max_new is None:
        return TOKENS_AHEAD
    return min(request.max_new, TOKENS_AHEAD if request.top_logprobs is None else MOST_SCORED_AHEAD)


def _new_token_bytes(request: Request) -> int:
    return NEW_TOKEN_BYTES + (0 if request.top_logprobs is None else NEW_SCORE_BYTES * (1 + request.top_logprobs))


class AnswerListener:
    """Hears of one answer, on the model's thread. An exception here fails that answer and no other."""

    answer: "Answer"  # set when it is submitted, before any of the calls below
    held: memory.Reservation | None = None  # from `reserve_answer`, if it keeps the answer past its end
    notifies = True  # False if this is only a stretch or a copy of some work, whose own end goes to K3_NOTIFY

    @property
    def has_unread(self) -> bool:
        """Whether it holds text that has not reached the user. The answer's journals are kept for as long."""
        return False

    def on_progress(self, progress: Progress) -> None:
        """Before each pass that a choice is in, and after each layer."""

    def on_prompt_logits(self, logits: np.ndarray) -> None:
        """The next rows [positions, vocabulary] of a request for `prompt_logits`."""

    def on_event(self, event: Event) -> None:
        """An answer that fails or is cancelled still gives the text that was held back, but no last `Finished`."""

    def on_end(self, answer: "Answer") -> None:
        """Called once, when it has `finished` or an `error`. Its journals are deleted only after this has returned."""


class Answer:
    """One sequence for each choice. If one of them fails, the others are cancelled. Any thread may read and cancel."""

    def __init__(
        self,
        parsed: ParsedRequest,
        tokenizer: Tokenizer | None,
        listener: AnswerListener,
        cancel: threading.Event | None = None,
    ) -> None:
        self.parsed, self.listener, listener.answer = parsed, listener, self
        self._held = listener.held or reserve_answer(parsed)
        self.tokens_ahead = sum(map(_tokens_ahead, parsed.requests))  # those that `_held` still has room for
        self.replies = [Reply(tokenizer, parsed.thinking, parsed.stop) for _ in parsed.requests]
        self.sequences = [Sequence(request, _Choice(self, i), cancel) for i, request in enumerate(parsed.requests)]
        self.finished: Finished | None = None  # the last event
        self.error: BaseException | None = None
        self.notice: Notice | None = None
        self._unfinished = len(self.sequences)
        self._used = Usage()  # by the choices that have finished

    @property
    def ended(self) -> bool:
        return not self._unfinished

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.cancel()

    def rewind(self) -> None:
        """Make new sequences, for another engine. The listener does not hear the tokens that they repeat."""
        for sequence, reply in zip(self.sequences, self.replies, strict=True):
            cast(_Choice, sequence.listener).repeats = deque(reply.ids)
        self.sequences = [Sequence(old.request, old.listener, old.cancel_event) for old in self.sequences]

    def usage(self) -> Usage:
        """So far, of all its choices."""
        return sum(map(self._usage_of, range(len(self.sequences))), Usage())

    def progress(self) -> dict[str, Any] | None:
        """Of its first unfinished choice, once that has begun."""
        progress = next((sequence.progress for sequence in self.sequences if not sequence.ended), None)
        return asdict(progress) if progress else None

    def reserve_ahead(self, sequence: Sequence) -> None:
        """A reply that has filled the budget ends as at the end of the context. If other requests have the memory,
        this raises NoMemory, and a retry goes on from the journal."""
        token_bytes = _new_token_bytes(self.parsed.requests[0])
        tokens = max(1, memory.SMALL_BYTES // 4 // token_bytes)
        nbytes = self._held.nbytes + tokens * token_bytes
        try:
            memory.require(nbytes, "A longer answer", context=sequence.length + tokens)
        except memory.NoMemory:
            warn_once("a reply has filled the memory budget, so it ends there; raise K3_RAM_GB for longer ones.")
            sequence.most_new = len(sequence.reply)
        else:
            self._held.resize(nbytes, wait_s=0, urgent=True)
            self.tokens_ahead += tokens

    def end_choice(self, index: int, error: BaseException | None) -> None:
        self._unfinished -= 1
        try:
            if error is None and self.error is None:
                self._finish(index)
        except Exception as failure:
            error = failure
        if error is not None:
            if self.error is None and not self.ended:
                self.cancel()
            if isinstance(self.error, Cancelled | None):  # keep the cause, not the cancellations that it led to
                self.error = error
        if self.ended:
            if self.listener.held is None:
                self._held.release()
            self.notify(self.error)
            self.listener.on_end(self)

    def notify(self, error: BaseException | None) -> None:
        if self.notice and not isinstance(error, Cancelled):
            self.notice.post(error is not None, f"{self.usage().new:,} tokens")

    def _finish(self, index: int) -> None:
        reply = self.replies[index]
        assert reply.finish_reason is not None
        self._used += self._usage_of(index)
        finished = Finished(index, reply.finish_reason, reply.stops.found, reply, self._used, last=self.ended)
        self.listener.on_event(finished)
        if self.ended:
            self.finished = finished

    def _usage_of(self, index: int) -> Usage:
        """The first sample of a prompt counts the prompt."""
        sequence, first = self.sequences[index], index % self.parsed.samples == 0
        prompt, cached = (len(sequence.request.prompt), sequence.stats.reused_tokens) if first else (0, 0)
        return Usage(prompt, cached, len(sequence.reply), self.replies[index].reasoning_tokens)


class _Choice(Listener):
    """Turns what the engine tells of one sequence into the answer's events."""

    def __init__(self, answer: Answer, index: int) -> None:
        self._answer, self._index = answer, index
        self._listener, self._reply = answer.listener, answer.replies[index]
        self._started = False
        self.repeats: deque[int] = deque()  # the ids that it was given before its answer was rewound

    @property
    def has_unread(self) -> bool:
        return self._listener.has_unread

    def on_progress(self, progress: Progress) -> None:
        self._listener.on_progress(progress)

    def on_prompt_logits(self, logits: np.ndarray) -> None:
        self._listener.on_prompt_logits(logits)

    def on_token(self, token: Token) -> bool:
        if self.repeats:
            if token.id != self.repeats.popleft():
                raise DeltafinError("The reply so far was not saved, so it cannot go on; ask again.")
            return bool(self._reply.stops.found) and not self.repeats
        self._answer.tokens_ahead -= 1
        if self._answer.tokens_ahead < 0:
            self._answer.reserve_ahead(self._answer.sequences[self._index])
        self._send(self._reply.feed(token))
        return bool(self._reply.stops.found)

    def on_end(self, sequence: Sequence) -> None:
        error = sequence.error
        try:
            held_back = self._reply.finish(sequence.finish_reason)
            if error is None or held_back:
                self._send(held_back)
        except Exception as failure:  # the listener must hear of the end in any case
            error = failure
        self._answer.end_choice(self._index, error)

    def _send(self, delta: Delta | None) -> None:
        if not self._started:
            self._started, sequence = True, self._answer.sequences[self._index]
            scores = sequence.journal.prompt_scores if sequence.request.score_prompt else None
            self._listener.on_event(Started(self._index, sequence.stats.reused_tokens, scores))
        if delta is not None:
            self._listener.on_event(Wrote(self._index, delta))


class DeltaStream(AnswerListener):
    """An answer of one choice as an iterator, for a caller on the model's thread.

    Asking for the next delta runs the engine, which serves the other answers too. Closing it before the end is an
    interruption, and the same request will carry on from there.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._ready: deque[Delta] = deque()
        self._over = False

    @property
    def sequence(self) -> Sequence:
        return self.answer.sequences[0]

    @property
    def reply(self) -> Reply:
        return self.answer.replies[0]

    @property
    def stats(self) -> Stats:
        return self.sequence.stats

    @property
    def prompt_scores(self) -> list[Score]:
        return self.sequence.journal.prompt_scores

    @property
    def has_unread(self) -> bool:
        return bool(self._ready)

    def on_event(self, event: Event) -> None:
        if isinstance(event, Wrote):
            self._ready.append(event.delta)

    def close(self) -> None:
        self._over = True
        if self._ready or not self.sequence.ended:
            self.sequence.cancel()
            self._engine.end_stopped()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if self._over:
            raise StopIteration
        if not (self._ready or self.sequence.ended):
            self._engine.run_until(lambda: bool(self._ready) or self.sequence.ended, urgent=self.sequence)
        if not self._ready:
            self._over = True
            raise self.answer.error or StopIteration
        delta = self._ready.popleft()
        if self.sequence.ended and not self._ready:
            self._engine.end_stopped()  # all of it has been read, so its journal may be deleted
        return delta

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
