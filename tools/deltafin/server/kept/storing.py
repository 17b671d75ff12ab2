"""Listens to the engine for an answer that has no client, and puts each token in the store. On the model's thread."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from deltafin import memory
from deltafin.answers.batches import listed_errors
from deltafin.batch.run import ROW_FAILURES
from deltafin.engine.request import Progress, Request, Token
from deltafin.errors import Cancelled
from deltafin.protocol import relay, responses
from deltafin.protocol.errors import ApiError
from deltafin.protocol.events import Event, Finished, Wrote
from deltafin.protocol.parsing import ParsedRequest
from deltafin.protocol.responses_output import KeptAnswer, KeptPiece
from deltafin.server.dispatcher import AcceptedRequest, Output

if TYPE_CHECKING:
    from deltafin.server.kept.background import Background


class StoringRequest(AcceptedRequest):
    """One stretch of work on an answer. A token is in the store before anyone can read it.

    `parsed` is what to submit: it goes on from the answer's `pieces`, with its seed.
    """

    notifies = False

    def __init__(
        self, background: "Background", kept: KeptAnswer, pieces: list[KeptPiece], parsed: ParsedRequest
    ) -> None:
        super().__init__(background.dispatcher)
        self.ended = False
        self._background, self._store, self._id, self._stored = background, background.store, kept.id, kept.tokens
        requests = [self._resumed(request, choice, kept.seed, pieces) for choice, request in enumerate(parsed.requests)]
        self.parsed = replace(parsed, id=kept.id, requests=requests, body={})
        # The engine gives each choice's stored tokens again, and so many of those are still to come.
        self._replayed = Counter({choice: len(request.kept_reply or ()) for choice, request in enumerate(requests)})
        self._held_back: list[KeptPiece] = []  # stored only at a real end, since after an interruption it comes again
        self._begun = self._given_up = False

    def on_progress(self, progress: Progress) -> None:
        if not self._begun:
            self._begun = True
            with self._writing():
                self._append([])

    def deliver(self, output: Output) -> None:
        if isinstance(output, Wrote):
            self._add(output)
        elif isinstance(output, ApiError) or (isinstance(output, Finished) and output.last):
            try:
                with self._writing():
                    self._end(output)
            finally:
                self.ended = True
                self._background.wake()

    def _resumed(self, request: Request, choice: int, seed: int, pieces: list[KeptPiece]) -> Request:
        if request.sampling.seed is None:
            request = replace(request, sampling=replace(request.sampling, seed=seed + choice))
        return replace(request, kept_reply=[piece.token for piece in pieces if piece.token is not None])

    def _piece(self, event: Wrote) -> KeptPiece:
        return responses.piece_of(event, self._dispatcher.model.parser.tokenizer)

    def _add(self, event: Wrote) -> None:
        if (piece := self._piece(event)).token is None:
            self._held_back.append(piece)
        elif self._replayed[event.choice]:
            self._replayed[event.choice] -= 1
        else:
            with self._writing():
                if self._append([piece]):
                    self._stored += 1

    def _end(self, output: Finished | ApiError) -> None:
        if isinstance(output, Finished):
            self._finish(output)
        elif output.code == memory.BUSY:  # it stays in the queue
            self._background.report(output)
        elif not (self._given_up or isinstance(self.answer.error, Cancelled)):
            self._fail(str(output))

    def _finish(self, finished: Finished) -> None:
        with self._store.database.write():
            has_ended = self._append(self._held_back) and self._store.end(self._id, responses.status_of(finished))
        if has_ended:
            self._background.notify(self._id)

    def _fail(self, error: str) -> None:
        self._background.fail(self._id, error)

    def _append(self, pieces: list[KeptPiece]) -> bool:
        """Returns False, and gives up, if the answer has been stopped or deleted meanwhile."""
        usage = self.answer.usage()
        if self._given_up or not self._store.append(self._id, self._stored, pieces, usage.cached, usage.reasoning):
            self._give_up()
        return not self._given_up

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """If the store fails, the answer stays open, and goes on later from the last token that is in it."""
        try:
            yield
            if not self._given_up:
                self._background.report(None)
        except ApiError as error:
            self._give_up()
            self._background.report(None if error.status == 404 else error)

    def _give_up(self) -> None:
        self._given_up = True
        self.answer.cancel()


class StoringRow(StoringRequest):
    """A batch's row, which may be of any API and have several choices. Its result is made from the replayed tokens and
    the new ones alike, so a piece needs only its token, its choice and its score."""

    def __init__(
        self, background: "Background", kept: KeptAnswer, pieces: list[KeptPiece], parsed: ParsedRequest, batch_id: str
    ) -> None:
        self._encoder, self._batch_id = parsed.encoder(), batch_id
        super().__init__(background, kept, pieces, parsed)

    def on_event(self, event: Event) -> None:
        self._encoder.take(event)
        super().on_event(event)

    def _resumed(self, request: Request, choice: int, seed: int, pieces: list[KeptPiece]) -> Request:
        marks = ((piece.token, piece.logprob) for piece in pieces if piece.token is not None and piece.logprob)
        own = [
            Token(token, at["score"] and relay.read_score(at["score"])) for token, at in marks if at["choice"] == choice
        ]
        return replace(super()._resumed(request, choice, seed, []), kept_reply=own, in_batch=True, gives_way=True)

    def _piece(self, event: Wrote) -> KeptPiece:
        token = event.delta.token
        assert token is not None
        return KeptPiece(token.id, logprob={"choice": event.choice, "score": relay.write_score(token.score)})

    def _add(self, event: Wrote) -> None:
        """A row that scores its prompt starts again, since those scores come before any token, and are not stored."""
        if event.delta.token and not self.parsed.requests[0].score_prompt:
            super()._add(event)

    def _finish(self, finished: Finished) -> None:
        with self._store.database.write():
            if self._append([]):
                self._background.batches.finish_row(self._id, self._encoder.whole(), finished.usage)

    def _fail(self, error: str) -> None:
        if isinstance(self.answer.error, ROW_FAILURES):
            super()._fail(error)
        else:  # every other row would fail in the same way
            self._background.end_batch(self._batch_id, "failed", listed_errors([(None, error)], "engine_error"))
