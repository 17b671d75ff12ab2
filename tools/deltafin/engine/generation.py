"""The token loop: one reply to one request."""

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Iterator

import numpy as np

from deltafin import host
from deltafin.console import say
from deltafin.engine import sampling
from deltafin.engine.draft import Drafter, Pacer
from deltafin.engine.passes import NonFinite, Pass, check_finite
from deltafin.engine.request import Progress, Request, Score, Stats, Token
from deltafin.engine.runtime import Runtime
from deltafin.engine.sequence import Sequence


class Generation:
    """An iterator of tokens, and a context manager that saves the work when it is left.

    Leaving before the end is an interruption, and the same request will carry on from there. A caller that ends the
    reply for good, at a stop string say, calls `finish` first.
    """

    def __init__(
        self,
        runtime: Runtime,
        request: Request,
        drafter: Drafter | None,
        cancel: threading.Event,
        on_progress: Callable[[Progress], None] | None,
    ) -> None:
        self.stats = Stats()
        self.finish_reason: str | None = None
        self._runtime = runtime
        self._request = request
        self._on_progress = on_progress
        self._journal = runtime.journals.open(request)
        self._sampler = sampling.Sampler(request.sampling, self.seed, request.constraint)
        self._pacer = None if drafter is None else Pacer(drafter, runtime.pass_costs)
        self._sequence = Sequence(runtime, self.stats, cancel, self._report)
        self._ids = list(request.prompt_ids)  # and then the reply's
        self._prompt_length = len(self._ids)
        room = runtime.budget.planner.max_context - self._prompt_length + 1  # the last token is never fed
        self._most_new = room if request.max_new is None else min(room, request.max_new)
        self._decode_began: tuple[float, int] | None = None  # the time, and the number of ids then
        self._tokens = self._run(cancel)

    @property
    def seed(self) -> int:
        return self._journal.seed

    @property
    def prompt_scores(self) -> list[Score]:
        return self._journal.prompt_scores

    def finish(self) -> None:
        self.finish_reason = self.finish_reason or "stop"

    def close(self) -> None:
        self._tokens.close()

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> Token:
        return next(self._tokens)

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, cancel: threading.Event) -> Generator[Token, None, None]:
        self._runtime.drive.cancel = cancel
        self._runtime.trace.begin_run()
        with host.keep_awake(), self._counted():
            try:
                yield from self._replay()
                if self.finish_reason is None:
                    yield from self._decode(self._prefill())
            except NonFinite:
                self._sequence.forget()
                raise
            finally:
                self._sequence.close(finished=self.finish_reason is not None)
                if self.finish_reason is not None and not self._is_start_of_longer_reply():
                    self._runtime.journals.finish(self._journal)

    def _is_start_of_longer_reply(self) -> bool:
        """Then the rest is still worth keeping, unless the next request is owed a new random reply."""
        repeatable = self._request.sampling.temperature == 0 or self._request.sampling.seed is not None
        return repeatable and len(self._journal.tokens) > len(self._ids) - self._prompt_length

    def _replay(self) -> Iterator[Token]:
        """The tokens of an earlier try. Their logits were not kept, so whoever wants those computes them again."""
        if self._request.keep_logits:
            self._journal.forget_tokens()
        if earlier := self._journal.tokens[: self._most_new]:
            say(f"Carrying on with an unfinished reply: {len(earlier)} tokens were saved.")
            self.stats.reused_tokens = self._prompt_length
        for token in earlier:
            if self.finish_reason is None:
                yield self._take(token)

    def _prefill(self) -> np.ndarray:
        """Returns the logits for the next token."""
        request, ids, scores = self._request, tuple(self._ids), self._journal.prompt_scores
        scoring = request.score_prompt and len(scores) < self._prompt_length - 1
        first_wanted = len(scores) if scoring else len(ids) - 1
        marks = {*request.branch_points, self._prompt_length}
        for first, logits in self._sequence.feed(ids, first_wanted, marks):
            self.stats.reused_tokens = min(self._sequence.restored, self._prompt_length)
            if scoring:
                pairs = zip(logits, ids[first + 1 : self._prompt_length], strict=False)
                top = request.top_logprobs or 0
                self._journal.add_prompt_scores([sampling.score(row, token_id, top) for row, token_id in pairs])
        self._decode_began = (time.perf_counter(), len(ids) + 1)
        if self._most_new == 0:
            self.finish_reason = "length"
        return logits[-1:].copy()

    def _decode(self, logits: np.ndarray) -> Iterator[Token]:
        """Each row of logits gives a token. The next row counts only if the draft had guessed that token."""
        draft: list[int] = []
        while self.finish_reason is None:
            for index, row in enumerate(logits):
                yield self._take(self._choose(row))
                if self.finish_reason is not None:
                    return
                if draft[index : index + 1] != self._ids[-1:]:
                    break
                self._sequence.accept_next()
                self.stats.accepted += 1
            draft = self._draft(came=self._ids[-1 - index :])
            began = time.perf_counter()
            logits = self._sequence.step(self._ids[-1], draft)
            self._runtime.record_pass(len(logits), time.perf_counter() - began)
            self.stats.drafted += len(draft)

    def _draft(self, came: list[int]) -> list[int]:
        if self._pacer is None:
            return []
        self._pacer.observe(came)
        still_wanted = self._most_new - (len(self._ids) - self._prompt_length)
        longest_pass = self._runtime.settings.pass_tokens or still_wanted
        return list(self._pacer.draft(self._ids, min(still_wanted, longest_pass) - 1))

    def _choose(self, logits: np.ndarray) -> Token:
        check_finite(logits)
        token_id, top = self._sampler.choose(logits, len(self._ids)), self._request.top_logprobs
        score = None if top is None else sampling.score(logits, token_id, top)
        token = Token(token_id, score, logits.copy() if self._request.keep_logits else None)
        self._journal.add_token(token)
        return token

    def _take(self, token: Token) -> Token:
        self._ids.append(token.id)
        if token.id in self._request.stop_ids:
            self.finish_reason = "stop"
        elif len(self._ids) - self._prompt_length >= self._most_new:
            self.finish_reason = "length"
        else:
            self._sampler.advance(token.id)
        return token

    def _report(self, current: Pass) -> None:
        if self._on_progress is None:
            return
        new_tokens, rate = len(self._ids) - self._prompt_length, None
        if self._decode_began is not None and len(self._ids) > self._decode_began[1]:
            rate = (time.perf_counter() - self._decode_began[0]) / (len(self._ids) - self._decode_began[1])
        phase, layers = "prefill" if self._decode_began is None else "decode", self._runtime.model.config.layers
        done = min(current.start, self._prompt_length)
        self._on_progress(
            Progress(phase, current.done, layers, current.width, done, self._prompt_length, new_tokens, rate)
        )

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        reader, experts, stats = self._runtime.drive.reader, self._runtime.model.experts, self.stats
        began, bytes_before, reads_before = time.perf_counter(), reader.bytes_read, experts.reads
        try:
            yield
        finally:
            ended = time.perf_counter()
            first_token = self._decode_began[0] if self._decode_began else ended
            stats.prefill_s, stats.decode_s = first_token - began, ended - first_token
            stats.bytes_read, stats.expert_reads = reader.bytes_read - bytes_before, experts.reads - reads_before
            stats.peak_rss_bytes = host.peak_resident_bytes()
