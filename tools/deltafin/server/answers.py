"""The sequences of one request, and the events that their tokens become, on the model's thread."""

import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from deltafin.engine.reply import Delta, Reply
from deltafin.engine.request import Progress, Request, Token
from deltafin.engine.sequence import Listener, Sequence
from deltafin.errors import Cancelled
from deltafin.server.events import Event, Finished, Started, Usage, Wrote
from deltafin.server.parsing import ParsedRequest
from deltafin.text.tokenizer import Tokenizer


class Answer:
    """Set `send` and `on_end`, and submit its `sequences`. If one of them fails, the others are cancelled.

    `send` gets every event but the last. That one is `finished()`, so that `on_end` can free the request's place first.
    """

    def __init__(self, parsed: ParsedRequest, tokenizer: Tokenizer, cancel: threading.Event | None = None) -> None:
        self.id, self.parsed, self.tokenizer = parsed.id, parsed, tokenizer
        self.send: Callable[[Event], object] = lambda event: None
        self.on_wrote: Callable[[Wrote], None] = lambda event: None  # beside `send`
        self.before_end: Callable[[Finished], None] = lambda finished: None  # if it raises, the answer fails
        self.on_end: Callable[[Answer], None] = lambda answer: None
        self.on_progress: Callable[[Progress], None] = lambda progress: None
        self.error: BaseException | None = None
        self._choices = [_Choice(self, index, request, cancel) for index, request in enumerate(parsed.requests)]
        self.sequences = [choice.sequence for choice in self._choices]
        self._unfinished = len(self._choices)
        self._finished: Finished | None = None
        self._used = Usage()  # by the choices that have finished

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.cancel()

    def usage(self) -> Usage:
        """So far, of all its choices."""
        return sum((choice.usage() for choice in self._choices), Usage())

    def progress(self) -> dict[str, Any] | None:
        """Of its first unfinished choice, once that has begun. For any thread."""
        progress = next((sequence.progress for sequence in self.sequences if not sequence.ended), None)
        return asdict(progress) if progress else None

    def finished(self) -> Finished:
        """The last event of an answer that has ended with no `error`."""
        assert self._finished is not None
        return self._finished

    def choice_ended(self, outcome: Finished | BaseException) -> None:
        self._unfinished -= 1
        if isinstance(outcome, BaseException):
            self._fail(outcome)
        elif self.error is None:
            self._used += outcome.usage
            self._finish(replace(outcome, usage=self._used, last=not self._unfinished))
        if not self._unfinished:
            self.on_end(self)

    def _finish(self, finished: Finished) -> None:
        try:
            if finished.last:
                self._finished = finished
                self.before_end(finished)
            else:
                self.send(finished)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if self.error is None and self._unfinished:
            self.cancel()
        if isinstance(self.error, Cancelled | None):
            self.error = error


class _Choice(Listener):
    def __init__(self, answer: Answer, index: int, request: Request, cancel: threading.Event | None) -> None:
        self.sequence = Sequence(request, self, cancel)
        self.reply = Reply(answer.tokenizer, answer.parsed.thinking, answer.parsed.stop)
        self._answer, self._index = answer, index
        self._started = False

    def on_progress(self, progress: Progress) -> None:
        self._answer.on_progress(progress)

    def on_token(self, token: Token) -> bool:
        self._send(self.reply.feed(token))
        return self.reply.stopped

    def on_end(self, sequence: Sequence) -> None:
        outcome: Finished | BaseException
        try:
            held_back = self.reply.finish(sequence.finish_reason)
            if sequence.error is None or held_back:
                self._send(held_back)
            outcome = self._finished() if sequence.error is None else sequence.error
        except Exception as failure:  # the client must hear of the end in any case
            outcome = failure
        self._answer.choice_ended(outcome)

    def usage(self) -> Usage:
        """The first sample of a prompt counts the prompt."""
        sequence, first = self.sequence, self._index % self._answer.parsed.samples == 0
        prompt, cached = (len(sequence.request.prompt), sequence.stats.reused_tokens) if first else (0, 0)
        return Usage(prompt, cached, len(sequence.reply), self.reply.reasoning_tokens)

    def _finished(self) -> Finished:
        reply = self.reply
        assert reply.finish_reason is not None
        return Finished(self._index, reply.finish_reason, reply.stop_string, reply, self.usage(), last=False)

    def _send(self, delta: Delta | None) -> None:
        if not self._started:
            self._started, sequence = True, self.sequence
            scores = sequence.journal.prompt_scores if sequence.request.score_prompt else None
            self._answer.send(Started(self._index, sequence.stats.reused_tokens, scores))
        if delta is not None:
            self._answer.on_wrote(event := Wrote(self._index, delta))
            self._answer.send(event)
